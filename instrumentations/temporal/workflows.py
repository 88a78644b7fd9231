"""What runs inside a workflow: it refuses calls, and tells each activity what it is the body of."""

from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

from msgspec import UNSET
from temporalio import worker, workflow

from otel_witness.guard.judgement import Judgement
from otel_witness.guard.verdicts import Finding
from otel_witness.interrupts import pass_interruption
from otel_witness.recording.contents import redacted
from otel_witness.recording.events import Activity, Agent, Call
from otel_witness.runtime import Runtime
from otel_witness.sources.durable import header
from otel_witness.sources.durable.workflow import WorkflowTable
from otel_witness.sources.frameworks import attempts
from otel_witness.sources.frameworks.hooks import refuse_if_guarded, setting
from otel_witness.sources.python.handle import active_runtime

from . import headers, unjudged
from .refusals import RefusedInWorkflow

MAX_HEADER_BYTES = 32 << 10
"""Past this, an activity's own input is taken as its call's arguments."""

_READ_ONLY = ContextVar("otel_witness_temporal_read_only", default=False)
"""True in a query or a validator, which is never replayed and may add nothing to the history."""
_CANNOT_WAIT = "a workflow's own code cannot wait for {}: make the tool an activity"


class Table(WorkflowTable):
    def __init__(self, runtime: Runtime, run_id: str, *, with_content: bool) -> None:
        super().__init__(runtime, run_id)
        self._with_content, self._questions = with_content, count()
        self._succeeded: dict[Call, None] = {}
        """The open calls that have had an activity succeed."""
        self._put_off: dict[Call, None] = {}
        """The calls of this activation that only an activity can judge, and have started none."""
        self._results: list[tuple[Call, Judgement]] = []

    def screen(self, call: Call, judging: Any) -> bool:
        """Refuse what rules block. Budgets and approval are left to the call's activity."""
        reason = None
        try:
            findings = self.assess(call)
            reason = "; ".join(str(one) for one in findings if one.verdict == "block") or None
        except Exception as error:  # a value's own code may raise anything
            pass_interruption(error)
            reason = f"the guard failed: {type(error).__name__}"
        needed = self.waits_for(call)
        if judging is not None:
            reason = reason or _CANNOT_WAIT.format("a judge")
        elif needed and (call.counterparty or _READ_ONLY.get() or unjudged.was_dropped(call)):
            reason = reason or _CANNOT_WAIT.format(needed)
        if call.judgement is not None:
            call.judgement.asked = not needed
        self._refuse_if(call, reason)
        if needed and not (self._has_activity(call) or workflow.unsafe.is_replaying()):
            self._put_off[call] = None
        return False

    def _has_activity(self, call: Call) -> bool:
        return self.recorder.is_handed_over(call) or call in self._succeeded

    def take_unjudged(self) -> list[Call]:
        """Return the calls that have run in this activation, though nothing will judge them."""
        calls, self._put_off = list(self._put_off), {}
        return calls

    def _refuse_if(self, call: Call, reason: str | None) -> None:
        """Refuse for a reason. A replay refuses what the history says was, whatever the rules are.

        A patch marker is Temporal's way to keep one bit. Only a refusal writes one.
        """
        if _READ_ONLY.get():
            refused = reason is not None
        else:
            marker = f"otel-witness-refused-{next(self._questions)}"
            refused = bool(reason or workflow.unsafe.is_replaying()) and workflow.patched(marker)
        if not refused:
            return
        self._put_off.pop(call, None)
        violation = RefusedInWorkflow(f"{call.name} was not run: {reason}")
        violation.refused_call = call.order
        self.deny(call, violation.__notes__[0])
        if (state := call.judgement) is not None:
            state.asked, state.refusal = True, reason or "it was refused before the replay"
            if self.verdict_on(call) != "block":
                state.findings.append(Finding("guard", "guard", "block", state.refusal))
        raise violation

    def body_of(self) -> Call | None:
        """Return the call that work which is started now is directly inside."""
        here = self.enclosing()
        return here if type(here) is Call and not here.ended else None

    def require_approvals(self, but: Call | None) -> None:
        """Refuse to start work from inside a call that needs approval or a budget, and has none."""
        calls, here = [], self.enclosing()
        while here is not None:
            if type(here) is Call and here is not but and here not in self._succeeded:
                calls.append(here)
            here = here.parent
        if calls:
            asking = next(filter(self.waits_for, calls), None)
            reason = _CANNOT_WAIT.format(self.waits_for(asking)) if asking else None
            self._refuse_if(asking or calls[0], reason)

    def add_header(self, input: Any, call: Call | None) -> None:
        """Name the run, and the call if the work is to be an attempt at that."""
        here, keeps_content = (
            self.enclosing(),
            self._with_content and self.real.settings.record_content,
        )
        if (
            sent := header.describe(here, with_user=keeps_content, settings=self.real.settings)
        ) is None:
            return
        scope = here if here is None or isinstance(here, Agent) else here.scope
        sent.counts = self.counts(scope, with_totals=keeps_content)
        if call in self._succeeded:
            sent.call = header.Attempted(input.activity, agent=call.agent)
        elif call is not None:
            sent.call = attempts.attempted(call)
            kept = partial(redacted, self.real.settings, call)
            is_whole = self._with_content and kept("arguments", call.input) is call.input
            sent.call.arguments = call.input if is_whole else UNSET  # or its own input is judged
            reasoning = kept("reasoning", call.reasoning) if keeps_content else UNSET
            sent.call.reasoning = None if reasoning is UNSET else reasoning
        data = header.encode(sent)
        if sent.call is not None and len(data) > MAX_HEADER_BYTES:
            sent.call.reasoning = None
            if len(data := header.encode(sent)) > MAX_HEADER_BYTES:
                sent.call.arguments = UNSET
                data = header.encode(sent)
        headers.add(input, data)
        if call is not None:
            self.recorder.hand_over(call)
            self._put_off.pop(call, None)

    def note_end(self, call: Call, activity: Any) -> None:
        if not (call.ended or activity.cancelled()) and activity.exception() is None:
            self._succeeded[call] = None

    def end(self, activity: Activity, outcome: Any = None, error: Any = None) -> None:
        if isinstance(activity, Call):
            if activity.judgement is not None and not self._has_activity(activity):
                self._results.append((activity, activity.judgement))
            self._succeeded.pop(activity, None)
        super().end(activity, outcome, error)

    def take_results(self) -> list[tuple[Call, Judgement]]:
        """Return the calls that have ended in the workflow's code, for `count_results`."""
        results, self._results = self._results, []
        return results

    def count_results(self, results: list[tuple[Call, Judgement]]) -> None:
        """Add to the budgets, once it is known that this pass was no replay."""
        if self.real.guard is not None and (ledger := self.real.guard.ledger) is not None:
            for call, state in results:
                if state.result_amounts:
                    ledger.add(call, state.result_amounts, flush=False)


