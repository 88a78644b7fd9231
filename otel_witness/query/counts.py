"""Counts calls, errors, refusals and gaps as the HTML report does: each once, where it happened."""

from collections import deque
from collections.abc import Container, Hashable, Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from otel_witness.errors import UsageError
from otel_witness.query.calls import RecordKey, View, Views, key_of
from otel_witness.query.cursor import in_order
from otel_witness.query.duplicates import MAX_WAIT_US, Replicas, proxied_calls, span_of
from otel_witness.query.filters import Filter, rules_of
from otel_witness.query.journals import Query
from otel_witness.query.records import Reader, Row
from otel_witness.recording.recent import remember
from otel_witness.records.schema import ENDS, STARTS, Event
from otel_witness.records.times import microseconds

_HANDOFFS = Event.HANDOFF_SENT, Event.HANDOFF_RECEIVED
_FAILURES = "error", "denied"
_UNDECIDED = 20_000
"""A later row can still change how so many of the newest failures, and verdicts, count."""


class Calls(Struct):
    calls: int = 0
    errors: int = 0
    denied: int = 0


class Totals(Calls):
    """The counts of a period. Failures include those of agents, and not those of model calls."""

    gaps: int = 0


class Matches(Struct):
    """The calls that a rule matched. Those that it only observed are neither blocked nor asked."""

    calls: int = 0
    blocked: int = 0
    asked: int = 0


class Counts(Struct):
    total: Totals = msgspec.field(default_factory=Totals)
    buckets: dict[int, Totals] = {}
    """By the start of each bucket in microseconds since 1970, oldest first. None is empty."""
    tools: dict[str, Calls] = {}
    """Most calls first, as in `rules` and `models`."""
    rules: dict[str, Matches] = {}
    models: dict[str, Calls] = {}
    hidden_rules: int = 0
    """How many verdicts name their rule in content that is erased or not at hand."""


