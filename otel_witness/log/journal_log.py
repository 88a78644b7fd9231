"""A `Log` in a home or a database. It goes on in a successor when its journal cannot be used."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from otel_witness import locks, process
from otel_witness.errors import Busy, JournalUnusable, StorageError
from otel_witness.interrupts import ignoring
from otel_witness.keys.signers import Signer
from otel_witness.log import loss_markers, stored_once
from otel_witness.log.interface import Log, Patience, PreambleFor
from otel_witness.log.journal import THREAD_PATIENCE, Journal, Plan
from otel_witness.log.layout import Home, JournalDir, family_name, folder_name, journals_in
from otel_witness.log.opening import find_journal, journal_at
from otel_witness.records.entries import Entry, RecordRef, gap
from otel_witness.records.schema import Record

_MAX_MOVES = 4

_marking = locks.Mutex(locks.OPENING)


class JournalLog(Log):
    def __init__(
        self,
        home: Home,
        name: str,
        signer: Callable[[], Signer],
        on_seal: Callable[[JournalDir], object] | None = None,
        *,
        moves_on: bool = True,
        preamble: PreambleFor = lambda log, segment: [],
    ) -> None:
        """Set up the log `name` in `home`.

        Without `moves_on`, only `signed_end` goes to a successor, and `append` raises.
        """
        self.name = name
        self._home, self._signer, self._on_seal, self._moves_on = home, signer, on_seal, moves_on
        self._preamble, self._prefaced = preamble, -1
        """The segment that has the preamble."""
        self.fence: Callable[[Sequence[Entry]], Sequence[Entry]] | None = None
        """Chooses, at the last moment, which of the entries may still be stored."""
        self._opening = locks.Mutex(locks.OPENING)
        self._journal: Journal | None = None
        self._ready: Journal | None = None
        """The journal, once it has the gaps that were owed to it."""
        self._unusable: tuple[JournalDir, JournalUnusable] | None = None
        self._owed: list[Entry] = []
        self._marker: loss_markers.LossMarker | None = None
        process.reset_on_fork(self)

    def reset(self) -> None:
        self._owed, self._marker, self._prefaced = [], None, -1

    def try_append(self, entry: Entry) -> bool:
        journal = self._ready
        if journal is None or journal.segment != self._prefaced or self.fence is not None:
            return False
        return journal.try_append(entry)

    def append_planned(self, plan: Plan) -> None:
        """Append what `plan` returns on seeing the journal's end, with nothing in between."""
        self.append((), None, plan)

    def append(
        self, entries: Sequence[Entry], patience: Patience = None, plan: Plan | None = None
    ) -> None:
        moves, fence = 0, self.fence
        if fence is not None and plan is None:
            return self.append((), patience, lambda end: fence(entries))
        while True:
            journal = self._ready or self._open(patience)
            try:
                if journal.segment != self._prefaced:
                    self._preface(journal, patience)
                return journal.append_planned(plan) if plan else journal.append(entries, patience)
            except JournalUnusable as error:
                self._leave(journal, error)
                if (moves := moves + 1) == _MAX_MOVES or not self._moves_on:
                    raise

    def _preface(self, journal: Journal, patience: Patience) -> None:
        segment = journal.segment
        for entry, key in self._preamble(self, (journal.origin, segment)):
            if key is None:
                journal.append([entry], patience)
            else:
                journal.append_once(entry, key, patience)
        self._prefaced = segment

    def has_once(self, key: str, record: Record) -> bool:
        folder = folder_name(self.name)
        ours = (dirs for dirs in journals_in(self._home) if family_name(dirs.name) == folder)
        return any(stored_once.is_stored(dirs, key, record) for dirs in ours)

    def renew_preamble(self) -> None:
        self._prefaced = -1

    def append_if_usable(self, entries: Sequence[Entry], patience: Patience) -> None:
        """Append to the journal if it is open and usable, and ignore any failure.

        It follows a rotation, but nothing else that ends a journal.
        """
        with ignoring(Exception):  # a signer may raise anything
            if (journal := self._ready) is None or not journal.dirs.public.is_dir():
                return
            try:
                if journal.open(patience).segment != self._prefaced:
                    self._preface(journal, patience)
                journal.append(entries, patience)
            except JournalUnusable as error:
                rotated = error.reason == "rotated"
                if rotated and self._signer().public_key != journal.signer.public_key:
                    self._append_to_successor(entries, patience)

    def _append_to_successor(self, entries: Sequence[Entry], patience: Patience) -> None:
        if self._moves_on:
            self.append(entries, patience)
            return
        # This log stays, since a batch may have noted where it will write.
        other = JournalLog(self._home, self.name, self._signer, self._on_seal)
        other._preamble = lambda log, segment: self._preamble(self, segment)
        with closing(other):
            other.append(entries, patience)

    def _open(self, patience: Patience) -> Journal:
        if patience == 0:
            raise Busy("the journal is not open yet")
        moves = 0
        while True:
            journal = self._opening.run(THREAD_PATIENCE, self._find)
            try:
                journal.open(patience)
                journal.append(owed := self._owed[:], patience)
                self._owed = [entry for entry in self._owed if entry not in owed]
                loss_markers.record_abandoned(journal)
            except JournalUnusable as error:
                self._leave(journal, error)
                if (moves := moves + 1) == _MAX_MOVES:
                    raise
            else:
                self._ready = journal
                return journal

    def _find(self) -> Journal:
        if self._journal is None:
            journal = find_journal(self._home, self.name, self._signer(), self._unusable)
            journal.on_seal = self._on_seal
            self._journal = journal
        return self._journal

    def _leave(self, journal: Journal, error: JournalUnusable) -> None:
        def leave() -> int:
            self._ready = None
            if self._journal is not journal:
                return 0
            self._journal, self._unusable, self._prefaced = None, (journal.dirs, error), -1
            self._owed += [gap("removed", error.lost)] if error.lost else []
            return error.lost

        if lost := self._opening.run(THREAD_PATIENCE, leave):
            loss_markers.report(self.name, "removed", lost)

    def seal(self, patience: Patience = None) -> None:
        self._secure(lambda journal: journal.seal(patience), patience)

    def sync(self, patience: Patience = None, *, check_signer: bool = False) -> None:
        self._secure(lambda journal: journal.sync(patience, check_signer=check_signer), patience)

    def commit(self) -> None:
        self._secure(lambda journal: journal.commit(), None)

    def is_signer_in_doubt(self) -> bool:
        return (journal := self._ready) is not None and journal.is_signer_in_doubt()

    def _secure(self, how: Callable[[Journal], None], patience: Patience) -> None:
        if (journal := self._open(patience) if self._owed else self._ready) is None:
            return
        try:
            how(journal)
        except JournalUnusable as error:
            self._leave(journal, error)
            if error.reason != "rotated":
                if self._owed:
                    self._open(patience)
                raise StorageError(f"it was left behind: {error}") from error
            journal_at(journal.dirs, journal.signer, past_rotation=True).open().close()

    def signed_end(self) -> RecordRef:
        self._ready = None
        journal = self._open(None)
        return RecordRef(journal.dirs.name, journal.origin, max(journal.sealed, journal.synced))

    def mark_unwritten(self, count: int | None) -> None:
        def mark() -> None:
            if self._marker is None and count != 0 and isinstance(self._home, Path):
                self._marker = loss_markers.LossMarker(self._home, folder_name(self.name))
            if self._marker is not None and count == 0:
                self._marker.clear()
                self._marker = None
            elif self._marker is not None and count:
                self._marker.note_count(count)

        with suppress(Busy):
            _marking.run(THREAD_PATIENCE, mark)

    def close(self) -> None:
        if self._ready is not None:
            self._ready.close()
