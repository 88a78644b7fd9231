"""Finds the runs and calls that have not ended, and so may yet store more content."""

import time
from collections.abc import Container, Mapping
from typing import NamedTuple

from otel_witness.query.calls import key_above, start_of
from otel_witness.query.records import Row
from otel_witness.records.schema import ENDS, STARTS, Event, Record

_SILENCE_US = 25 * 3600 * 10**6
"""What has written nothing for so long is taken to have crashed. A live process writes daily."""
_HOSTS_RUNS = ("python", "typescript", "mcp proxy")
"""The routes whose runs live in the recording process. A coding session outlives its hooks."""


class _Open(NamedTuple):
    start: Record
    is_erased: bool
    process: str | None


class OpenRuns:
    """Takes the rows of a home's journals, each journal's in order.

    It may be spared those of an indexed segment that lack the term `UNPAIRED`.
    """

    def __init__(self) -> None:
        self._since_us = time.time_ns() // 1000 - _SILENCE_US
        self._open: dict[tuple[str, int | None], _Open] = {}
        self._active: set[str | None] = set()
        self._ended_elsewhere: dict[tuple[str | None, ...], int] = {}
        self._hosts: set[str | None] = set()
        self._newest: dict[str | None, Record] = {}
        """By process, its latest start or stop."""

    def note_activity(self, record: Record) -> None:
        if record.time_us > self._since_us and record.trace_id:
            self._active.add(record.trace_id)

    def quiet_traces(self, starts: Mapping[str, Container[int]]) -> set[str]:
        """Give the traces in which a recent record would add to what `count` says."""
        return {
            one.start.trace_id
            for (origin, seq), one in self._open.items()
            if (one.is_erased or seq in starts[origin])
            and one.start.trace_id
            and not self._may_go_on(one)
        }

    def note(self, row: Row) -> None:
        self.note_activity(record := row.record)
        if record.event in STARTS:
            outer = self._open.get(key_above(row))
            process = record.process or (outer.process if outer else None)
            is_erased = row.signed and row.salted is None
            self._open[row.origin, record.seq] = _Open(record, is_erased, process)
        elif record.event in ENDS:
            key = row.origin, start_of(record)
            if record.decision_origin or self._open.pop(key, None) is None:  # as after a rotation
                self._ended_elsewhere[_identity(record)] = record.time_us
        elif record.event in (Event.PROCESS_START, Event.PROCESS_STOP) and record.process:
            if record.name in _HOSTS_RUNS:
                self._hosts.add(record.process)
            if record.time_us >= self._newest.get(record.process, record).time_us:
                self._newest[record.process] = record

    def count(self, starts: Mapping[str, Container[int]]) -> int:
        """Count those among `starts`, by origin, and those whose start no longer says whose it is.

        An earlier run of the same erasure leaves the latter.
        """
        return sum(
            (one.is_erased or seq in starts[origin])
            and self._may_go_on(one)
            and self._ended_elsewhere.get(_identity(one.start), -1) < one.start.time_us
            for (origin, seq), one in self._open.items()
        )

    def _may_go_on(self, one: _Open) -> bool:
        if one.process in self._hosts:
            newest = self._newest[one.process]
            if newest.event == Event.PROCESS_START and newest.time_us > self._since_us:
                return True
            if newest.reason == "exit":
                return False
        return one.start.time_us > self._since_us or one.start.trace_id in self._active


def _identity(record: Record) -> tuple[str | None, ...]:
    return record.trace_id, record.agent, record.tool, record.call_id
