"""Tells when an inner hook shows that an argument of a call never reaches its function."""

import inspect
from functools import partial
from types import MethodType
from typing import Any

from otel_witness.recording.events import Call

_SCALARS = (str, int, float, bool)


def is_withheld_from(inner: Call, outer: Any) -> bool:
    """Return whether one of the `outer` arguments has been kept from an inner hook's function.

    One that is merely missing may have no parameter, or may have come inside another argument.
    """
    if type(outer) is not dict or type(given := inner.input) is not dict:
        return False
    if outer.keys() <= given.keys():
        return False
    added = (value for name, value in given.items() if name not in outer)
    return all(map(_holds_nothing, added)) and _takes_any_name(inner.body)


def _holds_nothing(value: Any) -> bool:
    is_empty = type(value) in (list, tuple, dict) and not value
    return is_empty or value is None or type(value) in _SCALARS


def _takes_any_name(body: Any) -> bool:
    while type(body) in (partial, MethodType):
        body = body.func if type(body) is partial else body.__func__
    if not inspect.isfunction(body):
        body = inspect.getattr_static(type(body), "__call__", None)
    code = inspect.isfunction(body) and getattr(inspect.unwrap(body), "__code__", None)
    return bool(code and code.co_flags & inspect.CO_VARKEYWORDS)
