"""The open runs and calls of one process, connection or session. Every way in goes through here.

The table merges descriptions of one call, asks the guard, decides outcomes, and has the recorder
write them. A source names what it has open by keys of its own, such as span or request ids.
"""

from collections import OrderedDict
from collections.abc import Hashable
from time import perf_counter
from typing import Any, Protocol

from msgspec import UNSET

from otel_witness.errors import GuardrailViolation, StorageError
from otel_witness.metrics import totals
from otel_witness.recording import outcomes
from otel_witness.recording.enclosing import enclosing
from otel_witness.recording.events import Activity, Agent, Call, ModelCall
from otel_witness.recording.merging import Merger
from otel_witness.recording.model_calls import ModelCalls
from otel_witness.recording.recorder import Recorder
from otel_witness.recording.withheld import is_withheld_from
from otel_witness.records.payload import Payload
from otel_witness.records.schema import Event, Outcome, attestation
from otel_witness.waiting import Steps, Wait, drive, drive_async

MAX_OPEN = 20_000
"""Past this many keys, the oldest is given up."""
_MAX_RELEASED = 1024


class CallGuard(Protocol):
    """What the table needs of a guard. Only `admission` may raise."""

    @property
    def has_rules(self) -> bool: ...

    def started(self, call: Call) -> None:
        """Take note of a call whose decision has just been recorded."""

    def shown(self, call: Call, inner: Call) -> None:
        """Take note of the arguments that an inner hook of the same call has."""

    def admission(self, call: Call, judging: Any) -> Steps[None]:
        """Raise GuardrailViolation unless the body may run, with all its records synced."""

    def ending(self, call: Call) -> None:
        """Take note of a call whose outcome is about to be recorded."""


