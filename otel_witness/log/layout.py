"""Names the files and folders of a home."""

import os
import re
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

if TYPE_CHECKING:
    from otel_witness.log.database_path import DatabasePath

Home: TypeAlias = "Path | DatabasePath"
"""Where journals are kept, or a path below that. A database is laid out as a home's folder is."""

CHECKPOINT = "checkpoint"
RECORDS = "records"
IMPORTING, IMPORTED = "importing", "imported"
"""The folders of a home with its journals while they move to a database, and afterwards."""

_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


def folder_name(name: str) -> str:
    """Make a safe folder name for a journal. No two share one, even where case is folded."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:40] or "journal"
    return f"{readable}={sha256(name.encode(errors='surrogatepass')).hexdigest()[:24]}"


def segment_name(first: int) -> str:
    return f"{first:012d}.jsonl"


def vault_segment_name(first: int) -> str:
    return f"{first:012d}.vault"


def family_name(folder: str) -> str:
    """Return the folder name that a journal shares with its successors, which add `~2`, `~3`."""
    return folder.partition("~")[0]


def number_in_family(folder: str) -> int:
    """Return a journal's position among those that share its family name, counted from 1."""
    number = folder.partition("~")[2]
    return int(number) if number.isdecimal() else 1


def name_at_home(folder: str) -> str:
    """Return a journal's folder name without the `@id` that an archive adds."""
    return folder.partition("@")[0]


def local_home(home: Home) -> Path:
    """Return the folder on this machine, which has the keys even if a database has the rest."""
    return home if isinstance(home, Path) else home.local


def is_database(home: Home) -> "TypeGuard[DatabasePath]":
    """Return whether a store is a database, which several machines may write to."""
    return not isinstance(home, Path)


def on_disk(path: Home) -> Path:
    """Return a path for code that is only ever used on files."""
    assert isinstance(path, Path)
    return path


def names_in(folder: Home) -> list[str]:
    """List a folder. One that does not exist, or has just gone, is empty."""
    try:
        return os.listdir(folder) if isinstance(folder, Path) else folder.names()
    except (FileNotFoundError, NotADirectoryError):
        return []


def journals_folder(home: Home) -> Home:
    return home / "journals"


def index_file(home: Path) -> Path:
    """Return the index's file. It is among the vaults, as it says whose each record is."""
    return home / "vault" / ".index.sqlite"


def held_folder(home: Path) -> Path:
    """Return the folder of the spans that wait for the rest of their trace."""
    return home / "held"


def serving_lock_file(home: Path) -> Path:
    """Return the file on which each `serve` of a home holds a shared lock."""
    return held_folder(home) / "serving.lock"


def witness_file(home: Path) -> Path:
    return home / "witness" / "witness.db"


def known_tools_file(home: Path, server: str) -> Path:
    """Return the file with the digests of an MCP server's tools, as they were last recorded."""
    return home / "mcp" / f"{sha256(server.encode(errors='surrogateescape')).hexdigest()[:32]}.json"


def known_losses_file(home: Path) -> Path:
    """Return the file with digests of the messages for which `ingest` has recorded a gap."""
    return held_folder(home) / "losses"


def accepted_rules_file(home: Path, rules: Path) -> Path:
    """Return the copy of a rules file by which coding agents may be judged."""
    where = Path(os.path.realpath(rules.parent), rules.name)
    return home / "rules" / f"{sha256(bytes(where)).hexdigest()[:32]}.toml"


class JournalDir(NamedTuple):
    """The two folders of one journal in a home."""

    home: Home
    name: str

    @property
    def public(self) -> Home:
        return journals_folder(self.home) / self.name

    @property
    def vault(self) -> Home:
        return self.home / "vault" / self.name

    def exists(self) -> bool:
        return self.public.is_dir()

    def segment(self, first: int) -> Home:
        return self.public / RECORDS / segment_name(first)

    def vault_segment(self, first: int) -> Home:
        return self.vault / vault_segment_name(first)


def journals_in(home: Home) -> list[JournalDir]:
    """List every journal of a home."""
    found = (JournalDir(home, name) for name in sorted(names_in(journals_folder(home))))
    is_folder = isinstance(home, Path)
    return [one for one in found if one.name[0] != "." and (not is_folder or one.exists())]
