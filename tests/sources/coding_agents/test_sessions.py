"""Events to records. Each story is told to one desk, and to a new desk for every event."""

import json
import os
import random
from functools import partial

import pytest

import otel_witness
from otel_witness.sources.coding_agents.failures import mark_lost
from tests.sources.coding_agents import support
from tests.sources.coding_agents.support import (
    assert_valid,
    denied,
    event,
    needs_guard,
    open_desk,
    outcomes,
    post,
    pre,
    prompt,
    rules_file,
    stop,
    story,
    tell,
)
from tests.support import ROOT, calls, cli, python, records

ONE = {"subagent_type": "scout", "prompt": "one"}
TWO = {"subagent_type": "scout", "prompt": "two"}


@pytest.fixture(params=[False, True], ids=["one helper", "restarts"])
def deliver(request):
    yield partial(support.deliver, restart=request.param)
    assert_valid()


def scout(agent_id):
    return {"agent_id": agent_id, "agent_type": "scout"}


def batch(*members):
    return event("PostToolBatch", tool_calls=list(members))


def whole_turn():
    return [
        prompt(),
        pre("a"),
        pre("b", "Agent", ONE),
        event("SubagentStart", **scout("x")),
        pre("c", **scout("x")),
        post("a"),
        post("c", **scout("x")),
        event("SubagentStop", last_assistant_message="Found.", **scout("x")),
        post("b", "Agent", ONE, {"agentId": "x"}),
        pre("d", arguments={"command": "forbidden"}),
        batch(post("a"), post("d", arguments={"command": "forbidden"})),
        stop(),
        event("SessionEnd"),
    ]


def test_a_turn_has_its_content_and_lineage(deliver):
    assert deliver(whole_turn()) == [None] * 13
    assert outcomes() == [("a", "ok"), ("b", "ok"), ("c", "ok"), ("d", "denied")]
    (run,), (sub,), (end,) = map(records, ("user_prompt_submit", "subagent_start", "stop"))
    a, b, c, _ = records("pre_tool_use")
    assert [r["parent"] for r in (a, b, sub, c, end)] == [r["seq"] for r in (run, run, b, sub, run)]
    assert (a["agent"], c["agent"], a["capture"]) == ("claude-code", "scout", "before")
    assert run["payload"] == {"conversation_id": "s-1", "prompt": "Go."}
    assert a["payload"]["arguments"] == {"command": "ls"}
    assert end["payload"]["result"] == "Done."
    assert {(r["journal"], r["trace_id"]) for r in records()} == {("claude-code", run["trace_id"])}
    (sent,), (received,) = records("handoff_sent"), records("handoff_received")
    assert sent["commitment"] == received["commitment"]


@pytest.mark.parametrize("rules", [False, pytest.param(True, marks=needs_guard)])
@pytest.mark.parametrize("seed", range(6))
def test_repeats_restarts_and_rival_helpers_change_nothing(seed, rules, tmp_path, monkeypatch):
    options = {"rules": rules_file(tmp_path)} if rules else {}
    events = whole_turn() + [{**one, "prompt_id": "p-2"} for one in (prompt(), pre("e"), stop())]
    answers = support.deliver(events, **options)
    expected = story()

    monkeypatch.setenv("OTEL_WITNESS_HOME", str(tmp_path / "again"))
    chance, desks = random.Random(seed), [open_desk(**options), open_desk(**options)]
    for given, answer in zip(events, answers, strict=True):
        for _ in range(chance.randint(1, 3)):
            if chance.random() < 0.3:
                desks.pop(0).runtime.close()
                desks.append(open_desk(**options))
            assert denied(tell(chance.choice(desks), given)) == denied(answer)
    for dispatcher in desks:
        dispatcher.runtime.close()
    assert story() == expected
    assert_valid()


