"""Turns the starts and ends of agents and calls into records."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from msgspec import UNSET

from otel_witness import locks, process
from otel_witness.log.chain import new_salt
from otel_witness.recording import contents, requests, tokens
from otel_witness.recording.ancestry import WHOSE, inherit, whose
from otel_witness.recording.buffered_writer import BufferedWriter
from otel_witness.recording.contents import closing_payload, handed
from otel_witness.recording.destinations import Destinations
from otel_witness.recording.events import (
    Activity,
    Agent,
    Call,
    Handoff,
    Memory,
    ModelCall,
    ModelTurn,
    next_order,
)
from otel_witness.recording.recent import remember
from otel_witness.recording.resumption import RESUMED_BY, Resumptions
from otel_witness.recording.transcripts import Transcripts
from otel_witness.records.entries import MAX_INPUTS, Entry, RecordRef
from otel_witness.records.payload import Payload, is_whole
from otel_witness.records.schema import Event, Record, attestation, clear_text

MAX_WAITING_HANDOFFS = 10_000

_PRE_TOOL_USE, _POST_TOOL_USE = Event.PRE_TOOL_USE, Event.POST_TOOL_USE

_forked_at = 0


def _after_fork() -> None:
    """Leave the ends of what is open to the parent, since it can end in both processes."""
    global _forked_at
    _forked_at = next_order()


process.on_fork(_after_fork)


class Recorder:
    """A storage fault or a bad value becomes a gap, and is never raised."""

    def __init__(self, destinations: Destinations) -> None:
        self.destinations, self.settings = destinations, destinations.settings
        self.encode = contents.Encoder(self.settings).encode
        self._keeps_content = self.settings.record_content
        self._redacts = self.settings.redact is not None
        self.transcripts = Transcripts(self.settings)
        self.resumptions: Resumptions | None = None
        """Set where calls are recorded as they happen, and their users are kept."""
        self._handoffs: dict[tuple[Hashable, str | None], Handoff] = {}
        self._made_by: dict[Hashable, int] = {}
        """By a model call and the id of a call that it asked for, the order of the call's agent."""

    def writer_of(self, activity: Activity, agent: str | None = None) -> BufferedWriter:
        """Return the writer of an activity's records, which its service or `agent` decides."""
        if (writer := self.destinations.writers.get(activity.log)) is None:
            writer = self.destinations.choose(activity.service, agent)
            activity.log = writer.name
        return writer

    def start_agent(self, agent: Agent) -> None:
        agent.name = clear_text(agent.name)
        payload = self.place(agent)
        agent.trace_id = agent.trace_id or new_salt().hex()  # a run with no span needs one too
        writer = self.writer_of(agent, _named(agent))
        parent = agent.parent
        if not agent.hooked and agent.scope is not None:
            requests.note_handoff(agent.scope, agent.name)
        if isinstance(parent, Call):
            parent.delegate = agent
            if parent.delegates and parent.agent and not parent.ended:
                parent.counterparty = agent.name
                agent.handoff = self.send_handoff(parent, agent.name, parent.input)
            elif parent.counterparty and not parent.ended and parent.counterparty == agent.name:
                self._send_for(parent)
        if agent.input is not UNSET:
            agent.input_recorded = True
            payload["prompt"] = agent.input
        event = Event.USER_PROMPT_SUBMIT if agent.scope is None else Event.SUBAGENT_START
        record = _about(agent, event, agent.name, agent.started_us)
        if agent.scope is None:
            record.process = self.destinations.process.id
        entry = Entry(record, self.encode(writer, payload, agent), None, _parent_of(agent))
        agent.ref = entry.ref
        writer.write(entry)
        handoff = agent.handoff or self._handoffs.pop((agent.trace_id, agent.name), None)
        if isinstance(handoff, str):
            handoff = self._redeem(agent, writer, handoff)
        if handoff is not None:
            self.receive_handoff(agent, handoff)

    def begin(self, agent: Agent, trace_id: str | None = None) -> None:
        """Start an agent that has been waiting for its span, unless another thread just has."""
        if agent.ref is None or agent.ref.origin is None:
            locks.atomically(self._begin_once, agent, trace_id)
            self.writer_of(agent).catch_up()

    def _begin_once(self, agent: Agent, trace_id: str | None) -> None:
        if agent.ref is None:
            agent.trace_id = agent.trace_id or trace_id
            self.start_agent(agent)

    @staticmethod
    def may_end(activity: Activity) -> bool:
        return not activity.ended and activity.ref is not None and activity.order > _forked_at

    def end_agent(self, agent: Agent) -> None:
        if not self.may_end(agent):
            return
        writer, inputs = self.writer_of(agent), None
        if agent.counterparty:
            self.send_handoff(agent, agent.counterparty, UNSET)
            requests.note_handoff(agent, agent.counterparty)
        payload = closing_payload(agent, "prompt")
        record = _about(agent, Event.SUBAGENT_STOP, agent.name, agent.ended_us)
        record.outcome = agent.outcome
        if agent.scope is None:
            record.kind, record.event, record.tier = "decision", Event.STOP, "minimal"
            record.capture = "after" if agent.late else "before"
            inputs = _inputs(agent)
        unseen = requests.unseen(agent, self._made_by)
        if unseen and not requests.is_left_to_workflow(agent):
            record.unseen = [clear_text(request.tool) or "" for request in unseen]
            payload["unseen_calls"] = [
                {"tool": r.tool, "call_id": r.call_id, "arguments": r.arguments or None}
                for r in unseen
            ]
        if unseen and agent.scope is not None:
            for request in unseen:
                request.agent = request.agent or _named(agent)
            agent.scope.unseen = (agent.scope.unseen + unseen)[: requests.MAX_UNSEEN]
        encoded = self.encode(writer, payload, agent)
        writer.write(Entry(record, encoded, None, agent.ref, agent.ref, inputs))
        agent.ended = True
        agent.input = agent.result = UNSET
        agent.requests, agent.unseen, agent.transcripts = [], [], None

    def start_call(self, call: Call) -> None:
        payload = self.place(call)
        scope = call.scope
        call.name = clear_text(call.name)
        if call.call_id is not None:
            call.call_id = clear_text(call.call_id)
        if scope is not None and scope.unseen and (asked := requests.match_from_ended(scope, call)):
            call.agent = call.agent or (asked.agent if scope.workflow else None)
            call.reasoning, call.model_call = call.reasoning or asked.reasoning, asked.model_call
        if call.agent is not None:
            call.agent = clear_text(call.agent)
        elif scope is not None and not scope.workflow:
            call.agent = scope.name
        writer, inputs = self.destinations.choose(call.service, call.agent), None
        call.log = writer.name
        bound = call.input_recorded = call.input is not UNSET
        if bound:
            payload["arguments"] = call.input
            if call.paths is not None:
                payload["paths"] = call.paths
        if scope is not None:
            if scope.requests and (request := requests.match(scope, call)):
                call.reasoning = call.reasoning or request.reasoning
                call.model_call = call.model_call or request.model_call
                if not bound and call.call_id and request.call_id and request.arguments:
                    payload["requested_arguments"] = request.arguments
            if call.model_call and call.call_id and not call.hooked:
                remember(self._made_by, (call.model_call, call.call_id), scope.order)
            inputs = _inputs(scope)
        if call.call_id and self.resumptions and self.resumptions.may_resume(call):
            link = self.resumptions.resume(call, partial(self.encode, writer, activity=call))
            payload = whose(call) | link | {k: v for k, v in payload.items() if k not in WHOSE}
        record = Record(
            -1, "", 0, "decision", _PRE_TOOL_USE, call.agent, call.name, call.call_id,
            call.trace_id, call.span_id, "before", bound and self._keeps_content, "minimal",
        )  # fmt: skip
        if call.server is not None or call.model_call is not None:
            record.server, record.model_call = call.server, call.model_call
        if scope is None:
            record.process = self.destinations.process.id
        if call.late:
            record.capture, record.span_time_us = "after", call.started_us
        elif call.requested:
            record.requested = True
        if call.reasoning or call.rejected_alternatives:
            self._explain(call, record, payload)
        encoded = call.recorded = self.encode(writer, payload, call)
        if call.incomplete and bound and contents.adds_arguments(encoded, call.input):
            record.arguments_bound = False
        if (self._redacts or call.redacted) and bound and self._keeps_content:
            record.arguments_bound = is_whole(encoded, "arguments")
            if not record.arguments_bound:
                call.recorded = contents.unredacted(call.input)
        ref = call.ref = call.newest = RecordRef()
        parent = None if call.parent is None else call.parent.ref
        writer.write(Entry(record, encoded, None, parent, None, inputs, None, ref))

    def note_arguments(self, call: Call, arguments: Any, *, is_all: bool = False) -> None:
        """Record the arguments that a call's body will get, unless they are recorded.

        With `is_all` the body gets no others, so that a missing one is recorded too.
        """
        keeps = self.settings.record_content
        if keeps and contents.adds_arguments(call.recorded, arguments, is_all=is_all):
            record = attestation(Event.TOOL_ARGUMENTS)
            call.recorded = self.attest(call, record, {"arguments": arguments})
            if self.settings.redact is not None:
                call.recorded = contents.unredacted(arguments)

    def note_reasons(self, request: Call, call: Call) -> None:
        """Record the program's own reasons for a call whose decision is the model's request."""
        given = {"reasoning": call.reasoning, "rejected_alternatives": call.rejected_alternatives}
        if self.settings.record_content and (reasons := {n: v for n, v in given.items() if v}):
            arguments = request.input if call.input is UNSET else call.input
            self.attest(
                request, attestation(Event.TOOL_ARGUMENTS), {"arguments": arguments} | reasons
            )

    def _explain(self, call: Call, record: Record, payload: Payload) -> None:
        """Add the reasons for a call. The tier stays minimal when the vault will not hold them."""
        if call.rejected_alternatives:
            payload["rejected_alternatives"] = call.rejected_alternatives
        if call.reasoning:
            payload["reasoning"] = call.reasoning
            if self.settings.record_content:
                record.tier = "full" if call.rejected_alternatives else "partial"

    def end_call(self, call: Call) -> None:
        if call.ended or call.ref is None or call.order < _forked_at:
            return
        writer = self.writer_of(call)
        if call.resumption is not None and (approval := Resumptions.approval(call)):
            self.attest(call, *approval)
        if call.counterparty and call.outcome == "ok":
            self._send_for(call)
        record = Record(
            -1, "", 0, "attestation", _POST_TOOL_USE, call.agent, call.name, call.call_id,
            call.trace_id, call.span_id, None, None, None, call.outcome,
        )  # fmt: skip
        if call.server is not None:
            record.server = call.server
        if call.late:
            record.span_time_us = call.ended_us
        payload = closing_payload(call, "arguments")
        if call.resumed_by is not None and call.call_id and self.settings.server is not None:
            payload[RESUMED_BY] = call.resumed_by
        entry = Entry(record, self.encode(writer, payload, call), call.ref, None, call.ref)
        if call.scope is not None:
            note_result(call.scope, entry.ref)
        if call.model_call is not None and not call.incomplete:
            self.transcripts.note_result(call)
        writer.write(entry)
        call.ended, call.recorded = True, b"{}"
        if (call.resumption is not None or call.outcome == "deferred") and self.resumptions:
            self.resumptions.ended(call, entry.ref, writer)
        call.input = call.result = UNSET
        call.error = call.reasoning = call.delegate = call.handoff = None

    def resume(self, activity: Agent | Call, opening: RecordRef) -> None:
        """Take up what another process started with the record `opening`. This writes nothing."""
        self.place(activity)
        self.writer_of(activity, activity.agent if isinstance(activity, Call) else _named(activity))
        activity.ref = opening

    def attest(self, call: Call, record: Record, payload: Payload) -> bytes:
        """Write an attestation about a call, such as an evaluation, and return its payload."""
        writer = self.writer_of(call)
        record.agent, record.tool, record.call_id = call.agent, call.name, call.call_id
        record.trace_id, record.span_id, record.server = call.trace_id, call.span_id, call.server
        entry = Entry(record, self.encode(writer, whose(call) | payload, call), call.ref)
        if record.outcome is not None:  # a call has one outcome, so this is only its child
            entry.decision, entry.parent = None, call.ref
        call.newest = entry.ref
        writer.write(entry)
        return entry.payload

    def memory(self, operation: Memory) -> None:
        """Record a memory operation that has ended."""
        self.place(operation)
        agent = clear_text(operation.agent) or _named(operation.scope)
        writer = self.writer_of(operation, agent)
        payload = closing_payload(operation, "arguments")
        if operation.store is not None:
            payload["store"] = operation.store
        record = _about(operation, Event.MEMORY, agent, operation.ended_us)
        record.operation, record.outcome = clear_text(operation.name), operation.outcome
        parent = _parent_of(operation)
        writer.write(Entry(record, self.encode(writer, payload, operation), None, parent))

    def model_call(self, call: ModelCall, identifier: str) -> None:
        """Record a model call that has been placed and has ended."""
        agent = clear_text(call.agent) or _named(call.scope)
        writer = self.writer_of(call, agent)
        record = _about(call, Event.MODEL_CALL, agent, call.ended_us)
        record.model = clear_text(call.response_model or call.name)
        record.provider, record.outcome = clear_text(call.provider), call.outcome
        record.model_call = identifier
        with self.transcripts.adding(call, identifier, writer) as messages:
            payload = self.encode(writer, contents.of_model_call(call) | messages, call)
            writer.write(Entry(record, payload, None, _parent_of(call)))

    def model_turn(self, within: Activity, turn: ModelTurn) -> None:
        agent = within if isinstance(within, Agent) else within.scope
        if agent is not None and not agent.ended and (turn.hooked or not agent.reports_turns):
            requests.note_turn(agent, turn)

    def send_handoff(
        self, sender: Agent | Call, target: str | None, state: Any, secret: bytes | None = None
    ) -> Handoff:
        """Record the sending side. The other follows when `target` starts in the same trace.

        If it starts elsewhere, give the result to its Agent as `handoff`. With a `secret`, the
        result has a token for an agent in another process.
        """
        call = sender if isinstance(sender, Call) else None
        name = call.agent if call else sender.name
        writer = self.writer_of(sender, name)
        target = clear_text(target)
        encoded = self.encode(writer, handed(sender, name, target, state, secret), sender)
        handoff = Handoff(name, target, new_salt(), encoded, call.call_id if call else None)
        record = _about(sender, Event.HANDOFF_SENT, name, sender.started_us)
        record.counterparty, record.call_id = target, handoff.call_id
        if secret is not None:
            handoff.token = tokens.write_token(secret, name)
            record.binding = handoff.binding = self._binding(secret, state, encoded)
        if call is not None:
            record.tool, call.handoff = call.name, handoff
        entry = Entry(record, encoded, None, sender.ref, salt=handoff.salt)
        if call is not None and call.order > _forked_at:  # else it may have ended elsewhere
            entry.decision, entry.parent = call.ref, None
        writer.write(entry)
        self._handoffs[sender.trace_id, target] = handoff
        if len(self._handoffs) > MAX_WAITING_HANDOFFS:
            self._handoffs.pop(next(iter(self._handoffs)), None)
        return handoff

    def receive_handoff(self, agent: Agent, handoff: Handoff) -> None:
        if agent.ref is None or handoff.received:
            return
        handoff.received = True
        self._handoffs.pop((agent.trace_id, agent.name), None)
        record = _about(agent, Event.HANDOFF_RECEIVED, agent.name, agent.started_us)
        record.counterparty, record.call_id = handoff.sender, handoff.call_id
        record.binding = handoff.binding
        entry = Entry(record, handoff.payload, None, agent.ref, salt=handoff.salt)
        self.writer_of(agent).write(entry)

    def _redeem(self, agent: Agent, writer: BufferedWriter, token: str) -> Handoff:
        """Turn a token into a handoff. For a malformed one, `bind` will find no sender."""
        secret, sender = tokens.read_token(token)
        payload = handed(agent, sender, agent.name, agent.input, secret)
        handoff = Handoff(sender, agent.name, new_salt(), self.encode(writer, payload, agent))
        if secret is not None:
            handoff.binding = self._binding(secret, agent.input, handoff.payload)
        return handoff

    def _binding(self, secret: bytes, state: Any, encoded: bytes) -> str:
        """Return a binding. It leaves out a redacted state, or guesses could be tested on it."""
        is_hidden = self.settings.redact is not None and not is_whole(encoded, "state")
        return tokens.binding(secret, UNSET if is_hidden else state)

    def _send_for(self, call: Call) -> None:
        """Record a call's handoff once: when its target starts inside it, or when it succeeds."""
        if call.handoff is None:
            handoff = self.send_handoff(call, call.counterparty, call.input)
            delegate = call.delegate
            if delegate is not None and delegate.ended and delegate.name == handoff.target:
                self.receive_handoff(delegate, handoff)

    def place(self, activity: Activity) -> Payload:
        """Put an activity under its parent. Returns the start of its payload."""
        parent = activity.parent
        if parent is not None:
            if type(parent) is Agent and (
                # Another thread may be beginning it just now, unless it is from a finished span.
                parent.ref is None
                or (parent.ref.origin is None and (parent.hooked or not parent.late))
            ):
                self.begin(parent, activity.trace_id)
            inherit(activity, parent)
        activity.order = next_order()
        return whose(activity)


def note_result(agent: Agent, outcome: RecordRef) -> None:
    """Count an outcome among the inputs of an agent's later decisions."""
    agent.results.append(outcome)
    del agent.results[:-MAX_INPUTS]


def _parent_of(activity: Activity) -> RecordRef | None:
    return None if activity.parent is None else activity.parent.ref


def _inputs(agent: Agent) -> list[RecordRef] | None:
    return None if agent.ref is None else [agent.ref, *agent.results]


def _named(agent: Agent | None) -> str | None:
    return None if agent is None or agent.workflow else agent.name


def _about(activity: Activity, event: str, agent: str | None, span_time: int | None) -> Record:
    record = attestation(event, agent=agent, trace_id=activity.trace_id, span_id=activity.span_id)
    if activity.late:
        record.span_time_us = span_time
    return record
