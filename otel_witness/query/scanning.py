"""Gives a journal's matching rows. A `--where` that must read many segments gets workers."""

from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

from otel_witness.query import workers
from otel_witness.query.filters import Filter
from otel_witness.query.records import Reader, Row, newest
from otel_witness.records import search
from otel_witness.records.lines import join_lines

_SEGMENTS_TO_SHARE = 16

Result = TypeVar("Result")


def each_segment(
    reader: Reader, work: Callable[[int], Result], firsts: Sequence[int]
) -> Generator[Result, None, None]:
    """Give the result for each segment, and tell `reader` what workers could not read there."""

    def scan(first: int) -> tuple[Result, "array[int]", int, set[tuple[int, int | None]]]:
        reader.close()
        before = reader.unsearched, reader.unreadable
        reader.unsearched, reader.unreadable = array("q"), 0
        found = work(first), reader.unsearched, reader.unreadable, reader.cut_short
        reader.unsearched, reader.unreadable = before
        return found

    with closing(workers.each(scan, firsts)) as segments:
        for result, unsearched, unreadable, cut_short in segments:
            reader.unsearched += unsearched
            reader.unreadable += unreadable
            reader.cut_short |= cut_short
            yield result


def find_changes(reader: Reader) -> None:
    """Have workers find all changed arguments, where there is no index to ask for them."""
    firsts = reader.evidence.segments.firsts
    if len(firsts) >= _SEGMENTS_TO_SHARE and not reader.summaries:
        changes = each_segment(reader, lambda n: reader.changes(n, reader.segment_end(n)), firsts)
        reader.take_changes(changes)


def matching(
    reader: Reader, wanted: Filter, last: int | None = None, end: int | None = None
) -> Iterator[Row]:
    """Give what `Reader.rows` does."""
    is_costly = hasattr(wanted.where, "source") and not (wanted.private or wanted.trace)
    if not is_costly or reader.evidence.dirs is None or reader.evidence.is_selection:
        return reader.rows(wanted, last, end)
    firsts = [first for first in reader.evidence.segments.firsts if end is None or first < end]
    if not workers.would_help(len(firsts)):
        return reader.rows(wanted, last, end)
    if last is None:
        if getattr(wanted.where, "reads_arguments", False):
            find_changes(reader)  # or each worker would search every segment
        return (row for rows in _by_segment(reader, wanted, firsts, end) for row in rows)
    with closing(_by_segment(reader, wanted, firsts[::-1], end)) as segments:
        return iter(newest(segments, last))


def _by_segment(
    reader: Reader, wanted: Filter, firsts: list[int], end: int | None
) -> Generator[Iterator[Row], None, None]:
    where: Any = wanted.where

    def scan(first: int) -> tuple[bytes, str | None]:
        lines = [row.line for row in reader.rows(wanted, None, end, segment=first)]
        return join_lines(lines), where.failure

    with closing(each_segment(reader, scan, firsts)) as segments:
        for lines, failure in segments:
            where.failure = where.failure or failure
            where.matched |= bool(lines)
            yield reader.rows_in([lines], search.every_line)
