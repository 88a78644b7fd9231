"""Plays all of a query's records past some rules, with workers where runs are independent."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from otel_witness.guard.rules import Rules
from otel_witness.guard.verdicts import Finding, Verdict
from otel_witness.log.layout import family_name
from otel_witness.query import workers
from otel_witness.query.calls import start_of
from otel_witness.query.filters import Filter
from otel_witness.query.journals import Query
from otel_witness.query.records import Reader, Row, letting_go, with_content
from otel_witness.query.replay import Replay, Replayed
from otel_witness.query.scanning import each_segment
from otel_witness.records import search
from otel_witness.records.lines import join_lines
from otel_witness.records.schema import ENDS, MAINTENANCE_JOURNAL, STARTS, Event, decode_record

VerdictCounts = Counter[tuple[Verdict, bool, bool]]
"""Counts calls by verdict, whether their arguments were known, and whether any was redacted."""


class _Played(NamedTuple):
    """What a worker made of the runs, or else the calls, that begin and end in one segment."""

    totals: VerdictCounts
    stopped: list[tuple[int, bytes, tuple[Verdict, list[Finding], bool, bool]]]
    """For each call that was not allowed, the seq of its end, its decision's line, and the rest."""
    traces: set[str | None]
    rest: bytes
    """The lines of all other runs and calls."""


def not_allowed(rules: Rules, query: Query, totals: VerdictCounts) -> Iterator[Replayed]:
    """Give each call whose verdict is not `allow`, as it ends, and count all in `totals`."""
    replay = Replay(rules)
    if (reader := _only_journal(query)) is None or any(one.is_lasting for one in rules.tallies):
        rows = query.stored()
        rows = with_content(rows, replay.opens) if isinstance(query, Query) else rows
        yield from (one for one in replay.play(rows) if _count(one, totals))
        return
    firsts = reader.evidence.segments.firsts
    with closing(each_segment(reader, partial(_play, replay, reader), firsts)) as segments:
        for first, played in zip(firsts, segments, strict=True):
            if replay.has_open_run(played.traces):  # so they may not be independent after all
                unreadable = reader.unreadable
                found = _stopped(replay, reader.rows(Filter(), segment=first), totals)
                reader.unreadable = unreadable  # the worker has counted them
            else:
                found = _stopped(replay, reader.rows_in([played.rest], search.every_line), totals)
                for end, line, judged in played.stopped:
                    found.append((end, Replayed(Row(reader, line, decode_record(line)), *judged)))
                totals += played.totals
            yield from (one for _, one in sorted(found, key=lambda pair: pair[0]))
    yield from (one for one in replay.unfinished() if _count(one, totals))


def _only_journal(query: Query) -> Reader | None:
    """Give the journal to share out. Where there are several, a run may be in more than one."""
    readers = query.readers if isinstance(query, Query) else []
    readers = [one for one in readers if family_name(one.evidence.name) != MAINTENANCE_JOURNAL]
    if len(readers) != 1 or (evidence := readers[0].evidence).dirs is None or evidence.is_selection:
        return None
    return readers[0] if workers.would_help(len(evidence.segments.firsts)) else None


def _count(found: Replayed, totals: VerdictCounts) -> bool:
    totals[found.verdict, found.arguments_known, found.redacted] += 1
    return found.verdict != "allow"


def _stopped(
    replay: Replay, rows: Iterable[Row], totals: VerdictCounts
) -> list[tuple[int, Replayed]]:
    add = replay.add
    return [(row.record.seq, one) for row in rows if (one := add(row)) and _count(one, totals)]


def _play(replay: Replay, reader: Reader, first: int) -> _Played:
    rows, totals = reader.rows(Filter(), segment=first), VerdictCounts()
    replay, rest, traces = replay.for_part(), list[bytes](), set[str | None]()
    if replay.reads_runs:
        whole, rest, traces = _whole_runs(rows)
        rows = letting_go(whole)
    stopped = [
        (end, one.decision.line, (one.verdict, one.findings, one.arguments_known, one.redacted))
        for end, one in _stopped(replay, with_content(rows, replay.opens), totals)
    ]
    return _Played(
        totals, stopped, traces, join_lines(rest if replay.reads_runs else replay.lines_left())
    )


def _whole_runs(rows: Iterable[Row]) -> tuple[list[Row], list[bytes], set[str | None]]:
    """Give the rows of the runs that nothing else bears on, the other lines, and the runs' traces.

    Such a run begins and ends here, with all that is in it, and shares its trace with no other.
    """
    run_of: dict[int | None, int] = {}
    """For each call or agent that is open, the seq of its run's start."""
    runs: dict[int, str | None] = {}
    shared, placed = set[str | None](), list[tuple[int | None, Row]]()
    for row in rows:
        record = row.record
        if record.event in STARTS:
            if (run := run_of.get(record.parent)) is not None:
                run_of[record.seq] = run
            elif record.parent is None and record.event == Event.USER_PROMPT_SUBMIT:
                run = run_of[record.seq] = record.seq
                runs[run] = record.trace_id
            else:
                shared.add(record.trace_id)
        elif (start := start_of(record)) is None and record.event not in ENDS:
            continue
        elif record.decision_origin not in (None, row.origin):
            run = None
        else:
            run = run_of.pop(start, None) if record.event in ENDS else run_of.get(start)
        placed.append((run, row))
    shared.update(runs[run] for run in run_of.values())
    runs = {run: trace for run, trace in runs.items() if trace not in shared}
    rest = [row.line for run, row in placed if run not in runs]
    return [row for run, row in placed if run in runs], rest, set(runs.values())
