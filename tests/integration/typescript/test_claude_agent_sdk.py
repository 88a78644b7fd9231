"""Real Claude Code under the Agent SDK, beyond the conformance scenarios. See app/cases/."""

import json

import pytest

from tests.instrumentations.anthropic_mock import AnthropicMock, text, tool_use
from tests.instrumentations.test_conformance import REFUSAL
from tests.integration.typescript.agent_cases import handoffs, judged, play_guarded
from tests.integration.typescript.cases import BLOCK, outcomes, stops

pytestmark = pytest.mark.xdist_group("agent_cases")


def running(*commands):
    asked = [[tool_use("Bash", {"command": one}, one.replace(" ", "_"))] for one in commands]
    return [*asked, [text("Done.")]]


def delegate(prompt, background):
    given = {"description": "Make", "prompt": prompt, "subagent_type": "general-purpose"}
    return tool_use("Agent", given | {"run_in_background": background}, f"agent_{background}")


def writing(*paths):
    given = [{"file_path": path, "content": "new"} for path in paths]
    return [[tool_use("Write", one, f"write_{n}") for n, one in enumerate(given)], [text("Done.")]]


SCRIPT = {
    "Write files": [
        [tool_use("Read", {"file_path": "link/old"}, "read")],  # or Claude Code would not overwrite
        *writing("link/old", "link/sub/new", "dangling", "asked", "fine"),
    ],
    "Write the twin": [[tool_use("Read", {"file_path": "twin"}, "read")], *writing("twin")],
    "Delegate": [[delegate("Make one", False), delegate("Look", True)], [text("Done.")]],
    "Look": running("ls forbidden"),
    "Try everything": [
        [tool_use("Nothing", {}, "no_such_tool")],
        *running("mkdir forbidden", "mkdir fine", "ls missing", "touch unapproved"),
    ],
    "Echo two": [
        [tool_use("Bash", {"command": f"echo {one}"}, one) for one in ("fine1", "forbidden2")],
        [text("Done.")],
    ],
    "Make one": running("mkdir fine"),
    "Make two": running("mkdir fine", "mkdir forbidden2"),
    "Ask thrice": running("mkdir fine", "mkdir asked", "mkdir never"),
    "Pay back": [[tool_use("mcp__shop__refund", {"amount": 5}, "refund")], [text("Done.")]],
}


@pytest.fixture(scope="module")
def model():
    with AnthropicMock(SCRIPT) as mock:
        yield mock


@pytest.fixture(scope="module")
def cases(node, model, tmp_path_factory):
    environment = json.dumps(model.environment(tmp_path_factory.mktemp("claude")))
    return play_guarded(node, "claude_agent_sdk", CODE_ENVIRONMENT=environment)


def commands(ran):
    return [(arguments["command"], outcome) for arguments, outcome in judged(ran)]


def test_built_in_tools_in_a_process_that_was_started_early(cases, model):
    ran = cases["built_in_tools"]
    assert outcomes(ran) == ["error", "denied", "ok", "error", "denied"], ran.printed
    assert [decision["capture"] for decision, _ in ran.calls] == ["after", *["before"] * 4]
    assert (ran.printed["made"], stops(ran)) == (["fine"], [("claude-code", "ok")])
    assert REFUSAL in model.tool_results()["mkdir_forbidden"][0]
    assert {r["payload"]["conversation_id"] for r in ran.records} == {ran.printed["session"]}


def test_rules_judge_the_arguments_that_the_programs_hook_leaves(cases):
    ran = cases["rewritten_by_a_hook"]
    assert commands(ran) == [("mkdir forbidden", "denied"), ("mkdir fine2", "ok")], ran.printed
    assert ran.printed["made"] == ["fine2"]


def test_other_arguments_from_a_permission_prompt_are_a_new_call(cases):
    ran = cases["rewritten_by_permission"]
    assert commands(ran) == [
        ("mkdir fine", "ok"),
        *[(f"mkdir {name}", "denied") for name in ("asked", "forbidden", "never")],
    ]
    assert ran.printed["made"] == ["fine"]


def test_a_deferred_call_is_two_attempts(cases):
    ran = cases["deferred_and_resumed"]
    assert commands(ran) == [("mkdir fine", "deferred"), ("mkdir fine", "ok")], ran.printed
    assert stops(ran) == [("claude-code", "deferred"), ("claude-code", "ok")]


