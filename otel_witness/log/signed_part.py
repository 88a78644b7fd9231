"""Reads the signed records of a journal, and checks them against its checkpoint."""

import time
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from otel_witness.errors import EvidenceError
from otel_witness.log.checkpoints import SignedCheckpoint
from otel_witness.log.layout import CHECKPOINT, JournalDir
from otel_witness.log.reader import LogReader
from otel_witness.log.segments import Segments
from otel_witness.log.stores import size_of
from otel_witness.log.tree import StoredTree
from otel_witness.records.lines import read_blocks, split_lines
from otel_witness.records.schema import Event
from otel_witness.tlog.merkle import Range, leaf_hash
from otel_witness.tlog.note import VerifierKey
from otel_witness.verification.pruned import pruned_range


def check_signed(journal: LogReader) -> bytes:
    """Raise unless a journal, wherever it is, has all that its checkpoint covers. Gives its key."""
    signed, segments = journal.checkpoint(), journal.segments_now()
    header, size = segments.header(), signed.checkpoint.size
    key = VerifierKey.parse(header.key or "").public_key
    signed.check(key)
    tree = pruned_range(header) if header.event == Event.PRUNE else Range()
    for first in segments.firsts:
        for block in segments.blocks(first):
            tree.extend(list(map(leaf_hash, split_lines(block)[: max(size - tree.end, 0)])))
    if tree.end != size or tree.root() != signed.checkpoint.root:
        raise EvidenceError("its records are not those that were signed")
    return key


def last_written_us(dirs: JournalDir) -> int:
    """Find when a journal's records last changed, by the file system's word, or else say now."""
    files = map(dirs.segment, Segments(dirs.public).firsts)
    times = (one.stat().st_mtime_ns if isinstance(one, Path) else time.time_ns() for one in files)
    return max(times, default=0) // 1000


class SignedLines(NamedTuple):
    data: bytes
    lines: list[bytes]
    leaves: list[bytes]


class SignedPart:
    """The part of a journal that its checkpoint covers now."""

    def __init__(self, dirs: JournalDir) -> None:
        self.dirs = dirs
        self.signed = SignedCheckpoint.read(dirs.public / CHECKPOINT)
        self.checkpoint = self.signed.checkpoint
        self.tree = StoredTree.at(dirs.public, self.checkpoint)
        self.header = self.tree.segments.header()
        self.signed.check(VerifierKey.parse(self.header.key or "").public_key)
        firsts = [first for first in self.tree.segments.firsts if first < self.checkpoint.size]
        self.spans = list(zip(firsts, [*firsts[1:], self.checkpoint.size], strict=True))
        """The first seq and the end of each segment."""

    def length(self, first: int, end: int) -> int:
        """Count the bytes of a segment that are signed."""
        if end in self.tree.segments.firsts:
            return size_of(self.dirs.segment(first))
        segment, offset = self.tree.segments.locate(end)
        return offset if segment == first else size_of(self.dirs.segment(first))

    def read_vault(self, first: int) -> bytes:
        """Read all of a segment's vault entries, unchecked."""
        return self.dirs.vault_segment(first).read_bytes()

    def read(self, first: int, end: int) -> bytes:
        """Read a segment's signed bytes. Raises unless they are exactly those that were signed."""
        return self.read_lines(first, end).data

    def read_lines(self, first: int, end: int) -> SignedLines:
        """Do as `read`, and give the lines and their leaf hashes too."""
        with self.dirs.segment(first).open("rb") as stream:
            data = stream.read(self.length(first, end))
        tree = Range.read(self.tree.node, first)
        lines = [line for block in read_blocks(BytesIO(data)) for line in split_lines(block)]
        tree.extend(leaves := list(map(leaf_hash, lines)))
        if tree.end == end and data.endswith(b"\n"):
            tree.join(Range.read(self.tree.node, self.checkpoint.size, end))
            if tree.root() == self.checkpoint.root:
                return SignedLines(data, lines, leaves)
        raise EvidenceError(f"records {first} to {end - 1} are not those that were signed")
