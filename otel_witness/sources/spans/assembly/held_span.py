"""A finished span as it is held, and its reduced forms, which have no content."""

import logging
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from otel_witness.recording.events import Activity, Agent, Call, Memory, ModelCall
from otel_witness.records.payload import decode_payload, encode_payload
from otel_witness.records.schema import Outcome, clear_text
from otel_witness.settings import Settings
from otel_witness.sources import span_attributes, users
from otel_witness.sources.span_attributes import SERVICE_VERSION
from otel_witness.sources.spans import dialects
from otel_witness.sources.spans.dialects import models, names
from otel_witness.sources.spans.view import Attributes, Span

KIND_SERVER = 2
UNREADABLE = "#unreadable"


class SpanSummary(Struct, array_like=True, gc=False):
    """What a span says of an agent or a call, short of content. All of it is in the journal too."""

    is_call: bool
    name: str | None
    outcome: Outcome
    counterparty: str | None
    workflow_or_mcp: bool
    agent: str | None = None
    call_id: str | None = None

    def activity(self) -> Activity:
        found: Activity
        if self.is_call:
            found = Call(agent=self.agent, call_id=self.call_id, mcp=self.workflow_or_mcp)
        else:
            found = Agent(workflow=self.workflow_or_mcp)
        found.name, found.outcome, found.counterparty = self.name, self.outcome, self.counterparty
        return found


class HeldSpan(Struct, array_like=True, omit_defaults=True, gc=False):
    """With no name, it is a mere link between others, and its attributes say only whose it is."""

    span_id: int
    parent_id: int | None
    start_ns: int
    end_ns: int
    service: str | None = None
    kind: int = 0
    name: str = ""
    scope: str = ""
    summary: SpanSummary | None = None
    attributes: dict[str, Any] | None = None
    status: int = 0
    status_message: str | None = None
    events: Sequence[tuple[str, dict[str, Any]]] = ()
    length_limit: int | None = None
    resource: Any = None
    """Its resource's attributes, until it is held."""

    def view(self, trace_id: int) -> Span:
        return Span(
            self.name, self.scope, self.kind, trace_id, self.span_id, self.parent_id, self.service,
            self.attributes or {}, self.start_ns, self.length_limit, None, self.events,
            self.end_ns, self.status, self.status_message,
        )  # fmt: skip


Traces = dict[bytes, list[HeldSpan]]
"""Spans by their 16-byte trace id."""

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[HeldSpan]).decode


def pack(spans: list[HeldSpan]) -> bytes:
    try:
        return _pack(spans)
    except (OverflowError, UnicodeError, TypeError):  # such as a long integer or a lone surrogate
        return encode_payload({"spans": [_as_list(span) for span in spans]})


def _as_list(value: Any) -> Any:
    is_struct = isinstance(value, Struct)
    return list(map(_as_list, msgspec.structs.astuple(value))) if is_struct else value


def unpack(data: bytes) -> list[HeldSpan]:
    if not data.startswith(b"{"):
        return _unpack(data)
    spans = [HeldSpan(*fields) for fields in decode_payload(data)["spans"]]
    for span in spans:
        span.summary = span.summary and SpanSummary(*span.summary)  # type: ignore[misc]
    return spans


def scope_name(given: object) -> str:
    """Return a scope's name, cut to 200 characters.

    It is stored with each of its spans, so it must be short.
    """
    return (clear_text(given) or "")[:200]


def name_digest(name: str) -> str:
    """Return a short digest of a span's name.

    It tells names apart, which may hold content, without keeping them.
    """
    return f"#{crc32(name.encode(errors='replace')):x}"


def summary_of(found: Activity | None) -> SpanSummary | None:
    if found is None:
        return None
    name = clear_text(found.name)
    target = clear_text(found.counterparty) if found.counterparty else None
    if type(found) is Call:
        agent, call_id = clear_text(found.agent), clear_text(found.call_id)
        return SpanSummary(True, name, found.outcome, target, found.mcp, agent, call_id)
    if type(found) is Agent:
        return SpanSummary(False, name, found.outcome, target, found.workflow)
    return None


