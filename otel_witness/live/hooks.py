"""What a hook uses to report an agent run or a tool call. This is the one seam for refusals.

    try:
        with ToolCall(SOURCE, name, arguments, call_id=call_id) as call:   # or `async with`
            call.result = run_the_tool()
    except GuardrailViolation as refused:
        ...                                  # give the model `refused.refusal`

A framework with separate callbacks uses `start`, `admit` and `end` instead. Nothing here raises
but a refusal, and a wrong setting at the first use.
"""

import time
from collections.abc import Callable
from contextvars import Token
from copy import copy
from os import urandom
from types import TracebackType
from typing import Any, Self, TypeVar

from msgspec import UNSET
from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan

from otel_witness.live import auto
from otel_witness.live.source import Source, end_span, start_span
from otel_witness.recording import events
from otel_witness.recording.events import (
    CURRENT,
    Activity,
    Agent,
    Call,
    Handoff,
    ModelTurn,
    Request,
)
from otel_witness.recording.pairing import announce
from otel_witness.records.schema import Outcome
from otel_witness.spans import sdk
from otel_witness.spans.processor import WitnessSpanProcessor

Result = TypeVar("Result")

_INVALID_SPAN = trace.INVALID_SPAN


def safely(function: Callable[..., Result], *args: Any) -> Result | None:
    """Run a hook's own code. If it fails, that is a gap in the journal and nothing more."""
    try:
        return function(*args)
    except Exception:
        (WitnessSpanProcessor.newest or auto.processor()).report_fault()
        return None


def model_asked(requests: list[Request], within: Activity | None = None) -> None:
    """Report the calls in a model's answer, before they run, to the agent of this task."""
    if (within := within or CURRENT.get()) is not None:
        recorder = (WitnessSpanProcessor.newest or auto.processor()).recorder
        safely(recorder.model_turn, within, ModelTurn(requests, hooked=True))


def _is_left_over() -> bool:
    """Some instrumentations leave the finished span of an earlier run as the current one."""
    return getattr(trace.get_current_span(), "end_time", None) is not None


def _is_for_another(earlier: Activity, activity: Activity) -> bool:
    """A long-lived task keeps the context of the run that happened to start it."""
    run = earlier.scope.run if earlier.scope is not None else earlier
    user = activity.user_id
    return run.ended and user is not None and str(user) != str(earlier.user_id)


