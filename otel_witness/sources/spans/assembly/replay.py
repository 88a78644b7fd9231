"""Plays a trace's finished spans to the tracker, as if they were happening."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from otel_witness.recording import requests
from otel_witness.recording.call_table import CallTable
from otel_witness.recording.events import Activity, Agent, Call
from otel_witness.recording.recent import remember
from otel_witness.recording.recorder import Recorder
from otel_witness.records.schema import Route
from otel_witness.runtime import Runtime
from otel_witness.settings import Settings
from otel_witness.sources import users
from otel_witness.sources.span_attributes import SERVICE_VERSION
from otel_witness.sources.spans import context_attribute, dialects
from otel_witness.sources.spans.assembly import timeline
from otel_witness.sources.spans.assembly.batch_writer import BatchDestinations, BatchWriter
from otel_witness.sources.spans.assembly.held_span import (
    UNREADABLE,
    HeldSpan,
    as_link,
    model_outline,
    name_digest,
    outline,
    summary_of,
)
from otel_witness.sources.spans.assembly.recorded import JournalReader, RecordedBatch, RecordedTrace
from otel_witness.sources.spans.assembly.redacted_spans import markers_in
from otel_witness.sources.spans.dialects import models, names
from otel_witness.sources.spans.tracker import REPEATS, Tracker
from otel_witness.sources.spans.view import Span

_MAX_TRACKERS = 128
_OURS = frozenset({names.KEPT, names.RESOURCE, names.REDACTED, context_attribute.NAME})
"""The attributes that we put on spans. Most spans have none of them."""

_log = logging.getLogger("otel_witness")


class Replayer:
    def __init__(
        self, settings: Settings, batches: BatchWriter, max_journals: int, route: Route | None
    ) -> None:
        self.runtime = Runtime(settings, enforcing=False, route=route)
        self._max_journals = max_journals
        self.start_afresh(batches)

    def start_afresh(self, batches: BatchWriter) -> None:
        """Forget all that was played, and open each journal anew, as after a fault."""
        recorder = self.runtime.recorder
        recorder.destinations = BatchDestinations(
            recorder.destinations, batches, self._max_journals
        )
        self._batches, self._usual = batches, Recorder(recorder.destinations)
        self._trackers: dict[str | None, Tracker] = {}

    def _new_tracker(self, *, guarded: bool = True) -> Tracker:
        """Return a tracker that knows of no handoff yet, and writes to the same journals."""
        recorder = Recorder(self._usual.destinations)
        return Tracker(CallTable(recorder, self.runtime.guard if guarded else None), late=True)

    def _tracker_for(self, spans: dict[int, HeldSpan]) -> Tracker:
        """Return the tracker of a trace's service: only within one can two traces share a call."""
        service = next(iter(spans.values())).service
        if service not in self._trackers:
            tracker = Tracker(CallTable(self._usual, self.runtime.guard), late=True)
            remember(self._trackers, service, tracker, _MAX_TRACKERS)
        return self._trackers[service]

    def record(self, trace: bytes, spans: dict[int, HeldSpan]) -> RecordedBatch:
        """Record a trace of which the journals have nothing."""
        return self._batch_of(Play(self._tracker_for(spans), trace, spans), spans)

    def record_more(
        self,
        trace: bytes,
        new: dict[int, HeldSpan],
        earlier: Sequence[RecordedBatch],
        reader: JournalReader,
    ) -> RecordedBatch:
        """Record spans that came late, or those that a crash left partly recorded."""
        ancestors, old = _context(new, earlier)
        needed = (w for w in earlier if not w.spans or any(s.span_id in old for s in w.spans))
        history = RecordedTrace(reader, trace, [run for batch in needed for run in batch.runs], old)
        spans = old | new
        self._batches.history = history
        try:
            rehearsal = self._rehearse(trace, spans, history)
            if not history.has_news:
                return self._batch_of(rehearsal, new)
            history.load()
            for view in rehearsal.views.values():
                if view.role == REPEATS and view.activity is not None:
                    history.note_duplicate(view.activity.span_id, view.span_id)
            _restore_whose(spans, ancestors, earlier, history)
            # The usual tracker may remember the old spans, and would pair them with themselves.
            tracker = self._new_tracker() if old else self._tracker_for(new)
            return self._batch_of(Play(tracker, trace, spans), new)
        finally:
            self._batches.history = None

    def _rehearse(self, trace: bytes, spans: dict[int, HeldSpan], history: RecordedTrace) -> "Play":
        """Find out which spans describe one call, writing nothing and asking no guard."""
        history.rehearsing = True
        play = Play(self._new_tracker(guarded=False), trace, spans)
        history.rehearsing = False
        return play

    def _batch_of(self, play: "Play", spans: dict[int, HeldSpan]) -> RecordedBatch:
        return RecordedBatch(self._batches.take_ranges(), play.outlines(spans.values()), play.lent)


