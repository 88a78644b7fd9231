"""Writes files durably, and locks them between processes."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

try:
    import fcntl
except ImportError:  # evidence can be read without it
    fcntl = None  # type: ignore[assignment]

LOCK_PATIENCE = 3.0
"""Seconds that a lock may stay held with no sign of progress."""

sync_data: Callable[[int], None] = getattr(os, "fdatasync", os.fsync)


def write_at(fd: int, data: bytes, offset: int) -> None:
    """Write all of `data`. A short write is continued, so that its cause is raised."""
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def _open_into(opened: list[int], path: Path | str, flags: int, mode: int) -> None:
    """Open a file, and append its descriptor before a signal's handler can raise.

    A handler runs as a call returns to Python code, which loses what `fd = os.open(...)` returns.
    """
    opened.extend(map(os.open, (path,), (flags,), (mode,)))


def with_open(path: Path | str, flags: int, mode: int, work: Callable[[int], object]) -> None:
    """Call `work` with a file's descriptor, which is closed wherever a signal's handler raises."""
    opened: list[int] = []
    try:
        _open_into(opened, path, flags, mode)
        work(opened[0])
    finally:
        if opened:
            os.close(opened[0])


def write_synced(path: Path | str, data: bytes, mode: int = 0o644) -> None:
    def write(fd: int) -> None:
        write_at(fd, data, 0)
        sync_data(fd)

    with_open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode, write)


def sync_folder(path: Path) -> None:
    with_open(path, os.O_RDONLY, 0, os.fsync)


def replace(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Leave the old file or the new one, whatever happens. The caller excludes other writers."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.new")
    write_synced(draft, data, mode)
    os.replace(draft, path)


def create_once(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Create a whole, durable file, unless another process has done so first."""
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        write_synced(draft, data, mode)
        os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def make_private_folder(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def _do_nothing() -> None:
    pass


class FileLock:
    """An exclusive lock between processes, which the kernel frees when its holder dies."""

    def __init__(
        self, path: Path, progress: Callable[[], object] = lambda: None, *, create: bool = True
    ) -> None:
        if fcntl is None:
            raise ImportError("this system has no file locks")
        self.path = path
        self._flags = os.O_RDWR | os.O_CREAT if create else os.O_RDWR
        self._progress = progress
        self._opened: list[int] = []
        """Its descriptor, while it is open."""
        self.take: Callable[[], object] = self._open_and_take
        """Takes the lock, or raises BlockingIOError. Once the file is open it runs no Python."""
        self.release: Callable[[], object] = _do_nothing
        """Frees the lock if it is held."""

    def _open_and_take(self) -> None:
        if not self._opened:
            _open_into(self._opened, self.path, self._flags, 0o600)
        self.release = partial(fcntl.flock, self._opened[0], fcntl.LOCK_UN)
        self.take = partial(fcntl.flock, self._opened[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.take()

    def try_acquire(self) -> bool:
        try:
            self.take()
        except BlockingIOError:
            return False
        return True

    def acquire(self) -> None:
        """Take the lock. Raises TimeoutError if its holder is stopped, rather than hang."""
        if not self.acquire_within(None):
            raise TimeoutError(errno.ETIMEDOUT, "another process holds it", str(self.path))

    def acquire_within(self, limit: float | None) -> bool:
        """Try for the lock for as long as `pauses` lasts, and return whether it was taken."""
        return self.try_acquire() or any(self.try_acquire() for _ in self.pauses(limit))

    def pauses(self, limit: float | None = None) -> Iterator[bool]:
        """Sleep before each further try, for `limit` seconds or until the holder seems stopped."""
        pause, seen = 0.00002, self._progress() if limit is None else None
        deadline = time.monotonic() + (LOCK_PATIENCE if limit is None else limit)
        while True:
            if time.monotonic() >= deadline:
                if limit is not None or seen == (seen := self._progress()):
                    return
                deadline = time.monotonic() + LOCK_PATIENCE
            time.sleep(pause)
            pause = min(pause * 2, 0.002)
            yield True

    def give_up(self) -> None:
        self.release()  # closing is not enough: a child forked meanwhile shares the open file
        self.close()

    def close(self) -> None:
        """Close the file. A forked child must do so, or it would share its parent's lock."""
        self.take, self.release = self._open_and_take, _do_nothing
        opened, self._opened = self._opened, []
        if opened:
            os.close(opened[0])

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.give_up()
