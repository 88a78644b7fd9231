"""Pairs the two ends of each handoff in two sets of journals.

The ends are sorted in a temporary SQLite file, so memory does not grow with the journals.
"""

import re
import sqlite3
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import msgspec

from otel_witness.audit.evidence import Evidence
from otel_witness.records.schema import Record, decode_record

Basis = Literal["content", "token", "trace", "timing"]
"""What shows that two records are of one handoff, from the strongest to the weakest."""

CLOCK_SKEW_US = 1_000_000

_SENT, _RECEIVED = "handoff_sent", "handoff_received"
_RUN, _SUBAGENT = "user_prompt_submit", "subagent_start"
_ENDS = re.compile(rb'"event":"(?:handoff_|user_prompt_submit"|subagent_start")')
_CALLS = re.compile(rb'"event":"p(?:re|ost)_tool_use"')


class Source(NamedTuple):
    side: int
    evidence: Evidence
    signed: int
    """Only records below this count."""


class End(msgspec.Struct, gc=False):
    """A record that speaks of a handoff or of a run."""

    source: int
    side: int
    seq: int
    event: str
    sender: str | None
    receiver: str | None
    trace: str | None
    key: str | None
    state: str | None
    """What commits to the content. Both ends have the same if the content was the same."""
    parent: int | None
    time_us: int


class Matching:
    """Make one, and read its four results."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.matched: Counter[tuple[int, str | None, str | None, Basis]] = Counter()
        """By the sender's side, the two names and the basis."""
        self.differing: list[tuple[End, End]] = []
        self.alone: list[End] = []
        """Handoffs with no other end, and runs that nothing on the other side accounts for."""
        self.agents: tuple[set[str | None], set[str | None]] = (set(), set())
        self._sources = sources
        with closing(sqlite3.connect("")) as self._db:
            self._db.execute("PRAGMA journal_mode=OFF")
            for table in ("handoffs", "runs", "strays", "calls"):
                self._db.execute(f"CREATE TABLE {table} ({','.join(End.__struct_fields__)})")
            self._load()
            self._store("runs", self._by_key())
            self._store("strays", self._by_trace())
            self._by_timing()

    def _store(self, table: str, ends: Iterable[End]) -> None:
        places = ",".join("?" * len(End.__struct_fields__))
        rows = map(msgspec.structs.astuple, ends)
        self._db.executemany(f"INSERT INTO {table} VALUES ({places})", rows)

    def _groups(self, query: str, column: str) -> Iterator[list[End]]:
        rows = self._db.execute(f"SELECT * FROM ({query}) ORDER BY {column}, time_us, source, seq")
        ends = (End(*row) for row in rows)
        return (list(group) for _, group in groupby(ends, attrgetter(column)))

    def _scan(self, events: re.Pattern[bytes]) -> Iterator[list[End]]:
        for number, (side, evidence, signed) in enumerate(self._sources):
            for block in (block for part in evidence.parts() for block in part):
                if block.endswith(b"\n"):
                    records = (_record_at(block, hit.start()) for hit in events.finditer(block))
                    yield [_end(number, side, one) for one in records if one.seq < signed]

    def _load(self) -> None:
        for ends in self._scan(_ENDS):
            for end in ends:
                self.agents[end.side].add(end.sender if end.event == _SENT else end.receiver)
            self._store("handoffs", (end for end in ends if end.event in (_SENT, _RECEIVED)))
            self._store("runs", (e for e in ends if e.trace and e.event in (_RUN, _SUBAGENT)))

    def _count(self, sent: End, received: End, basis: Basis) -> None:
        if sent.side != received.side:
            self.matched[sent.side, sent.sender, received.receiver, basis] += 1

    def _by_key(self) -> Iterator[End]:
        """Pair by commitment or token. Yields the ends that pairing by trace has to know of."""
        for group in self._groups("SELECT * FROM handoffs", "key"):
            waiting: dict[object, deque[End]] = defaultdict(deque)
            for sent in (end for end in group if end.event == _SENT):
                waiting[sent.sender, sent.receiver].append(sent)
            for end in (end for end in group if end.event == _RECEIVED):
                if end.trace:
                    yield end
                if not (found := waiting[end.sender, end.receiver] or waiting[end.sender, None]):
                    self.alone.append(end)
                elif not ((sent := found.popleft()).state and end.state):
                    self._count(sent, end, "token")
                elif sent.state == end.state:
                    self._count(sent, end, "content")
                else:
                    self.differing.append((sent, end))
            for sent in (sent for found in waiting.values() for sent in found):
                if sent.trace:
                    yield sent
                else:
                    self.alone.append(sent)

    def _by_trace(self) -> Iterator[End]:
        """Pair by trace and name. Yields the runs that the other side may have caused."""
        # Most traces are on one side only, and SQLite passes over those faster than Python.
        traces = (
            "SELECT trace FROM runs GROUP BY trace "
            f"HAVING MIN(side) < MAX(side) OR MAX(event = '{_SENT}')"
        )
        for group in self._groups(f"SELECT * FROM runs WHERE trace IN ({traces})", "trace"):
            explained = {(end.source, end.parent) for end in group if end.event == _RECEIVED}
            starts: dict[object, deque[End]] = defaultdict(deque)
            for end in group:
                if end.event in (_RUN, _SUBAGENT) and (end.source, end.seq) not in explained:
                    starts[end.side, end.receiver, end.event].append(end)
            for sent in (end for end in group if end.event == _SENT):
                there = 1 - sent.side, sent.receiver
                if found := starts[*there, _RUN] or starts[*there, _SUBAGENT]:
                    self._count(sent, found.popleft(), "trace")
                else:
                    self.alone.append(sent)
            # The client's span of a remote agent is recorded as a subagent of the caller.
            names = {(end.source, end.seq): end.receiver for end in group}
            for end in (end for end in group if end.event == _SUBAGENT):
                if found := starts[1 - end.side, end.receiver, _RUN]:
                    end.sender = names.get((end.source, end.parent or 0))
                    self._count(end, found.popleft(), "trace")
            runs = [end for end in group if end.event == _RUN]
            left = [end for found in starts.values() for end in found if end.event == _RUN]
            yield from (end for end in left if end.side != runs[0].side)

    def _by_timing(self) -> None:
        """Pair a run with a tool call of the same trace that was under way when it began."""
        traces = {hash(trace) for (trace,) in self._db.execute("SELECT trace FROM strays")}
        if not traces:
            return
        for ends in self._scan(_CALLS):
            self._store("calls", (end for end in ends if hash(end.trace) in traces))
        for group in self._groups("SELECT * FROM strays UNION ALL SELECT * FROM calls", "trace"):
            for run, call in _during(group):
                if call is None:
                    self.alone.append(run)
                else:
                    self._count(call, run, "timing")


