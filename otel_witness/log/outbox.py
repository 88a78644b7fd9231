"""The records that wait for a server, and the numbered batch of them that is on its way.

Any thread may add. One at a time calls the rest, and may be interrupted at any line: the batch is
then sent again, and the server stores none of it twice.
"""

import os
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from otel_witness.api.events import (
    MAX_BATCH_BYTES,
    MAX_EVENTS,
    SHARED_FIELDS,
    Batch,
    Receipt,
    SentEvent,
)
from otel_witness.interrupts import pass_interruption
from otel_witness.log import loss_markers
from otel_witness.records.entries import Entry, Linker, RecordRef, gap, mark_stored
from otel_witness.records.schema import MAX_LINE_BYTES, Event, Record

MAX_PAYLOAD_BYTES = MAX_BATCH_BYTES - 2 * MAX_LINE_BYTES
_BATCH_BYTES = 512 << 10
"""Only a single event makes a larger batch, so that a backlog passes a proxy's usual limit."""
_PROMPT_US, _LATE_US = 5000, 1_000_000
"""A record that has waited longer is given its own time: any other, and a decision."""
_FORGOTTEN = "?"
"""Stands for the origin of an event that the server has, but can no longer point to."""
_NOWHERE = "!"
"""Stands for the origin before the first answer. No reference has it."""

_FIRST = Record.__struct_fields__.index("event")
_encode = msgspec.json.Encoder().encode


class _Position(NamedTuple):
    sender: str
    first: int = 0
    origin: str | None = None
    is_started: bool = False
    numbered: tuple[tuple[Entry, SentEvent], ...] = ()


class _Linker(Linker):
    """Leaves a decision's inputs out of its payload, as only the server can number them."""

    __slots__ = ("inputs",)

    def _with_inputs(self, payload: bytes, inputs: list[RecordRef]) -> bytes:
        found = [*map(self._seq_here, inputs)]
        self.inputs = None if found[0] is None else [seq for seq in found if seq is not None]
        return payload