def count(
    query: Query,
    since: datetime | None = None,
    until: datetime | None = None,
    *,
    bucket: timedelta = timedelta(hours=1),
    journals: Container[str] | None = None,
) -> Counts:
    """Count the records of a period, in all of a query's journals or in those with these names.

    A call is in the bucket in which it began, and a failure in that in which it ended.
    """
    if (bucket_us := bucket // timedelta(microseconds=1)) <= 0:
        raise UsageError("a bucket must be longer than nothing")
    readers = [one for one in query.readers if journals is None or one.evidence.name in journals]
    counting = _Counting(readers, bucket_us, microseconds(since) or 0)
    for row in in_order(reader.rows(Filter(since=since, until=until)) for reader in readers):
        counting.add(row)
    counting.add_failures(keep=0)
    counts = counting.counts
    counts.buckets = {at: one for at, one in sorted(counts.buckets.items()) if one != Totals()}
    for table in counts.tools, counts.rules, counts.models:
        for name in sorted(table, key=lambda name: (-table[name].calls, name)):
            table[name] = table.pop(name)  # type: ignore[assignment]
    return counts


class _Inside(Struct):
    """What has happened directly inside a call or an agent."""

    outer: "_Inside | None" = None
    latest: Row | None = None
    """The start of what began last."""
    failures: dict[str | None, Row] = {}
    """The last end with each outcome in `_FAILURES`."""

    def note(self, view: View) -> None:
        if self.latest is None or view.start.time_us >= self.latest.time_us:
            self.latest = view.start
        if view.end is not None and _has_failed(view.end):
            before = self.failures.get(view.outcome, view.end)
            self.failures[view.outcome] = max(view.end, before, key=attrgetter("time_us"))

    def explains(self, outcome: str | None) -> bool:
        """Tell whether a failure was only passed on: nothing began after one in here."""
        ends = (end for how, end in self.failures.items() if outcome in ("error", how))
        return any(self.latest and not _is_after(self.latest, end) for end in ends)


def _has_failed(end: Row) -> bool:
    return end.record.outcome in _FAILURES and end.record.event != Event.MODEL_CALL


def _is_after(one: Row, other: Row) -> bool:
    """Compare two rows. Those that were written together have one time, but keep their order."""
    if one.time_us != other.time_us:
        return one.time_us > other.time_us
    return one.origin == other.origin and one.record.seq > other.record.seq


class _Counting:
    """Counts rows that come in order."""

    def __init__(self, readers: Sequence[Reader], bucket_us: int, since_us: int) -> None:
        self.counts, self._readers = Counts(), readers
        self._bucket_us, self._since_us = bucket_us, since_us
        self._views, self._replicas = Views(), Replicas()
        self._hosts: dict[RecordKey, View] | None = None
        self._inside: WeakKeyDictionary[View, _Inside] = WeakKeyDictionary()
        self._failures: deque[tuple[str | None, _Inside, list[Calls]]] = deque()
        self._handoffs: dict[tuple[str, str | None], View] = {}
        self._verdicts: dict[Hashable, str] = {}

    def add(self, row: Row) -> None:
        record, is_copy, around = row.record, self._replicas.is_copy(row), self._views.around(row)
        view = self._views.add(row)
        if view is None or row not in (view.start, view.end):  # a record by itself
            view = View(row, [row], end=row)
        if row is view.start and (record.event in STARTS or record.outcome):
            self._inside[view] = _Inside()
            if around is not None and record.event not in ENDS:
                self._put_inside(around, view)
        if row is view.end and _has_failed(row):
            self._note_failure(view, row, is_copy)
        if record.event == Event.PRE_TOOL_USE:
            host = self._host_of(view)
            for one in () if is_copy or host else (self._tool(view), *self._totals(row)):
                one.calls += 1
        elif record.event == Event.MODEL_CALL and not is_copy:
            model = self.counts.models.setdefault(record.model or "(unnamed)", Calls())
            model.calls += 1
            _add_outcome(model, record.outcome)
        elif record.event == Event.GAP:
            for total in self._totals(row):
                total.gaps += 1
        elif record.event == Event.EVALUATION:
            self._add_verdicts(around or view, row)
        elif record.event in _HANDOFFS and around is not None:
            self._join_handoff(around, row)

    def _totals(self, row: Row) -> tuple[Totals, Totals]:
        start = row.time_us - row.time_us % self._bucket_us
        return self.counts.total, self.counts.buckets.setdefault(start, Totals())

    def _tool(self, call: View) -> Calls:
        return self.counts.tools.setdefault(call.start.record.tool or "(unnamed)", Calls())

    def _host_of(self, view: View) -> View | None:
        """Give the call of the period at which this is a proxy's attempt."""
        if not (view.start.record.server and view.is_call):
            return None
        if self._hosts is None:
            self._hosts = {
                key_of(attempt.start): call.host
                for call in proxied_calls(self._readers, view.start.record.time_us - MAX_WAIT_US)
                for attempt in call.attempts
                if call.host.start.time_us >= self._since_us
            }
        return self._hosts.get(key_of(view.start))

    def _put_inside(self, outer: View, view: View) -> None:
        if view.start.record.trace_id in (None, outer.start.record.trace_id):
            inside = self._inside[view].outer = self._inside[outer]
            inside.note(view)

    def _join_handoff(self, view: View, row: Row) -> None:
        """Put the agent that received a handoff inside the call that sent it."""
        shared = row.record.binding or row.record.commitment
        remember(self._handoffs, (row.record.event, shared), view)
        sender, agent = (self._handoffs.get((side, shared)) for side in _HANDOFFS)
        if sender and agent and sender.is_call and self._inside[agent].outer is None:
            self._put_inside(sender, agent)

    def _note_failure(self, view: View, end: Row, is_copy: bool) -> None:
        if (inside := self._inside[view]).outer is not None:
            inside.outer.note(view)
        host = self._host_of(view)
        if not (is_copy or (host and host.outcome == view.outcome)):
            tool = [self._tool(host or view)] if view.is_call else []
            self._failures.append((view.outcome, inside, [*tool, *self._totals(end)]))
            self.add_failures(keep=_UNDECIDED)

    def add_failures(self, keep: int) -> None:
        """Count all but the newest `keep` failures, which a later row may yet explain."""
        while len(self._failures) > keep:
            outcome, inside, tables = self._failures.popleft()
            for one in () if inside.explains(outcome) else tables:
                _add_outcome(one, outcome)

    def _add_verdicts(self, view: View, row: Row) -> None:
        """Count a call once for each rule that matched it, with that rule's last verdict."""
        record, call = row.record, (self._host_of(view) or view).start
        if record.verdict != "allow":
            self.counts.hidden_rules += record.commitment is not None and row.salted is None
        for name, verdict in rules_of(row.payload).items():
            verdict = "observed" if record.enforced is False else verdict
            key = name, span_of(call.record) or key_of(call)
            rule, before = self.counts.rules.setdefault(name, Matches()), self._verdicts.get(key)
            remember(self._verdicts, key, verdict, _UNDECIDED)
            rule.calls += before is None
            rule.blocked += (verdict == "block") - (before == "block")
            rule.asked += (verdict == "ask") - (before == "ask")


def _add_outcome(calls: Calls, outcome: str | None) -> None:
    calls.errors += outcome == "error"
    calls.denied += outcome == "denied"
