"""What the handles of agent runs and of tool calls share: finding their place, and their end."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from types import TracebackType
from typing import Any, Self, TypeVar

from msgspec import UNSET
from opentelemetry import context as otel_context
from opentelemetry import trace

from otel_witness import runtime
from otel_witness.interrupts import ignoring, is_interruption
from otel_witness.recording import outcomes
from otel_witness.recording.ancestry import apply_context, began
from otel_witness.recording.enclosing import current_context, enclosing
from otel_witness.recording.events import CURRENT, Activity, Agent, Call, ModelTurn, Request
from otel_witness.records.schema import Outcome
from otel_witness.runtime import Runtime, this_process
from otel_witness.sources import process_patches, span_attributes, users
from otel_witness.sources.context import ContextSwitch
from otel_witness.sources.python.source import Source

Result = TypeVar("Result")

_INVALID_SPAN: trace.Span = trace.INVALID_SPAN

REPLAYABLE: ContextVar[Runtime | None] = ContextVar("otel_witness_replayable", default=None)
"""What takes the active runtime's stead in a workflow's code, which its engine may run again."""


def active_runtime() -> Runtime:
    """Return the runtime that hooks record through, made from the environment if need be."""
    if (workflow := REPLAYABLE.get()) is not None:
        return workflow
    if this_process.active is None or this_process.first_use is not None:
        process_patches.install()
        return runtime.current()
    return this_process.active


def safely(function: Callable[..., Result], *args: Any) -> Result | None:
    """Run a hook's own code. If it fails, that is a gap in the journal and nothing more."""
    try:
        return function(*args)
    except Exception:
        active_runtime().report_fault()
        return None


def model_asked(requests: list[Request], within: Activity | None = None) -> None:
    """Report the calls in a model's answer, before they run, to the agent of this task."""
    if (within := within or CURRENT.get()) is not None:
        safely(active_runtime().recorder.model_turn, within, ModelTurn(requests, hooked=True))


def _is_for_another(earlier: Activity, activity: Activity) -> bool:
    """Return whether `earlier` is only the ended run that happened to start a long-lived task."""
    user = activity.user_id
    return earlier.run_has_ended and user is not None and str(user) != str(earlier.user_id)


def _choose_parent(
    activity: Activity, parent: Activity | None, context: Activity | None
) -> Activity | None:
    """Pass over what has ended and is no parent, and apply the contexts opened since the rest."""
    while type(parent) is Call and parent.ended and parent.name == activity.name:
        parent = parent.parent  # an earlier attempt in the same span
    apply_context(activity, context, began(parent))
    if parent is not None and parent.ended and _is_for_another(parent, activity):
        parent = activity.parent = None
        apply_context(activity, context)
    return parent


