"""Finds the store that a command works on, and handles small files in either kind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from otel_witness import files, process
from otel_witness.errors import UsageError
from otel_witness.home import StrPath, find_home, is_database_url
from otel_witness.log.database_path import DatabasePath, open_database
from otel_witness.log.layout import Home, family_name, journals_folder, names_in

Store: TypeAlias = StrPath | DatabasePath
"""What `home=` takes: a folder, a database's URL, or a store that is already open."""

_VARIABLE = "OTEL_WITNESS_DATABASE"
_locks: set[files.FileLock] = set()


def find_store(home: Store | None = None) -> Home:
    """Return the database that `home` or the environment names, and else the home's folder."""
    if isinstance(home, DatabasePath):
        return home
    if is_database_url(home):
        return open_database(str(home), find_home())
    if not (url := os.environ.get(_VARIABLE, "").strip()):
        return find_home(home)
    if not is_database_url(url):  # not quoted, as it may have a password
        raise UsageError(f"{_VARIABLE} must be a URL that starts with postgresql://")
    return open_database(url, find_home(home))


def store_at_hand(action: str, home: Store | None, path: Store | None = None) -> Home:
    """Find the store for what no server does. With a server set, the caller must name one."""
    if not home and not path and os.environ.get("OTEL_WITNESS_SERVER", "").strip():
        remedy = "call it there, without OTEL_WITNESS_SERVER, or name the store with `home`"
        raise UsageError(f"`{action}` must run beside the store, not through a server: {remedy}")
    return find_store(home)


def find_path(path: Store | None, home: Home) -> Home:
    """Return the place that a command's PATH names. Left out, it is `home`.

    Beside a database, what is not on disk is looked for there: a journal is `journals/NAME`, also
    below the home or the database's address, and a home with no journals is the database itself.
    """
    if path is None or isinstance(path, DatabasePath):
        return path or home
    if is_database_url(text := os.fspath(path)):
        if isinstance(home, DatabasePath) and f"{text}/".startswith(f"{home}/"):
            return home / text.removeprefix(str(home)).strip("/")
        raise UsageError("a database is not given as a path: use --database")
    named = Path(text).expanduser().absolute()
    if isinstance(home, Path):
        return named
    if named in (home.local, journals_folder(home.local)):
        return named if names_in(journals_folder(home.local)) else home
    if not named.exists() and named.parent in (
        journals_folder(home.local),
        Path.cwd() / "journals",
    ):
        return journals_folder(home) / named.name
    return named


def ended_by_failover(home: "Home | None") -> set[str]:
    """Name each log's newest journal, if it began before the last failover or restore."""
    if not isinstance(home, DatabasePath):
        return set()
    with home.database.connection() as connection:
        rows = connection.rows("SELECT name, epoch FROM journals ORDER BY length(name), name")
        newest = {family_name(name): (name, epoch) for name, epoch in rows}
        return {name for name, epoch in newest.values() if epoch != connection.epoch}


def size_of(file: Home) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.size()


def put(file: Home, data: bytes, *, once: bool = False) -> None:
    """Store a small file, whole and durably. Unless `once`, the caller excludes other writers."""
    if isinstance(file, DatabasePath):
        file.write_bytes(data, once=once)
        return
    if not file.parent.is_dir():
        file.parent.mkdir(exist_ok=True)
        files.sync_folder(file.parent.parent)
    if once:
        files.create_once(file, data)
    else:
        files.replace(file, data)
        files.sync_folder(file.parent)


@contextmanager
def holding(name: Home, *, patient: bool = False) -> Iterator[None]:
    """Hold a lock between processes. A child that is forked meanwhile is not left holding it.

    A lock on disk is given up on if its holder seems stopped, unless the caller is `patient`.
    """
    if isinstance(name, DatabasePath):
        with name.database.lock(name.path):
            yield
        return
    files.make_private_folder(name.parent)
    _locks.add(lock := files.FileLock(name, object if patient else lambda: None))
    try:
        with lock:
            yield
    finally:
        lock.close()
        _locks.discard(lock)


def _after_fork() -> None:
    while _locks:
        _locks.pop().close()


process.on_fork(_after_fork)
