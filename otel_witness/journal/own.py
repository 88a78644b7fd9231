"""Opens the existing journals of a home, to change them with the key that signed each."""

from collections.abc import Iterable
from pathlib import Path

from otel_witness.errors import EvidenceError, JournalUnusable, UsageError
from otel_witness.journal.checkpoints import SignedCheckpoint
from otel_witness.journal.keys import Signer
from otel_witness.journal.layout import CHECKPOINT, Place, StrPath, places
from otel_witness.journal.writer import Journal


def places_at(path: StrPath | None, home: Path) -> list[Place]:
    """The journals that `path` names. They must be in a home, since writing needs their vault."""
    root = home if path is None else Path(path).expanduser().resolve()
    if root.parent.name == "journals" and root.is_dir():
        return [Place(root.parent.parent, root.name)]
    found = places(root.parent if root.name == "journals" and path is not None else root)
    if not found:
        raise UsageError(f"{root} is not a home with journals, or a journal in one")
    return found


def open_own(place: Place, signers: Iterable[Signer], *, past_rotation: bool = False) -> Journal:
    """Raises JournalUnusable, with the reason `foreign` if none of `signers` wrote it."""
    try:
        signed = SignedCheckpoint.read(place.public / CHECKPOINT)
    except EvidenceError as error:
        raise JournalUnusable(f"its checkpoint cannot be read: {error}") from None
    for signer in signers:
        if signed.claims(signer.public_key):
            return Journal(place, signer, past_rotation=past_rotation)
    raise JournalUnusable("it is signed by a key that is not at hand", "foreign")
