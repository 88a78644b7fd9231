"""Makes the manifest of a dossier or report, and signs it with the journals' keys."""

import time
from collections.abc import Sequence
from contextlib import suppress

from otel_witness.audit.completeness import known_losses
from otel_witness.errors import EvidenceError
from otel_witness.keys.signers import Signer, public_vkey
from otel_witness.log.checkpoints import SignedCheckpoint
from otel_witness.log.containers.members import MANIFEST, MANIFEST_SIGNATURE, Member
from otel_witness.log.layout import Home
from otel_witness.log.reader import LogReader, Source, find_evidence
from otel_witness.log.scope import current_scope
from otel_witness.log.stores import ended_by_failover
from otel_witness.tlog.note import MAX_SIGNATURES, Note, Signature
from otel_witness.verification.manifest import Entry, Manifest, signed_text

_SIGNING_PATIENCE = 3.0
"""Seconds for a live writer to sign a record. It normally takes one at most."""


def lines_when_signed(journal: LogReader, *, is_live: bool) -> int:
    """Count a journal's lines now, and give a live writer a moment to sign them all."""
    count = journal.segments_now().count_lines()
    if is_live:
        wait_until_signed(journal, count)
    return count


def wait_until_signed(journal: LogReader, count: int) -> None:
    """Give a live writer a moment to sign a journal's first `count` records."""
    with suppress(EvidenceError):  # a torn or damaged line will never be signed
        if (size := journal.checkpoint().checkpoint.size) < count:
            written = journal.segments_now().record(size).time_us / 1e6
            deadline = min(written, time.time()) + _SIGNING_PATIENCE
            while time.time() < deadline and journal.checkpoint().checkpoint.size < count:
                time.sleep(0.01)


def manifest_members(
    source: Source,
    made_us: int,
    held: Sequence[tuple[Entry, SignedCheckpoint]],
    signers: Sequence[Signer],
    home: Home,
) -> list[Member]:
    """Describe what is `held` of `source`. Only what comes straight from a home is signed."""
    entries = [entry for entry, _ in held]
    losses, earlier = known_losses(source), source.manifest_files()
    if earlier:
        before = Manifest.parse(earlier.get(MANIFEST, b""), earlier.get(MANIFEST_SIGNATURE))
        if not any(entry.held == "selection" for entry in entries) or before.is_selection:
            return list(earlier.items())
        unsigned = {entry.origin: entry.unsigned for entry in before.journals}
        for entry in entries:
            entry.unsigned = unsigned.get(entry.origin, 0)
        made_us, losses = before.made_us, before.losses
    elif source.root is not None and not any(entry.unsigned for entry in entries):
        return []  # nothing is known of when that copy was made
    is_part = source.home is not None and not source.is_collection
    names = {entry.name for entry in entries}
    for journal in find_evidence(source.home, home) if is_part else source.journals:
        if journal.name not in names:
            entries.append(entry := Entry(journal.name, "none"))
            with suppress(EvidenceError):
                entry.origin, entry.size = journal.checkpoint().checkpoint[:2]
    found = (signed.signer(signers) for _, signed in reversed(held) if source.home is not None)
    by_key = {public_vkey(signer): signer for signer in found if signer is not None}
    keys = list(by_key)[:MAX_SIGNATURES]
    service = current_scope().service
    of_home = source.home is not None and service is None
    stale = ended_by_failover(source.home)
    ended = [entry.origin for entry in entries if entry.name in stale]
    data = Manifest(
        made_us, of_home, list(map(str, keys)), entries, losses, service, ended
    ).encode()
    text = signed_text(data)
    lines = tuple(Signature(key.name, key.key_id, by_key[key].sign(text.encode())) for key in keys)
    return [(MANIFEST, data), *([(MANIFEST_SIGNATURE, bytes(Note(text, lines)))] if keys else [])]
