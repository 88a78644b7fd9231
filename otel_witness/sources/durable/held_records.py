"""Holds a workflow's records until its engine says whether the code that made them was a replay.

Nothing here touches a disk or starts a thread. Each run and call has an id made from its turn in
the workflow, so one that is replayed finds the opening record that it was given the first time.
"""

from collections.abc import Iterator
from hashlib import sha256
from itertools import count
from typing import Any, cast

from otel_witness.recording.destinations import Destinations
from otel_witness.recording.events import Activity, Agent, Call
from otel_witness.recording.recorder import Recorder
from otel_witness.records.entries import Entry, RecordRef, gap
from otel_witness.records.payload import Payload
from otel_witness.records.schema import Event, Record
from otel_witness.runtime import Runtime
from otel_witness.sources.durable import known_runs
from otel_witness.sources.durable.known_runs import LastingId

Held = tuple[str | None, Entry]
"""A record, with the agent whose journal it belongs in."""


def store(runtime: Runtime, held: Held) -> None:
    runtime.recorder.destinations.choose(runtime.service, held[0]).write(held[1])


def join_trace(activity: Activity) -> None:
    """Prefer the run's trace to that of the current span, which may be new in each replay."""
    if activity.parent is not None:
        activity.trace_id = activity.parent.trace_id or activity.trace_id


class _Holder:
    """Takes the part of a BufferedWriter, and has nothing to wait for."""

    name, waiting, losses, is_strict = "", (), 0, False

    def __init__(self, recorder: "HoldingRecorder", agent: str | None) -> None:
        self._recorder, self._agent, self.max_payload = recorder, agent, recorder.max_payload

    def write(self, entry: Entry) -> None:
        self._recorder.hold((self._agent, entry))

    def lose(self, reason: str, count: int = 1) -> None:
        self.write(gap(reason, count))

    def catch_up(self) -> None:
        pass

    def is_signer_in_doubt(self) -> bool:
        return False

    def wait(self, decision: object = None) -> None:
        pass

    async def wait_async(self, decision: object = None) -> None:
        pass


class _Holders:
    """Takes the part of Destinations."""

    remote = None

    def __init__(self, recorder: "HoldingRecorder", runtime: Runtime) -> None:
        self._recorder, self.settings, self.process = recorder, runtime.settings, runtime.process

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def choose(self, service: str | None, agent: str | None = None) -> _Holder:
        return _Holder(self._recorder, agent)


