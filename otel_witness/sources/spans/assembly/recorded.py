"""Finds what the journals already hold of a trace, so that a replay adds only the rest.

Each recording of some of a trace's spans leaves a batch: their outlines, and where their records
are. When more spans come, the outlines are replayed with them, and bring back their lineage.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from otel_witness.errors import EvidenceError
from otel_witness.keys.signers import Signer
from otel_witness.log.layout import Home, JournalDir, is_database
from otel_witness.log.reader import LogReader, Payloads
from otel_witness.records.entries import Entry, RecordRef, mark_stored
from otel_witness.records.lines import start_of
from otel_witness.records.payload import decode_payload
from otel_witness.records.schema import ENDS, SALT_SIZE, STARTS, Event, Record, decode_record
from otel_witness.sources.spans.assembly.held_span import HeldSpan
from otel_witness.tlog.merkle import leaf_hash

_OPENS = "opens"


class SeqRange(msgspec.Struct, array_like=True, gc=False):
    """Records that follow each other in one journal."""

    journal: str
    first: int
    last: int
    leaf: bytes = b""
    """The last one's hash, which vouches for them all. Only a database needs it."""


class RecordedBatch(msgspec.Struct, array_like=True, gc=False):
    runs: list[SeqRange]
    spans: list[HeldSpan] = []
    lent: dict[int, int] = {}
    """Maps each span that only named the user to the span whose record holds that name."""


_UNPACKABLE = OverflowError, UnicodeError, TypeError
_NO_RANGE = SeqRange("", -1, -1)

_pack = msgspec.msgpack.Encoder().encode
unpack_batch = msgspec.msgpack.Decoder(RecordedBatch).decode


def pack_batch(batch: RecordedBatch) -> bytes:
    """Encode a batch. Its records are written by now, so an odd outline must not make this fail."""
    try:
        return _pack(batch)
    except _UNPACKABLE:
        return _pack(RecordedBatch(batch.runs, list(map(_packable, batch.spans)), batch.lent))


def _packable(span: HeldSpan) -> HeldSpan:
    try:
        _pack(span)
    except _UNPACKABLE:
        return HeldSpan(span.span_id, span.parent_id, span.start_ns, span.end_ns)
    return span


class Written(NamedTuple):
    journal: str
    seq: int
    line: bytes


class JournalReader:
    """Reads records back. What has been pruned, erased or damaged is simply not found."""

    def __init__(self, home: Home, signers: Callable[[], Sequence[Signer]]) -> None:
        self._home, self._signers = home, signers
        self.checks = is_database(home)
        """Whether it gives only lines that a holder of the key wrote."""
        self._logs: dict[str, LogReader] = {}
        self._vaults: dict[str, Payloads | None] = {}

    def _log(self, journal: str) -> LogReader:
        if journal not in self._logs:
            self._logs[journal] = LogReader.of(JournalDir(self._home, journal))
        return self._logs[journal]

    def _chained(self, journal: str, begin: int, end: int) -> Iterator[Written]:
        """Yield lines as far as they go. If it `checks`, each must name the one before it."""
        prev = None
        with suppress(EvidenceError, FileNotFoundError):
            for seq, line in enumerate(self._log(journal).segments.lines(begin, end), begin):
                if self.checks:
                    if prev and not line.startswith(start_of(seq, prev)):
                        return
                    prev = leaf_hash(line).hex()
                yield Written(journal, seq, line)

    def lines(self, run: SeqRange) -> list[bytes]:
        found = [one.line for one in self._chained(run.journal, run.first, run.last + 1)]
        return [] if self.checks and found and leaf_hash(found[-1]) != run.leaf else found

    def runs_since(self, journal: str, seq: int) -> dict[str, list[SeqRange]]:
        """Return where each trace's records are, from `seq` to the end of a journal."""
        found: dict[str, list[RecordRef]] = {}
        leaves: dict[RecordRef, bytes] = {}
        kept_from, last = min(self._log(journal).segments.firsts, default=0), None
        with suppress(EvidenceError):
            for last in self._chained(journal, max(seq, kept_from), 1 << 62):
                if (trace_id := decode_record(last.line).trace_id) is not None:
                    found.setdefault(trace_id, []).append(ref := RecordRef(journal, "", last.seq))
                    leaves[ref] = leaf_hash(last.line) if self.checks else b""
        if self.checks and last is not None and self.salted(last) is None:
            return {}  # a journal's newest entry is never erased
        return {trace_id: ranges_of(refs, leaves) for trace_id, refs in found.items()}

    def salted(self, written: Written) -> bytes | None:
        """Return a record's salt and payload."""
        with suppress(EvidenceError, FileNotFoundError):
            if written.journal not in self._vaults:
                log = self._log(written.journal)
                self._vaults[written.journal] = log.payloads(log.checkpoint(), self._signers())
            if (vault := self._vaults[written.journal]) is not None:
                return vault.read(written.seq, leaf_hash(written.line))
        return None

    def close(self) -> None:
        for vault in filter(None, self._vaults.values()):
            vault.close()


