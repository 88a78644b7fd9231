"""Appends to one journal in PostgreSQL and signs it, beside any number of other processes.

A record is durable when `append` returns, and is signed within 100 ms, or a second if the signer is
remote. A journal never goes on after a failover or a restore: commits that were already signed may
be gone, and other records in their place would be a fork.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from otel_witness import locks, metrics, process, scheduler
from otel_witness.errors import Busy, EvidenceError, JournalUnusable, StorageError
from otel_witness.keys.signers import Signer, is_remote
from otel_witness.log.checkpoints import SignedCheckpoint
from otel_witness.log.database import Connection
from otel_witness.log.database_appender import ENDED, DatabaseAppender, Stale, root_of
from otel_witness.log.interface import Patience
from otel_witness.log.journal import Journal, Plan
from otel_witness.log.layout import JournalDir
from otel_witness.log.segments import Segments
from otel_witness.log.signing_turns import INTERVAL
from otel_witness.log.tree import store_tile
from otel_witness.metrics import totals
from otel_witness.records.entries import Entry
from otel_witness.tlog.checkpoint import Checkpoint

_PATIENCE = 60.0
_TAKE_TURN = """
UPDATE checkpoints SET turn_taken = now()
WHERE journal = %s AND size < %s
    AND now() NOT BETWEEN turn_taken AND turn_taken + %s * interval '1s'