class HoldingRecorder(Recorder):
    """A call's decision is held apart, until it is known whether the engine runs its body."""

    def __init__(self, runtime: Runtime, workflow_id: str) -> None:
        super().__init__(cast(Destinations, _Holders(self, runtime)))
        self._workflow_id, self._runs, self._calls = workflow_id, count(), count()
        self._held: list[Held] = []
        self._undecided: dict[RecordRef | None, Held] = {}
        self._openers: dict[RecordRef | None, Activity] = {}
        """The open runs and calls, by the record with which this pass opened each."""
        self._handed_over: set[Call] = set()
        self._real, self.max_payload = runtime.recorder, runtime.recorder.destinations.max_payload

    def writer_of(self, activity: Activity, agent: str | None = None) -> Any:
        if activity.log:  # an ordinary call, which the real recorder has started
            return self._real.writer_of(activity)
        if isinstance(activity, Call):
            agent = activity.agent
        elif isinstance(activity, Agent):
            agent = None if activity.workflow else activity.name
        return self.destinations.choose(None, agent)

    def hold(self, held: Held) -> None:
        """Add a record, after the decision of any call that it shows to have run here."""
        entry = held[1]
        if entry.record.event == Event.PRE_TOOL_USE:
            entry.ref.overdue = True  # it is stored only once this code has gone on
            self._undecided[entry.ref] = held
        else:
            self._decide(entry.decision or entry.parent)
            self._held.append(held)

    def _decide(self, ref: RecordRef | None) -> None:
        if (held := self._undecided.pop(ref, None)) is not None:
            self._decide(held[1].parent)
            self._held.append(held)

    def start_agent(self, agent: Agent) -> None:
        run_id = f"{self._workflow_id}.{next(self._runs)}"
        digest = sha256(run_id.encode(errors="replace")).hexdigest()
        agent.key, agent.span_id = LastingId(digest[:32]), digest[32:48]
        parent = agent.parent
        known = self._recall(
            agent, parent if parent is None or isinstance(parent, Agent) else parent.scope
        )
        join_trace(agent)
        agent.trace_id = known.trace_id = known.trace_id or agent.trace_id or digest[:32]
        agent.results = known.results
        super().start_agent(agent)
        known.user_id, known.conversation_id = agent.user_id, agent.conversation_id
        known.attributes = agent.attributes
        self._openers[agent.ref] = agent

    def _recall(self, agent: Agent, scope: Agent | None) -> Agent:
        outer = scope and self._recall(scope, scope.scope)
        return known_runs.recall(known_runs.id_of(agent), agent.name, agent.workflow, outer)

    def start_call(self, call: Call) -> None:
        call.key = LastingId(f"{self._workflow_id}.call.{next(self._calls)}")
        super().start_call(call)
        self._openers[call.ref] = call

    def hand_over(self, call: Call) -> None:
        """Record nothing of a call, since each run of its body will be recorded where that is."""
        if self.is_undecided(call):
            self.withdraw(call)
            self._handed_over.add(call)

    def withdraw(self, call: Call) -> None:
        """Drop the decision of a call that is undecided."""
        del self._undecided[call.ref], self._openers[call.ref]

    def is_undecided(self, call: Call) -> bool:
        return call.ref in self._undecided

    def is_handed_over(self, call: Call) -> bool:
        return call in self._handed_over

    def note_arguments(self, call: Call, arguments: Any, *, is_all: bool = False) -> None:
        if not self.is_undecided(call):  # else this would be taken to decide it
            super().note_arguments(call, arguments, is_all=is_all)

    def attest(self, call: Call, record: Record, payload: Payload) -> bytes:
        return call.recorded if call in self._handed_over else super().attest(call, record, payload)

    def end_call(self, call: Call) -> None:
        if call in self._handed_over:
            self._handed_over.remove(call)
            call.ended = True
        super().end_call(call)

    def take(self) -> list[Held]:
        """Return what is held, to be stored. An opening that is stored already is left out."""
        taken, self._held = self._held, []
        earlier: dict[RecordRef | None, RecordRef | None] = {}
        for _, entry in taken:
            if (opener := self._openers.pop(entry.ref, None)) is not None:
                known = self._known(opener)
                if known_runs.is_linked(known):
                    earlier[entry.ref] = opener.ref = known.ref
                else:
                    known.ref = entry.ref
                self._openers[opener.ref] = opener
            entry.parent = earlier.get(entry.parent, entry.parent)
            entry.decision = earlier.get(entry.decision, entry.decision)
            entry.closes = earlier.get(entry.closes, entry.closes)
            if (closed := self._openers.pop(entry.closes, None)) is not None:
                known_runs.forget(closed.key.text)
        return [held for held in taken if held[1].ref not in earlier]

    def discard(self) -> None:
        """Drop what is held, as a replay made it. What is still open takes its first opening."""
        dropped, self._held = self._held, []
        for held in dropped:
            if (opener := self._openers.pop(held[1].ref, None)) is None:
                self._openers.pop(held[1].closes, None)
                continue
            known = self._known(opener)
            if isinstance(opener, Agent) or known_runs.is_linked(known):
                opener.ref = known.ref
            else:  # an outcome needs a decision that it can name
                self._undecided[opener.ref] = held
            self._openers[opener.ref] = opener

    def _known(self, opener: Activity) -> Agent:
        if isinstance(opener, Agent):
            return self._recall(opener, opener.scope)
        return known_runs.recall(opener.key.text, None, False, None)
