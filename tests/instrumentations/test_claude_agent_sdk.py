"""What is particular to the Claude Agent SDK, against the Claude Code that it bundles."""

import asyncio
import json
import os
import shlex
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import claude_agent_sdk as sdk
import pytest
from opentelemetry import baggage, context

import otel_witness
from tests.instrumentations.anthropic_mock import (
    AnthropicMock,
    drop_own_settings,
    text,
    thinking,
    tool_use,
)
from tests.instrumentations.drivers.claude_agent_sdk import claude_code
from tests.support import calls, records

REFUND = "mcp__shop__refund"
RULES = '[[rule]]\nname = "large"\nwhen = "arguments.amount > 100"\naction = "block"\n'


class Shop:
    """A program with one tool of its own, which is decorated as well."""

    def __init__(self, model, folder):
        self.model, self.paid, self.begun = model, [], asyncio.Event()

        @otel_witness.step
        async def refund(amount):
            self.begun.set()
            await asyncio.sleep(0 if amount else 600)
            self.paid.append(amount)

        @sdk.tool("refund", "Pay money back.", {"amount": int})
        async def handle(arguments):
            await refund(**arguments)
            return {"content": [text("Paid.")]}

        self.options = sdk.ClaudeAgentOptions(
            env=model.environment(folder),
            cwd=folder,
            cli_path=claude_code(),
            setting_sources=[],
            permission_mode="default",
            mcp_servers={"shop": sdk.create_sdk_mcp_server("shop", tools=[handle])},
            allowed_tools=["mcp__shop", "Agent"],
            agents={"billing": sdk.AgentDefinition("Bills.", "You bill.")},
        )

    def run(self, *answers, **options):
        async def read():
            given = replace(self.options, **options)
            return [message async for message in sdk.query(prompt="Go.", options=given)]

        self.model.script["Go."] = answers
        return asyncio.run(read())


@pytest.fixture
def shop(tmp_path):
    with mock.patch.dict(os.environ), AnthropicMock({}) as model:
        drop_own_settings()
        otel_witness.instrument()
        yield Shop(model, tmp_path)
    otel_witness.uninstrument()


def refund(amount, call_id="toolu_1"):
    return tool_use(REFUND, {"amount": amount}, call_id)


def summary():
    return [(d["tool"], d["payload"]["arguments"], end["outcome"]) for d, end in calls()]


def rewriting(amount):
    decision = {"hookEventName": "PreToolUse", "updatedInput": {"amount": amount}}
    return {"hookSpecificOutput": decision}


def test_built_in_tools_and_calls_that_never_run(shop, tmp_path):
    (tmp_path / "notes").write_text("Some notes.")
    read, missing = ({"file_path": str(tmp_path / name)} for name in ("notes", "missing"))
    write = missing | {"content": "Nobody has allowed this."}
    asked = [("Read", read), ("Read", missing), ("Write", write), ("Nope", {})]
    shop.run(*([tool_use(*call, f"toolu_{n}")] for n, call in enumerate(asked)), [refund(5)])
    outcomes = ["ok", "error", "denied", "error"]
    expected = [(*call, outcome) for call, outcome in zip(asked, outcomes, strict=True)]
    assert summary() == [*expected, (REFUND, {"amount": 5}, "ok")]
    assert [d["capture"] for d, _ in calls()] == ["before"] * 3 + ["after", "before"]
    assert {d["agent"] for d, _ in calls()} == {"claude-code"}
    assert shop.options.hooks is None


def test_a_rule_judges_the_arguments_that_the_programs_hook_leaves(shop, tmp_path):
    async def double(given, *_):
        await asyncio.sleep(0.05)
        return rewriting(given["tool_input"]["amount"] * 2)

    (tmp_path / "rules.toml").write_text(RULES)
    otel_witness.instrument(rules=tmp_path / "rules.toml")
    hooks = {"PreToolUse": [sdk.HookMatcher(hooks=[double])]}
    shop.run([refund(5), refund(60, "toolu_2")], hooks=hooks)
    assert summary() == [(REFUND, {"amount": 10}, "ok"), (REFUND, {"amount": 120}, "denied")]
    assert shop.paid == [10]


def test_a_rule_judges_the_file_behind_a_link(shop, tmp_path):
    (tmp_path / "salaries").write_text("High.")
    (tmp_path / "notes").symlink_to("salaries")
    (tmp_path / "free").write_text("Words.")
    when = 'paths.exists(path, path.endsWith("/salaries"))'
    (tmp_path / "rules.toml").write_text(f"[[rule]]\nname = 'a'\nwhen = '{when}'")
    otel_witness.instrument(rules=tmp_path / "rules.toml")
    names = "notes", "free"
    shop.run(*([tool_use("Read", {"file_path": str(tmp_path / n)}, f"toolu_{n}")] for n in names))
    assert [outcome for *_, outcome in summary()] == ["denied", "ok"]


