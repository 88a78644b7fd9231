"""Applies rules to calls, and keeps each run's counts. It writes nothing, so replays use it."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from otel_witness.errors import UsageError
from otel_witness.guard.assessment import Assessment, Plan, Totals, add_up, evaluate, reading
from otel_witness.guard.cel import AnyOf, Expression
from otel_witness.guard.counters import EXACT, Amount, Counters, RunCounters
from otel_witness.guard.rules import Rules, Tally, tallies_read_by
from otel_witness.guard.shell_alias import with_alias
from otel_witness.guard.values import tame_text
from otel_witness.guard.variables import variables_of, what_came_of, with_run, withheld
from otel_witness.guard.verdicts import Finding, strictest
from otel_witness.locks import atomically
from otel_witness.recording.events import Call
from otel_witness.recording.outcomes import awaits_retry

_GROUP = 32
_MAX_PLANS = 4096


class RuleEngine:
    def __init__(
        self, rules: Rules, earlier: "RuleEngine | None" = None, *, is_shared: bool = True
    ) -> None:
        """Apply `rules`, going on with the counts of an `earlier` engine.

        Unless it `is_shared` among threads, it takes no lock.
        """
        self._atomically: Callable[..., Any] = atomically if is_shared else operator.call
        self.rules = with_alias(rules)
        self.timeouts = {rule.name: rule.timeout for rule in rules.rules}
        self.has_lasting = any(tally.is_lasting for tally in rules.tallies)
        self._runs: RunCounters = earlier._runs if earlier else RunCounters()
        self.plan_for = lru_cache(_MAX_PLANS)(self._make_plan)
        """Gives what can apply to a tool."""
        self._any_of = lru_cache(_MAX_PLANS)(self._make_any_of)

    def lasting_for(self, call: Call) -> list[Tally]:
        """List the tallies whose totals `assess` must be given."""
        return self.plan_for(call.name).lasting if self.has_lasting else []

    def assess(
        self,
        call: Call,
        arguments: bytes | None,
        replacing: Assessment | None = None,
        totals: Totals | None = None,
    ) -> Assessment:
        """Judge a snapshot of the arguments. A call that is not blocked counts from now on.

        Without `totals`, a rule that needs one asks, as for anything else that takes a wait.
        """
        tool = tame_text(call.name or "")
        plan = self.plan_for(tool)
        variables = variables_of(call, tool, arguments, plan.names)
        found: Assessment = self._atomically(
            self._assess, call, tool, plan, variables, replacing, totals
        )
        return found

    def _assess(
        self,
        call: Call,
        tool: str,
        plan: Plan,
        variables: dict[str, Any],
        replacing: Assessment | None,
        totals: Totals | None,
    ) -> Assessment:
        """Read the counts and add to them in one step, so that no two calls get the last place."""
        if replacing is not None:
            self.withdraw(replacing)
        history = self._runs.history_of(call)
        found = Assessment(tool, history, plan, variables, [], [], totals)
        return _judge(found, withheld(call, plan.names) if call.stoppable else None)

    def blank(self, call: Call, variables: dict[str, Any], history: Counters) -> Assessment:
        """Return an assessment with no findings, for a call whose run is kept elsewhere."""
        tool = tame_text(call.name or "")
        return Assessment(tool, history, self.plan_for(tool), variables, [], [])

    def reassess(self, was: Assessment, totals: Totals | None, unknown: str | None) -> Assessment:
        """Judge the same variables, in a run that no other thread has. `unknown` blocks it."""
        _count(was, False)
        found = Assessment(was.tool, was.history, was.plan, was.variables, [], [], totals)
        return _judge(found, unknown)

    def reinstate(self, assessment: Assessment) -> None:
        """Count a call that was let through, whatever the rules make of it now."""
        atomically(_count, assessment, True)

    def withdraw(self, assessment: Assessment) -> None:
        """Stop counting a call that will not run after all."""
        atomically(_count, assessment, False)

    def finish(
        self,
        call: Call,
        assessment: Assessment,
        *,
        ran: bool,
        came: dict[str, Any] | None = None,
        stays: bool = True,
    ) -> list[tuple[Tally, Amount]]:
        """Count a call's end, and return what its result adds to tallies that outlive a run.

        A server gives what `came` of the call, and whether it `stays` counted, as its sender said.
        """
        history, plan = assessment.history, assessment.plan
        variables = (
            assessment.variables | (came or what_came_of(call)) if ran and plan.after else None
        )
        lasting: list[tuple[Tally, Amount]] = []

        def count() -> None:
            _count(assessment, ran and (stays if came else not awaits_retry(call)))
            history.count((assessment.tool, call.outcome))
            history.meet(call.delegate)
            if variables is not None:
                known = with_run(variables, history, plan)
                reading(history, add_up, history, plan.after, known, lasting)

        self._atomically(count)
        return lasting

    def _make_plan(self, tool: str | None) -> Plan:
        """Leave out each rule and tally that is false for this tool, whatever else holds."""
        known = {"tool": tame_text(tool)} if tool else {}
        rules = [rule for rule in self.rules.rules if not rule.when.is_false(known)]
        tallies = [tally for tally in self.rules.tallies if not tally.when.is_false(known)]
        groups = [rules[start : start + _GROUP] for start in range(0, len(rules), _GROUP)]
        expressions = [rule.when for rule in rules]
        expressions += [one for tally in tallies for one in (tally.when, tally.add) if one]
        names = tallies_read_by(*expressions)
        read = [tally for tally in self.rules.tallies if tally.name in names]
        return Plan(
            [(self._any_of(*(rule.when for rule in group)), group) for group in groups],
            [tally for tally in tallies if not tally.after],
            [tally for tally in tallies if tally.after],
            frozenset().union(*(expression.names for expression in expressions)),
            [(tally.variable, tally.key) for tally in read if not tally.is_lasting],
            [tally for tally in dict.fromkeys(read + tallies) if tally.is_lasting],
        )

    def _make_any_of(self, *conditions: Expression) -> AnyOf | None:
        try:
            return self.rules.language.any_of(conditions) if len(conditions) > 1 else None
        except UsageError:  # too long or deep together
            return None


def _judge(found: Assessment, unknown: str | None) -> Assessment:
    if unknown:
        found.findings.append(Finding("guard", "guard", "block", unknown))
    else:
        history, totals = found.history, found.totals
        variables = with_run(found.variables, history, found.plan)
        reading(history, evaluate, found, variables | totals.known if totals else variables)
    if not found.findings or strictest(found.findings) != "block":
        _count(found, True)
    return found


def _count(assessment: Assessment, counted: bool) -> None:
    if assessment.counted == counted:
        return
    history, tool, change = assessment.history, assessment.tool, 1 if counted else -1
    assessment.counted = counted
    history.count((), change)
    history.count((tool,), change)
    for tally, amount in assessment.amounts:
        history.add(tally, amount if counted else EXACT.minus(amount))
    if change > 0:
        assessment.previous, history.previous = history.previous, tool
    elif history.previous == tool:
        history.previous = assessment.previous
