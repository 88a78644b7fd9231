"""Plays recorded runs past a rules file, to show what it would have done."""

from collections.abc import Container, Iterable, Iterator
from copy import copy
from functools import partial
from itertools import starmap
from math import inf
from typing import Any, cast

from msgspec import UNSET, Struct

from otel_witness.guard.assessment import Assessment, Totals
from otel_witness.guard.ledger import Charge, Ledger
from otel_witness.guard.rule_engine import RuleEngine
from otel_witness.guard.rules import Rules
from otel_witness.guard.values import freeze, without_markers
from otel_witness.guard.variables import OF_ARGUMENTS, OF_THE_RUN
from otel_witness.guard.verdicts import Finding, Verdict, strictest
from otel_witness.log.layout import family_name
from otel_witness.log.tallies import MemoryTallies
from otel_witness.query.calls import View, Views, key_of
from otel_witness.query.records import Row
from otel_witness.recording.events import Agent, Call
from otel_witness.records.payload import TYPES
from otel_witness.records.schema import Event
from otel_witness.records.search import payloads_with

_OF_CALLS = frozenset({Event.PRE_TOOL_USE, Event.TOOL_ARGUMENTS, Event.POST_TOOL_USE})
_may_have_marker = payloads_with(TYPES, text="[REDACTED:")


class Replayed(Struct):
    decision: Row
    verdict: Verdict
    findings: list[Finding]
    arguments_known: bool
    redacted: bool


class _Judged(Struct):
    """What the rules have made of a call."""

    is_known: bool
    redacted: bool
    assessment: Assessment | None = None
    """None if no rule can apply to the call, and none can count it."""
    charge: Charge | None = None