def ranges_of(refs: Iterable[RecordRef], leaves: Mapping[RecordRef, bytes]) -> list[SeqRange]:
    """Say where those of some records are that were stored."""
    ranges, last = [], _NO_RANGE
    for ref in refs:
        if ref.seq == last.last + 1 and ref.journal == last.journal:
            last.last += 1
        elif ref.origin is not None:
            ranges.append(last := SeqRange(ref.journal, ref.seq, ref.seq))
        else:
            continue
        if leaves:
            last.leaf = leaves.get(ref, b"")
    return ranges


def _key(span_id: str | None, event: str) -> tuple[str | None, str]:
    """Name a record so that an agent's start is found, whether or not it is outermost now."""
    return span_id, _OPENS if event in STARTS else event


def _hex(span_id: int) -> str:
    return f"{span_id:016x}"


class RecordedTrace:
    def __init__(
        self, reader: JournalReader, trace: bytes, runs: Iterable[SeqRange], old: Iterable[int]
    ) -> None:
        """Set up the lookup of the records that a trace already has.

        `old` are the spans that were replayed to their end. A crash leaves records of others.
        """
        self.rehearsing = False
        self.has_news = False
        """Whether the rehearsal came upon a record that is not there yet."""
        self._handed: dict[bytes | None, tuple[bytes, bytes]] = {}
        """For a handoff's new salt: the salt and payload that its sending was recorded with."""
        self._reader, self._trace, self._runs = reader, trace.hex(), runs
        self._old = set(map(_hex, old))
        self._unsent: set[bytes | None] = set()
        self._same: dict[str | None, str] = {}
        self._written: dict[tuple[str | None, str], list[Written]] = {}
        self._whole: set[str | None] = set()
        """Spans whose records are all there, and stand even if their journal has since ended."""

    def load(self) -> None:
        seen = set()
        for run in self._runs:
            for line in self._reader.lines(run):
                with suppress(EvidenceError):
                    record = decode_record(line)
                    if record.trace_id == self._trace and line not in seen:
                        seen.add(line)
                        found = self._written.setdefault(_key(record.span_id, record.event), [])
                        found.append(Written(run.journal, record.seq, line))
        if self._reader.checks:
            keys = self._written.keys()
            closed = {span_id for span_id, event in keys if event in ENDS}
            self._whole = closed | {span_id for span_id, _ in keys if (span_id, _OPENS) not in keys}

    def rehearse(self, record: Record) -> None:
        self.has_news = self.has_news or record.span_id not in self._old

    def note_duplicate(self, first: str | None, further: int) -> None:
        """Note that a new span describes a call that a span inside it has already recorded."""
        if (first, _OPENS) not in self._written and (_hex(further), _OPENS) in self._written:
            self._same.setdefault(first, _hex(further))

    def opening_payload(self, span_id: int) -> dict[str, Any]:
        """Return the payload of a span's first record, which is empty if it has been erased."""
        found = (self._written.get((_hex(span_id), one), ()) for one in (_OPENS, Event.MODEL_CALL))
        for written in chain.from_iterable(found):
            if (salted := self._reader.salted(written)) is not None:
                return decode_payload(salted[SALT_SIZE:])
        return {}

    def covers(self, end: RecordRef, entry: Entry) -> bool:
        """Return whether a record is there already, in the journal that `end` is in.

        If it is, later records will link to that one. If not, a handoff is given the salt and
        payload that its other side was recorded with.
        """
        if self._has(end, entry):
            return True
        entry.salt, entry.payload = self._handed.get(entry.salt, (entry.salt, entry.payload))
        return False

    def _has(self, end: RecordRef, entry: Entry) -> bool:
        record, salt = entry.record, entry.salt
        span_id = self._same.get(record.span_id, record.span_id)
        copies = self._written.get(_key(span_id, record.event))
        if not copies:
            if record.event == Event.HANDOFF_RECEIVED:  # even an old agent may learn of its sender
                return salt in self._unsent
            if span_id in self._old:  # nothing may be added about a call that has its outcome
                self._unsent.add(salt)
            return span_id in self._old
        written = copies.pop(0)
        if salt is not None and (salted := self._reader.salted(written)) is not None:
            self._handed[salt] = salted[:SALT_SIZE], salted[SALT_SIZE:]
        if written.journal != end.journal:  # what a crash cut short is done over, whole
            return span_id in self._old or span_id in self._whole
        mark_stored(entry, end.journal, end.origin or "", written.seq)
        return True