def whose(attributes: Attributes) -> dict[str, Any]:
    probe = Activity()
    users.fill_whose(probe, attributes.get)
    found = {users.USER_IDS[0]: probe.user_id, names.CONVERSATION_ID: probe.conversation_id}
    return {key: value for key, value in found.items() if value is not None}


def for_holding(spans: Iterable[HeldSpan], settings: Settings) -> list[HeldSpan]:
    """Return only as much of each span as may be recorded. It has a name unless it is a link."""
    found, wanted, has_content = [], settings.span_attributes, settings.record_content
    resource, sender = None, dict[str, Any]()
    for span in spans:
        attributes = span.attributes or {}
        may_keep = wanted or span_attributes.AGENT_VERSION in attributes
        kept = span_attributes.wanted(attributes, wanted) if may_keep else {}
        if is_link(span):
            told = whose(attributes) if attributes and has_content else {}
            found.append(as_link(span, told | {names.KEPT: kept} if kept and has_content else told))
            continue
        held = replace(span, name=span.name or "span", resource=None)
        if span.resource is not resource:
            resource = span.resource
            sender = span_attributes.wanted(resource or {}, (SERVICE_VERSION, *wanted))
        if not has_content:
            held = without_content(held)
        elif kept or sender:  # they go with it, as a process with other settings may record it
            held.attributes = attributes | {names.KEPT: kept, names.RESOURCE: sender}
        found.append(held)
    return found


def is_link(span: HeldSpan) -> bool:
    """Return whether no dialect would read the span. Most of a service's traffic is like that."""
    attributes = span.attributes or {}
    return not (
        dialects.may_matter(span.name, attributes)
        or any(map(str.startswith, attributes, repeat("gen_ai.")))
        or any(name.startswith("gen_ai.") or name in dialects.EVENTS for name, _ in span.events)
    )


def as_link(span: HeldSpan, attributes: dict[str, Any] | None = None) -> HeldSpan:
    ids = span.span_id, span.parent_id, span.start_ns, span.end_ns, span.service, span.kind
    return HeldSpan(*ids, attributes=attributes or None)


def outline(span: HeldSpan, summary: SpanSummary | None) -> HeldSpan:
    """Reduce a span to its place in its trace, and what it stands for."""
    if summary is None:
        return as_link(span)
    return HeldSpan(
        span.span_id, span.parent_id, span.start_ns, span.end_ns, span.service, span.kind,
        name_digest(span.name), span.scope, summary,
    )  # fmt: skip


def model_outline(span: HeldSpan, told: dict[str, Any]) -> HeldSpan:
    """Return the outline of a model's span, with what is needed to know its call again."""
    return replace(as_link(span, told), name=name_digest(span.name), scope=span.scope)


def without_content(span: HeldSpan) -> HeldSpan:
    """Return a span without content that gives the same journal lines.

    Outcomes and handoffs are read off the content before it goes.
    """
    try:
        return _reduce(span)
    except Exception:  # as in a replay, one unforeseen span becomes a gap
        logging.getLogger("otel_witness").exception("otel-witness could not read a span")
        unread = as_link(span)
        unread.name = UNREADABLE
        return unread


def _reduce(span: HeldSpan) -> HeldSpan:
    view = span.view(0)
    found = dialects.identify(view)
    reduced = outline(span, summary_of(found))
    told: dict[str, Any] = {}
    if found is None:
        told = _told_from_inside(view)
    elif found.outcome not in ("ok", "unknown"):
        told[names.OUTCOME] = found.outcome
    if type(found) is Memory:
        told |= {names.OPERATION: found.name, names.AGENT_NAME: clear_text(found.agent)}
    if told:
        reduced.name, reduced.scope, reduced.attributes = name_digest(span.name), span.scope, told
    return reduced


def _told_from_inside(view: Span) -> dict[str, Any]:
    told: dict[str, Any] = {k: clear_text(v) for k, v in dialects.told_of_parent(view).items()}
    if dialects.is_model_call(view):
        told |= models.without_content(dialects.fill_model_call(ModelCall(), view))
    return told
