"""Builds the recorder, guard and call table that settings describe. Every way in starts here.

A process also has one *active* runtime, through which `step` and the framework hooks record.
"""

import logging
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from otel_witness import containers, locks, metrics, process
from otel_witness.errors import UsageError
from otel_witness.home import StrPath, find_home
from otel_witness.interrupts import pass_interruption
from otel_witness.recording.call_table import CallTable
from otel_witness.recording.destinations import Destinations, default_service
from otel_witness.recording.events import Activity
from otel_witness.recording.processes import Policy, ProcessRecords
from otel_witness.recording.recorder import Recorder
from otel_witness.recording.resumption import Resumptions
from otel_witness.records.schema import Route
from otel_witness.settings import Settings, check_agent, read_settings

if TYPE_CHECKING:
    from otel_witness.guard.enforcer import Guard
    from otel_witness.guard.reloading import RulesWatcher
    from otel_witness.guard.rules import Rules
    from otel_witness.witness.submitter import Submitter

_GUARD_OPTIONS = ("rules", "approver", "strict")
_REMEDY = "leave the option out, or first call uninstrument() and shut down any processor"

_log = logging.getLogger("otel_witness")


class Tracing(Protocol):
    """Joins what hooks report to the spans of a tracer provider."""

    @property
    def service(self) -> str | None: ...

    def resource_of(self, service: str) -> Mapping[str, Any]:
        """Return the resource attributes of the provider whose records go to that journal."""

    @property
    def resource(self) -> Any: ...

    def follow(self, span: Any) -> Activity | None:
        """Return what a live span describes or is inside."""

    def join(self, activity: Activity, current: Any, has_spans: Callable[[], bool] | None) -> bool:
        """Give a new activity its service and its span. False if that span is yet to start.

        One is made, as its `own_span`, if `has_spans` says that its framework makes none.
        """

    def end_span(self, span: Any, activity: Activity) -> None:
        """End a span that `join` made."""


