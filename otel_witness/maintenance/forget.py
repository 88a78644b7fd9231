"""Erases content: the salt and payload of chosen records, at home and in archives.

The `erasure` record is signed before anything is destroyed, and every run carries out all such
records again. So an interrupted erasure, or one that could not reach an archive, is finished by
the next.
"""

from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from itertools import islice

import msgspec

from otel_witness.api.evidence import ERASURES, ErasureRequest
from otel_witness.errors import EvidenceError, JournalUnusable, StorageError, UsageError
from otel_witness.home import StrPath
from otel_witness.keys.signers import KeySource, Signer
from otel_witness.log import removal
from otel_witness.log.archives import is_url, split_url
from otel_witness.log.layout import Home, family_name, journals_in
from otel_witness.log.opening import open_journal
from otel_witness.log.own import (
    has_held_spans,
    home_of,
    journals_at,
    lacks_newest_content,
    left_at_home,
    maintenance_lock,
    names_one_journal,
    open_own,
    vaults_without_journal,
)
from otel_witness.log.reader import LogReader
from otel_witness.log.scope import current_scope
from otel_witness.log.stored_keys import own_signers
from otel_witness.log.stores import Store, find_store
from otel_witness.maintenance.absent import recorded_erasures
from otel_witness.maintenance.approvers import forget_approvals
from otel_witness.maintenance.erasure_scope import Marks, Subject
from otel_witness.maintenance.erasure_search import Search
from otel_witness.maintenance.erasure_state import StateErasure
from otel_witness.maintenance.holds import publish
from otel_witness.maintenance.index import IndexChange
from otel_witness.maintenance.inventory import Copies, Inventory
from otel_witness.maintenance.notes import as_asked, cutoff_us, make_note, noted, without
from otel_witness.query.records import Reader
from otel_witness.query.remote import find_remote
from otel_witness.records.payload import Payload
from otel_witness.records.schema import MAINTENANCE_JOURNAL, Event

_RANGES_PER_RECORD = 10_000


class Forgotten(msgspec.Struct):
    erased: dict[str, int] = {}
    """How many records lost their content, by journal."""
    problems: list[str] = []
    """Where content may remain. Mend the cause and run the same erasure again."""
    held: dict[str, int] = {}
    """How many matching records a legal hold kept, by journal. Each is among the problems too."""
    budgets_reset: bool = False
    """The user had totals in budgets, which now start again from zero."""


def forget(
    path: StrPath | None = None,
    *,
    seq: int | Iterable[int] = (),
    user: object = None,
    conversation: object = None,
    before: datetime | None = None,
    where: str | None = None,
    by: str | None = None,
    reason: str | None = None,
    home: Store | None = None,
    keys: Iterable[KeySource] = (),
    dry_run: bool = False,
) -> Forgotten:
    """Erase the content of records chosen in exactly one way. Agents may go on writing.

    `path` is a home, one journal, or an archive's URL. `where` is a CEL condition on a record.
    `keys` are private keys or signers for journals that the home's key did not write.
    Raises EvidenceError, and erases nothing, if the home's legal holds cannot be read.
    """
    if remote := find_remote(path, home, keys):
        asked = ErasureRequest(**as_asked(by, reason, user=user, conversation=conversation))
        asked.seq = [seq] if isinstance(seq, int) else list(seq)
        asked.before_us, asked.where, asked.dry_run = cutoff_us(before), where, dry_run
        if asked.seq:  # a seq is of one journal, and not of a service
            asked.journal, remote = remote.service, remote._replace(service=None)
        return remote.ask(ERASURES, asked, Forgotten)
    condition = None
    if where is not None:
        from otel_witness.query.where import Where  # it needs an extra

        condition = Where(where)
    subject = Subject(
        frozenset([seq] if isinstance(seq, int) else seq),
        None if user is None else str(user),
        None if conversation is None else str(conversation),
        cutoff_us(before),
        condition,
    )
    if bool(subject.seqs) + sum(way is not None for way in subject[1:]) != 1:
        ways = "seq, user, conversation, before or where"
        raise UsageError(f"say what to forget in exactly one way: {ways}")
    note = make_note(by, reason)
    if subject.owner:
        if not subject.owner[1].strip():  # as from an unset variable
            raise UsageError("the user or conversation to forget is empty")
        note = without(note, subject.owner[1])
    own = find_store(home)
    root = home_of(None if is_url(path) else path, own)
    if not is_url(path) and (not has_held_spans(root) or names_one_journal(path, root)):
        journals_at(path, root)  # a wrong path is refused before anything is made there
    signers = own_signers(own, keys)
    with maintenance_lock(root), ExitStack() as cleanup:
        erasure = _Erasure(root, path, subject, signers, cleanup)
        if has_held_spans(root) and not subject.seqs and not is_url(path):
            erasure.add_held_spans(dry_run=dry_run)
        erasure.check_scope()
        erasure.obey_holds()
        if not dry_run:
            erasure.carry_out(note)
        is_part = is_url(path) or names_one_journal(path, root) or current_scope().is_limited
        if subject.user is not None:
            state = StateErasure(root, signers, subject.user, is_part=is_part, dry_run=dry_run)
            state.run()
            erasure.result.budgets_reset = state.budgets_reset
            erasure.result.problems += state.problems
        if not dry_run:
            try:
                forget_approvals(root, signers, subject, erasure.erased)
            except StorageError as error:
                erasure.result.problems.append(f"requests for approval may remain: {error}")
            erasure.result.problems += removal.drop_old_versions(root)
    result = erasure.result
    if condition is not None and condition.failure and not condition.matched:
        result.problems.append(f"the condition could not be evaluated: {condition.failure}")
    result.problems = list(dict.fromkeys(result.problems))
    return result


