"""The two ends of a stdio connection."""

import os
import threading
from collections.abc import Iterator
from typing import BinaryIO

_BUFFER = 1 << 16


def open_source(fd: int) -> BinaryIO:
    os.set_blocking(fd, True)
    return open(fd, "rb", _BUFFER, closefd=False)


def rest_of_line(source: BinaryIO, start: bytes) -> Iterator[bytes]:
    """A line that is too long to hold, in pieces."""
    piece = start
    while piece:
        yield piece
        piece = b"" if piece.endswith(b"\n") else source.readline(_BUFFER)


class Sink:
    """Takes whole lines from any thread. Once its reader has gone, it drops them."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, True)
        self._fd = fd
        self._open = True
        self.lock = threading.RLock()
        """Hold it to write one line in several pieces."""

    def write(self, data: bytes) -> bool:
        with self.lock:
            if self._open:
                try:
                    done = os.write(self._fd, data)
                    while done < len(data):
                        done += os.write(self._fd, memoryview(data)[done:])
                except OSError:
                    self._open = False
            return self._open

    def close(self) -> None:
        """The number stays taken, so that a journal's file can never get it."""
        with self.lock, open(os.devnull, "wb") as nowhere:
            self._open = False
            os.dup2(nowhere.fileno(), self._fd)
