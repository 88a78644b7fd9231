"""Reads back what other processes, past or present, have recorded of a session."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from msgspec import UNSET

from otel_witness.log.layout import family_name, folder_name, journals_in
from otel_witness.log.reader import LogReader
from otel_witness.log.stored_keys import writer_signers
from otel_witness.query.calls import RecordKey, key_above
from otel_witness.query.cursor import Cursor, follow
from otel_witness.query.records import Reader, Row
from otel_witness.recording.events import Activity, Agent, Call, Handoff
from otel_witness.recording.recorder import note_result
from otel_witness.records import search
from otel_witness.records.entries import RecordRef
from otel_witness.records.schema import ENDS, SALT_SIZE, STARTS, Event, Record
from otel_witness.runtime import Runtime
from otel_witness.sources.coding_agents.failures import is_owed
from otel_witness.sources.coding_agents.hook_session import HookSession
from otel_witness.sources.coding_agents.hosts import delegate_of, started_agent
from otel_witness.sources.coding_agents.session import digest
from otel_witness.sources.coding_agents.tags import AGENT_TAG, is_made_up


class Restorer:
    """Each `catch_up` reads only what is new, and passes over what the session already has."""

    def __init__(self, runtime: Runtime, session: HookSession) -> None:
        self._runtime, self._session, self._cursor = runtime, session, Cursor()
        self._opened: dict[RecordKey, Activity] = {}
        session.has_lost_since = self._has_lost_since

    @contextmanager
    def _readers(self) -> Iterator[list[Reader]]:
        settings, family = self._runtime.settings, folder_name(self._session.service)
        signers = writer_signers(settings.store, settings.key)
        with ExitStack() as reading:
            readers = [
                reading.enter_context(closing(Reader(LogReader.of(one), signers)))
                for one in journals_in(settings.store)
                if settings.per_agent or family_name(one.name) == family
            ]
            yield [reader for reader in readers if reader.payloads is not None]  # not other keys'

    def ends(self) -> dict[str, int]:
        """Return, by origin, a place in each journal that no later record comes before."""
        with self._readers() as readers:
            return {reader.origin: reader.signed for reader in readers}

    def catch_up(self, since: float = 0, start: dict[str, int] | None = None) -> None:
        """Read the session's new records, but none before the time `since` or the `ends` given."""
        session, self._cursor.seqs = self._session, (start or {}) | self._cursor.seqs
        known = {activity.span_id: activity for activity in session.seen}
        with self._readers() as own:
            for row in follow(own, self._cursor, search.trace_ending(session.tag), since):
                session.heard_us = max(session.heard_us, row.record.time_us)
                if (record := row.record).event in STARTS:
                    activity = known.get(record.span_id) or self._start(row)
                    known[record.span_id] = self._opened[row.origin, record.seq] = activity
                else:
                    self._take(row)

    def _has_lost_since(self, time_us: int) -> bool:
        """Return whether the service has a later gap, or a loss that is yet to become one."""
        if is_owed([self._runtime.settings.home], self._session.service):
            return True
        with self._readers() as own:
            gaps = follow(own, Cursor(), search.events(Event.GAP), time_us / 1e6 - 1)
            return any(row.record.time_us >= time_us for row in gaps)

    def _take(self, row: Row) -> None:
        session, record = self._session, row.record
        activity = session.calls.open.get(record.span_id)
        if record.event == Event.HANDOFF_RECEIVED and record.call_id in session.by_call_id:
            starter = session.starters[_agent_id(record)] = session.by_call_id[record.call_id]
            if starter in session.handoffs:
                session.handoffs[starter].received = True
        elif activity is not None and record.event in ENDS:
            self._end(activity, row)
        elif not isinstance(activity, Call):
            return
        elif record.event in (Event.EVALUATION, Event.APPROVAL):
            self._tell_guard(activity, row)
        elif record.event == Event.HANDOFF_SENT and activity.handoff is None and row.salted:
            salt, payload = row.salted[:SALT_SIZE], row.salted[SALT_SIZE:]
            handoff = Handoff(record.agent, record.counterparty, salt, payload, record.call_id)
            session.handoffs[activity] = activity.handoff = handoff

    def _start(self, row: Row) -> Activity:
        session, record = self._session, row.record
        if record.event != Event.PRE_TOOL_USE:
            agent = Agent(name=record.agent, input=_whole(row, "prompt"), input_recorded=True)
            self._resume(agent, row)
            if agent.scope is not None:
                session.subagents[_agent_id(record)] = agent
            if isinstance(agent.parent, Call):
                agent.parent.delegate, session.starters[_agent_id(record)] = agent, agent.parent
            return agent
        arguments = _content(row, "arguments")
        call = Call(name=record.tool, agent=record.agent, call_id=record.call_id)
        call.input, call.paths = _whole(row, "arguments"), (row.payload or {}).get("paths")
        call.input_recorded, call.late = bool(record.arguments_bound), record.capture == "after"
        call.counterparty = delegate_of(record.tool, arguments)
        self._resume(call, row)
        if call.call_id is not None:
            session.by_call_id[call.call_id] = call
        self._tell_guard(call, row)
        return call

    def _end(self, activity: Activity, row: Row) -> None:
        session = self._session
        activity.ended, activity.outcome = True, row.record.outcome or "unknown"
        session.calls.release(activity.key)
        if not isinstance(activity, Call) or is_made_up(activity.call_id):
            session.seen[activity].result = digest(_whole(row, "result"))
        if isinstance(activity, Call):
            if activity.scope is not None:
                note_result(activity.scope, RecordRef(row.journal, row.origin, row.record.seq))
            if activity.handoff and (agent_id := started_agent(_content(row, "result"))):
                session.note_started(activity, agent_id)
            self._tell_guard(activity, row)
        activity.input = activity.result = UNSET

    def _resume(self, activity: Agent | Call, row: Row) -> None:
        record, payload = row.record, row.payload or {}
        activity.service, activity.trace_id = self._session.service, record.trace_id
        activity.key = activity.span_id = record.span_id
        activity.user_id, activity.attributes = payload.get("user_id"), payload.get("attributes")
        activity.conversation_id = payload.get("conversation_id")
        if record.event != Event.USER_PROMPT_SUBMIT:
            activity.parent = self._opened.get(key_above(row)) or self._parent_elsewhere(record)
        self._runtime.recorder.resume(activity, RecordRef(row.journal, row.origin, record.seq))
        self._session.calls.track(activity.key, activity)
        self._session.note_start(activity)
        self._session.seen[activity].recorded_us = record.time_us

    def _parent_elsewhere(self, record: Record) -> Agent | None:
        """Find a parent in another journal, as after a rotation, to which a record has no link."""
        if record.event == Event.PRE_TOOL_USE:
            for agent in reversed(self._session.open_agents()):
                if (agent.name, agent.trace_id) == (record.agent, record.trace_id):
                    return agent
        return self._session.by_trace.get(record.trace_id)

    def _tell_guard(self, call: Call, row: Row) -> None:
        if self._runtime.guard is not None and self._runtime.guard.engine is not None:
            from otel_witness.sources.coding_agents.restore_counters import remember

            remember(self._runtime, call, row)


def _agent_id(record: Record) -> str:
    return (record.span_id or "")[:AGENT_TAG]


def _whole(row: Row, name: str) -> Any:
    """Return a member unless it was redacted: a hook's own event is then judged and compared."""
    return UNSET if name in (row.payload or {}).get("redacted", ()) else _content(row, name)


def _content(row: Row, name: str) -> Any:
    return (row.payload or {}).get(name, UNSET)
