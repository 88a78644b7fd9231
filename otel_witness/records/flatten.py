"""Turns any value into plain JSON data, and lists the path and type of each stand-in."""

import gc
import math
import re
from base64 import b64encode
from collections import ChainMap, UserDict, UserList
from datetime import date, datetime, time
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple
from uuid import UUID

from msgspec import Struct

from otel_witness.interrupts import pass_interruption
from otel_witness.records import limits, loaded
from otel_witness.records.arrays import as_array
from otel_witness.records.describe import NOT_LOADED, Describer
from otel_witness.records.limits import CONTAINER_SIZE, ITEM_SIZE, MAX_DEPTH, SHAREABLE_TEXT
from otel_witness.records.loaded import MISSING, Class, class_of

Path = tuple[str | int, ...]
Marks = list[tuple[Path, str]]

SAME_AS, CUT, PARTIAL = "$same_as", "$cut", "$partial"

_LARGEST_PLAIN_INT = 10**4000  # Python refuses to print or parse much more in decimal
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SMALL = 64  # a reference to less would save nothing
_LIBRARY_MAPPINGS = frozenset(
    {
        *("sqlalchemy.engine.row.RowMapping", "requests.structures.CaseInsensitiveDict"),
        *("httpx.Headers", "httpx.QueryParams", "starlette.datastructures.Headers"),
        *("starlette.datastructures.QueryParams", "opentelemetry.attributes.BoundedAttributes"),
        *("multidict._multidict.CIMultiDictProxy", "google._upb._message.ScalarMapContainer"),
        "os._Environ",
    }
)
"""Mappings that are not dicts, and whose `items` is known to load nothing."""


class _TooRepetitive(Exception):
    """Shared values must be written as references."""


class _Written(NamedTuple):
    value: object  # kept alive, so that its id stays its own
    plain: Any
    path: Path
    size: int
    height: int
    marks: slice


class _Entries(list[tuple[Any, Any]]):
    """The keys and values of a mapping. Putting them in a dict would run the keys' `__hash__`."""


def flatten(payload: dict[str, Any], array_bytes: int) -> tuple[Any, Marks, bool]:
    """Return plain data, its marks, innermost first, and whether it holds a whole array.

    Arrays that would take more than `array_bytes` together are cut.
    """
    try:
        flattener = _Flattener(array_bytes, repeating=True)
        plain = flattener.flatten(payload, ())
    except _TooRepetitive:
        flattener = _Flattener(array_bytes, repeating=False)
        plain = flattener.flatten(payload, ())
    return plain, flattener.marks, flattener.array_bytes < array_bytes


class StandIn(Struct, frozen=True):
    """What was read back in the place of a value. It is stored again with the same mark."""

    mark: str
    data: Any


