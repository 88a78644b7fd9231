"""Joins the runs and calls that hooks report to spans: their framework's, or ones made for them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from msgspec import Struct
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider

from otel_witness.recording.events import Activity, Call
from otel_witness.sources.context import ContextSwitch
from otel_witness.sources.spans import datadog, emitter, sdk
from otel_witness.sources.spans.tracker import Tracker


class Processor(Protocol):
    tracker: Tracker
    first_provider: TracerProvider | None

    @property
    def providers(self) -> Collection[TracerProvider]: ...

    @property
    def home(self) -> object: ...

    def follow(self, span: Any) -> Activity | None: ...


class _Destination(Struct):
    provider: TracerProvider | None = None
    """The global provider if the processor is on it, else the first that it joined."""
    processors: object = None
    service: str | None = None
    has_listeners: bool = False
    """A span that only the processors of this home would see is seldom worth making."""


class HookSpans:
    """A runtime's `Tracing`."""

    def __init__(self, processor: Processor) -> None:
        self._processor, self._known = processor, _Destination()
        self.follow = processor.follow

    def end_span(self, span: Any, activity: Activity) -> None:
        emitter.end_span(self._processor.tracker.calls.recorder.settings, span, activity)

    @property
    def service(self) -> str | None:
        return self._destination().service

    def resource_of(self, service: str) -> Mapping[str, Any]:
        providers = [self._destination().provider, *self._processor.providers]
        resources = [one.resource for one in providers if one is not None]
        named = [one for one in resources if sdk.service_of(one) == service]
        return next((one.attributes for one in named or resources), {})

    @property
    def resource(self) -> Any:
        provider = self._destination().provider
        return None if provider is None else provider.resource

    def _destination(self) -> _Destination:
        processor, provider, known = self._processor, sdk.global_provider(), self._known
        if provider is None:
            provider = processor.first_provider
        if provider is known.provider and (
            provider is None or sdk.processors_of(provider) is known.processors
        ):
            return known
        if provider not in processor.providers:
            provider = processor.first_provider
        if provider is None:
            return _NOWHERE
        others = sdk.processors_of(provider)
        if known.provider is not provider or known.processors is not others:
            are_ours = (
                isinstance(other, type(processor)) and other.home == processor.home
                for other in others
            )
            service = sdk.service_of(provider.resource)
            self._known = _Destination(provider, others, service, not all(are_ours))
        return self._known

    def join(self, activity: Activity, current: Any, has_spans: Callable[[], bool] | None) -> bool:
        if current is not _INVALID_SPAN and isinstance(
            current := datadog.copy_of(current), ReadableSpan
        ):
            view = sdk.notes_of(current).get(tracker := self._processor.tracker)
            if view is not None and view.awaited is not None:
                tracker.adopt(view, activity)
        destination = self._destination()
        if activity.parent is None:
            activity.service = destination.service
        if type(activity) is Call and not destination.has_listeners:
            return True
        provider, is_heard = destination.provider, destination.has_listeners
        if provider is None or has_spans is None or activity.span_id is not None:
            return True
        if type(activity) is Call:
            if not has_spans():
                self._emit(provider, activity, current)
        elif not has_spans():
            if is_heard or activity.parent is None:  # the outermost span carries the trace onward
                self._emit(provider, activity, current)
        elif activity.trace_id is None or (activity.parent is None and _is_left_over(current)):
            activity.trace_id = None
            return False
        return True

    def _emit(self, provider: TracerProvider, activity: Activity, current: trace.Span) -> None:
        if not isinstance(sdk.global_provider(), TracerProvider | None):
            return  # the program's spans would become children of one that is never exported
        ids, context, above = current.get_span_context(), None, activity.parent
        around = self._processor.tracker.find(ids.trace_id, ids.span_id)
        while above is not None and above is not around:  # the context may not have come along
            if above.own_span is not None:
                context = trace.set_span_in_context(above.own_span)
                break
            above = above.parent
        switch = ContextSwitch()
        try:
            switch.enter(activity, None)  # so that the processor files the span under it
            settings = self._processor.tracker.calls.recorder.settings
            span = emitter.start_span(settings, provider, activity, context)
            switch.leave()
        except BaseException:
            switch.leave()
            raise
        if (ids := span.get_span_context()).is_valid:
            activity.own_span = span
            activity.trace_id, activity.span_id = f"{ids.trace_id:032x}", f"{ids.span_id:016x}"


_NOWHERE, _INVALID_SPAN = _Destination(), trace.INVALID_SPAN


def _is_left_over(current: trace.Span) -> bool:
    """Return whether an instrumentation has left an earlier run's ended span as the current one."""
    return getattr(current, "end_time", None) is not None