"""
_PUBLISH = """
UPDATE checkpoints c SET size = %(size)s, note = %(note)s FROM journals j
WHERE journal = %(id)s AND j.id = journal AND c.size < %(size)s AND j.size >= %(size)s
"""

_log = logging.getLogger("otel_witness")


class DatabaseJournal(Journal):
    def __init__(self, dirs: JournalDir, signer: Signer, *, past_rotation: bool = False) -> None:
        super().__init__(dirs, signer, past_rotation=past_rotation)
        self._database, self._takes_turns = root_of(dirs).database, is_remote(signer)
        self._sealing, self._mutex = locks.Mutex(locks.SEALING), locks.Mutex(locks.APPENDING)
        self._known = 0, ""
        """The size and last leaf hash that the journal has been seen to have."""
        self._seal_task, self._seal_failures = self._seal_in_background, 0
        self._signer_failure: str | None = None
        self.reset()
        process.reset_on_fork(self)
        metrics.watch(self, "unsigned")

    def reset(self) -> None:
        self._appender: DatabaseAppender | None = None
        self._is_alone = False

    def count_unsigned(self) -> int:
        return 0 if self._failure else max(self.synced - self.sealed, 0)

    def append(self, entries: Sequence[Entry], patience: Patience = None) -> None:
        self.append_planned(lambda end: entries, patience)

    def end_segment(self, last: Entry) -> None:
        self.append_planned(lambda end: [last], roll=True)

    def trim_vault(self) -> None:
        """Do nothing, as a line and its entry are stored together."""

    def append_planned(self, plan: Plan, patience: Patience = None, *, roll: bool = False) -> None:
        if patience == 0:
            raise Busy("the database must be waited for")
        try:
            self._mutex.run(_PATIENCE, self._commit, plan, roll)
        except JournalUnusable as error:
            if error.reason == "failover":  # what did survive must be signed before we move on
                with suppress(JournalUnusable):
                    DatabaseJournal(self.dirs, self.signer, past_rotation=True).open().seal()
            raise
        if self.synced > self.sealed and self._seal_task not in scheduler.due:
            scheduler.later(self._seal_task)

    def _commit(self, plan: Plan, roll: bool) -> None:
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        is_alone, self._is_alone = self._is_alone, False
        try:
            with self._database.connection() as connection:
                written, end = None, self._appender
                if is_alone and end is not None and end.epoch == connection.epoch:
                    written = end.write(connection, plan(end), roll)
                if end is None or written is None:
                    with connection.transaction():
                        end, is_alone = self._catch_up(connection)
                        written = end.write(connection, plan(end), roll)
            if written is not None:
                end.advance(written)
                totals.written += len(written.entries)
        except JournalUnusable as error:
            self._appender, self._failure = None, error
            raise
        except StorageError:
            raise
        except BaseException:
            self._appender = None
            raise
        self._is_alone, self._known = is_alone, (end.size, end.prev)
        self.synced, self.segment = end.size, end.first

    def _catch_up(self, connection: Connection) -> tuple[DatabaseAppender, bool]:
        """Lock the journal and find its end. Also: has nobody else written since we last did?"""
        end, self._appender = self._appender, None  # it comes back only in one piece
        try:
            if end is not None:
                with suppress(Stale):
                    has_grown, self._appender = end.catch_up(connection), end
                    return end, not has_grown
            connection.rows(
                "SELECT FROM journals WHERE name = %s FOR NO KEY UPDATE", [self.dirs.name]
            )
            self._require_known()
            past = self._past_rotation
            end = DatabaseAppender(self.dirs, self.signer, connection.epoch, past_rotation=past)
            end.catch_up(connection)
        except Stale:
            raise JournalUnusable("its records do not lead to its end") from None
        except EvidenceError as error:
            raise JournalUnusable(str(error)) from error
        except _Lost as lost:
            connection.rows(
                "UPDATE journals SET epoch = %s WHERE name = %s", [ENDED, self.dirs.name]
            )
            connection.execute("COMMIT")
            message = "its database has lost records that it had stored"
            raise JournalUnusable(message, "failover", lost.count) from None
        if self.origin and end.origin != self.origin:
            raise JournalUnusable("another journal has taken its place")
        if not self.origin:
            self.origin, self.signed_when_opened = end.origin, end.sealed
        self._appender, self.sealed = end, max(self.sealed, end.sealed)
        return end, True

    def _require_known(self) -> None:
        """Raise _Lost unless the journal has the last record that we saw, or has pruned it."""
        size, leaf = self._known
        if size <= min((segments := Segments(self.dirs.public)).firsts, default=0):
            return
        if segments.has(size - 1, bytes.fromhex(leaf)):
            return
        found = self._database.rows("SELECT size FROM journals WHERE name = %s", [self.dirs.name])
        raise _Lost(max([1, *(size - now for (now,) in found)]))

    def is_signer_in_doubt(self) -> bool:
        return self._signer_failure is not None

    def sync(self, patience: Patience = None, *, check_signer: bool = False) -> None:
        if check_signer and self._signer_failure is not None:
            raise StorageError(self._signer_failure)

    def seal(self, patience: Patience = None) -> None:
        if self._appender is None:
            self.open(patience)
        self._seal_now(in_turn=False)

    def _seal_now(self, *, in_turn: bool) -> None:
        try:
            has_signed = self._sealing.run(_PATIENCE, self._seal, in_turn)
        except Exception as error:
            totals.failed["sign"] += not isinstance(error, Busy)
            raise
        if has_signed and self.on_seal is not None:
            self.on_seal(self.dirs)

    def _prepare_seal(self) -> tuple[DatabaseAppender, Checkpoint, list[tuple[int, bytes]]]:
        if (end := self._appender) is None:
            raise self._failure or Busy("the journal's end must be found again")
        checkpoint, tiles, end.tiles = end.checkpoint(), end.tiles, []
        return end, checkpoint, tiles

    def _seal(self, in_turn: bool) -> bool:
        if self.sealed >= self.synced:
            return False
        end, checkpoint, tiles = self._mutex.run(_PATIENCE, self._prepare_seal)
        for tile in tiles:
            store_tile(self.dirs.public, *tile)
        with self._database.connection() as connection:
            if in_turn and not connection.changes(_TAKE_TURN, [end.id, checkpoint.size, INTERVAL]):
                signed = connection.rows(
                    "SELECT size FROM checkpoints WHERE journal = %s", [end.id]
                )
                self.sealed = max([self.sealed, *(min(n, checkpoint.size) for (n,) in signed)])
                return False
        note = self._sign(checkpoint)
        with self._database.connection() as connection:
            if connection.epoch != end.epoch:
                raise Busy("the database has been promoted or restored")
            connection.changes(_PUBLISH, {"id": end.id, "size": checkpoint.size, "note": note})
        self.sealed, totals.signed_at = checkpoint.size, time.monotonic()
        return True

    def _sign(self, checkpoint: Checkpoint) -> bytes:
        self._require_same_key()
        try:
            note = bytes(SignedCheckpoint.sign(checkpoint, self.signer).note)
        except Exception as error:  # a signer may raise anything
            self._signer_failure = str(error) or repr(error)
            raise
        self._signer_failure = None
        return note

    def _seal_in_background(self) -> None:
        pause = INTERVAL / 4 if self._takes_turns else 0
        try:
            if self._seal_failures:
                self.open()
            self._seal_now(in_turn=self._takes_turns and not process.is_exiting())
        except JournalUnusable:
            return  # the next append raises it to someone who can move on
        except Exception as error:  # a signer may raise anything
            if not self._seal_failures:
                _log.warning("otel-witness cannot sign %s yet: %s", self.dirs.public, error)
            self._seal_failures += 1
            pause = scheduler.back_off(self._seal_failures)
        else:
            self._seal_failures = 0
        if self.synced > self.sealed:
            scheduler.later(self._seal_task, pause)

    def close(self) -> None:
        if self._failure is None and self.origin:
            self.open().seal()


class _Lost(Exception):
    def __init__(self, count: int) -> None:
        self.count = count