class _Flattener:
    def __init__(self, array_bytes: int, *, repeating: bool) -> None:
        self.marks: Marks = []
        self.array_bytes, self._repeating = array_bytes, repeating
        self._describe = Describer().describe
        self._inside: set[int] = set()
        self._written: dict[int, _Written] = {}
        self._size = self._repeated = self._referred = self._deepest = 0

    def flatten(self, value: Any, path: Path) -> Any:
        kind = type(value)
        self._size += ITEM_SIZE
        if kind is str and len(value) < SHAREABLE_TEXT and value.isascii():
            self._size += len(value)
            return value
        if kind is int or kind is float:
            return self._number(value, path)
        if value is None or kind is bool:
            return value
        if (key := id(value)) in self._written:
            return self._again(self._written[key], path)
        if key in self._inside:
            return self._marked(class_of(value).name, path, "cycle")
        size, first, deepest = self._size, len(self.marks), self._deepest
        self._deepest = len(path)
        self._inside.add(key)
        data, mark = (value[:], None) if kind is list else self._data(value)
        plain = self._plain(data, path)
        if mark:
            self.marks.append((path, mark))
        self._inside.discard(key)
        height, marks = self._deepest - len(path), slice(first, len(self.marks))
        self._written[key] = _Written(value, plain, path, self._size - size, height, marks)
        self._deepest = max(deepest, self._deepest)
        if self._size - self._referred > 8 * limits.MAX_PAYLOAD_BYTES:  # `[],` counts as 18
            raise limits.too_large()
        return plain

    def _plain(self, data: Any, path: Path) -> Any:
        """Flatten what `_data` gave."""
        kind = type(data)
        if kind is str or kind is bytes:
            return self._text(data, path)
        if kind is not list and kind is not _Entries:
            return self.flatten(data, path)
        if len(path) >= MAX_DEPTH:
            raise ValueError(f"the content is nested more than {MAX_DEPTH} deep")
        self._size += CONTAINER_SIZE
        self._deepest = max(self._deepest, len(path) + 1)
        # Loops, as a comprehension would take a frame more of the application's stack per level.
        if kind is _Entries and (names := _names(data)) is not None:
            members = {}
            for name, (_, item) in zip(names, data, strict=True):
                self._size += len(name)
                members[name] = self.flatten(item, (*path, name))
            return members
        listed = []
        for index, item in enumerate(data):
            listed.append(self.flatten(item, (*path, index)))
        return self._marked(listed, path, "map") if kind is _Entries else listed

    def _again(self, written: _Written, path: Path) -> Any:
        """Write a shared value once more, or a reference to where it is."""
        self._size += written.size
        fits = len(path) + written.height <= MAX_DEPTH
        is_small = written.size <= (_SMALL if written.height else SHAREABLE_TEXT)
        if not fits or not (self._repeating or is_small):
            self._referred += written.size
            return self._marked({SAME_AS: written.path}, path, "shared")
        marks = self.marks[written.marks]
        if self._repeating and not is_small:
            self._repeated += written.size + _SMALL * len(marks)
            if self._repeated > limits.allowed_repeats(len(self._written)):
                raise _TooRepetitive
        self._deepest = max(self._deepest, len(path) + written.height)
        skip = len(written.path)
        self.marks += [((*path, *at[skip:]), mark) for at, mark in marks]
        return written.plain

    def _marked(self, plain: Any, path: Path, mark: str) -> Any:
        self.marks.append((path, mark))
        return plain

    def _number(self, value: int | float, path: Path) -> Any:
        if type(value) is int:
            if -_LARGEST_PLAIN_INT < value < _LARGEST_PLAIN_INT:
                return value
            return self._marked(hex(value), path, "int")
        if math.isfinite(value):
            return value
        name = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        return self._marked(name, path, "float")

    def _text(self, value: str | bytes, path: Path) -> Any:
        if len(value) > limits.MAX_PAYLOAD_BYTES:
            raise limits.too_large()
        self._size += len(value)
        if isinstance(value, bytes):
            return self._marked(b64encode(value).decode(), path, "bytes")
        if _has_pair(value):
            encoded = b64encode(value.encode(errors="surrogatepass")).decode()
            return self._marked(encoded, path, "surrogates")
        return value

    def _data(self, value: Any) -> tuple[Any, str | None]:
        """Return what stands for `value`, one level deep, and the mark that it needs."""
        if type(value) is dict:
            return _Entries(value.items()), None
        if type(value) is StandIn:
            return value.data, value.mark
        if value is MISSING:
            return NOT_LOADED, "unloaded"
        cls = class_of(value)
        try:
            if (found := _scalar(value, cls)) is not MISSING:
                return found, None
            if (found := _contents(value, cls)) is not None:
                return found, None
            if (array := as_array(value, cls)) is not None:
                needed = math.prod(max(length, 1) for length in array.shape) * array.item_bytes
                if needed <= self.array_bytes or not array.shape:
                    self.array_bytes -= needed
                    return array.read(None), None
                what = f"{cls.full_name} of shape {array.shape}, too large to store whole"
                return {CUT: what, "first": array.read(array.first)}, "cut"
            if "collections.abc.Mapping" in cls.bases:
                held = [one for one in cls.attributes(value).values() if type(one) is dict]
                if len(held) == 1:  # all of its data, or only a cache: there is no telling
                    note = PARTIAL, f"what a {cls.full_name} had in memory"
                    return _Entries([*held[0].items(), note]), "partial"
        except MemoryError:
            raise
        except Exception as error:
            pass_interruption(error)
        return self._describe(value), "repr"


def _has_pair(text: str) -> bool:
    """Return whether JSON would join two halves in `text` into one character."""
    return not text.isascii() and _SURROGATE_PAIR.search(text) is not None


def _names(entries: _Entries) -> list[str] | None:
    """Return the keys, if JSON can have them all."""
    names = []
    for key, _ in entries:
        if not issubclass(type(key), str) or _has_pair(name := str.__str__(key)):
            return None
        names.append(name)
    return names


def _scalar(value: Any, cls: Class) -> Any:
    """Return the built-in value that `value` is or stands for, or MISSING."""
    kind = cls.kind
    if issubclass(kind, Enum):
        return cls.attribute(value, "_value_")
    for base, convert in _CONVERTERS:
        if issubclass(kind, base):
            # Only pandas' own method gives a Timestamp's nanoseconds.
            return value.isoformat() if cls.library == "pandas" else convert(value)
    if issubclass(kind, UUID):
        return str(UUID(int=cls.attribute(value, "int")))
    return MISSING


_CONVERTERS: tuple[tuple[type, Any], ...] = (
    (str, str.__str__),
    (int, int.__int__),
    (float, float.__float__),
    (bytes, bytes.__bytes__),
    (bytearray, lambda value: bytes(bytearray.copy(value))),
    (memoryview, memoryview.tobytes),
    (datetime, datetime.isoformat),
    (date, date.isoformat),
    (time, time.isoformat),
)


def _contents(value: Any, cls: Class) -> Any:
    """Return the items or entries of a container, or the fields of a model, or else None."""
    if issubclass(cls.kind, dict):
        return _Entries(loaded.entries(value))
    if (items := loaded.items(value)) is not None:
        return items
    if (fields := loaded.fields(value, cls)) is not None:
        return _Entries(fields.items())
    if cls.kind is MappingProxyType:
        return gc.get_referents(value)[0]
    if cls.full_name in _LIBRARY_MAPPINGS:
        return _Entries(value.items())
    if cls.full_name == "sqlalchemy.engine.row.Row":
        return list(value)
    reader = cls.member("__getitem__")
    if reader is UserDict.__getitem__ or reader is UserList.__getitem__:
        return cls.attribute(value, "data")
    if reader is ChainMap.__getitem__:
        maps = cls.attribute(value, "maps")
        if type(maps) is list and all(type(one) is dict for one in maps):
            return dict(ChainMap(*maps))
    return None
