"""Payloads: JSON objects that keep Python values without loss.

A value that JSON cannot hold is stored as a readable stand-in, and the payload's `$types` member
lists its path and type. Top-level names are ours, so no user value can be mistaken for a marker.

    {"arguments": {"pin": "AP8="}, "$types": [[["arguments", "pin"], "bytes"]]}
"""

import dataclasses
import json
import math
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from datetime import date, time
from enum import Enum
from sys import getrecursionlimit
from typing import Any
from uuid import UUID

import msgspec
from orjson import OPT_PASSTHROUGH_DATACLASS, OPT_PASSTHROUGH_DATETIME, dumps

from otel_witness.errors import EvidenceError

Payload = dict[str, Any]

TYPES = "$types"
MAX_PAYLOAD_BYTES = 256 << 20
MAX_DEPTH = 254

_FAST = OPT_PASSTHROUGH_DATACLASS | OPT_PASSTHROUGH_DATETIME
_LARGEST_PLAIN_INT = 10**4000  # Python refuses to print or parse much more in decimal
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SAFE_RECURSION = 5000
_LARGE, _RESERVE = 1 << 20, 24
_FLOAT, _NOT_FINITE = 0xCB, re.compile(rb"\xcb[\x7f\xff]")  # how each begins in MessagePack
_pack = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode_into
"""Unlike `encode`, which ends the process, it raises when memory runs out."""
_fast_loads = msgspec.json.Decoder().decode


def encode_payload(payload: Payload) -> bytes:
    """Raises ValueError past MAX_DEPTH or MAX_PAYLOAD_BYTES, or MemoryError."""
    try:
        if getrecursionlimit() > _SAFE_RECURSION:
            dumps(payload, None, _FAST)  # stops at a cycle, where msgspec would overrun the stack
        # MessagePack is the quickest way to learn the size, and it keeps floats as they are.
        _pack(payload, packed := bytearray(256))
        data = dumps(payload, None, _FAST) if len(packed) < _LARGE or _has_room(packed) else None
    except (TypeError, ValueError, OverflowError, RecursionError):
        data = None
    # orjson writes NaN as null. A false alarm only costs time.
    if data is None or (_FLOAT in packed and _may_hold_nan(packed) and b"null" in data):
        data = _encode_with_types(payload)
    if len(data) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"the content is larger than {MAX_PAYLOAD_BYTES >> 20} MiB")
    return data


def _has_room(packed: bytearray) -> bool:
    """orjson reserves many times what it writes, and ends the process if it cannot have it."""
    import mmap

    try:
        mmap.mmap(-1, _RESERVE * len(packed), mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def _may_hold_nan(packed: bytearray) -> bool:
    return bool(_NOT_FINITE.search(packed, packed.find(_FLOAT), packed.rfind(_FLOAT) + 2))


def _encode_with_types(payload: Payload) -> bytes:
    flattener = _Flattener()
    plain = flattener.flatten(payload, ())
    if flattener.types:
        plain[TYPES] = flattener.types
    return json.dumps(plain, separators=(",", ":")).encode()


class _Flattener:
    """Turns any value into plain JSON data, noting each stand-in after those inside it."""

    def __init__(self) -> None:
        self.types: list[tuple[tuple[str | int, ...], str]] = []
        self._inside: set[int] = set()

    def flatten(self, value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, Enum):
            value = value.value
        if value is None or isinstance(value, str | int | float | bytes | bytearray | memoryview):
            plain, kind = _scalar(value)
        elif id(value) in self._inside:
            plain, kind = type(value).__name__, "cycle"
        elif len(path) >= MAX_DEPTH:
            raise ValueError(f"the content is nested more than {MAX_DEPTH} deep")
        else:
            self._inside.add(id(value))
            plain, kind = self._compound(value, path)
            self._inside.discard(id(value))
        if kind:
            self.types.append((path, kind))
        return plain

    def _compound(self, value: Any, path: tuple[str | int, ...]) -> tuple[Any, str | None]:
        if not isinstance(value, Mapping | list | tuple | set | frozenset):
            if isinstance(value, date | time):
                return value.isoformat(), None
            if isinstance(value, UUID):
                return str(value), None
            fields = _fields(value)
            if fields is None:
                return _describe(value), "repr"
            value = fields
        kind = None
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and not _scalar(key)[1] for key in value):
                return {key: self.flatten(item, (*path, key)) for key, item in value.items()}, None
            value, kind = list(value.items()), "map"
        return [self.flatten(item, (*path, index)) for index, item in enumerate(value)], kind


def _scalar(value: Any) -> tuple[Any, str | None]:
    if isinstance(value, str):
        if _SURROGATE_PAIR.search(value):  # JSON would join the two halves into one character
            return b64encode(value.encode(errors="surrogatepass")).decode(), "surrogates"
    elif isinstance(value, float):
        if not math.isfinite(value):
            return json.dumps(value), "float"
    elif isinstance(value, int):
        if abs(value) >= _LARGEST_PLAIN_INT:
            return hex(value), "int"
    elif value is not None:
        return b64encode(bytes(value)).decode(), "bytes"
    return value, None


def _fields(value: Any) -> Mapping[str, Any] | None:
    """The data in a dataclass, a msgspec struct or a pydantic model. Nothing is consumed."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif isinstance(value, msgspec.Struct):
        names = list(value.__struct_fields__)
    elif hasattr(kind, "model_fields"):
        return dict(value)
    else:
        return None
    return {name: getattr(value, name, None) for name in names}


def _describe(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


_RESTORE: dict[str, Callable[[Any], Any]] = {
    "bytes": b64decode,
    "float": float,
    "int": lambda text: int(text, 16),
    "map": lambda pairs: {_as_key(key): value for key, value in pairs},
    "surrogates": lambda text: b64decode(text).decode(errors="surrogatepass"),
}


def parse_json(text: str | bytes) -> Any:
    """JSON as Python programs write it: NaN, long integers and lone surrogates included."""
    try:
        return _fast_loads(text)
    except ValueError:
        return json.loads(text)


def decode_payload(data: bytes) -> Payload:
    """The values that were stored. Tuples and sets come back as lists, and objects as dicts."""
    try:
        payload: Payload = parse_json(data)
        for (*path, last), kind in payload.pop(TYPES, ()):
            holder = payload
            for step in path:
                holder = holder[step]
            if kind in _RESTORE:
                holder[last] = _RESTORE[kind](holder[last])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise EvidenceError(f"the payload cannot be decoded ({error})") from None
    return payload
