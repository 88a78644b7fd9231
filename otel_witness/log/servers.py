"""Tells whether any `serve` works on a store. Each holds a shared lock on a file in a home."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from otel_witness import files
from otel_witness.log.layout import Home, serving_lock_file


def may_be_served(store: Home) -> bool:
    return not isinstance(store, Path) or serving_lock_file(store).exists()


@contextmanager
def serving(store: Home) -> Iterator[Callable[[], bool]]:
    """Give a function that says, at a stop, whether no other server goes on with held spans.

    With a database one always may, even if it has yet to start.
    """
    if not isinstance(store, Path):
        yield lambda: False
        return

    def is_last() -> bool:
        fcntl.flock(lock, fcntl.LOCK_UN)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    files.make_private_folder((file := serving_lock_file(store)).parent)
    with open(file, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield is_last
