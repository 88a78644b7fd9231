"""Replaces a home's signing key, and revokes one.

A rotation has four steps. Each can be repeated, so running it again finishes one that was cut off,
and at no point does a writer lack a journal that its key can use.

1. The new key is stored as `keys/next.key`, and the old one as `keys/retired-<id>.key`.
2. It is given the shared state, and each open journal a successor under it, which names that one.
3. It becomes `keys/signing.key`, and a database notes for its writers that it follows the old one.
4. Each old journal ends with a `rotation` record that names its successor. Writers then move on.
"""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

import msgspec

from otel_witness.audit.inputs import PublicKey, public_keys
from otel_witness.errors import JournalUnusable, UsageError
from otel_witness.keys.remote import RemoteSigner
from otel_witness.keys.signers import (
    KeySource,
    Signer,
    Storable,
    check_signs,
    key_from_environment,
    load_signer,
    new_key_text,
    public_vkey,
    wrapping_key,
)
from otel_witness.log import keyring, loss_markers
from otel_witness.log.journal import Journal
from otel_witness.log.layout import Home, JournalDir, family_name, is_database, journals_in
from otel_witness.log.opening import create, journal_at, new_origin, next_dirs
from otel_witness.log.own import family, signer_of
from otel_witness.log.reader import LogReader
from otel_witness.log.rotation import store_revocation, successor
from otel_witness.log.state_tables import share_state
from otel_witness.log.stored_keys import StoredKeys, own_signers
from otel_witness.log.stores import Store, store_at_hand
from otel_witness.maintenance.holds import carry_holds
from otel_witness.records.entries import Entry
from otel_witness.records.schema import Event, attestation
from otel_witness.tlog.note import VerifierKey
from otel_witness.verification.revocation import Revocation

_SWEEPS = 3


class Rotation(msgspec.Struct):
    key: str
    """The new public key."""
    successors: dict[str, str] = {}
    """Each journal that was ended, and the one that follows it."""
    left: dict[str, str] = {}
    """Each journal that could not be ended, or kind of state not handed over, and why."""
    resumed: bool = False
    uri: str | None = None
    """What names the new key, if it is in Vault, wrapped by a KMS, or imported."""


def rotate(
    home: Store | None = None,
    new_key: KeySource | None = None,
    *,
    old_key: KeySource | None = None,
    finish: bool = False,
) -> Rotation:
    """Move from the current key, or `old_key`, to `new_key` or a fresh one.

    `finish` makes no new key. It ends the journals that writers have since begun with a retired
    key or with `old_key`.
    """
    root = store_at_hand("rotate", home)
    given = load_signer(old_key, "the old key") if old_key else key_from_environment()
    keys = StoredKeys(root)
    if given is None and keys.current() is None:
        raise UsageError(f"{root} has no key to rotate")
    wrapping = wrapping_key(new_key, "the new key")
    new = load_signer(new_key, "the new key") if new_key and not wrapping else None
    with keys.lock():
        pending, stored = keys.next(), keys.current()
        old = given or stored
        assert old is not None
        in_home = stored is not None and stored.public_key == old.public_key
        if pending is not None:
            if new is not None and new.public_key != pending.public_key:
                what = "a rotation to another key was cut off"
                raise UsageError(f"{what}: finish it first, with no new key")
            new = pending
        elif finish:
            new = new or key_from_environment() or stored or old
        else:
            new = _begin(keys, old, new or _next_key(wrapping or old, in_home), in_home)
        # To finish without an earlier key would be to leave its journals open, and not say so.
        earlier = keys.retired(reachable=pending is None and not finish)
        retired = [one for one in earlier if one.public_key != new.public_key]
        if old.public_key != new.public_key:
            retired.append(old)

        done = Rotation(str(public_vkey(new)), resumed=pending is not None)
        done.uri = new.key_text() if isinstance(new, RemoteSigner) else None
        if is_database(root):
            keyring.share_common_key(root, retired, new)
        done.left |= share_state(root, retired, new)
        for journal in _open_journals(root, retired, done):
            successor(journal, new)
            journal.close()
        keys.switch()
        if is_database(root):
            keyring.replace_keys(root, retired, new)
        for _ in range(_SWEEPS):  # a writer may have begun a journal just before the key changed
            for journal in _open_journals(root, retired, done):
                _end(journal, retired, new, done)
        share_state(root, retired, new)  # or a kind of state
        keys.finish()
        return done


