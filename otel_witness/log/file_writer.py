"""Appends to one journal on disk, safely across threads, processes and fork.

A record is *written* when `append` returns, and then survives a kill. `FileJournal` adds the
syncing and signing.
"""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from otel_witness import files, locks, process, scheduler
from otel_witness.errors import Busy, EvidenceError, JournalUnusable
from otel_witness.interrupts import ignoring, is_interruption, pass_interruption
from otel_witness.keys.signers import Signer
from otel_witness.log.appender import Appender
from otel_witness.log.interface import Patience
from otel_witness.log.journal import THREAD_PATIENCE, Journal, Plan
from otel_witness.log.layout import RECORDS, JournalDir, on_disk
from otel_witness.metrics import totals
from otel_witness.records.entries import Entry
from otel_witness.records.schema import Event

Result = TypeVar("Result")

MAX_OPEN_JOURNALS = 16
"""Beyond this, the journal opened longest ago gives up its three files until it is next used."""
QUICK_PATIENCE = 0.002
"""Seconds that even an event loop gives another thread to finish a write."""
_CROWDED_PAUSE = 0.002
"""Seconds that a thread sleeps when threads meet at one journal more often than this."""
_CROWDED_RECORDS = 64
"""With fewer unsynced records, the threads are waiting for syncs, and none would stay awake."""

_open: dict["FileWriter", None] = {}


class _LockedElsewhere(Busy):
    """Another process holds the file lock."""


