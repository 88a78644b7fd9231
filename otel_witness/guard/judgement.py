"""Holds what the guard has made of one call, and takes the snapshots of its arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import UNSET

from otel_witness.guard.coerced import as_changed, is_single_value
from otel_witness.guard.values import freeze, thaw, without_markers
from otel_witness.guard.verdicts import Finding
from otel_witness.recording.events import Call
from otel_witness.recording.withheld import is_withheld_from

if TYPE_CHECKING:
    from otel_witness.guard.assessment import Assessment, Totals
    from otel_witness.guard.counters import Amount
    from otel_witness.guard.ledger import Charge, Ledger
    from otel_witness.guard.remote_calls import RemoteCall
    from otel_witness.guard.rule_engine import RuleEngine
    from otel_witness.guard.rules import Tally
    from otel_witness.redaction.redactor import Redactor

_PLAIN = (str, int, float, bool, list, tuple, dict)


class Judgement(msgspec.Struct):
    """What has been made of one call, by however many hooks have asked."""

    engine: "RuleEngine | None" = None
    """The rules that were in force as it started. It keeps them."""
    charge: "Charge | None" = None
    recorded: bytes | None = None
    """The arguments as the decision has them."""
    snapshot: bytes | None = None
    """The arguments as they were last judged."""
    real: Any = UNSET
    """The arguments that the body will get, once a decorator has shown them."""
    assessment: "Assessment | None" = None
    findings: list[Finding] = []
    """All but those of the rules."""
    digests: list[str] = []
    written: list[Finding] | None = None
    approved: tuple[set[str], Any] | None = None
    """Who asked, and the arguments that the approver saw."""
    asked: bool = False
    awaits_totals: bool = False
    cleared: bool = False
    secured: bool = False
    refusal: str | None = None
    stopped: bool = False
    result_amounts: "Sequence[tuple[Tally, Amount]]" = ()
    """What its result adds to tallies that outlive a run."""
    remote: "RemoteCall | None" = None
    served: list[Finding] = []
    """What a server's rules found. The server has recorded that."""
    approvals: int = 0
    served_by: str | None = None
    timeouts: dict[str, float] = {}

    def all_findings(self) -> list[Finding]:
        return self.served + (self.assessment.findings if self.assessment else []) + self.findings

    @property
    def policy(self) -> str | None:
        own = self.engine.rules.digest if self.engine else None
        return ",".join(filter(None, [self.served_by, own, *self.digests])) or None

    def arguments(self) -> Any:
        """Return a copy of the arguments as they were last judged, or None."""
        return None if self.snapshot is None else thaw(self.snapshot)

    def assess(
        self, call: Call, snapshot: bytes | None, ledger: "Ledger | None", *, may_wait: bool = False
    ) -> Callable[[], None] | None:
        """Apply the rules. If they need the store and it `may_wait`, return what applies them."""
        self.snapshot = snapshot
        if (engine := self.engine) is None:
            return None
        if ledger is None or not (engine.has_lasting and (tallies := engine.lasting_for(call))):
            self.assessment = engine.assess(call, snapshot, self.assessment)
            return None
        charge = self.charge = ledger.begin(call, tallies, self.charge)

        def assess(totals: "Totals") -> "Assessment":
            found = self.assessment = engine.assess(call, snapshot, self.assessment, totals)
            if charge.is_abandoned:  # it was cancelled just now, on another thread
                engine.withdraw(found)
            return found

        if may_wait:
            return partial(ledger.judge, charge, assess)
        ledger.observe(charge, assess)
        return None


def storable_totals(found: "Assessment | None", redactor: "Redactor | None") -> dict[str, float]:
    """Return the totals that were judged, but none that would give a redacted amount away."""
    if found is None or found.totals is None:
        return {}
    return {
        tally.name: found.totals.known[tally.variable]
        for tally in found.plan.lasting
        if tally.variable in found.totals.known
        and not (redactor and tally.add and redactor.is_read_by(tally.add.source))
    }


def snapshot_of(call: Call, arguments: Any) -> bytes | None:
    """Freeze the arguments. None if they are not known, as when a length limit has cut them."""
    if arguments is UNSET or (type(arguments) is str and "arguments" in call.cut):
        return None
    return freeze(without_markers(arguments) if call.late or call.redacted else arguments)


def arguments_now(call: Call, state: Judgement) -> Any:
    """Return the arguments to judge, or UNSET if they are not known."""
    arguments = call.input if state.real is UNSET else state.real
    return UNSET if type(arguments) is str and "arguments" in call.cut else arguments


def snapshot_now(call: Call, state: Judgement) -> bytes | None:
    return snapshot_of(call, arguments_now(call, state))


def as_passed_on(outer: Any, inner: Call) -> Any:
    """Return a call's arguments as an inner hook has changed them, with no framework's objects."""
    if type(outer) is not dict or type(given := inner.input) is not dict:
        return outer
    if is_withheld_from(inner, outer):
        outer = {name: value for name, value in outer.items() if name in given}
    passed = dict(outer)
    for name, value in given.items():
        if type(value) in _PLAIN or (value is None and name in outer):
            passed[name] = value
        elif name not in outer:
            passed |= {name: value} if is_single_value(value) else {}
        elif value is not outer[name]:
            passed[name] = as_changed(outer[name], value)
    return passed
