"""Decodes an ExportTraceServiceRequest in its binary form."""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData

from otel_witness.sources.otlp.batch import (
    Batch,
    Malformed,
    TooLarge,
    may_matter,
    service_name,
    span_ids,
)
from otel_witness.sources.spans.assembly.held_span import HeldSpan, scope_name

MAX_SPANS = 250_000
"""In one message, with events and links counting as spans."""
MAX_FIELDS, MAX_MEMBERS = 8_000_000, 500_000

# Each message, as the messages that its fields hold. A request has the fields of TracesData.
_Shape = dict[int, "_Shape"]
_ANY: _Shape = {}
_PAIR: _Shape = {2: _ANY}
_ANY |= {5: {1: _ANY}, 6: {1: _PAIR}}
_SPAN: _Shape = {9: _PAIR, 11: (_EVENT := {3: _PAIR}), 13: (_LINK := {4: _PAIR}), 15: {}}
_SCOPED: _Shape = {1: {3: _PAIR}, 2: _SPAN}
_RESOURCED: _Shape = {1: {1: _PAIR, 3: {}}, 2: _SCOPED}
_HEAVY = frozenset(map(id, (_SPAN, _EVENT, _LINK, _SCOPED, _RESOURCED)))
_NOT_TAGS = bytes(byte for byte in range(256) if byte & 7 != 2)
_FIXED = {1: 8, 5: 4}


def decode(body: bytes) -> Batch:
    # Each message begins with a tag, so the count of bytes that could be one clears most bodies.
    if counted := len(body) > 2 * MAX_SPANS and len(body.translate(None, _NOT_TAGS)) > MAX_SPANS:
        _refuse_swarm(body)
    batch = Batch()
    try:
        request = TracesData.FromString(body)
    except DecodeError:
        if not counted:
            _refuse_swarm(body)
        return _decode_span_by_span(body)
    for resourced in request.resource_spans:
        resource = _attributes(resourced.resource.attributes)
        for scoped in resourced.scope_spans:
            _take(scoped.spans[:], resource, scope_name(scoped.scope.name), batch)
    return batch


def _decode_span_by_span(body: bytes) -> Batch:
    """Decode a request one span at a time, and reject the spans that cannot be read.

    One span that is nested too deep, or is not UTF-8, must not cost the others.
    """
    batch = Batch()
    try:
        for resourced in _members(body, 1):
            resource = _attributes(Resource.FromString(b"".join(_members(resourced, 1))).attributes)
            for scoped in _members(resourced, 2):
                named = InstrumentationScope.FromString(b"".join(_members(scoped, 1)))
                scope = scope_name(named.name)
                for span in _members(scoped, 2):
                    try:
                        _take([Span.FromString(span)], resource, scope, batch)
                    except DecodeError:
                        why = "it is malformed, or a value is nested more than 32 deep"
                        batch.reject(
                            why, service_name(resource.get("service.name")), _may_matter(span)
                        )
    except DecodeError as error:
        raise Malformed(f"it is not an OTLP request in protobuf: {error}") from None
    return batch


def _take(spans: Iterable[Span], resource: dict[str, Any], scope: str, batch: Batch) -> None:
    batch.services.add(service := service_name(resource.get("service.name")))
    for span in spans:
        try:
            span_id, parent_id = span_ids(span.span_id, span.parent_span_id)
            found = HeldSpan(
                span_id, parent_id, span.start_time_unix_nano, span.end_time_unix_nano, service,
                span.kind, span.name, scope, None, _attributes(span.attributes), resource=resource,
            )  # fmt: skip
            if code := (status := span.status).code:
                found.status, found.status_message = code, status.message or None
            if events := span.events:
                found.events = [(event.name, _attributes(event.attributes)) for event in events]
            batch.take(span.trace_id, found)
        except ValueError as error:
            batch.reject(error, service, _may_matter(span.SerializeToString()))


def _may_matter(span: bytes) -> bool:
    def text(message: bytes, number: int) -> str:
        return b"".join(_members(message, number)).decode(errors="replace")

    try:
        keys = [text(pair, 1) for pair in _members(span, 9)]
        return may_matter(text(span, 5), keys, [text(event, 2) for event in _members(span, 11)])
    except (DecodeError, Malformed):
        return True


def _attributes(pairs: Any) -> dict[str, Any]:
    # A slice is one call, where iterating would end by raising IndexError.
    every: list[KeyValue] = pairs[:]
    return {pair.key: pair.value.string_value or _value(pair.value) for pair in every}


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [item.string_value or _value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values)
    return None if kind is None else getattr(value, kind)


def _refuse_swarm(body: bytes) -> None:
    """Raise TooLarge if a request has too many spans or fields, before it is decoded.

    Two bytes can stand for an empty span, which takes a hundred times that in memory.
    """
    spans = fields = 0
    waiting: list[tuple[_Shape, int, int]] = [({1: _RESOURCED}, 0, len(body))]
    while waiting:
        shape, begin, end = waiting.pop()
        most = min(fields + MAX_MEMBERS, MAX_FIELDS)
        try:
            for number, start, stop in _fields(body, begin, end):
                if (inner := shape.get(number)) is not None:
                    spans += id(inner) in _HEAVY
                    if start < stop:
                        waiting.append((inner, start, stop))
                if spans > MAX_SPANS:
                    raise TooLarge(f"it has more than {MAX_SPANS} spans, events and links")
                if (fields := fields + 1) > most:
                    raise TooLarge(f"it has over {MAX_FIELDS} fields, or {MAX_MEMBERS} in one list")
        except DecodeError:
            continue  # the decoder will stop there too


def _members(message: bytes, wanted: int) -> Iterator[bytes]:
    for number, start, stop in _fields(message, 0, len(message)):
        if number == wanted:
            yield message[start:stop]


def _fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield the number, start and end of each field's content.

    The number of a scalar is given as 0.
    """
    try:
        while at < end:
            tag, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            if (kind := tag & 7) in _FIXED:
                size = _FIXED[kind]
            elif kind in (0, 2):
                size, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
                size *= kind == 2
            elif kind in (3, 4):
                raise Malformed("it is not an OTLP request in protobuf: it has a group")
            else:
                raise IndexError
            if at + size > end or tag < 8:
                raise IndexError
            yield tag >> 3 if kind == 2 else 0, at, at + size
            at += size
    except IndexError:
        raise DecodeError("a field is cut short or has no known type") from None


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise IndexError
