"""Finds what was recorded twice, so that it counts and shows once.

Two replicas may both record a span after a failover, and a host's hook and an MCP proxy may both
record a call. In doubt they stay two: showing one twice is better than hiding one.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import UNSET, Struct
from msgspec.structs import replace

from otel_witness.log import streaming
from otel_witness.query.calls import View, Views
from otel_witness.query.cursor import in_order, written
from otel_witness.query.filters import Filter
from otel_witness.query.records import Reader, Row
from otel_witness.records import search
from otel_witness.records.schema import Event, Record

WINDOW = 250_000
"""Replicas' copies that are further apart than this many records are both shown."""
MAX_WAIT_US = 3600 * 10**6
"""From the hook to the proxy. The host may ask its user in between."""
UNIQUE_ID_LENGTH = 20
"""Providers' ids are random and longer than this. `call_1` is neither."""

_WHOSE = "agent", "tool", "user", "conversation", "trace"
_REPLACED_BY_HOSTS = re.compile("[^A-Za-z0-9]")


class Repeats(NamedTuple):
    decisions: int
    """How many decisions are about a call that another decision stands for."""
    copies: Counter[int]
    """How many journals hold each call that was seen afterwards, by its key."""


def repeated_calls(late_calls: Iterable[Iterable[int]], readers: Sequence[Reader] = ()) -> Repeats:
    """Count the decisions that repeat a call, from what a scan of the journals has gathered.

    `late_calls` has, for each journal, a key of the trace and span of each call seen afterwards.
    `readers` are searched for calls that a hook and a proxy recorded: give none without a proxy.
    """
    copies: Counter[int] = Counter()
    for keys in late_calls:
        copies.update(set(keys))
    by_proxies = sum(len(call.attempts) for call in proxied_calls(readers))
    return Repeats(copies.total() - len(copies) + by_proxies, copies)


def span_of(record: Record) -> tuple[str | None, ...] | None:
    """Give what a record made from a finished span has in common with a replica's copy of it."""
    if record.span_id is None or record.span_time_us is None:
        return None
    return record.trace_id, record.span_id, record.event, record.outcome


class Replicas:
    """Knows the spans of which the rows so far were records."""

    def __init__(self) -> None:
        self._recent: dict[int, str] = {}
        self._older: dict[int, str] = {}

    def is_copy(self, row: Row) -> bool:
        """Take note of a row, and tell whether another journal has given that record of a span."""
        if (span := span_of(row.record)) is None:
            return False
        key = hash(span)
        if (self._recent.get(key) or self._older.get(key) or row.origin) != row.origin:
            return True
        self._recent[key] = row.origin
        if len(self._recent) >= WINDOW:
            self._recent, self._older = {}, self._recent
        return False


def without_replicas(rows: Iterable[Row], dropped: list[Row] | None = None) -> Iterator[Row]:
    """Drop each record of a span that another journal has already given, into `dropped`."""
    is_copy = Replicas().is_copy
    for row in rows:
        if not is_copy(row):
            yield row
        elif dropped is not None:
            dropped.append(row)


class ProxiedCall(Struct, eq=False):
    """A host's call, and the proxy's attempts at it."""

    host: View
    attempts: list[View] = []
    certain: bool = True

    @property
    def proxy_rows(self) -> list[Row]:
        return [row for attempt in self.attempts for row in attempt.rows]

    @property
    def is_over(self) -> bool:
        last = self.attempts[-1]
        awaits_result = last.outcome == "cancelled" and last.rows[-1] is last.end
        return bool(self.host.end and last.end) and not awaits_result

    @property
    def is_one(self) -> bool:
        """Tell whether they are surely one call. What the host refused was not passed on."""
        refused = self.host.outcome == "denied"
        return self.certain and (not refused or self.attempts[-1].outcome == "denied")


def once_each(rows: Iterable[Row], readers: Sequence[Reader], wanted: Filter) -> Iterator[Row]:
    """Take `rows`, which match `wanted`, and give each proxied call one decision.

    The other side's evaluations, and any outcome that differs, are moved under that decision.
    The journals are searched only once a row shows that there may be such calls.
    """
    merged = None
    if wanted.outcome and any(getattr(wanted, name) for name in _WHOSE):
        merged = _Merged(readers, wanted, 0)  # one side may have the outcome, the other the rest
    for row in rows:
        record = row.record
        if merged is None:
            is_hosted = (record.tool or "").startswith(search.HOST_TOOL_PREFIX)
            if record.server is None and not is_hosted:
                yield row
                continue
            merged = _Merged(readers, wanted, record.time_us - MAX_WAIT_US)
        while merged.moved and written(merged.moved[0]) <= record.time_us:
            yield merged.moved.popleft()
        if record.seq not in merged.taken.get(row.origin, ()):
            yield row
    yield from merged.moved if merged else ()


