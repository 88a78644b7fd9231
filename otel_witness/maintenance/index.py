"""Extends the index, and takes out of it what is erased or pruned."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, zip_longest
from math import inf

from otel_witness.errors import EvidenceError, StorageError, UsageError
from otel_witness.keys.signers import Signer
from otel_witness.lazy import lazy
from otel_witness.log import index_tables, removal
from otel_witness.log.index import Index, Summary
from otel_witness.log.index_tables import Change
from otel_witness.log.layout import Home, JournalDir, journals_in
from otel_witness.log.reader import LogReader
from otel_witness.log.signed_part import SignedPart
from otel_witness.log.stored_keys import own_signers
from otel_witness.log.stores import Store, find_store
from otel_witness.log.vault import VaultReader
from otel_witness.maintenance.absent import recorded_erasures
from otel_witness.maintenance.erasure_scope import Marks
from otel_witness.query import workers
from otel_witness.query.indexing import Lists, content_terms, lists_for
from otel_witness.query.records import Reader

MAX_BEHIND = 2000
"""A journal's open segment is indexed again once it has so many more records."""

_MAX_CHANGED = 2000
"""An erasure of more records of one segment drops its lists, which are then made again."""
_RETRY_SECONDS = 600.0


def extend_index(home: Store | None = None, *, seconds: float = inf) -> int:
    """Index what is not yet, newest first, for about so long. Returns how many records that was.

    Raises StorageError if the index cannot be written.
    """
    store = find_store(home)
    return Indexer(store, partial(own_signers, store)).run(seconds)


class Indexer:
    def __init__(self, home: Home, own_keys: Callable[[], Sequence[Signer]]) -> None:
        self._home, self._own_keys = home, own_keys
        self._signers: Sequence[Signer] = []
        self._journals: list[JournalDir] = []
        self._not_before: dict[str, float] = {}
        """When to look again at each journal that does not match its checkpoint."""

    def run(self, seconds: float = inf) -> int:
        deadline, count = time.monotonic() + seconds, 0
        vars(self).pop("_erased", None)
        with index_tables.turn_to_build(self._home) as is_our_turn:
            journals = journals_in(self._home) if is_our_turn else []
            if journals and journals != self._journals:  # a new key comes with new journals
                self._signers, self._journals = self._own_keys(), journals
            for dirs in journals:
                if self._not_before.get(dirs.name, 0) > time.monotonic():
                    continue
                try:
                    for added in self._extend(dirs):
                        count += added
                        if time.monotonic() >= deadline:
                            return count
                except FileNotFoundError:  # it was pruned meanwhile
                    continue
                except (EvidenceError, UsageError):
                    self._not_before[dirs.name] = time.monotonic() + _RETRY_SECONDS
        return count

    @lazy
    def _erased(self) -> dict[str, Marks]:
        logs = map(LogReader.of, journals_in(self._home))
        readers = (Reader(log, self._signers, indexed=True) for log in logs)
        return recorded_erasures(readers, self._signers)

    def _extend(self, dirs: JournalDir) -> Iterator[int]:
        with closing(Reader(LogReader.of(dirs), self._signers, indexed=True)) as reader:
            index, content, firsts = reader.index, reader.payloads, reader.evidence.segments.firsts
        if index is None or not isinstance(content, VaultReader):
            return
        due: dict[int, int] = {}
        """The segments to index, newest first, and from which record on that adds any."""
        for first, end in reversed(list(zip_longest(firsts, firsts[1:]))):
            known = index.summaries.get(first)
            behind = (end or reader.signed) - (known.end if known else first)
            is_unfit = known is not None and known.end == first
            if not (is_unfit or behind < (1 if end else MAX_BEHIND) or (end or 0) > reader.signed):
                due[first] = known.end if known else first
        if not due or (signer := (part := SignedPart(dirs)).signed.signer(self._signers)) is None:
            return
        part.signed.check(signer.public_key)
        if part.checkpoint.origin != reader.origin:
            return
        ends = dict(part.spans)

        def add(first: int) -> int:
            generation = index_tables.generation(self._home)
            stamp = index_tables.stamps(dirs).get(first, "")
            try:
                signed, entries = part.read_lines(first, ends[first]), part.read_vault(first)
                lists = lists_for(first, stamp, signed, entries, content.decrypt)
                self._check_erased(reader.origin, lists.summary)
            except (EvidenceError, FileNotFoundError, OverflowError):
                lists = Lists(Summary(first, first, stamp), {}, {})
            index.store(*lists, generation)
            return lists.summary.end - (due[first] if lists.terms else first)

        yield from workers.each(add, [first for first in due if first in ends])

    def _check_erased(self, origin: str, summary: Summary) -> None:
        """Raise unless all content that is gone was erased. Any other might come back."""
        for _ in range(2):
            if all(self._erased[origin].has_all(*seqs) for seqs in summary.erased):
                return
            vars(self).pop("_erased", None)  # the erasure may be newer
        raise EvidenceError("content is gone, and no erasure record says so")


class IndexChange:
    """What is to stay of the index after an erasure or a prune. Use it under `maintenance_lock`."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._kept: dict[tuple[str, int], Change] = {}

    def erase(self, dirs: JournalDir, reader: Reader | None, marks: Marks) -> None:
        """Destroy content at home. Where the index has it, only what is still there is visited."""
        if reader is None or (index := reader.index) is None:
            removal.erase_at_home(dirs, marks)
            return
        summaries, due = index.unchanged(), Marks(marks.ranges())
        due.take_out(Marks(chain.from_iterable(one.erased for one in summaries)))
        changes, near, lists = {}, {}, []
        for one in summaries:
            ranges = list(due.ranges(one.first, one.end))
            if not ranges and not due.any_between(one.end, reader.segment_end(one.first)):
                self._keep(index, one)
            elif one.end == reader.segment_end(one.first) and _count(ranges) <= _MAX_CHANGED:
                seqs = [seq for begin, end in ranges for seq in range(begin, end)]
                rows, offsets = reader.fetch(one, seqs), index.vault_offsets(one, seqs)
                if rows is not None and offsets is not None and all(row.salted for row in rows):
                    terms = set[str]().union(
                        *(content_terms(r.record, r.salted) for r in rows if r.salted)
                    )
                    hashes = index.hashes(terms)
                    changes[one.first] = partial(index.without, one, seqs, hashes)
                    lists += [(name, one.first) for name in hashes]
                    near[one.first] = offsets
        removal.erase_at_home(dirs, due, near)
        stamps = index_tables.stamps(dirs) if changes else {}
        index.read_ahead(lists)
        for first, change in changes.items():
            if (changed := change(stamps.get(first, ""))) is not None:
                self._kept[dirs.name, first] = changed

    def keep_unchanged(self, reader: Reader | None) -> None:
        if reader is not None and (index := reader.index) is not None:
            for summary in index.unchanged():
                self._keep(index, summary)

    def _keep(self, index: Index, summary: Summary) -> None:
        self._kept[index.dirs.name, summary.first] = index.as_it_is(summary)

    def commit(self) -> list[str]:
        """Destroy the rest of the index. Returns why some of it may remain."""
        try:
            index_tables.keep_only(self._home, self._kept)
        except StorageError as error:
            return [f"the index may still say whose the erased records were: {error}"]
        return []


def _count(ranges: Iterable[tuple[int, int]]) -> int:
    return sum(end - begin for begin, end in ranges)
