"""Gives guards their values as the journal stores them, so that a replay sees the same."""

import ast
import math
import re
import sys
from typing import Any

import orjson

from otel_witness.interrupts import ignoring, pass_interruption
from otel_witness.records.flatten import StandIn
from otel_witness.records.payload import TYPES, decode_payload, encode_payload, parse_json
from otel_witness.records.restore import RESTORERS, WITH_STAND_INS, Restorers

_NOT_FOR_CEL = re.compile("[\0\ud800-\udfff]")
_MARKER = re.compile(r"\[REDACTED:[\w-]{1,64}\]")
_REDACTED = "<redacted>"
_TRANSPARENT = re.compile(r"(Decimal|PosixPath|PurePosixPath)\((['\"].*['\"])\)", re.DOTALL)


def freeze(value: Any) -> bytes:
    """Take a snapshot that nothing can change. Raises ValueError past a payload's limits."""
    return encode_payload({"value": value})


def thaw(snapshot: bytes) -> Any:
    return decode_payload(snapshot)["value"]


def copy_data(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy lists, dicts and sets, however nested. Any other object is itself.

    What is shared is copied once, and stays shared. What holds itself raises RecursionError.
    """
    kind = type(value)
    if not (kind is dict or kind is list or kind is tuple or kind is set or kind is bytearray):
        return value
    copies = {} if copies is None else copies
    if id(value) not in copies:
        if kind is dict:
            found = value.copy()
            for key, item in value.items():
                if (copy := copy_data(item, copies)) is not item:
                    found[key] = copy
        elif kind is list or kind is tuple:
            found = kind([copy_data(item, copies) for item in value])
        else:
            found = value.copy()
        copies[id(value)] = found
    return copies[id(value)]


def for_cel(payload: bytes) -> dict[str, Any]:
    """Decode a stored payload, leaving nothing in it that CEL would misread."""
    if payload.find(b"\\u0000") < 0:
        try:
            found: dict[str, Any] = orjson.loads(payload)  # an int past 64 bits becomes a double
            if TYPES not in found:
                return found
        except ValueError as error:
            pass_interruption(error)
    return {name: _tame(item) for name, item in decode_payload(payload, _FOR_CEL).items()}


def see_through(description: str) -> Any:
    """Turn a Decimal into a number and a Path into a string, as money and files often are."""
    if description == _REDACTED:
        return Redacted()
    if found := _TRANSPARENT.fullmatch(description):
        try:
            text = ast.literal_eval(found[2])
            return float(text) if found[1] == "Decimal" else str(text)
        except (ValueError, SyntaxError) as error:
            pass_interruption(error)
    return description


class TooLargeToJudge:
    """Stands for a value that was cut. CEL has no such type, so a rule that meets it fails."""


class Redacted:
    """Stands for a value that has a marker in it, and fails a rule in the same way."""

    def __repr__(self) -> str:
        return "<redacted>"


def without_markers(value: Any) -> Any:
    """Return stored content for rules to judge, so that none takes a marker for the real value."""
    with ignoring(Exception):  # what cannot be encoded is dealt with when it is judged
        if b"[REDACTED:" in (snapshot := freeze(value)):
            return _without_markers(decode_payload(snapshot, WITH_STAND_INS)["value"])
    return value


def masked(value: Any) -> Any:
    """Return a decoded value with Redacted for each text, and each map's key, that has a marker."""
    if type(value) is dict:
        if any(_MARKER.search(str(key)) for key in value):
            return Redacted()
        return {key: masked(item) for key, item in value.items()}
    return list(map(masked, value)) if type(value) is list else _without_markers(value)


def _without_markers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_markers(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_without_markers, value))
    if type(value) is StandIn:
        data = _without_markers(value.data)
        return data if type(data) is Redacted else StandIn(value.mark, data)
    text = value.decode(errors="replace") if type(value) is bytes else value
    return Redacted() if type(text) is str and _MARKER.search(text) else value


_FOR_CEL: Restorers = {
    **RESTORERS,
    "repr": see_through,
    "unloaded": lambda _: None,
    "partial": lambda loaded: text_in(loaded),  # as a map, it would seem to lack the other keys
    **dict.fromkeys(("cut", "shared"), lambda _: TooLargeToJudge()),
}


def _tame(value: Any) -> Any:
    if isinstance(value, str):
        return tame_text(value)
    if isinstance(value, dict):
        return {tame_text(str(key)): _tame(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_tame(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None  # NaN > 500 would be false. Comparing null is an error, which blocks.
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        if abs(value) <= sys.float_info.max:
            return float(value)
        return math.inf if value > 0 else -math.inf
    return value


def tame_text(text: str) -> str:
    """Replace NULs and surrogates. CEL ends a string at a NUL, hiding the rest from a rule."""
    is_tame = "\0" not in text if text.isascii() else text.isprintable()
    return text if is_tame else _NOT_FOR_CEL.sub("\ufffd", text)


def as_arguments(value: Any) -> dict[str, Any]:
    """Return arguments as a map. A tool that takes one bare value has it as `input`."""
    if type(value) is str and value.lstrip().startswith("{"):
        try:
            value = for_cel(freeze(parse_json(value)))["value"]
        except (ValueError, RecursionError) as error:
            pass_interruption(error)
    if type(value) is dict:
        return value
    return {} if value is None else {"input": value}


def text_in(value: Any) -> Any:
    """Join every string in a value, one to a line, without keys. Fails rules if a part was cut."""
    found, waiting = [], [iter((value,))]
    while waiting:
        for item in waiting[-1]:
            if (kind := type(item)) is str:
                found.append(item)
            elif kind is dict or kind is list:
                waiting.append(iter(item.values() if kind is dict else item))
                break
            elif kind is bytes:
                found.append(tame_text(item.decode(errors="replace")))
            elif kind is TooLargeToJudge or kind is Redacted:
                return item
        else:
            waiting.pop()
    return "\n".join(found)