class Hook:
    """What agent runs and tool calls share."""

    __slots__ = ("_owns", "_processor", "_source", "_span", "_tokens", "activity")

    activity: Activity

    def _set_up(self, source: Source) -> None:
        self._processor = WitnessSpanProcessor.newest or auto.processor()
        self._source = source
        self._span: trace.Span | None = None
        self._tokens: tuple[Token[Activity | None], Any] | None = None
        self._owns = False

    @property
    def result(self) -> Any:
        return self.activity.result

    @result.setter
    def result(self, value: Any) -> None:
        if self._owns or self.activity.result is UNSET:
            self.activity.result = value

    def fail(self, error: Any = None, outcome: Outcome | None = None) -> None:
        """Report an exception, or a failure or pause that the framework hides in a result."""
        activity = self.activity
        if activity.outcome == "denied" or activity.ended:
            return
        if isinstance(error, BaseException):
            events.fail(activity, error)
        else:
            activity.outcome = "error"
            if error is not None and activity.error is None:
                activity.error = error if isinstance(error, dict) else {"message": error}
        activity.outcome = outcome or activity.outcome

    def start(self) -> Self:
        """Record the start. It does not become the current activity: see `activate`."""
        try:
            if not self._owns:
                self._start()
        except Exception:
            self._processor.report_fault()
        return self

    safely = staticmethod(safely)

    def _start(self) -> None:
        raise NotImplementedError

    def _find_place(self) -> Any:
        """Fill in parent, service and trace. Returns our note on the current span, if any."""
        activity, processor = self.activity, self._processor
        activity.started_us = activity.started_us or time.time_ns() // 1000
        span: Any = trace.get_current_span()
        view = by_span = None
        if span is not _INVALID_SPAN:
            context = span.get_span_context()
            if context.is_valid:
                activity.trace_id = context.trace_id.to_bytes(16).hex()
                by_span = processor.tracker.find(context.trace_id, context.span_id)
            if isinstance(span, ReadableSpan):
                by_span = by_span or processor.follow(span)
                view = sdk.notes_of(span).get(processor.tracker)
        parent = activity.parent or processor.tracker.enclosing(by_span)
        while type(parent) is Call and parent.ended and parent.name == activity.name:
            parent = parent.parent  # an earlier attempt in the same span
        if parent is not None and parent.ended and _is_for_another(parent, activity):
            parent = activity.parent = None
        if parent is None:
            activity.service = processor.outlook().service
            if activity.user_id is None:
                processor.look_for_user(activity, span, None)
        else:
            activity.parent, activity.service = parent, parent.service
            activity.trace_id = activity.trace_id or parent.trace_id
        return view

    def _emit(self, provider: Any) -> None:
        activity, context = self.activity, None
        current = trace.get_current_span().get_span_context()
        around = self._processor.tracker.find(current.trace_id, current.span_id)
        above = activity.parent
        while above is not None and above is not around:  # the context may not have come along
            if above.own_span is not None:
                context = trace.set_span_in_context(above.own_span)
                break
            above = above.parent
        token = CURRENT.set(activity)  # so that the processor files the span under it
        try:
            span = start_span(provider, activity, context)
        finally:
            CURRENT.reset(token)
        ids = span.get_span_context()
        if ids.is_valid:
            self._span = activity.own_span = span
            activity.trace_id, activity.span_id = f"{ids.trace_id:032x}", f"{ids.span_id:016x}"

    def activate(self) -> None:
        """Make this the activity, and its span the span, that new ones run inside."""
        span = self._span
        self._tokens = (
            CURRENT.set(self.activity),
            None if span is None else otel_context.attach(trace.set_span_in_context(span)),
        )

    def deactivate(self) -> None:
        if (tokens := self._tokens) is not None:
            self._tokens = None
            try:
                CURRENT.reset(tokens[0])
            except ValueError:  # a generator was closed in another context, which needs no undoing
                return
            if tokens[1] is not None:
                otel_context.detach(tokens[1])

    def detach(self) -> Self:
        """A hook that takes over the ending, for work that outlasts this one's block."""
        heir = copy(self)
        heir._tokens, self._owns = None, False
        return heir

    def end(self, exception: BaseException | None = None) -> None:
        """Record the end. Only the first call counts."""
        try:
            if exception is not None:
                self.fail(exception)
            if self._owns:
                self._owns = False
                activity = self.activity
                activity.ended_us = activity.ended_us or time.time_ns() // 1000
                try:
                    if self._span is not None:
                        end_span(self._span, activity)
                finally:
                    self._end()
        except Exception:
            self._processor.report_fault()

    def finish(self, outcome: Outcome, error: Any = None) -> None:
        """End with an outcome that the framework reports, where no exception stands for it."""
        if outcome != "ok":
            self.fail(error, outcome)
        self.end()

    def _end(self) -> None:
        raise NotImplementedError

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.deactivate()
        self.end(exception)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, exception, traceback)


