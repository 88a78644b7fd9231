"""Reads the records of one journal, with their payloads where a key at hand opens the vault."""

import os
import threading
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import chain, islice, repeat, takewhile
from typing import Protocol
from weakref import WeakKeyDictionary

from otel_witness.errors import EvidenceError
from otel_witness.keys.signers import Signer
from otel_witness.lazy import lazy
from otel_witness.log import streaming
from otel_witness.log.index import Index, Summary
from otel_witness.log.reader import LogReader, Payloads
from otel_witness.log.vault import VaultReader
from otel_witness.query.lookup import Lookup, Narrowing
from otel_witness.records import search
from otel_witness.records.lines import join_lines
from otel_witness.records.payload import TYPES, Payload, decode_payload, parse_json
from otel_witness.records.restore import WITH_STAND_INS
from otel_witness.records.schema import SALT_SIZE, Event, Record, decode_record, decode_records
from otel_witness.tlog.merkle import leaf_hash

_has_types = search.payloads_with(TYPES)
_MAX_KEPT_BYTES = 32 << 20
_ROW_BYTES = 1000
_FEW_ROWS = 16
_READ_TOGETHER = 256


class Row:
    """A record, and what else is known of it. Read its content before the rows run out."""

    altered = False
    """Reading its content showed that the line or its vault entry has been changed."""
    same_call_as: tuple[str, int] | None = None
    """The journal and seq of the decision that `record`, unlike `line`, has been put under."""
    entry: bytes | None = None
    """The ciphertext of its content, if that was read with the line."""

    def __init__(self, reader: "Reader", line: bytes, record: Record) -> None:
        self.reader, self.origin, self.line, self.record = reader, reader.origin, line, record

    @property
    def journal(self) -> str:
        return self.reader.evidence.name

    @property
    def signed(self) -> bool:
        """Whether the journal's checkpoint says that it covers this record."""
        return self.record.seq < self.reader.signed

    @lazy
    def salted(self) -> bytes | None:
        """The salt and then the payload, exactly as committed to."""
        if self.record.commitment is None:
            return None
        try:
            salted = self.reader.content(self.record.seq, leaf_hash(self.line), self.entry)
            if salted is None or sha256(salted).hexdigest() == self.record.commitment:
                return salted
        except EvidenceError:
            pass
        self.altered = True
        return None

    @lazy
    def payload(self) -> Payload | None:
        return None if (salted := self.salted) is None else decode_payload(salted[SALT_SIZE:])

    @lazy
    def payload_to_judge(self) -> Payload:
        """The payload with its stand-ins, which rules then see as they did when it was live."""
        if (salted := self.salted) is None or not _has_types(salted):
            return self.payload or {}
        return decode_payload(salted[SALT_SIZE:], WITH_STAND_INS)

    def payload_json(self) -> bytes | None:
        """Give the payload as stored. A stranger's is checked, as it may be any bytes at all."""
        if self.salted is None:
            return None
        data = self.salted[SALT_SIZE:]
        if not isinstance(self.reader.payloads, VaultReader):
            try:
                parse_json(data.decode())
            except (ValueError, RecursionError):
                what = f"the content of record {self.record.seq} of {self.journal}"
                raise EvidenceError(f"{what} is not JSON") from None
        return data

    def note_unsearched(self) -> None:
        """Remember that a filter could not judge this row, if that was for want of its content."""
        reader = self.reader
        if self.record.commitment is None or self.salted is not None:
            return
        # The vault was listed after the checkpoint was read, so it may lack what is not signed.
        if reader.payloads is None or self.signed:
            reader.unsearched.append(self.record.seq)

    @property
    def time_us(self) -> int:
        """When it happened, which for a late record is before it was written."""
        return self.record.span_time_us or self.record.time_us


