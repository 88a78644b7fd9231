"""What the input of a Claude Code hook says. Commands and the Agent SDK get the same input.

This only reads. Pairing the start of a call or an agent with its end is left to the caller.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import UNSET, Struct

from otel_witness.records.schema import Outcome

MAIN_AGENT = "claude-code"
"""The agent of a session that was not started with `--agent`."""

_DELEGATING_TOOLS = ("Agent", "Task")
_DEFAULT_SUBAGENT = "general-purpose"
_DENIAL = re.compile(
    r"PreToolUse:\S+ hook |Hook PreToolUse:|Claude requested permissions to "
    r"|The user doesn't want to |Permission (?:to use|for this) .{0,4096}?\b(?:been|was) denied"
    r"|(?:This|\S+ (?:in|to)) [^\n]{0,4096}?\b(?:needs approval|requires approval|was blocked)",
    re.DOTALL,
)
"""How Claude Code begins to say that a hook, the user or its permissions refused a call."""

Kind = Literal[
    "run_start", "run_end", "subagent_start", "subagent_end", "call_start", "call_end", "call_over"
]
"""`call_over` comes for every call of a batch. It ends one that started and got no `call_end`:
it was denied, or that event was lost. One that never started had no such tool, or bad input."""

KINDS: dict[str, Kind] = {
    "UserPromptSubmit": "run_start",
    "Stop": "run_end",
    "StopFailure": "run_end",
    "Interrupt": "run_end",
    "SubagentStart": "subagent_start",
    "SubagentStop": "subagent_end",
    "PreToolUse": "call_start",
    "PostToolUse": "call_end",
    "PostToolUseFailure": "call_end",
    "PostToolBatch": "call_over",
}
"""The hook events worth subscribing to."""


class HookEvent(Struct):
    kind: Kind
    session_id: str | None
    agent: str
    agent_id: str | None
    """Set for a sub-agent, and for what it does."""
    tool: str | None = None
    call_id: str | None = None
    input: Any = UNSET
    """The prompt, or the arguments. At a call's end, those that it ran with after any rewriting."""
    paths: Any = None
    """The files that the arguments lead to. See `file_paths`."""
    counterparty: str | None = None
    """The sub-agent that a call hands work to."""
    started: str | None = None
    """The id of the sub-agent that a call's result says it started."""
    alias: str | None = None
    """Another id of the sub-agent, by which the call that started it may know it."""
    unguardable: str | None = None
    """Why rules could not judge all that the call would go on to do."""
    rejects: bool = False
    """The user ended the turn by rejecting a call. The event does not say which."""
    in_process: bool = False
    """The tool is one that a program on the Agent SDK serves itself."""
    outcome: Outcome = "ok"
    result: Any = UNSET
    error: Any = None
    redacted: dict[str, Any] = {}
    """What its sender took out of each member."""


def read_hook(given: Mapping[str, Any]) -> list[HookEvent]:
    """Convert a hook's input to events.

    It gives one event, or one for each call of a batch, or none if it is of no interest.
    """
    name = given.get("hook_event_name", "")
    if (kind := KINDS.get(name)) is None:
        return []
    agent_id = given.get("agent_id") or None
    agent = given.get("agent_type") or (_DEFAULT_SUBAGENT if agent_id else MAIN_AGENT)
    events = []
    for part in given.get("tool_calls") or () if kind == "call_over" else (given,):
        event = HookEvent(kind, given.get("session_id"), agent, agent_id)
        if kind.startswith("call_"):
            _read_call(event, part)
        else:
            event.input = part.get("prompt", UNSET)
            event.result = part.get("last_assistant_message", UNSET)
        if name.endswith("Failure"):
            event.outcome = "cancelled" if part.get("is_interrupt") else "error"
            event.error = part.get("error")
        elif name == "Interrupt":
            event.outcome, event.rejects = "cancelled", part.get("reason") == "permission_denied"
        events.append(event)
    return events


def _read_call(event: HookEvent, part: Mapping[str, Any]) -> None:
    event.tool, event.call_id = part.get("tool_name"), part.get("tool_use_id")
    event.input = part.get("tool_input", UNSET)
    server = part.get("mcp_server")
    event.in_process = isinstance(server, Mapping) and server.get("source") == "sdk"
    if event.tool in _DELEGATING_TOOLS and isinstance(event.input, Mapping):
        event.counterparty = str(event.input.get("subagent_type") or _DEFAULT_SUBAGENT)
    if event.kind == "call_over":
        event.outcome, event.error = "denied", part.get("tool_response")
        if not (event.error is None or was_never_started(event) or tells_of_a_denial(event)):
            event.result, event.error = event.error, None  # it may be output, and not to be kept
    else:
        event.result = part.get("tool_response", UNSET)


def was_never_started(event: HookEvent) -> bool:
    """Return whether this is the end of a call with no such tool, or with invalid input."""
    return event.kind == "call_over" and "<tool_use_error>" in str(event.error)


def tells_of_a_denial(event: HookEvent) -> bool:
    """Return whether a `call_over` has Claude Code's own words for a call that it refused."""
    told = event.error.get("message") if isinstance(event.error, dict) else event.error
    return isinstance(told, str) and _DENIAL.match(told) is not None


def denial(reason: str) -> dict[str, Any]:
    """Return the answer to PreToolUse that refuses the call. To let it go on, answer nothing."""
    decision = {"permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}
