"""Follows spans from start to end, and tells the call table what they stand for.

Live spans come here as they happen. Finished ones are replayed here in the order of their times.
"""

from msgspec import UNSET

from otel_witness.recording.call_table import CallTable
from otel_witness.recording.events import Activity, Agent, Call, Memory
from otel_witness.records.schema import clear_text
from otel_witness.sources import span_attributes
from otel_witness.sources.spans import context_attribute, dialects
from otel_witness.sources.spans.model_spans import ModelSpans
from otel_witness.sources.spans.suppressed_scopes import MADE_AFTERWARDS, OWN_SCOPE, SUPPRESSED
from otel_witness.sources.spans.view import Span

INSIDE, OPENS, REPEATS, HOOKED, AWAITS_HOOK = range(5)
"""A span's role: it is merely inside `span.activity`, is its first description, is a further one,
stands for something that a hook reports, or may yet do so."""
_TEXT_OR_NONE = str, type(None)


class Tracker:
    def __init__(self, calls: CallTable, *, late: bool = False) -> None:
        self.calls, self.defers_to_hooks, self._late = calls, not late, late
        self.models = ModelSpans(late=late)

    def find(self, trace_id: int, span_id: int) -> Activity | None:
        """Return what the children of a span run inside. They may start after it has ended."""
        return self.calls.find(trace_id << 64 | span_id)

    def start(
        self, span: Span, parent: Activity | None, found: Activity | None, *, late: bool = False
    ) -> None:
        """Follow a span. `found` is what `dialects.identify` made of it."""
        span.activity = parent
        if self.defers_to_hooks and span.scope.startswith(SUPPRESSED.scopes):
            self._start_hooked(span, found)
        elif found is not None:
            self._open(span, found, late or self._late)
        if found is None and dialects.may_tell(span) and self.is_model_call(span):
            self.models.start(self.calls, span)
        elif span.model_call is not None:
            span.model_call = None
        if span.activity is not None and not self._late:  # a replay knows each parent itself
            self.calls.track(span.trace_id << 64 | span.span_id, span.activity)

    def is_model_call(self, span: Span) -> bool:
        """Return whether a span should be read as a model call.

        A hooked framework's span is passed over where the hooks report the model's calls.
        """
        if span.role == HOOKED and (span.scope, span.name) in MADE_AFTERWARDS:
            return False
        if span.role != INSIDE and (within := span.activity) is not None:
            agent = within if isinstance(within, Agent) else within.scope
            if agent is not None and agent.reports_turns:
                return False
        return dialects.is_model_call(span)

    def _start_hooked(self, span: Span, found: Activity | None) -> None:
        """Follow a span that stands for what a hook has just reported, or will report inside it."""
        span.role = HOOKED
        current = span.activity
        if found is None or span.scope == OWN_SCOPE:
            return
        if isinstance(found, Memory):
            span.role = INSIDE
        elif isinstance(found, Agent):
            if isinstance(current, Agent) and current.ref is None:
                _take_ids(current, span)
                self._keep(current, span)
                self.calls.recorder.begin(current)
            else:
                span.awaited = found
        elif isinstance(current, Call) and isinstance(found, Call) and _same_name(current, found):
            if current.span_id is None:
                _take_ids(current, span)
        else:
            span.awaited = found
            if span.scope.startswith(SUPPRESSED.native):
                span.role = AWAITS_HOOK

    def adopt(self, span: Span, hooked: Activity) -> None:
        """Merge `span` with what a hook now reports from inside it, if they stand for the same."""
        awaited = span.awaited
        if isinstance(awaited, Call) and isinstance(hooked, Call):
            same = _same_name(hooked, awaited)
        elif isinstance(awaited, Agent) and isinstance(hooked, Agent):
            same = awaited.workflow == hooked.workflow and awaited.name in (None, hooked.name)
        else:
            same = False
        if same:
            span.role, span.activity = HOOKED, hooked
            _take_ids(hooked, span)
            self.calls.track(span.trace_id << 64 | span.span_id, hooked)
            if isinstance(hooked, Agent):
                span.awaited = None  # a tool's span, though, may hold several attempts

    def _open(self, span: Span, found: Activity, late: bool) -> None:
        parent = found.parent = span.activity
        if parent is not None and parent.span is not None and not parent.ended:
            self._refresh(parent, found)
        if span.context is not None or self._late:
            context_attribute.fill(found, span, parent)
        self._keep(found, span)
        found.trace_id = span.trace_id.to_bytes(16).hex()
        found.span_id = span.span_id.to_bytes(8).hex()
        found.service, found.late, found.started_us = span.service, late, span.start_ns // 1000
        found.described_by = ((span.scope, span.kind, span.name),)
        known: Activity | None = None
        if type(found) is Call:
            if type(found.name) is not str or type(found.call_id) not in _TEXT_OR_NONE:
                found.name, found.call_id = clear_text(found.name), clear_text(found.call_id)
            self.models.before_call(self.calls, span, found)
            if span.end_ns is not None:
                found.ended_us = span.end_ns // 1000
            if (known := self.calls.merge(found)) is None:
                if type(parent) is Call:
                    dialects.handoffs.reassign(found, parent)
                self.calls.start(found)
                if found.counterparty and dialects.handoffs.is_delegation(found):
                    self.calls.recorder.send_handoff(found, found.counterparty, found.input)
        elif type(found) is Agent and (known := self.calls.merge(found)) is None:
            self.calls.start(found)
        if known is not None and len(known.described_by) == 1:  # it was announced, and now runs
            span.activity, span.role, known.span = known, OPENS, span
        elif known is not None:
            span.activity, span.role = known, REPEATS
            if span.end_ns is not None and not (known.ended or known.hooked):
                _add_description(known, span)  # now, as the first span may well end first
        elif type(found) is not Memory:
            span.activity, span.role, found.span = found, OPENS, span

    def _keep(self, activity: Activity, span: Span) -> None:
        """Keep a live span's attributes. A replay does that itself."""
        names = self.calls.recorder.settings.span_attributes
        if not self._late and (names or span.around or type(activity) is Agent):
            span_attributes.keep(activity, names, span.attributes, span.around)

    def _read_again(self, activity: Activity, span: Span) -> None:
        _fill(activity, span)
        self._keep(activity, span)

    def _refresh(self, parent: Activity, child: Activity) -> None:
        """Read a parent's span again, since many frameworks set its user just after it starts."""
        if not self._late and (type(parent) is Agent or type(child) is Agent):
            self._read_again(parent, parent.span)
            if type(parent) is Agent:
                parent.span = None

    def end(self, span: Span) -> None:
        """End a span: the object that was given to `start`, with its ending filled in."""
        if not self._late:
            self.calls.release(span.trace_id << 64 | span.span_id)
        if span.role != OPENS and span.role != REPEATS:
            if dialects.may_tell(span):
                self._identify_late(span)
            if span.role == INSIDE or (span.role == HOOKED and span.awaited is None):
                self.end_inside(span)
        activity = span.activity
        if activity is None or activity.ended:
            return
        if span.role == OPENS:
            activity.span = None
            activity.ended_us = (span.end_ns or 0) // 1000
            if not self._late:  # a replayed span was read whole at its start
                self._read_again(activity, span)
            self.calls.end(activity)
        elif span.role == REPEATS and not (activity.hooked or self._late):
            _add_description(activity, span)

    def end_inside(self, span: Span) -> None:
        """End a span that stands for no agent or tool, but may stand for a model call."""
        if span.model_call is not None and not self._late:
            self._keep(span.model_call, span)
            if (
                (within := span.activity) is not None
                and within.span is not None
                and not within.ended
            ):
                self._read_again(within, within.span)  # its user may have been set since
        self.models.end(self.calls, span)

    def _identify_late(self, span: Span) -> None:
        """Record what a span that was not recorded at its start turns out to be."""
        found = None if span.role == HOOKED else dialects.identify(span)
        within = span.activity
        if found is None:
            if within is not None and span.role != HOOKED:
                dialects.read_inside(within, span)
            if span.model_call is None and span.awaited is None and self.is_model_call(span):
                self.models.start(self.calls, span)
            return
        self._open(span, found, late=True)
        if type(found) is Memory:
            found.late, found.ended_us = self._late, (span.end_ns or 0) // 1000
            self.calls.recorder.memory(found)
        if span.model_call is not None:  # at its start it seemed to be one
            self.models.drop(self.calls, span)


def _take_ids(activity: Activity, span: Span) -> None:
    activity.trace_id, activity.span_id = f"{span.trace_id:032x}", f"{span.span_id:016x}"


def _same_name(hooked: Call, found: Call) -> bool:
    return found.mcp or found.name in (None, hooked.name)


def _fill(activity: Activity, span: Span) -> None:
    """Read a span into its activity, and make the names that come late fit for a line."""
    if type(activity) is Call:
        names = activity.name, activity.agent, activity.call_id
        dialects.fill(activity, span)
        if names != (late := (activity.name, activity.agent, activity.call_id)):
            activity.name, activity.agent, activity.call_id = map(clear_text, late)
    else:
        dialects.fill(activity, span)
        activity.name = clear_text(activity.name)


def _add_description(activity: Activity, span: Span) -> None:
    """Add what is missing, and any failure, from a further span, and replace nothing."""
    given, result = activity.input, activity.result
    _fill(activity, span)
    if given is not UNSET:
        activity.input = given
    if result is not UNSET:
        activity.result = result