class Runtime:
    """Raises UsageError for a wrong rules or trust file."""

    def __init__(
        self,
        settings: Settings,
        *,
        enforcing: bool = True,
        after: "Runtime | None" = None,
        route: Route | None = "python",
        watches: bool = True,
    ) -> None:
        """`enforcing` is false on a route that only ever sees calls which it cannot stop.

        The counts of the runtime that this comes `after` go on, if their rules are the same.
        A process with no `route` is too brief to be worth a start and a stop.
        Unless it `watches` its rules file, edits are the caller's business.
        """
        self.settings, self._route = settings, route
        self.tracing: Tracing | None = None
        self.options: dict[str, Any] = {}
        """The keywords that it was made with, its own and inherited."""
        self.by_hand: dict[str, Any] = {}
        """Those of them that the program gave to a processor."""
        self.guarded_by: Runtime | None = None
        """The runtime of the earlier processor whose guard's options it inherited."""
        self.is_by_hand = self.closed = self._has_faulted = False
        if settings.server is None:
            containers.warn_if_it_will_vanish(settings.home)
        rules = _rules(settings)
        self._submitter = submitter = _submitter(settings)
        policy = None if rules is None else Policy(rules.digest, rules.text, enforcing)
        self.process = ProcessRecords(settings, route, policy)
        self.process.resource_of = self._resource_of
        on_seal = submitter.notify if submitter else None
        self.recorder = Recorder(Destinations(settings, self.process, on_seal))
        self.process.open_own = lambda: self.recorder.destinations.log_of(self.service)
        if settings.record_content and settings.server is None:
            self.recorder.resumptions = Resumptions(settings)
        self.guard: Guard | None = None
        self.watcher: RulesWatcher | None = None
        if rules is not None:
            self.guard = self._build_guard(rules, enforcing, after.guard if after else None)
            self.watcher = self._watch(rules, self.guard, enforcing, route) if watches else None
        self.calls = self.new_table()
        if settings.server is not None:
            self._follow_server(enforcing)

    def _follow_server(self, enforcing: bool) -> None:
        from otel_witness.guard.enforcer import Guard
        from otel_witness.guard.remote import ServerRules

        def changed(digest: str | None) -> None:
            self.process.use_server_rules(digest, enforcing)
            if this_process.active is self and this_process.on_activate is not None:
                this_process.on_activate(self)

        guard = self.guard = self.calls.guard = self.guard or Guard(
            self.recorder, enforcing=enforcing
        )
        guard.remote = ServerRules(self.recorder, changed)
        guard.remote.ask()

    def _build_guard(self, rules: "Rules", enforcing: bool, earlier: "Guard | None") -> "Guard":
        from otel_witness.guard.enforcer import Guard
        from otel_witness.guard.ledger import Ledger
        from otel_witness.guard.rule_engine import RuleEngine
        from otel_witness.log.tallies import MemoryTallies, StoredTallies

        asking = [rule.name for rule in rules.rules if rule.action == "ask"]
        if self._route == "serve" and not enforcing:
            message = "otel-witness enforces %s on senders' calls, and only observes those in spans"
            _log.warning(message, rules.path)
        elif not enforcing:
            _log.warning(
                "otel-witness will only observe with the rules in %s: this route cannot stop a "
                "call, so its evaluations are marked as not enforced",
                rules.path,
            )
        elif asking and self._route and not (self.settings.approver or self.settings.server):
            where = " in a coding agent's hook" if self._route == "hook" else ""
            message = f"otel-witness will deny what rule %r asks about{where}, as %s is not set"
            _log.warning(message, asking[0], "OTEL_WITNESS_APPROVER")
        engine = earlier.engine if earlier else None
        if engine is not None and engine.rules.digest != rules.digest:
            _log.warning("otel-witness now applies the changed rules in %s", rules.path)
            engine = None
        # What is only observed may be old, or counted already by a hook, so it spends no budget.
        home, key, service = self.settings.store, self.settings.key, default_service()
        store = StoredTallies(home, key) if enforcing else MemoryTallies()
        ledger = Ledger(store, lambda call: call.service or service)
        return Guard(self.recorder, engine or RuleEngine(rules), ledger, enforcing=enforcing)

    def _watch(
        self, rules: "Rules", guard: "Guard", enforcing: bool, route: Route | None
    ) -> "RulesWatcher":
        from otel_witness.guard.reloading import RulesWatcher
        from otel_witness.guard.rule_engine import RuleEngine

        def apply(edited: "Rules") -> None:
            _check_own_rules(self.settings, edited)
            engine = RuleEngine(edited, guard.engine)
            self.process.use_policy(Policy(edited.digest, edited.text, enforcing))
            guard.engine = engine

        def has_coding_agent() -> bool:
            return route in ("hook", "mcp proxy") or "claude_agent_sdk" in sys.modules

        return RulesWatcher(rules, self.settings.home, apply, has_coding_agent)

    def new_table(self) -> CallTable:
        """Return an empty call table, for a connection or session with keys of its own."""
        return CallTable(self.recorder, self.guard)

    def add_guard(self) -> None:
        """See that there is a guard, for a call that brings its own judge."""
        if self.guard is None:
            from otel_witness.guard.enforcer import Guard

            self.guard = self.calls.guard = Guard(self.recorder)

    @property
    def service(self) -> str | None:
        return None if self.tracing is None else self.tracing.service

    def _resource_of(self, service: str) -> Mapping[str, Any]:
        return {} if self.tracing is None else self.tracing.resource_of(service)

    def stay_on(self, service: str | None = None, waited: float = 0) -> None:
        """Say that recording is on, so that a journal shows it even if no call ever comes."""
        destinations = self.recorder.destinations
        self.process.stay_on(lambda: destinations.log_of(service or self.service), waited)

    def lose(self, reason: str, count: int = 1, service: str | None = None) -> None:
        """Record a gap in a service's journal."""
        self.recorder.destinations.choose(service or self.service).lose(reason, count)

    def report_fault(self) -> None:
        """Turn the exception being handled into a gap, unless it is the application's own."""
        if (error := sys.exception()) is not None:
            pass_interruption(error)
        self.lose("fault")
        if not self._has_faulted and error is not None:
            self._has_faulted = True
            where = "".join(traceback.format_tb(error.__traceback__))  # its message may be content
            _log.error(
                "otel-witness could not read a span or a call: %r at\n%s", type(error), where
            )

    def flush(self) -> bool:
        """Write, sync and sign everything so far. False if some of it could not be."""
        return all([writer.flush() for writer in self.recorder.destinations])  # noqa: C419

    def close(self, *, for_good: bool = True) -> None:
        """Flush, and give up open files. Recording afterwards still works.

        Once it is closed `for_good`, a later runtime inherits nothing from it.
        """
        self.closed = self.closed or for_good
        self.calls.models.drop_all()
        if self.guard is not None and self.guard.remote is not None and self.guard.has_rules:
            self.guard.remote.flush()
        if for_good:
            self.watcher = None
            for writer in self.recorder.destinations:
                if writer.waiting:  # they go before the stop
                    writer.flush()
            self.process.stop()
        self.process.close()
        for writer in self.recorder.destinations:
            writer.close()
        if self._submitter is not None:
            self._submitter.flush()
        process.observers.closed()


class _Process:
    active: Runtime | None = None
    defaults: tuple[StrPath | None, Mapping[str, Any]] = None, {}
    """The home and options that `instrument` was given, which later runtimes inherit."""
    first_use: Callable[[], object] | None = None
    """What automatic recording has put off until something needs the runtime."""
    on_activate: Callable[[Runtime], object] | None = None
    """Is shown each runtime that becomes the active one."""
    replaces_guard = False
    """Is set while a test puts its own rules in place of the program's, or puts those back."""
    records_locally = False
    """Is set during a test whose calls must not reach the program's server."""


this_process = _Process()


def current() -> Runtime:
    """Return the active runtime. If there is none, one is made from the environment."""
    if this_process.first_use is not None:
        this_process.first_use()
    return this_process.active or locks.atomically(_activate_once)


def _activate_once() -> Runtime:
    return this_process.active or activate(None, {}, by_hand=False)