class Replay:
    """Judges each recorded call with the arguments that its body got.

    A call that the rules block counts as never made, and one that they ask about as approved.
    """

    def __init__(self, rules: Rules) -> None:
        self._engine = RuleEngine(rules, is_shared=False)
        self._reads_results = any(tally.after for tally in rules.tallies)
        self.reads_runs = bool(rules.tallies) or any(
            name in rule.when.source for rule in rules.rules for name in (*OF_THE_RUN, "depth")
        )
        """False only if no verdict can depend on anything but its own call."""
        self.opens = {Event.PRE_TOOL_USE, *([Event.POST_TOOL_USE] if self._reads_results else [])}
        """The events whose content it reads for every call."""
        self._ledger = Ledger(MemoryTallies(inf), lambda call: family_name(call.log))
        self._any_run = Agent()
        self._begin(None)

    def _begin(self, strays: list[Row] | None) -> None:
        self._views, self._strays = Views(), strays
        self._open: dict[View, _Judged | None] = {}
        """Each open call, with None while its arguments may yet come with its outcome."""
        self._activities: dict[View, Agent | Call] = {}

    def for_part(self) -> "Replay":
        """Make one with nothing open, for rows whose calls may begin or end outside them."""
        (other := copy(self))._begin([])
        return other

    def lines_left(self) -> list[bytes]:
        """Give, in order, a part's lines about the calls that did not both begin and end in it."""
        rows = [*(self._strays or ()), *(row for view in self._open for row in view.rows)]
        return [row.line for row in sorted(rows, key=key_of)]

    def play(self, rows: Iterable[Row]) -> Iterator[Replayed]:
        """Give each call's verdict as the call ends, since its arguments may change until then."""
        yield from filter(None, map(self.add, rows))
        yield from self.unfinished()

    def add(self, row: Row) -> Replayed | None:
        """Play one row, and give the verdict on the call that it ends."""
        event = row.record.event
        if not (event in _OF_CALLS or self.reads_runs):
            return None
        if (view := self._views.add(row)) is None:
            if self._strays is not None:
                self._strays.append(row)
        elif row is view.start:
            if self.reads_runs:
                self._place(view)
            if event == Event.PRE_TOOL_USE:
                given = _arguments(view) if row.record.tool else UNSET
                self._open[view] = None if given is UNSET else self._judge(view, given, None)
        elif row is view.end:
            found = self._finish(view, self._open.pop(view)) if view in self._open else None
            self._activities.pop(view, None)
            return found
        elif event == Event.TOOL_ARGUMENTS and view in self._open:
            self._open[view] = self._judge(view, _arguments(view), self._open[view])
        return None

    def unfinished(self) -> Iterator[Replayed]:
        """Give the verdicts on the calls that have not ended, once all rows have been played."""
        return starmap(self._finish, self._open.items())

    def has_open_run(self, traces: Container[str | None]) -> bool:
        tops = (view for view in self._activities if view.parent is None and not view.is_call)
        return any(view.start.record.trace_id in traces for view in tops)

    def _place(self, view: View) -> None:
        activity = _call(view.start) if view.is_call else Agent(name=view.start.record.agent)
        self._activities[view] = activity
        if view.parent is not None and (parent := self._activities.get(view.parent)) is not None:
            activity.scope = parent if isinstance(parent, Agent) else parent.scope
            if isinstance(parent, Call) and isinstance(activity, Agent):
                parent.delegate = activity

    def _judge(self, view: View, given: Any, before: _Judged | None) -> _Judged:
        judged, tool = _unmarked(given, view.rows), view.tool
        found = _Judged(given is not UNSET, judged is not given)
        plan = self._engine.plan_for(tool)
        if self.reads_runs:
            call = cast(Call, self._activities[view])
        elif plan.groups:
            (call := _call(view.start)).scope = self._any_run
        else:
            return found
        call.name, call.input, decided = tool, given, view.start.payload_to_judge
        if "paths" in decided:
            call.paths = decided["paths"] if given == decided.get("arguments") else None
        cut = decided.get("possibly_cut")
        is_cut = type(given) is str and isinstance(cut, list) and "arguments" in cut
        is_read = not (given is UNSET or is_cut or plan.names.isdisjoint(OF_ARGUMENTS))
        arguments = freeze(judged) if is_read else None
        if before is not None:
            found.assessment, found.charge = before.assessment, before.charge
        if plan.lasting:
            found.charge = self._ledger.begin(call, plan.lasting, found.charge)
            self._ledger.judge(found.charge, partial(self._assess, call, found, arguments))
        else:
            self._assess(call, found, arguments, None)
        return found

    def _assess(
        self, call: Call, state: _Judged, arguments: bytes | None, totals: Totals | None
    ) -> Assessment:
        state.assessment = self._engine.assess(call, arguments, state.assessment, totals)
        return state.assessment

    def _finish(self, view: View, state: _Judged | None) -> Replayed:
        state = state or self._judge(view, _arguments(view), None)
        findings: list[Finding] = []
        verdict: Verdict = "allow"
        if (assessment := state.assessment) is not None:
            if view.end and self.reads_runs:
                call = cast(Call, self._activities[view])
                self._count_end(view.end, call, assessment, state.charge)
            if findings := assessment.findings:
                verdict = strictest(findings)
        return Replayed(view.start, verdict, findings, state.is_known, state.redacted)

    def _count_end(
        self, end: Row, call: Call, assessment: Assessment, charge: Charge | None
    ) -> None:
        call.result = None
        if self._reads_results and assessment.counted and (payload := end.payload_to_judge):
            came = [payload.get("result"), payload.get("error")]
            call.result, call.error = _unmarked(came, [end])
        call.outcome = (end.record.outcome or "unknown") if assessment.counted else "denied"
        amounts = self._engine.finish(call, assessment, ran=assessment.counted)
        if charge is not None or amounts:
            call.ended_us = end.time_us
            self._ledger.end(call, charge, assessment.counted, amounts)


def _arguments(view: View) -> Any:
    return view.with_arguments().payload_to_judge.get("arguments", UNSET)


def _unmarked(value: Any, rows: list[Row]) -> Any:
    """Take markers out of a value from these rows, unless the bytes that were read show none."""
    for row in rows:
        if (salted := vars(row).get("salted")) and _may_have_marker(salted):
            return without_markers(value)
    return value


def _call(decision: Row) -> Call:
    record, payload = decision.record, decision.payload_to_judge
    return Call(
        agent=record.agent,
        service=decision.origin,
        log=decision.journal,
        started_us=decision.time_us,
        trace_id=record.trace_id,
        late=record.capture == "after",
        user_id=payload.get("user_id"),
        conversation_id=payload.get("conversation_id"),
        attributes=(given := payload.get("attributes")) and without_markers(given),
    )
