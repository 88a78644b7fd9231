"""Keeps a deferred call its first user's when a sender resumes it for another.

The server changes the records as it stores them, since a sender may not read who that user was.
"""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Raw

from otel_witness.api.verdicts import CallFacts
from otel_witness.errors import EvidenceError
from otel_witness.log.deferred import DeferredCall, checksum, stored_payload
from otel_witness.log.layout import JournalDir, folder_name
from otel_witness.log.own import family
from otel_witness.log.reader import LogReader
from otel_witness.recording.ancestry import WHOSE
from otel_witness.recording.events import Call
from otel_witness.recording.outcomes import awaits_retry
from otel_witness.recording.resumption import RESUMED_BY, Resumptions, approval_by, other_user
from otel_witness.records.entries import Entry, RecordRef
from otel_witness.records.payload import (
    TYPES,
    Payload,
    decode_payload,
    encode_payload,
    mentions,
    parse_json,
)
from otel_witness.records.schema import Event
from otel_witness.server.senders import Senders

_log = logging.getLogger("otel_witness")


class ResumedCalls:
    """Serves one commit, at the end that `senders` has followed to."""

    def __init__(self, resumptions: Resumptions, senders: Senders, journal: JournalDir) -> None:
        self._resumptions, self._senders, self._journal = resumptions, senders, journal
        self._listed = resumptions.listed
        self._resumed: dict[int, Payload] = {}
        """The payloads of this commit's decisions that resume a call, by seq."""
        self._done: list[DeferredCall] = []

    def amend(self, entry: Entry, seq: int) -> Entry | None:
        """Give a call's record to its first user. Returns an approval that must come before it."""
        record, approval, deferred = entry.record, None, self._senders.deferred
        try:
            by = _take_resumer(entry)
            if record.server is not None:  # a proxy's client could send another user's ids
                return None
            is_own = deferred and checksum(record.tool, record.call_id) in deferred
            if self._listed.was_listed(record.tool, record.call_id) or is_own:
                if record.event == Event.PRE_TOOL_USE:
                    self._resume(entry, seq)
                elif record.decision is not None and record.decision_origin is None:
                    approval = self._follow(entry, record.decision, by)
            if record.outcome == "deferred" and record.event == Event.POST_TOOL_USE:
                self._defer(entry, seq + (approval is not None))
        except Exception as error:  # a signer may raise anything, and the call must be recorded
            _log.warning("otel-witness cannot tell whose a deferred call is: %r", type(error))
        return approval

    def _matches(self, entry: Entry, decision: Payload) -> list[DeferredCall]:
        record = entry.record
        call = Call(name=record.tool, call_id=record.call_id, model_call=record.model_call)
        call.conversation_id = decision.get("conversation_id")
        arguments = {"arguments": decision["arguments"]} if "arguments" in decision else {}
        return self._resumptions.matches(call, lambda: encode_payload(arguments))

    def _resume(self, entry: Entry, seq: int) -> None:
        if entry.record.requested and entry.record.model_call is None:
            return
        if found := self._matches(entry, sent := decode_payload(entry.payload)):
            first = found[0]
            link = {"resumes": {"origin": first.origin, "seq": first.decision.seq}}
            whose = _whose(sent, "conversation_id") | _whose(first.payload) | link
            entry.record.model_call = first.decision.model_call
            entry.payload = _with(whose, entry.payload)
            self._resumed[seq] = decode_payload(entry.payload)

    def _follow(self, entry: Entry, seq: int, resumer: str | None) -> Entry | None:
        record, decision = entry.record, self._resumed.get(seq)
        if seq < self._senders.size and self._listed.may_have(record.tool, record.call_id):
            decision = stored_payload(self._journal, seq, self._listed.signers(record.agent))
        if decision is None or "resumes" not in decision:
            return None
        sent, whose = decode_payload(entry.payload), _whose(decision)
        entry.payload = _with(whose, entry.payload)
        if record.event != Event.POST_TOOL_USE:
            return None
        if record.outcome in ("ok", "denied", "deferred"):
            self._done += self._matches(entry, decision)
        by = other_user(resumer or sent.get("user_id"), decision)
        is_refused = "GuardrailViolation" in str(sent.get("error"))
        if (approval := approval_by(by, record.outcome, is_refused)) is None:
            return None
        said, payload = approval
        for name in "agent", "tool", "call_id", "trace_id", "span_id", "server", "decision":
            setattr(said, name, getattr(record, name))
        return Entry(said, encode_payload(whose | payload))

    def _defer(self, entry: Entry, seq: int) -> None:
        """List it before the commit. Should that fail, readers find another record there."""
        record, sent = entry.record, decode_payload(entry.payload)
        if awaits_retry(Call(outcome="deferred", result=sent.get("result"))) and _whose(sent):
            self._resumptions.note(
                record.tool, record.call_id, RecordRef(self._journal.name, "", seq)
            )

    def committed(self) -> None:
        """Take off the list the calls that will not be tried again."""
        for earlier in self._done:
            with suppress(Exception):
                self._listed.remove(earlier.file)


def give_back(resumptions: Resumptions | None, service: str, calls: Iterable[CallFacts]) -> None:
    """Have rules, budgets and approvers see the first user of each call that resumes another.

    It reads the store, and raises StorageError if that fails.
    """
    if resumptions is None:
        return
    for call in calls:
        listed, about = resumptions.listed, (call.tool, call.call_id)
        if call.call_id is None or call.decision is None:
            continue
        if listed.was_listed(*about) or listed.may_have(*about):
            with suppress(EvidenceError, LookupError, ValueError):  # it names no stored decision
                journal = family(listed.home, folder_name(service))[-1]
                if LogReader.of(journal).header().origin == call.origin:
                    stored = stored_payload(journal, call.decision, listed.signers(call.agent))
                    if stored is not None and "resumes" in stored:
                        call.content = Raw(_with(_whose(stored), bytes(call.content)))


def _take_resumer(entry: Entry) -> str | None:
    """Take out who resumed a run whose framework goes on naming its first user."""
    if entry.record.event != Event.POST_TOOL_USE or not mentions(entry.payload, RESUMED_BY):
        return None
    if (by := (rest := parse_json(entry.payload)).pop(RESUMED_BY, None)) is None:
        return None
    entry.payload = json.dumps(rest, separators=(",", ":")).encode()
    return str(by)


def _whose(payload: Payload, *names: str) -> Payload:
    return {name: payload[name] for name in names or WHOSE if name in payload}


def _with(whose: Payload, stored: bytes) -> bytes:
    """Replace what an encoded payload says of whose it is, and leave the rest as it was."""
    head, rest = parse_json(encode_payload(whose)), parse_json(stored)
    marks = [mark for mark in rest.pop(TYPES, ()) if not (mark[0] and mark[0][0] in WHOSE)]
    marks += head.pop(TYPES, ())
    head |= {name: value for name, value in rest.items() if name not in (*WHOSE, *head)}
    return json.dumps(head | ({TYPES: marks} if marks else {}), separators=(",", ":")).encode()
