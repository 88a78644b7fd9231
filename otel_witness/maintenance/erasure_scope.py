"""Chooses the records whose content is to be erased."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from otel_witness.maintenance.erasure_messages import Repeated
from otel_witness.query.calls import above, start_of
from otel_witness.query.duplicates import proxied_calls
from otel_witness.query.filters import Filter
from otel_witness.query.records import Reader, Row
from otel_witness.records import search, terms
from otel_witness.records.schema import PROCESS_EVENTS, RESUMED, STARTS, Event, Record
from otel_witness.records.terms import folded

ABOUT_THE_JOURNAL = frozenset(
    {Event.JOURNAL_OPEN, Event.GAP, Event.REPAIR, Event.ERASURE, Event.HOLD}
    | {Event.PRUNE, Event.ROTATION, Event.ACCESS}
    | PROCESS_EVENTS
)
_MAX_ROUNDS = 8
_ZEROS = memoryview(bytes(1 << 16))
_HANDOFFS = Event.HANDOFF_SENT, Event.HANDOFF_RECEIVED


class Subject(NamedTuple):
    """What to forget. Exactly one is given."""

    seqs: frozenset[int] = frozenset()
    user: str | None = None
    conversation: str | None = None
    before_us: int | None = None
    where: Callable[[Row], bool] | None = None
    """A condition on one record, such as a `query.where.Where`."""

    @property
    def owner(self) -> tuple[str, str] | None:
        """The payload member that names the subject, and its value."""
        if self.user is not None:
            return "user_id", self.user
        return None if self.conversation is None else ("conversation_id", self.conversation)


class Marks:
    """A set of seqs, in a byte each."""

    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self._marked, self._count = bytearray(), 0
        for begin, end in ranges:
            self.add(begin, end)

    def add(self, begin: int, end: int) -> None:
        marked = self._marked
        while (lacking := end - len(marked)) > 0:
            marked += _ZEROS[:lacking]
        self._count += marked.count(0, begin, end)
        marked[begin:end] = b"\1" * (end - begin)

    def update(self, other: "Marks") -> None:
        for begin, end in other.ranges():
            self.add(begin, end)

    def __contains__(self, seq: object) -> bool:
        return type(seq) is int and 0 <= seq < len(self._marked) and self._marked[seq] == 1

    def __len__(self) -> int:
        return self._count

    def take_out(self, other: "Marks") -> int:
        """Remove the seqs that `other` has, and count those removed."""
        before = len(self)
        for begin, end in other.ranges(0, len(self._marked)):
            self._count -= self._marked.count(1, begin, end)
            self._marked[begin:end] = bytes(len(self._marked[begin:end]))
        return before - len(self)

    def any_between(self, begin: int, end: int | None) -> bool:
        return self._marked.find(1, begin, end) >= 0

    def has_all(self, begin: int, end: int) -> bool:
        return end <= len(self._marked) and self._marked.find(0, begin, end) < 0

    def ranges(self, begin: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
        marked = self._marked
        while (begin := marked.find(1, begin, end)) >= 0:
            if (stop := marked.find(0, begin, end)) < 0:
                stop = len(marked) if end is None else min(end, len(marked))
            yield begin, stop
            begin = stop


class ErasureScope:
    """The records of one journal to erase: those of the subject, and those linked to them."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.marks = Marks()
        self.starts = Marks()
        """The calls and agents whose records all go, even if the first has no content left."""
        self.handoffs: set[str] = set()
        """What each has in common with its other side, which holds the same content."""
        self.traces: set[str] = set()
        self.resumed: set[tuple[str | None, str]] = set()
        """The trace and the user of each run in which another resumed a call of the subject's."""
        self.other_cases: set[str] = set()
        """Ids that differ from the subject's only until `folded`. Their records are not marked."""
        self.repeated = Repeated()
        """What model calls may hold again. All that is a person's, or is old, goes anyway."""
        self.approvals: set[int] = set()
        """Those of `marks` that are approvals."""
        self.has_mcp = False
        """One of `starts` is a call that a hook and a proxy may both have recorded."""
        self.unsearched = 0
        self.read = 0
        """How many signed records the latest search read, or knew from the index."""
        self._under: list[str] = []
        """For a person, the terms of whatever may stand directly under each of `starts`."""

    def search(
        self, reader: Reader, note: Callable[[Row], None] = lambda _: None, end: int | None = None
    ) -> None:
        """Add from one copy of the journal, up to record `end`. `note` gets each row looked at."""
        for row in self._direct(reader, note, end):
            self._add_with_start(row)
            if self.subject.user is not None:
                self._add_resuming_run(row)
            if self.subject.owner and row.record.trace_id:
                self.traces.add(row.record.trace_id)
        self._add_linked(reader)

    def add(self, row: Row, resumed: Set[tuple[str | None, str]] = frozenset()) -> None:
        """Add one record, unless it names somebody else than the subject and those of `resumed`."""
        if row.record.seq not in self.marks and (
            self._is_subjects(row) is not False or (row.record.trace_id, _user(row)) in resumed
        ):
            self._mark(row)

    def add_handoffs(self, reader: Reader, keys: Set[str]) -> None:
        """Add each side of these handoffs. One made by token brings its call or its agent."""
        before = len(self.starts)
        for row in reader.find(search.events(*_HANDOFFS)):
            if keys.isdisjoint(_handoff_keys(row)) or self._is_subjects(row) is False:
                continue
            self._mark(row)
            record = row.record
            if record.binding and not record.decision_origin and (seq := above(record)) is not None:
                if (start := reader.row(seq)) is not None:
                    self.add(start)
                if self.subject.owner and record.event == Event.HANDOFF_RECEIVED:
                    self.traces.update(filter(None, [record.trace_id]))
        if len(self.starts) > before:
            self._add_linked(reader)

    def _direct(
        self, reader: Reader, note: Callable[[Row], None], end: int | None
    ) -> Iterator[Row]:
        subject = self.subject
        if subject.seqs:
            seqs = (seq for seq in sorted(subject.seqs) if end is None or seq < end)
            for row in filter(None, map(reader.row, seqs)):
                note(row)
                yield row
            return
        self.read, skipped = 0, reader.skipped
        wanted = self._terms()
        for row in reader.select(wanted, end) if wanted else reader.rows(Filter(), end=end):
            self.read += row.signed
            if subject.before_us is not None:
                if row.time_us < subject.before_us:
                    note(row)
                    yield row
                continue
            note(row)
            if subject.where(row) if subject.where else self._is_subjects(row):
                yield row
            self.unsearched += row.altered
        self.read += reader.skipped - skipped

    def _terms(self) -> list[str]:
        """Give the terms of the only records that a search must see, or none if it needs all."""
        owner = self.subject.owner
        return [terms.person(*owner)] if owner else []

    def _is_subjects(self, row: Row) -> bool | None:
        """Give True if the payload names the subject, False if another, and None if nobody.

        A caller's claim to be the subject is enough. A claim to be another proves nothing.
        """
        if (owner := self.subject.owner) is None or (salted := row.salted) is None:
            return None
        member, wanted = owner
        if member.encode() not in salted:
            return None
        payload = row.payload or {}
        named = payload.get(member)
        for found in named, payload.get("claimed_user_id") if member == "user_id" else None:
            if found is not None and folded(text := str(found)) == folded(wanted):
                if text == wanted:
                    return True
                self.other_cases.add(text)
        return None if named is None else False

    def _mark(self, row: Row) -> None:
        record = row.record
        if record.event in STARTS and (row.signed or row.salted is not None):
            if self.subject.owner and record.seq not in self.starts:
                self._under.append(terms.link(record.seq))
                self._under += [terms.trace(record.trace_id)] if record.trace_id else []
            self.starts.add(record.seq, record.seq + 1)
            self.has_mcp = self.has_mcp or bool(search.mcp_calls(row.line + b"\n"))
            if self.subject.seqs or self.subject.where:
                self.repeated.add(row)
        if record.event not in ABOUT_THE_JOURNAL and (row.salted is not None or row.altered):
            self.marks.add(record.seq, record.seq + 1)
            if record.event in _HANDOFFS:
                self.handoffs |= _handoff_keys(row)
            elif record.event == Event.APPROVAL and self.subject.before_us is None:
                self.approvals.add(record.seq)

    def _add_with_start(self, row: Row) -> None:
        """Add a record and what it is part of, as a user may be named only late in a run."""
        self._mark(row)
        while (seq := self._link(row.record)) is not None and seq < row.record.seq:
            if seq in self.starts or (start := row.reader.row(seq)) is None:
                break
            if self._is_subjects(start) is False:
                break
            self._mark(row := start)

    def _add_resuming_run(self, row: Row) -> None:
        """Add the starts above a resumed call. Its run repeats the subject's conversation."""
        payload, trace = row.payload or {}, row.record.trace_id
        if row.record.event == Event.APPROVAL and payload.get("channel") == RESUMED:
            self.resumed.add((trace, str(payload.get("by"))))
        while "resumes" in payload and (seq := self._link(row.record)) is not None:
            if seq >= row.record.seq or (start := row.reader.row(seq)) is None:
                break
            if self._is_subjects(start) is False:
                self.resumed.add((trace, _user(start)))
            self._mark(row := start)

    def _add_linked(self, reader: Reader) -> None:
        """Add the later records of the calls and agents that were added."""
        if (first := next(self.starts.ranges(), None)) is None:
            return
        # An erasure by age marks a long run of records, which need not be read a second time.
        begin = next((end for at, end in self.marks.ranges() if at <= first[0] < end), first[0])
        lines, followed = search.near_links_to(self.starts), 0
        # An index gives what is under the starts known so far, and that may have further starts.
        for left in range(_MAX_ROUNDS if self.subject.owner and reader.summaries else 0, -1, -1):
            wanted, followed = set(self._under[followed:]), len(self._under)
            for row in reader.find(search.Indexed(lines, wanted) if left else lines, begin):
                if self._link(row.record) in self.starts:
                    self.add(row, self.resumed)
            if followed == len(self._under):
                break

    def _link(self, record: Record) -> int | None:
        """Give the seq that ties a record in: for a person the whole run, else only its call."""
        if record.decision_origin:
            return None
        return above(record) if self.subject.owner else start_of(record)