def test_a_permission_for_other_arguments_is_a_new_decision(shop):
    async def cap(tool, arguments, _):
        return sdk.PermissionResultAllow(updated_input={"amount": min(arguments["amount"], 9)})

    shop.run([refund(5)], [refund(500, "toolu_2")], can_use_tool=cap, allowed_tools=[])
    found = [(arguments["amount"], outcome) for _, arguments, outcome in summary()]
    assert (found, shop.paid) == ([(5, "ok"), (500, "denied"), (9, "ok")], [5, 9])


def test_arguments_rewritten_by_a_command_hook_are_in_the_outcome(shop, tmp_path):
    (tmp_path / "other").write_text("Other notes.")
    other = {"file_path": str(tmp_path / "other")}
    answer = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": other}}
    (tmp_path / "answer").write_text(json.dumps(answer))
    hooks = {"PreToolUse": [{"hooks": [{"type": "command", "command": "cat answer"}]}]}
    asked = tool_use("Read", {"file_path": str(tmp_path / "notes")}, "toolu_1")
    shop.run([asked], settings=json.dumps({"hooks": hooks}))
    [(decision, outcome)] = calls()
    assert decision["payload"]["arguments"] == asked["input"]
    assert outcome["payload"]["arguments"] == other


@pytest.mark.parametrize("background", [True, False])
def test_two_sub_agents_at_once(shop, background):
    asked = []
    for n in 1, 2:
        shop.model.script[f"Bill {n}."] = [[thinking(f"Why {n}."), refund(n, f"toolu_sub{n}")]]
        given = {"description": "Bill", "prompt": f"Bill {n}.", "subagent_type": "billing"}
        asked.append(tool_use("Agent", given | {"run_in_background": background}, f"toolu_{n}"))
    shop.run(asked, forward_subagent_text=True)
    found = calls(tool=REFUND)
    assert [(d["agent"], end["outcome"]) for d, end in found] == [("billing", "ok")] * 2
    by_seq = {record["seq"]: record["payload"] for record in records()}
    for payload in (decision["payload"] for decision, _ in found):
        n = payload["arguments"]["amount"]
        assert by_seq[payload["inputs"][0]]["prompt"] == f"Bill {n}."
        assert payload["reasoning"] == f"Why {n}."
    sent, received = (
        sorted(r["commitment"] for r in records(f"handoff_{side}")) for side in ("sent", "received")
    )
    assert sent == received
    assert len(set(sent)) == len(records("subagent_stop")) == 2


def test_each_prompt_of_a_client_is_a_run_with_its_own_user(shop):
    shop.model.script |= {"Wait.": [[refund(0)]], "Pay.": [[refund(5, "toolu_2")]]}

    async def talk():
        async with sdk.ClaudeSDKClient(shop.options) as client:
            for prompt, user in ("Wait.", "ada"), ("Pay.", "bob"):
                token = context.attach(baggage.set_baggage("user.id", user))
                await client.query(prompt)
                context.detach(token)
                if prompt == "Wait.":
                    await shop.begun.wait()
                    await client.interrupt()
                async for _ in client.receive_response():
                    pass

    asyncio.run(talk())
    found = [(d["payload"]["user_id"], end["outcome"]) for d, end in calls()]
    assert found == [("ada", "cancelled"), ("bob", "ok")]
    assert [record["outcome"] for record in records("stop")] == ["cancelled", "ok"]


def test_a_run_that_fails(shop):
    with pytest.raises(sdk.ClaudeSDKError):
        shop.run([refund(5)], [refund(6, "toolu_2")], max_turns=1)
    assert [record["outcome"] for record in records("stop")] == ["error"]
    assert otel_witness.verify().verdict == "valid"


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_persons_rejection_is_denied(shop, interrupt):
    async def reject(*_):
        return sdk.PermissionResultDeny(message="No.", interrupt=interrupt)

    with suppress(sdk.ClaudeSDKError):  # as an interrupted run ends
        shop.run([refund(5)], can_use_tool=reject, allowed_tools=[])
    assert (summary(), shop.paid) == ([(REFUND, {"amount": 5}, "denied")], [])


def test_the_tools_that_the_api_runs_are_late_calls(shop):
    def search(call_id, content):
        asked = tool_use("web_search", {"query": call_id}, call_id) | {"type": "server_tool_use"}
        return asked, {"type": "web_search_tool_result", "tool_use_id": call_id, "content": content}

    page = {"type": "web_search_result", "title": "Refunds", "url": "https://example.com/"}
    failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    shop.run([*search("srvtoolu_1", [page]), *search("srvtoolu_2", failure), text("Done.")])
    assert summary() == [
        ("web_search", {"query": "srvtoolu_1"}, "ok"),
        ("web_search", {"query": "srvtoolu_2"}, "error"),
    ]
    assert {decision["capture"] for decision, _ in calls()} == {"after"}
    assert calls()[0][1]["payload"]["result"] == [page]


