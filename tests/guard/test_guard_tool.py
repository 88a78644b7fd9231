import asyncio
import inspect
import math
import sys
import time
from dataclasses import dataclass

import pytest

import otel_witness
from otel_witness import GuardrailViolation, guard_tool
from otel_witness.errors import UsageError
from tests.guard.support import results, story
from tests.support import records

BLOCKED = ["pre_tool_use", "block", "denied"]


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Guards a tool, calls it once, and says whether its body ran."""

    def make(backend, **options):
        ran = []

        def tool(ticket, limit=5):
            ran.append(ticket)

        async def tool_async(ticket, limit=5):
            tool(ticket)

        guard = guard_tool("Own tickets only.", backend=backend, name="read", **options)
        try:
            guard(tool)("T-1") if request.param == "sync" else asyncio.run(guard(tool_async)("T-1"))
        except GuardrailViolation:
            assert not ran
        return bool(ran)

    return make


def test_the_judge_is_told_the_evidence_and_nothing_else(call):
    asked = []
    with otel_witness.agent_run("a", "a prompt that stays out"):
        assert call(
            lambda question: asked.append(question) or 0.9,
            input=lambda arguments: f"limit {arguments['limit']}",
            contexts="T-1 is theirs",
        )
    arguments = {"ticket": "T-1", "limit": 5}
    assert asked == [("Own tickets only.", "read", arguments, "limit 5", ["T-1 is theirs"], 30)]
    assert story() == ["pre_tool_use", "allow", "ok"]
    assert (results()[0][0]["score"], results()[0][0]["threshold"]) == (0.9, 0.9)


@pytest.mark.parametrize("score", [0.89, 0, False, math.nan, math.inf, 1.01, -1, "1", None, [1]])
def test_a_low_or_senseless_score_blocks(call, score):
    assert not call(lambda _: score)
    assert story() == BLOCKED


@pytest.mark.parametrize("error", [OSError, StopIteration, SystemExit, asyncio.CancelledError])
def test_a_judge_that_raises_blocks(call, error):
    def backend(_):
        raise error

    assert not call(backend)
    assert story() == BLOCKED
    assert error.__name__ in results()[0][0]["error"]


def test_a_judge_that_hangs_blocks(call, hang):
    assert not call(hang, timeout=0.02)
    assert results()[0][0]["error"] == "TimeoutError: no answer within 0.02 s"


def test_an_async_judge_serves_either_kind_of_tool(call):
    async def backend(_):
        await asyncio.sleep(0)
        return 1

    assert call(backend)


def test_a_late_score_does_not_count(call):
    async def stubborn(_):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return 1

    async def blocking(_):
        time.sleep(0.05)
        return 1

    assert not call(stubborn, timeout=0.01)
    assert not call(blocking, timeout=0.01)


@pytest.mark.parametrize(
    "evidence",
    [
        {"input": None},
        {"input": lambda _: " "},
        {"input": lambda a: a["x"]},
        {"contexts": lambda _: None},
    ],
)
def test_missing_evidence_blocks(call, evidence):
    assert not call(lambda _: 1, **evidence)
    assert story() == BLOCKED


def test_annotate_applies_to_its_own_case_only(call):
    assert call(lambda _: 0, on_fail="annotate")
    assert call(lambda _: 1 / 0, on_error="annotate")
    assert story() == ["pre_tool_use", "annotate", "ok"] * 2
    assert not call(lambda _: 1 / 0, on_fail="annotate")
    assert not call(lambda _: 0, on_error="annotate")


def test_a_low_score_can_ask(call):
    otel_witness.WitnessSpanProcessor(approver=lambda request: request.reasons == ["read"])
    assert call(lambda _: 0.5, on_fail="ask")
    assert story() == ["pre_tool_use", "ask", "approved", "ok"]


def test_the_body_gets_what_was_judged():
    order = {"items": ["book"]}

    def meddle(question):
        order["items"].append("by the caller")
        question.arguments["order"]["items"].append("by the judge")
        return 1

    def context(arguments):
        arguments["order"]["items"].append("by a callback")
        return "x"

    buy = guard_tool("p", contexts=context, backend=meddle)(lambda order: order)
    assert buy(order) == buy(order={"items": ["book"]}) == {"items": ["book"]}


def test_an_object_that_changes_during_judging_blocks():
    @dataclass
    class Order:
        amount: int

    order = Order(1)
    backend = lambda _: setattr(order, "amount", 900) or 1  # noqa: E731
    with pytest.raises(GuardrailViolation, match="changed"):
        guard_tool("p", backend=backend, on_error="annotate")(lambda o: pytest.fail("ran"))(order)
    assert story() == BLOCKED


def test_a_call_cancelled_while_it_is_judged_never_runs():
    async def main():
        judging, stopped = asyncio.Event(), asyncio.Event()

        async def backend(_):
            judging.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        @guard_tool("p", backend=backend, on_error="annotate")
        async def tool():
            pytest.fail("it ran")

        task = asyncio.create_task(tool())
        await judging.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await stopped.wait()

    asyncio.run(main())
    assert story() == ["pre_tool_use", "block", "cancelled"]


def test_a_plain_judge_does_not_hold_up_the_event_loop():
    import threading

    both = threading.Barrier(2, timeout=60)

    @guard_tool("p", backend=lambda _: both.wait() >= 0)
    async def tool(n):
        return n

    async def main():
        return await asyncio.gather(tool(1), tool(2))

    assert asyncio.run(main()) == [1, 2]


def test_stacked_policies_judge_one_call():
    @guard_tool("first", backend=lambda _: 1)
    @guard_tool("second", backend=lambda _: 0)
    def tool():
        pytest.fail("it ran")

    with pytest.raises(GuardrailViolation):
        tool()
    assert story() == BLOCKED
    assert [found["policy"] for found in results()[0]] == ["first", "second"]


def test_generators_and_methods_keep_their_kind():
    guard = guard_tool("p", backend=lambda question: question.arguments == {"n": 2})

    class Shop:
        @guard
        def items(self, n):
            yield from range(n)

        @guard
        async def stream(self, n):
            yield n

    async def drain(n):
        return [item async for item in Shop().stream(n)]

    assert inspect.isgeneratorfunction(Shop.items) and inspect.isasyncgenfunction(Shop.stream)
    assert (list(Shop().items(2)), asyncio.run(drain(2))) == ([0, 1], [2])
    with pytest.raises(GuardrailViolation):
        next(Shop().items(3))
    with pytest.raises(GuardrailViolation):
        asyncio.run(drain(3))
    assert [r["outcome"] for r in records("post_tool_use")] == ["ok", "ok", "denied", "denied"]


def test_without_rules_other_calls_are_not_evaluated_and_no_extra_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "cel_expr_python.cel", None)
    guard_tool("p", backend=lambda _: 1)(lambda: None)()
    otel_witness.step(lambda: None)()
    assert story() == ["pre_tool_use", "allow", "ok", "pre_tool_use", "ok"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": None}, "no default judge"),
        ({"policy": print}, "policy in words"),
        ({"threshold": math.nan}, "threshold"),
        ({"timeout": 0}, "timeout"),
        ({"on_fail": "warn"}, "on_fail"),
        ({"input": asyncio.sleep}, "async def"),
    ],
)
def test_wrong_options_fail_at_once(options, message):
    with pytest.raises(UsageError, match=message):
        guard_tool(**{"policy": "p", "backend": print} | options)