class Play:
    """One pass over a trace. Its spans may be below those of an `earlier` pass."""

    def __init__(
        self,
        tracker: Tracker,
        trace: bytes,
        spans: dict[int, HeldSpan],
        earlier: dict[int | None, Span] | None = None,
    ) -> None:
        self.views = earlier or {}
        self.found: dict[int, Activity] = {}
        self.lent: dict[int, int] = {}
        self._tracker, self._trace_id = tracker, int.from_bytes(trace)
        self._naming: dict[int | None, Span] = {}
        self._kept: dict[int | None, dict[str, Any]] = {}
        """The attributes of each span, and of those above it, that no activity has taken."""
        for _, starts, span in timeline.moments(spans):
            try:
                if starts:
                    self._start(span)
                elif span.span_id in self.found:
                    tracker.end(self.views[span.span_id])
                elif (view := self.views.get(span.span_id)) is not None:
                    tracker.end_inside(view)
            except Exception:  # one span that no dialect foresaw must not hold up the rest
                _log.exception("otel-witness could not read span %016x", span.span_id)
                tracker.calls.recorder.destinations.choose(span.service).lose("fault")

    def outlines(self, spans: Iterable[HeldSpan]) -> list[HeldSpan]:
        found = []
        for span in spans:
            if (activity := self.found.get(span.span_id)) is not None:
                found.append(outline(span, summary_of(activity)))
            elif (
                (view := self.views.get(span.span_id))
                and (call := view.model_call)
                and call.sighting is not None
            ):
                found.append(model_outline(span, models.outline(call)))
            else:
                found.append(as_link(span))
        return found

    def _start(self, span: HeldSpan) -> None:
        above = self.views.get(span.parent_id)
        view = self.views[span.span_id] = span.view(self._trace_id)
        within = view.activity = None if above is None else above.activity
        has_ours = not _OURS.isdisjoint(view.attributes)
        if (has_ours or self._kept) and (
            kept := self._kept.get(span.parent_id, {}) | _ours(span, names.KEPT)
        ):
            self._kept[span.span_id] = kept
        found = None
        if span.name:
            found = dialects.identify(view) if span.summary is None else span.summary.activity()
        if found is not None:
            self.found[span.span_id] = found
            if span.summary is not None:
                users.fill_whose(found, view.attributes.get)
            if has_ours:
                if view.attributes.get(names.REDACTED) is True:
                    found.redacted = markers_in(found)
                context_attribute.apply(found, view.attributes, within)
            if self._naming:
                self._look_outward(found, span)
            inherits = self._kept or (within and within.attributes)
            if has_ours or inherits or found.attributes is not None:
                self._keep_attributes(found, span, within)
            self._tracker.start(view, within, found)
            if self._kept and view.activity is found:
                self._kept.pop(span.span_id, None)
            return
        if not span.name and span.attributes and span.attributes.keys() != {names.KEPT}:
            self._naming[span.span_id] = view
        elif span.parent_id in self._naming:
            self._naming[span.span_id] = self._naming[span.parent_id]
        if span.name == UNREADABLE:
            raise ValueError("it could not be read when it came")
        if span.name:
            self._tracker.start(view, within, None)
            if view.model_call is not None:
                self._look_outward(view.model_call, span)
                self._keep_attributes(view.model_call, span, within)
            elif within is not None:
                dialects.read_inside(within, view)  # now, as it may seem to outlast its parent
                self._match_request(view, within)

    def _match_request(self, view: Span, within: Activity) -> None:
        """Mark a model's request as met, if the span's sender has recorded that call itself."""
        agent = within if isinstance(within, Agent) else within.scope
        match view.attributes.get(names.RECORDED_CALL):
            case [str(tool), str(call_id)] if agent is not None:
                call = Call(name=tool, call_id=call_id or None, trace_id=agent.trace_id)
                self._tracker.models.before_call(self._tracker.calls, view, call)
                requests.match(agent, call)

    def _keep_attributes(self, found: Activity, span: HeldSpan, within: Activity | None) -> None:
        """Keep what `span_attributes` does of a live span, and the version of its own service."""
        resource, inherited = _ours(span, names.RESOURCE), (within and within.attributes) or {}
        kept = {name: value for name, value in resource.items() if name not in inherited}
        own = _ours(span, names.KEPT)
        kept |= self._kept.get(span.span_id, {}) | (found.attributes or {}) | own
        is_elsewhere = within is not None and within.service != span.service
        if SERVICE_VERSION in resource or (is_elsewhere and SERVICE_VERSION in inherited):
            kept[SERVICE_VERSION] = resource.get(SERVICE_VERSION, own.get(SERVICE_VERSION))
        found.attributes = kept or None

    def _look_outward(self, found: Activity, span: HeldSpan) -> None:
        """Take the user from a span above the run, such as that of a web request."""
        link = self._naming.get(span.parent_id)
        if link is not None and link.activity is None and found.user_id is None:
            conversation = found.conversation_id
            users.fill_whose(found, link.attributes.get)
            found.conversation_id = conversation or found.conversation_id
            if self.lent.get(link.span_id) not in self.found:  # a model's span may get no record
                self.lent[link.span_id] = span.span_id


