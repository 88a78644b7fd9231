"""One line of a journal."""

from collections.abc import Iterable
from typing import Final, Literal, get_args

import msgspec

from otel_witness.errors import EvidenceError
from otel_witness.interrupts import pass_interruption

FORMAT = 1
MAINTENANCE_JOURNAL = "otel-witness.maintenance"
"""Has the legal holds, and what was done to journals that only an archive has. It is not pruned."""
VERSION = "0.2.0.dev0"
"""Ours, as in pyproject.toml. Asking the installed metadata would slow each first record."""
NO_PREV = "0" * 64
SALT_SIZE = 16
MAX_LINE_BYTES = 1 << 20
MAX_NAME_LENGTH = 1024

FORKED = "fork"
"""The `reason` of a forked child's start. Such a process may end well without a stop."""
RESUMED = "resumed"
"""The `channel` of an approval that was given by resuming a paused run."""

Outcome = Literal["ok", "error", "denied", "cancelled", "deferred", "unknown"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
Route = Literal[
    "python", "typescript", "exporter", "serve", "ingest", "hook", "mcp proxy", "mcp serve"
]
"""How a process gets what it records. It is the `name` of a process_start."""


class Event:
    """The events that this version writes. A reader passes over any other."""

    JOURNAL_OPEN: Final = "journal_open"
    USER_PROMPT_SUBMIT: Final = "user_prompt_submit"
    STOP: Final = "stop"
    SUBAGENT_START: Final = "subagent_start"
    SUBAGENT_STOP: Final = "subagent_stop"
    PRE_TOOL_USE: Final = "pre_tool_use"
    TOOL_ARGUMENTS: Final = "tool_arguments"
    POST_TOOL_USE: Final = "post_tool_use"
    LATE_RESULT: Final = "late_result"
    HANDOFF_SENT: Final = "handoff_sent"
    HANDOFF_RECEIVED: Final = "handoff_received"
    MEMORY: Final = "memory"
    MODEL_CALL: Final = "model_call"
    PROCESS_START: Final = "process_start"
    PROCESS_STOP: Final = "process_stop"
    PROCESS_LOST: Final = "process_lost"
    POLICY: Final = "policy"
    EVALUATION: Final = "evaluation"
    APPROVAL: Final = "approval"
    TOOL_DEFINITION: Final = "tool_definition"
    GAP: Final = "gap"
    REPAIR: Final = "repair"
    ERASURE: Final = "erasure"
    HOLD: Final = "hold"
    ACCESS: Final = "access"
    PRUNE: Final = "prune"
    ROTATION: Final = "rotation"


SEGMENT_END = "segment_end"
"""The reason of a prune record that only ends a segment."""

ACCESSES = {
    "read": "content was read",
    "export": "evidence was exported",
    "erase": "an erasure was asked for",
    "token_create": "a token was made",
    "token_revoke": "a token was revoked",
}
"""What each `reason` of an access record means."""

GAPS = {
    "missing": "the server had stored them, and has them no longer",
    "silent": "a sender went silent before it had sent all",
    "unheard": "a coding agent's hooks did not reach the server",
    "rejected": "they were sent in a form that could not be stored",
}
"""What the `reason` of a gap means, where the word does not say it."""

STARTS = frozenset({Event.PRE_TOOL_USE, Event.USER_PROMPT_SUBMIT, Event.SUBAGENT_START})
ENDS = frozenset({Event.POST_TOOL_USE, Event.STOP, Event.SUBAGENT_STOP})
DECISION_EVENTS = frozenset({Event.PRE_TOOL_USE, Event.STOP})
PROCESS_EVENTS = frozenset(
    {Event.PROCESS_START, Event.PROCESS_STOP, Event.PROCESS_LOST, Event.POLICY}
)
"""These tell of the recording itself, and of no agent or user."""


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """The public part of a record. The journal fills in the first three fields and the last.

    Fields are stored in this order, and left out when None.
    """

    seq: int
    prev: str
    time_us: int
    kind: Literal["decision", "attestation"]
    event: str
    agent: str | None = None
    tool: str | None = None
    call_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    capture: Literal["before", "after"] | None = None
    arguments_bound: bool | None = None
    tier: Literal["minimal", "partial", "full"] | None = None
    outcome: Outcome | None = None
    span_time_us: int | None = None
    decision: int | None = None
    decision_origin: str | None = None
    parent: int | None = None
    counterparty: str | None = None
    binding: str | None = None
    operation: str | None = None
    server: str | None = None
    requested: bool | None = None
    unseen: list[str] | None = None
    model: str | None = None
    provider: str | None = None
    model_call: str | None = None
    process: str | None = None
    version: str | None = None
    # evaluation and approval
    verdict: str | None = None
    enforced: bool | None = None
    policy: str | None = None
    # The journal's records about itself.
    format: int | None = None
    origin: str | None = None
    key: str | None = None
    name: str | None = None
    previous: str | None = None
    successor: str | None = None
    reason: str | None = None
    count: int | None = None
    erased: list[tuple[int, int]] | None = None
    first: int | None = None
    frontier: list[str] | None = None
    # What a prune record stands in for: every record before `first`, or all of `removed`.
    removed: str | None = None
    since_us: int | None = None
    until_us: int | None = None
    calls: int | None = None
    gaps: int | None = None
    # The last line before `first`, if it is the prune record that was written to end its segment.
    last_line: str | None = None
    # Who sent it to a server, and its place among that sender's events.
    sender: str | None = None
    counter: int | None = None
    commitment: str | None = None


def gap_cause(record: Record) -> str:
    """Give a gap's reason, with what that means."""
    return (
        f"{record.reason}: {GAPS[record.reason]}" if record.reason in GAPS else f"{record.reason}"
    )


def attestation(event: str, **fields: object) -> Record:
    """Build an attestation, which a journal has yet to number."""
    return Record(-1, "", 0, "attestation", event, **fields)  # type: ignore[arg-type]


encode_record = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode


def decode_record(line: bytes) -> Record:
    try:
        return _decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        pass_interruption(error)
        raise EvidenceError(f"the line is not a record ({error})") from None


def decode_records(lines: Iterable[bytes]) -> list[Record] | None:
    """Decode many lines, more quickly than one by one. Gives None if one is not a record."""
    try:
        return list(map(_decode, lines))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        pass_interruption(error)
        return None


def clear_text(value: object) -> str | None:
    """Make a name or id fit to stand in a line: valid Unicode of bounded length."""
    if type(value) is str and value.isascii() and len(value) <= MAX_NAME_LENGTH:
        return value or None
    if value is None:
        return None
    text = str.__str__(value) if isinstance(value, str) else str(value)
    return text[:MAX_NAME_LENGTH].encode(errors="backslashreplace").decode() or None