def test_an_in_process_tool_runs_inside_its_call(cases):
    (outer, _), (inner, _) = cases["body_is_a_step"].calls
    assert (outer["tool"], inner["tool"]) == ("mcp__shop__refund", "transfer")
    assert inner["parent"] == outer["seq"]


def test_each_sub_agent_is_under_the_call_that_started_it(cases):
    ran = cases["two_sub_agents"]
    by_seq = {record["seq"]: record for record in ran.records}
    starters = {
        (
            by_seq[by_seq[decision["parent"]]["parent"]]["call_id"],
            decision["call_id"],
            end["outcome"],
        )
        for decision, end in ran.calls
        if decision["tool"] == "Bash"
    }
    assert starters == {
        ("agent_False", "mkdir_fine", "ok"),
        ("agent_True", "ls_forbidden", "denied"),
    }
    assert handoffs(ran) == [("claude-code", "general-purpose")] * 2
    assert [record["outcome"] for record in ran.events("subagent_stop")] == ["ok", "ok"]


@pytest.mark.parametrize("events", ["", "_with_events"])
def test_rules_judge_the_arguments_that_a_settings_hook_leaves(cases, model, events):
    ran = cases[f"rewritten_by_settings{events}"]
    assert sorted(commands(ran)) == [("echo fine2", "ok"), ("echo forbidden1", "denied")]
    assert (ran.printed, model.tool_results()["forbidden2"][0]) == (bool(events), "fine2")


def test_the_programs_own_rewrite_outranks_that_of_a_settings_hook(cases):
    ran = cases["rewritten_by_settings_and_a_hook"]
    assert (commands(ran), ran.printed["made"]) == ([("mkdir own", "ok")], ["own"])


def test_beside_a_background_hook_a_rewrite_is_recorded_afterwards(cases):
    ran = cases["rewritten_beside_a_background_hook"]
    [later] = ran.events("tool_arguments")
    assert later["payload"]["arguments"] == {"command": "mkdir forbidden"}
    assert ran.printed["made"] == ["forbidden"]


def test_each_prompt_is_a_run_and_an_interrupt_cancels_one(cases):
    ran = cases["interrupted_and_prompted_again"]
    assert outcomes(ran) == ["cancelled"], ran.printed
    assert stops(ran) == [("claude-code", "cancelled"), ("claude-code", "ok")]


def test_leaving_the_loop_cancels_what_is_open(cases):
    ran = cases["left_early"]
    assert (outcomes(ran), stops(ran)) == (["cancelled"], [("claude-code", "cancelled")])


def test_disable_all_hooks_and_safe_mode_leave_the_guard_on(cases):
    ran = cases["hooks_switched_off"]
    assert (ran.printed.get("made"), outcomes(ran)) == (["fine"], ["ok", "denied"]), ran.printed


@pytest.mark.parametrize(
    "name",
    [
        *("bare", "bare_by_a_variable", "bare_by_settings", "bare_by_the_users_file"),
        *("bare_by_the_state_file", "bare_by_the_projects_file"),
        *("bare_by_a_wrapper", "bare_by_a_wrapper_and_started_early"),
    ],
)
def test_bare_mode_is_refused_under_rules(cases, name):
    assert "calls no hooks" in cases[name].printed["threw"]
    assert cases[name].records == []


@pytest.mark.parametrize("how", ["", "_and_a_flag", "_and_started_early"])
def test_a_deferred_call_is_not_resumed_through_a_bare_wrapper(cases, how):
    ran = cases[f"resumed_by_a_wrapper{how}"]
    assert (ran.printed.get("made"), outcomes(ran)) == ([], ["deferred"]), ran.printed
    assert "calls no hooks" in ran.printed["threw"]


def test_a_query_that_waits_for_the_trial_can_be_used_and_closed(cases):
    assert cases["resumed_and_closed_at_once"].printed == {"threw": None, "made": []}
    assert cases["resumed_twice"].printed == {"spawned": 4, "hasModels": True}


def test_a_process_that_fails_to_start_gives_the_sdks_own_error(cases):
    assert "exited with code 1" in cases["failing_to_start"].printed["threw"]