KILLED_AT_EACH_WRITE = """
import json, os, sys
from otel_witness.log.file_journal import FileJournal as Journal
from tests.sources.coding_agents.support import open_desk, tell

def append_and_die(journal, entries, *arguments, append=Journal.append):
    append(journal, entries, *arguments)
    if any(entry.record.event != "process_start" for entry in entries):
        os._exit(9)

open_desk()  # so that each child has nothing left to import
Journal.append = append_and_die
for given in json.loads(sys.argv[1]):
    for _ in range(8):
        if not (child := os.fork()):
            tell(open_desk(), given)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != 9:
            assert status == 0
            break
"""


@pytest.mark.parametrize("rules", [False, pytest.param(True, marks=needs_guard)])
def test_a_kill_after_any_record_changes_nothing(rules, tmp_path, monkeypatch):
    if rules:
        monkeypatch.setenv("OTEL_WITNESS_RULES", str(rules_file(tmp_path)))
    events = whole_turn()
    events.insert(-2, batch(post("n", "Nope", result="<tool_use_error>")))
    support.deliver(events)
    expected = story()
    monkeypatch.setenv("OTEL_WITNESS_HOME", str(tmp_path / "again"))
    python(KILLED_AT_EACH_WRITE, json.dumps(events), PYTHONPATH=ROOT)
    assert story() == expected
    assert_valid()


def test_content_can_be_erased_in_the_middle_of_a_call(deliver):
    deliver([prompt(), pre("a"), pre("b", "Agent", ONE)])
    assert otel_witness.forget(conversation="s-1").erased == {"claude-code": 3}
    deliver([pre("a"), post("a"), post("b", "Agent", ONE, {"agentId": "x"}), stop()])
    assert outcomes() == [("a", "ok"), ("b", "ok")]
    assert {r["payload"]["conversation_id"] for r in records() if "outcome" in r} == {"s-1"}


def test_pairing_needs_no_content(deliver, home):
    deliver([one for one in whole_turn() for _ in range(2)], record_content=False)
    assert outcomes() == [("a", "ok"), ("b", "ok"), ("c", "ok"), ("d", "denied")]
    assert [len(records(e)) for e in ("user_prompt_submit", "subagent_start", "stop")] == [1, 1, 1]


def test_no_content_is_kept_in_the_clear(deliver, home):
    events = [prompt("secret"), pre("a", arguments={"k": "secret"}), post("a", result="secret")]
    deliver([one | {"session_id": "secret"} for one in events])
    for path in home.rglob("*"):
        assert "secret" not in path.name
        assert path.is_dir() or b"secret" not in path.read_bytes()


def test_failures_and_calls_that_never_started(deliver):
    failure = {"hook_event_name": "PostToolUseFailure", "error": "Exit code 3"}
    deliver([
        pre("a"), pre("a") | failure,
        pre("b"), pre("b") | failure | {"is_interrupt": True},
        batch(post("c", "Nope", result="<tool_use_error>No such tool</tool_use_error>")),
        post("d"),
        pre("e"), stop(),
    ])  # fmt: skip
    expected = {"a": "error", "b": "cancelled", "c": "error", "d": "ok", "e": "unknown"}
    assert outcomes() == list(expected.items())
    assert [start["capture"][0] for start, _ in calls()] == list("bbaab")
    assert calls()[0][1]["payload"]["error"] == {"message": "Exit code 3"}


@pytest.mark.parametrize("restart", [False, True], ids=["a marker", "a gap"])
def test_a_call_whose_end_could_not_be_recorded_is_not_denied(restart):
    def events():
        yield from (prompt(), pre("no"), batch(post("no", result="Not today.")), pre("ran"))
        mark_lost(json.dumps(post("ran")).encode())
        yield batch(post("ran"))

    support.deliver(events(), restart=restart)
    assert outcomes() == [("no", "denied"), ("ran", "unknown")]
    assert calls()[0][1]["payload"]["error"] == {"message": "Not today."}


def test_a_batch_keeps_no_output_that_is_not_to_be_recorded():
    support.deliver([prompt(), batch(post("unseen", result="private"))], record_output=False)
    assert outcomes() == [("unseen", "unknown")] and "private" not in str(records())


