"""Records on their way into a log, and the links between them.

A record's number is known only once it is appended, so links are held as references, and the log
turns them into numbers. A record and those that name it can therefore wait, or travel, together.
"""

from operator import attrgetter

from msgspec import Struct, field
from orjson import dumps

from otel_witness.records.schema import Event, Record, attestation

MAX_INPUTS = 16
"""A decision names this many of its agent's latest results. `parent` leads to the rest."""

_origin_of, _seq_of = attrgetter("origin"), attrgetter("seq")


class RecordRef(Struct, eq=False, gc=False):
    """Where a record is. `origin` is None until the log has it."""

    journal: str = ""
    origin: str | None = None
    seq: int = -1
    closed: bool = False
    """The log has the end of what this record opened."""
    overdue: bool = False
    """The tool had to run before this record could be stored."""
    awaited: bool = False
    """Whoever ends what this record opened will await the record of that."""


class Entry(Struct, eq=False, gc=False):
    record: Record
    payload: bytes = b"{}"
    decision: RecordRef | None = None
    parent: RecordRef | None = None
    closes: RecordRef | None = None
    inputs: list[RecordRef] | None = None
    """An agent's opening record, and then the results that it could have seen."""
    salt: bytes | None = None
    ref: RecordRef = field(default_factory=RecordRef)
    attempt: tuple[int, bytes] | None = None
    """The seq and leaf hash with which a log last began to write it, and may have finished."""


def gap(reason: str, count: int | None) -> Entry:
    return Entry(attestation(Event.GAP, reason=reason, count=count))


class Linker:
    """Turns the links of entries into numbers. No reference changes until a write has succeeded."""

    __slots__ = ("_closed", "_seqs", "has_gap", "origin")

    def __init__(self, origin: str, has_gap: bool = False) -> None:
        self.origin, self.has_gap = origin, has_gap
        self._seqs: dict[RecordRef, int] = {}
        self._closed: set[RecordRef | None] = set()

    def add(self, entry: Entry) -> None:
        """Let the later entries of the same write link to this one."""
        self._seqs[entry.ref] = entry.record.seq
        self._closed.add(entry.closes)
        self.has_gap = self.has_gap or entry.record.event == Event.GAP

    def link(self, entry: Entry) -> bytes | None:
        """Fill in a record's links, and return its payload, or None if it must be left out.

        Left out are a second end of one call or run, and an outcome whose decision was never
        made. Either is what an interruption can leave, and either would break the journal.
        """
        record, parent, origin = entry.record, entry.parent, self.origin
        if (closes := entry.closes) is not None:
            if closes.closed or closes in self._closed:
                return None
            if closes.origin is None and not (closes in self._seqs or self.has_gap):
                return None
        elif entry.ref.overdue:
            record.capture = "after"
        if (decision := entry.decision) is not None:
            if decision is not closes and (decision.closed or decision in self._closed):
                record.decision = record.decision_origin = None
                parent = decision
            elif decision.origin is None:
                record.decision = self._seqs.get(decision)
            else:
                record.decision = decision.seq
                record.decision_origin = None if decision.origin == origin else decision.origin
        if parent is not None:
            record.parent = parent.seq if parent.origin == origin else self._seqs.get(parent)
        return self._with_inputs(entry.payload, entry.inputs) if entry.inputs else entry.payload

    def _with_inputs(self, payload: bytes, inputs: list[RecordRef]) -> bytes:
        origin, seqs = self.origin, self._seqs
        if [*map(_origin_of, inputs)].count(origin) == len(inputs):  # as nearly always
            found = [*map(_seq_of, inputs)]
        elif seqs.keys() >= set(inputs):  # as in a batch
            found = [*map(seqs.__getitem__, inputs)]
        elif inputs[0].origin != origin and inputs[0] not in seqs:
            return payload
        else:
            found = [*filter(None, map(self._seq_here, inputs))]
        if len(payload) > 2:
            return b'{"inputs":%b,%b' % (dumps(found), payload[1:])
        return dumps({"inputs": found})

    def _seq_here(self, ref: RecordRef) -> int | None:
        return ref.seq if ref.origin == self.origin else self._seqs.get(ref)


def mark_stored(entry: Entry, journal: str, origin: str, seq: int) -> None:
    if entry.closes is not None:
        entry.closes.closed = True
    ref = entry.ref
    ref.journal, ref.seq = journal, seq
    ref.origin = origin  # last, as this is what says that it is stored


class UnfitRecord(Exception):
    """An entry's record can never be encoded."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