class Outbox:
    def __init__(self, name: str) -> None:
        self.name = name
        self.entries: dict[Entry, None] = {}
        """In order. Until one is sent, its record's `time_us` is when it was added."""
        self.size = self.dropped = self.losses = 0
        self.position = _Position(os.urandom(8).hex())
        self._has_gap = self._was_sent = False
        self._room = _BATCH_BYTES

    def add(self, entry: Entry) -> None:
        if entry.ref.origin is None and entry not in self.entries:
            entry.record.time_us = entry.record.time_us or time.time_ns() // 1000
            self.entries[entry] = None
            self.size += len(entry.payload)

    def add_gap(self) -> None:
        """Add a gap for the records that were dropped."""
        count, self.dropped = self.dropped, 0
        if count:
            self.add(gap("overflow", count))

    def batch(self, skew_us: int, deadline_us: int) -> Batch:
        """Return the unanswered batch, or else the next, which is empty if nothing waits.

        The server's clock is `skew_us` ahead. Nobody waits for a decision past `deadline_us`.
        """
        if not self.position.numbered:
            self._was_sent = False
            self.position = self._number(self.position)
        sender, first, origin, _, numbered = self.position
        now, events = time.time_ns() // 1000, []
        deadline_us = min(deadline_us, now + _LATE_US)
        for entry, event in numbered:
            record, age = entry.record, now - entry.record.time_us
            if record.capture == "before":
                is_late = entry.ref.overdue or (age > _LATE_US and record.event == Event.STOP)
                event.capture = "after" if is_late else "before"
            is_awaited = event.capture == "before"
            if is_awaited:
                deadline_us = min(deadline_us, record.time_us + _LATE_US)
            if record.span_time_us is None and (
                entry.ref.overdue or age > (_LATE_US if is_awaited else _PROMPT_US)
            ):
                event.span_time_us = max(record.time_us + skew_us, 0)
            events.append(msgspec.Raw(_encode(event)))
        retry, self._was_sent = self._was_sent, True
        batch = Batch(self.name, sender, first, events, origin, retry)
        batch.waiting = max(len(self.entries) - len(events), 0) + self.dropped
        batch.time_us, batch.deadline_us = max(now + skew_us, 0), max(deadline_us + skew_us, 0)
        return batch

    def _number(self, position: _Position) -> _Position:
        if position.origin is None:  # a first batch may link to what another process stored
            links = (entry.decision or entry.parent for entry in list(self.entries))
            known = (ref.origin for ref in links if ref and ref.origin != _FORGOTTEN)
            position = position._replace(origin=next(filter(None, known), None))
        linker, room = _Linker(position.origin or _NOWHERE, self._has_gap), self._room
        numbered: list[tuple[Entry, SentEvent]] = []
        for entry in list(self.entries):
            if numbered and (len(entry.payload) > room or len(numbered) == MAX_EVENTS):
                break
            if (event := self._event(entry, linker)) is None:
                self._remove(entry)
                continue
            entry.record.seq = -1 - len(numbered)
            linker.add(entry)
            numbered.append((entry, event))
            room -= len(entry.payload) + 400
            if event.unseen or event.event == Event.PROCESS_STOP:  # a long line, or a sender's last
                break
        return _Position(*position[:4], tuple(numbered))

    def _event(self, entry: Entry, linker: _Linker) -> SentEvent | None:
        record, capture, linker.inputs = entry.record, entry.record.capture, None
        if len(entry.payload) > MAX_PAYLOAD_BYTES:
            self._replace(entry)
        elif entry.ref.origin is None and linker.link(entry) is not None:
            record.capture = capture  # whether it is overdue is decided each time it is sent
            event = SentEvent(  # type: ignore[call-arg]
                *astuple(record)[_FIRST : _FIRST + SHARED_FIELDS],
                record.name, record.reason, record.count, record.since_us, linker.inputs,
                entry.salt and entry.salt.hex(), msgspec.Raw(entry.payload),
            )  # fmt: skip
            if b"\\ud" in entry.payload:
                event.payload, event.payload_text = msgspec.Raw(b"{}"), entry.payload.decode()
            if event.decision_origin in ("", _FORGOTTEN):
                event.decision = event.decision_origin = None
            try:
                _encode(event)
            except (TypeError, ValueError) as error:
                pass_interruption(error)
                self._replace(entry)
            else:
                return event
        else:
            return None
        return self._event(entry, linker)

    def _replace(self, entry: Entry) -> None:
        """Put a gap in the place of a record that can never be sent."""
        (record := gap("value", 1).record).time_us = entry.record.time_us
        self.size -= len(entry.payload)
        entry.record, entry.payload, entry.ref = record, b"{}", RecordRef()
        entry.decision = entry.parent = entry.closes = entry.inputs = entry.salt = None
        self.losses += 1
        loss_markers.report(self.name, "value", 1)

    def _remove(self, entry: Entry) -> None:
        self.entries.pop(entry, None)
        self.size = self.size - len(entry.payload) if self.entries else 0

    def shrink(self) -> bool:
        """Make less of a batch that was refused for its size. False if there can be no less."""
        numbered = self.position.numbered
        if len(numbered) > 1:
            self._room = sum(len(entry.payload) + 400 for entry, _ in numbered) // 2
        elif numbered and len(numbered[0][0].payload) > 4096:
            self._replace(numbered[0][0])
        else:
            return False
        self.position = _Position(*self.position[:4])
        return True

    def take_receipt(self, receipt: Receipt) -> bool:
        """Mark the batch's entries as stored or rejected, as the server's receipt says.

        Returns False if the receipt is not one for this batch.
        """
        sender, first, origin, is_started, numbered = self.position
        if sum(abs(run.count) for run in receipt.stored) != len(numbered):
            return False
        places = [(run.origin, run.seq + n) for run in receipt.stored for n in range(run.count)]
        if len(places) != len(numbered):
            return False
        for index, (entry, event) in enumerate(numbered):
            if index in receipt.rejected:
                self.losses, self._has_gap = self.losses + 1, True
                loss_markers.report(self.name, "rejected", 1, f" ({receipt.rejected[index]!a})")
            else:
                mark_stored(entry, self.name, places[index][0] or _FORGOTTEN, places[index][1])
            self._has_gap = self._has_gap or event.event == Event.GAP
            is_started = is_started or event.event == Event.PROCESS_START
            origin = places[index][0] or origin
            self._remove(entry)
        if numbered and numbered[-1][1].event == Event.PROCESS_STOP:
            self.position = _Position(os.urandom(8).hex(), 0, origin)
        else:
            self.position = _Position(sender, first + len(numbered), origin, is_started)
        return True

    def count_unsent(self) -> int:
        records = [entry.record for entry in list(self.entries)]
        return self.dropped + sum(r.count or 1 if r.event == Event.GAP else 1 for r in records)
