"""The runtime and call table that hooks get in a workflow's code, which its engine may run again.

A call there is no attempt yet. If the engine is given work from inside it, each run of that work is
an attempt, and is recorded and judged where it runs. Otherwise its body was the workflow's own
code, and it is recorded once. Either way rules count it here, so a replay restores their counts.
Tallies that outlive a run are not read here, so a replay counts nothing twice.
"""

from decimal import Decimal
from typing import Any

from msgspec import UNSET

from otel_witness.guard.assessment import is_put_off
from otel_witness.guard.enforcer import Guard
from otel_witness.guard.judgement import Judgement
from otel_witness.guard.values import freeze
from otel_witness.guard.verdicts import Finding, strictest
from otel_witness.recording.call_table import CallTable
from otel_witness.recording.events import Activity, Agent, Call
from otel_witness.records.schema import Outcome
from otel_witness.runtime import Runtime
from otel_witness.sources.durable.header import Counts
from otel_witness.sources.durable.held_records import HoldingRecorder, join_trace


class WorkflowTable(CallTable):
    """Waits only for an ordinary call. An engine's subclass says which are, and what is refused."""

    recorder: HoldingRecorder
    makes_requests = False
    """Whether the workflow's own code can reach a model, and not just the work that it sends."""

    def __init__(self, runtime: Runtime, workflow_id: str) -> None:
        recorder = HoldingRecorder(runtime, workflow_id)
        self.engine = runtime.guard.engine if runtime.guard else None
        guard = None
        if self.engine is not None:
            guard = Guard(recorder, self.engine, enforcing=False)
        super().__init__(recorder, guard)
        self.real, self.models.askers = runtime, runtime.calls.models.askers
        self._assessed: dict[Call, Judgement] = {}

    def start(self, activity: Agent | Call, key: Any = None) -> None:
        if isinstance(activity, Call):
            join_trace(activity)  # by which it finds the model call that asked for it
        if isinstance(self.guard, Guard) and self.real.guard is not None:
            self.engine = self.guard.engine = self.real.guard.engine  # it may have been edited
        super().start(activity, key)

    def assess(self, call: Call, *, counting: bool = True) -> list[Finding]:
        """Return what the rules make of a call. Without `counting`, it counts only as it ends."""
        if call.ended or (state := call.judgement) is None or state.engine is None:
            return []
        state.snapshot = None if call.input is UNSET else freeze(call.input)
        state.assessment = state.engine.assess(call, state.snapshot, state.assessment)
        self._assessed[call] = state
        if not counting:
            state.engine.withdraw(state.assessment)
        return list(state.assessment.findings)

    def verdict_on(self, call: Call) -> str:
        state = self._assessed.get(call)
        return strictest(state.all_findings() if state else [])

    def waits_for(self, call: Call) -> str | None:
        """Say what a call needs before it may run, that a workflow's code cannot wait for."""
        if self._has_server_rules() and not call.ended:
            return "the server's verdict"
        if (state := self._assessed.get(call)) is None or (found := state.assessment) is None:
            return None
        if found.lasting or any(map(is_put_off, found.findings)):
            return "a budget"
        return "an approver" if self.verdict_on(call) == "ask" else None

    def _has_server_rules(self) -> bool:
        return bool((guard := self.real.guard) and guard.remote and guard.remote.digest)

    def screen(self, call: Call, judging: Any) -> bool:
        """Assess a call without waiting, and return whether it is an ordinary one. May refuse."""
        raise NotImplementedError

    def admit(self, call: Call, judging: Any = None) -> None:
        if self.screen(call, judging):
            self.real.calls.admit(call, judging)

    async def admit_async(self, call: Call, judging: Any = None) -> None:
        if self.screen(call, judging):
            await self.real.calls.admit_async(call, judging)

    def end(self, activity: Activity, outcome: Outcome | None = None, error: Any = None) -> None:
        if isinstance(activity, Call) and (state := self._assessed.pop(activity, None)):
            if activity.outcome == "denied":
                state.refusal = state.refusal or "its attempt was refused"
            state.asked = state.asked or self.recorder.is_handed_over(activity)
        super().end(activity, outcome, error)

    def counts(self, scope: Agent | None, *, with_totals: bool) -> Counts | None:
        """Return the counts of a run's finished calls. Open ones are counted where they run."""
        if self.engine is None or scope is None or (history := scope.run.history) is None:
            return Counts([]) if self._has_server_rules() else None
        found = [state.assessment for state in self._assessed.values()]
        counted = [one for one in found if one and one.counted and one.history is history]
        for assessment in reversed(counted):
            self.engine.withdraw(assessment)
        counts = Counts([(list(key), n) for key, n in history.counts.items() if n > 0])
        counts.previous = history.previous
        if with_totals:
            counts.totals = {name: f"{Decimal(n):f}" for name, n in history.totals.items() if n}
        for assessment in counted:
            self.engine.reinstate(assessment)
        return counts


class WorkflowRuntime(Runtime):
    """Has the active runtime's settings and rules, and makes no spans."""

    def __init__(self, calls: WorkflowTable) -> None:
        vars(self).update(vars(calls.real))
        self.calls, self.recorder, self.tracing, self._real = (
            calls,
            calls.recorder,
            None,
            calls.real,
        )

    def add_guard(self) -> None:
        self._real.add_guard()