def with_content(rows: Iterable[Row], events: Container[str] | None = None) -> Iterator[Row]:
    """Pass on rows, having read ahead the content of all, or of these events."""

    def read_ahead(some: list[Row]) -> Iterator[Row]:
        wanted = some if events is None else [row for row in some if row.record.event in events]
        for reader in (readers := {row.reader for row in wanted}):
            own = wanted if len(readers) == 1 else [row for row in wanted if row.reader is reader]
            reader._read_together(own)
        return letting_go(some)

    unread = iter(rows)
    batches = iter(lambda: list(islice(unread, _READ_TOGETHER)), [])
    return chain.from_iterable(map(read_ahead, batches))


def letting_go(rows: list[Row]) -> Iterator[Row]:
    """Empty a list from its start. A payload may be large, so no row is kept once it is given."""
    rows.reverse()
    return map(list.pop, repeat(rows, len(rows)))


def newest(groups: Iterator[Iterable[Row]], count: int) -> deque[Row]:
    """Take the newest rows, in order, from groups of which the newest comes first."""
    found: deque[Row] = deque()
    while len(found) < count and (rows := next(groups, None)) is not None:
        found.extendleft(reversed(deque(rows, count - len(found))))
    return found


class Conditions(Protocol):
    """What a reader needs of a `Filter`."""

    @property
    def is_empty(self) -> bool: ...

    def narrowing(self, *, content: bool) -> Narrowing: ...

    def search(self) -> search.Search: ...

    def selector(self) -> Callable[[Iterable[Row]], Iterable[Row]]: ...