def test_a_prompt_that_was_never_sent_is_an_error_unless_the_program_closed_the_query(cases):
    assert "ended before its prompt" in cases["failing_to_claim"].printed["threw"]
    assert cases["closed_at_once"].printed == {"messages": []}


def test_a_reply_that_no_hook_preceded_ends_a_guarded_query(cases):
    ran = cases["bare_unseen"]
    assert "calls no hooks" in ran.printed["threw"]
    assert [(d["capture"], end["outcome"]) for d, end in ran.calls] == [("after", "unknown")]


@pytest.mark.parametrize(
    ("name", "block"), [("bare", BLOCK), ("bare_by_a_wrapper", BLOCK), ("bare", None)]
)
def test_bare_mode_waits_to_hear_whether_there_are_rules(node, model, tmp_path, name, block):
    source = f"""
    import {{ {name} as bare }} from "./cases/claude_agent_sdk.mjs";
    console.log(JSON.stringify(await bare().catch((error) => error.name)));
    """
    earlier = len(model.requests)
    ran = node(source, block=block, CODE_ENVIRONMENT=json.dumps(model.environment(tmp_path)))
    if block:
        assert (ran.printed, model.requests[earlier:]) == ("UsageError", [])
    else:
        assert ran.printed["made"] == ["fine", "forbidden2"] and "calls no hooks" in ran.stderr
        assert [(d["capture"], end["outcome"]) for d, end in ran.calls] == [("after", "ok")] * 2


@pytest.mark.parametrize("content", ["true", "false"])
def test_a_paths_rule_holds_through_links(node, model, tmp_path, content):
    work = tmp_path.resolve() / "work"
    (vault := work / "vault").mkdir(parents=True)
    (vault / "old").write_text("old")
    for name, target in {"link": vault, "dangling": "link/new"}.items():
        (work / name).symlink_to(target)
    source = """
    import * as sdk from "@anthropic-ai/claude-agent-sdk";
    import { witness } from "otel-witness/claude-agent-sdk";
    const canUseTool = async (_, input) => ({
      behavior: "allow",
      updatedInput: input.file_path.endsWith("asked") ? { ...input, file_path: "link/b" } : input,
    });
    const options = { ...JSON.parse(process.argv[2]), canUseTool, permissionMode: "default" };
    for await (const _ of witness(sdk.query)({ prompt: "Write files", options }));
    """
    options = {"env": model.environment(tmp_path), "cwd": str(work), "settingSources": []}
    ran = node(
        source,
        json.dumps(options | {"tools": ["Read", "Write"]}),
        block='kind == "write" && paths.exists(path, path.contains("/vault/"))',
        OTEL_WITNESS_RECORD_CONTENT=content,
    )
    assert {file.name: file.read_text() for file in vault.iterdir()} == {"old": "old"}
    assert (work / "fine").read_text() == "new"
    assert outcomes(ran) == ["ok", *["denied"] * 5, "ok"]
    found = [decision["payload"].get("paths") for decision, _ in ran.calls]
    if content == "false":
        assert found == [None] * 7 and str(work) not in json.dumps(ran.records, default=str)
    else:
        assert [*found[1:4], found[5]] == [
            [f"{work}/link/old", f"{vault}/old"],
            [f"{work}/link/sub/new", f"{vault}/sub/new"],
            [f"{work}/dangling", f"{vault}/new"],
            [f"{work}/link/b", f"{vault}/b"],
        ]


def test_a_paths_rule_stops_a_write_through_a_hard_link(node, model, tmp_path):
    (tmp_path / "kept").write_text("old")
    (tmp_path / "twin").hardlink_to(tmp_path / "kept")
    source = """
    import * as sdk from "@anthropic-ai/claude-agent-sdk";
    import { witness } from "otel-witness/claude-agent-sdk";
    const options = { ...JSON.parse(process.argv[2]), permissionMode: "acceptEdits" };
    for await (const _ of witness(sdk.query)({ prompt: "Write the twin", options }));
    """
    options = {"env": model.environment(tmp_path), "cwd": str(tmp_path), "settingSources": []}
    block = 'kind == "write" && paths.exists(path, path.contains("/vault/"))'
    assert outcomes(node(source, json.dumps(options), block=block)) == ["ok", "denied"]
    assert (tmp_path / "kept").read_text() == "old"
