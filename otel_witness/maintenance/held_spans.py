"""Records the waiting spans that an erasure is about, so that it finds their content in a vault."""

from collections.abc import Set
from contextlib import closing

from otel_witness.errors import StorageError, UsageError
from otel_witness.log.layout import Home, is_database, local_home
from otel_witness.maintenance.erasure_scope import Subject
from otel_witness.recording.events import Activity, ModelCall
from otel_witness.records.terms import folded
from otel_witness.settings import read_settings
from otel_witness.sources import users
from otel_witness.sources.spans import context_attribute, dialects
from otel_witness.sources.spans.assembly import timeline
from otel_witness.sources.spans.assembly.assembler import Assembler
from otel_witness.sources.spans.assembly.held_span import HeldSpan


class HeldSpans:
    """Chooses the subject's spans. Everyone else's stay held, so that they keep their lineage."""

    def __init__(self, subject: Subject, traces: Set[str]) -> None:
        """Start from the `traces` that the journals already show to be the subject's."""
        self._subject, self._known = subject, traces
        self.recorded: set[str] = set()
        """The traces of which spans were chosen."""
        self.other_cases: set[str] = set()
        self.problems: list[str] = []
        self._undecided = 0

    def record(self, home: Home, *, dry_run: bool) -> None:
        def choose(trace: bytes, spans: list[HeldSpan], recorded: dict[int, HeldSpan]) -> set[int]:
            chosen = self._choose(trace.hex(), spans, recorded)
            self.recorded.update([trace.hex()] if chosen else [])
            return set() if dry_run else chosen

        try:
            database = home.url if is_database(home) else None
            settings = read_settings(local_home(home))._replace(database=database)
            with closing(Assembler(settings)) as assembler:
                if foreign := assembler.record_chosen(choose):
                    why = "they are under a key that is not at hand"
                    self.problems.append(f"{foreign} held trace(s) were not searched: {why}")
        except (StorageError, UsageError) as error:
            self.problems.append(f"the held spans were not searched: {error}")
        if self._undecided:
            self.problems.append(
                f"{self._undecided} held span(s) wait for a parent, and may turn out to match: "
                "run this again once they are recorded, or after `seal --held`"
            )

    def _choose(self, trace: str, spans: list[HeldSpan], recorded: dict[int, HeldSpan]) -> set[int]:
        subject, held = self._subject, {span.span_id: span for span in spans}
        if subject.before_us is not None:
            return {s.span_id for s in spans if s.start_ns // 1000 < subject.before_us}
        waiting = _waiting(held, recorded)
        if subject.owner is None:  # a condition needs records, and a whole trace loses nothing
            with_content = sum(map(_has_content, held.values()))
            self._undecided += with_content if waiting else 0
            return set(held) if with_content and not waiting else set()
        member, wanted = subject.owner
        named = {s.span_id: who for s in spans if (who := _named(s, member)) is not None}
        names = set(named.values())
        self.other_cases |= {one for one in names - {wanted} if folded(one) == folded(wanted)}
        is_subjects = trace in self._known or wanted in names
        if is_subjects and names <= {wanted}:
            return set(held)
        chosen = set()
        for span_id, who in _inherited(held, named).items():
            if who == wanted or (who is None and is_subjects and span_id not in waiting):
                chosen.add(span_id)
            elif who is None and span_id in waiting:
                self._undecided += _has_content(held[span_id])
        return chosen


def _has_content(span: HeldSpan) -> bool:
    return bool(span.name) and span.summary is None


def _named(span: HeldSpan, member: str) -> str | None:
    """Give the user or conversation that a span itself names."""
    found = None
    if _has_content(span):
        try:
            found = dialects.identify(view := span.view(0))
            if found is None and dialects.is_model_call(view):
                found = dialects.fill_model_call(ModelCall(), view)
        except Exception:  # a replay makes a gap of such a span, and its attributes may still tell
            found = None
    found = found or Activity()
    if getattr(found, member) is None:
        users.fill_whose(found, (span.attributes or {}).get)
        context_attribute.apply(found, span.attributes or {})
    return None if (value := getattr(found, member)) is None else str(value)


def _inherited(spans: dict[int, HeldSpan], given: dict[int, str]) -> dict[int, str | None]:
    """Give each span the value of the nearest one, from itself upward, that has one."""
    found: dict[int, str | None] = dict(given)
    for span_id in spans:
        path, above = [], span_id
        while above in spans and above not in found:
            path.append(above)
            found[above] = None  # so that a cycle of parents ends
            above = spans[above].parent_id or -1
        found.update(dict.fromkeys(path, found.get(above)))
    return found


def _waiting(held: dict[int, HeldSpan], recorded: dict[int, HeldSpan]) -> set[int]:
    """Find the held spans that cannot be followed up to a root."""
    every = recorded | held
    if not timeline.lacks_ancestors(held.values(), every):
        return set()
    roots = {span.span_id: "root" for span in every.values() if span.parent_id is None}
    return {span_id for span_id, root in _inherited(every, roots).items() if not root} & set(held)
