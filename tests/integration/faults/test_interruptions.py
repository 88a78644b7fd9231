"""Interruptions at each line of the longer recording paths, and by real signals and collections."""

import os
from contextlib import nullcontext

import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_witness
from otel_witness import files, runtime
from otel_witness.log import appender
from otel_witness.log.journal_log import JournalLog
from tests.faults.interruptions import at_each_line, check_journal
from tests.support import python, tool_span, traced

HOW = pytest.mark.parametrize("how", ["collection", "call", "exception", "interrupt"])
KINDS = pytest.mark.parametrize("kind", ["plain", "async generator"])


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    monkeypatch.setattr(files, "sync_data", lambda fd: None)
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def inside(block):
    def wrap(tool):
        def call(n):
            with block():
                return tool(n)

        return call

    return wrap


@HOW
@KINDS
def test_in_a_run_with_spans(kind, how):
    traced().add_span_processor(SimpleSpanProcessor(InMemorySpanExporter()))
    with otel_witness.agent_run("triage", "Go.", user_id="u"):
        assert at_each_line(kind, how) > 200
    check_journal(how)


@HOW
@KINDS
def test_under_rules_and_sync(kind, how, tmp_path):
    (tmp_path / "rules.toml").write_text('[[rule]]\nname = "r"\nwhen = \'calls("x") > 0\'\n')
    otel_witness.WitnessSpanProcessor(rules=tmp_path / "rules.toml", sync=True, strict=True)
    assert at_each_line(kind, how) > 300
    check_journal(how)


@HOW
@pytest.mark.parametrize("kind", ["plain", "async", "generator"])
def test_where_each_record_goes_through_the_queue(kind, how, monkeypatch):
    monkeypatch.setattr(JournalLog, "try_append", lambda log, entry: False)
    assert at_each_line(kind, how) > 200
    check_journal(how)


@HOW
def test_in_the_start_and_end_of_a_run(how):
    assert at_each_line("plain", how, wrap=inside(lambda: otel_witness.agent_run("triage"))) > 300
    check_journal(how)


@HOW
def test_in_the_processor(how):
    tracer = traced().get_tracer("shop")

    def by_span(_):
        def call(n):
            with tool_span(tracer, "refund", {"n": n}):
                return n

        return call

    assert at_each_line("plain", how, wrap=by_span) > 200
    check_journal(how)


@pytest.mark.parametrize("how", ["collection", "exception"])
@pytest.mark.parametrize("state", ["closed", "full"])
def test_while_a_journal_opens_or_a_segment_ends(how, state, monkeypatch):
    if state == "full":
        monkeypatch.setattr(appender, "SEGMENT_MICROSECONDS", -1)
    close = (lambda: runtime.current().close(for_good=False)) if state == "closed" else nullcontext
    assert at_each_line("plain", how, before=close) > 100
    check_journal(how)


def test_a_time_limit_by_signal_always_reaches_the_program():
    python("""
        import random, signal, otel_witness
        from tests.support import tool_span, traced

        fired = 0
        def expire(signum, frame):
            global fired
            del signum, frame
            fired += 1
            raise TimeoutError

        tool, tracer = otel_witness.step(abs), traced().get_tracer("shop")
        def by_span(n):
            with tool_span(tracer, "refund"):
                pass

        tool(0), by_span(0), otel_witness.runtime.current().flush()
        signal.signal(signal.SIGALRM, expire)
        chance, swallowed = random.Random(1), 0
        for _ in range(3000):
            try:
                before = fired
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.001))
                while fired == before:
                    tool(1)
                swallowed += 1
            except TimeoutError:
                pass
        assert not swallowed, swallowed
    """)
    assert otel_witness.verify().verdict == "valid"


def test_the_collector_closes_generators_and_calls_tools_on_many_threads():
    python("""
        import contextvars, faulthandler, gc, threading, otel_witness
        faulthandler.dump_traceback_later(120, exit=True)
        gc.set_threshold(37)
        theirs = [contextvars.ContextVar(str(n)) for n in range(40)]
        lookup = otel_witness.step(abs)

        @otel_witness.step
        def search(query):
            with otel_witness.tool_call("inner"):
                yield from range(10)

        class Request:
            def __init__(self):
                self.cycle, self.stream = self, search("q")
                next(self.stream)

            def __del__(self):
                lookup(1)

        def work():
            for n in range(5000):
                Request()
                for variable in theirs[: n % 40]:
                    variable.set(n)

        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        gc.collect()
    """)
    report = otel_witness.verify()
    assert (report.verdict, report.calls, report.open_calls) == ("valid", 60_000, [])