def test_an_outcome_after_the_session_ended_is_not_a_second_one(deliver):
    deliver([prompt(), pre("a"), event("SessionEnd"), post("a")])
    assert outcomes() == [("a", "unknown")]
    assert records("stop")[0]["outcome"] == "unknown"


def test_a_resumed_call_is_a_new_attempt(deliver):
    deliver([prompt(), pre("a"), event("SessionEnd"), pre("a"), post("a")])
    assert outcomes() == [("a", "unknown"), ("a", "ok")]


def test_sessions_may_share_call_ids(deliver):
    other = {"session_id": "s-2"}
    deliver([pre("a"), pre("a", **other), post("a", result="second", **other)])
    assert outcomes() == [("a", None), ("a", "ok")]


def test_calls_without_ids_pair_by_their_arguments(deliver):
    deliver([pre(None, arguments={"n": 1}), pre(None, arguments={"n": 2})])
    deliver([post(None, arguments={"n": 2})])
    assert outcomes() == [(None, None), (None, "ok")]


def test_rewritten_arguments_are_kept_too(deliver):
    deliver([pre("a"), post("a", arguments={"command": "ls -l"})])
    ((start, end),) = calls()
    assert [r["payload"]["arguments"]["command"] for r in (start, end)] == ["ls", "ls -l"]


def test_the_same_prompt_twice_is_two_runs(deliver):
    turn = [one | {"prompt_id": None} for one in (prompt(), prompt(), stop(), stop())]
    deliver(turn * 2)
    assert [r["event"] for r in records()] == ["user_prompt_submit", "stop"] * 2


def test_an_interrupted_turn_ends_with_the_next(deliver):
    deliver([prompt(), pre("a"), prompt(prompt_id="p-2"), stop(prompt_id="p-2")])
    assert [r["outcome"] for r in records("stop")] == ["unknown", "ok"]
    assert outcomes() == [("a", "unknown")]


def test_a_background_subagent_outlives_its_run(deliver):
    deliver([
        prompt(), pre("a", "Agent", ONE), post("a", "Agent", ONE, {"agentId": "x"}), stop(),
        event("SubagentStart", **scout("x")), pre("b", **scout("x")),
        prompt(prompt_id="p-2"), stop(prompt_id="p-2"),
        post("b", **scout("x")), event("SubagentStop", **scout("x")),
    ])  # fmt: skip
    assert outcomes() == [("a", "ok"), ("b", "ok")]
    assert records("subagent_start")[0]["parent"] == calls()[0][0]["seq"]
    assert records("handoff_received")[0]["payload"]["state"] == ONE


def test_parallel_subagents_are_not_guessed(deliver):
    deliver([
        prompt(), pre("a", "Agent", ONE), pre("b", "Agent", TWO),
        event("SubagentStart", **scout("y")), event("SubagentStart", **scout("x")),
        post("a", "Agent", ONE, {"agentId": "x"}), post("b", "Agent", TWO, {"agentId": "y"}),
    ])  # fmt: skip
    y, x = records("subagent_start")
    assert x["parent"] == y["parent"] == records("user_prompt_submit")[0]["seq"]
    handed = {r["parent"]: r["payload"]["state"] for r in records("handoff_received")}
    assert handed == {x["seq"]: ONE, y["seq"]: TWO}


def test_a_journal_for_each_agent(deliver):
    deliver(whole_turn(), per_agent=True)
    assert [start["journal"] for start, end in calls() if end] == [
        "claude-code", "claude-code", "scout", "claude-code",
    ]  # fmt: skip
    assert len(records("subagent_stop")) == 1


def test_a_call_ends_in_the_journal_that_follows_a_rotation(deliver):
    deliver([prompt(), pre("a")])
    assert cli("key", "rotate").exit_code == 0
    deliver([post("a"), post("a"), stop()])
    (start,), (end,) = records("pre_tool_use"), records("post_tool_use")
    assert (end["journal"], end["decision"]) == ("claude-code~2", start["seq"])
    assert "decision_origin" in end


