"""Lists the calls of a store that wait to be resumed, so that any process can find them.

Each is an empty file, `<home>/vault/.deferred/<checksum of tool and call id>/<seq>.<journal>`, that
names its outcome's record. All of that is in the journal's lines. The rest is read from the vault.
In a database it is the small file `deferred/<checksum>/<seq>.<journal>`, which holds its time.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from otel_witness import files
from otel_witness.errors import EvidenceError, StorageError
from otel_witness.interrupts import ignoring
from otel_witness.keys.signers import Signer
from otel_witness.log.layout import Home, JournalDir, names_in
from otel_witness.records.entries import RecordRef
from otel_witness.records.payload import Payload, decode_payload
from otel_witness.records.schema import SALT_SIZE, Record, decode_record
from otel_witness.tlog.merkle import leaf_hash

MAX_AGE = 90 * 86400
"""Seconds after which a call that nobody has resumed is taken off the list."""
MAX_ALIKE = 256
"""Of the calls with one tool and id, only the newest so many are read."""
_MAX_SEEN = 10_000


class DeferredCall(NamedTuple):
    file: Home
    origin: str
    decision: Record
    payload: Payload
    """Those of its decision and of its outcome, as one."""


def checksum(tool: str | None, call_id: str | None) -> int:
    return crc32(f"{tool} {call_id}".encode(errors="replace"))


def stored_payload(journal: JournalDir, seq: int, signers: Sequence[Signer]) -> Payload | None:
    """Read one record's payload, unless it has been erased."""
    from otel_witness.log.reader import LogReader

    reader = LogReader.of(journal)
    (line,) = reader.segments.lines(seq, seq + 1)
    if (vault := reader.payloads(reader.checkpoint(), signers)) is None:
        return None
    with closing(vault):
        salted = vault.read(seq, leaf_hash(line))
    return None if salted is None else decode_payload(salted[SALT_SIZE:])


class DeferredCalls:
    def __init__(self, home: Home, signers: Callable[[str | None], Sequence[Signer]]) -> None:
        """Keep track of the deferred calls of `home`.

        `signers` gives the keys that may have written an agent's records.
        """
        self.home, self.signers = home, signers
        self._root = home / "vault" / ".deferred" if isinstance(home, Path) else home / "deferred"
        self._prefix = os.fsencode(f"{self._root}/") if isinstance(home, Path) else b""
        self._has_root = False
        self._seen: dict[str, None] = {}
        self._listing_due = 0.0

    def _folder(self, tool: str | None, call_id: str | None) -> Home:
        return self._root / f"{checksum(tool, call_id):08x}"

    def may_have(self, tool: str | None, call_id: str | None) -> bool:
        """Return False if no such call is listed. This opens and reads no file."""
        if self._prefix:
            self._has_root = self._has_root or os.access(self._prefix, os.F_OK)
            return self._has_root and os.access(self._prefix + b"%08x" % checksum(tool, call_id), 0)
        with ignoring(StorageError):
            return bool(names_in(self._folder(tool, call_id)))
        return False

    def was_listed(self, tool: str | None, call_id: str | None) -> bool:
        """Return whether such a call has been seen on the list, which is read once a second."""
        if (began := time.monotonic()) >= self._listing_due:
            self._listing_due, names = began + 1, names_in(self._root)
            older = dict.fromkeys(list(self._seen)[-_MAX_SEEN:])
            self._seen = older | dict.fromkeys(names)
            self._listing_due = max(began + 1, began + 50 * (time.monotonic() - began))
        return f"{checksum(tool, call_id):08x}" in self._seen

    def add(self, tool: str | None, call_id: str | None, outcome: RecordRef) -> None:
        """List a call whose outcome is stored. Raises OSError or StorageError."""
        folder = self._folder(tool, call_id)
        if self._listing_due:
            self._seen[folder.name] = None
        if not isinstance(folder, Path):
            (folder / f"{outcome.seq}.{outcome.journal}").write_bytes(b"%f" % time.time())
            return
        files.make_private_folder(folder.parent)
        for is_last_try in False, False, True:
            try:
                files.make_private_folder(folder)
                (folder / f"{outcome.seq}.{outcome.journal}").touch(0o600)
                break
            except FileNotFoundError:  # another process has just emptied the folder
                if is_last_try:
                    raise

    def find(self, tool: str | None, call_id: str) -> Iterator[DeferredCall]:
        """Give the listed calls that have not been erased, newest first."""
        dated = sorted(_dated(self._folder(tool, call_id)), key=lambda one: one[0], reverse=True)
        for _, file in dated[:MAX_ALIKE]:
            with ignoring(OSError, ValueError, EvidenceError):  # as when it has been pruned
                found = self._read(file)
                if found and (found.decision.tool, found.decision.call_id) == (tool, call_id):
                    yield found

    def _read(self, file: Home) -> DeferredCall | None:
        from otel_witness.log.reader import LogReader

        seq, _, name = file.name.partition(".")
        journal = JournalDir(self.home, name)
        reader = LogReader.of(journal)
        (last,) = reader.segments.lines(int(seq), int(seq) + 1)
        outcome = decode_record(last)
        if outcome.outcome != "deferred" or outcome.decision is None or outcome.decision_origin:
            return None
        (first,) = reader.segments.lines(outcome.decision, outcome.decision + 1)
        signed = reader.checkpoint()
        if (vault := reader.payloads(signed, self.signers(outcome.agent))) is None:
            return None
        payload: Payload = {}
        with closing(vault):
            for number, line in (outcome.decision, first), (outcome.seq, last):
                if (salted := vault.read(number, leaf_hash(line))) is None:
                    return None
                payload |= decode_payload(salted[SALT_SIZE:])
        return DeferredCall(file, signed.checkpoint.origin, decode_record(first), payload)

    @staticmethod
    def remove(file: Home) -> None:
        with suppress(OSError, StorageError):
            file.unlink()
            if isinstance(file, Path):
                file.parent.rmdir()

    def remove_old(self) -> None:
        with suppress(OSError, StorageError):
            for name in names_in(self._root):
                for added, file in _dated(self._root / name):
                    if added < time.time() - MAX_AGE:
                        self.remove(file)


def _dated(folder: Home) -> Iterator[tuple[float, Home]]:
    for name in names_in(folder):
        file = folder / name
        with ignoring(OSError, ValueError):
            yield file.stat().st_mtime if isinstance(file, Path) else float(file.read_bytes()), file
