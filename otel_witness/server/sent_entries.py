"""Turns the events that senders posted into entries. None can make a journal invalid."""

import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import astuple

from otel_witness.api.events import SENT_EVENTS, SHARED_FIELDS, Batch, Receipt, Run, SentEvent
from otel_witness.errors import EvidenceError
from otel_witness.records.entries import Entry, RecordRef, gap
from otel_witness.records.payload import as_stored, decode_payload
from otel_witness.records.schema import DECISION_EVENTS, MAX_LINE_BYTES, Event, Record
from otel_witness.server.resumed_calls import ResumedCalls
from otel_witness.server.senders import VERDICTS, Sender, Senders, verdict_mark
from otel_witness.verification.scan import NOTABLE

_decode = msgspec.json.Decoder(SentEvent).decode
_MAX_UNSEEN_BYTES = MAX_LINE_BYTES // 2


class Posted:
    """A batch, read. Without a `batch`, the events are the server's own, and may be of any kind."""

    __slots__ = ("batch", "events", "origin", "policy", "receipt")

    def __init__(
        self, batch: Batch | None, own: Sequence[SentEvent] = (), origin: str | None = None
    ) -> None:
        self.batch, self.events, self.origin = batch, list(own), batch.origin if batch else origin
        self.receipt = Receipt([])
        self.policy: SentEvent | None = None
        """The server's rules, as the batch arrived."""
        for index, raw in enumerate(batch.events if batch else ()):
            try:
                self.events.append(_read(raw))
            except (ValueError, msgspec.DecodeError, RecursionError, EvidenceError) as error:
                self.receipt.rejected[index] = str(error)[:200]
                self.events.append(SentEvent(Event.GAP, reason="rejected", count=1))


def _read(raw: msgspec.Raw) -> SentEvent:
    event = _decode(raw)
    if event.event not in SENT_EVENTS:
        raise ValueError(f"a sender cannot record {event.event!a}")
    if event.unseen and len(msgspec.json.encode(event.unseen)) > _MAX_UNSEEN_BYTES:
        raise ValueError("`unseen` is too long")
    payload = bytes(event.payload)
    if event.payload_text is not None:
        payload, event.payload_text = event.payload_text.strip().encode(), None
        decode_payload(payload)  # nothing has checked that it is JSON
    event.payload = msgspec.Raw(as_stored(payload))
    return event


def _mark_late(record: Record, batch: Batch) -> None:
    """Mark an event that was held up on its way, or here, for longer than its sender waits."""
    record.span_time_us = record.span_time_us or batch.time_us
    if record.capture == "before" and not batch.strict:
        record.capture = "after"


