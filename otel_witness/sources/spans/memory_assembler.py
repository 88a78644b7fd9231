"""Holds an exporter's spans in memory until their trace is whole, where there is no disk.

They are then recorded here, so that `redact` and the content settings apply before anything leaves.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from otel_witness import process
from otel_witness.errors import StorageError
from otel_witness.recording.destinations import default_service, named_service
from otel_witness.runtime import Runtime
from otel_witness.settings import Settings
from otel_witness.sources.spans.assembly import held_span
from otel_witness.sources.spans.assembly.assembler import HOLD
from otel_witness.sources.spans.assembly.held_span import HeldSpan, Traces
from otel_witness.sources.spans.assembly.replay import Play
from otel_witness.sources.spans.tracker import Tracker
from otel_witness.sources.spans.view import Span

MAX_SPANS = 20_000
"""Past this many, the oldest trace is recorded as it is. As many recorded spans are remembered."""


@dataclass
class _Held:
    spans: dict[int, HeldSpan] = field(default_factory=dict)
    deadline: float = 0
    is_rooted: bool = False


class MemoryAssembler:
    """Takes the part of an Assembler. One thread at a time may use it."""

    def __init__(self, settings: Settings) -> None:
        self._runtime = Runtime(settings, enforcing=False, route="exporter")
        self._tracker = Tracker(self._runtime.calls, late=True)
        if named_service():
            self._runtime.stay_on()
        self._recorded: dict[bytes, dict[int | None, Span]] = {}
        self._remembered = 0
        self.reset()
        process.reset_on_fork(self)

    def reset(self) -> None:
        self._held: dict[bytes, _Held] = {}
        """The trace that has been quiet longest comes first."""
        self._count, self._mattering = 0, Counter[str]()

    def add(self, traces: Traces) -> None:
        for trace, spans in traces.items():
            held, earlier = self._held.pop(trace, None) or _Held(), self._recorded.get(trace, {})
            self._held[trace], held.deadline = held, time.monotonic() + HOLD
            for span in held_span.for_holding(spans, self._runtime.settings):
                if span.span_id not in held.spans and span.span_id not in earlier:
                    held.spans[span.span_id] = span
                    self._tally(span, 1)
            held.is_rooted = held.is_rooted or any(span.parent_id is None for span in spans)
            may_be_whole = held.is_rooted or earlier
            parents = (span.parent_id for span in held.spans.values())
            if may_be_whole and all(p is None or p in held.spans or p in earlier for p in parents):
                self._record(trace)

    def _tally(self, span: HeldSpan, change: int) -> None:
        self._count += change
        if span.name:
            self._mattering[span.service or default_service()] += change

    def _record(self, trace: bytes) -> None:
        spans, earlier = self._held.pop(trace).spans, self._recorded.pop(trace, {})
        self._remembered -= len(earlier)
        for span in spans.values():
            self._tally(span, -1)
        if earlier or any(span.name for span in spans.values()):
            views = Play(self._tracker, trace, spans, earlier).views
            for span_id in spans.keys() & views.keys():  # only their lineage is kept
                views[span_id] = replace(views[span_id], attributes={}, events=())
            self._recorded[trace] = views
            self._remembered += len(views)
        while self._remembered > MAX_SPANS:
            self._remembered -= len(self._recorded.pop(next(iter(self._recorded))))

    def record_due(self) -> bool:
        while self._held:
            trace, held = next(iter(self._held.items()))
            if self._count <= MAX_SPANS and held.deadline > time.monotonic():
                break
            self._record(trace)
        self._send()
        return False

    def _send(self) -> None:
        """Tell the server how many spans are held, so that it knows of a loss if we are killed."""
        destinations = self._runtime.recorder.destinations
        assert destinations.remote is not None
        for service, count in self._mattering.items():
            destinations.choose(service)
            destinations.remote.of(service).log.note_held(count)
        self._mattering = +self._mattering
        destinations.remote.send()

    def record_all(self) -> None:
        for trace in list(self._held):
            self._record(trace)
        self._send()
        if not self._runtime.flush():
            raise StorageError("the server does not have every record yet")

    def record_losses(self, lost: dict[tuple[str | None, str], int]) -> None:
        while lost:
            (service, reason), count = lost.popitem()
            self._runtime.lose(reason, count, service)

    def close(self) -> None:
        self._runtime.close()
