"""Reads plain data whose shape nothing has checked."""

from typing import Any

from otel_witness.interrupts import pass_interruption
from otel_witness.records.payload import parse_json

Data = dict[str, Any]

_SCALARS = frozenset({str, int, float, bool, bytes})


def mapping(value: Any) -> Data:
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[Data]:
    if not isinstance(value, list | tuple):
        return []
    return [item for item in value if isinstance(item, dict)]


def text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def position(value: Any) -> int:
    return value if type(value) is int else 0


def from_json(source: str | bytes, default: Any = None) -> Any:
    try:
        return parse_json(source)
    except ValueError as error:
        pass_interruption(error)
        return default


def plain(value: Any) -> Any:
    """Copy data, with a dict in the stead of each Pydantic model.

    `model_dump` would build a schema on its first use, warn of what a provider added, and run
    the program's own serializers.
    """
    if value is None or type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {k: v if type(v) in _SCALARS else plain(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if not (hasattr(type(value), "model_dump") or hasattr(type(value), "__fields_set__")):
        return value
    fields = vars(value) | (getattr(value, "__pydantic_extra__", None) or {})
    return {
        name: plain(item)
        for name, item in fields.items()
        if item is not None and name not in _PROGRAMS_OWN and not name.startswith("_")
    }


_PROGRAMS_OWN = frozenset({"parsed", "parsed_arguments", "parsed_output"})
"""Where the SDKs' `parse` helpers put objects of the program's classes."""