def _user(row: Row) -> str:
    return str((row.payload or {}).get("user_id"))


def _handoff_keys(row: Row) -> set[str]:
    """Give what both sides share. With a token, that is its secret even if the state changed."""
    secret = (row.payload or {}).get("secret") if row.record.binding else None
    return {str(one) for one in (row.record.commitment, row.record.binding, secret) if one}


def widen(journals: Sequence[tuple[ErasureScope, Sequence[Reader]]]) -> None:
    """Add what other journals hold of the content that their searches chose.

    Each scope comes with the copies of its journal, of which the first is the most recent.
    """
    followed: set[str] = set()
    while True:  # the receiver of a handoff may have made another
        _follow_calls(journals)
        handoffs = set[str]().union(*(scope.handoffs for scope, _ in journals)) - followed
        before = sum(len(scope.starts) + len(scope.traces) for scope, _ in journals)
        for scope, readers in journals if handoffs else ():
            for reader in reversed(readers):
                scope.add_handoffs(reader, handoffs)
        followed |= handoffs
        if before == sum(len(scope.starts) + len(scope.traces) for scope, _ in journals):
            break
    repeated = [scope.repeated for scope, _ in journals if scope.repeated]
    for scope, readers in journals if repeated else ():
        for reader in readers:
            for row in reader.find(search.events(Event.MODEL_CALL)):
                if any(one.is_in(row) for one in repeated):
                    scope.add(row)


