"""Works out the index's lists for the signed records of one segment."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from io import BytesIO
from itertools import accumulate, chain
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from otel_witness.errors import EvidenceError
from otel_witness.log import vault
from otel_witness.log.index import BLOCK, OFFSETS, TIMES, TRACE_STARTS, Summary, joined
from otel_witness.log.signed_part import SignedLines
from otel_witness.query.calls import above, start_of
from otel_witness.query.filters import rules_of
from otel_witness.records import search, terms
from otel_witness.records.payload import TYPES, decode_payload
from otel_witness.records.schema import (
    ENDS,
    SALT_SIZE,
    STARTS,
    Event,
    Record,
    decode_record,
    decode_records,
)

Value = TypeVar("Value")

_NAMED = "event", "agent", "tool", "outcome", "model"
_WITH_OTHER_TERMS = frozenset({Event.EVALUATION, Event.APPROVAL})
_RESTORED = b'"%b":' % TYPES.encode()
"""Is in a payload that has values which are not what their JSON says."""


class Lists(NamedTuple):
    summary: Summary
    terms: dict[str, list[int]]
    other: dict[str, bytes]


class _Whose(msgspec.Struct, frozen=True, gc=False):
    user_id: str | int | None = None
    claimed_user_id: str | int | None = None
    conversation_id: str | int | None = None


_decode_whose = msgspec.json.Decoder(_Whose).decode


def _people(user: object, claimed: object, conversation: object) -> set[str]:
    named = ("user_id", user), ("user_id", claimed), ("conversation_id", conversation)
    return {terms.person(member, value) for member, value in named if value is not None}


def content_terms(record: Record, salted: bytes) -> Iterable[str]:
    """Give the terms that come from a record's content, and so must go when that is erased."""
    return _terms_of(_content_key(record, salted))


def _content_key(record: Record, salted: bytes) -> _Whose | frozenset[str]:
    """Give a record's terms, or what is quicker to get and stands for them."""
    if record.event not in _WITH_OTHER_TERMS and salted.find(_RESTORED) < 0:
        try:
            return _decode_whose(salted[SALT_SIZE:])
        except (msgspec.DecodeError, ValueError, RecursionError):
            pass
    payload = decode_payload(salted[SALT_SIZE:])
    rules = rules_of(payload) if record.event == Event.EVALUATION else ()
    found = _people(*map(payload.get, _Whose.__struct_fields__))
    if record.event == Event.APPROVAL and payload.get("by") is not None:
        found.add(terms.approver(payload["by"]))
    return frozenset(found | {terms.name("rule", rule) for rule in rules})


def _terms_of(key: _Whose | frozenset[str]) -> Iterable[str]:
    return _people(*msgspec.structs.astuple(key)) if isinstance(key, _Whose) else key


def _places(values: Iterable[Value]) -> dict[Value, list[int]]:
    found = defaultdict(list)
    for place, value in enumerate(values):
        found[value].append(place)
    return found


def lists_for(
    first: int,
    stamp: str,
    signed: SignedLines,
    entries: bytes,
    decrypt: Callable[..., bytes | None],
) -> Lists:
    """Index a segment's lines. Raises EvidenceError unless each has its content, or only zeros."""
    data, lines, leaves = signed
    records = decode_records(lines) or list(map(decode_record, lines))
    by_content: dict[_Whose | frozenset[str], list[int]] = defaultdict(list)
    erased, starts = [], [0] * (first == 0)  # record 0 has no entry
    spans = vault.entries(BytesIO(entries))
    for place, (seq, begin, end) in zip(range(len(starts), len(lines)), spans, strict=False):
        record, entry = records[place], entries[begin:end]
        if not seq == record.seq == first + place:
            break
        if (salted := decrypt(leaves[place], entry)) is None:
            if entry.count(0) < len(entry):
                break
            erased.append((seq, seq + 1))
        elif sha256(salted).hexdigest() != record.commitment:
            break
        else:
            by_content[_content_key(record, salted)].append(place)
        starts.append(begin)
    if len(starts) < len(lines):
        raise EvidenceError(f"the content of record {first + len(starts)} is missing or damaged")
    found: dict[str, list[int]] = defaultdict(list)
    for key, places in by_content.items():
        for term in _terms_of(key):
            found[term] += places
    traces = _add_public(found, first, records)
    if proxied := set(search.mcp_calls(data)):
        found[terms.MCP] = [place for place, line in enumerate(lines) if line in proxied]
    found[terms.UNPAIRED] = list(_unpaired(records))
    for places in found.values():
        places.sort()
    times = [record.span_time_us or record.time_us for record in records]
    blocks = [times[at : at + BLOCK] for at in range(0, len(times), BLOCK)]
    sizes = (
        sum(map(len, lines[at - BLOCK : at])) + BLOCK for at in range(BLOCK, len(lines), BLOCK)
    )
    entry_starts = (max(begin - vault.HEADER.size, 0) for begin in starts[::BLOCK])
    offsets = chain.from_iterable(zip(accumulate(sizes, initial=0), entry_starts, strict=True))
    trace_starts = {trace[: terms.TRACE_START_LENGTH] for trace in traces}
    other = {
        OFFSETS: array("Q", [*offsets, len(data)]).tobytes(),
        TIMES: array("q", [one for block in blocks for one in (min(block), max(block))]).tobytes(),
        TRACE_STARTS: "\n".join(["", *trace_starts]).encode(errors="replace"),
    }
    end, last = first + len(lines), leaves[-1]
    summary = Summary(first, end, stamp, last, min(times), max(times), joined(erased))
    return Lists(summary, found, other)


def _add_public(found: dict[str, list[int]], first: int, records: list[Record]) -> list[str]:
    """Add the terms of the records' own fields, and return their trace ids."""
    for values, places in _places(map(attrgetter(*_NAMED), records)).items():
        for field, value in zip(_NAMED, values, strict=True):
            if value is not None:
                found[terms.name(field, value)] += places
    by_trace = _places(traces := [record.trace_id for record in records])
    for trace, places in by_trace.items():
        if trace is not None:
            found[terms.trace(trace)] += places
    for place, record in enumerate(records):
        if record.decision_origin is not None:
            found[terms.LINKED_ELSEWHERE].append(place)
        if (seq := above(record)) is not None:
            is_near = record.trace_id and first <= seq < record.seq
            if not is_near or traces[seq - first] != record.trace_id:
                found[terms.link(seq)].append(place)
    return list(filter(None, by_trace))


def _unpaired(records: list[Record]) -> Iterator[int]:
    """Find the records without which a reader would be wrong about what is still open."""
    still_open: dict[int | None, int] = {}
    ends: dict[int, int] = {}
    outer: dict[int, int | None] = {}
    for place, record in enumerate(records):
        if record.event in STARTS:
            outer[place] = still_open.get(above(record))
            still_open[record.seq] = place
        elif record.event in ENDS:
            start = None if record.decision_origin else still_open.pop(start_of(record), None)
            if start is None:
                yield place
            else:
                ends[start] = place
        elif record.event in (Event.PROCESS_START, Event.PROCESS_STOP):
            yield place
    for start in still_open.values():
        while start in outer:  # the outermost names the process
            yield from filter(lambda one: one >= 0, (start, ends.get(start, -1)))
            start = outer.pop(start)
