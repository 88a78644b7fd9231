"""Reads a value that an inner hook has as an object, where the outer had it as plain data.

A framework makes a model, a `Decimal` or a date of what it was sent, and rules were written for
that. So the outer's form stays, and only what the object plainly says otherwise is taken.
"""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, time
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

from otel_witness.guard.values import freeze, see_through
from otel_witness.interrupts import ignoring
from otel_witness.records.payload import decode_payload
from otel_witness.records.restore import RESTORERS, Restorers

_OPAQUE = object()
_SCALARS = (str, int, float, bool, type(None))

_Read = Callable[[Any], object]
_MOMENT: tuple[_Read, _Read] = (lambda at: datetime.fromtimestamp(at, UTC), datetime.fromisoformat)
_READERS: dict[tuple[type, type], Sequence[tuple[_Read, _Read]]] = {
    (str, float): [(float, float)],
    (str, int): [(int, int)],
    (int, float): [(float, float)],
    (int, str): [_MOMENT],
    (float, str): [_MOMENT],
    (str, str): [(read, read) for read in (datetime.fromisoformat, time.fromisoformat, UUID)],
}
"""By the types of the outer and the inner value, the ways to read each."""


def _read_repr(description: str) -> Any:
    return _OPAQUE if (found := see_through(description)) is description else found


_AS_DATA: Restorers = {
    **RESTORERS,
    **dict.fromkeys(("unloaded", "partial", "cut", "shared"), lambda _: _OPAQUE),
    "repr": _read_repr,
}


def is_single_value(value: Any) -> bool:
    """Tell a number, a text or a path from anything that a framework may hand a tool."""
    return issubclass(type(value), Number | str | bytes | Enum | PurePath)


def as_changed(outer: Any, inner: Any) -> Any:
    with ignoring(Exception):  # what cannot be encoded is reported when it is recorded
        return _overlaid(outer, decode_payload(freeze(inner), _AS_DATA)["value"])
    return outer


def _overlaid(outer: Any, inner: Any) -> Any:
    if type(inner) is dict:
        known = outer if type(outer) is dict else {}
        named = (name for name in inner if name in known or inner[name] is not _OPAQUE)
        added = [value for name, value in inner.items() if name not in known]
        kept = {n: v for n, v in known.items() if n in inner or _may_be_among(v, added)}
        return kept | {name: _overlaid(known.get(name), inner[name]) for name in named}
    if type(inner) in (list, tuple, set, frozenset):
        items = outer if type(outer) is list and len(outer) == len(inner) else [None] * len(inner)
        return list(map(_overlaid, items, inner))
    if type(inner) is bytes:
        inner = inner.decode(errors="replace")
    if type(inner) not in _SCALARS:
        return outer
    return outer if _is_spelt_otherwise(outer, inner) else inner


def _may_be_among(outer: Any, added: list[Any]) -> bool:
    """Return whether a member that a model lacks may be there under another name, by an alias."""
    nested = type(outer) not in _SCALARS
    return any(
        (nested and type(one) not in _SCALARS) or _overlaid(outer, one) == outer for one in added
    )


def _is_spelt_otherwise(outer: Any, inner: Any) -> bool:
    """Return whether `inner` is how the number, time or UUID that `outer` stands for is stored."""
    for read_outer, read_inner in _READERS.get((type(outer), type(inner)), ()):
        with ignoring(ValueError, OverflowError, OSError):
            if read_outer(outer) == read_inner(inner):
                return True
    return False
