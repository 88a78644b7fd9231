"""The handles through which a hook reports an agent run or a tool call, and learns of a refusal.

    try:
        with ToolCall(SOURCE, name, arguments, call_id=call_id) as call:   # or `async with`
            call.result = run_the_tool()
    except GuardrailViolation as refused:
        ...                                  # give the model `refused.refusal`

A framework with separate callbacks uses `start`, `admit` and `end` instead. Nothing here raises
but a refusal, and a wrong setting at the first use.
"""

from collections.abc import Callable
from os import urandom
from typing import Any, Self, cast

from msgspec import UNSET

from otel_witness.recording import outcomes
from otel_witness.recording.ancestry import as_id
from otel_witness.recording.events import (
    Agent,
    Call,
    Handoff,
    Request,
    next_order,
)
from otel_witness.recording.merging import announce
from otel_witness.records.schema import Outcome
from otel_witness.sources import lapses
from otel_witness.sources.context import protect_context
from otel_witness.sources.python.handle import REPLAYABLE, Handle, model_asked, safely
from otel_witness.sources.python.source import Source


class ToolCall(Handle):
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
        parent: Handle | None = None,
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
        # Few calls have more, and for so many fields this is quicker than keywords.
        if call_id is not None or agent is not None or parent is not None:
            call.call_id, call.agent = call_id, agent
            call.parent = parent.activity if parent else None
        if reasoning is not None or rejected_alternatives is not None:
            call.reasoning, call.rejected_alternatives = reasoning, rejected_alternatives
        if user_id is not None or conversation_id is not None:
            call.user_id, call.conversation_id = as_id(user_id), as_id(conversation_id)
        if counterparty is not None or delegates or late or mcp:
            call.counterparty, call.delegates = counterparty, delegates
            call.late, call.mcp = late, mcp

    def _start(self, *, emit: bool = True) -> None:
        call, calls = self.activity, self._runtime.calls
        span = self._find_place()
        if (known := calls.merge(call)) is not None:
            self.activity, self._owns = cast(Call, known), len(known.described_by) == 1
            if self._owns and self.activity.requested and emit:
                ids = known.trace_id, known.span_id
                self._join_spans(span, True)  # the span that it would have had
                known.trace_id, known.span_id = ids  # its records go on as its decision began
            return
        self._owns = True
        self._join_spans(span, emit)
        calls.start(call)

    def of(self, body: Any, find: Callable[[Any], Any] | None = None) -> Self:
        """Name the tool's function or object, by which a durable engine knows its own steps.

        `find` takes the function out of the object. It is called only in an engine's workflow.
        """
        self.activity.body = body if find is None or REPLAYABLE.get() is None else find(body)
        return self

    def hand_off(self, target: str) -> Handoff | None:
        """Record that this call, which has not ended, passes control and its arguments on."""
        call = self.activity
        call.counterparty = target
        return safely(self._runtime.recorder.send_handoff, call, target, call.input)

    def skip(self, outcome: Outcome, error: Any = None) -> None:
        """Record a call that the framework will not run now, so that there is nothing to refuse."""
        self.activity.stoppable = False
        self.start().finish(outcome, error)

    def announce(self) -> None:
        """Start, and leave the call for whichever hook or span of this task goes on to make it."""
        protect_context()
        self.safely(lambda: self._start(emit=False))
        if self._owns:
            self.activity.described_by = ()
            announce(self.activity)
            self.safely(self._runtime.recorder.writer_of(self.activity).wait)

    def late_result(self, result: Any = UNSET, error: BaseException | None = None) -> None:
        """Record what came of a body that went on after its call had ended, as at a timeout."""
        ended = Call(result=result)
        if error is not None:
            outcomes.fail(ended, error)
        content = {"error": ended.error} if error is not None else {"result": result}
        self.safely(self._runtime.calls.late_result, self.activity, ended.outcome, content)

    @property
    def handoff_token(self) -> str:
        """The token for `agent_run(handoff=...)` in another service.

        Reading it records the handoff.
        """
        call = self.activity
        if call.handoff is None:
            send = self._runtime.recorder.send_handoff
            self.safely(send, call, call.counterparty, call.input, urandom(16))
        return (call.handoff and call.handoff.token) or ""

    def admit(self) -> None:
        """Raise GuardrailViolation, having ended the call as denied, unless the body may run."""
        try:
            self._runtime.calls.admit(self.activity, self._judging())
        except BaseException as error:
            self.end(error)
            raise

    async def admit_async(self) -> None:
        try:
            await self._runtime.calls.admit_async(self.activity, self._judging())
        except BaseException as error:
            self.end(error)
            raise

    def _judging(self) -> Any:
        return None

    def __enter__(self) -> Self:
        try:
            self.start().admit()
            self.activate()
            return self
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    async def __aenter__(self) -> Self:
        try:
            await self.start().admit_async()
            self.activate()
            return self
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise


class AgentRun(Handle):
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
        parent: Handle | None = None,
        late: bool = False,
    ) -> None:
        self._set_up(source)
        self.activity = Agent(
            name=name,
            input=prompt,
            user_id=as_id(user_id),
            conversation_id=as_id(conversation_id),
            workflow=workflow,
            handoff=handoff,
            parent=parent.activity if parent else None,
            late=late,
            hooked=True,
            reports_turns=source.reports_turns,
            described_by=source.describes,
        )

    def _start(self) -> None:
        agent, calls = self.activity, self._runtime.calls
        span = self._find_place()
        if (known := calls.merge(agent)) is not None:
            self.activity = cast(Agent, known)
            return
        self._owns = True
        if agent.parent is None and calls.can_refuse:
            lapses.repair()
        if self._join_spans(span, True):
            calls.start(agent)
        else:  # that span will begin the record
            agent.entered = next_order()

    def _begun(self) -> Agent:
        self._runtime.recorder.begin(self.activity)
        return self.activity

    def _end(self) -> None:
        self._runtime.calls.end(self._begun())

    def model_asked(self, requests: list[Request]) -> None:
        """Report the calls in a model's answer, with its reasoning, before they run."""
        model_asked(requests, self.activity)

    def resuming(self) -> Self:
        """Note who is resuming a paused run, whose framework goes on naming its first user."""
        unnamed = AgentRun(self._source, None)
        self.safely(unnamed._find_place)
        by, outer = unnamed.activity.user_id, unnamed.activity.parent
        if by is None and outer is not None:
            by = outer.resumed_by or outer.user_id
        if by is not None and self.activity.user_id is not None:
            self.activity.resumed_by = str(by)
        return self

    def hand_off(self, target: str, state: Any = UNSET) -> Handoff | None:
        """Record a handoff that is not a tool call. The other side follows when `target` starts."""
        send = self._runtime.recorder.send_handoff
        return self.safely(lambda: send(self._begun(), target, state))

    def __enter__(self) -> Self:
        try:
            self.start().activate()
            return self
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    async def __aenter__(self) -> Self:
        return self.__enter__()
