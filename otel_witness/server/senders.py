"""Follows a service's journal to know how far each sender has come, and which calls are open.

Each stored event has its sender and counter in its line, so the journal is the only authority, and
every replica comes to the same answers. A snapshot only saves reading it from the start.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

import msgspec

from otel_witness.api.events import Run, SentEvent
from otel_witness.errors import EvidenceError
from otel_witness.log.chain import Chain
from otel_witness.log.deferred import checksum
from otel_witness.log.own import family
from otel_witness.log.reader import LogReader
from otel_witness.recording.recent import remember
from otel_witness.records.lines import split_lines
from otel_witness.records.schema import FORKED, Event, Record, decode_record
from otel_witness.tlog.merkle import leaf_hash

MAX_OPEN = 50_000
"""Past this many open calls and runs, the oldest are given up. An outcome is then a late result."""
MAX_DEFERRED = 100_000
VERDICTS = (Event.EVALUATION, Event.APPROVAL)
_MAX_RUNS, _MAX_JUDGED = 8, 2000


def verdict_mark(one: Record | SentEvent) -> str:
    return f"{one.verdict} {bool(one.enforced):d} {one.count or 0} {(one.policy or '')[:8]}"


class Sender(msgspec.Struct, array_like=True):
    next: int = 0
    """The counter of the event that is due."""
    runs: list[Run] = []
    """Where its latest events are. The last of them is event `next - 1`."""
    last_us: int = 0
    process: str | None = None
    """Is set from its process's start until it stops or is lost."""
    started_at: tuple[str, int] = ("", 0)
    has_stopped: bool = False
    is_forked: bool = False

    def locate(self, first: int, end: int) -> list[Run]:
        """Say where its events from `first` to `end` are. All must be stored."""
        found, after = [], self.next
        for run in reversed(self.runs):
            begin = after - run.count
            if (count := min(after, end) - max(begin, first)) > 0:
                found.append(Run(run.origin, run.seq + max(first - begin, 0), count))
            after = begin
        if (unknown := min(after, end) - first) > 0:
            found.append(Run(None, 0, unknown))
        return found[::-1]


class Senders(msgspec.Struct):
    """What the records of a service say, up to `size` in the journal `journal`."""

    journal: str = ""
    origin: str = ""
    size: int = 0
    prev: str = ""
    by_id: dict[str, Sender] = {}
    open_calls: dict[int, str | None] = {}
    """The sender of each decision in this journal that has no outcome."""
    open_runs: dict[int, str | None] = {}
    deferred: dict[int, None] = {}
    """Checksums of the latest calls that were deferred, so that no other is looked up."""
    policies: dict[str, int] = {}
    """Where the server last stored the text of each of its rules."""
    judged: dict[int, list[str]] = {}
    """The server's verdicts on each open call."""
    judged_lately: dict[int, list[str]] = {}
    """The same, on the latest calls that have ended."""

    def verdicts_on(self, seq: int) -> list[str]:
        return self.judged.get(seq, []) + self.judged_lately.get(seq, [])

    def _note_own(self, record: Record) -> None:
        seq = record.parent if record.decision is None else record.decision
        if record.event == Event.POLICY and record.policy:
            self.policies = dict([*self.policies.items()][-64:]) | {record.policy: record.seq}
        elif record.event in VERDICTS and seq is not None:
            is_open = seq in self.open_calls
            marks, most = (self.judged, MAX_OPEN) if is_open else (self.judged_lately, _MAX_JUDGED)
            remember(marks, seq, [*marks.get(seq, ()), verdict_mark(record)], most)

    def note(self, record: Record) -> None:
        event, name = record.event, record.sender
        if event == Event.PRE_TOOL_USE:
            _add(self.open_calls, record)
        elif event == Event.POST_TOOL_USE:
            if record.decision is not None and record.decision_origin is None:
                self.open_calls.pop(record.decision, None)
                if marks := self.judged.pop(record.decision, None):
                    remember(self.judged_lately, record.decision, marks, _MAX_JUDGED)
            if record.outcome == "deferred":
                remember(self.deferred, checksum(record.tool, record.call_id), None, MAX_DEFERRED)
        elif event == Event.USER_PROMPT_SUBMIT and name is not None:
            _add(self.open_runs, record)
        elif event == Event.STOP and record.parent is not None:
            self.open_runs.pop(record.parent, None)
        if name is None:
            self._note_own(record)
            return
        sender = self.by_id.get(name) or self.by_id.setdefault(name, Sender())
        if record.counter is not None and record.counter >= sender.next:
            runs = sender.runs = sender.runs if record.counter == sender.next else []
            last = runs[-1] if runs else None
            if last and last.seq + last.count == record.seq and last.origin == self.origin:
                last.count += 1
            else:
                runs.append(Run(self.origin, record.seq, 1))
                del runs[:-_MAX_RUNS]
            sender.next, sender.last_us = record.counter + 1, record.time_us
        if event == Event.PROCESS_START:
            sender.process, sender.started_at = record.process, (self.origin, record.seq)
            sender.has_stopped, sender.is_forked = False, record.reason == FORKED
        elif event == Event.PROCESS_STOP or event == Event.PROCESS_LOST:
            sender.process, sender.has_stopped = None, event == Event.PROCESS_STOP

    def follow(self, end: Chain) -> None:
        """Read on to a journal's end. After an EvidenceError, this must be thrown away."""
        if self.origin != end.origin:
            self._move_to(end)
        if self.size < end.size:
            self._read(end.lines_from(self.size))
        if (self.size, self.prev) != (end.size, end.prev):
            raise EvidenceError("the records are not those that were followed")

    def _read(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            record = decode_record(line)
            if record.seq != self.size or (self.prev and record.prev != self.prev):
                raise EvidenceError(f"record {self.size} does not follow the one before it")
            self.note(record)
            self.size, self.prev = self.size + 1, leaf_hash(line).hex()

    def _move_to(self, end: Chain) -> None:
        """Read the rest of each journal before this one, as far as it can be read."""
        journals = [one.name for one in family(*end.dirs)]
        if self.journal not in journals[: journals.index(end.dirs.name)]:
            self.begin(end.dirs.name, end.origin, LogReader.of(end.dirs).segments.firsts[-2:][0])
            return
        running = {name: one.process for name, one in self.by_id.items()}
        for name in journals[journals.index(self.journal) : journals.index(end.dirs.name)]:
            with suppress(EvidenceError):
                reader = LogReader.of(end.dirs._replace(name=name))
                firsts = reader.segments.firsts
                if name != self.journal:
                    self.begin(name, reader.header().origin or "", firsts[0])
                for first in firsts[max(sum(n <= self.size for n in firsts) - 1, 0) :]:
                    blocks = reader.segments.blocks_if_kept(first)
                    lines = (line for block in blocks for line in split_lines(block))
                    self._read(islice(lines, max(self.size - first, 0), None))
        for name, one in self.by_id.items():  # nothing vouched for those lines
            one.process = one.process and running.get(name)
        self.begin(end.dirs.name, end.origin, LogReader.of(end.dirs).first_seq())

    def begin(self, journal: str, origin: str, size: int) -> None:
        self.journal, self.origin, self.size, self.prev = journal, origin, size, ""
        self.open_calls, self.open_runs = {}, {}
        self.policies, self.judged, self.judged_lately = {}, {}, {}


def _add(opened: dict[int, str | None], record: Record) -> None:
    opened[record.seq] = record.sender
    if len(opened) > MAX_OPEN:
        for seq in list(islice(opened, MAX_OPEN // 4)):
            del opened[seq]