class Handle:
    """Reports one run or call. Nothing here raises but a refusal or the program's interruption."""

    __slots__ = ("_owns", "_returned", "_runtime", "_source", "_span", "_switch", "activity")

    activity: Activity

    def _set_up(self, source: Source) -> None:
        active = REPLAYABLE.get() or (this_process.first_use is None and this_process.active)
        self._runtime, self._source = active or active_runtime(), source
        self._span: trace.Span | None = None
        self._switch = ContextSwitch()
        self._owns = self._returned = False

    @property
    def result(self) -> Any:
        return self.activity.result

    @result.setter
    def result(self, value: Any) -> None:
        if self._owns or self.activity.result is UNSET:
            self.activity.result = value

    def fail(self, error: Any = None, outcome: Outcome | None = None) -> None:
        """Report an exception, or a failure or pause that the framework hides in a result."""
        outcomes.fail(self.activity, error, outcome)

    def start(self) -> Self:
        """Record the start. It does not become the current activity: see `activate`."""
        try:
            if not self._owns:
                self._start()
        except BaseException as error:
            if is_interruption(error):
                self.end(error)
                raise
            self._runtime.report_fault()
        return self

    safely = staticmethod(safely)

    def _start(self) -> None:
        raise NotImplementedError

    def _find_place(self) -> trace.Span:
        """Fill in the parent, the user and the trace. Returns the current span."""
        activity, span, by_span = self.activity, _INVALID_SPAN, None
        activity.started_us = activity.started_us or time.time_ns() // 1000
        if tracing_context := otel_context.get_current():
            by_span = self._follow(span := trace.get_current_span(tracing_context))
        parent, is_unnamed = activity.parent or enclosing(by_span), activity.user_id is None
        if (around := current_context()) is not None or (parent is not None and parent.ended):
            parent = _choose_parent(activity, parent, around)
        if parent is not None:
            activity.parent, activity.service = parent, parent.service
            activity.trace_id = activity.trace_id or parent.trace_id
        elif tracing_context and is_unnamed:
            users.look_outward(activity, span)
        if (
            type(activity) is Agent
            or self._runtime.settings.span_attributes
            or (parent is None and span is not _INVALID_SPAN)
        ):
            self._keep_attributes(span, parent)
        return span

    def _follow(self, span: trace.Span) -> Activity | None:
        """Take the current span's trace, and return what that span describes or is inside."""
        if span is _INVALID_SPAN:
            return None
        found, ids = None, span.get_span_context()
        if ids.is_valid:
            self.activity.trace_id = (trace_id := ids.trace_id).to_bytes(16).hex()
            found = self._runtime.calls.find(trace_id << 64 | ids.span_id)
        if found is None and self._runtime.tracing is not None:
            found = self._runtime.tracing.follow(span)
        if found is not None and found.hooked and found.run_has_ended:
            return None  # an instrumentation has left an earlier run's span as current
        return found

    def _keep_attributes(self, span: trace.Span, parent: Activity | None) -> None:
        tracing, names = self._runtime.tracing, self._runtime.settings.span_attributes
        if (
            resource := getattr(span, "resource", None) or (tracing and tracing.resource)
        ) is not None:
            outer = span_attributes.around(span, parent, resource)
            span_attributes.keep(self.activity, names, {}, outer)

    def _join_spans(self, current: trace.Span = _INVALID_SPAN, emit: bool = False) -> bool:
        """Find its service and span, or `emit` one. False if its framework's is yet to start."""
        if (tracing := self._runtime.tracing) is None:
            return True
        is_ready = tracing.join(self.activity, current, self._source.has_spans if emit else None)
        self._span = self.activity.own_span
        return is_ready

    def activate(self) -> None:
        """Make this the activity, and its span the span, that new ones run inside."""
        self._switch.enter(self.activity, None if self._span is None else self.tracing_context())

    def tracing_context(self) -> otel_context.Context | None:
        return None if self._span is None else trace.set_span_in_context(self._span)

    def deactivate(self, *, closing: bool = False) -> None:
        """Undo `activate`. `closing` says that a generator or a coroutine is being closed."""
        if not self._switch.leave(closing):
            self.activity.abandoned = True

    def detach(self) -> Self:
        """Return a handle that takes over the ending, for work that outlasts this one's block."""
        heir = copy(self)
        heir._switch, self._owns = ContextSwitch(), False
        return heir

    def end(self, exception: BaseException | None = None) -> None:
        """Record the end. Only the first call counts."""
        try:
            self._end_once(exception)
        except BaseException as error:
            if not is_interruption(error):
                return self._runtime.report_fault()
            with ignoring(Exception):  # what has happened must still be recorded
                self._end_once(exception)
            raise

    def _end_once(self, exception: BaseException | None) -> None:
        if exception is not None and not self._returned:
            self.fail(exception)
        if self._owns:
            activity, span, self._span = self.activity, self._span, None
            activity.ended_us = activity.ended_us or time.time_ns() // 1000
            try:
                if span is not None and self._runtime.tracing is not None:
                    self._runtime.tracing.end_span(span, activity)
            finally:
                self._end()
                self._owns = False

    def finish(self, outcome: Outcome, error: Any = None) -> None:
        """End with an outcome that the framework reports, where no exception stands for it."""
        if outcome != "ok":
            self.fail(error, outcome)
        self.end()

    def _end(self) -> None:
        self._runtime.calls.end(self.activity)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._returned = self._returned or exception is None
        try:
            if not self._switch.leave(kind is GeneratorExit):
                self.activity.abandoned = True
            self.end(exception)
        except BaseException:  # an interruption
            self.deactivate(closing=kind is GeneratorExit)
            self.end(exception)
            raise

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """End, and await the records that an event loop has left to another thread."""
        may_pause, activity = exception is None or isinstance(exception, Exception), self.activity
        if may_pause and activity.ref is not None:
            activity.ref.awaited = True
        self.__exit__(kind, exception, traceback)
        if may_pause and activity.ref is not None:
            writer = self._runtime.recorder.writer_of(activity)
            if writer.waiting or self._runtime.settings.sync:
                await writer.wait_async()
