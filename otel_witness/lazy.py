"""`functools.cached_property` without its lock.

On Python 3.11 that lock is shared by all instances, so a child forked while any thread holds it
would wait for ever.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class lazy(Generic[Value]):
    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: object = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]  # looked up on the class, as by `help`
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value
