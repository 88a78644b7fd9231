"""Finds the journals that a path names, and the vaults that our own keys can open."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Protocol

from otel_witness.audit.contents import Contents, Progress, read_contents
from otel_witness.errors import UsageError
from otel_witness.journal.checkpoints import SignedCheckpoint
from otel_witness.journal.keys import Signer
from otel_witness.journal.layout import CHECKPOINT, Place, StrPath
from otel_witness.journal.segments import Segments, is_journal
from otel_witness.journal.vault import VaultReader, vault_cipher
from otel_witness.records.schema import Record


class Payloads(Protocol):
    def read(self, seq: int, leaf: bytes) -> bytes | None:
        """The salt and payload of a record, if they are here."""

    def close(self) -> None: ...


class Evidence:
    """One journal, wherever it is kept."""

    def __init__(self, folder: Traversable, vault: Traversable | None = None) -> None:
        self.folder = folder
        self.name = folder.name
        self.segments = Segments(folder)
        self._vault = vault

    def __str__(self) -> str:
        return str(self.folder)

    def checkpoint(self) -> SignedCheckpoint:
        """Read this first, so that a live writer's checkpoint is never ahead of the records."""
        return SignedCheckpoint.read(self.folder.joinpath(CHECKPOINT))

    def header(self) -> Record:
        return self.segments.header()

    def contents(
        self,
        header: Record,
        sizes: Sequence[int],
        *,
        with_keys: bool = False,
        progress: Progress | None = None,
        workers: Executor | None = None,
    ) -> Contents:
        return read_contents(
            self.segments, header, sizes, with_keys=with_keys, progress=progress, workers=workers
        )

    def parts(self) -> list[Iterator[bytes]]:
        """The lines, in order, as a few lazy runs of blocks."""
        return [self.segments.blocks(first) for first in self.segments.firsts]

    def payloads(self, signed: SignedCheckpoint, signers: Iterable[Signer]) -> Payloads | None:
        """The vault, if one of `signers` wrote this journal."""
        signer = next((one for one in signers if signed.claims(one.public_key)), None)
        if signer is None or self._vault is None:
            return None
        return VaultReader(self._vault, vault_cipher(signer, signed.checkpoint.origin))


def find_evidence(path: StrPath | None, home: Path) -> list[Evidence]:
    """`path` is a journal, a folder of journals or a home. Left out, it is `home`."""
    if isinstance(path, str) and path.startswith("s3://"):
        from otel_witness.journal.remote import open_url

        remote = open_url(path)
        if not (found := journal_folders(remote)):
            raise UsageError(f"there is no journal in {path}")
        return [Evidence(one, remote.joinpath("vault").joinpath(one.name)) for one in found]
    root = home if path is None else Path(path).expanduser().absolute()
    if not root.is_dir():
        if path is None:
            raise UsageError(f"nothing has been recorded in {home} yet")
        raise UsageError(f"{root} is not a folder" if root.exists() else f"{root} does not exist")
    folders = journal_folders(root.resolve())
    if not folders:
        raise UsageError(f"there is no journal in {root}")
    return [Evidence(folder, _vault_for(Path(str(folder)), home)) for folder in folders]


def journal_folders(root: Traversable) -> list[Traversable]:
    if is_journal(root):
        return [root]
    if root.joinpath("journals").is_dir() and not is_journal(root.joinpath("journals")):
        root = root.joinpath("journals")
    inside = (one for one in root.iterdir() if one.is_dir() and not one.name.startswith("."))
    return sorted(filter(is_journal, inside), key=lambda folder: folder.name)


def _vault_for(journal: Path, home: Path) -> Path:
    """A vault beside the journal is as good as the home's: only our key can have written it."""
    beside = Place(journal.parent.parent, journal.name).vault
    return beside if beside.is_dir() else Place(home, journal.name).vault
