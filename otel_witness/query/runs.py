"""Arranges records as one tree for each trace, in some tens of bytes a record."""

import zlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import msgspec

from otel_witness.query.calls import key_above
from otel_witness.query.records import Row
from otel_witness.records.schema import STARTS

_TREES_HELD = 1000
_PACKED_TOGETHER, _UNPACKED = 128, 64
_ROOT = 0

Label = list[str]

_decode = msgspec.msgpack.Decoder(list[Label]).decode


class Tree:
    """The records of one trace, or those outside any. A node is a number, and none is 0."""

    def __init__(self, trace_id: str | None) -> None:
        self.trace_id = trace_id
        self._first_child, self._last_child, self._next = (array("I", [0]) for _ in range(3))
        self._starts: dict[str, tuple[array[int], array[int]]] = {}
        """By origin, the seq of each record that started a call or an agent, and its node."""
        self._packed: list[bytes] = []
        self._labels: list[Label] = [[]]

    def add(self, row: Row, label: Label) -> None:
        node, parent = len(self._next), self._node(*key_above(row))
        self._first_child.append(0)
        self._last_child.append(0)
        self._next.append(0)
        if sibling := self._last_child[parent]:
            self._next[sibling] = node
        else:
            self._first_child[parent] = node
        self._last_child[parent] = node
        if row.record.event in STARTS and 0 <= row.record.seq < 1 << 63:
            if row.origin not in self._starts:
                self._starts[row.origin] = array("q"), array("I")
            seqs, nodes = self._starts[row.origin]
            seqs.insert(at := bisect_left(seqs, row.record.seq), row.record.seq)
            nodes.insert(at, node)
        self._labels.append(label)
        if len(self._labels) == _PACKED_TOGETHER:
            self._packed.append(zlib.compress(msgspec.msgpack.encode(self._labels), 1))
            self._labels = []

    def _node(self, origin: str, seq: int | None) -> int:
        if seq is None or origin not in self._starts:
            return _ROOT
        seqs, nodes = self._starts[origin]
        at = bisect_left(seqs, seq)
        return nodes[at] if at < len(seqs) and seqs[at] == seq else _ROOT

    def walk(self, *, only_tops: bool = False) -> Iterator[tuple[int, bool, Label]]:
        """Give each record's depth, whether it is the last of its siblings, and its label."""
        unpack = lru_cache(_UNPACKED)(lambda n: _decode(zlib.decompress(self._packed[n])))
        waiting = [(self._first_child[_ROOT], 0)]
        while waiting:
            node, depth = waiting.pop()
            group, at = divmod(node, _PACKED_TOGETHER)
            labels = unpack(group) if group < len(self._packed) else self._labels
            yield depth, not self._next[node], labels[at]
            if self._next[node]:
                waiting.append((self._next[node], depth))
            if self._first_child[node] and not only_tops:
                waiting.append((self._first_child[node], depth + 1))


def trees(rows: Iterable[Row], label: Callable[[Row], Label]) -> Iterator[Tree]:
    """Give each tree once a thousand later ones have begun, or at the end.

    Only the `label` of each row is kept, so the content of a long run need not fit in memory.
    """
    held: dict[str | None, Tree] = {}
    for row in rows:
        if (tree := held.get(trace := row.record.trace_id)) is None:
            tree = held[trace] = Tree(trace)
        tree.add(row, label(row))
        if len(held) > _TREES_HELD:
            yield held.pop(next(iter(held)))
    yield from held.values()
