"""The calls and runs of one pass through a DBOS workflow.

On recovery DBOS runs a workflow's code again, and skips the body of each step that it has a result
for. So a tool that is a step is recorded and judged inside that step. Any other tool really runs
each time, and is an ordinary call.
"""

import inspect
from copy import copy
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

from dbos import _dbos

from otel_witness.recording.events import Activity, Agent, Call, ModelCall
from otel_witness.runtime import Runtime
from otel_witness.sources.durable.held_records import store
from otel_witness.sources.durable.workflow import WorkflowTable

_GOES_ON = ("DBOSWorkflowSuspendedError", "DBOSWorkflowConflictIDError")
"""These end a pass, and not the runs that are open in it."""


def registered_steps() -> tuple[Any, ...]:
    """Return the workflows, among which is one that DBOS makes around each step."""
    return tuple(_dbos._get_or_create_dbos_registry().workflow_info_map.values())


@lru_cache(1)
def _steps(registered: tuple[Any, ...], unfollowed: frozenset[Any]) -> dict[str, list[Any]]:
    """Return the steps, by the name of each one's function."""
    steps: dict[str, list[Any]] = {}
    for workflow in set(registered) - unfollowed:
        if (around := inspect.unwrap(workflow)).__name__.startswith("temp_wf_"):
            step = inspect.getclosurevars(around).nonlocals["wrapper"]
            steps.setdefault(step.__name__, []).append(step)
    return steps


def _takes(step: Any, call: Call) -> bool:
    given = set(call.input) if type(call.input) is dict else set()
    parameters = inspect.signature(step).parameters
    return given <= parameters.keys() or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _runs(body: Any, step: Any) -> bool:
    """Return whether a function, or one that a tool holds, is a step under any decorators."""
    kinds = FunctionType, MethodType
    held = () if isinstance(body, kinds) else getattr(body, "__dict__", {}).values()
    for function in (one for one in (body, *held) if isinstance(one, kinds)):
        inner = getattr(function, "__func__", function)
        if inspect.unwrap(inner, stop=lambda one: one is step) is step:
            return True
    return False


class Table(WorkflowTable):
    unfollowed: frozenset[Any] = frozenset()
    """The steps whose bodies we would not see run."""
    makes_requests = True

    def __init__(self, runtime: Runtime, workflow_id: str) -> None:
        super().__init__(runtime, workflow_id)
        self.merger, self.models = runtime.calls.merger, runtime.calls.models
        self.listed: set[str] = set()
        """The tools that a framework has said it runs as steps."""
        self.succeeded: set[Call] = set()
        """The calls that have had a step return. Their later steps are no further attempts."""
        self.attempted: set[Call] = set()
        """The calls whose step has really run in this pass."""
        self._ordinary: set[Call] = set()
        self._is_live = self._has_ended = False

    def go_live(self) -> None:
        """Store what is held, and all that follows, since this pass has caught up."""
        self._is_live = True
        self._store()

    def close(self) -> None:
        self._has_ended = True
        self.go_live()

    def replayed(self) -> None:
        if not self._is_live:
            self.recorder.discard()

    def _store(self) -> None:
        for held in self.recorder.take():
            store(self.real, held)

    def is_for_step(self, call: Call) -> bool:
        return not (call.ended or call in self.succeeded) and (
            self.recorder.is_undecided(call) or self.recorder.is_handed_over(call)
        )

    def merge(self, activity: Agent | Call) -> Activity | None:
        if activity.parent in self._ordinary:
            return self.real.calls.merge(activity)
        return super().merge(activity)

    def start(self, activity: Agent | Call, key: Any = None) -> None:
        if isinstance(activity, Call) and not self._awaits_step(activity):
            self._start_ordinary(activity)
            return
        super().start(activity, key)
        if self._is_live:
            self._store()

    def _awaits_step(self, call: Call) -> bool:
        if not call.stoppable:  # what the workflow only tells of is held as its runs are
            return True
        if self._has_ended:
            return False
        named = _steps(registered_steps(), self.unfollowed).get(call.name or "", ())
        if not self.real.calls.can_refuse:
            return call.name in self.listed or any(_takes(step, call) for step in named)
        # Only its step would judge it, so a name, which any tool may have, is not enough.
        is_listed = call.name in self.listed and not (call.body is None or callable(call.body))
        return is_listed or any(_runs(call.body, step) for step in named)

    def _start_ordinary(self, call: Call) -> None:
        self._store()
        self._ordinary.add(call)
        call.service = self.real.service
        self.real.calls.start(call)

    def screen(self, call: Call, judging: Any) -> bool:
        if judging is not None and self.recorder.is_undecided(call):  # a judge outside the step
            self.recorder.withdraw(call)
            self._start_ordinary(call)
        if call not in self._ordinary:
            self.assess(call, counting=False)
        return call in self._ordinary

    def end(self, activity: Activity, outcome: Any = None, error: Any = None) -> None:
        if isinstance(activity, ModelCall):  # no step holds it, so each pass really makes it
            self._store()
            activity.service = self.real.service
        if isinstance(activity, Call):
            self.succeeded.discard(activity)
        if isinstance(activity, Call) and activity in self._ordinary:
            self._ordinary.remove(activity)
            self.real.calls.end(activity, outcome, error)
        elif not (type(e := activity.error) is dict and str(e.get("type")).endswith(_GOES_ON)):
            replayed = self._as_replayed(activity)
            super().end(activity, outcome, error)
            if replayed is not None and self.real.guard is not None:
                replayed.outcome, replayed.error = activity.outcome, replayed.error or error
                self.real.guard.replayed(replayed)
            if self._is_live:
                self._store()

    def _as_replayed(self, call: Activity) -> Call | None:
        """Copy an ending call whose step did not run, if a server's rules have to count it."""
        if not isinstance(call, Call):
            return None
        is_replayed = self.recorder.is_handed_over(call) and call not in self.attempted
        self.attempted.discard(call)
        if not is_replayed or self.real.settings.server is None:
            return None
        replayed = copy(call)
        replayed.service, replayed.ref = self.real.service, None
        self.real.recorder.writer_of(replayed)
        return replayed
