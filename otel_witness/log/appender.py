"""The open end of a journal on disk: finding it, following other writers, and adding a line.

Every method needs the journal's lock.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from io import BufferedReader, FileIO
from pathlib import Path

from otel_witness import files
from otel_witness.errors import EvidenceError
from otel_witness.interrupts import ignoring
from otel_witness.keys.signers import Signer
from otel_witness.log import vault
from otel_witness.log.chain import Chain
from otel_witness.log.layout import RECORDS, JournalDir, on_disk, segment_name
from otel_witness.log.segments import Segments
from otel_witness.log.tree import TILE
from otel_witness.records.entries import Entry, mark_stored
from otel_witness.records.lines import read_blocks, split_lines
from otel_witness.records.payload import Payload, encode_payload
from otel_witness.records.schema import (
    Event,
    Record,
    attestation,
    decode_record,
)

SEGMENT_BYTES = 8 << 20
VAULT_SEGMENT_BYTES = 64 << 20
SEGMENT_MICROSECONDS = 86_400_000_000
"""A segment ends at any of these, so that reopening is bounded and retention has whole days."""

_NEAR_BYTES = 1 << 18
_WRITE_BYTES = 1 << 19
_LARGE_BYTES = 1 << 16
_GAP = Event.GAP


def is_full(line_bytes: int, entry_bytes: int) -> bool:
    return line_bytes >= SEGMENT_BYTES or entry_bytes >= VAULT_SEGMENT_BYTES


def _open(path: os.PathLike[str], flags: int = 0) -> FileIO:
    return FileIO(os.open(path, os.O_RDWR | flags, 0o600), "r+")


class Appender(Chain):
    def __init__(self, dirs: JournalDir, signer: Signer, *, past_rotation: bool = False) -> None:
        """Start from the checkpoint, and follow the journal to its end."""
        super().__init__(dirs, signer, past_rotation=past_rotation)
        self._opened: tuple[FileIO, ...] = ()
        self.needs_upkeep = self.must_roll = False
        self._tile_end = self.plain_until = 0
        """Below this size, a record that is neither large nor late leaves no upkeep to do."""
        self.synced_folders_at = -1
        self._public, self._private = on_disk(dirs.public), on_disk(dirs.vault)
        self._folder = f"{dirs.public}/{RECORDS}/"
        self._enter(*Segments(dirs.public).locate(self.size))
        try:
            self._skip_vault_to(self.size)
            self.catch_up(far=True)
        except BaseException:
            self.close()
            raise

    def _enter(self, first: int, offset: int) -> None:
        if not self.dirs.vault_segment(first).exists():
            # Were a vault file to outlive its segment, readers would look in it for later records.
            files.sync_folder(self._public / RECORDS)
        paths = on_disk(self.dirs.segment(first)), on_disk(self.dirs.vault_segment(first))
        self._open_files(*paths, os.O_CREAT)
        self._identity = list(map(os.fstat, self.fds))
        self.first, self.offset, self._vault_offset = first, offset, 0
        self._last_entry = 0, 0
        self._deadline = 0
        self.must_roll = False

    def _open_files(self, segment: Path, vault_segment: Path, flags: int = 0) -> None:
        with ExitStack() as undo:
            records = undo.enter_context(_open(segment))
            entries = _open(vault_segment, flags)
            undo.pop_all()
        self.close()
        self._opened = self._records, self._vault = records, entries
        self._paths = segment, vault_segment
        self.fd, self._vault_fd = records.fileno(), entries.fileno()

    def reopen(self) -> bool:
        """Open the files again after `close`. False if they are no longer the same ones."""
        try:
            self._open_files(*self._paths)
        except FileNotFoundError:
            return False
        if not all(map(os.path.samestat, self._identity, map(os.fstat, self.fds))):
            self.close()
        return self.fd >= 0

    def was_removed(self) -> bool:
        """Return whether its segment has gone without a later one to show that it was pruned."""
        return not any(first > self.first for first in Segments(self.dirs.public).firsts)

    def _skip_vault_to(self, size: int) -> None:
        """Move on to the vault entry of record `size`.

        A vault may start late, as when a journal is restored alone, but never stop early.
        """
        for seq, start, end in vault.entries(self._vault, self._vault_offset):
            if seq >= size:
                break
            self._last_entry, self._vault_offset = (start, end), end
            if seq == size - 1:
                return
        # An empty vault will do, and so will one whose first entry never got its line.
        start_of_file = os.pread(self._vault_fd, 8, 0)
        unused = size.to_bytes(8).startswith(start_of_file) or not any(start_of_file)
        if size > self.first and not unused:
            raise EvidenceError(f"the vault has no entry for record {size - 1}")

    def catch_up(self, *, far: bool = False) -> bool:
        """Follow what others have appended, and repair a line that a crash left torn.

        Unless `far`, this returns False where there is much to read or anything to repair.
        After that, or any error, this appender must be closed.
        """
        self.plain_until = 0  # others write here, so `write_one` would mostly be tried in vain
        status = os.fstat(self.fd)
        if status.st_size < self.offset:
            raise EvidenceError(f"records before {self.size} were removed")
        if not far and (self.offset < 0 or status.st_size - self.offset > _NEAR_BYTES):
            return False
        if not status.st_nlink:
            return False
        unproven = None
        while True:
            last, torn = self._follow()
            if last:
                self._last_entry = 0, 0
                self._skip_vault_to(self.size)
                start, end = self._last_entry
                unproven = last, os.pread(self._vault_fd, end - start, start)
            if self.size == self.first or not os.path.exists(self._next_segment()):
                break
            if not far:
                return False
            if torn:
                raise EvidenceError(f"a segment ends in the middle of record {self.size}")
            self._enter(self.size, 0)
        if unproven:
            self._prove(*unproven)
        if torn and not self.rotated:
            if not far:
                return False
            self._repair(torn)
        return True

    def _next_segment(self) -> str:
        return self._folder + segment_name(self.size)

    def _follow(self) -> tuple[bytes, bytes]:
        """Chain on the rest of this segment. Returns its last whole line, and any bytes after."""
        line = b""
        self._records.seek(self.offset)
        for block in read_blocks(BufferedReader(FileIO(self.fd, closefd=False))):
            if not block.endswith(b"\n"):
                return line, block
            self._chain_on(lines := split_lines(block))
            line, self.offset = lines[-1], self.offset + len(block)
        return line, b""

    def _repair(self, torn: bytes) -> None:
        """Write a repair record over the torn bytes, so that they never vanish unrecorded.

        Zeros go first: a mix of the two, after power loss, would not look like a crash.
        """
        files.write_at(self.fd, bytes(len(torn)), self.offset)
        files.sync_data(self.fd)
        self.attest(attestation(Event.REPAIR, count=len(torn)), {"removed": torn})
        os.ftruncate(self.fd, self.offset)

    def attest(self, record: Record, payload: Payload) -> None:
        """Write a record about the journal itself, and stay in the same segment."""
        self.write([Entry(record, encode_payload(payload))])

    def write(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Append entries, with one write to each file. Returns those for which it had no room.

        After an OSError of the disk's own nothing has changed.
        """
        now = time.time_ns() // 1000
        entries, rest, leaves, text, content = self._encode_many(entries, now, _WRITE_BYTES)
        if not entries:
            return rest
        self._store(text, content)
        self.size, self.prev = self.size + len(leaves), leaves[-1].hex()
        self._leaves += leaves
        if self.size > self._tile_end or now > self._deadline or len(content) > _LARGE_BYTES:
            self.needs_upkeep = True
        for entry in entries:
            if entry.record.event == _GAP:
                self.linker.has_gap = True
            mark_stored(entry, self._name, self.origin, entry.record.seq)
        return rest

    def write_one(self, entry: Entry) -> bool:
        """Append an entry below `plain_until`. Returns False if it needs `catch_up` or `write`."""
        now, seq = time.time_ns() // 1000, self.size
        if (
            now > self._deadline
            or len(entry.payload) > _LARGE_BYTES
            or entry.record.event == _GAP
            or os.lseek(self.fd, 0, 2) != self.offset
            or (found := self._encode(entry, self.linker, seq, self.prev, now)) is None
        ):
            return False
        line, content, leaf = found
        self._store(line, content)
        self.size, self.prev = seq + 1, leaf.hex()
        self._leaves.append(leaf)
        mark_stored(entry, self._name, self.origin, seq)
        return True

    def _store(self, text: bytes, content: bytes) -> None:
        """Write lines and their vault entries.

        The vault goes first, so that no whole line is ever without its entry. If the lines never
        follow, the next entries go over these.
        """
        if (stored := len(content)) > os.pwrite(self._vault_fd, content, self._vault_offset):
            files.write_at(self._vault_fd, content, self._vault_offset)
        if (written := len(text)) > os.pwrite(self.fd, text, self.offset):
            try:
                files.write_at(self.fd, text, self.offset)
            except OSError:
                os.ftruncate(self.fd, self.offset)
                raise
        self.offset += written
        self._vault_offset += stored

    def maintain(self, *, may_roll: bool) -> None:
        """Keep the tree's cache and the segments in shape, right after a write.

        The records are in, so no fault of the disk is raised. Without `may_roll`, a segment that
        is due to end sets `must_roll` instead, as ending one waits for the disk.
        """
        self.needs_upkeep, self._tile_end = False, (self.size - 1) // TILE * TILE + TILE
        self.fold()
        now = time.time_ns() // 1000
        with ignoring(OSError, EvidenceError):
            if not self._deadline:
                self._deadline = now + SEGMENT_MICROSECONDS
                with self.dirs.segment(self.first).open("rb") as stream:
                    began = decode_record(stream.readline()).time_us
                self._deadline = began + SEGMENT_MICROSECONDS
            full = is_full(self.offset, self._vault_offset)
            self.must_roll = self.needs_upkeep = (full or now > self._deadline) and not may_roll
            self.plain_until = 0 if self.must_roll else self._tile_end
            if (full or now > self._deadline) and may_roll:
                self.roll()

    def roll(self) -> None:
        """Start a new segment. Only right after a write: that growth is how others learn of it."""
        if self.size == self.first:
            return
        self.trim_vault()
        files.sync_data(self.fd)
        on_disk(self.dirs.segment(self.size)).touch(0o644)
        self.offset = -1  # should entering fail, the next write opens a new appender
        self._enter(self.size, 0)

    def trim_vault(self) -> None:
        """Drop, durably, what a killed writer left of entries that never got their lines."""
        os.ftruncate(self._vault_fd, self._vault_offset)
        files.sync_data(self._vault_fd)

    def is_attached(self) -> bool:
        """Return False if the open files were deleted or replaced, so that writes go nowhere."""
        try:
            return all(map(os.path.samestat, map(os.stat, self._paths), self._identity))
        except FileNotFoundError:
            return False

    @property
    def fds(self) -> tuple[int, int]:
        return self.fd, self._vault_fd

    def close(self) -> None:
        self.fd, self.plain_until = -1, 0
        for file in self._opened:
            file.close()