def activate(home: StrPath | None, given: Mapping[str, Any], *, by_hand: bool = True) -> Runtime:
    """Make a new runtime the active one. No option that is in force is dropped unasked.

    It inherits the options of one that is still open in the same home, and the guard's options
    from any other. `instrument`, which is not `by_hand`, replaces the rest of its earlier call's.
    """
    given = {name: value for name, value in given.items() if value is not None}
    earlier, (default_home, defaults) = this_process.active, this_process.defaults
    if (owner := earlier.guarded_by if earlier else None) is not None and owner.closed:
        owner = None
    if earlier is not None and earlier.closed:
        earlier = owner
    is_pending = (by_hand and defaults) or this_process.first_use is not None
    if (earlier or is_pending) and not this_process.replaces_guard:
        _keep_guard(earlier.settings if earlier else read_settings(default_home, defaults), given)
        _keep_approver(earlier, given.get("approver"), by_hand)
    kept: dict[str, Any] = {}
    kept_by_hand: dict[str, Any] = {}
    if by_hand:
        home = home or default_home
    elif earlier is not None:
        home = home or earlier.by_hand.get("home")
    if earlier is not None:
        same_home = find_home(home) == earlier.settings.home
        kept, kept_by_hand = (
            {name: value for name, value in options.items() if same_home or name in _GUARD_OPTIONS}
            for options in (earlier.options, earlier.by_hand)
        )
    if not by_hand:
        defaults, kept = {}, kept_by_hand | {n: kept[n] for n in _GUARD_OPTIONS if n in kept}
    options = {**defaults, **kept, **given}
    options.pop("home", None)
    settings = read_settings(home, options)
    if this_process.records_locally:
        settings = settings._replace(server=None)
    check_agent(settings)
    runtime = Runtime(settings, after=earlier)
    runtime.options, runtime.by_hand, runtime.is_by_hand = options, kept_by_hand, by_hand
    if earlier and earlier.is_by_hand and earlier.by_hand.keys() & _GUARD_OPTIONS:
        owner = owner or earlier
    runtime.guarded_by = owner
    if by_hand:
        runtime.by_hand |= given | {"home": home}
    else:
        this_process.defaults = home, options
    this_process.active = runtime
    metrics.publish()
    # An earlier processor goes on if it is on a provider, and `instrument` if it has another home.
    if earlier and not (earlier.service if earlier.is_by_hand else by_hand and not same_home):
        earlier.process.stop()
        earlier.watcher = None
    if this_process.on_activate is not None:
        this_process.on_activate(runtime)
    return runtime


def _keep_guard(in_force: Settings, given: Mapping[str, Any]) -> None:
    """Raise UsageError for options that would take a guard from the code that set it up."""
    wanted = read_settings(in_force.home, {n: given[n] for n in _GUARD_OPTIONS if n in given})
    if in_force.strict and "strict" in given and not wanted.strict:
        raise UsageError(f"`strict` is in force in this process: {_REMEDY}")
    if "rules" in given and in_force.rules is not None and wanted.rules != in_force.rules:
        with suppress(OSError):
            if (
                wanted.rules
                and Path(wanted.rules).read_bytes() == Path(in_force.rules).read_bytes()
            ):
                return
        raise UsageError(f"the rules in {in_force.rules} are in force in this process: {_REMEDY}")


def _keep_approver(earlier: Runtime | None, wanted: object, by_hand: bool) -> None:
    """Raise UsageError for an approver that would answer in place of one that other code gave.

    `instrument` may replace that of its own earlier call, and any keyword the variable's.
    """
    home, defaults = this_process.defaults
    in_force = (earlier.settings if earlier else read_settings(home, defaults)).approver
    old, new = (getattr(one, "__code__", one) for one in (in_force, wanted))  # a closure made anew
    if wanted is None or in_force is None or old == new:
        return
    set_by = (earlier.options if earlier else defaults) if by_hand else earlier and earlier.by_hand
    if set_by and "approver" in set_by:
        raise UsageError(f"another approver is in force in this process: {_REMEDY}")
    _log.warning("otel-witness now asks the approver that was given last, and not the earlier one")


def check_files(settings: Settings) -> None:
    """Raise UsageError now for a rules or trust file that would stop a program later."""
    _rules(settings)
    _submitter(settings)


def _rules(settings: Settings) -> "Rules | None":
    if settings.approver is not None:
        from otel_witness.guard.approval import load_approver

        load_approver(settings.approver)
    if settings.rules is None:
        return None
    from otel_witness.guard.rules import load_rules

    _check_own_rules(settings, rules := load_rules(settings.rules))
    return rules


def _check_own_rules(settings: Settings, rules: "Rules") -> None:
    for tally in rules.tallies:
        if tally.is_lasting and settings.server is not None:
            why = "a sender has nowhere to keep a tally with `per`: give it to `serve --rules`"
            raise UsageError(f"{rules.path}: tally {tally.name!r}: {why}")


def _submitter(settings: Settings) -> "Submitter | None":
    if settings.trust is None and settings.timestamp is None:
        return None
    from otel_witness.witness.submitter import submitter_for

    return submitter_for(settings)
