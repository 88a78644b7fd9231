"""Real Claude Code, from claude-agent-sdk, set up by `hook install`, with a scripted model."""

import asyncio
import json
import socket
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import claude_agent_sdk as sdk
import pytest

from tests.instrumentations.anthropic_mock import AnthropicMock, claude_cli, text, tool_use
from tests.sources.coding_agents.support import (
    assert_valid,
    for_hooks,
    listening,
    outcomes,
    rules_file,
    stop_helpers,
)
from tests.sources.otlp import support as otlp
from tests.support import CLI, calls, cli, records, wait_until

TOKEN = "a-token-for-this-test"


def bash(command, call_id):
    return tool_use("Bash", {"command": command}, call_id)


def delegate(prompt, call_id, background=False):
    arguments = {"description": "Look", "prompt": prompt, "subagent_type": "general-purpose"}
    return tool_use("Agent", arguments | {"run_in_background": background}, call_id)


SCRIPT = {
    "Please work": [
        [bash("echo hello", "t_ok")],
        [bash("ls missing", "t_fails")],
        [bash("mkdir forbidden", "t_rule")],
        [bash("touch unapproved", "t_permission")],
        [tool_use("Nope", {}, "t_invalid")],
        [delegate("Please look", "t_agent")],
        [text("All done.")],
    ],
    "Please look": [[bash("echo inside", "t_inside")], [text("Looked.")]],
}


def run_claude(folder, script, *options, **variables):
    with AnthropicMock(script) as model:
        environment = model.environment(folder) | {n: str(v) for n, v in variables.items()}
        command = [claude_cli(), "-p", "Please work", "--permission-mode", "default"]
        command += ["--allowedTools", "Bash(mkdir:*)", "Bash(ls:*)", *options]
        how = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200}
        done = subprocess.run(command, env=environment, cwd=folder, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return model


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude-config"))

    def run(*options):
        assert cli("hook", "install", "claude-code", "--write", *options).exit_code == 0

    return run


@contextmanager
def serving(*options):
    command = [*CLI, "serve", "--http", "127.0.0.1:0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Listening"))
            yield line.split()[2].partition("/v1/")[0]
        finally:
            server.terminate()


def check_the_script(folder, model):
    assert outcomes() == [
        ("t_ok", "ok"),
        ("t_fails", "error"),
        ("t_rule", "denied"),
        ("t_permission", "denied"),
        ("t_invalid", "error"),
        ("t_agent", "ok"),
        ("t_inside", "ok"),
    ]
    (good, result), (_, failure), _, _, (invalid, _), (handing, _), (inside, _) = calls()
    assert (good["capture"], invalid["capture"]) == ("before", "after")
    assert good["payload"]["arguments"] == {"command": "echo hello"}
    assert result["payload"]["result"]["stdout"] == "hello"
    assert "No such file" in failure["payload"]["error"]["message"]
    assert [r["call_id"] for r in records("evaluation") if r["verdict"] == "block"] == ["t_rule"]
    assert not (folder / "forbidden").exists() and not (folder / "unapproved").exists()
    assert "not permitted" in model.tool_results()["t_rule"][0]
    assert "rule 'forbidden'" not in str(model.requests)

    (run,), (end,), (sub,) = map(records, ("user_prompt_submit", "stop", "subagent_start"))
    assert (run["payload"]["prompt"], end["payload"]["result"]) == ("Please work", "All done.")
    assert (sub["parent"], inside["parent"]) == (handing["seq"], sub["seq"])
    assert records("subagent_stop")[0]["payload"]["result"] == "Looked."
    assert len(records("handoff_sent")) == len(records("handoff_received")) == 1
    assert_valid()


def test_command_hooks(tmp_path, install, runtime):
    install("--rules", rules_file(tmp_path))
    check_the_script(tmp_path, run_claude(tmp_path, SCRIPT, **for_hooks(runtime)))


def test_http_hooks(tmp_path, install, monkeypatch):
    monkeypatch.setenv("OTEL_WITNESS_TOKEN", TOKEN)
    with serving("--rules", rules_file(tmp_path)) as url:
        install("--url", url, "--strict")
        model = run_claude(tmp_path, SCRIPT, WITNESS_TOKEN=TOKEN)
    check_the_script(tmp_path, model)


