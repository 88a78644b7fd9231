"""Writes who did maintenance and why, and takes a forgotten person out of such notes."""

import getpass
import os
import re
from datetime import UTC, datetime
from typing import Any

from otel_witness.errors import UsageError
from otel_witness.records.entries import Entry
from otel_witness.records.payload import Payload, encode_payload
from otel_witness.records.schema import attestation
from otel_witness.records.times import microseconds

ERASED = "[erased]"
MAX_TEXT_LENGTH = 10_000

_IDS = ("user", "conversation", "approver")


def make_note(by: str | None, reason: str | None) -> Payload:
    """Build the payload that says who did something, by default the login name, and why."""
    if by is not None and not by.strip():
        raise UsageError("the name given as `by` is empty")
    if max(len(by or ""), len(reason or "")) > MAX_TEXT_LENGTH:
        raise UsageError(f"`by` and `reason` may have at most {MAX_TEXT_LENGTH:,} characters")
    return {"by": by or login_name()} | ({"reason": reason} if reason else {})


def as_asked(by: str | None, reason: str | None, **ids: object) -> dict[str, Any]:
    """Give the fields with which a request to a server says why, and whom it is about."""
    if by is not None:
        raise UsageError("through a server, the token's name says who did it: leave out `by`")
    return {"reason": reason} | {name: str(one) for name, one in ids.items() if one is not None}


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run as a user that has no name
        return f"uid {os.getuid()}"


def noted(event: str, note: Payload, **fields: object) -> Entry:
    return Entry(attestation(event, **fields), encode_payload(note))


def without(value: Any, forgotten: str, member: str | None = None) -> Any:
    """Copy a note, with an id taken out of its reasons and out of the members that hold ids."""
    if isinstance(value, dict):
        return {name: without(inner, forgotten, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [without(inner, forgotten) for inner in value]
    if member == "reason" and isinstance(value, str):
        word = rf"(?<![^\W_]){re.escape(forgotten)}(?![^\W_])"
        return ERASED.join(re.sub(word, ERASED, s, flags=re.I) for s in value.split(ERASED))
    return ERASED if member in _IDS and value == forgotten else value


def cutoff_us(before: datetime | None) -> int | None:
    """Check a time before which data is to be destroyed, and count its microseconds."""
    if before is None:
        return None
    if not isinstance(before, datetime):
        raise UsageError(f"`before` must be a datetime, and {before!r} is not")
    if before.replace(tzinfo=before.tzinfo or UTC) > datetime.now(UTC):
        raise UsageError(f"{before.isoformat(' ')} is in the future, so everything would go")
    return microseconds(before)
