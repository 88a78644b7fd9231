"""Imports the libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from otel_witness.errors import UsageError


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        hint = f"install otel-witness with its `{extra}` extra, as in: pip install '.[{extra}]'"
        raise UsageError(f"this needs {module} ({error}); {hint}") from None
