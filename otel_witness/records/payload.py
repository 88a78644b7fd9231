"""Encodes and decodes payloads: JSON objects that keep Python values without loss.

A value that JSON cannot hold is stored as a readable stand-in, and the payload's `$types` member
lists its path and type. Top-level names are ours, so no user value can be mistaken for a marker.

    {"arguments": {"pin": "AP8="}, "$types": [[["arguments", "pin"], "bytes"]]}

Encoding reads only what is in memory, and never runs a value's lazy code.
"""

import json
from typing import Any

import msgspec
from orjson import dumps

from otel_witness.errors import EvidenceError
from otel_witness.interrupts import pass_interruption
from otel_witness.records import limits
from otel_witness.records.flatten import flatten
from otel_witness.records.limits import MAX_PAYLOAD_BYTES
from otel_witness.records.plain import encode_if_plain
from otel_witness.records.restore import RESTORERS, Restorers, restore

Payload = dict[str, Any]

TYPES = "$types"

_FEW_VALUES, _VALUE_SIZE = 64, 4096  # or as much text
_fast_loads = msgspec.json.Decoder().decode


def encode_payload(payload: Payload) -> bytes:
    """Return a payload's JSON. Raises ValueError past the limits, or MemoryError.

    orjson gets only JSON's own types, with little that is shared. It would write NaN as null, ask
    an enum for its value, and expand each shared reference. Every record passes through this loop,
    which is the quickest check of a few values.
    """
    room, plain = _FEW_VALUES * _VALUE_SIZE, True
    values = [*payload.values()]
    try:
        for value in values:
            kind = type(value)
            if kind is str:
                room -= len(value)
            elif kind is dict or kind is list or kind is tuple:
                if (room := room - _VALUE_SIZE * len(value)) >= 0:
                    values += value.values() if kind is dict else value
            elif kind is int:
                continue
            elif value - value if kind is float else kind is not bool and value is not None:
                plain = False  # a NaN, an infinity, or another type
        if plain and room >= 0:
            return dumps(payload)
        if plain and (data := encode_if_plain(payload)) and len(data) <= MAX_PAYLOAD_BYTES:
            return data
    except (TypeError, RuntimeError) as error:  # such as a long integer, or another thread's change
        pass_interruption(error)
    return _encode_with_types(payload)


def _encode_with_types(payload: Payload, array_bytes: int = MAX_PAYLOAD_BYTES) -> bytes:
    plain, marks, has_arrays = flatten(payload, array_bytes)
    if marks:
        plain[TYPES] = marks
    data = _dump(plain).encode()
    if len(data) <= MAX_PAYLOAD_BYTES:
        return data
    if has_arrays and array_bytes:  # larger than they seemed, as a table of long texts is
        return _encode_with_types(payload, 0)
    raise limits.too_large()


_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def parse_json(text: str | bytes) -> Any:
    """Parse JSON as Python programs write it: NaN, long integers and lone surrogates included."""
    try:
        return _fast_loads(text)
    except (ValueError, msgspec.DecodeError) as error:
        pass_interruption(error)
        return json.loads(text)


def mentions(data: bytes, *members: str) -> bool:
    """Return whether an encoded payload may have one of these members, at any depth."""
    for name in members:  # noqa: SIM110 (`any` takes twice as long)
        if f'"{name}"'.encode() in data:
            return True
    return False


def is_whole(data: bytes, name: str) -> bool:
    """Return whether nothing of an encoded payload's member was redacted or left out."""
    if b'"redacted":' not in data and b'"unrecorded":' not in data:
        return True
    payload = parse_json(data)
    return not any(name in payload.get(why, ()) for why in ("redacted", "unrecorded"))


def decode_payload(data: bytes, restorers: Restorers = RESTORERS) -> Payload:
    """Return the values that were stored: tuples and sets as lists, and objects as dicts.

    `restorers` says, for each type of stand-in, what to put in its place. A reference to a shared
    value stays a stand-in only where following it would make the result too large to walk.
    """
    try:
        payload: Payload = parse_json(data)
        if marks := payload.pop(TYPES, ()):
            restore(payload, marks, restorers, limits.allowed_expansion(len(data)))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        pass_interruption(error)
        raise EvidenceError(f"the payload cannot be decoded ({error})") from None
    return payload


def as_stored(data: bytes) -> bytes:
    """Spell another encoder's JSON as a vault holds it. Raises ValueError or EvidenceError."""
    if not data.startswith(b"{"):
        raise ValueError("the payload is not an object")
    if b"\n" in data or b"\r" in data:  # only ever between two tokens
        data = data.replace(b"\n", b" ").replace(b"\r", b" ")
    if data[1] in b" \t":
        data = b"{" + data[1:].lstrip()
    if not data.isascii():
        data.decode()
    if b"$types" in data or b"\\u" in data:
        decode_payload(data)
    return data
