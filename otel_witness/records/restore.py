"""Puts back the values that a payload's stand-ins replace."""

from base64 import b64decode
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from otel_witness.records.flatten import SAME_AS, StandIn
from otel_witness.records.limits import CONTAINER_SIZE, ITEM_SIZE, MAX_DEPTH

Restorers = Mapping[str, Callable[[Any], Any]]


def _as_key(key: Any) -> Any:
    if isinstance(key, dict):  # as a frozen dataclass is stored
        key = [list(entry) for entry in key.items()]
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def _as_map(pairs: Any) -> Any:
    found = {_as_key(key): value for key, value in pairs}
    return found if len(found) == len(pairs) else pairs  # two keys are stored alike


RESTORERS: Restorers = {
    "bytes": b64decode,
    "float": float,
    "int": lambda text: int(text, 16),
    "map": _as_map,
    "surrogates": lambda text: b64decode(text).decode(errors="surrogatepass"),
}
WITH_STAND_INS: Restorers = {
    **RESTORERS,
    **{mark: partial(StandIn, mark) for mark in ("repr", "unloaded", "partial", "cut")},
    "shared": partial(StandIn, "cut"),
}
"""For values that will be encoded again, so that no stand-in then passes for plain data."""


def restore(payload: dict[str, Any], marks: Any, restorers: Restorers, room: int) -> None:
    """Change `payload` in place. Marks that are wrong raise ValueError, TypeError or LookupError.

    A reference becomes the very object that it names, until these add up to the size `room`. The
    rest are stand-ins like any other. So whoever walks the result as a tree does bounded work.
    """
    # Paths are into the data as it is stored, so all are followed before anything changes.
    steps = []
    for path, kind in marks:
        holder, last = _locate(payload, path)
        target = _locate(payload, holder[last][SAME_AS]) if kind == "shared" else None
        steps.append((holder, last, len(path), kind, target))
    measured: dict[int, tuple[int, int, object]] = {}
    for holder, last, depth, kind, target in steps:
        if target is not None:
            value = target[0][target[1]]
            size, height = _measure(value, measured)
        if id(holder) in measured:
            raise ValueError("a shared value holds itself, or changes after it is shared")
        if target is not None and size <= room and depth + height <= MAX_DEPTH:
            holder[last], room = value, room - size
        elif kind in restorers:
            holder[last] = restorers[kind](holder[last])


def _locate(payload: Any, path: Any) -> tuple[Any, Any]:
    *steps, last = path
    for step in steps:
        payload = payload[step]
    return payload, last


def _measure(value: Any, measured: dict[int, tuple[int, int, object]]) -> tuple[int, int]:
    """Return the size and the height that `value` has as a tree."""
    if isinstance(value, str | bytes):
        return ITEM_SIZE + len(value), 0
    if not isinstance(value, dict | list | tuple):
        return ITEM_SIZE + (value.bit_length() // 4 if isinstance(value, int) else 0), 0
    if id(value) not in measured:
        size, height = CONTAINER_SIZE, 0
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            item_size, item_height = _measure(item, measured)
            size, height = size + item_size, max(height, item_height)
        measured[id(value)] = size, height + 1, value
    return measured[id(value)][:2]
