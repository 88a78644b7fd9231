"""The OpenTelemetry GenAI conventions."""

import re
from typing import Any

from otel_witness.recording.events import Activity, Agent, Call, Memory
from otel_witness.recording.outcomes import REFUSED_INSIDE, fail, outcome_of
from otel_witness.recording.requests import note_unnamed_handoff
from otel_witness.records.schema import OUTCOMES, Outcome
from otel_witness.sources.declarations.catalog import FRAMEWORKS
from otel_witness.sources.spans.dialects import names
from otel_witness.sources.spans.dialects.base import mappings, set_input, set_result, structured
from otel_witness.sources.spans.dialects.names import (
    AGENT_NAME,
    ARGUMENTS,
    CALL_ID,
    CONVERSATION_ID,
    DETAILS_EVENT,
    ERROR_TYPE,
    OPERATION,
    OUTCOME,
    RESULT,
    TOOL_NAME,
    TRANSFER_TARGET,
)
from otel_witness.sources.spans.view import STATUS_ERROR, STATUS_OK, Attributes, Span
from otel_witness.sources.users import USER_IDS, fill_whose

_MEMORY = frozenset(
    [f"{verb}_memory" for verb in ("create", "update", "upsert", "search", "delete")]
    + ["create_memory_store", "delete_memory_store"]
)
_WHOSE = frozenset({*USER_IDS, CONVERSATION_ID, "session.id"})
_RAISED = re.compile(r"^[\w.<>]+(?=:|$)", re.MULTILINE)
"""The class in a traceback's last line."""
_TRACEBACK_END = 100_000
_NO_CALL_ID = tuple(one.no_call_id for one in FRAMEWORKS if one.no_call_id)

NAMES = (
    "execute_tool",
    *(f"invoke_{what}" for what in ("agent", "workflow", "runner", "swarm", "graph")),
)
"""Operations known by a span's name alone. Others, like `invoke_lambda`, need the attribute."""


def identify(span: Span) -> Activity | None:
    operation = span.attributes.get(OPERATION)
    if operation == "execute_tool" and (tool := span.attributes.get(TOOL_NAME)):
        return Call(name=tool)
    first, _, subject = span.name.partition(" ")
    operation = operation or (first if first in NAMES else None)
    name = subject if first == operation and subject else None
    if operation == "execute_tool":
        return Call(name=span.attributes.get(TOOL_NAME) or name)
    if not isinstance(operation, str):
        return None
    if operation.startswith("invoke_"):
        if name == span.attributes.get("gen_ai.request.model"):  # stands in for a missing name
            name = None
        return Agent(name=name, workflow=operation != "invoke_agent")
    return Memory(name=operation) if operation in _MEMORY else None


def fill(activity: Activity, span: Span) -> None:
    get = (attributes := span.attributes).get
    if not _WHOSE.isdisjoint(attributes):
        fill_whose(activity, get)
    if span.end_ns is not None:
        if span.status or span.events or span.exception or get(ERROR_TYPE):
            _fill_outcome(activity, span)
        if (outcome := get(OUTCOME)) is not None and outcome in OUTCOMES:
            activity.outcome = outcome
    if type(activity) is Call:
        if activity.name is None:
            activity.name = get(TOOL_NAME)
        if activity.call_id is None and (call_id := get(CALL_ID)) not in _NO_CALL_ID:
            activity.call_id = call_id
        if AGENT_NAME in attributes and activity.agent is None:
            activity.agent = attributes[AGENT_NAME]
        if TRANSFER_TARGET in attributes and activity.counterparty is None:
            activity.counterparty = attributes[TRANSFER_TARGET]
        if not activity.input_recorded:
            set_input(activity, span, get(ARGUMENTS))
        if span.end_ns is not None:
            set_result(activity, span, get(RESULT))
    elif type(activity) is Agent:
        _fill_agent(activity, span)
    elif type(activity) is Memory:
        activity.agent, activity.store = get(AGENT_NAME), get(names.MEMORY_STORE)
        asked = {"query": get(names.MEMORY_QUERY), "record_id": get(names.MEMORY_RECORD_ID)}
        records = structured(get(names.MEMORY_RECORDS))
        if activity.name == "search_memory":
            set_result(activity, span, records)
        else:
            asked["records"] = records
        set_input(activity, span, {k: v for k, v in asked.items() if v is not None} or None)