class Interceptor(worker.WorkflowInboundInterceptor):
    def init(self, outbound: Any) -> None:
        super().init(_Outbound(outbound))

    async def handle_query(self, input: Any) -> Any:
        with setting(_READ_ONLY, True):
            return await self.next.handle_query(input)

    def handle_update_validator(self, input: Any) -> None:
        with setting(_READ_ONLY, True):
            self.next.handle_update_validator(input)


def _prepare(input: Any, *, is_activity: bool) -> tuple[Table, Call | None]:
    runtime = active_runtime()
    table: Any = runtime.calls
    call = table.body_of() if is_activity else None
    table.require_approvals(but=call)
    try:
        table.add_header(input, call)
    except Exception:
        runtime.report_fault()
        refuse_if_guarded()
    return table, call


class _Outbound(worker.WorkflowOutboundInterceptor):
    def start_activity(self, input: Any) -> Any:
        return self._start(self.next.start_activity, input)

    def start_local_activity(self, input: Any) -> Any:
        return self._start(self.next.start_local_activity, input)

    def _start(self, start: Any, input: Any) -> Any:
        table, call = _prepare(input, is_activity=True)
        activity = start(input)
        if call is not None:
            activity.add_done_callback(lambda done: table.note_end(call, done))
        return activity

    async def start_child_workflow(self, input: Any) -> Any:
        _prepare(input, is_activity=False)
        return await self.next.start_child_workflow(input)

    def continue_as_new(self, input: Any) -> Any:
        if (given := workflow.info().headers.get(header.NAME)) is not None:
            input.headers = {**input.headers, header.NAME: given}
        self.next.continue_as_new(input)