def _follow_calls(journals: Sequence[tuple[ErasureScope, Sequence[Reader]]]) -> None:
    """Add the records that other processes and later journals have of the same runs and calls."""
    scopes = {readers[0].origin: scope for scope, readers in journals}
    copies = [(scope, reader) for scope, readers in journals for reader in readers]
    # Another process's records of the same run, such as an MCP server's, name nobody.
    if traces := set[str]().union(*(scope.traces for scope in scopes.values())):
        lines = search.in_traces(traces)
        for scope, reader in copies:
            # Links do not reach a resumed run's records in other journals, as with `per_agent`.
            elsewhere = {one for s in scopes.values() if s is not scope for one in s.resumed}
            for row in reader.find(lines):
                scope.add(row, elsewhere)
    # A call may end in the journal that succeeded its own.
    for scope, reader in copies if len(scopes) > 1 else ():
        for row in reader.find(search.linked_elsewhere):
            earlier = scopes.get(row.record.decision_origin or "")
            if earlier is not None and row.record.decision in earlier.starts:
                scope.add(row)
    has_mcp = any(scope.has_mcp for scope in scopes.values())
    for call in proxied_calls([readers[0] for _, readers in journals if has_mcp]):
        rows = [*call.host.rows, *call.proxy_rows]
        if any(row.record.seq in scopes[row.origin].starts for row in rows):
            for row in rows:
                scopes[row.origin].add(row)
