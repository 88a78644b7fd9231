"""The span processor: decisions as spans start, attestations as they end."""

import logging
import weakref
from typing import Any, Self, Unpack

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from otel_witness import runtime
from otel_witness.home import StrPath
from otel_witness.interrupts import is_interruption
from otel_witness.recording.ancestry import apply_context
from otel_witness.recording.enclosing import current_context, enclosing
from otel_witness.recording.events import CURRENT, Activity, Agent, Call, ModelCall
from otel_witness.runtime import Runtime, this_process
from otel_witness.settings import Options
from otel_witness.sources import process_patches, span_attributes, users
from otel_witness.sources.spans import datadog, sdk
from otel_witness.sources.spans.dialects import identify, is_model_call, may_matter
from otel_witness.sources.spans.hook_spans import HookSpans
from otel_witness.sources.spans.sampler import AuditSampler
from otel_witness.sources.spans.sdk import glance
from otel_witness.sources.spans.tracker import OPENS, Tracker
from otel_witness.sources.spans.view import Span

_log = logging.getLogger("otel_witness")
_processors: "weakref.WeakSet[WitnessSpanProcessor]" = weakref.WeakSet()


class WitnessSpanProcessor(SpanProcessor):
    """Records the agent runs of the provider that it is added to, under any sampler.

    Raises UsageError for a wrong setting. After that it raises nothing of its own.
    """

    def __init__(self, home: StrPath | None = None, **options: Unpack[Options]) -> None:
        self._set_up(runtime.activate(home, options), is_automatic=False)
        sdk.watch_additions(_added)

    @classmethod
    def automatic(cls, chosen: Runtime) -> Self:
        """Return the processor that `instrument` and `run` put on providers themselves."""
        processor = cls.__new__(cls)
        processor._set_up(chosen, is_automatic=True)
        return processor

    def _set_up(self, chosen: Runtime, *, is_automatic: bool) -> None:
        self.is_automatic, self.runtime, self.tracker = is_automatic, chosen, Tracker(chosen.calls)
        self.providers: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
        self.first_provider: TracerProvider | None = None
        self._displaced: weakref.WeakKeyDictionary[TracerProvider, WitnessSpanProcessor]
        self._displaced = weakref.WeakKeyDictionary()
        process_patches.install()
        _processors.add(self)
        self.use(chosen)

    def use(self, chosen: Runtime) -> None:
        """Record through another runtime, and be the processor that its hooks make spans for."""
        self._move_to(chosen)
        if chosen.tracing is None or not chosen.is_by_hand:
            chosen.tracing = HookSpans(self)
        self.share_active_runtime()

    def _move_to(self, chosen: Runtime) -> None:
        chosen.calls.open |= self.tracker.calls.open
        self.runtime, self.tracker.calls = chosen, chosen.calls

    @staticmethod
    def share_active_runtime() -> None:
        """Tell each processor whether hooks record into its home. If not, it reads every span."""
        active = this_process.active
        for processor in list(_processors):
            same_home = active is not None and processor.home == active.settings.home
            processor.tracker.defers_to_hooks = same_home
            if active is not None and same_home and processor.is_automatic:
                processor._move_to(active)  # the newest options hold on every provider

    @property
    def home(self) -> StrPath:
        return self.runtime.settings.home

    def on_start(self, span: Any, parent_context: Context | None = None) -> None:
        view = None
        try:
            name, attributes, parent, notes = glance(span)
            tracker = self.tracker
            within = None if parent is None else tracker.find(parent[0], parent[1])
            matters = may_matter(name, attributes)
            keeps = self.runtime.settings.span_attributes
            if within is None or keeps:
                users.note_span(span, parent_context, notes, parent is not None)
                if within is None and not matters and CURRENT.get() is None:
                    return
            view = notes[tracker] = sdk.view(span, attributes, notes)
            found = identify(view) if matters else None
            if found is not None and within is None:
                within = self._look_outward(found, parent_context)
            elif within is None and matters and is_model_call(view):
                view.model_call = ModelCall()
                within = self._look_outward(view.model_call, parent_context)
            if tracker.defers_to_hooks:
                within = enclosing(within)
            if within is None or type(found) is Agent or keeps:
                view.around = span_attributes.around(span, within, span.resource, parent_context)
            tracker.start(view, within, found)
            if found is not None and view.activity is found:
                self._wait(found)
        except BaseException as error:
            if view is not None and view.activity and view.role == OPENS and is_interruption(error):
                self.tracker.calls.end(view.activity, "error", error)  # its span will never end
            self.runtime.report_fault()

    def _wait(self, activity: Activity) -> None:
        """Wait for a record, which on an event loop has been left to another thread."""
        if (ref := activity.ref) is not None and (ref.origin is None or self.runtime.settings.sync):
            is_decision = type(activity) is Call and not activity.ended
            if is_decision or self.runtime.settings.sync:
                self.runtime.recorder.writer_of(activity).wait(ref if is_decision else None)

    def _look_outward(self, found: Activity, context: Context | None) -> Activity | None:
        """Learn from a parent span that is not being followed: an agent, or a web request."""
        outer = trace.get_current_span(context)
        within = None if outer is trace.INVALID_SPAN else self.follow(outer)
        is_unnamed = within is None and found.user_id is None
        if is_unnamed and not (self.tracker.defers_to_hooks and enclosing()):
            apply_context(found, current_context())
            users.look_outward(found, outer, context)
        return within

    def _look_outward_late(self, view: Span, span: ReadableSpan) -> None:
        """Find the user of a model call outside any run, whose span may have begun bare."""
        if view.model_call is None:
            self.tracker.models.start(self.tracker.calls, view)
        if view.model_call is not None and view.model_call.user_id is None:
            users.look_outward(view.model_call, span)

    def follow(self, span: Any) -> Activity | None:
        """Return what a live span describes or is inside, even if its start did not show that."""
        if not isinstance(span := datadog.copy_of(span), ReadableSpan):
            return None
        notes = sdk.notes_of(span)
        view: Span | None = notes.get(self.tracker)
        if view is None and span.end_time is None and sdk.will_end_in(span, self):
            attributes = sdk.attributes_of(span)
            if may_matter(span.name, attributes):
                view = sdk.view(span, attributes, notes)
                if (found := identify(view)) is not None:
                    notes[self.tracker] = view
                    if found.user_id is None:
                        apply_context(found, view.context)
                        users.look_outward(found, span)
                    view.around = span_attributes.around(span, None, span.resource)
                    self.tracker.start(view, None, found, late=True)
        return view.activity if view is not None else None

    def on_end(self, span: ReadableSpan) -> None:
        try:
            name, attributes, _, notes = glance(span)
            tracker = self.tracker
            if (view := notes.get(tracker)) is not None:
                sdk.finish(view, span, attributes, notes)
            elif may_matter(name, attributes):
                view = sdk.finished_view(span)
                within = tracker.find(view.trace_id, view.parent_id or 0)
                view.around = span_attributes.around(span, within, span.resource)
                tracker.start(view, within, None)
            else:
                return
            if view.activity is None and tracker.is_model_call(view):
                self._look_outward_late(view, span)
            tracker.end(view)
            if self.runtime.settings.sync and view.role == OPENS and view.activity:
                self._wait(view.activity)
        except Exception:
            self.runtime.report_fault()

    def is_in_run(self, parent_context: Context | None) -> bool:
        if CURRENT.get() is not None and enclosing() is not None:
            return True
        if not self.tracker.calls.open:
            return False
        parent = trace.get_current_span(parent_context).get_span_context()
        return self.tracker.find(parent.trace_id, parent.span_id) is not None

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Write, sync and sign everything so far. False if some of it could not be."""
        return self.runtime.flush()

    def shutdown(self) -> None:
        """Flush. Spans that end later, as in an exit handler, are still recorded."""
        self.runtime.close(for_good=not self.is_automatic)

    def attach(self, provider: TracerProvider) -> None:
        """Join a provider, in the place of any other processor there of the same home."""
        if sdk.is_disabled(provider) and not any(map(sdk.is_disabled, self.providers)):
            _log.warning("otel-witness will see no spans, because OTEL_SDK_DISABLED is true")
        if self.runtime.settings.rules and not self.is_automatic and not self.providers:
            _log.warning(
                "otel-witness rules stop only calls made through instrument(), step, tool_call or "
                "guard_tool. Calls seen only as spans are evaluated, and marked as not enforced."
            )
        for other in _ours_on(provider):
            if other.home == self.home and other is not self:  # both would record everything
                sdk.remove_processor(provider, other)
                other.providers.discard(provider)
                self._displaced[provider] = other
                if not other.providers and other.runtime not in (self.runtime, this_process.active):
                    other.runtime.process.stop()
        if (count := sdk.processors_of(provider).count(self)) != 1:
            (sdk.remove_processor if count else sdk.add_processor)(provider, self)
        self.providers.add(provider)
        self.first_provider = self.first_provider or provider
        _set_sampler(provider)
        if not self.is_automatic:
            self.runtime.stay_on()

    def detach(self) -> None:
        """Leave every provider as it was before this joined it."""
        for provider in list(self.providers):
            sdk.remove_processor(provider, self)
            if (displaced := self._displaced.pop(provider, None)) is not None:
                displaced.attach(provider)
            _set_sampler(provider)
        self.providers.clear()
        self.first_provider = None
        _processors.discard(self)


def is_recording_into(home: StrPath, server: str | None = None) -> bool:
    """Return whether a processor on some provider of this process already records there."""
    in_use = (one.runtime.settings for one in _processors if one.providers)
    return any(one.server == server and (server or one.home == home) for one in in_use)


def _ours_on(provider: TracerProvider) -> list[WitnessSpanProcessor]:
    found = sdk.processors_of(provider)
    return list({one: None for one in found if isinstance(one, WitnessSpanProcessor)})


def _added(processor: SpanProcessor, provider: TracerProvider) -> None:
    if isinstance(processor, WitnessSpanProcessor):
        processor.attach(provider)


def _set_sampler(provider: TracerProvider) -> None:
    ours, sampler = _ours_on(provider), provider.sampler
    if isinstance(sampler, AuditSampler) and sampler.provider is provider:
        sampler.watch(ours) if ours else sampler.remove()
    elif ours:
        sdk.set_sampler(provider, sampler := AuditSampler(provider))
        sampler.watch(ours)
