"""Takes finished spans in any order, and records each trace once it is whole or overdue."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from zlib import crc32

from otel_witness import metrics
from otel_witness.errors import StorageError
from otel_witness.log.held.ciphers import ForeignKey
from otel_witness.log.held.store import Arrival, HeldTrace, parse_pieces
from otel_witness.log.own import has_held_spans
from otel_witness.records.schema import Route
from otel_witness.settings import Settings
from otel_witness.sources.spans.assembly import held_span
from otel_witness.sources.spans.assembly.group_recorder import WINDOW as WINDOW
from otel_witness.sources.spans.assembly.group_recorder import GroupRecorder, is_huge
from otel_witness.sources.spans.assembly.held_span import HeldSpan, Traces
from otel_witness.sources.spans.assembly.recorded import (
    unpack_batch,
)
from otel_witness.sources.spans.assembly.redacted_spans import redact_spans

HOLD = 900.0
"""Seconds without a new span after which a trace is recorded, though ancestors are missing."""
MAX_JOURNALS = 256
SERVERS = 0
"""The owner that all servers of a store share, so that each can go on where another stopped."""

_GROUP_TRACES, _GROUP_BYTES = 4000, 4 << 20
_RETRY_SECONDS = 60.0

Chooser = Callable[[bytes, list[HeldSpan], dict[int, HeldSpan]], set[int]]
"""Takes a trace's id, its held spans and the outlines of its recorded ones. Gives span ids."""


