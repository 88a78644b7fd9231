"""A `step` in another process carries out a model's request, and adds no decision."""

import subprocess
import sys

import pytest

from tests.support import ROOT, calls, cli, records

PROGRAM = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor

import otel_witness
from otel_witness.sources.models.chat_completions import ChatCompletions
from otel_witness.sources.models.exchange import begin
from tests.instrumentations.sdks import wire

@otel_witness.step
def refund(order):
    return "refunded"

def exchange(reply, messages):
    one = begin(ChatCompletions, {"messages": messages})
    one.read(reply), one.admit()

def loop(order, run):
    reply = wire.chat(wire.Turn("Because.", (wire.Ask("refund", {"order": order}, f"c{order}"),)))
    exchange(reply, [])
    run(order)
    result = {"role": "tool", "tool_call_id": f"c{order}", "content": "as the program put it"}
    exchange(wire.chat(wire.Turn("Done.", ())), [reply["choices"][0]["message"], result])

def in_child(order):
    child = context.Process(target=refund, args=(order,))
    child.start(), child.join()

def work(jobs, results):
    for order in iter(jobs.get, None):
        try:
            results.put(refund(order))
        except otel_witness.GuardrailViolation:  # as when calls count twice
            results.put("refused")

def relay(jobs, further):
    for order in iter(jobs.get, None):
        further.put(order)
    further.put(None)

def beside_unread_messages(order):
    (reader, writer), simple = context.Pipe(duplex=False), context.SimpleQueue()
    for n in range(200):  # which block for good if they grow
        writer.send(n), simple.put(n)
    refund(order)

def through_a_queue(order):
    jobs.put(obj=order) if "Joinable" in way else jobs.put(order)
    results.get()

if __name__ == "__main__":
    way, rules = sys.argv[1:]
    otel_witness.instrument(rules=rules)
    context = multiprocessing.get_context("fork" if "forked" in way else "spawn")
    with ProcessPoolExecutor(1, context) as pool:
        if "pool" in way:
            pool.submit(abs, 1).result()
        run = in_child if way == "child" else lambda order: pool.submit(refund, order).result()
        if has_worker := way.endswith("Queue"):
            kind = getattr(context, way.split()[1])
            jobs, results = kind(), kind()
            (worker := context.Process(target=work, args=(jobs, results))).start()
            run = through_a_queue
        if way == "unread pipes":
            run = beside_unread_messages
        if "relayed" in way:
            jobs, further = kind(), jobs
            context.Process(target=relay, args=(jobs, further)).start()
        loop(1, run)
        with otel_witness.agent_run("clerk"):
            loop(2, run)
        if has_worker:
            jobs.put(None), worker.join()
"""
BUDGET = """
[[tally]]
name = "made"
when = "true"
per = "service"

[[rule]]
name = "two"
when = "tally.made >= 2.0"
"""


@pytest.mark.parametrize(
    "way",
    [
        "forked pool",
        "spawned pool",
        "child",
        "forked Queue",
        "spawned JoinableQueue",
        "relayed Queue",
        "unread pipes",
    ],
)
def test_a_workers_step_is_the_one_call(way, tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "rules.toml").write_text(BUDGET)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, tmp_path / "program.py", way, tmp_path / "rules.toml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "NOT guarded" not in done.stderr, done.stderr
    seen = [
        (d["capture"], d["payload"]["reasoning"], end["payload"]["result"]) for d, end in calls()
    ]
    assert seen == [("before", "Because.", "refunded")] * 2
    assert len(records("evaluation")) == 2
    assert not any(one.get("unseen") for one in records())
    assert cli("verify").exit_code == 0