def _ours(span: HeldSpan, key: str) -> dict[str, Any]:
    found = span.attributes and span.attributes.get(key)
    return found if type(found) is dict else {}


def _context(
    new: dict[int, HeldSpan], earlier: Iterable[RecordedBatch]
) -> tuple[set[int], dict[int, HeldSpan]]:
    """Return the recorded spans above the new ones, and all that can bear on how those are read."""
    known = {span.span_id: span for batch in earlier for span in batch.spans}
    ancestors = _ancestors(new.values(), known)
    first = min(span.start_ns for span in new.values())
    last = max(span.end_ns for span in new.values())
    lenders = {lender for batch in earlier for lender in batch.lent.values()}
    near = [
        span
        for span in known.values()
        if span.summary is None
        or not span.summary.is_call
        or span.summary.counterparty
        or span.parent_id in new
        or span.span_id in lenders
        or (span.start_ns <= last and span.end_ns >= first)
    ]
    wanted = ancestors | _ancestors(near, known) | {span.span_id for span in near}
    # Pairing compares span names, so an outline gets its name back where a new span has it too.
    spelled = {name_digest(span.name): span.name for span in new.values() if span.name}
    return ancestors, {
        span_id: replace(span, name=spelled.get(span.name, span.name))
        for span_id, span in known.items()
        if span_id in wanted
    }


def _ancestors(spans: Iterable[HeldSpan], known: dict[int, HeldSpan]) -> set[int]:
    found: set[int] = set()
    for span in spans:
        above = span.parent_id
        while above is not None and above in known and above not in found:
            found.add(above)
            above = known[above].parent_id
    return found


def _restore_whose(
    spans: dict[int, HeldSpan],
    ancestors: set[int],
    earlier: Iterable[RecordedBatch],
    history: RecordedTrace,
) -> None:
    """Put the user, conversation and attributes back on recorded ancestors, from the vault.

    An outline names no user. The vault does, until that user is forgotten.
    """
    lent = {link: lender for batch in earlier for link, lender in batch.lent.items()}
    for span_id in ancestors:
        payload = history.opening_payload(lent.get(span_id, span_id))
        named = {
            users.USER_IDS[0]: payload.get("user_id"),
            names.CONVERSATION_ID: payload.get("conversation_id"),
            names.KEPT: payload.get("attributes"),
        }
        restored = {key: value for key, value in named.items() if value is not None}
        spans[span_id].attributes = (spans[span_id].attributes or {}) | restored
