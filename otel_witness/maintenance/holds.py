"""Legal holds: signed records that keep `forget` and `prune` away from some records.

A hold's id is in the clear, as `name`, and what it covers is in the payload. So a hold whose
payload cannot be read is still noticed, and stops all destruction.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime

import msgspec

from otel_witness.api.evidence import HOLDS, HoldRequest, ReleaseRequest
from otel_witness.errors import EvidenceError, StorageError, UsageError
from otel_witness.keys.signers import KeySource, Signer
from otel_witness.log.archives import Archive, is_url, known_archives, split_url
from otel_witness.log.layout import Home, JournalDir, family_name, name_at_home
from otel_witness.log.opening import open_journal
from otel_witness.log.own import family, maintenance_lock, open_own, vaults_without_journal
from otel_witness.log.reader import LogReader
from otel_witness.log.signed_part import check_signed
from otel_witness.log.stored_keys import own_signers
from otel_witness.log.stores import Store, find_store
from otel_witness.maintenance.notes import as_asked, make_note, noted
from otel_witness.query.records import Reader
from otel_witness.query.remote import find_remote
from otel_witness.records import search
from otel_witness.records.entries import Entry
from otel_witness.records.schema import MAINTENANCE_JOURNAL, Event
from otel_witness.records.times import microseconds

_ADDED, _RELEASED = "added", "released"


class Hold(msgspec.Struct, omit_defaults=True):
    """A hold in force: on a user, a conversation, or from `since_us` up to `until_us`."""

    id: str
    added_us: int
    by: str | None = None
    reason: str | None = None
    user: str | None = None
    conversation: str | None = None
    since_us: int | None = None
    until_us: int | None = None

    @property
    def is_readable(self) -> bool:
        return self.by is not None

    def meets(self, since_us: int, until_us: int) -> bool:
        """Return whether it holds a period that has any time from `since_us` to `until_us`."""
        if self.since_us is None and self.until_us is None:
            return False
        has_begun = self.since_us is None or self.since_us <= until_us
        return has_begun and (self.until_us is None or since_us < self.until_us)

    def entry(self) -> Entry:
        note = msgspec.to_builtins(self)
        del note["id"]
        return noted(Event.HOLD, note, reason=_ADDED, name=self.id)


class HoldList(msgspec.Struct):
    holds: list[Hold]


def is_own_journal(name: str) -> bool:
    """Return whether a folder, at home or in an archive, is one of those that have holds."""
    return family_name(name_at_home(name)) == MAINTENANCE_JOURNAL


def journals_with_holds(home: Home) -> list[LogReader]:
    for dirs in vaults_without_journal(home):
        if is_own_journal(dirs.name):
            raise EvidenceError(f"the legal holds cannot be read: journal {dirs.name} has gone")
    return list(map(LogReader.of, family(home, MAINTENANCE_JOURNAL)))


def read_holds(journals: Iterable[LogReader], signers: Sequence[Signer]) -> list[Hold]:
    """List the holds in force. Raises EvidenceError if one of their journals is damaged."""
    holds, released, ours = dict[str, Hold](), set[str](), set[str]()
    released_by_others = set[str]()
    for journal in journals:
        try:
            key = check_signed(journal)
        except (EvidenceError, UsageError) as error:
            raise EvidenceError(f"the legal holds in {journal} cannot be read: {error}") from None
        is_ours = any(signer.public_key == key for signer in signers)
        with closing(Reader(journal, signers)) as reader:
            for row in reader.find(search.events(Event.HOLD)):
                name, note = row.record.name or "", row.payload
                if row.record.reason == _RELEASED:
                    if row.signed or note is not None:
                        (released if is_ours else released_by_others).add(name)
                    continue
                ours.update([name] if is_ours else [])
                if name not in holds or not holds[name].is_readable:
                    known = {"id": name, "added_us": row.record.time_us}
                    holds[name] = msgspec.convert(known | (note or {}), Hold)
    released |= released_by_others - ours  # a stranger's key cannot lift a hold of ours
    return [hold for hold in holds.values() if hold.id not in released]


def require_readable(holds: list[Hold]) -> list[Hold]:
    for hold in holds:
        if not hold.is_readable:
            remedy = "give its key with --old-key, restore its vault, or release it"
            raise EvidenceError(f"legal hold {hold.id} cannot be read: {remedy}")
    return holds


def archived_with_holds(archive: Archive) -> list[LogReader]:
    copies = (copy for copy in archive.journals.values() if is_own_journal(copy.name))
    return [reader for copy in copies for reader in copy.readers()]


def list_holds(
    archive: str | None = None, *, home: Store | None = None, keys: Iterable[KeySource] = ()
) -> list[Hold]:
    """List a home's legal holds that are in force, oldest first, and then those of an archive."""
    if remote := find_remote(archive, home, keys):
        return remote.ask(HOLDS, None, HoldList).holds
    root = find_store(home)
    journals = journals_with_holds(root)
    if archive is not None:
        if not is_url(archive):
            raise UsageError(f"{archive} is not an archive's s3:// URL")
        address = str(Archive(split_url(archive)[0]))
        if not (given := Archive(address, known_archives(root).get(address, ()))).journals:
            raise UsageError(f"there is no journal in {archive}")
        journals += archived_with_holds(given)
    return read_holds(journals, own_signers(root, keys))


