"""Puts records together into the calls and the agents' runs that they are about."""

from typing import Any

from msgspec import UNSET, Struct

from otel_witness.query.records import Row
from otel_witness.recording.recent import remember
from otel_witness.records.schema import ENDS, STARTS, Event, Record

_AGENT_ENDS = ENDS - {Event.POST_TOOL_USE}
_OWN_PARENT = _AGENT_ENDS | {Event.LATE_RESULT}
_AWAITED = 1000
"""So many that ended other than well are kept, in case a result or a span of theirs comes late."""

RecordKey = tuple[str, int | None]
"""The origin of a journal, and a seq in it."""


def start_of(record: Record) -> int | None:
    """Give the seq that started the call or agent which this record adds to or ends."""
    if record.decision is None and record.event in _OWN_PARENT:
        return record.parent
    return record.decision


def above(record: Record) -> int | None:
    """Give the seq of the record that this one stands under in a tree."""
    return record.parent if record.decision is None else record.decision


def key_above(row: Row) -> RecordKey:
    return row.record.decision_origin or row.origin, above(row.record)


def key_of(row: Row) -> RecordKey:
    return row.origin, row.record.seq


class View(Struct, eq=False, weakref=True):
    """One call, or one run of an agent, as far as its records have been read."""

    start: Row
    rows: list[Row]
    """Its own records in order, from `start` on, without those of anything inside it."""
    parent: "View | None" = None
    end: Row | None = None

    @property
    def is_call(self) -> bool:
        return self.start.record.event == Event.PRE_TOOL_USE

    @property
    def outcome(self) -> str | None:
        return None if self.end is None else self.end.record.outcome

    @property
    def tool(self) -> str | None:
        return self.start.record.tool or (self.end.record.tool if self.end else None)

    @property
    def arguments(self) -> Any:
        """What the body got, or UNSET. Changed arguments that are erased are not known."""
        return (self.with_arguments().payload or {}).get("arguments", UNSET)

    def with_arguments(self) -> Row:
        """Give the row that has the body's arguments, if any has."""
        holder = self.start
        for row in self.rows:
            if row.record.event == Event.TOOL_ARGUMENTS:
                holder = row
        if holder is self.start and self.end and "arguments" not in (holder.payload or ()):
            return self.end
        return holder


class Views:
    """Builds views from rows that come in order. It keeps only those that can still grow."""

    def __init__(self) -> None:
        self._open: dict[RecordKey, View] = {}
        self._awaited: dict[RecordKey, View] = {}
        self._runs: dict[str | None, View] = {}
        self._agents: dict[tuple[str | None, ...], RecordKey] = {}

    def around(self, row: Row) -> View | None:
        """Give the call or agent that a row which is yet to be added stands under."""
        return self._open.get(key := key_above(row)) or self._awaited.get(key)

    def add(self, row: Row) -> View | None:
        """Add a row to the call or agent that it starts, adds to or ends, and return that."""
        record = row.record
        if record.event in STARTS:
            return self._start(row)
        key: RecordKey | None = None
        if (seq := start_of(record)) is not None:
            key = record.decision_origin or row.origin, seq
        elif record.event in _AGENT_ENDS:  # it cannot name a start in an earlier journal
            key = self._agents.get(_agent_of(record))
        if key is None or (view := self._open.get(key) or self._awaited.get(key)) is None:
            return None
        view.rows.append(row)
        if view.end is not None:
            del self._awaited[key]
        elif record.event in ENDS:
            view.end, first = row, view.start.record
            del self._open[key]
            if first.event != Event.PRE_TOOL_USE:
                self._agents.pop(_agent_of(first), None)
                if self._runs.get(first.trace_id) is view:
                    del self._runs[first.trace_id]
            if record.outcome != "ok" and (record.outcome != "denied" or not view.is_call):
                remember(self._awaited, key, view, _AWAITED)
        return view

    def _start(self, row: Row) -> View:
        record = row.record
        key = row.origin, record.seq
        parent = self._open.get((row.origin, record.parent))
        if parent is None and record.event == Event.SUBAGENT_START:
            # With a journal for each agent, only the trace links an agent to its run.
            parent = self._runs.get(record.trace_id)
        view = self._open[key] = View(row, [row], parent)
        if record.event != Event.PRE_TOOL_USE:
            self._agents[_agent_of(record)] = key
            if parent is None:
                self._runs[record.trace_id] = view
        return view


def _agent_of(record: Record) -> tuple[str | None, ...]:
    return record.trace_id, record.span_id, record.agent
