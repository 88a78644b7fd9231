"""Picks lines out of a block of records by their bytes, so that most need no decoding.

A search never misses a line that this library wrote, but may let others through: check the
decoded record.
"""

import re
from collections.abc import Callable, Collection, Container, Set
from functools import partial

import msgspec

from otel_witness.records import terms
from otel_witness.records.lines import BY_PROXY, SEQ, split_lines
from otel_witness.records.schema import clear_text

Search = Callable[[bytes], list[bytes]]
"""Takes a block of lines, and gives those that it finds, in order and without their newlines."""

HOST_TOOL_PREFIX = "mcp__"
"""What a host puts before the name of an MCP server's tool."""

_BACKSLASH = ord("\\")
_LINK = re.compile(rb'"(?:decision|parent)":([0-9]{1,19})')
_TRACE_ID = re.compile(rb'"trace_id":"([^"]*)"')


every_line: Search = split_lines


def starting(**fields: str) -> Search:
    """Find the lines in which each of these text fields starts with the value given."""
    needles = [
        b'"%b":%b' % (name.encode(), msgspec.json.encode(clear_text(value) or "")[:-1])
        for name, value in fields.items()
    ]
    return partial(_holding_all, needles)


class Indexed:
    """A search that an index can answer, as each line that it is after has one of `terms`."""

    def __init__(self, search: Search, terms: Collection[str]) -> None:
        self.search, self.terms = search, terms

    def __call__(self, block: bytes) -> list[bytes]:
        return self.search(block)


def events(*names: str) -> Search:
    """Find the lines of these events."""
    search = starting(event=names[0])
    if len(names) > 1:
        search = partial(_matching, re.compile(b'"event":"(?:%b)"' % "|".join(names).encode()))
    return Indexed(search, [terms.name("event", name) for name in names])


def trace_ending(suffix: str) -> Search:
    """Find the lines that have a span id, and a trace id that ends with `suffix`."""
    return partial(_holding_all, [b'%b","span_id":"' % suffix.encode()])


def _mcp_calls(block: bytes) -> list[bytes]:
    """Find the lines that a proxy wrote, and those about a host's call of an MCP tool."""
    by_host = b',"tool":"' + HOST_TOOL_PREFIX.encode()
    if BY_PROXY not in block and by_host not in block:
        return []
    return [line for line in every_line(block) if BY_PROXY in line or by_host in line]


mcp_calls = Indexed(_mcp_calls, [terms.MCP])
linked_elsewhere = Indexed(
    lambda block: _holding_all([b'"decision_origin":"'], block), [terms.LINKED_ELSEWHERE]
)
"""Finds the lines whose decision is in another journal."""


def in_traces(traces: Set[str]) -> Search:
    """Find the lines of any of these traces."""
    wanted = {trace.encode() for trace in traces}

    def search(block: bytes) -> list[bytes]:
        if wanted.isdisjoint(_TRACE_ID.findall(block)):
            return []
        return [x for x in every_line(block) if not wanted.isdisjoint(_TRACE_ID.findall(x))]

    return Indexed(search, list(map(terms.trace, traces)))


def near_links_to(seqs: Container[int]) -> Search:
    """Find all lines of each block in which one links to any of `seqs`, which may then grow."""

    def search(block: bytes) -> list[bytes]:
        linked = any(int(seq) in seqs for seq in set(_LINK.findall(block)))
        return every_line(block) if linked else []

    return search


def payloads_with(*members: str, text: str | None = None) -> Callable[[bytes], bool]:
    """Make a test of whether a payload may have, at any depth, one of these members or this text.

    All must be printable ASCII that JSON does not escape.
    """
    needles = [b'"%b"' % name.encode() for name in members] + ([text.encode()] if text else [])

    def test(payload: bytes) -> bool:
        for needle in needles:
            if payload.find(needle) >= 0:
                return True
        # Another encoder may have escaped any letter. One byte is found far sooner than several.
        return _BACKSLASH in payload and b"\\u00" in payload

    return test


def last_seq(block: bytes) -> int | None:
    """Give the seq of the last whole line of a block that starts as a record does."""
    end = block.rfind(b"\n")
    while end >= 0:
        end = block.rfind(b"\n", 0, end)
        if found := SEQ.match(block, end + 1):
            return int(found[1])
    return None


def _holding_all(needles: list[bytes], block: bytes) -> list[bytes]:
    if not all(needle in block for needle in needles):
        return []
    lines = every_line(block)
    for needle in needles:
        lines = [line for line in lines if needle in line]
    return lines


def _matching(pattern: re.Pattern[bytes], block: bytes) -> list[bytes]:
    lines, end = [], 0
    while (found := pattern.search(block, end)) and (end := block.find(b"\n", found.end())) >= 0:
        lines.append(block[block.rfind(b"\n", 0, found.start()) + 1 : end])
    return lines
