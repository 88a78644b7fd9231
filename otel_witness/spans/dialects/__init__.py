"""Reads what a span says about agents. The GenAI conventions come first; a vendor's dialect is
consulted only when one of its markers is on the span, and may overrule them.
"""

from otel_witness.recording.events import Activity, ModelTurn
from otel_witness.spans.dialects import adk, crewai, genai, mcp, pydantic_ai, strands
from otel_witness.spans.dialects.base import Dialect
from otel_witness.spans.view import Attributes, Span

_VENDORS: tuple[Dialect, ...] = (
    mcp.Mcp(),
    adk.Adk(),
    strands.Strands(),
    pydantic_ai.PydanticAi(),
    crewai.CrewAi(),
)
_MARKERS = frozenset(key for dialect in _VENDORS for key in dialect.markers)
_NAMES = tuple(name for dialect in _VENDORS for name in dialect.names)
_ALL_MARKERS = _MARKERS | {genai.OPERATION}
_ALL_NAMES = _NAMES + genai.NAMES


def may_matter(name: str, attributes: Attributes | None) -> bool:
    """A quick test that lets ordinary traffic pass. False means that `identify` gives None."""
    return name.startswith(_ALL_NAMES) or not _ALL_MARKERS.isdisjoint(attributes or ())


def _vendors(span: Span) -> list[Dialect]:
    if (
        not span.events
        and _MARKERS.isdisjoint(span.attributes)
        and not span.name.startswith(_NAMES)
    ):
        return []
    return [dialect for dialect in _VENDORS if dialect.speaks(span)]


def identify(span: Span) -> Activity | None:
    """The agent, call or memory operation that a span stands for, with all that it says so far."""
    found = genai.identify(span)
    vendors = _vendors(span)
    for dialect in vendors:
        found = dialect.identify(span, found)
    if found is not None:
        genai.fill(found, span)
        for dialect in vendors:
            dialect.fill(found, span)
    return found


def fill(activity: Activity, span: Span) -> None:
    """Add what the span says by now. What it does not say is left as it is."""
    genai.fill(activity, span)
    for dialect in _vendors(span):
        dialect.fill(activity, span)


def model_turn(span: Span) -> ModelTurn | None:
    """The tool calls that a finished model span asked for."""
    turn = genai.model_turn(span)
    for dialect in _vendors(span):
        turn = turn or dialect.model_turn(span)
    return turn