class CallTable:
    def __init__(self, recorder: Recorder, guard: CallGuard | None = None) -> None:
        self.recorder, self.guard = recorder, guard
        self.merger = Merger()
        self.models = ModelCalls(recorder)
        self.open: dict[Hashable, Activity] = {}
        """By key, oldest first."""
        self._released = OrderedDict[Hashable, Activity]()
        settings = recorder.settings
        self._asks_more = settings.strict or settings.sync or settings.server is not None
        """Whether a call may have to wait or be refused, though its decision is written."""

    @property
    def can_refuse(self) -> bool:
        """Whether rules or `strict` are in force, so that no call may run unjudged.

        It can change, since a sender learns of its server's rules from each answer.
        """
        return self.recorder.settings.strict or (self.guard is not None and self.guard.has_rules)

    def track(self, key: Hashable, activity: Activity) -> None:
        """Let `key` stand for an activity, until it is released."""
        self.open[key] = activity
        if len(self.open) > MAX_OPEN:
            for oldest in list(self.open)[: MAX_OPEN // 4]:
                if (given_up := self.open.pop(oldest, None)) and given_up.key == oldest:
                    self.end(given_up, "unknown", "too many calls were open")

    def release(self, key: Hashable) -> Activity | None:
        """Take a key out of `open`. `find` still knows it for a while."""
        if (activity := self.open.pop(key, None)) is not None:
            self._released[key] = activity
            if len(self._released) > _MAX_RELEASED:  # one for one, which sets off no collection
                self._released.popitem(False)
        return activity

    def find(self, key: Hashable) -> Activity | None:
        return self.open.get(key) or self._released.get(key)

    enclosing = staticmethod(enclosing)

    def merge(self, activity: Agent | Call) -> Activity | None:
        """Return the open activity that this is another description of, if there is one."""
        if not isinstance(activity, Call):
            return self.merger.same_agent(activity)
        if (known := self.merger.same_call(activity)) is None:
            return None
        was_announced = len(known.described_by) == 1
        if activity.input is not UNSET and (activity.hooked or was_announced):
            is_all = known.requested and was_announced and activity.hooked
            is_all = is_all or is_withheld_from(activity, known.input)
            self.recorder.note_arguments(known, activity.input, is_all=is_all)
        if known.requested and was_announced and activity.hooked:
            self.recorder.note_reasons(known, activity)
        if activity.hooked:
            known.stoppable = known.stoppable or activity.stoppable
            if activity.input is not UNSET and (was_announced or not known.hooked):
                known.input = activity.input  # a guard judges what the body gets, and no copy
            elif self.guard is not None:
                self.guard.shown(known, activity)
        return known

    def start(self, activity: Agent | Call, key: Hashable = None) -> None:
        """Record the start of a run, or a call's decision. Its end releases `key`."""
        if not isinstance(activity, Call):
            self.recorder.start_agent(activity)
        else:
            began = totals.is_timing and not activity.late and perf_counter()
            if activity.call_id is not None and self.models.askers:
                self.models.link(activity)
            self.recorder.start_call(activity)
            if self.guard is not None:
                self.guard.started(activity)
            if began:
                totals.timed += 1
                totals.add_time("record", began)
        if key is not None:
            activity.key = key
            self.track(key, activity)

    def admit(self, call: Call, judging: Any = None) -> None:
        """Return once the body of a started call may run, or raise GuardrailViolation.

        `judging` is what `guard_tool` adds. A refused call is denied, and its source must end it.
        """
        is_unguarded = judging is None and self.guard is None and not self._asks_more
        if is_unguarded and call.newest is not None and call.newest.origin is not None:
            return
        if judging is None and self._must_wait(call) and not self._is_held(call):
            self.recorder.writer_of(call).wait_to_run(call.newest)  # the receipt may tell of rules
        if judging is not None or self._is_held(call):
            drive(self._admission(call, judging))

    async def admit_async(self, call: Call, judging: Any = None) -> None:
        is_unguarded = judging is None and self.guard is None and not self._asks_more
        if is_unguarded and call.newest is not None and call.newest.origin is not None:
            return
        if judging is None and self._must_wait(call) and not self._is_held(call):
            await self.recorder.writer_of(call).wait_async(call.newest)
        if judging is not None or self._is_held(call):
            await drive_async(self._admission(call, judging))

    def _is_held(self, call: Call) -> bool:
        return self.can_refuse or self._is_strict(call)

    def _is_strict(self, call: Call) -> bool:
        """Return whether a call's server is known to have rules, so that it must hear of it."""
        return self.recorder.settings.server is not None and self.recorder.writer_of(call).is_strict

    def _must_wait(self, call: Call) -> bool:
        newest = call.newest
        return newest is not None and (newest.origin is None or self.recorder.settings.sync)

    def _admission(self, call: Call, judging: Any) -> Steps[None]:
        def guard_now() -> CallGuard | None:
            guard = self.guard
            return guard if judging is not None or (guard and guard.has_rules) else None

        began = totals.is_timing and perf_counter()
        try:
            if self.recorder.settings.strict or self._is_strict(call):
                yield from self._require_decision(call, synced=guard_now() is None)
            if (guard := guard_now()) is not None:
                yield from guard.admission(call, judging)
        except GuardrailViolation as violation:
            violation.refused_call = call.order
            self.deny(call, violation)
            raise
        finally:
            if began:
                totals.add_time("guard", began)

    def _require_decision(self, call: Call, *, synced: bool) -> Steps[None]:
        try:
            writer = self.recorder.writer_of(call)
            must_wait = self._must_wait(call) or writer.is_signer_in_doubt()
            if must_wait and (synced or not call.is_recorded):
                if call.ref is not None and call.ref.origin is None:
                    call.ref.overdue = False  # its span gave up waiting, but the tool has not run
                yield Wait(writer.secure)
            if not call.is_recorded:
                raise StorageError("it could not be recorded whole")
        except StorageError as error:
            message = f"{call.name} was not run, because its decision was not written: {error}"
            raise GuardrailViolation(message) from error

    @staticmethod
    def deny(call: Call, why: Any) -> None:
        """Mark a call as refused, whatever a framework goes on to make of the refusal."""
        if not call.ended:
            outcomes.fail(call, why, "denied")
            call.refused = True

    def end(self, activity: Activity, outcome: Outcome | None = None, error: Any = None) -> None:
        """Record the end of a run or call. Only the first end counts."""
        if outcome is not None and outcome != "ok":
            outcomes.fail(activity, error, outcome)
        if isinstance(activity, Call):
            began = totals.is_timing and not activity.late and perf_counter()
            if activity.refused:
                activity.outcome = "denied"
            elif activity.outcome == "ok" and outcomes.reports_failure(activity.result):
                activity.outcome = "error"
            if self.guard is not None and self.recorder.may_end(activity):
                self.guard.ending(activity)
            self.recorder.end_call(activity)
            if began:
                totals.add_time("record", began)
        elif isinstance(activity, ModelCall):
            self.models.end(activity)
        elif isinstance(activity, Agent):
            if activity.held and self.recorder.may_end(activity):
                self.models.release(activity)
            self.recorder.end_agent(activity)
        if activity.key is not None and self.open.get(activity.key) is activity:
            self.release(activity.key)

    def end_all(self, outcome: Outcome, error: Any = None, *, inside: Agent | None = None) -> None:
        """End each open call, or those of one agent, in the order in which they began."""
        for key, activity in list(self.open.items()):
            wanted = isinstance(activity, Call) and inside in (None, activity.scope)
            if wanted and activity.key == key:
                self.end(activity, outcome, error)

    def late_result(self, call: Call, outcome: Outcome, content: Payload) -> None:
        """Record what came of a call that already has its outcome, as after a timeout."""
        if outcome == "ok" and outcomes.reports_failure(content.get("result")):
            outcome = "error"
        self.recorder.attest(call, attestation(Event.LATE_RESULT, outcome=outcome), content)
