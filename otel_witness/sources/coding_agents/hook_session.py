"""A session that is heard through command or HTTP hooks. An event that comes again adds nothing.

All that it knows can be read back from the journal, since any process may get the next event.
"""

import time
from collections.abc import Callable
from typing import Any

from msgspec import UNSET

from otel_witness.errors import GuardrailViolation
from otel_witness.recording.call_table import CallTable
from otel_witness.recording.events import Activity, Agent, Call
from otel_witness.records.schema import Outcome, clear_text
from otel_witness.sources.coding_agents.claude_code import HookEvent, tells_of_a_denial
from otel_witness.sources.coding_agents.hosts import Delivery
from otel_witness.sources.coding_agents.pairing import Pairing, Seen
from otel_witness.sources.coding_agents.session import NO_HANDOFF, Session, digest
from otel_witness.sources.coding_agents.tags import is_made_up, new_id, tag


class HookSession(Session):
    _delivery: Delivery
    _trace_id: str | None
    _redacted: dict[str, Any]

    def __init__(self, calls: CallTable, service: str, session_tag: str) -> None:
        super().__init__(calls)
        self.service, self.tag = service, session_tag
        self.seen: dict[Activity, Seen] = {}
        self._pairing = Pairing(self, self.seen)
        self.by_trace: dict[str | None, Agent] = {}
        """The latest run of each turn."""
        self.heard_us = self.listening_us = 0
        """When it was last heard of, and since when some server has listened without a break."""
        self.has_lost_since: Callable[[int], bool] = lambda time_us: False
        """Tells whether its service is known to have lost events since a time."""

    def trace_of(self, delivery: Delivery) -> str | None:
        return tag(delivery.turn_id) + self.tag if delivery.turn_id else None

    def deliver(self, delivery: Delivery, fault: str | None) -> str | None:
        """Apply one input of a hook, and return why its call must not run, if it must not.

        With a `fault`, the call is refused. The caller holds the session's lock.
        """
        self._delivery, self._redacted = delivery, {}
        self._trace_id, self.heard_us = self.trace_of(delivery), time.time_ns() // 1000
        self.main_agent, self.lingering = delivery.host.name, delivery.host.lingering
        for event in delivery.events:
            self._redacted = event.redacted
            if event.kind == "call_start":
                return self._decide(event, fault)
            is_unpaired = event.kind == "call_end" and not delivery.host.has_call_ids
            if is_unpaired and not self._pairing.pair_end(event):
                continue
            if event.kind == "call_over":
                self._weigh_silence(event)
            elif event.kind == "call_end" and not is_unpaired:
                self._note_if_late(event)
            if not self._is_repeat(event):
                if event.rejects:
                    self._deny_waiting()
                self.handle(event)
            if event.kind == "subagent_end" and delivery.host.stop_ends_call:
                self._end_starters(event)
        if delivery.ends_session:
            self.close("unknown", "unknown")
        return None

    def _weigh_silence(self, event: HookEvent) -> None:
        """Make a call with no end `unknown`, unless something shows that it was denied.

        Silence shows it only where a hook of ours would have counted a lost end.
        """
        if (call := self._call_for(event)) is None or call.ended or tells_of_a_denial(event):
            return
        if self._delivery.by_http or self.has_lost_since(self.seen[call].recorded_us):
            event.outcome = "unknown"
        elif event.outcome == "denied" and event.result is not UNSET:  # in somebody's own words
            event.result, event.error = UNSET, event.result

    def _note_if_late(self, event: HookEvent) -> None:
        """Record the result of a call that has been ended for the lack of one."""
        call = self._call_for(event)
        if call is not None and call.ended and call.outcome == "unknown" != event.outcome:
            came = {} if event.result is UNSET else {"result": event.result}
            came |= {} if event.error is None else {"error": event.error}
            self._label(call)
            self.calls.late_result(call, event.outcome, came)
            call.outcome = event.outcome  # so that a repeat adds nothing

    def _deny_waiting(self) -> None:
        """Deny the call that the user has rejected, if there is only one that it can be."""
        waiting = [call for call in self.open_calls() if call.delegate is None]
        if len(waiting) == 1:
            self.end(waiting[0], "denied", "The user rejected it.")

    def _end_starters(self, event: HookEvent) -> None:
        """End the call that started a sub-agent as that sub-agent ended."""
        for agent in self._meant(event):
            if agent.ended and isinstance(call := agent.parent, Call) and not call.ended:
                call.result = event.result
                self.end(call, agent.outcome, event.error)

    def _is_repeat(self, event: HookEvent) -> bool:
        run = self.by_trace.get(self._trace_id) if self._trace_id else self.last_run
        if event.kind == "run_start" and run is not None:
            # Without a turn's id, the same words are a new prompt once anything has come of them.
            is_over = not self._trace_id and (self.seen[run].has_called or run.ended)
            return not is_over and self.seen[run].input in (None, digest(event.input))
        if event.kind == "run_end" and run is not None:
            results = [None, digest(event.result)]
            return run.ended and (event.outcome == "cancelled" or self.seen[run].result in results)
        if event.kind == "call_end" and event.tool is None and event.outcome == "denied":
            return self._call_for(event) is None  # a transcript's word on a call that no hook saw
        if event.kind == "subagent_end":
            results = [self.seen[one].result for one in self._meant(event) if one.ended]
            result = digest(event.result)
            if self._working(event) is None:
                return None in results or result in results
            return result is not None and result in results
        return False

    def _decide(self, event: HookEvent, fault: str | None) -> str | None:
        late = self._delivery.late_us is not None
        guards = (self.calls.can_refuse or bool(fault)) and not late
        fault = fault or (event.unguardable if guards else None)
        call = self.by_call_id.get(clear_text(event.call_id))
        if call is not None:
            calls = [call] if self._is_same_attempt(call, event, guards) else []
        elif self._delivery.host.has_call_ids:
            calls = []
        else:
            calls = self._pairing.same_call_by_other_hooks(event)
        calls = calls or [self.begin_call(event, late=late)]
        refusals = [self._judge(call, event, fault, guards) for call in calls]
        return next(filter(None, refusals), None)

    def _judge(self, call: Call, event: HookEvent, fault: str | None, guards: bool) -> str | None:
        seen = self.seen[call]
        if call.ended or self._delivery.late_us is not None:
            return seen.refusal or GuardrailViolation.refusal if guards else None
        if call.input is UNSET:  # it was read back from a vault that keeps no content
            call.input = event.input
        call.paths = event.paths
        try:
            if fault is not None:
                raise GuardrailViolation(f"{call.name} was not run: {fault}")
            self.calls.admit(call)
        except GuardrailViolation as violation:
            seen.refusal = str(violation)
            self.calls.deny(call, violation)
            self.end(call, "denied")
        return seen.refusal

    def _is_same_attempt(self, call: Call, event: HookEvent, guards: bool) -> bool:
        same_input = self.seen[call].input in (None, digest(event.input))
        if call.name != clear_text(event.tool) or not same_input:
            return False
        if not call.ended:
            return True
        if call.scope is not None and call.scope.ended:  # as when a session is resumed
            return False
        return call.outcome == "denied" or not guards  # nothing gets by a guard unjudged

    def _run(self, event: HookEvent) -> Agent:
        runs = [run for run in self.open_runs() if run.trace_id == self._trace_id]
        return runs[-1] if runs else super()._run(event)

    def _start_agent(
        self, name: str, prompt: Any, parent: Activity | None, agent_id: str | None
    ) -> Agent:
        agent = Agent(name=name, input=prompt, parent=parent, handoff=NO_HANDOFF)
        if parent is None:
            agent.trace_id = self._trace_id or new_id() + self.tag
        self._start(agent, new_id(agent_id or ""))
        return agent

    def _start_call(self, event: HookEvent, parent: Agent, late: bool) -> Call:
        call = Call(name=event.tool, call_id=event.call_id, input=event.input, parent=parent)
        call.counterparty, call.late, call.stoppable = event.counterparty, late, not late
        call.paths = event.paths
        self._start(call, new_id())
        return call

    def _start(self, activity: Agent | Call, span_id: str) -> None:
        activity.service, activity.span_id = self.service, span_id
        if (late_us := self._delivery.late_us) is not None:
            activity.late, activity.started_us = True, late_us
        self._label(activity)
        self.calls.start(activity, span_id)
        self.note_start(activity)

    def note_start(self, activity: Agent | Call) -> None:
        """Remember a run or call that this process or another has started."""
        self.seen[activity] = Seen(digest(activity.input), time.time_ns() // 1000)
        if isinstance(activity, Call):
            if activity.scope is not None:
                self.seen[activity.scope].has_called = True
            if is_made_up(activity.call_id):
                self._pairing.note_rivals(activity)
        elif activity.scope is None:
            if (earlier := self.by_trace.get(activity.trace_id)) is not None:
                activity.history = earlier.history  # one turn, so a guard goes on counting
            self.by_trace[activity.trace_id] = self.last_run = activity

    def end(self, activity: Activity, outcome: Outcome, error: Any = None) -> None:
        if not isinstance(activity, Call) or is_made_up(activity.call_id):
            self.seen[activity].result = digest(activity.result)
        activity.ended_us = self._delivery.late_us
        self._label(activity)
        self.calls.end(activity, outcome, error)

    def _hand_over(self, call: Call) -> None:
        self._label(call)
        super()._hand_over(call)

    def _label(self, activity: Activity) -> None:
        """Say in each record whose it is, for `forget`, even if earlier ones have been erased."""
        activity.conversation_id = self._delivery.session_id
        if self.last_run is not None and tag(activity.conversation_id) != self.tag:  # a sub-agent's
            activity.conversation_id = self.last_run.conversation_id or activity.conversation_id
        if self._redacted:
            activity.redacted = (activity.redacted or {}) | self._redacted
        activity.user_id = self._delivery.user_id or activity.user_id
        said = self._delivery.attributes
        if "mcp_server" in said and not isinstance(activity, Call):
            said = {name: value for name, value in said.items() if name != "mcp_server"}
        activity.attributes = (activity.attributes or {}) | said or None