def test_a_call_that_is_deferred_and_resumed_over_http_is_no_loss(tmp_path, install):
    answer = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "defer"}}
    deferring = {"type": "command", "command": f"echo '{json.dumps(answer)}'"}
    settings = json.dumps({"hooks": {"PreToolUse": [{"hooks": [deferring]}]}})
    script = {"Please work": [[bash("mkdir made", "t_1")], [text("Done.")]]}
    with serving() as url:
        install("--url", url)
        run_claude(tmp_path, script, "--settings", settings)
        assert not (tmp_path / "made").exists()
        run_claude(tmp_path, script, "--continue")
    assert (tmp_path / "made").exists()
    assert_valid()


def test_command_hooks_through_a_server(tmp_path, install, runtime, monkeypatch):
    monkeypatch.setenv("OTEL_WITNESS_TOKEN", TOKEN)
    with serving("--rules", rules_file(tmp_path)) as url:
        install("--server", url, "--home", "/dev/null/none")
        model = run_claude(tmp_path, SCRIPT, WITNESS_TOKEN=TOKEN, **for_hooks(runtime))
        stop_helpers(runtime)
    assert TOKEN not in (tmp_path / "claude-config" / "settings.json").read_text()
    check_the_script(tmp_path, model)


def test_both_kinds_at_once_record_each_event_once(tmp_path, install, runtime):
    rules, second = rules_file(tmp_path), tmp_path / "second.json"
    with serving("--rules", rules) as url:
        install("--url", url, "--file", second)
        install("--rules", rules)
        model = run_claude(tmp_path, SCRIPT, "--settings", second, **for_hooks(runtime))
    check_the_script(tmp_path, model)
    assert len(records("evaluation")) == len(calls())


@pytest.mark.parametrize("strict", [[], ["--strict"]])
def test_a_server_that_is_down_blocks_only_when_strict(tmp_path, install, strict):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        install("--url", f"http://127.0.0.1:{deaf.getsockname()[1]}", *strict)
        model = run_claude(tmp_path, {"Please work": [[bash("mkdir made", "t_1")]]})
    assert (tmp_path / "made").exists() == bool(model.requests) != bool(strict)