def _next_key(like: Signer, in_home: bool) -> Signer:
    """Make a key that is kept as `like` is. A secret one is made only if the home will store it."""
    if isinstance(like, RemoteSigner):
        return load_signer(like.next_key())
    if not in_home:
        raise UsageError("the key is not this home's file, so give the next one with --new-key")
    return load_signer(new_key_text().decode())


def _begin(keys: StoredKeys, old: Signer, new: Signer, in_home: bool) -> Signer:
    """Check and store the next key. Of keys from outside the home, only URIs are stored."""
    if new.public_key in {one.public_key for one in (old, *keys.retired())}:
        raise UsageError("the new key has been used here before")
    check_signs(old)
    check_signs(new)
    if in_home:
        if not isinstance(new, Storable):
            raise UsageError("the new key must be a file, a seed or a URI, to be stored")
        keys.begin(old, new)
    else:
        for key, role in (new, "given"), (old, "retired"):
            if isinstance(key, RemoteSigner):  # a wrapped key may exist nowhere else
                keys.keep(key, role)
    return new


def _signed_by(home: Home, signers: list[Signer]) -> Iterator[tuple[JournalDir, Signer]]:
    for dirs in journals_in(home):
        with suppress(JournalUnusable):
            yield dirs, signer_of(dirs, signers)


def _open_journals(home: Home, signers: list[Signer], done: Rotation) -> Iterator[Journal]:
    """Open the journals that have not ended. One that ended and was never signed is signed here."""
    for dirs, signer in _signed_by(home, signers):
        if dirs.name in done.successors:
            continue
        try:
            try:
                journal = journal_at(dirs, signer).open()
            except JournalUnusable as error:
                if error.reason not in ("rotated", "failover"):
                    raise
                journal_at(dirs, signer, past_rotation=True).open().close()
                if error.reason == "rotated" or (following := _go_on(dirs, signer)) is None:
                    continue
                journal = following
        except JournalUnusable as error:
            done.left[dirs.name] = str(error)
        else:
            done.left.pop(dirs.name, None)
            yield journal


def _go_on(dirs: JournalDir, signer: Signer) -> Journal | None:
    """Follow a journal that a failover ended, if none does, so that its log too is handed over."""
    if family(*dirs)[-1] != dirs:
        return None
    name, later = LogReader.of(dirs).header().name or family_name(dirs.name), next_dirs(dirs)
    create(later, new_origin(later), signer, name, dirs.name, "failover")
    return journal_at(later, signer).open()


def _end(journal: Journal, old: list[Signer], new: Signer, done: Rotation) -> None:
    dirs, origin = successor(journal, new)
    key = str(VerifierKey(origin, new.public_key))
    try:
        loss_markers.record_abandoned(journal)
        carry_holds(journal.dirs, dirs, [new, *old])
        journal.append([Entry(attestation(Event.ROTATION, key=key, successor=origin))])
        journal.close()
    except JournalUnusable as error:
        done.left[journal.dirs.name] = str(error)
    else:
        done.successors[journal.dirs.name] = dirs.name


def revoke(
    key: PublicKey | None = None,
    *,
    since: datetime | None = None,
    reason: str | None = None,
    home: Store | None = None,
) -> Revocation:
    """State that a key at hand is not to be trusted from `since`, or from now.

    The statement is stored in the home and in each of the key's journals. It does not stop writers.
    """
    root = store_at_hand("revoke", home)
    signer = _choose(own_signers(root), key)
    if since is not None and not 0 <= since.timestamp() <= time.time():
        raise UsageError("a key cannot be revoked from a time in the future, or before 1970")
    # Cosignatures count whole seconds, so waiting for the next one parts before from after.
    moment = math.floor(since.timestamp() if since else time.time() + 1)
    revocation = Revocation.sign(public_vkey(signer), signer.sign, moment, reason)
    time.sleep(max(moment - time.time(), 0))
    store_revocation(root, revocation, (dirs for dirs, _ in _signed_by(root, [signer])))
    return revocation


def _choose(signers: list[Signer], key: PublicKey | None) -> Signer:
    at_hand = {one.public_key: one for one in signers}
    wanted = at_hand.keys() if key is None else public_keys(key)
    if not at_hand or not wanted <= at_hand.keys():
        raise UsageError("a revocation is signed by the key itself, and that key is not at hand")
    if len(wanted) > 1:
        names = ", ".join(str(public_vkey(at_hand[one])) for one in wanted)
        raise UsageError(f"say which key to revoke; the current one is first: {names}")
    return at_hand[next(iter(wanted))]