class ToolCall(Hook):
    """One attempt to call a tool. Set `result`, or call `fail`, before it ends.

    `counterparty` is the agent that the call hands work to. Give `parent` where the framework
    does not carry context variables to the tool. `late` marks a call that has already happened.
    """

    __slots__ = ()
    activity: Call

    def __init__(
        self,
        source: Source,
        tool: str | None,
        arguments: Any = UNSET,
        *,
        call_id: str | None = None,
        agent: str | None = None,
        reasoning: Any = None,
        rejected_alternatives: Any = None,
        counterparty: str | None = None,
        user_id: Any = None,
        conversation_id: Any = None,
        parent: Hook | None = None,
        late: bool = False,
        mcp: bool = False,
        delegates: bool = False,
    ) -> None:
        self._set_up(source)
        call = self.activity = Call(
            name=tool,
            input=arguments,
            hooked=True,
            stoppable=not late,
            described_by=source.describes,
        )
        # Set one by one, which for so many fields is quicker than by keyword.
        call.call_id, call.agent, call.counterparty = call_id, agent, counterparty
        call.reasoning, call.rejected_alternatives = reasoning, rejected_alternatives
        call.user_id, call.conversation_id, call.delegates = user_id, conversation_id, delegates
        call.parent, call.late, call.mcp = parent.activity if parent else None, late, mcp

    def _start(self, *, emit: bool = True) -> None:
        call, processor = self.activity, self._processor
        view = self._find_place()
        known = processor.tracker.pairing.same_call(call)
        if known is not None:
            if call.input is not UNSET and (not known.hooked or len(known.described_by) == 1):
                known.input = call.input  # a guard judges what the body gets, not an earlier copy
            elif (gate := processor.recorder.gate) is not None:
                gate.shown(known, call.input)
            self.activity, self._owns = known, len(known.described_by) == 1
            known.stoppable = known.stoppable or call.stoppable
            return
        if view is not None and view.awaited is not None:
            processor.tracker.adopt(view, call)
        _, provider, _, heard = processor.outlook()
        if heard and emit and call.span_id is None and not self._source.has_spans():
            self._emit(provider)
        self._owns = True
        processor.recorder.start_call(call)

    def hand_off(self, target: str) -> Handoff | None:
        """Record that this call, which has not ended, passes control and its arguments on."""
        call = self.activity
        call.counterparty = target
        return safely(self._processor.recorder.send_handoff, call, target, call.input)

    def skip(self, outcome: Outcome, error: Any = None) -> None:
        """Record a call that the framework will not run now, so that there is nothing to refuse."""
        self.activity.stoppable = False
        self.start().finish(outcome, error)

    def announce(self) -> None:
        """Start, and leave the call for whichever hook or span of this task goes on to make it."""
        self.safely(lambda: self._start(emit=False))
        if self._owns:
            self.activity.described_by = ()
            announce(self.activity)

    def _end(self) -> None:
        self._processor.recorder.end_call(self.activity)

    @property
    def handoff_token(self) -> str:
        """For `agent_run(handoff=...)` in another service. Reading it records the handoff."""
        call = self.activity
        if call.handoff is None:
            send = self._processor.recorder.send_handoff
            self.safely(send, call, call.counterparty, call.input, urandom(16))
        return (call.handoff and call.handoff.token) or ""

    def admit(self) -> None:
        """Raise GuardrailViolation, having ended the call as denied, unless the body may run."""
        try:
            self._processor.recorder.admit(self.activity)
        except BaseException as error:
            self.end(error)
            raise

    async def admit_async(self) -> None:
        try:
            await self._processor.recorder.admit_async(self.activity)
        except BaseException as error:
            self.end(error)
            raise

    def __enter__(self) -> Self:
        self.start().admit()
        self.activate()
        return self

    async def __aenter__(self) -> Self:
        await self.start().admit_async()
        self.activate()
        return self


class AgentRun(Hook):
    """One invocation of an agent or workflow. `handoff` is what its sender's `hand_off` gave."""

    __slots__ = ()
    activity: Agent

    def __init__(
        self,
        source: Source,
        name: str | None,
        prompt: Any = UNSET,
        *,
        user_id: Any = None,
        conversation_id: Any = None,
        workflow: bool = False,
        handoff: Handoff | str | None = None,
        parent: Hook | None = None,
        late: bool = False,
    ) -> None:
        self._set_up(source)
        self.activity = Agent(
            name=name,
            input=prompt,
            user_id=user_id,
            conversation_id=conversation_id,
            workflow=workflow,
            handoff=handoff,
            parent=parent.activity if parent else None,
            late=late,
            hooked=True,
            reports_turns=source.reports_turns,
            described_by=source.describes,
        )

    def _start(self) -> None:
        agent, processor = self.activity, self._processor
        view = self._find_place()
        known = processor.tracker.pairing.same_agent(agent)
        if known is not None:
            self.activity = known
            return
        self._owns = True
        if view is not None and view.awaited is not None:
            processor.tracker.adopt(view, agent)
        _, provider, _, heard = processor.outlook()
        if agent.span_id is None and provider is not None:
            if not self._source.has_spans():
                if heard or agent.parent is None:  # the outermost span carries the trace onward
                    self._emit(provider)
            elif agent.trace_id is None or (agent.parent is None and _is_left_over()):
                agent.trace_id = None
                return  # the span that is about to start will bring the trace, and begin the record
        processor.recorder.start_agent(agent)

    def _begun(self) -> Agent:
        self._processor.recorder.begin(self.activity)
        return self.activity

    def _end(self) -> None:
        self._processor.recorder.end_agent(self._begun())

    def model_asked(self, requests: list[Request]) -> None:
        """Report the calls in a model's answer, with its reasoning, before they run."""
        model_asked(requests, self.activity)

    def hand_off(self, target: str, state: Any = UNSET) -> Handoff | None:
        """Record a handoff that is not a tool call. The other side follows when `target` starts."""
        send = self._processor.recorder.send_handoff
        return self.safely(lambda: send(self._begun(), target, state))

    def __enter__(self) -> Self:
        self.start().activate()
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()