class _Erasure:
    def __init__(
        self,
        home: Home,
        path: StrPath | None,
        subject: Subject,
        signers: list[Signer],
        cleanup: ExitStack,
    ) -> None:
        self._home, self._path, self._subject = home, path, subject
        self._signers, self._cleanup = signers, cleanup
        self._url: str | None = None
        self._only: str | None = None
        if is_url(path):
            self._url, self._only = split_url(str(path))
        self._other_cases: set[str] = set()
        self.erased: dict[str, Marks] = {}
        """All that this and earlier erasures have taken, by origin."""
        self._search(set())

    def _search(self, traces: set[str]) -> None:
        inventory = self._inventory = Inventory(self._home, self._signers, self._url)
        self._cleanup.callback(inventory.close)
        problems = [*inventory.unreached, *inventory.closed.values()]
        chosen = self._chosen()
        for journal in inventory.journals:
            for archive in inventory.closed:
                journal.archived.pop(archive, None)
        self._found = Search(inventory, self._subject)
        self._found.run(set(chosen), traces)
        problems += self._found.problems
        if not (self._only or self._subject.seqs or names_one_journal(self._path, self._home)):
            for archive in inventory.archives:
                problems += (f"content may remain: {one}" for one in archive.unsearchable())
            for dirs in () if self._url else vaults_without_journal(self._home):
                remedy = "restore the journal, or delete that vault"
                problems.append(f"the vault of {dirs.name} is here without its journal: {remedy}")
            for folder in () if self._url else left_at_home(self._home):
                remedy = "delete it, once `database import` has moved its journals"
                problems.append(f"{folder} has content that was not searched: {remedy}")
        self.result = Forgotten(problems=problems)

    def check_scope(self) -> None:
        """Refuse a service that has no journal, as a mistyped one would have nothing to erase."""
        if (limit := current_scope()).is_limited and not self._chosen():
            raise UsageError(f"nothing has been recorded for {limit.journal or limit.service}")

    def _chosen(self) -> list[Copies]:
        journals, given = self._inventory.journals, self._inventory.given
        if given is not None:
            journals = [one for one in journals if given in one.archived]
            journals = [one for one in journals if self._only in (None, one.archived[given].name)]
            if not journals:
                raise UsageError(f"there is no journal in {self._path}")
        elif self._subject.seqs or names_one_journal(self._path, self._home):
            named = journals_at(self._path, self._home)
            journals = [one for one in journals if one.dirs in named]
            if len(named) == 2:  # a hold must not make a home of one journal ambiguous
                journals = [one for one in journals if one.name != MAINTENANCE_JOURNAL]
        if (limit := current_scope()).is_limited:
            journals = [one for one in self._inventory.journals if limit.has(one.name)]
            if not journals and self._subject.seqs:
                raise UsageError(f"nothing has been recorded for {limit.journal or limit.service}")
        if self._subject.seqs and len(journals) > 1:
            names = ", ".join(one.name for one in journals)
            raise UsageError(f"a seq needs the path of one journal, and there are several: {names}")
        return journals

    def add_held_spans(self, *, dry_run: bool) -> None:
        from otel_witness.maintenance.held_spans import HeldSpans  # it loads every dialect

        traces = set[str]().union(*(scope.traces for scope in self._found.scopes.values()))
        held = HeldSpans(self._subject, traces)
        held.record(self._home, dry_run=dry_run)
        # A server may have recorded spans since the search, which then are no longer held.
        if not dry_run and (held.recorded or self._inventory.has_grown()):
            self._inventory.close()
            self._search(held.recorded if self._subject.owner else set())
        self._other_cases = held.other_cases
        self.result.problems += held.problems

    def obey_holds(self) -> None:
        """Take out of the erasure what legal holds keep, and count the rest."""
        result = self.result
        self._inventory.find_held()
        ids = ", ".join(hold.id for hold in self._inventory.holds)
        for journal, scope in self._found.scopes.items():
            self._other_cases |= scope.other_cases
            if count := scope.marks.take_out(journal.held):
                result.held[journal.name] = count
                what = f"a legal hold keeps {count:,} matching record(s) of {journal.name}"
                result.problems.append(f"{what}; in force: {ids}")
            if count := scope.marks.take_out(journal.maybe_held):
                result.held[journal.name] = result.held.get(journal.name, 0) + count
                what = f"a legal hold may cover {count:,} matching record(s) of {journal.name}"
                result.problems.append(f"{what}, whose run has content missing; in force: {ids}")
            if count := len(scope.marks):
                result.erased[journal.name] = count
        for name in sorted(self._found.naming_holds):
            result.problems.append(f"legal hold {name} is in force, and its own record matches")
        for other in sorted(self._other_cases):
            what = f"{other!a} differs only in letter case, Unicode form or space, and is left out"
            result.problems.append(f"{what}: forget it too, if it is the same one")

    def carry_out(self, note: Payload) -> None:
        scopes, problems = self._found.scopes, self.result.problems
        for journal, scope in scopes.items():
            if any(reader.payloads is not None for reader in journal.readers):
                marks = self._found.absent.get(journal, Marks())
                if self._inventory.holds:  # without its content, a record may be under any hold
                    marks = Marks()
                marks.update(scope.marks)
                self._record(journal, marks, note)
        at_home = (
            Reader(LogReader.of(dirs), self._signers, indexed=True, for_erasure=True)
            for dirs in journals_in(self._home)
        )
        index = IndexChange(self._home)
        due = self.erased = recorded_erasures(at_home, self._signers)
        elsewhere = [one for one, scope in scopes.items() if not one.dirs and len(scope.marks)]
        for journal in scopes:
            (marks := due[journal.readers[0].origin]).take_out(journal.held)
            if journal.dirs is not None:
                index.erase(journal.dirs, journal.local, marks)
            for folder in (folder for copy in journal.archived.values() for folder in copy.vaults):
                try:
                    failures = removal.erase_in_archive(folder, marks)
                except StorageError as error:
                    failures = [str(error)]
                problems += (f"an archive may still hold content: {one}" for one in failures)
        problems += index.commit()
        for archive in {archive for journal in elsewhere for archive in journal.archived}:
            try:
                publish(self._home, archive)
            except (StorageError, EvidenceError) as error:
                problems.append(f"the erasure record is not yet in {archive}: {error}")

    def _record(self, copies: Copies, marks: Marks, note: Payload) -> None:
        """Sign for the erasure: in the journal, or its successor, or else in maintenance's own."""
        journal, origin, name = None, None, MAINTENANCE_JOURNAL
        # Opening it would start a new vault file, in the way of one that is to be put back.
        dirs = copies.dirs if copies.dirs and not lacks_newest_content(copies.dirs) else None
        if dirs is not None:
            with suppress(JournalUnusable):
                journal = open_own(dirs, self._signers)
        if journal is None:
            if not len(marks):
                return
            if dirs is not None:
                name = family_name(copies.name)
                with suppress(EvidenceError):
                    name = copies.readers[0].evidence.header().name or name
            journal = open_journal(self._home, name, self._signers[0])
            origin = copies.readers[0].origin
        with closing(journal):
            ranges, kept = marks.ranges(), sorted(self._found.kept[copies].items())
            while some := list(islice(ranges, _RANGES_PER_RECORD)):
                count = sum(end - begin for begin, end in some)
                here = [
                    {"seq": n} | one
                    for n, one in kept
                    if some[0][0] <= n < some[-1][1] and n in marks
                ]
                payload = note | ({"kept": here} if here else {})
                journal.append(
                    [noted(Event.ERASURE, payload, origin=origin, count=count, erased=some)]
                )
            journal.trim_vault()
