"""Whatever goes wrong around a judgement, the call does not run."""

import asyncio
import enum
import errno
import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from uuid import UUID

import pytest

import otel_witness
from otel_witness import GuardrailViolation, files, guard_tool, step
from otel_witness.guard.rule_engine import RuleEngine
from otel_witness.recording.events import CURRENT, Call
from otel_witness.recording.recorder import Recorder
from otel_witness.runtime import Runtime, current
from otel_witness.settings import read_settings
from tests.guard.support import results, rule, runs, story
from tests.support import CLI, agent_span, journal_of, python, records, tool_span, traced

LARGE = rule("arguments.amount > 500", name="secret-rule")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_allowed_call_is_synced_before_it_runs(enforce, asynchronous):
    enforce(LARGE)

    def body(amount):
        return journal_of(CURRENT.get()).synced

    async def body_async(amount):
        return body(amount)

    synced = asyncio.run(step(body_async)(1)) if asynchronous else step(body)(1)
    assert synced == records("evaluation")[0]["seq"] + 1


def test_a_disk_that_cannot_sync_blocks_and_costs_no_place(enforce, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    enforce(rule("calls() >= 2"))
    assert runs("t")
    with monkeypatch.context() as patch:
        patch.setattr(files, "sync_data", full)
        with pytest.raises(GuardrailViolation, match="No space"):
            step(lambda: pytest.fail("it ran"))()
    assert story()[3:] == ["pre_tool_use", "allow", "denied"]
    assert runs("t")


def test_a_full_disk_blocks_until_there_is_room(rules_file):
    program = """
        import resource, signal, otel_witness
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        refund = otel_witness.step(lambda amount: print("ran", amount), name="refund")
        refund(1)
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, most))
        try:
            refund(2)
        except otel_witness.GuardrailViolation:
            print("refused")
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        refund(3)
    """
    done = python(program, OTEL_WITNESS_RULES=rules_file(LARGE))
    assert done.stdout == "ran 1\nrefused\nran 3\n"
    assert [r["outcome"] for r in records("post_tool_use")] == ["ok", "denied", "ok"]


def test_arguments_that_cannot_be_recorded_block(enforce):
    enforce(rule("false"))
    deep = []
    for _ in range(400):
        deep = [deep]
    assert not runs("t", {"deep": deep})
    assert not runs("t", {}, reasoning=deep)


def test_a_fault_in_the_guard_blocks(enforce, monkeypatch):
    enforce(rule("false"))
    monkeypatch.setattr(RuleEngine, "assess", lambda *_: 1 / 0)
    assert not runs("t")
    assert story() == ["pre_tool_use", "block", "denied"]
    assert "ZeroDivisionError" in results()[0][0]["error"]


def test_a_hook_that_could_not_start_its_call_blocks(enforce, monkeypatch):
    enforce(rule("false"))
    monkeypatch.setattr(Recorder, "start_call", lambda *_: 1 / 0)
    assert not runs("t")


def test_arguments_changed_during_approval_block(enforce):
    arguments = {"amount": 600}
    enforce(rule("true", "ask"), approver=lambda _: arguments.update(amount=9000) or True)
    assert not runs("refund", arguments)
    assert "changed" in records("post_tool_use")[0]["payload"]["error"]["message"]


def test_arguments_changed_after_the_decision_are_judged_and_recorded(enforce):
    enforce(LARGE)
    arguments = {"amount": 1}
    call = otel_witness.tool_call("refund", arguments).start()
    arguments["amount"] = 900
    with pytest.raises(GuardrailViolation):
        call.admit()
    assert records("evaluation")[0]["payload"]["arguments"] == {"amount": 900}


@pytest.mark.parametrize(
    ("amount", "score", "told", "judged"),
    [(1, 1, ["allow", "ok"], 1), (1, 0, ["block", "denied"], 1), (900, 1, ["block", "denied"], 0)],
)
def test_nested_hooks_make_one_evaluation(enforce, amount, score, told, judged):
    enforce(LARGE)
    asked, seen = [], []

    @step
    @guard_tool("p", backend=lambda question: asked.append(question) or score)
    def refund(amount):
        seen.extend(story())

    try:
        with otel_witness.tool_call("refund", {"amount": amount}):
            refund(amount)
    except GuardrailViolation:
        assert not seen
    else:
        assert seen == ["pre_tool_use", "allow"]
    assert story() == ["pre_tool_use", *told]
    assert len(asked) == judged
    assert len(records("evaluation")[0]["policy"].split(",")) == 1 + judged


def test_rules_see_the_defaults_that_a_decorator_fills_in(enforce):
    enforce(rule("has(arguments.amount) && arguments.amount > 500", name="secret-rule"))

    @guard_tool("p", backend=lambda _: 1)
    def refund(amount=900):
        pytest.fail("it ran")

    with pytest.raises(GuardrailViolation) as caught, otel_witness.tool_call("refund", {}):
        refund()
    assert story() == ["pre_tool_use", "tool_arguments", "block", "denied"]
    assert "secret-rule" not in str(caught.value)
    assert "secret-rule" in caught.value.__notes__[0]


def test_an_undecorated_tool_of_the_same_name_is_still_evaluated(enforce):
    enforce(LARGE)
    guard_tool("p", backend=lambda _: 0, name="twin")(lambda: None)
    assert runs("twin", {"amount": 1}) and not runs("twin", {"amount": 900})
    with otel_witness.tool_call("twin", {"amount": 1}):
        assert story()[-1] == "allow"
    assert story()[:6] == ["pre_tool_use", "allow", "ok", "pre_tool_use", "block", "denied"]


def test_a_call_that_its_judge_refuses_gives_up_its_place(enforce):
    enforce(rule("calls() >= 1"))
    refund = step(
        guard_tool("p", backend=lambda q: q.arguments["ok"], name="r")(lambda ok: ok), name="r"
    )
    with pytest.raises(GuardrailViolation):
        refund(False)
    assert refund(True)
    assert not runs("r")


def test_a_tool_that_ran_counts_though_a_call_inside_it_was_refused(enforce):
    enforce(rule('tool == "inner" || calls("outer") >= 1'))
    with pytest.raises(GuardrailViolation), otel_witness.tool_call("outer", {}):
        step(lambda: None, name="inner")()
    assert not runs("outer")


def test_spans_are_evaluated_but_not_enforced(rules_file, caplog):
    tracer = traced(rules=rules_file(LARGE)).get_tracer("app")
    with agent_span(tracer, "a"):
        with tool_span(tracer, "refund", {"amount": 900}):
            pass
        with tool_span(tracer, "refund") as span:
            span.set_attribute("gen_ai.tool.call.arguments", '{"amount": 5}')
    assert story() == ["pre_tool_use", "block", "ok", "pre_tool_use", "allow", "ok"]
    assert [r["enforced"] for r in records("evaluation")] == [False, False]
    assert caplog.text.count("only observed") == 1


def test_a_hook_that_joins_a_span_enforces(rules_file):
    tracer = traced(rules=rules_file(rule("calls() >= 1"))).get_tracer("app")
    made = []
    for _ in range(2):
        with tool_span(tracer, "refund", {}):
            made.append(runs("refund"))
    assert made == [True, False]
    assert story() == ["pre_tool_use", "allow", "ok", "pre_tool_use", "block", "denied"]
    assert [r["enforced"] for r in records("evaluation")] == [True, True]


def test_a_route_that_only_observes_says_so_at_start_up(rules_file, caplog):
    settings = read_settings(
        None, {"rules": rules_file(rule("true", "ask")), "approver": pytest.fail}
    )
    runtime = Runtime(settings, enforcing=False)
    assert "will only observe" in caplog.text
    call = Call(name="t", input={}, late=True)
    runtime.calls.start(call)
    runtime.calls.end(call)
    runtime.close()
    assert story() == ["pre_tool_use", "ask", "ok"]
    assert records("evaluation")[0]["enforced"] is False


def test_run_enforces_rules_and_refuses_a_bad_file_before_starting(rules_file):
    program = "import otel_witness; otel_witness.step(lambda amount: print('ran'))(900)"
    run = [*CLI, "run", "--rules", rules_file(LARGE), "--"]
    done = python(program, prefix=run, check=False)
    assert (done.stdout, done.returncode) == ("", 1)
    assert story() == ["pre_tool_use", "block", "denied"]
    assert otel_witness.verify().verdict == "valid"
    rules_file(rule("nonsense", name="broken"))
    done = python("print('started')", prefix=run, check=False)
    assert (done.stdout, done.returncode) == ("", 2)
    assert "rule 'broken'" in done.stderr


def test_a_call_that_ends_before_its_hook_asks_is_not_said_to_be_unguarded(enforce, caplog):
    enforce(rule("false"))
    for outcome, is_said in ("cancelled", False), ("ok", True):
        current().calls.start(call := Call(name="t", input={}, stoppable=True))
        current().calls.end(call, outcome)
        assert ("only observed" in caplog.text) is is_said


@pytest.mark.parametrize("given", [{"ticket": None}, {}], ids=["emptied", "removed"])
def test_rules_see_an_argument_that_is_taken_from_an_inner_step(enforce, given):
    enforce(rule("!has(arguments.ticket) || arguments.ticket == null"))
    ran = []

    @step
    def refund(amount, currency="EUR", **more):
        ran.append(more)

    with pytest.raises(GuardrailViolation):  # noqa: SIM117
        with otel_witness.tool_call("refund", {"amount": 5, "ticket": "T-1"}):
            refund(5, **given)
    assert not ran
    judged = records("evaluation")[-1]["payload"]["arguments"]
    assert judged == {"amount": 5, "currency": "EUR"} | given


def test_an_argument_that_an_inner_step_cannot_take_is_still_judged(enforce):
    enforce(rule("arguments.ticket == ''"))
    for body in lambda amount: "ran", lambda *args, **more: "ran":
        with otel_witness.tool_call("refund", {"amount": 5, "ticket": "T-1"}):
            assert step(name="refund")(body)(5) == "ran"


@pytest.mark.parametrize("has_rules", [False, True])
@pytest.mark.parametrize("given", [{"amount": 5}, {}], ids=["one", "all"])
def test_the_removal_of_an_argument_is_recorded_before_the_body_runs(enforce, given, has_rules):
    if has_rules:
        enforce(rule("false"))
    else:
        otel_witness.instrument()

    @step
    def refund(**arguments):
        return [one["payload"]["arguments"] for one in records("tool_arguments")]

    with otel_witness.tool_call("refund", {"amount": 5, "ticket": "T-1"}):
        assert refund(**given) == [given]
    assert len(records("pre_tool_use")) == 1


class Size(enum.Enum):
    SMALL, LARGE = "small", "large"


@dataclass
class Order:
    amount: Decimal
    day: date = date(2027, 1, 1)


def passes_on(outer, inner):
    with suppress(GuardrailViolation), otel_witness.tool_call("t", outer):
        return step(name="t")(lambda **given: True)(**inner)
    return False


@pytest.mark.parametrize(
    ("sent", "alike", "other"),
    [
        (5, Decimal(5), Decimal(9000)),
        ("5.10", Decimal("5.10"), Decimal(9000)),
        ("a/b", Path("a/b"), Path("/etc")),
        ("small", Size.SMALL, Size.LARGE),
        ("text", b"text", b"other"),
        ([5], {5}, {9000}),
        ("2027-01-01", date(2027, 1, 1), date(2027, 1, 2)),
        ("2027-01-01T00:00Z", datetime(2027, 1, 1, tzinfo=UTC), datetime(2027, 1, 1)),
        (1798761600, datetime(2027, 1, 1, tzinfo=UTC), datetime(2027, 1, 2, tzinfo=UTC)),
        ("A" * 32, UUID("a" * 32), UUID("b" * 32)),
        ({"amount": "5", "day": "2027-01-01"}, Order(5), Order(9000)),
        ({"amount": 5, "day": "2027-01-01"}, Order(Decimal(5)), Order(Decimal(9000))),
    ],
)
def test_rules_see_a_change_in_a_value_that_became_an_object(enforce, sent, alike, other):
    enforce(rule(f"arguments.x != {json.dumps(sent)}"))
    assert passes_on({"x": sent}, {"x": alike}) and not passes_on({"x": sent}, {"x": other})


def test_rules_see_a_member_that_a_model_drops_and_not_one_that_it_renames(enforce):
    enforce(rule("!has(arguments.x.due)"))
    assert passes_on({"x": {"amount": 5, "due": "2027-01-01"}}, {"x": Order(5)})
    assert not passes_on({"x": {"amount": 5, "due": "2027-06-01"}}, {"x": Order(5)})


def test_rules_see_an_added_amount_and_no_added_context(enforce):
    enforce(rule("has(arguments.context) || has(arguments.amount) && arguments.amount > 100"))
    assert passes_on({"a": 1}, {"a": 1, "amount": Decimal(5), "context": Order(Decimal(5))})
    assert not passes_on({"a": 1}, {"a": 1, "amount": Decimal(9000)})


class Desk:
    def refund(self, amount, tags=(), **more): ...

    __call__ = refund


@pytest.mark.parametrize("body", [Desk().refund, Desk(), partial(Desk.refund, None)])
def test_rules_see_what_is_kept_from_any_kind_of_callable(enforce, body):
    enforce(rule("!has(arguments.ticket)"))
    with pytest.raises(GuardrailViolation):  # noqa: SIM117
        with otel_witness.tool_call("refund", {"amount": 5, "ticket": "T-1"}):
            step(name="refund")(body)(5)
