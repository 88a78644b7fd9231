"""Gets a replay's records into their logs, many at a time.

The spans are safely stored meanwhile, so nothing is kept for a retry: after a fault this writes no
more, and the spans are replayed again later.
"""

import logging
from contextlib import suppress
from operator import attrgetter, countOf

from otel_witness.errors import StorageError
from otel_witness.log.held.store import TraceStore
from otel_witness.log.interface import Log
from otel_witness.log.layout import family_name, folder_name, journals_in
from otel_witness.process import observers
from otel_witness.recording.buffered_writer import BufferedWriter
from otel_witness.recording.destinations import Destinations
from otel_witness.records.entries import Entry, RecordRef
from otel_witness.records.schema import Event
from otel_witness.sources.spans.assembly.recorded import RecordedTrace, SeqRange, ranges_of

OVERFLOW = "other_services"
"""The journal of every service or agent past the cap."""

_BATCH_BYTES = 1 << 19
_WHOLE_TRACE_BYTES = 32 << 20
"""A database gets a trace of up to this size in one commit, so that no failover parts a call."""
_LINE_BYTES = 400

_event_of = attrgetter("record.event")
_log = logging.getLogger("otel_witness")


class BatchWriter:
    def __init__(self, store: TraceStore) -> None:
        """Set up the writing of records in batches.

        `store` is told of each journal, and from where, before anything is written to it.
        """
        self.history: RecordedTrace | None = None
        """Set while a trace is replayed that already has records."""
        self.calls = self.records = self._bytes = 0
        self._store = store
        self._most_bytes = _WHOLE_TRACE_BYTES if store.is_remote else _BATCH_BYTES
        self._leaves: dict[RecordRef, bytes] = {}
        self._ends: dict[Log, RecordRef] = {}
        self._synced: set[Log] = set()
        self._pending: dict[Log, list[Entry]] = {}
        self._refs: list[RecordRef] = []
        self._taken: list[tuple[list[SeqRange], list[RecordRef]]] = []
        self._failure: Exception | None = None

    def write(self, log: Log, entry: Entry) -> None:
        pending = self._pending.get(log) if self.history is None else None
        if pending is None and (pending := self._pending_for(log, entry)) is None:
            return
        pending.append(entry)
        self._refs.append(entry.ref)
        self._bytes += len(entry.payload) + _LINE_BYTES
        if self._bytes > self._most_bytes:
            self._append()

    def _pending_for(self, log: Log, entry: Entry) -> list[Entry] | None:
        """Return what waits for a log, unless `entry` is not to be written."""
        if self._failure is not None:
            return None
        try:
            history = self.history
            if history is not None and history.rehearsing:
                history.rehearse(entry.record)
                return None
            if (end := self._ends.get(log)) is None:
                end = self._ends[log] = log.signed_end()
                self._store.intend(end.journal, end.seq)
            if history is None or not history.covers(end, entry):
                return self._pending.setdefault(log, [])
        except Exception as error:  # a signer may raise anything
            self.fail(error)
        return None

    def _append(self) -> None:
        pending, self._pending, self._bytes = self._pending, {}, 0
        try:
            for log, entries in pending.items():
                log.append(entries)
                self.records += len(entries)
                self.calls += countOf(map(_event_of, entries), Event.PRE_TOOL_USE)
                if self._store.is_remote:
                    self._leaves |= {one.ref: one.attempt[1] for one in entries if one.attempt}
        except Exception as error:  # a signer may raise anything
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Write no more, and have `secure` raise."""
        self._failure, self._pending = self._failure or error, {}

    def take_ranges(self) -> list[SeqRange]:
        """Return a list that `secure` fills with where the records since the last call went."""
        ranges: list[SeqRange] = []
        self._taken.append((ranges, self._refs))
        self._refs = []
        if self._bytes > _BATCH_BYTES:
            self._append()
        return ranges

    def secure(self) -> None:
        """Write and sync everything so far, or raise StorageError."""
        self._append()
        try:
            for log in self._ends if self._failure is None else ():
                log.commit()
                self._synced.add(log)
        except Exception as error:
            self.fail(error)
        if self._failure is not None:
            raise StorageError(f"a journal cannot be written: {self._failure}") from self._failure
        for ranges, refs in self._taken:
            ranges += ranges_of(refs, self._leaves)
        self._ends, self._taken, self._refs, self._leaves = {}, [], [], {}

    def seal(self) -> None:
        """Sign what `secure` left for a remote signer's next turn, or raise StorageError."""
        for log in list(self._synced):
            try:
                log.seal()
            except Exception as error:  # a signer may raise anything
                raise StorageError(f"a journal cannot be signed: {error}") from error
            self._synced.discard(log)

    def abandon(self) -> None:
        for log in {*self._ends, *self._synced}:
            with suppress(Exception):
                log.close()


class _Batched(BufferedWriter):
    def __init__(self, log: Log, batches: BatchWriter) -> None:
        super().__init__(log, capacity=0)
        self._batches = batches

    def write(self, entry: Entry) -> None:
        self._batches.write(self.log, entry)


class BatchDestinations(Destinations):
    """Lets senders, who choose the names of journals, bring only so many into being."""

    def __init__(self, live: Destinations, batches: BatchWriter, cap: int) -> None:
        super().__init__(live.settings, live.process, live.on_seal)
        self._batches, self._cap = batches, cap
        self._folders: set[str] = set()

    def _add(self, name: str, agent: str | None) -> BufferedWriter:
        folder = folder_name(name)
        if folder not in self._folders and len(self._folders) < self._cap:
            try:
                self._folders |= {family_name(one.name) for one in journals_in(self.settings.store)}
            except (OSError, StorageError) as error:
                self._batches.fail(error)
        if folder not in self._folders and name != OVERFLOW and len(self._folders) >= self._cap:
            if OVERFLOW not in self.writers:
                message = "otel-witness has its %d journals, so %r and later names share %r"
                _log.warning(message, self._cap, name[:100], OVERFLOW)
            return self.choose(OVERFLOW)
        self._folders.add(folder)
        observers.recording()
        log = self._open(name, agent, moves_on=False)  # a crash is mended where it was intended
        return self.writers.setdefault(name, _Batched(log, self._batches))