def add_hold(
    *,
    user: object = None,
    conversation: object = None,
    since: datetime | None = None,
    until: datetime | None = None,
    by: str | None = None,
    reason: str | None = None,
    home: Store | None = None,
) -> Hold:
    """Hold a user's records, a conversation's, or those of a period, which may lack one end.

    Raises StorageError if the hold is in force at home and an archive could not be told of it.
    """
    if remote := find_remote(None, home):
        asked = HoldRequest(**as_asked(by, reason, user=user, conversation=conversation))
        asked.since_us, asked.until_us = microseconds(since), microseconds(until)
        return remote.ask(HOLDS, asked, Hold)
    if (user is not None) + (conversation is not None) + bool(since or until) != 1:
        raise UsageError("say what to hold in exactly one way: user, conversation or a period")
    hold = Hold(os.urandom(6).hex(), microseconds(datetime.now(UTC)) or 0, **make_note(by, reason))
    hold.user = None if user is None else str(user)
    hold.conversation = None if conversation is None else str(conversation)
    hold.since_us, hold.until_us = microseconds(since), microseconds(until)
    if any(one is not None and not one.strip() for one in (hold.user, hold.conversation)):
        raise UsageError("the user or conversation to hold is empty")
    if hold.since_us is not None and hold.until_us is not None and hold.since_us >= hold.until_us:
        raise UsageError("the period to hold ends before it begins")
    _record(find_store(home), hold.entry(), f"hold {hold.id} is in force")
    return hold


def release_hold(
    hold_id: str, *, by: str | None = None, reason: str | None = None, home: Store | None = None
) -> None:
    """End a legal hold. Nothing is destroyed until `forget` or `prune` runs again."""
    if remote := find_remote(None, home):
        remote.ask(HOLDS + "/release", ReleaseRequest(id=hold_id, **as_asked(by, reason)), dict)
        return
    name = hold_id.strip().lower()
    if name not in {hold.id for hold in list_holds(home=home)}:
        raise UsageError(f"no hold with the id {hold_id!r} is in force")
    entry = noted(Event.HOLD, make_note(by, reason), reason=_RELEASED, name=name)
    _record(find_store(home), entry, f"hold {name} is released")


def _record(home: Home, entry: Entry, done: str) -> None:
    """Sign the record, and copy it to each archive, where another home may erase or prune."""
    if not (signers := own_signers(home)):
        raise UsageError(f"{home} has no key, so nothing has been recorded there")
    failures = []
    with maintenance_lock(home):
        with closing(open_journal(home, MAINTENANCE_JOURNAL, signers[0])) as journal:
            journal.append([entry])
        for url, vault_urls in known_archives(home).items():
            try:
                publish(home, Archive(url, vault_urls))
            except (StorageError, UsageError, EvidenceError) as error:
                failures.append(str(error))
    if failures:
        why = "; ".join(failures)
        raise StorageError(f"{done} at home, but not yet in every archive: run `archive` ({why})")


def publish(home: Home, archive: Archive) -> None:
    """Copy the journals that maintenance writes to an archive, and remember its address."""
    archive.send_content_as_before()
    archive.remember(home)
    for dirs in family(home, MAINTENANCE_JOURNAL):
        archive.copy(dirs)


def carry_holds(old: JournalDir, new: JournalDir, signers: Sequence[Signer]) -> None:
    """Repeat the holds in force in a successor, so that they can be read without the old key."""
    if is_own_journal(old.name):
        with suppress(EvidenceError):  # `forget` and `prune` will refuse, and a rotation must go on
            holds = read_holds(journals_with_holds(old.home), signers)
            with closing(open_own(new, signers)) as journal:
                journal.append([hold.entry() for hold in holds if hold.is_readable])