class _OpenVaults(threading.local):
    """The readers whose vault this thread has open. Past a limit, the first of them is closed."""

    def __init__(self) -> None:
        self.readers: WeakKeyDictionary[Reader, None] = WeakKeyDictionary()

    def add(self, reader: "Reader") -> None:
        descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0
        while len(self.readers) >= (descriptors // 2 if descriptors > 1 else 128):
            next(iter(self.readers)).close()
        self.readers[reader] = None


_OPEN = _OpenVaults()


class Reader:
    """Finds the rows of one journal. Close it after use."""

    def __init__(
        self,
        evidence: LogReader,
        signers: Sequence[Signer],
        *,
        indexed: bool = False,
        for_erasure: bool = False,
    ) -> None:
        """Open a journal. With `indexed` it uses the index, on which no verdict may rest."""
        self.evidence = evidence
        self.index: Index | None = None
        self.skipped = 0
        """How many signed records the index has spared `select` from reading."""
        self.origin, self.signed = str(evidence), 0
        self.payloads: Payloads | None = None
        self.unreadable = 0
        """How many lines `rows` has passed over because they are not records."""
        self.unsearched = array("q")
        """The records that a filter could not judge without their content."""
        self.cut_short: set[tuple[int, int | None]] = set()
        """The first seq and the end of each segment in which a scan ran out of records too soon."""
        self._is_open = False
        self._reads = 0
        self._kept: dict[int, Row] = {}
        self._room = _MAX_KEPT_BYTES if for_erasure else 0
        """An erasure asks for the same rows several times, so they are kept while there is room."""
        self._changed: dict[int, int] = {}
        self._changed_from: int | None = None
        try:
            signed = evidence.checkpoint()
        except EvidenceError:
            return
        self.origin, self.signed = signed.checkpoint.origin, signed.checkpoint.size
        with suppress(FileNotFoundError):  # the whole journal has just been pruned
            self.payloads = evidence.payloads(signed, signers)
        dirs = evidence.dirs if indexed and isinstance(self.payloads, VaultReader) else None
        if dirs and not evidence.is_selection and (signer := signed.signer(signers)):
            self.index = Index(dirs, signer, self.origin, self.signed, for_erasure=for_erasure)

    @property
    def summaries(self) -> dict[int, Summary]:
        """What the index covers of each segment, by its first seq."""
        return {} if self.index is None else self.index.summaries

    def segment_end(self, first: int) -> int | None:
        """Give the first seq of the segment after one, if there is such."""
        firsts = self.evidence.segments.firsts
        return next(iter(firsts[(at := bisect_right(firsts, first)) : at + 1]), None)

    def close(self) -> None:
        if self.payloads is not None:
            self.payloads.close()
        self._is_open = False
        _OPEN.readers.pop(self, None)

    def content(self, seq: int, leaf: bytes, entry: bytes | None = None) -> bytes | None:
        """Read a record's salt and payload, if they are here."""
        if self.payloads is None:
            return None
        if entry is not None and isinstance(self.payloads, VaultReader):
            return self.payloads.open_entry(seq, leaf, entry)
        if not self._is_open:
            _OPEN.add(self)
            self._is_open = True
        self._reads += 1
        return self.payloads.read(seq, leaf)

    def rows(
        self,
        wanted: Conditions,
        last: int | None = None,
        end: int | None = None,
        *,
        segment: int | None = None,
    ) -> Iterator[Row]:
        """Give the matching rows before record `end`, in order: all, or the newest `last`.

        With `segment`, only the one that begins with that record is read.
        """
        narrowing = wanted.narrowing(content=self.payloads is not None)
        groups = self._groups(narrowing, wanted.search(), 0, end, True, last is not None, segment)
        if not wanted.is_empty:
            groups = map(wanted.selector(), groups)
        return chain.from_iterable(groups if last is None else map(newest, [groups], [last]))

    def select(self, some_terms: Collection[str], end: int | None = None) -> Iterator[Row]:
        """Give every row before record `end` that the index does not know to lack these terms."""
        return chain.from_iterable(
            self._groups(Narrowing([some_terms]), search.every_line, 0, end, True)
        )

    def find(self, lines: search.Search, begin: int = 0, end: int | None = None) -> Iterator[Row]:
        """Give the rows that a search finds, from record `begin` and before `end`."""
        narrowing = Narrowing([lines.terms] if isinstance(lines, search.Indexed) else [])
        return chain.from_iterable(self._groups(narrowing, lines, begin, end, False))

    def _groups(
        self,
        narrowing: Narrowing,
        lines: search.Search,
        begin: int,
        end: int | None,
        counting: bool,
        backwards: bool = False,
        segment: int | None = None,
    ) -> Iterator[Iterable[Row]]:
        """Give groups of rows, each in order: what the index allows, and all that it lacks."""
        is_useful = backwards or narrowing != Narrowing([])
        lookup = Lookup(self.index, narrowing) if self.index and is_useful else None

        def scan(low: int, high: int | None, part: streaming.Part | None = None) -> Iterator[Row]:
            part = part or streaming.parts(self.evidence, low)[0]
            rows = self.rows_in(self._to_end(part, low), lines, counting=counting)
            if low > part.first:
                rows = (row for row in rows if row.record.seq >= low)
            return rows if high is None else takewhile(lambda row: row.record.seq < high, rows)

        parts = streaming.parts(self.evidence, begin)
        for part in reversed(parts) if backwards else parts:
            if (end is not None and part.first >= end) or segment not in (None, part.first):
                continue
            known = self.summaries.get(part.first) if lookup else None
            if lookup is None or known is None or known.end == known.first:
                yield scan(begin, end, part)
                continue
            tail = [] if known.end == part.end else [scan(max(begin, known.end), end)]
            yield from tail if backwards else ()
            fetch = partial(self.fetch, known, lines=lines)
            self.skipped += yield from lookup.groups(known, (begin, end), fetch, scan, backwards)
            yield from () if backwards else tail

    def _to_end(self, part: streaming.Part, begin: int) -> Iterator[bytes]:
        """Read a segment from record `begin`, and note if signed records are missing at its end."""
        reached = max(begin, part.first)
        for block in part.blocks:
            yield block
            if (last := search.last_seq(block)) is not None:
                reached = last + 1
        if reached < min(part.end or self.signed, self.signed) and not self.evidence.is_selection:
            self.cut_short.add((part.first, part.end))

    def fetch(
        self, summary: Summary, seqs: Sequence[int], lines: search.Search = search.every_line
    ) -> list[Row] | None:
        """Read those rows of an indexed segment that a search finds. None if it has changed."""
        rows = {seq: self._kept[seq] for seq in seqs if seq in self._kept}
        if lacking := [seq for seq in seqs if seq not in rows]:
            if self.index is None or (stored := self.index.fetch(summary, lacking)) is None:
                return None
            for seq, (line, entry) in zip(lacking, stored, strict=True):
                try:
                    rows[seq] = row = Row(self, line, decode_record(line))
                except EvidenceError:
                    return None
                row.entry = entry
                if self._room > 0:
                    self._kept[seq] = row
                    self._room -= _ROW_BYTES + len(line) + len(entry)
        if lines is search.every_line:
            return [rows[seq] for seq in seqs]
        by_line = {rows[seq].line: rows[seq] for seq in seqs}
        return [by_line[line] for line in lines(join_lines(by_line))]

    def rows_in(
        self, blocks: Iterable[bytes], lines: search.Search, *, counting: bool = False
    ) -> Iterator[Row]:
        """Decode the lines that a search finds in `blocks`, passing over any that is no record."""
        return chain.from_iterable(self._by_block(blocks, lines, counting))

    def _by_block(
        self, blocks: Iterable[bytes], lines: search.Search, counting: bool
    ) -> Iterator[Iterable[Row]]:
        opens_all = False
        for block in blocks:
            found, reads = lines(block), self._reads
            if (records := decode_records(found)) is None:
                yield self._readable(found, counting)
            elif opens_all:
                self._read_together(rows := list(map(Row, repeat(self), found, records)))
                yield rows
                continue
            else:
                yield map(Row, repeat(self), found, records)
            # A caller that wanted nearly all content of one block will want that of the next.
            opens_all = self._reads - reads > max(len(found) * 3 // 4, _FEW_ROWS)

    def _readable(self, lines: list[bytes], counting: bool) -> Iterator[Row]:
        for line in lines:
            try:
                record = decode_record(line)
            except EvidenceError:
                self.unreadable += counting
                continue
            yield Row(self, line, record)

    def _read_together(self, rows: Sequence[Row]) -> None:
        """Read the content of neighbouring rows in one go. What that misses is read when asked."""
        if rows and isinstance(self.payloads, VaultReader) and rows[-1].salted:
            seqs, lines = [row.record.seq for row in rows], [row.line for row in rows]
            for row, salted in zip(rows, self.payloads.read_earlier(seqs, lines), strict=False):
                if salted and sha256(salted).hexdigest() == row.record.commitment:
                    row.salted = salted

    def row(self, seq: int) -> Row | None:
        """Give one row, if the journal holds it."""
        if self.evidence.is_selection:
            row = next(self.find(search.every_line, seq), None)
            return row if row and row.record.seq == seq else None
        firsts = self.evidence.segments.firsts if self.summaries else [0]
        known = self.summaries.get(firsts[bisect_right(firsts, seq) - 1])
        if known and known.first <= seq < known.end and (rows := self.fetch(known, [seq])):
            return rows[0]
        with suppress(EvidenceError, FileNotFoundError):
            (line,) = self.evidence.segments.lines(seq, seq + 1)
            return Row(self, line, decode_record(line))
        return None

    def changed_arguments(self, decision: int) -> int | None:
        """Give the seq of the record with the arguments that a call's body got, if they changed."""
        return self.changed_from(decision).get(decision)

    def changed_from(self, decision: int) -> dict[int, int]:
        """Give the same for every call whose arguments changed, from one decision on or earlier."""
        if self._changed_from is None or decision < self._changed_from:
            firsts, end = self.evidence.segments.firsts, self._changed_from
            self._changed_from = max((first for first in firsts if first <= decision), default=0)
            self._changed = self.changes(self._changed_from, end) | self._changed
        return self._changed

    def changes(self, begin: int, end: int | None) -> dict[int, int]:
        """Find the records with changed arguments from `begin` to `end`, by their decisions."""
        return {
            row.record.decision: row.record.seq
            for row in self.find(search.events(Event.TOOL_ARGUMENTS), begin, end)
            if row.record.decision is not None and row.record.decision_origin is None
        }

    def take_changes(self, found: Iterable[dict[int, int]]) -> None:
        """Take the `changes` of every segment, in order, so that none need be looked for."""
        self._changed = {decision: seq for some in found for decision, seq in some.items()}
        self._changed_from = 0