def _during(group: list[End]) -> Iterator[tuple[End, End | None]]:
    """Each run of one trace, with the other side's latest call that was open at about its start."""
    shift = {"pre_tool_use": -CLOCK_SKEW_US, "post_tool_use": CLOCK_SKEW_US}
    open_calls: tuple[dict[object, End], dict[object, End]] = ({}, {})
    for end in sorted(group, key=lambda end: end.time_us + shift.get(end.event, 0)):
        if end.event == "pre_tool_use":
            open_calls[end.side][end.source, end.seq] = end
        elif end.event == "post_tool_use":
            open_calls[end.side].pop((end.source, end.parent), None)
        else:
            yield end, next(reversed(open_calls[1 - end.side].values()), None)


def _record_at(block: bytes, offset: int) -> Record:
    return decode_record(block[block.rfind(b"\n", 0, offset) + 1 : block.index(b"\n", offset)])


def _end(source: int, side: int, record: Record) -> End:
    sender, receiver = record.counterparty, record.agent
    if record.event in (_SENT, "pre_tool_use"):
        sender, receiver = receiver, sender
    key = state = record.commitment if record.event in (_SENT, _RECEIVED) else None
    if record.binding:
        key, _, state = record.binding.partition(".")
    parent = record.parent if record.decision is None else record.decision
    time_us = record.span_time_us or record.time_us
    return End(
        source, side, record.seq, record.event, sender, receiver, record.trace_id, key, state,
        parent, time_us,
    )  # fmt: skip
