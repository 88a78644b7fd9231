"""Gets records into one log, whatever goes wrong on the way.

A record that cannot be stored at once joins a queue, and its thread then hands the whole queue to
the log, which stores an entry once however often it is given. So this takes no lock, and can be
interrupted at any line.
Records that cannot be written wait, in order. Those that do not fit are counted in a `gap` record
that stands where they would have been.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from otel_witness import locks, metrics, process, scheduler
from otel_witness.errors import Busy, StorageError, WitnessError
from otel_witness.interrupts import ignoring, pass_interruption
from otel_witness.log import loss_markers
from otel_witness.log.interface import Log, Patience
from otel_witness.metrics import totals
from otel_witness.records.entries import Entry, RecordRef, UnfitRecord, gap
from otel_witness.records.schema import Event
from otel_witness.waiting import off_loop, on_event_loop

BACKLOG_BYTES = 64 << 20
BRIEF = 0.005
"""Seconds that code on an event loop waits for another process, if it cannot await."""
_IN_TRANSIT_RECORDS, _IN_TRANSIT_BYTES = 10_000, 1 << 30
"""The least that may wait for a log that is only busy."""

_log = logging.getLogger("otel_witness")


def is_full(records: int, size: int, capacity: int, *, is_failing: bool) -> bool:
    if is_failing:
        return records > capacity or size > BACKLOG_BYTES
    return records > max(capacity, _IN_TRANSIT_RECORDS) or size > _IN_TRANSIT_BYTES


class BufferedWriter:
    """Only `secure` raises an error of its own."""

    max_payload = sys.maxsize

    def __init__(self, log: Log, *, capacity: int, sync: bool = False) -> None:
        self.log, self.name = log, log.name
        self._capacity, self._sync = capacity, sync
        self.losses = 0
        """Grows whenever a record, or a part of one, is given up."""
        self.reset()
        process.reset_on_fork(self)
        metrics.watch(self, "waiting")

    def reset(self) -> None:
        self.waiting: dict[Entry, None] = {}
        self._bytes = self._dropped = self._failures = 0
        self._problem: BaseException | None = None
        self._marked = self._handed_over = self._signer_failed = False

    @property
    def is_strict(self) -> bool:
        """Whether the log itself demands that no call runs before its decision is stored."""
        return False

    def count_waiting(self) -> int:
        return len(self.waiting)

    def write(self, entry: Entry) -> None:
        """Append a record. On an event loop, leave to another thread whatever would wait."""
        try:
            if self.waiting or self._dropped or self._marked or not self.log.try_append(entry):
                self._queue(entry)
            elif self._sync:
                self._sync_soon()
        except BaseException:
            if not self._dropped:  # only the log can tell whether it was stored
                self.waiting[entry] = None
            scheduler.later(self._retry)
            raise

    def _queue(self, entry: Entry) -> None:
        patience = 0 if on_event_loop() else None
        if self._dropped and not self._drain(patience):
            self._dropped += 1
            self.losses += 1
            totals.lost["overflow"] += 1
            return
        self.waiting[entry] = None
        if (patience == 0 and self._bytes) or not self._drain(patience):
            self._keep_or_drop(entry)
        elif self._sync:
            self._sync_soon()

    def _sync_soon(self) -> None:
        self._hand_over() if on_event_loop() else self.sync()

    def catch_up(self) -> None:
        """Write what was queued while this thread held a lock, as far as `write` would."""
        if self.waiting and not self._drain(0 if on_event_loop() else None):
            self._hand_over()

    def wait(self, decision: RecordRef | None = None) -> None:
        """Finish what `write` left to another thread, for a caller that cannot await.

        A `decision` that is still not stored will say that its tool ran first.
        """
        if (self.waiting or self._sync) and on_event_loop():
            patient = not self._marked and self._problem is None
            if patient and self._drain(BRIEF) and self._sync:
                self.sync(BRIEF)
        if decision is not None and decision.origin is None:
            self._give_up_on(decision)

    def wait_to_run(self, decision: RecordRef | None) -> None:
        """Wait as `wait` does, for a hook that can still stop its call."""
        self.wait(decision)

    async def wait_async(self, decision: RecordRef | None = None) -> None:
        """Await what `write` left to another thread."""
        if self.waiting and self._problem is None:
            with ignoring(Exception):  # the task that `write` handed over deals with a fault
                await self.log.append_async(list(self.waiting))
        if self._sync and self._problem is None:
            await off_loop(self.sync)
        if decision is not None and decision.origin is None:
            self._give_up_on(decision)

    def _give_up_on(self, decision: RecordRef) -> None:
        decision.overdue = True
        self._mark(None)

    def lose(self, reason: str, count: int = 1) -> None:
        """Record that something could not be recorded."""
        self.losses += 1
        self.write(gap(reason, count))
        loss_markers.report(self.name, reason, count)

    def is_signer_in_doubt(self) -> bool:
        return self.log.is_signer_in_doubt()

    def secure(self, patience: Patience = None) -> None:
        """Write and sync everything so far, or raise StorageError, as also if the signer fails."""
        self._store(partial(self.log.sync, check_signer=True), patience)

    def sync(self, patience: Patience = None) -> None:
        """Write and sync everything so far, if that can be done."""
        with suppress(StorageError):
            self._store(self.log.sync, patience)

    def _store(self, finish: Callable[[Patience], None], patience: Patience) -> None:
        if not self._drain(patience, insist=True):
            cause = self._problem or "it is busy"
            raise StorageError(f"journal {self.name!r} cannot be written: {cause}")
        try:
            finish(patience)
        except Exception as error:  # a signer may raise anything
            pass_interruption(error)
            raise StorageError(f"journal {self.name!r} cannot be signed: {error}") from error

    def flush(self, patience: Patience = None) -> bool:
        """Write, sync and sign everything so far, and return whether that could be done."""
        try:
            self._store(self.log.seal, patience)
        except StorageError:
            return False
        return True

    def close(self) -> None:
        """Flush, and give up open files. Writing afterwards still works."""
        if self.flush() or self.flush():
            with ignoring(OSError, WitnessError):  # all that was flushed is sealed already
                self.log.close()
        elif count := self._unwritten():
            self._mark(count)
            message = "otel-witness is stopping with %d records of %r unwritten: %s"
            _log.error(message, count, self.name, self._problem)

    def _drain(self, patience: Patience, insist: bool = False) -> bool:
        """Hand the queue to the log. Returns whether all that was in it is stored.

        Only a caller that will `insist` tries a signer that has failed, which may take seconds.
        """
        waiting = self.waiting
        if self._signer_failed and not insist:
            return False
        while True:
            batch = list(waiting)
            try:
                if self._problem is not None:  # so that a long backlog is not encoded in vain
                    self._probe(batch[:1], patience)
                if batch:
                    self.log.append(batch, patience)
                for entry in batch:
                    waiting.pop(entry, None)
            except Busy:
                return False
            except UnfitRecord as unfit:
                self._replace(unfit.entry)
                continue
            except Exception as error:  # a signer may raise anything
                pass_interruption(error)
                self._failed(error)
                return False
            if not self._dropped:
                break
            self._queue_gap()
        if self._bytes or self._marked or self._problem is not None:
            self._bytes, self._failures, self._problem, self._signer_failed = 0, 0, None, False
            self._mark(None if waiting and self._marked else 0)
        return True

    def _probe(self, first: list[Entry], patience: Patience) -> None:
        for entry in first:
            self.log.append(first, patience)
            self.waiting.pop(entry, None)

    def _replace(self, entry: Entry) -> None:
        """Put a gap in the place of a record that can never be encoded."""
        entry.record, entry.payload, entry.ref = gap("value", 1).record, b"{}", RecordRef()
        entry.decision = entry.parent = entry.closes = entry.inputs = None
        loss_markers.report(self.name, "value", 1)

    def _failed(self, error: Exception) -> None:
        totals.failed["write"] += 1
        is_first, self._problem = self._problem is None, error.with_traceback(None)
        self._mark(None)
        self._signer_failed = not isinstance(error, OSError) or error.errno is None  # not the disk
        scheduler.later(self._retry)
        if is_first:
            message = "otel-witness cannot write journal %r, so records wait in memory: %s"
            _log.warning(message, self.name, error)

    def _mark(self, count: int | None) -> None:
        if count is not None or not self._marked:
            self._marked = count != 0
            self.log.mark_unwritten(count)

    def _keep_or_drop(self, entry: Entry) -> None:
        self._bytes += len(entry.payload)
        is_failing = self._problem is not None
        full = is_full(len(self.waiting), self._bytes, self._capacity, is_failing=is_failing)
        if full and entry.ref.origin is None:
            self._dropped += 1
            self.losses += 1
            self.waiting.pop(entry, None)
            self._bytes -= len(entry.payload)
            self._mark(None)
            _log.error("otel-witness is losing records of %r: its buffer is full", self.name)
            totals.lost["overflow"] += 1
        if self._problem is None and not locks.held.rank:
            self._hand_over()
        else:
            scheduler.later(self._retry)

    def _queue_gap(self) -> None:
        count, self._dropped = self._dropped, 0
        if count:
            self.waiting[gap("overflow", count)] = None

    def _hand_over(self) -> None:
        scheduler.later(self._retry)  # which also runs at exit
        if not self._handed_over:
            self._handed_over = True
            scheduler.soon(self._retry)

    def _retry(self) -> None:
        self._handed_over = False
        if self._drain(None, insist=True):
            if self._sync:
                self.sync()
            return
        self._mark(self._unwritten())
        self._failures += 1
        pause = scheduler.back_off(self._failures) if self._signer_failed else 0
        scheduler.later(self._retry, pause)

    def _unwritten(self) -> int:
        records = [entry.record for entry in list(self.waiting) if entry.ref.origin is None]
        counts = (record.count or 1 if record.event == Event.GAP else 1 for record in records)
        return self._dropped + sum(counts)
