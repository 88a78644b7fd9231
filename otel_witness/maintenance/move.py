"""Moves a home's journals into a database, where they go on."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import msgspec

from otel_witness.audit.inputs import read_trust
from otel_witness.audit.journal_check import Task, verify_journal
from otel_witness.errors import EvidenceError, JournalUnusable, UsageError
from otel_witness.home import StrPath
from otel_witness.keys.signers import KeySource, Signer
from otel_witness.log import index_tables, loss_markers
from otel_witness.log.database_import import Move, has_journals_to_move
from otel_witness.log.layout import JournalDir, is_database, journals_in
from otel_witness.log.opening import open_journal
from otel_witness.log.own import (
    family,
    has_content,
    has_waiting_spans,
    maintenance_lock,
    open_own,
    vaults_without_journal,
)
from otel_witness.log.reader import LogReader
from otel_witness.log.signed_part import check_signed
from otel_witness.log.state_tables import share_state
from otel_witness.log.stored_keys import StoredKeys, own_signers
from otel_witness.log.stores import Store, find_store
from otel_witness.settings import read_settings


class Imported(msgspec.Struct):
    journals: dict[str, int]
    """How many records each has signed."""
    kept: str
    """The folder with the home's own copy, which nothing writes to or erases in."""
    notes: list[str] = []


def import_home(
    source: StrPath, *, home: Store | None = None, keys: Iterable[KeySource] = ()
) -> Imported:
    """Move the home `source` into the database. Run it again to finish one that was cut off.

    Raises, and moves nothing, if a journal has been changed or its name is taken.
    """
    folder = Path(source).expanduser().resolve()
    if not is_database(target := find_store(home)):
        raise UsageError("say which database, with --database or OTEL_WITNESS_DATABASE")
    if not has_journals_to_move(folder):
        raise UsageError(f"{folder} is not a home with journals")
    if StoredKeys(folder).next() is not None:
        raise UsageError(f"a key rotation in {folder} was cut off: finish it with `key rotate`")
    ours = own_signers(target)
    signers = [*own_signers(folder, keys), *ours]
    with maintenance_lock(target), maintenance_lock(folder):
        (move := Move(folder, target)).check_clashes()
        _check(folder, move.set_aside())
        _record_pending(folder, signers)
        move.check_clashes()  # which may have begun journals
        move.take_from_writers()
        move.copy()
        index_tables.delete(folder)
        sizes, others = {}, []
        for name in move.set_aside():
            key = check_signed(copy := LogReader.of(JournalDir(target, name)))
            sizes[name] = copy.checkpoint().checkpoint.size
            others += [name] if key not in {one.public_key for one in ours} else []
        notes = list(share_state(target, signers, ours[0]).values()) if ours else []
        if others:
            what = f"The database's key does not sign {', '.join(others)}"
            notes.append(f"{what}: use the home's key, or run `key rotate --finish --old-key KEY`")
        return Imported(sizes, str(move.finish()), notes)


def _check(home: Path, aside: dict[str, LogReader]) -> None:
    for dirs in vaults_without_journal(home):
        if dirs.name not in aside:
            raise UsageError(f"{dirs.vault} has no journal: restore that, or move the vault away")
    journals = {dirs.name: LogReader.of(dirs) for dirs in journals_in(home)}
    task = Task(read_trust((), None, None, (), home))
    for name, journal in (journals | aside).items():
        if (report := verify_journal(journal, task).report).verdict in ("invalid", "diverged"):
            what = f"{name} is {report.verdict}: {report.problems[0].message}"
            raise EvidenceError(f"{what}. Restore it, or move it and its vault out of the home")
        if name not in aside and report.signed > 1 and not has_content(JournalDir(home, name)):
            raise UsageError(f"the vault of {name} is not here: restore it, or move {journal} away")


def _record_pending(home: Path, signers: list[Signer]) -> None:
    """Record what waits in the home, held spans and losses, and sign all that is written."""
    if has_waiting_spans(home):
        from otel_witness.sources.spans.assembly.assembler import write_out_held

        write_out_held(read_settings(home)._replace(database=None))
    due = {folder for folder, _ in loss_markers.abandoned(home)}
    for dirs in journals_in(home):
        try:
            open_own(dirs, signers, past_rotation=True).close()
        except JournalUnusable as error:  # its successor says that it has ended
            due.update([dirs.name] if error.reason == "damaged" else [])
        if not (journal := LogReader.of(dirs)).segments.end_at(
            journal.checkpoint().checkpoint.size
        ):
            remedy = "stop its writers, and give its key with --old-key if it is not at hand"
            raise UsageError(f"the last records of {dirs.name} are not signed: {remedy}")
    for name in due:
        if not signers:
            raise UsageError(f"a loss in {name} must be recorded first: give a key with --old-key")
        signer = signers[0]
        for newest in map(LogReader.of, family(home, name)[-1:]):
            name = newest.header().name or name
            signer = newest.checkpoint().signer(signers) or signer
        with closing(open_journal(home, name, signer)) as live:
            loss_markers.record_abandoned(live)
    if left := loss_markers.abandoned(home):
        remedy = "record one call of that service in the home, and run this again"
        raise UsageError(f"a loss in {left[0][0]} has no journal to be recorded in: {remedy}")
