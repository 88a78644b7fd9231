"""Writes records as CSV, in which no text is ever taken for a formula."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice, pairwise
from operator import attrgetter
from typing import IO

from otel_witness.exports.extract import Extract
from otel_witness.query import workers
from otel_witness.query.records import Reader
from otel_witness.records.schema import SALT_SIZE, Event, Record, decode_record, decode_records
from otel_witness.records.times import utc

COLUMNS = (
    "journal", "seq", "time", "kind", "event", "agent", "tool", "outcome", "counterparty",
    "decision", "parent", "capture", "tier", "verdict", "reason", "count", "call_id", "trace_id",
    "span_id", "commitment", "content", "enforced", "policy", "arguments_in", "same_call_as",
    "since", "until", "calls", "gaps", "model", "provider", "model_call",
)  # fmt: skip

_FORMULA_STARTS = frozenset("=+-@＝＋－＠")
_TRUTH = {True: "true", False: "false", None: None}
_EMPTY = '""'
_NO_LINKS = f"{_EMPTY},{_EMPTY}"
_MAX_SHAPES, _AT_ONCE = 4096, 256
_IDS = list(map(attrgetter, ("call_id", "trace_id", "span_id", "commitment", "model_call")))

_shape_of = attrgetter(
    "kind", "event", "agent", "tool", "operation", "outcome", "counterparty", "requested",
    "capture", "tier", "verdict", "reason", "count", "enforced", "policy", "since_us", "until_us",
    "calls", "gaps", "model", "provider",
)  # fmt: skip
"""Gives the fields that many records have in common, and that `_shared` makes cells of."""


def write_csv(
    file: IO[bytes], extracts: list[Extract], repeats: Mapping[str, Mapping[int, str]]
) -> None:
    """Write the headings, and a row for each record.

    `repeats` names, by journal and seq, the decision that stands for a record's call.
    """
    # Excel needs the byte order mark. Quoting every text keeps a `;` from starting a new cell.
    file.write(BOM_UTF8 + f"{_cells(*COLUMNS)}\r\n".encode())
    for extract in extracts:
        _write_journal(file, extract, repeats.get(extract.taken.journal, {}))


def _write_journal(file: IO[bytes], extract: Extract, repeats: Mapping[int, str]) -> None:
    evidence, taken = extract.evidence, extract.taken
    changed, count = Reader(evidence, ()).changed_from(0), 0

    def rows(lines: Iterable[bytes]) -> Iterator[list[str]]:
        return _rows(taken.journal, lines, extract.content(), changed, repeats)

    def of_segment(span: tuple[int, int]) -> bytes:
        return b"".join("".join(some).encode() for some in rows(evidence.segments.lines(*span)))

    if taken.selection or extract.has_content or evidence.dirs is None:
        for some in rows(extract.lines()):
            file.write("".join(some).encode())
            count += len(some)
    else:
        bounds = [*(n for n in evidence.segments.firsts if n < taken.signed), taken.signed]
        file.writelines(workers.each(of_segment, list(pairwise(bounds))))
        count = bounds[-1] - bounds[0]
    taken.records = count


def _rows(
    journal: str,
    lines: Iterable[bytes],
    content: Iterator[tuple[int, bytes]],
    changed: Mapping[int, int],
    repeats: Mapping[int, str],
) -> Iterator[list[str]]:
    """Give the rows of some records at a time. One with content, which may be large, comes last."""
    journal, disclosed, unread = _cells(journal), next(content, None), iter(lines)
    shapes: dict[object, tuple[str, str, str, str]] = {}
    while some := list(islice(unread, _AT_ONCE)):
        records, found = decode_records(some) or list(map(decode_record, some)), []
        if len(shapes) >= _MAX_SHAPES:
            shapes.clear()
        ids = (_escaped(list(map(field, records))) for field in _IDS)
        for r, shape, call, trace, span, commitment, model_call in zip(
            records, map(_shape_of, records), *ids, strict=True
        ):
            seq, time_us, payload = r.seq, r.span_time_us or r.time_us, _EMPTY
            if disclosed is not None and disclosed[0] == seq:
                payload = _cells(disclosed[1][SALT_SIZE:].decode(errors="backslashreplace"))
                disclosed = next(content, None)
            what, how, rules, rest = shapes.get(shape) or shapes.setdefault(shape, _shared(r))
            links = _NO_LINKS
            if seq in changed or seq in repeats:
                arguments_in = changed.get(seq) if r.event == Event.PRE_TOOL_USE else None
                links = _cells(arguments_in, repeats.get(seq))
            found.append(
                f"{journal},{seq},{_time(time_us)},{what},"
                f"{_EMPTY if r.decision is None else r.decision},"
                f"{_EMPTY if r.parent is None else r.parent},{how},"
                f'"{call}","{trace}","{span}","{commitment}",{payload},{rules},{links},{rest},'
                f'"{model_call}"\r\n'
            )
            if payload is not _EMPTY:
                yield found
                found = []
        yield found


def _shared(r: Record) -> tuple[str, str, str, str]:
    period = (_time(one) if one else _cells(one) for one in (r.since_us, r.until_us))
    return (
        _cells(r.kind, r.event, r.agent, r.tool or r.operation, r.outcome, r.counterparty),
        _cells("requested" if r.requested else r.capture, r.tier, r.verdict, r.reason, r.count),
        _cells(_TRUTH[r.enforced], r.policy),
        ",".join([*period, _cells(r.calls, r.gaps, r.model, r.provider)]),
    )


def _cells(*values: str | int | None) -> str:
    return ",".join(str(one) if isinstance(one, int) else f'"{_escape(one)}"' for one in values)


def _escape(text: str | None) -> str:
    """Fit text for quotes, with an apostrophe before any that would be taken for a formula."""
    if not text:
        return ""
    if (first := text[0]) in _FORMULA_STARTS or first.isspace():
        text = "'" + text
    return text.replace('"', '""')


def _escaped(texts: list[str | None]) -> Iterable[str]:
    """Escape many texts. Ids are nearly always ASCII letters and digits, which need nothing."""
    plain = [text or "" for text in texts]
    is_plain = ("0" + "".join(plain)).encode().replace(b"_", b"").isalnum()
    return plain if is_plain else map(_escape, plain)


def _time(time_us: int) -> str:
    return f'"{_second(time_us // 1_000_000)}.{str(time_us % 1_000_000).zfill(6)}Z"'


@lru_cache(64)
def _second(seconds: int) -> str:
    return utc(seconds, "%Y-%m-%dT%H:%M:%S") or f"'{seconds}"