class Commit:
    """Gathers the entries of one append, at the end that `senders` has followed to."""

    def __init__(self, senders: Senders, segment: int, resumed: ResumedCalls | None = None) -> None:
        self.entries: list[Entry] = []
        self._senders, self._segment, self._resumed = senders, segment, resumed
        self._now_us = time.time_ns() // 1000
        self._closed: set[int] = set()
        self._marks: set[str | None] = set()
        self._added: dict[str, Sender] = {}
        """How each sender in this commit will be after it."""

    def add(self, posted: Posted) -> None:
        """Add those of a batch's events that are not stored, and fill in its receipt."""
        batch, events, runs, name, done = posted.batch, posted.events, [], None, 0
        if batch is None:
            events = [event for event in events if self._is_new(event)]
        else:
            name = batch.sender
            sender = self._added.get(name) or self._senders.by_id.get(name) or Sender()
            if batch.first > sender.next:
                self._add_missing(name, sender, batch.first)
            elif batch.first < sender.next:
                done = min(sender.next - batch.first, len(events))
                runs = sender.locate(batch.first, batch.first + done)
        places = [(run.origin, run.seq + n) for run in runs for n in range(run.count)]
        has_start = False
        for index in range(done, len(events)):
            entry = self._entry(events[index], posted.origin, places, index)
            seq = self._senders.size + len(self.entries)
            if entry.record.call_id and self._resumed and (own := self._resumed.amend(entry, seq)):
                self.entries.append(own)
                seq += 1
            self.entries.append(entry)
            places.append((self._senders.origin, seq))
            if index > done and runs[-1].seq + runs[-1].count == seq:
                runs[-1].count += 1
            else:
                runs.append(Run(self._senders.origin, seq, 1))
            has_start = has_start or entry.record.event == Event.PROCESS_START
            if batch is not None:
                entry.record.sender, entry.record.counter = name, batch.first + index
                if batch.deadline_us is not None and batch.deadline_us < self._now_us:
                    _mark_late(entry.record, batch)
        posted.receipt.stored = runs
        if batch is not None:
            origin, started = sender.started_at
            is_known = (
                sender.process and origin == self._senders.origin and started >= self._segment
            )
            posted.receipt.needs_start = not (has_start or is_known)
            if done < len(events):
                self._added[batch.sender] = Sender(batch.first + len(events), runs)

    def _is_new(self, event: SentEvent) -> bool:
        """Return False for a policy that the segment has, or a verdict that a retry repeats."""
        senders = self._senders
        if event.event == Event.POLICY:
            mark, is_stored = (
                event.policy,
                senders.policies.get(event.policy or "", -1) >= self._segment,
            )
        elif event.event in VERDICTS and event.decision is not None:
            mark = f"{event.decision} {verdict_mark(event)}"
            is_stored = verdict_mark(event) in senders.verdicts_on(event.decision)
        else:
            return True
        is_new = not is_stored and mark not in self._marks
        self._marks.add(mark)
        return is_new

    def _add_missing(self, name: str, sender: Sender, first: int) -> None:
        """Record that events which the sender saw answered are not here."""
        self.entries.append(entry := gap("missing", first - sender.next))
        entry.record.sender, entry.record.counter = name, first - 1
        entry.record.span_time_us = sender.last_us or None
        self._added[name] = Sender(first)

    def _entry(
        self, event: SentEvent, origin: str | None, places: list[tuple[str | None, int]], index: int
    ) -> Entry:
        here, end = self._senders.origin, self._senders.size + len(self.entries)

        def place(link: int, origin: str | None = origin) -> tuple[str | None, int]:
            if link >= 0:
                return origin, link
            return places[-1 - link] if -1 - link < index else (None, 0)

        def seq_here(link: int) -> int | None:
            found, seq = place(link)
            return seq if found == here and seq < end else None

        record = Record(
            -1, "", 0, "decision" if event.event in DECISION_EVENTS else "attestation",
            *astuple(event)[:SHARED_FIELDS],
        )  # fmt: skip
        record.name, record.reason = event.name, event.reason
        record.count, record.since_us = event.count, event.since_us
        record.decision = record.decision_origin = None
        record.parent = None if event.parent is None else seq_here(event.parent)
        if event.decision is not None and record.kind == "attestation":
            found, seq = place(event.decision, event.decision_origin or origin)
            if found == here and not self._is_open(seq):
                record.parent = seq if seq < end else None
            elif found is not None:
                record.decision, record.decision_origin = seq, None if found == here else found
        if record.event == Event.POST_TOOL_USE:
            if record.decision is None:  # a call has one outcome, and an outcome needs its call
                record.event = Event.LATE_RESULT
            elif record.decision_origin is None:
                self._closed.add(record.decision)
        elif record.event in NOTABLE:  # a verifier would pass over one that is about a call
            record.decision = record.decision_origin = None
        entry = Entry(record, bytes(event.payload))
        entry.salt = bytes.fromhex(event.salt) if event.salt else None
        if event.inputs and (seqs := list(map(seq_here, event.inputs)))[0] is not None:
            entry.inputs = [RecordRef("", here, seq) for seq in seqs if seq is not None]
        return entry

    def _is_open(self, seq: int) -> bool:
        if seq in self._closed:
            return False
        if (index := seq - self._senders.size) < 0:
            return seq in self._senders.open_calls
        return index < len(self.entries) and self.entries[index].record.event == Event.PRE_TOOL_USE
