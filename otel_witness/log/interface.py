"""What recording needs of a store. A journal or a server stands behind a `Log`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from otel_witness.records.entries import Entry, RecordRef
from otel_witness.records.schema import Record
from otel_witness.waiting import off_loop

Patience = float | None
"""How many seconds a caller may wait for another writer, after which it gets Busy.

With 0 it waits for no disk either. With None it waits for as long as that writer makes progress.
"""

Preamble = list[tuple[Entry, str | None]]
"""What precedes a writer's records in a segment. An entry with a key is stored once a journal."""
PreambleFor = Callable[["Log", Hashable], Preamble]
"""Gives the preamble for a log, and for a value that changes with each segment."""


class Log(ABC):
    """The records of one service or agent, in whichever journal now has that name.

    Any method may raise OSError, StorageError or a signer's own error, and may be tried again.
    """

    name: str

    @abstractmethod
    def append(self, entries: Sequence[Entry], patience: Patience = None) -> None:
        """Store entries in order, so that they survive a kill. Each one's `ref` then says where.

        An entry is stored once, however often and from whichever threads it is given.
        """

    def try_append(self, entry: Entry) -> bool:
        """Store one entry if that takes no waiting and no other work, and return whether it did.

        Nearly every record can go this short way. It raises no fault, which `append` will meet.
        """
        return False

    async def append_async(self, entries: Sequence[Entry]) -> None:
        await off_loop(partial(self.append, entries))

    @abstractmethod
    def append_if_usable(self, entries: Sequence[Entry], patience: Patience) -> None:
        """Append what is not worth a new journal, a retry or an error."""

    @abstractmethod
    def renew_preamble(self) -> None:
        """Have the next append ask for the preamble again."""

    def has_once(self, key: str, record: Record) -> bool:
        """Return whether any writer is known to have stored such a record under `key`."""
        return False

    @abstractmethod
    def seal(self, patience: Patience = None) -> None:
        """Make all that was appended survive power loss, and sign it."""

    def sync(self, patience: Patience = None, *, check_signer: bool = False) -> None:
        """Make all that was appended survive power loss. It may be signed a second later.

        With `check_signer`, this raises while signing is failing.
        """
        self.seal(patience)

    def commit(self) -> None:
        """Sync a batch, and sign it too if that takes no request to a signer or a database."""
        self.sync()

    def is_signer_in_doubt(self) -> bool:
        """Return whether signing has failed, or a remote signer has not been asked for a second."""
        return False

    @abstractmethod
    def signed_end(self) -> RecordRef:
        """Return the position of the first record that is not synced, or of the next to come."""

    @abstractmethod
    def mark_unwritten(self, count: int | None) -> None:
        """Mark that records are waiting, so that a `gap` follows should this process end first.

        None is for a count that is not known yet, and 0 removes the mark. This never raises.
        """

    @abstractmethod
    def close(self) -> None:
        """Seal, and give up open files. Appending afterwards still works."""