def _fill_agent(agent: Agent, span: Span) -> None:
    get = span.attributes.get
    if agent.ref is None or agent.name is None:
        # Some frameworks stamp the enclosing workflow's name on its agents' spans.
        workflow = get(names.WORKFLOW_NAME) if agent.workflow else None
        agent.name = get(AGENT_NAME) or workflow or agent.name
    agent.counterparty = agent.counterparty or get(names.OLD_HANDOFF_TARGET)
    if not agent.input_recorded:
        set_input(agent, span, latest_messages(_content(span, names.INPUT_MESSAGES)))
    if span.end_ns is not None:
        set_result(agent, span, structured(_content(span, names.OUTPUT_MESSAGES)))


def latest_messages(value: Any) -> Any:
    """Return the prompt without the history before it, which earlier records already hold."""
    messages = list(mappings(value))
    answered = [n for n, m in enumerate(messages) if m.get("role") in ("assistant", "tool")]
    return (messages[answered[-1] + 1 :] or None) if answered else messages or value


def _content(span: Span, key: str) -> Any:
    holders = [span.attributes, *(found for name, found in span.events if name == DETAILS_EVENT)]
    return next((holder[key] for holder in holders if key in holder), None)


def _fill_outcome(activity: Activity, span: Span) -> None:
    raised: Attributes = {}
    for name, attributes in span.events:
        if name == "exception":
            raised = attributes
    declared = span.attributes.get(ERROR_TYPE)
    escaped = span.status != STATUS_OK and str(raised.get("exception.escaped")) == "True"
    if span.status == STATUS_ERROR or declared or escaped:
        error = {
            "type": raised.get("exception.type") or declared,
            "message": raised.get("exception.message") or span.status_message,
            "status": span.status_message if raised else None,
            "stacktrace": raised.get("exception.stacktrace"),
        }
        outcome = _outcome_of_error(span, declared, error)
        if outcome == "denied" and type(activity) is Call and not _names_itself(activity, error):
            outcome = "error"
        if outcome != "ok" and activity.outcome != "denied":
            activity.outcome = outcome
            activity.error = {k: v for k, v in error.items() if v} or activity.error
    elif span.exception and not isinstance(span.exception, Exception) and span.status != STATUS_OK:
        fail(activity, span.exception)  # the SDK leaves no trace of a cancellation


def _outcome_of_error(span: Span, declared: Any, error: Attributes) -> Outcome:
    """Judge by the exception's class, with its module if the span gives that anywhere."""
    text = f"{error['message']}\n{error['stacktrace']}"[-_TRACEBACK_END:]
    opening = (span.status_message or "").partition(":")[0].partition("(")[0]
    kinds = [str(kind) for kind in (declared, error["type"], opening) if kind]
    qualified = {
        name.rpartition(".")[2]: name for name in (*_RAISED.findall(text), *kinds) if "." in name
    }
    outcomes = (outcome_of(qualified.get(kind, kind), span.scope) for kind in kinds)
    return next((outcome for outcome in outcomes if outcome != "error"), "error")


def _names_itself(call: Call, error: Attributes) -> bool:
    """Return whether a refusal is this call's own, and not that of a call inside it."""
    if REFUSED_INSIDE in str(error["message"]):
        return False
    text = f" {error['message']}\n{error['stacktrace']}".replace("\n", " ")
    return " was not run" not in text or f" {call.name} was not run" in text


def inside(within: Activity, span: Span) -> None:
    """Read a handoff, or the outcome of a call, from a span inside `within`.

    Older instrumentations give a handoff a span of its own, inside the sender's.
    """
    if isinstance(within, Agent) and (target := span.attributes.get(names.OLD_HANDOFF_TARGET)):
        within.counterparty = target
    elif isinstance(within, Agent) and names.OLD_HANDOFF_SENDER in span.attributes:
        note_unnamed_handoff(within)
    outcome = span.attributes.get(names.PARENT_OUTCOME)
    if isinstance(within, Call) and outcome in OUTCOMES and within.outcome != "denied":
        within.outcome = outcome