class _Lossy(BaseHTTPRequestHandler):
    """Passes a hook on to the server, unless it is one of those that are to be lost."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if json.loads(body)["hook_event_name"].startswith(self.server.lost):
            return
        with build_opener(ProxyHandler({})).open(Request(self.server.to + self.path, body)) as got:
            answer = got.read()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


def test_over_http_only_what_claude_code_calls_a_denial_is_denied(tmp_path, install):
    commands = {"ran": "echo hi", "failed": "ls missing", "asks": "touch x", "listed": "rm x"}
    commands |= {"hooked": "ls hooked", "other": "python3 -V"}
    script = [[bash(command, call_id)] for call_id, command in commands.items()]
    script += [[tool_use("Write", {"file_path": str(tmp_path / "new"), "content": ""}, "write")]]
    refusing = {"type": "command", "command": "if grep -q 'ls hooked'; then exit 2; fi"}
    hooks = {"PreToolUse": [{"hooks": [refusing]}]}
    settings = json.dumps({"permissions": {"deny": ["Bash(rm:*)"]}, "hooks": hooks})
    with serving() as url, listening(_Lossy) as network:
        network.to, network.lost = url, "PostToolUse"
        install("--url", network.url)
        run_claude(tmp_path, {"Please work": script}, "--settings", settings)
    denied = dict.fromkeys(["asks", "listed", "hooked", "other", "write"], "denied")
    assert dict(outcomes()) == {"ran": "unknown", "failed": "unknown"} | denied


def test_a_strict_http_hook_stops_a_call_that_is_not_heard(tmp_path, install):
    with serving() as url, listening(_Lossy) as network:
        network.to, network.lost = url, "PreToolUse"
        install("--url", network.url, "--strict")
        run_claude(tmp_path, {"Please work": [[bash("mkdir made", "t_1")]]})
    assert not (tmp_path / "made").exists()
    assert [gap["reason"] for gap in records("gap")] == ["unheard"]


def test_what_the_route_makes_of_bad_input(tmp_path):
    def send(url):
        return build_opener(ProxyHandler({})).open(Request(f"{url}/v1/hooks", b"{"))

    with serving() as url, pytest.raises(HTTPError, match="400"):
        send(url)
    with serving("--rules", rules_file(tmp_path)) as url, send(url) as response:
        assert json.load(response)["hookSpecificOutput"]["permissionDecision"] == "deny"


def test_parallel_and_background_subagents(tmp_path, install, runtime):
    names = "one", "two", "three"
    script = {name: [[bash(f"echo {name}", f"in_{name}")]] for name in names}
    script["Please work"] = [
        [delegate("one", "one"), delegate("two", "two")],
        [delegate("three", "three", background=True)],
    ]
    install()
    run_claude(tmp_path, script, **for_hooks(runtime))
    assert dict(outcomes()) == {prefix + n: "ok" for n in names for prefix in ("", "in_")}
    handed = {r["parent"]: r["call_id"] for r in records("handoff_received")}
    inside = [r for r in records("pre_tool_use") if r["tool"] == "Bash"]
    assert {handed[r["parent"]]: r["call_id"] for r in inside} == {n: f"in_{n}" for n in names}
    assert len(records("stop")) == len(records("user_prompt_submit"))
    assert [r["outcome"] for r in records("subagent_stop")] == ["ok"] * 3
    assert_valid()


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.mark.parametrize("details", ["0", "1"])
def test_its_native_spans_are_ingested(tmp_path, install, runtime, details):
    install("--rules", rules_file(tmp_path), "--home", tmp_path / "of-the-hooks")
    with listening(_Sink) as sink:
        sink.bodies = []
        run_claude(
            tmp_path,
            SCRIPT,
            **for_hooks(runtime),
            CLAUDE_CODE_ENABLE_TELEMETRY=1,
            CLAUDE_CODE_ENHANCED_TELEMETRY_BETA=1,
            OTEL_TRACES_EXPORTER="otlp",
            OTEL_METRICS_EXPORTER="none",
            OTEL_LOGS_EXPORTER="none",
            OTEL_EXPORTER_OTLP_PROTOCOL="http/json",
            OTEL_EXPORTER_OTLP_ENDPOINT=sink.url,
            OTEL_LOG_TOOL_DETAILS=details,
            OTEL_LOG_TOOL_CONTENT=details,
            OTEL_LOG_USER_PROMPTS=details,
        )
    assert cli("ingest", input=b"\n".join(sink.bodies)).exit_code == 0
    assert outcomes() == [
        ("t_ok", "ok"),
        ("t_fails", "error"),
        ("t_rule", "denied"),
        ("t_permission", "denied"),
        ("t_agent", "ok"),
        ("t_inside", "ok"),
    ]
    (good, result), (run,) = calls()[0], records("user_prompt_submit")
    assert (good["tool"], good["capture"], good["parent"]) == ("Bash", "after", run["seq"])
    if details == "1":
        assert run["payload"]["prompt"] == "Please work"
        assert good["payload"]["arguments"] == {"full_command": "echo hello"}
        assert result["payload"]["result"]["output"] == "hello"
    else:
        assert "prompt" not in run["payload"] and not good["arguments_bound"]
    assert_valid()
    # A sub-agent's spans give its own id as the conversation's, where `forget` would miss them.
    assert {r["payload"]["conversation_id"] for r in records()} == {
        run["payload"]["conversation_id"]
    }


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_persons_rejection_is_denied(tmp_path, install, runtime, interrupt):
    async def reject(*_):
        return sdk.PermissionResultDeny(message="No.", interrupt=interrupt)

    async def converse(environment):
        options = {"env": environment, "cwd": tmp_path, "setting_sources": ["user"]}
        options = sdk.ClaudeAgentOptions(**options, permission_mode="default", can_use_tool=reject)
        async with sdk.ClaudeSDKClient(options) as client:
            await client.query("Please work")
            async for _ in client.receive_response():
                pass
            # Claude Code answers without waiting for its Interrupt hook, so leaving would race it.
            await asyncio.to_thread(wait_until, lambda: records("post_tool_use"))

    install()
    with AnthropicMock({"Please work": [[bash("touch new", "t_no")], [text("Done.")]]}) as model:
        asyncio.run(converse(model.environment(tmp_path) | for_hooks(runtime)))
    assert outcomes() == [("t_no", "denied")]


def test_its_own_spans_give_a_model_call_for_each_request(tmp_path):
    script = {"Please work": [[bash("ls", "t_ok")], [text("All done.")]]}
    with otlp.serving() as server:
        model = run_claude(
            tmp_path,
            script,
            CLAUDE_CODE_ENABLE_TELEMETRY=1,
            CLAUDE_CODE_ENHANCED_TELEMETRY_BETA=1,
            OTEL_TRACES_EXPORTER="otlp",
            OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf",
            OTEL_EXPORTER_OTLP_ENDPOINT=server.url,
        )
        server.stop()
    found = records("model_call")
    assert len(found) == len(model.requests) >= 2
    assert {(r["provider"], r["outcome"]) for r in found} == {("anthropic", "ok")}
    assert all(r["model"] and r["payload"]["usage"]["input_tokens"] for r in found)
