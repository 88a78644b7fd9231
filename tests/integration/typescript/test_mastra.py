"""Mastra, beyond the conformance scenarios. The programs are in app/cases/."""

import pytest

from tests.instrumentations.test_conformance import REFUSAL
from tests.integration.typescript.cases import BLOCK, outcomes, play_cases, stops

pytestmark = pytest.mark.xdist_group("mastra")


@pytest.fixture(scope="module")
def cases(node):
    return play_cases(node, "mastra")


@pytest.mark.parametrize(
    "name",
    [
        "made_earlier",
        "toolsets",
        "added_in_a_step",
        "added_by_a_processor",
        "plain_tool_added_in_a_step",
        "wrapped_in_a_step",
        "own_hooks",
        "default_of_the_schema",
        "mcp",
        "renamed",
        "built_by_another_agent",
        "listed_by_a_subclass",
    ],
)
def test_a_rule_stops_one_call_and_each_is_recorded_once(cases, name):
    ran = cases[name]
    assert (ran.printed.get("text"), ran.printed.get("ran")) == ("Done.", [5]), ran.printed
    assert REFUSAL in ran.printed["heard"]
    assert [(d["agent"], d["payload"]["arguments"], end["outcome"]) for d, end in ran.calls] == [
        ("clerk", {"amount": 9000}, "denied"),
        ("clerk", {"amount": 5}, "ok"),
    ]
    assert "paid 5" in str(ran.calls[1][1]["payload"]["result"])
    assert stops(ran) == [("clerk", "ok")]
    assert len(ran.events("model_call")) == 3


@pytest.mark.parametrize(
    "name",
    ["drawn_once", "drawn_once_in_a_toolset", "drawn_once_in_a_step", "default_in_a_subclass"],
)
def test_the_body_gets_the_values_that_were_judged(cases, name):
    ran = cases[name]
    [(decision, end)] = ran.calls
    assert ([decision["payload"]["arguments"]], end["outcome"]) == (ran.printed["ran"], "ok")
    assert not ran.events("tool_arguments")


def test_a_call_has_the_name_that_the_model_used(cases):
    assert {tool for _, tool, _ in cases["renamed"].attempts} == {"bank_refund"}


def test_arguments_that_fail_the_schema_are_recorded_and_not_judged(cases):
    ran = cases["invalid_arguments"]
    assert (ran.printed["ran"], outcomes(ran), ran.events("evaluation")) == ([], ["error"], [])
    assert "validation failed" in ran.printed["heard"]


def test_a_tool_that_ran_is_not_said_to_have_been_refused(cases):
    ran = cases["refused_inside"]
    assert outcomes(ran) == ["error", "denied"]
    assert "This tool started" in ran.printed["heard"]
    assert REFUSAL not in ran.printed["heard"]


def test_a_reply_that_is_cut_short_is_cancelled(cases):
    assert [call["outcome"] for call in cases["aborted_reply"].events("model_call")] == [
        "cancelled"
    ]


def test_a_durable_agents_calls_are_judged(cases):
    ran = cases["durable"]
    assert ran.printed == {"ran": [5]}
    assert ran.attempts == [("clerk", "refund", "denied"), ("clerk", "refund", "ok")]


def test_a_thread_and_a_resource_say_for_whom(cases):
    payloads = [decision["payload"] for decision, _ in cases["for_whom"].calls]
    assert [(one["user_id"], one["conversation_id"]) for one in payloads] == [("ann", "t1")] * 2


def test_a_client_tool_is_left_to_the_application(cases):
    assert outcomes(cases["client_tool"]) == ["deferred"]


def test_a_sub_agent(cases):
    ran = cases["sub_agent"]
    assert ran.printed.get("ran") == [5], ran.printed
    assert ran.attempts == [
        ("boss", "agent-clerk", "ok"),
        ("clerk", "refund", "denied"),
        ("clerk", "refund", "ok"),
    ]
    assert stops(ran) == [("clerk", "ok"), ("boss", "ok")]
    assert [r["counterparty"] for r in ran.events("handoff_sent")] == ["clerk"]


def test_tools_that_the_provider_runs_are_recorded_afterwards(cases):
    found = [
        (d["capture"], d["payload"]["arguments"], end["payload"].get("result"))
        for d, end in cases["run_by_the_provider"].calls
    ]
    assert found == [("after", {"query": "rates"}, "found")] * 2


@pytest.mark.parametrize(
    ("name", "second", "bodies"),
    [
        ("approved", "ok", [5]),
        ("approved_streaming", "ok", [5]),
        ("declined", "denied", []),
        ("suspended", "ok", []),
    ],
)
def test_a_run_that_pauses(cases, name, second, bodies):
    ran = cases[name]
    assert ran.printed == {"text": "Done.", "ran": bodies}
    assert outcomes(ran) == ["deferred", second]
    assert stops(ran) == [("clerk", "deferred"), ("clerk", "ok")]


def test_an_aborted_stream(cases):
    ran = cases["aborted_stream"]
    assert (outcomes(ran), stops(ran)) == (["cancelled"], [("clerk", "cancelled")])


def test_a_model_that_fails(cases):
    ran = cases["model_fails"]
    assert ran.printed == "overloaded"
    assert {record["outcome"] for record in ran.events("model_call")} == {"error"}
    assert stops(ran) == [("clerk", "error")] * 2


@pytest.mark.parametrize("name", ["network", "class_of_another_shape"])
def test_what_cannot_be_hooked_throws_while_guarded(cases, name):
    assert cases[name].printed.startswith("UsageError: cannot hook")


def test_a_refusal_ends_a_legacy_stream_as_any_error_of_a_tool_does(cases):
    ran = cases["legacy_stream"]
    assert (ran.printed, ran.attempts) == ({"ran": []}, [("clerk", "refund", "denied")])


@pytest.mark.parametrize(
    "how", ["", "_and_made_earlier", "_in_a_workflow", "_inside_a_step", "_around_a_step"]
)
def test_a_tool_that_no_agent_calls_is_judged_and_recorded_once(cases, how):
    ran = cases[f"direct{how}"]
    assert ran.printed == {"told": ["GuardrailViolation", "paid 5"], "ran": [5]}
    assert [(d["tool"], d["payload"]["arguments"], end["outcome"]) for d, end in ran.calls] == [
        ("refund", {"amount": 9000}, "denied"),
        ("refund", {"amount": 5}, "ok"),
    ]


@pytest.mark.parametrize(
    ("name", "printed", "ended"),
    [
        ("direct_with_a_default_or_invalid", [], [("refund", "denied"), ("refund", "error")]),
        ("direct_and_suspended", "suspended", [("refund", "deferred")]),
        ("direct_from_another_tool", [], [("refund", "error"), ("wire", "denied")]),
        ("direct_with_other_arguments", [], [("refund", "denied")]),
    ],
)
def test_how_a_direct_call_ends(cases, name, printed, ended):
    ran = cases[name]
    assert (ran.printed, [attempt[1:] for attempt in ran.attempts]) == (printed, ended)


def test_a_direct_call_of_the_commonjs_build_is_judged(node):
    source = """
    import { createRequire } from "node:module";
    import { witness } from "otel-witness/mastra";
    const require = createRequire(`${process.cwd()}/`);
    witness(require("@mastra/core/agent").Agent);
    const tool = require("@mastra/core/tools").createTool({ id: "refund", execute: () => "paid" });
    console.log(JSON.stringify(await tool.execute({ amount: 9000 }).catch((error) => error.name)));
    """
    assert node(source, block=BLOCK).printed == "GuardrailViolation"