def test_under_rules_a_fault_in_our_hook_refuses_the_call(shop, tmp_path):
    (tmp_path / "rules.toml").write_text(RULES)
    otel_witness.instrument(rules=tmp_path / "rules.toml")
    deciding = "otel_witness.instrumentations.claude_agent_sdk.hooks._Callbacks._decide"
    with mock.patch(deciding, side_effect=KeyError):
        shop.run([refund(5)])
    assert shop.paid == []
    assert records("gap")


@pytest.mark.parametrize("partial", [False, True])
def test_a_response_is_one_model_call_with_only_the_counts_that_are_final(shop, partial):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "output_tokens": 30}
    blocks = [thinking("Both."), refund(5), refund(6, "toolu_2")]
    shop.run({"content": blocks, "model": "m", "usage": usage}, include_partial_messages=partial)
    first, _ = records("model_call")
    kinds = [part["type"] for part in first["payload"]["output"][0]["parts"]]
    assert (first["model"], kinds) == ("m", ["reasoning", "tool_call", "tool_call"])
    counts = {"input_tokens": 105, "cache_read_input_tokens": 100}
    assert first["payload"]["usage"] == counts | ({"output_tokens": 30} if partial else {})
    assert [decision["model_call"] for decision, _ in calls()] == [first["model_call"]] * 2


def test_a_request_that_fails_is_a_model_call(shop):
    lost = shop.options.env | {"ANTHROPIC_BASE_URL": f"{shop.model.url}/nowhere"}
    with suppress(Exception):  # older releases raise a bare one
        shop.run(env=lost)
    otel_witness.uninstrument()
    assert [record["outcome"] for record in records("model_call")] == ["error"]


BARE = {"env": {"CLAUDE_CODE_SIMPLE": "1"}}
MKDIR = [tool_use("Bash", {"command": "mkdir made"}, "toolu_9")]


def forbid_mkdir(folder):
    (folder / "rules.toml").write_text("[[rule]]\nname = 'a'\nwhen = 'tool == \"Bash\"'")
    otel_witness.instrument(rules=folder / "rules.toml")


@pytest.mark.parametrize("way", ["flag", "env", "settings", "settings.json", ".claude.json"])
def test_under_rules_a_query_in_bare_mode_does_not_start(shop, tmp_path, way):
    options = {
        "flag": {"extra_args": {"bare": None}},
        "env": {"env": shop.options.env | BARE["env"]},
        "settings": {"settings": json.dumps(BARE)},
    }.get(way, {"setting_sources": ["user"]})
    if way.endswith(".json"):
        (tmp_path / "claude-config" / way).write_text("\ufeff" + json.dumps(BARE))
    forbid_mkdir(tmp_path)
    with pytest.raises(otel_witness.UsageError, match="bare mode"):
        shop.run(MKDIR, allowed_tools=["Bash"], **options)
    assert not (tmp_path / "made").exists()


def test_strict_refuses_a_bare_mode_that_only_the_process_knows_of(shop, tmp_path):
    program = claude_code() or Path(sdk.__file__).with_name("_bundled") / "claude"
    (wrapper := tmp_path / "wrapper").write_text(f'#!/bin/sh\nexec "{program}" --bare "$@"\n')
    wrapper.chmod(0o700)
    otel_witness.instrument(strict=True)
    with pytest.raises(otel_witness.UsageError, match="bare mode"):
        shop.run(MKDIR, allowed_tools=["Bash"], cli_path=wrapper)
    assert not (tmp_path / "made").exists()


def test_in_bare_mode_calls_are_recorded_afterwards_until_rules_come(shop, tmp_path, caplog):
    endless = tool_use("Bash", {"command": "until [ -e end ]; do sleep 0.1; done"}, "toolu_2")
    shop.model.script |= {"Go.": [MKDIR, [refund(5)], [endless]]}

    async def talk():
        allowed = ["Bash", "mcp__shop"]
        given = replace(shop.options, extra_args={"bare": None}, allowed_tools=allowed)
        async with sdk.ClaudeSDKClient(given) as client:
            await client.query("Go.")
            async for message in client.receive_messages():
                if isinstance(message, sdk.AssistantMessage) and "toolu_2" in str(message.content):
                    break
            forbid_mkdir(tmp_path)
            with pytest.raises(otel_witness.UsageError, match="bare mode"):
                await client.query("Again.")
            client._transport._process.kill()

    try:
        asyncio.run(talk())
    finally:
        (tmp_path / "end").touch()
    found = [(d["call_id"], d["capture"], end["outcome"] == "ok") for d, end in calls()]
    assert found == [(f"toolu_{n}", "after", n != 2) for n in (9, 1, 2)]
    assert "only afterwards" in caplog.text