class FileWriter(Journal):
    def __init__(self, dirs: JournalDir, signer: Signer, *, past_rotation: bool = False) -> None:
        super().__init__(dirs, signer, past_rotation=past_rotation)
        self._public, self._private = on_disk(dirs.public), on_disk(dirs.vault)
        self._mutex = locks.Mutex(locks.APPENDING)
        self._lock = files.FileLock(self._private / "lock", self._progress)
        self._appender: Appender | None = None
        self._known = 0  # the journal has had this many records, so it can never have fewer
        self._seal_task = self._seal_in_background
        self._met_at = 0.0
        """When a thread last found another one writing."""

    def reset(self) -> None:
        self._appended = self._covered = 0
        """How many records this process has written, and how many of those are signed."""
        self._has_gap = False
        self._drop_appender()

    @abstractmethod
    def _seal_in_background(self) -> None:
        """Sync and sign what is written. The scheduler runs this soon after an append."""

    @abstractmethod
    def _sign_authentic_part(self) -> None:
        """Sign what can be of a journal that is too damaged to open. This never raises."""

    def append(self, entries: Sequence[Entry], patience: Patience = None) -> None:
        """No mutex is held while another process is waited for, so that holds up no thread."""
        pauses, quick = None, patience == 0
        timeout = QUICK_PATIENCE if quick else 0
        while True:  # other writers get a turn between the parts of a large batch
            try:
                rest = self._mutex.run(timeout, self._write, entries, quick)
            except _LockedElsewhere:
                pauses = self._pause(pauses, patience)
                continue
            except locks.Taken:
                if timeout:
                    raise
                if patience is not None or not self._leave_to_other_thread(entries):
                    timeout = THREAD_PATIENCE
                    continue
                rest = ()
            if self._seal_task not in scheduler.due and entries:
                scheduler.later(self._seal_task)
            if not (entries := rest):
                break
        if len(_open) > MAX_OPEN_JOURNALS:
            release_oldest()

    def try_append(self, entry: Entry) -> bool:
        try:
            is_stored = self._mutex.run(0, self._write_one, entry)
        except Busy:
            return False
        except Exception as error:
            pass_interruption(error)
            return False
        if self._seal_task not in scheduler.due:
            scheduler.later(self._seal_task)
        return is_stored

    def _write_one(self, entry: Entry) -> bool:
        appender = self._appender
        if appender is None or appender.size >= appender.plain_until or self._failure is not None:
            return False
        try:
            self._lock.take()
            if is_stored := appender.write_one(entry):
                self._appended += 1
                totals.written += 1
            self._lock.release()
        except BaseException as error:
            self._recover(error)
            raise
        return is_stored

    def _leave_to_other_thread(self, entries: Sequence[Entry]) -> bool:
        """Sleep if threads crowd the journal, and return whether one wrote `entries` meanwhile.

        Threads that queue for the mutex wake one another for each record, which costs more than
        the record. The thread that stays awake writes all that is waiting along with its own.
        """
        before, self._met_at = self._met_at, time.monotonic()
        is_crowded = len(entries) > 0 and self._met_at - before < _CROWDED_PAUSE
        unsynced = appender.size - self.synced if (appender := self._appender) else 0
        if not is_crowded or unsynced < _CROWDED_RECORDS:
            return False
        time.sleep(_CROWDED_PAUSE)
        return self._has_written(entries)

    def _write(self, entries: Sequence[Entry], quick: bool) -> Sequence[Entry]:
        if entries and entries[-1].ref.origin is not None and self._has_written(entries):
            return ()
        try:
            appender = self._acquire(quick)
            if quick and appender.must_roll:
                raise Busy("the segment is full")
            size = appender.size
            rest = appender.write(entries)
            self._appended += (added := appender.size - size)
            totals.written += added
            if added and appender.needs_upkeep:
                appender.maintain(may_roll=not quick)
            self.segment = appender.first
            self._lock.release()
        except BaseException as error:
            self._recover(error)
            raise
        return rest

    def _has_written(self, entries: Sequence[Entry]) -> bool:
        """Return whether another thread wrote all these while this one waited for the mutex."""
        return self._appender is not None and all(
            entry.attempt and entry.ref.origin is not None and entry.record.event != Event.GAP
            for entry in entries
        )

    def append_planned(self, plan: Plan, patience: Patience = None) -> None:
        if patience == 0:
            raise Busy("the journal must be read first")
        self._patiently(patience, self._mutex.run, THREAD_PATIENCE, self._write_planned, plan)
        scheduler.later(self._seal_task)
        release_oldest()

    def _write_planned(self, plan: Plan) -> None:
        try:
            appender = self._acquire(False)
            size, rest = appender.size, plan(appender)
            while rest:
                rest = appender.write(rest)
            self._appended += (added := appender.size - size)
            totals.written += added
            if added and appender.needs_upkeep:
                appender.maintain(may_roll=True)
            self.segment = appender.first
            self._lock.release()
        except BaseException as error:
            self._recover(error)
            raise

    def end_segment(self, last: Entry) -> None:
        with self.locked() as appender:
            appender.write([last])
            appender.roll()

    def trim_vault(self) -> None:
        with self.locked() as appender:
            appender.trim_vault()

    @contextmanager
    def locked(self) -> Iterator[Appender]:
        """Give a block the journal's end, with every other writer kept out."""
        with self._mutex.holding():
            try:
                yield self._patiently(None, self._acquire, False)
            except BaseException as error:
                self._recover(error)
                raise
            self._lock.release()

    def _patiently(self, patience: Patience, attempt: Callable[..., Result], *args: Any) -> Result:
        pauses = None
        while True:
            try:
                return attempt(*args)
            except _LockedElsewhere:
                pauses = self._pause(pauses, patience)

    def _pause(self, pauses: Iterator[bool] | None, patience: Patience) -> Iterator[bool]:
        """Sleep before another try for the file lock, unless the caller's patience is over."""
        pauses = pauses or self._lock.pauses(patience)
        if not next(pauses, False):
            if patience is not None:
                raise Busy("another process holds the journal's lock")
            self._failure = JournalUnusable("a stopped process holds its lock", "locked")
        return pauses

    def _recover(self, error: BaseException) -> None:
        """Free the file lock, and drop the appender if the error may have left it half moved."""
        self._lock.release()
        is_disk_fault = isinstance(error, OSError) and not is_interruption(error)
        if not (is_disk_fault or isinstance(error, Busy)) or self._appender is None:
            self._drop_appender()

    def _acquire(self, quick: bool) -> Appender:
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        appender = self._appender
        if appender is None or appender.fd < 0:
            appender = self._reopen_files(quick)
        if not self._lock.try_acquire():
            raise _LockedElsewhere("another process holds the journal's lock")
        if appender is not None and os.lseek(appender.fd, 0, 2) == appender.offset:
            return appender
        try:
            return self._catch_up(quick)
        except EvidenceError as error:
            if not self.origin:
                self._sign_authentic_part()
            self._failure = JournalUnusable(str(error))
            raise self._failure from error

    def _reopen_files(self, quick: bool) -> Appender | None:
        if self._appender is not None and self._appender.reopen():
            _open[self] = None
            return self._appender
        if quick:
            raise Busy("the journal is not open")
        if (
            self._appender is not None
            and self._appended > self._covered
            and self._appender.was_removed()
        ):
            raise self._removed()
        self._drop_appender()
        files.make_private_folder(self._private)
        return None

    def _catch_up(self, quick: bool) -> Appender:
        appender = self._appender
        self._drop_appender(close=False)  # it comes back only if it gets to the end in one piece
        with ExitStack() as unless_kept:
            if appender is not None:
                unless_kept.callback(appender.close)
                if appender.catch_up():
                    unless_kept.pop_all()
        if appender is None or appender.fd < 0:
            if quick:
                raise Busy("other writers are far ahead")
            appender = Appender(self.dirs, self.signer, past_rotation=self._past_rotation)
            if self.origin and appender.origin != self.origin:
                raise EvidenceError("another journal has taken its place")
            if appender.size < self._known:
                raise EvidenceError(f"it had {self._known} records, and now has {appender.size}")
            appender.linker.has_gap = self._has_gap
            self.sealed = max(self.sealed, appender.sealed)
            if not self.origin:
                self.origin, self.signed_when_opened = appender.origin, appender.sealed
                if appender.size > appender.sealed:
                    scheduler.later(self._seal_task)
        self._appender, _open[self] = appender, None
        return appender

    def _drop_appender(self, *, close: bool = True) -> None:
        if self._appender is not None:
            self._known = max(self._known, self._appender.size)
            self._has_gap = self._appender.linker.has_gap
        appender, self._appender = self._appender, None
        if close:
            self._release_files()
            if appender is not None:
                appender.close()

    def _release_files(self) -> None:
        _open.pop(self, None)
        self._lock.close()
        if self._appender is not None:
            self._appender.close()

    def _removed(self) -> JournalUnusable:
        message = "its files were removed or replaced while it was open"
        self._failure = JournalUnusable(message, lost=self._appended - self._covered)
        return self._failure

    def _progress(self) -> object:
        with ignoring(OSError):
            return max((self._public / RECORDS).iterdir()).stat().st_mtime_ns
        return None


def release_oldest() -> None:
    for journal in list(_open)[:-MAX_OPEN_JOURNALS]:
        with suppress(Busy):
            journal._mutex.run(0, journal._release_files)


def _close_all() -> None:
    """Seal every open journal, with what a forked child that left by `os._exit` wrote last."""
    for journal in list(_open):
        with suppress(Exception):
            journal.close()


process.on_exit("sign", _close_all)
