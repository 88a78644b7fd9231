"""What a writer needs of one journal, in whichever store it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from otel_witness.errors import JournalUnusable
from otel_witness.keys.signers import CheckedSigner, Signer
from otel_witness.log import stored_once
from otel_witness.log.chain import Chain
from otel_witness.log.interface import Patience
from otel_witness.log.layout import JournalDir
from otel_witness.records.entries import Entry

Plan = Callable[[Chain], Sequence[Entry]]
"""Is shown a journal's end, and returns what to append right there. It may be asked again."""

THREAD_PATIENCE = 5.0
"""Seconds to wait for another thread, whose finalizer may want a lock of the application's."""


class Journal(ABC):
    """Any method may raise OSError or StorageError (try again) or JournalUnusable (move on)."""

    def __init__(self, dirs: JournalDir, signer: Signer, *, past_rotation: bool = False) -> None:
        """Set up the journal in `dirs`.

        Nothing is read before the first use. One that has ended opens only `past_rotation`.
        """
        self.dirs, self.signer, self.origin = dirs, CheckedSigner.of(signer), ""
        self.on_seal: Callable[[JournalDir], object] | None = None
        self.sealed = self.synced = self.signed_when_opened = 0
        self.segment = 0
        """The first seq of the newest segment, as of the latest append."""
        self._past_rotation = past_rotation
        self._failure: JournalUnusable | None = None

    def _require_same_key(self) -> None:
        if isinstance(self.signer, CheckedSigner) and self.signer.has_new_key:
            self._failure = JournalUnusable("its signer has another key now", "key_changed")
            raise self._failure

    def open(self, patience: Patience = None) -> Self:
        """Find the journal's end, and so learn whether it can be written to."""
        self.append((), patience)
        return self

    @abstractmethod
    def append(self, entries: Sequence[Entry], patience: Patience = None) -> None:
        """Give each entry that is not stored yet its line in the chain and its vault entry."""

    def try_append(self, entry: Entry) -> bool:
        """Act as `Log.try_append`."""
        return False

    @abstractmethod
    def append_planned(self, plan: Plan, patience: Patience = None) -> None:
        """Append what `plan` returns, with no other writer's record in between."""

    def append_once(self, entry: Entry, key: str, patience: Patience = None) -> None:
        """Append an entry, unless any process has under that key and it is not pruned."""

        def plan(end: Chain) -> list[Entry]:
            if stored_once.is_stored(self.dirs, key, entry.record):
                return []
            stored_once.note(self.dirs, key, end.size)
            return [entry]

        self.append_planned(plan, patience)

    def is_rotated(self) -> bool:
        """Return whether it ends in a rotation. Only one that is opened `past_rotation` can."""
        seen = []

        def plan(end: Chain) -> list[Entry]:
            seen.append(end.rotated)
            return []

        self.append_planned(plan)
        return seen[-1]

    @abstractmethod
    def end_segment(self, last: Entry) -> None:
        """Append an entry as the last of its segment."""

    @abstractmethod
    def trim_vault(self) -> None:
        """Drop, durably, what a killed writer left of entries that never got their lines."""

    @abstractmethod
    def sync(self, patience: Patience = None, *, check_signer: bool = False) -> None:
        """Make all that is written survive power loss. It is signed within a second.

        With `check_signer`, a signer that is in doubt is asked, and its failure is raised.
        """

    def commit(self) -> None:
        """Sync, and sign too if that takes no request to a signer or a database."""
        self.sync()

    @abstractmethod
    def seal(self, patience: Patience = None) -> None:
        """Sync and sign all that is written."""

    @abstractmethod
    def is_signer_in_doubt(self) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """Seal, and give up what is open. The next append opens it again."""