class _Merged:
    """The rows that are taken out of the order, and those that show under another decision."""

    def __init__(self, readers: Sequence[Reader], wanted: Filter, since_us: int) -> None:
        self._matches = wanted.predicate()
        self._whose = Filter(**{name: getattr(wanted, name) for name in _WHOSE}).predicate()
        self._rest = wanted._replace(**dict.fromkeys(_WHOSE)).predicate()
        self.taken: dict[str, set[int]] = {}
        moved = [row for call in proxied_calls(readers, since_us) for row in self._merge(call)]
        self.moved = deque(sorted(moved, key=written))

    def _merge(self, call: ProxiedCall) -> Iterator[Row]:
        shown, other = call.host.rows, call.proxy_rows
        if any(test(other[0]) and not test(shown[0]) for test in (self._matches, self._whose)):
            shown, other = other, shown
        decision = shown[0]
        outcomes = {row.record.outcome for row in shown if _ends(row) and self._matches(row)}
        for row in other:
            record = row.record
            self.taken.setdefault(row.origin, set()).add(record.seq)
            if record.event == Event.PRE_TOOL_USE or (_ends(row) and record.outcome in outcomes):
                continue
            if self._matches(row) or (self._whose(decision) and self._rest(row)):
                row.same_call_as = decision.journal, decision.record.seq
                row.record = replace(
                    record,
                    decision=decision.record.seq,
                    decision_origin=decision.origin,
                    trace_id=decision.record.trace_id,
                )
                yield row


def proxied_calls(readers: Sequence[Reader], since_us: int = 0) -> Iterator[ProxiedCall]:
    """Find the calls that both a hook and a proxy recorded, in the segments that reach a time."""
    views = Views()
    waiting: dict[str, dict[View, ProxiedCall]] = {}  # the hosts' open calls, by call id
    unfinished: dict[View, ProxiedCall] = {}  # by the view of either side
    for row in in_order(_mcp_rows(reader, since_us) for reader in readers):
        if row.record.call_id is None or (view := views.add(row)) is None:
            continue
        call_id, by_host = view.start.record.call_id or "", view.start.record.server is None
        if row is view.start and by_host:
            waiting.setdefault(call_id, {})[view] = ProxiedCall(view)
        elif row is view.start:
            if call := _join(waiting.get(call_id, {}).values(), view):
                unfinished[call.host] = unfinished[view] = call
        elif row is view.end and by_host:
            del waiting[call_id][view]
            if not waiting[call_id]:
                del waiting[call_id]
        if (call := unfinished.get(view)) and call.is_over:
            for side in call.host, *call.attempts:
                del unfinished[side]
            yield from [call] if call.is_one else []
    yield from (call for view, call in unfinished.items() if view is call.host and call.is_one)


def _join(candidates: Iterable[ProxiedCall], attempt: View) -> ProxiedCall | None:
    """Add the proxy's attempt to the one open call that it can be part of."""
    found = [call for call in candidates if _agree(call.host, attempt)]
    if len(found) != 1:
        return None
    call = found[0]
    if call.attempts and call.attempts[-1].outcome != "deferred":  # only that is ever repeated
        call.certain = False
    call.attempts.append(attempt)
    return call


def _agree(host: View, proxy: View) -> bool:
    prefixed, bare = (_REPLACED_BY_HOSTS.sub("_", side.tool or "") for side in (host, proxy))
    if not (bare and prefixed.endswith("__" + bare)):
        return False
    if not 0 <= proxy.start.time_us - host.start.time_us <= MAX_WAIT_US:
        return False
    one, other = host.arguments, proxy.arguments
    if any(row.altered for row in (*host.rows, proxy.start)):
        return False
    if one is UNSET and other is UNSET:
        return len(host.start.record.call_id or "") >= UNIQUE_ID_LENGTH
    return bool(one == other)  # nor may a side whose content is gone hide one that has it


def _ends(row: Row) -> bool:
    return row.record.event == Event.POST_TOOL_USE


def _mcp_rows(reader: Reader, since_us: int) -> Iterator[Row]:
    older = streaming.parts(reader.evidence) if since_us > 0 else []
    while older:
        if (known := reader.summaries.get((part := older.pop()).first)) and known.end > known.first:
            first = reader.row(part.first)
        else:
            first = next(reader.rows_in(part.blocks, search.every_line), None)
        if first is not None and written(first) <= since_us:
            break
    begin = older[-1].end if older else 0
    yield from reader.find(search.mcp_calls, begin or 0)