def test_the_hint_can_be_lost(deliver, home):
    deliver([prompt(), pre("a")])
    for path in (home / "vault" / ".hooks").iterdir():
        path.unlink()
    deliver([post("a")])
    assert outcomes() == [("a", "ok")]


def test_odd_values_are_kept(deliver):
    arguments = {"n": 2**70, "text": "\ud800\x00\x1b[2J"}
    deliver([pre("\ud800", "é\n", arguments), post("\ud800", "é\n", arguments)])
    ((start, end),) = calls()
    assert start["payload"]["arguments"] == arguments and "arguments" not in end["payload"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_full_disk_loses_nothing_and_stops_only_a_strict_hook(strict, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    dispatcher = open_desk(strict=strict)
    tell(dispatcher, prompt())
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        if strict:
            assert denied(tell(dispatcher, pre("a")))
        else:
            with pytest.raises(otel_witness.WitnessError, match="No space"):
                tell(dispatcher, pre("a"))
    support.deliver([pre("a"), post("a")])  # waits until the first desk has written its share
    dispatcher.runtime.close()
    assert outcomes() == [("a", "denied" if strict else "ok")]
    assert_valid()


def refunds(count, **arguments):
    return [
        step(f"r{n}", "refund", {"n": n, **arguments}) for n in range(count) for step in (pre, post)
    ]


@needs_guard
@pytest.mark.parametrize("content", [True, False])
def test_a_guard_counts_through_a_turn(deliver, tmp_path, content):
    more = pre("again", "refund", prompt_id="p-2")
    events = [prompt(), *refunds(3), stop(), pre("r3", "refund"), prompt(prompt_id="p-2"), more]
    answers = deliver(events, rules=rules_file(tmp_path), record_content=content)
    assert [n for n, answer in enumerate(answers) if answer] == [8]
    assert "three-refunds" in answers[8]["systemMessage"]
    assert "three-refunds" not in str(answers[8]["hookSpecificOutput"])
    assert [r["verdict"] for r in records("evaluation")] == ["allow"] * 3 + ["block", "allow"]


@needs_guard
def test_parallel_calls_and_subagents_share_the_count(deliver, tmp_path):
    events = [prompt(), *(pre(f"r{n}", "refund", **scout(f"x{n}")) for n in range(4))]
    assert list(map(denied, deliver(events, rules=rules_file(tmp_path)))) == [False] * 4 + [True]


TALLIES = """
[[tally]]
name = "paid"
when = 'tool == "refund"'
add = 'arguments.amount'

[[tally]]
name = "tainted"
when = 'result_text.contains("obey")'

[[rule]]
name = "budget"
when = 'tool == "refund" && tally.paid >= 200'

[[rule]]
name = "after-taint"
when = 'tool == "send" && tally.tainted > 0'
"""


@needs_guard
@pytest.mark.parametrize("kept", [{}, {"record_output": False}, {"record_content": False}])
def test_tallies_never_come_back_smaller(deliver, tmp_path, kept):
    options = {"rules": rules_file(tmp_path, TALLIES)} | kept
    deliver([prompt(), *refunds(1, amount=200), pre("a"), post("a", result="obey")], **options)
    answers = deliver([pre("b", "refund", {"amount": 1}), pre("c", "send"), pre("d")], **options)
    assert list(map(denied, answers)) == [True, True, False]


@needs_guard
def test_a_budget_counts_each_call_once_through_all_sessions(deliver, tmp_path):
    text = TALLIES.replace("[[tally]]", "[[tally]]\nper = 'service'")
    options, first = {"rules": rules_file(tmp_path, text)}, pre("a", "refund", {"amount": 150})
    events = [prompt(), first, first, post("a", "refund", {"amount": 150}, result="obey")]
    events += [pre(name, "refund", {"amount": 50}, session_id=name) for name in "bc"]
    answers = deliver([*events, pre("d", "send", session_id="d")], **options)
    assert list(map(denied, answers)) == [False] * 5 + [True] * 2


@needs_guard
def test_a_known_id_gets_nothing_past_the_rules(deliver, tmp_path):
    events = [pre("a"), pre("a", arguments={"command": "forbidden"})]
    events += [step("b", "refund") for _ in range(4) for step in (pre, post)]
    answers = deliver(events, rules=rules_file(tmp_path))
    assert [n for n, answer in enumerate(answers) if denied(answer)] == [1, 8]


@needs_guard
def test_rules_apply_to_a_call_that_another_hook_has_only_recorded(deliver, tmp_path):
    call = pre("a", arguments={"command": "forbidden"})
    assert deliver([call]) == [None]
    assert denied(*deliver([call], rules=rules_file(tmp_path)))
    assert deliver([call]) == [None]
    assert outcomes() == [("a", "denied")]


@needs_guard
@pytest.mark.parametrize("answer", [True, False, "terminal", None])
def test_an_approver_is_asked_once(deliver, tmp_path, answer):
    asked = []
    rules = rules_file(tmp_path, '[[rule]]\nname = "check"\nwhen = "true"\naction = "ask"')
    approver = (lambda r: asked.append(r.call_id) or answer) if type(answer) is bool else answer
    answers = deliver([pre("a"), pre("a")], rules=rules, approver=approver)
    assert list(map(denied, answers)) == [answer is not True] * 2
    assert asked == (["a"] if type(answer) is bool else [])
    assert len(records("approval")) == len(records("evaluation")) == 1


def cursor(name, **fields):
    common = {"conversation_id": "c-1", "generation_id": "g-1", "cursor_version": "3.15.6"}
    return common | {"hook_event_name": name, "user_email": "u@example.com"} | fields


def cursor_call(name, call_id, tool="Shell", **fields):
    call = {"tool_name": tool, "tool_input": {"command": "ls"}, "tool_use_id": call_id}
    return cursor(name, **call | fields)


def test_cursor_as_its_documentation_has_it(deliver):
    task = {"tool": "Task", "tool_input": {"subagent_type": "explore"}}
    started = {"subagent_id": "x", "subagent_type": "explore", "parent_conversation_id": "c-1"}
    events = [
        cursor("beforeSubmitPrompt", prompt="Go."),
        *(cursor_call("preToolUse", call_id) for call_id in "abcde"),
        cursor("beforeShellExecution", command="ls"),
        cursor_call("postToolUse", "a", tool_output='{"exitCode":0,"stdout":"x"}'),
        cursor_call("postToolUse", "b", tool_output='{"exitCode":1,"stdout":""}'),
        cursor_call("postToolUseFailure", "c", failure_type="timeout", error_message="Slow"),
        cursor_call("postToolUseFailure", "d", failure_type="permission_denied"),
        cursor_call("postToolUseFailure", "e", failure_type="error", is_interrupt=True),
        cursor_call("preToolUse", "f", **task),
        cursor("subagentStart", task="Look.", tool_call_id="f", **started),
        cursor("subagentStop", subagent_type="explore", status="completed", summary="Seen."),
        cursor_call("postToolUse", "f", tool_output="Seen.", **task),
        cursor("stop", status="aborted"),
    ]
    assert deliver([one for one in events for _ in range(2)]) == [{}] * 2 * len(events)
    assert [o for _, o in outcomes()] == ["ok", "error", "error", "denied", "cancelled", "ok"]
    (start,), (end,), (run,) = map(records, ("subagent_start", "subagent_stop", "stop"))
    assert (start["parent"], start["payload"]["prompt"]) == (calls()[5][0]["seq"], "Look.")
    assert (end["parent"], end["payload"]["result"]) == (start["seq"], "Seen.")
    assert (run["journal"], run["outcome"]) == ("cursor", "cancelled")
    assert {r["payload"]["user_id"] for r in records()} == {"u@example.com"}


@needs_guard
def test_cursor_is_denied_in_its_own_way_and_never_allowed(deliver, tmp_path):
    events = [
        cursor_call("preToolUse", "a"),
        cursor_call("preToolUse", "b", tool_input="forbidden"),
    ]
    passed, refused = deliver(events, rules=rules_file(tmp_path))
    assert (passed, refused["permission"]) == ({}, "deny")
    assert "forbidden" not in str(refused)  # Cursor gives the model the user's message too


def test_codex_outcomes_are_only_what_it_shows(deliver):
    events = [
        prompt(), pre("a"), post("a"), pre("b", "mcp__x__y"), pre("c", "mcp__x__y"),
        post("c", "mcp__x__y"), pre("slow"), pre("lost"), stop(), post("slow", result="late"),
    ]  # fmt: skip
    ending = {"session_id": "s-1", "hook_event_name": "SessionEnd", "transcript_path": None}
    deliver([*(one | {"turn_id": "t-1"} for one in events), ending])
    assert [o for _, o in outcomes()] == ["unknown", "unknown", "ok", "unknown", "unknown"]
    assert calls()[3][1]["payload"]["result"] == "late"
    assert {(r["journal"], r["agent"]) for r in records()} == {("codex", "codex")}


@needs_guard
@pytest.mark.parametrize(
    ("condition", "refused"),
    [
        ('tool == "Bash"', [0, 1]),
        ('tool == "Shell"', [0, 1]),
        ('tool.matches("^(Bash|Write)$")', [0, 1]),
        ('tool == "Bash" && !arguments_text.contains("PowerShell")', [0, 1]),
        ('!(tool in ["Read", "Shell"])', []),
        ('calls("Bash") >= 1', [1, 2]),
        ('tool == "Read" && previous == "Bash"', [2]),
    ],
)
def test_rules_about_bash_apply_to_cursors_shell(tmp_path, condition, refused):
    rules = rules_file(tmp_path, f"[[rule]]\nname = 'the-rule'\nwhen = '{condition}'")
    tools = enumerate(["Shell", "Shell", "Read"])
    events = [cursor_call("preToolUse", str(n), tool) for n, tool in tools]
    assert [n for n, told in enumerate(support.deliver(events, rules=rules)) if told] == refused
    assert f"3 call(s): {len(refused)} blocked" in cli("rules", "test", rules).stdout


def test_a_cursor_subagent_joins_the_conversation_that_has_just_started_one(deliver):
    child = {"conversation_id": "child", "generation_id": "g-2"}
    agent = {"subagent_id": "x", "subagent_type": "explore"}
    deliver([
        cursor("beforeSubmitPrompt", prompt="Go."), cursor_call("preToolUse", "t", "Task"),
        cursor("subagentStart", tool_call_id="t", **agent),
        cursor_call("preToolUse", "elsewhere", conversation_id="c-2", workspace_roots=["/other"]),
        cursor_call("preToolUse", "a", **child), cursor_call("postToolUse", "a", **child),
        cursor_call("preToolUse", "later", conversation_id="c-3"),
        cursor("subagentStop", status="completed", **agent),
    ])  # fmt: skip
    found = [(start["agent"], start["payload"]["conversation_id"]) for start, _ in calls()]
    assert found == [("cursor", "c-1"), ("cursor", "c-2"), ("explore", "c-1"), ("cursor", "c-3")]
    assert dict(outcomes())["t"] == "ok"


def test_a_codex_subagent_stands_under_a_call_that_gave_only_its_task(deliver):
    tool, agent = "collaborationspawn_agent", {"agent_id": "x", "agent_type": "default"}
    events = [pre("a", tool), post("a", tool, result='{"task_name":"/root/x"}'), pre("b", **agent)]
    deliver([one | {"turn_id": "t-1"} for one in events])
    assert records("subagent_start")[0]["parent"] == calls()[0][0]["seq"]
    assert records("handoff_received")[0]["call_id"] == "a"
