"""A server's rules, on the calls of senders."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import otel_witness
from otel_witness import context, runtime, scheduler
from otel_witness.api import verdicts
from otel_witness.api.client import Server, Unavailable
from otel_witness.errors import UsageError
from otel_witness.guard.remote import RemoteRun
from otel_witness.log import outages
from otel_witness.recording.events import Call
from tests.guard.support import rule, runs, table
from tests.guard.test_ledger import budget, refund
from tests.integration.fleet.support import TOKEN
from tests.integration.fleet.test_client import set_patience
from tests.support import records, wait_until

RULES = [
    budget(),
    table("tally", name="sum", when='tool == "add"', add="arguments.n"),
    table("tally", name="rows", when='tool == "read"', add="result.rows"),
    table("tally", name="seen", when='tool == "read"', add="result.rows", per="user"),
    rule('tool == "add" && tally.sum + double(arguments.n) > 0.35', name="sum"),
    rule('tool == "send" && (tally.rows > 5.0 || tally.seen > 8.0)', name="rows"),
    rule('tool == "once" && calls("once") > 0', name="once"),
    rule('tool == "next" && !(previous == "once" && calls("once", "denied") == 1)', name="next"),
    rule('tool == "deep" && !(depth == 2 && agents == 2 && attributes.t == 1)', name="deep"),
    rule('tool == "pay" && has(arguments.iban) && arguments.iban == "X"', name="iban"),
]


def send_to(replicas, monkeypatch, **options):
    """Make this process a sender whose requests go to each replica in turn."""
    monkeypatch.setenv("OTEL_WITNESS_TOKEN", TOKEN)
    servers, request, sent = [Server(one.url) for one in replicas], Server.request, []

    def spread(server, method, path, body=None, *, timeout):
        if server.url != replicas[0].url:  # an earlier test's
            return request(server, method, path, body, timeout=timeout)
        sent.append((path, body))
        return request(
            servers[os.urandom(1)[0] % len(servers)], method, path, body, timeout=timeout
        )

    monkeypatch.setattr(Server, "request", spread)
    monkeypatch.setattr(outages, "ATTEMPT_SECONDS", 60)
    set_patience(monkeypatch, 60)
    with monkeypatch.context() as patch:
        patch.delenv("OTEL_WITNESS_DATABASE", raising=False)
        otel_witness.WitnessSpanProcessor(server=replicas[0].url, **{"strict": True} | options)
    return sent


@pytest.fixture
def rules(tmp_path):
    (path := tmp_path / "rules.toml").write_text("\n".join(RULES))
    return path


def test_two_replicas_judge_as_one_process_would(store, serve, rules, monkeypatch):
    send_to([serve("--rules", rules), serve("--rules", rules)], monkeypatch)
    with ThreadPoolExecutor(50) as threads:
        assert sum(threads.map(refund, [7] * 50)) == 14
    with context(user_id="bob", t=1), otel_witness.agent_run("outer"):
        assert [runs("add", {"n": n}) for n in (0.1, 0.2, 0.1, 0.05)] == [True, True, False, True]
        assert [runs(tool) for tool in ("next", "once", "once", "next", "deep")] == [0, 1, 0, 1, 0]
        with otel_witness.agent_run("inner"):
            assert runs("deep")
        assert runs("read", result={"rows": 5}) and runs("send")
        assert runs("read", result={"rows": 1}) and not runs("send")
    with context(user_id="bob"), otel_witness.agent_run("later"):
        assert runs("send") and runs("read", result={"rows": 3}) and not runs("send")
    calls = runtime.current().calls
    calls.start(call := Call(name="refund", input={"amount": 90}, user_id="cy", stoppable=True))
    calls.admit(call)
    assert not refund(20, "cy")
    calls.end(call, "deferred")

    request, lost = Server.request, set()

    def lose_first_answer(server, method, path, body=None, *, timeout):
        answer = request(server, method, path, body, timeout=timeout)
        if path == verdicts.PATH and (name := body.steps[-1].call.id) not in lost:
            lost.add(name)
            raise Unavailable("lost")
        return answer

    monkeypatch.setattr(Server, "request", lose_first_answer)
    assert [refund(n, "cy") for n in (60, 40, 1)] == [True, True, False]
    runtime.current().close()
    evaluations = records("evaluation")
    decisions = [one["seq"] for one in records("pre_tool_use")]
    assert sorted(one["decision"] for one in evaluations) == decisions
    assert all(one["enforced"] and "sender" not in one for one in evaluations)
    (policy,) = records("policy")
    assert policy["payload"]["text"] == rules.read_text()
    assert records("process_start")[-1]["policy"] == policy["policy"]
    assert otel_witness.verify().verdict == "valid"


def test_redaction_judges_observation_edits_and_an_outage(serve, rules, monkeypatch, tmp_path):
    (paths := tmp_path / "redact.toml").write_text("[[tool]]\nname='pay'\npaths=['arguments.iban']")
    replica = serve("--rules", rules)
    sent = send_to([replica], monkeypatch, redact=paths, strict=False)
    wait_until(lambda: runs("other") and runtime.current().calls.can_refuse)
    assert not runs("pay", {"iban": "DE0212030000"}) and runs("pay", {"to": "ann"})
    assert "DE0212030000" not in str(
        [bytes(s.call.content) for p, b in sent if p == verdicts.PATH for s in b.steps]
    )

    @otel_witness.guard_tool(policy="No.", backend=lambda asked: 0, name="refund")
    async def judged(amount): ...

    with context(user_id="ann"), pytest.raises(otel_witness.GuardrailViolation, match="judge"):
        asyncio.run(judged(90))
    calls = runtime.current().calls
    calls.start(call := Call(name="refund", input={"amount": 70}, user_id="ann"))
    calls.end(call)
    assert not refund(31) and refund(30)
    assert [one["enforced"] for one in records("evaluation")][-3:] == [False, True, True]
    rules.write_text(rule('tool == "other"'))
    wait_until(lambda: not runs("other"))
    replica.kill()
    set_patience(monkeypatch, 0.1)
    assert not runs("harmless")
    replica.start()
    set_patience(monkeypatch, 60)
    wait_until(runtime.current().flush)
    runtime.current().close()
    assert records("post_tool_use")[-1]["outcome"] == "denied"


def test_calls_before_the_first_answer_are_counted_and_never_look_judged(serve, rules, monkeypatch):
    (replica := serve("--rules", rules)).kill()
    send_to([replica], monkeypatch, strict=False)
    set_patience(monkeypatch, 0.1)
    assert refund(90) and refund(90)
    replica.start()
    set_patience(monkeypatch, 60)
    wait_until(runtime.current().flush)
    wait_until(lambda: len(records("evaluation")) == 2)
    found = [(one["verdict"], one["enforced"]) for one in records("evaluation")]
    assert found == [("allow", False), ("block", False)] and not refund(1)
    runtime.current().close()
    unjudged = records("pre_tool_use")[:2]
    assert [one["capture"] for one in unjudged] == ["after"] * 2
    guarded = [one["seq"] for one in records("process_start") if one.get("policy")]
    assert min(guarded) > unjudged[-1]["seq"]  # so `verify` covers them with no rules


def test_a_slow_flush_of_steps_takes_one_thread_of_the_pool(serve, rules, monkeypatch):
    send_to([serve("--rules", rules)], monkeypatch)
    remote, began, may_end = runtime.current().guard.remote, [], threading.Event()
    monkeypatch.setattr(remote, "flush", lambda: (began.append(1), may_end.wait(60)))
    monkeypatch.setattr(remote, "_due", {RemoteRun(): None})
    try:
        for _ in range(8):
            remote._send_later()
        scheduler.soon((other := threading.Event()).set)
        assert other.wait(30)
        wait_until(lambda: began)
        assert began == [1]
    finally:
        may_end.set()


def test_a_senders_own_budget_is_refused(rules):
    with pytest.raises(UsageError, match="serve --rules"):
        otel_witness.WitnessSpanProcessor(server="http://127.0.0.1:1", rules=rules)
