"""Reads what a span says about agents. The GenAI conventions come first; a vendor's dialect is
consulted only when one of its markers is on the span, and may overrule them.
"""

from collections.abc import Sequence
from functools import lru_cache

from otel_witness.recording import outcomes
from otel_witness.recording.events import Activity, Agent, Call, ModelCall
from otel_witness.sources.declarations import catalog
from otel_witness.sources.spans.dialects import genai, handoffs, models, names
from otel_witness.sources.spans.dialects.base import Dialect
from otel_witness.sources.spans.view import Attributes, Span

outcomes.declare(catalog.CONTROL_FLOW)

_VENDORS: list[Dialect] = sorted(
    (module.DIALECT for module in catalog.modules("dialect").values()), key=lambda one: one.rank
)
_MARKERS = frozenset(key for dialect in _VENDORS for key in dialect.markers)
_NAMES = tuple(name for dialect in _VENDORS for name in dialect.names)
_LONGEST_NAME = max(map(len, _NAMES), default=0)
_ALL_MARKERS = frozenset(
    [
        *(names.OPERATION, names.OLD_HANDOFF_SENDER, names.OLD_HANDOFF_TARGET),
        *(names.PARENT_OUTCOME, names.RECORDED_CALL, *models.MARKERS),
    ]
    + [key for dialect in _VENDORS if dialect.shows_activity for key in dialect.markers]
)
EVENTS = frozenset(name for dialect in _VENDORS for name in dialect.events)
_HANDOFF_TOOLS = handoffs.TARGET_ARGUMENTS
_ALL_NAMES = _NAMES + genai.NAMES


def may_matter(name: str, attributes: Attributes | None) -> bool:
    """Return whether a dialect may read a span.

    This is a quick test that lets ordinary traffic pass.
    """
    return name.startswith(_ALL_NAMES) or not _ALL_MARKERS.isdisjoint(attributes or ())


def may_tell(span: Span) -> bool:
    """Return whether a span may tell anything, even if only inside a run."""
    return (
        may_matter(span.name, span.attributes)
        or span.name.startswith(models.OPERATIONS)
        or (bool(span.events) and any(name in EVENTS for name, _ in span.events))
    )


def _vendors(span: Span) -> Sequence[Dialect]:
    is_named = span.name.startswith(_NAMES)
    if not (is_named or span.events) and _MARKERS.isdisjoint(span.attributes):
        return ()
    name = span.name[:_LONGEST_NAME] if is_named else ""
    events = EVENTS.intersection(dict(span.events))
    return _speakers(_MARKERS.intersection(span.attributes), name, events)


@lru_cache(1024)
def _speakers(markers: frozenset[str], name: str, events: frozenset[str]) -> Sequence[Dialect]:
    """Return the dialects that read spans of one shape."""
    return tuple(
        dialect
        for dialect in _VENDORS
        if dialect.markers & markers or name.startswith(dialect.names) or dialect.events & events
    )


def identify(span: Span) -> Activity | None:
    """Return the agent, call or memory operation that a span stands for, if any.

    It is filled with all that the span says so far.
    """
    found = genai.identify(span)
    vendors = _vendors(span)
    for dialect in vendors:
        found = dialect.identify(span, found)
    if found is not None:
        fill(found, span, vendors)
    return found


def fill(activity: Activity, span: Span, vendors: Sequence[Dialect] | None = None) -> None:
    """Add what the span says by now. What it does not say is left as it is."""
    genai.fill(activity, span)
    for dialect in _vendors(span) if vendors is None else vendors:
        dialect.fill(activity, span)
    if type(activity) is Call and type(activity.name) is str and activity.name in _HANDOFF_TOOLS:
        handoffs.fill(activity)


def read_inside(within: Activity, span: Span) -> None:
    """Read what a finished span that stands for no activity tells of the one around it."""
    genai.inside(within, span)
    for dialect in _vendors(span):
        dialect.inside(within, span)


def is_model_call(span: Span) -> bool:
    """Return whether a span that `identify` makes nothing of stands for a request to a model."""
    found = models.is_model_call(span)
    for dialect in _vendors(span):
        found = dialect.is_model_call(span, found)
    return found


def fill_model_call(call: ModelCall, span: Span) -> ModelCall:
    """Add what a model's span says by now."""
    genai.fill(call, span)
    models.fill(call, span)
    for dialect in _vendors(span):
        dialect.fill_model_call(call, span)
    if call.output and call.finish_reason not in (None, "error"):
        call.outcome, call.error = "ok", None  # what the span shows happened after the reply
    return call


def told_of_parent(span: Span) -> dict[str, str]:
    """Return attributes that tell `read_inside` as much of its parent as `span` does.

    They are free of content.
    """
    call, agent = Call(outcome="unknown", call_id=span.attributes.get(names.CALL_ID)), Agent()
    read_inside(call, span)
    read_inside(agent, span)
    told: dict[str, str] = {} if call.outcome == "unknown" else {names.PARENT_OUTCOME: call.outcome}
    return told | ({names.OLD_HANDOFF_TARGET: agent.counterparty} if agent.counterparty else {})
