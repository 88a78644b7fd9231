"""Values as guards see them: as the journal stores them, so that a replay sees the same."""

import ast
import json
import math
import re
import sys
from contextlib import suppress
from typing import Any

import orjson

from otel_witness.records.payload import TYPES, decode_payload, encode_payload, parse_json

_NOT_FOR_CEL = re.compile("[\0\ud800-\udfff]")
_TRANSPARENT = re.compile(r"(Decimal|PosixPath|PurePosixPath)\((['\"].*['\"])\)", re.DOTALL)


def freeze(value: Any) -> bytes:
    """A snapshot that nothing can change. It raises whatever encoding the value raises."""
    return encode_payload({"value": value})


def thaw(snapshot: bytes) -> Any:
    return decode_payload(snapshot)["value"]


def copy_data(value: Any) -> Any:
    """Copy lists, dicts and sets, however nested. Any other object is itself."""
    kind = type(value)
    if kind is dict:
        return {key: copy_data(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(copy_data, value))
    return kind(value) if kind is set or kind is bytearray else value


def for_cel(payload: bytes) -> dict[str, Any]:
    """A stored payload, with nothing left in it that CEL would misread."""
    if b"\\u0000" not in payload:
        with suppress(ValueError):
            found: dict[str, Any] = orjson.loads(payload)  # an int past 64 bits becomes a double
            if TYPES not in found:
                return found
    stored = parse_json(payload)
    for (*path, last), kind in stored.get(TYPES, ()):
        if kind == "repr":
            holder = stored
            for step in path:
                holder = holder[step]
            holder[last] = _see_through(holder[last])
    return {name: _tame(item) for name, item in decode_payload(json.dumps(stored).encode()).items()}


def _see_through(description: str) -> Any:
    """Money is often a Decimal, and a file a Path."""
    if found := _TRANSPARENT.fullmatch(description):
        with suppress(ValueError, SyntaxError):
            text = ast.literal_eval(found[2])
            return float(text) if found[1] == "Decimal" else str(text)
    return description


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
    """The CEL library ends a string at its first NUL, which would hide the rest from a rule."""
    return text if text.isprintable() else _NOT_FOR_CEL.sub("\ufffd", text)


def as_arguments(value: Any) -> dict[str, Any]:
    """Arguments are always a map. A tool that takes one bare value has it as `input`."""
    if type(value) is str and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            value = for_cel(freeze(parse_json(value)))["value"]
    if type(value) is dict:
        return value
    return {} if value is None else {"input": value}


def text_in(value: Any) -> str:
    """Every string in a value, however deep, one to a line. Keys are left out."""
    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if type(item) is str:
            found.append(item)
        elif type(item) is dict:
            waiting += reversed(item.values())
        elif type(item) is list:
            waiting += reversed(item)
        elif type(item) is bytes:
            found.append(tame_text(item.decode(errors="replace")))
    return "\n".join(found)