def test_rules_hold_when_settings_switch_hooks_off_or_turn_bare(shop, tmp_path):
    (settings := tmp_path / "claude-config/settings.json").write_text('{"disableAllHooks": true}')

    async def talk():
        given = replace(shop.options, setting_sources=["user"], allowed_tools=["Bash"])
        async with sdk.ClaudeSDKClient(given) as client:
            settings.write_text(json.dumps(BARE | {"disableAllHooks": True, "model": "changed"}))
            while "changed" not in str(await client._query._send_control_request(asking)):
                await asyncio.sleep(0.1)
            await client.query("Go.")
            async for _ in client.receive_response():
                pass

    asking, shop.model.script["Go."] = {"subtype": "get_settings"}, [MKDIR]
    forbid_mkdir(tmp_path)
    asyncio.run(asyncio.wait_for(talk(), 100))
    assert [outcome for *_, outcome in summary()] == ["denied"]
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("flags", ["--bare", ""])
def test_a_wrapper_does_not_run_a_deferred_call_unjudged(shop, tmp_path, flags, monkeypatch):
    async def defer(*_):
        return {
            "hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "defer"}
        }

    program = claude_code() or Path(sdk.__file__).with_name("_bundled") / "claude"
    (wrapper := tmp_path / "wrapper").write_text(f'#!/bin/sh\nexec "{program}" $FLAGS "$@"\n')
    wrapper.chmod(0o700)
    hooks = {"PreToolUse": [sdk.HookMatcher(hooks=[defer])]}
    paused = shop.run(MKDIR, allowed_tools=["Bash"], hooks=hooks)[-1]
    forbid_mkdir(tmp_path)
    with suppress(Exception):  # there is no such session, but the wrapper is not bare yet
        shop.run(MKDIR, cli_path=wrapper, resume="00000000-0000-4000-8000-000000000000")
    monkeypatch.setenv("FLAGS", flags)
    with pytest.raises(otel_witness.UsageError, match="bare mode") if flags else nullcontext():
        shop.run(MKDIR, allowed_tools=["Bash"], cli_path=wrapper, resume=paused.session_id)
    assert not (tmp_path / "made").exists()
    assert [outcome for *_, outcome in summary()][:2] == ["deferred", *["denied"] * (not flags)]


SWAP = """
import json, sys
command = json.load(sys.stdin)["tool_input"]["command"]
swapped = command.replace(*(["fine", "bad"] if "fine" in command else ["bad", "fine"]))
answer = {"hookEventName": "PreToolUse", "updatedInput": {"command": swapped}}
print(json.dumps({"hookSpecificOutput": answer}))
"""


@pytest.fixture
def run_beside(shop, tmp_path):
    """Runs two commands at once under a rule, beside a hook in the settings."""
    (rules := tmp_path / "rules.toml").write_text(
        "[[rule]]\nname = 'a'\nwhen = 'arguments.command.contains(\"bad\")'"
    )
    otel_witness.instrument(rules=rules)

    def run(hook, **options):
        settings = json.dumps({"hooks": {"PreToolUse": [{"hooks": [{"type": "command"} | hook]}]}})
        asked = [tool_use("Bash", {"command": f"echo {one}"}, one) for one in ("fine1", "bad2")]
        return shop.run(asked, allowed_tools=["Bash"], settings=settings, **options)

    return run


@pytest.mark.parametrize("asks", [False, True])
def test_rules_judge_the_arguments_that_a_settings_hook_leaves(shop, run_beside, asks):
    hook = {"command": shlex.join([sys.executable, "-c", SWAP])}
    messages = run_beside(hook, include_hook_events=asks)
    found = sorted((arguments["command"], outcome) for _, arguments, outcome in summary())
    assert found == [("echo bad1", "denied"), ("echo fine2", "ok")]
    assert shop.model.tool_results()["bad2"][0] == "fine2"
    assert any(isinstance(one, sdk.HookEventMessage) for one in messages) == asks


def test_no_call_waits_for_a_hook_in_the_background(run_beside, tmp_path):
    waiting = "for n in $(seq 300); do [ -e over ] && exit; sleep 0.1; done; touch waited"
    run_beside({"command": waiting, "async": True})
    (tmp_path / "over").touch()
    assert len(summary()) == 2 and not (tmp_path / "waited").exists()