class Assembler:
    """Its methods raise StorageError, after which nothing is lost and they may be called again."""

    def __init__(
        self,
        settings: Settings,
        *,
        settle: float = 0,
        hold: float = HOLD,
        window: float | None = WINDOW,
        max_journals: int = MAX_JOURNALS,
        owner: int | None = None,
        patience: float = 120,
        route: Route | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Set up the holding and recording of traces.

        A whole trace waits `settle` seconds for stragglers. A `window` of None has no end.
        `patience` is how many seconds another process may keep the lock for one step.
        """
        settings = settings._replace(server=None)  # what is held here is recorded here
        self._recorder = GroupRecorder(settings, patience, hold, window, max_journals, route, clock)
        self.settings, self.store = settings, self._recorder.store
        self.totals = self._recorder.totals
        self._settle, self._hold, self._clock = settle, hold, clock
        self._owner, self._nonce = owner, int.from_bytes(os.urandom(4))

    @property
    def owner(self) -> int:
        """The mark of the traces that this process was the last to add to.

        A forked child has its own.
        """
        return os.getpid() << 32 | self._nonce if self._owner is None else self._owner

    def add(self, traces: Traces) -> None:
        """Hold the spans of `traces`. When this returns, they are stored durably."""
        if not traces:
            return
        lost = Counter[tuple[str | None, str]]()
        packed = [(trace, *self._pack(spans, lost)) for trace, spans in traces.items()]
        with self.store.locked():
            encrypt, now = partial(self._recorder.encrypt, self._recorder.options), self._clock()
            arrivals = [
                Arrival(trace, encrypt(trace, data), rooted, matter > 0, _sender(traces[trace][0]))
                for trace, data, rooted, matter in packed
            ]
            times = now, now + self._settle, now + self._hold
            try:
                self.store.hold(arrivals, self._recorder.options, self.owner, times)
            except Exception:
                metrics.totals.failed["write"] += 1
                raise
        self.record_losses(lost)
        self.totals.spans += sum(map(len, traces.values()))
        self.totals.agent_spans += sum(one[3] for one in packed)

    def _pack(
        self, spans: list[HeldSpan], lost: Counter[tuple[str | None, str]]
    ) -> tuple[bytes, bool, int]:
        """Pack what may be recorded of some spans, since only that is held.

        It also returns whether there is a root, and how many spans matter.
        """
        kept = held_span.for_holding(spans, self.settings)
        rooted = None in [span.parent_id for span in spans]
        matter = len([span for span in kept if span.name])
        if self.settings.record_content and self.settings.redact is not None:
            kept = redact_spans(self.settings.redact, kept, lost)
        return held_span.pack(kept), rooted, matter

    def resume(self) -> float:
        """Give the parents of held spans their time to come, after a time of not listening.

        Returns the seconds to wait before recording, since retries come in any order.
        """
        with self.store.locked():
            with suppress(StorageError):  # a signer that is down is tried with each request
                self.store.ciphers  # noqa: B018 (a key that cannot be made fails now)
            now, wait = self._clock(), self._hold
            if self.store.is_remote and not self.store.due(now - _RETRY_SECONDS, 1):
                wait = min(wait, _RETRY_SECONDS)  # other replicas may have listened all along
            self.store.extend(self.owner, now + wait)
            interrupted = self.store.owned(self.owner, 0, 1)
        return 5 * self._settle if interrupted else 0

    def stop_settling(self) -> None:
        """Make this process's whole traces due now."""
        with self.store.locked():
            self.store.settle(self.owner, self._clock())

    def count_held(self) -> tuple[int, int]:
        """Return how many traces this process holds, and their bytes."""
        with self.store.locked():
            return self.store.count(self.owner)

    def record_due(self) -> bool:
        """Record a group of the traces whose time has come. True if there may be more."""
        with self.store.locked():
            now = self._clock()
            self.store.expire(now, 2 * _GROUP_TRACES)
            due = self.store.due(now, _GROUP_TRACES)
            if not due:
                return False
            self._recorder.record(group := _group(due), force=False)
            return len(group) < len(due) or len(due) == _GROUP_TRACES or is_huge(group[-1])

    def record_all(
        self, *, everyones: bool = False, advance: Callable[[int], None] = lambda traces: None
    ) -> None:
        """Record this process's traces, or the whole store's, without waiting for more spans."""
        after = 0
        while True:
            with self.store.locked():
                owned = self.store.owned(None if everyones else self.owner, after, _GROUP_TRACES)
                if not owned:
                    self.store.erase_spent()
                    self._recorder.seal()
                    return
                group = _group(owned)
                self._recorder.record(group, force=True)
            if not is_huge(group[-1]):
                after = group[-1].row
                advance(len(group))
            time.sleep(0.003)  # lets a process that waits for the lock have it

    def record_chosen(self, choose: Chooser) -> int:
        """Record the spans that `choose` picks, and leave the others held with their lineage.

        Returns how many traces could not be shown to it, for want of their key.
        """
        after = foreign = 0
        while True:
            with self.store.locked():
                if not (group := _group(self.store.owned(None, after, _GROUP_TRACES))):
                    self.store.erase_spent()
                    return foreign
                if self.store.intents():  # a split would drop the notes that a crash left
                    self._recorder.record([], force=True)
                chosen = []
                self.store.read_ahead(group)
                for held in group:
                    try:
                        chosen += self._chosen_part(held, choose)
                    except ForeignKey:
                        foreign += 1
                if chosen:
                    self._recorder.record(chosen, force=True)
            after = group[-1].row
            time.sleep(0.003)  # lets a process that waits for the lock have it

    def _chosen_part(self, held: HeldTrace, choose: Chooser) -> list[HeldTrace]:
        spans, _, options = self._recorder.read(held, parse_pieces(held.pieces))
        earlier = map(unpack_batch, self.store.batches(held.trace))
        recorded = {span.span_id: span for batch in earlier for span in batch.spans}
        if not (wanted := choose(held.trace, spans, recorded)):
            return []
        if later := [span for span in spans if span.span_id not in wanted]:
            parts = [span for span in spans if span.span_id in wanted], later
            ciphertexts = (
                self._recorder.encrypt(options, held.trace, held_span.pack(one)) for one in parts
            )
            held = self.store.split(held, *ciphertexts)
        return [held._replace(size=0)]  # in one go, however large: it has been read already

    def record_losses(self, lost: dict[tuple[str | None, str], int]) -> None:
        """Record a gap for each count of lost spans, by service and reason, and clear them."""
        if lost:
            with self.store.locked():
                self._recorder.record([], force=True, lost=lost)
            lost.clear()

    def close(self) -> None:
        """Give up open files. What is held stays held, and the assembler can still be used."""
        self._recorder.close()
        self.store.close()


def _sender(span: HeldSpan) -> int:
    return crc32((span.service or "").encode(errors="replace"))


def _group(traces: list[HeldTrace]) -> list[HeldTrace]:
    """Return as many of the first `traces` as are recorded at once.

    A trace that is recorded in parts comes last.
    """
    size = 0
    for count, held in enumerate(traces, 1):
        size += held.size
        if size >= _GROUP_BYTES:
            return traces[:count]
    return traces


def write_out_held(settings: Settings) -> int:
    """Record every span that is held in the store, and erase it there. Returns the records added.

    After this, content that came before the call is in the vaults and nowhere else. Raises
    UsageError if some spans are held under a key that is not at hand.
    """
    if not has_held_spans(settings.store):
        return 0
    with closing(Assembler(settings)) as assembler:
        assembler.record_all(everyones=True)
        return assembler.totals.records
