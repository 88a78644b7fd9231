"""Makes an activity the current one, safely even while the garbage collector runs finalizers.

Python 3.11 can start a collection in the middle of `ContextVar.set`. If a finalizer then sets any
variable, the mapping that the first call is still reading is freed, and the process crashes.
"""

import gc
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from opentelemetry import context as otel_context

from otel_witness.interrupts import pass_interruption
from otel_witness.recording.events import CURRENT, Activity

Value = TypeVar("Value")

collecting: dict[object, object] = {}
"""Not empty while a collection is under way, on any thread."""
_kept: list[Context] = []


class _Phases:
    """Takes the collector's callbacks without running Python code.

    A signal's handler could run in such code, and the collector would swallow its exception.
    """

    start = property(fset=collecting.__setitem__)
    stop = property(fset=collecting.pop)  # type: ignore[arg-type]


gc.callbacks.append(partial(setattr, _Phases()))


def protect_context() -> None:
    """Keep the present mapping alive until the collection is over. Call before any change."""
    if collecting:
        _kept.append(copy_context())
    elif _kept:
        _kept.clear()


class setting:
    """Gives a context variable a value for a block, which the garbage collector may be closing."""

    __slots__ = ("_token", "_variable")

    def __init__(self, variable: ContextVar[Value], value: Value) -> None:
        protect_context()
        self._variable: ContextVar[Any] = variable
        self._token = variable.set(value)

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, *_: object) -> None:
        protect_context()
        if kind is GeneratorExit and collecting:
            return  # the context is that of whatever the collector interrupted
        try:
            self._variable.reset(self._token)
        except ValueError as error:  # a task that was dropped is closed in another context
            pass_interruption(error)


class ContextSwitch:
    """Switches the current activity, and the tracing context with it.

    Wherever `enter` or `leave` is interrupted, another `leave` puts things back.
    """

    _before: tuple[Activity | None, Any] | None = None

    def enter(self, activity: Activity | None, tracing: otel_context.Context | None) -> None:
        if collecting or _kept:
            protect_context()
        self._token: Any = None
        self._before = CURRENT.get(), None if tracing is None else otel_context.get_current()
        token = CURRENT.set(activity)
        if tracing is not None:
            otel_context.attach(tracing)
        self._token = token

    def leave(self, closing: bool = False) -> bool:
        """Switch back. Returns False where that cannot be done.

        That is when the collector is `closing` a generator or a coroutine, since the context is
        then that of whatever code it has interrupted.
        """
        if (before := self._before) is None:
            return True
        if collecting or _kept:
            if closing and collecting:
                self._before = None
                return False
            protect_context()
        token, self._token = self._token, None
        try:
            CURRENT.set(before[0]) if token is None else CURRENT.reset(token)
        except ValueError as error:  # it is left in another context, which needs no undoing
            pass_interruption(error)
        else:
            if before[1] is not None:
                otel_context.attach(before[1])  # since `detach` would swallow an interruption
        self._before = None
        return True
