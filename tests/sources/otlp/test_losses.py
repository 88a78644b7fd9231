"""What is known to be lost leaves a gap in its service's journal, once."""

import gzip
import os
import threading
from contextlib import closing

import pytest

import otel_witness
from otel_witness.settings import read_settings
from otel_witness.sources.otlp import file_losses, losses
from otel_witness.sources.spans.assembly.assembler import Assembler
from otel_witness.sources.spans.assembly.held_span import HeldSpan
from otel_witness.sources.spans.assembly.recorded import RecordedBatch, pack_batch, unpack_batch
from tests.sources.otlp.support import (
    RUN_CALLS,
    Clock,
    as_json,
    as_protobuf,
    gaps,
    ingest,
    mcp,
    pairs,
    run,
    span,
    tool,
    verdict,
)
from tests.support import calls, cli

GOOD = (
    as_json(run()) + b"\n" + as_json([span(1, None, "GET /", 0, 1, trace=5, service="web")]) + b"\n"
)
OTHER = run(2, service="bank")


def framed(body):
    return len(body).to_bytes(4) + body


def deep(levels=70):
    return {"a": deep(levels - 1)} if levels else "x"


def rejected(**flaw):
    return [tool(2, None, "x", 1, 2, service="bank", **flaw), span(3, None, "GET /", 1, 2, **flaw)]


FILES = {
    "a torn line": (as_json(OTHER)[:400] + b"\n" + GOOD, "bank", "unreadable"),
    "a torn last line": (GOOD + as_json(OTHER)[:400], "bank", "unreadable"),
    "torn before its name": (as_json(OTHER)[:40] + b"\n" + GOOD, "shop", "unreadable"),
    "torn, and alone": (as_json(OTHER)[:40], "unknown_service", "unreadable"),
    "a torn frame": (
        framed(as_protobuf(run())) + framed(as_protobuf(OTHER))[:-9],
        "bank",
        "unreadable",
    ),
    "a bad frame": (framed(as_protobuf(OTHER)[:-9]), "bank", "unreadable"),
    "torn gzip": (gzip.compress(GOOD) + gzip.compress(GOOD)[:20], "shop", "unreadable"),
    "bad ids": (as_json(rejected(traceId="00")), "bank", "rejected"),
    "bad types": (as_json(rejected(spanId=5)), "bank", "rejected"),
    "bad ids in protobuf": (framed(as_protobuf(rejected(traceId="00"))), "bank", "rejected"),
    "too deep": (framed(as_protobuf(rejected(attributes=deep()))), "bank", "rejected"),
}


def saved(path, data):
    path.write_bytes(data)
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("kind", FILES)
def test_a_loss_leaves_one_gap_however_often_it_is_read(kind, tmp_path):
    data, service, reason = FILES[kind]
    assert cli("ingest", saved(tmp_path / "spans", data)).exit_code == 2
    assert cli("ingest", input=data).exit_code == 2
    assert gaps() == [(service, reason, 1)] and verdict() == "incomplete"


@pytest.mark.parametrize("data", [b"# Not spans\n", GOOD + b'{"resourceLogs":[{"reso\n'])
def test_what_held_no_spans_leaves_no_gap(data):
    assert cli("ingest", input=data).exit_code == 2 and gaps() == []


def test_many_bad_lines_make_one_gap_and_a_new_one_another(tmp_path):
    torn = [as_json(run(n, service="bank"))[:400] + b"\n" for n in range(51)]
    cli("ingest", input=b"".join(torn[:50]))
    cli("ingest", input=b"".join(torn))
    assert gaps() == [("bank", "unreadable", 50), ("bank", "unreadable", 1)]


@pytest.mark.parametrize(
    "whole", [as_json(run()) + b"\n", framed(as_protobuf(run())), gzip.compress(GOOD)], ids=len
)
@pytest.mark.parametrize("writer", ["keeps it open", "comes back"])
def test_an_end_that_is_still_being_written_is_no_loss(whole, writer, tmp_path, monkeypatch):
    path = tmp_path / "spans"
    if writer == "keeps it open" and os.path.isdir("/proc/self/fd"):
        with path.open("wb", 0) as file:
            file.write(whole[:300])
            first = cli("ingest", path)
    else:
        path.write_bytes(whole[:300])
        monkeypatch.setattr(file_losses, "WRITER_SECONDS", 60)
        monkeypatch.setattr(
            file_losses,
            "_has_writer",
            lambda _: threading.Timer(0.01, path.write_bytes, [whole]).start(),
        )
        first = cli("ingest", path)
    assert first.exit_code == 0 and "still being written" in first.stderr
    assert cli("ingest", saved(path, whole)).exit_code == 0
    assert gaps() == [] and otel_witness.verify().calls == 3


def test_a_sender_that_keeps_failing_gets_a_gap_at_once_and_then_one_a_minute():
    with closing(Assembler(read_settings())) as assembler:
        lost = losses.Losses(assembler, clock := Clock())
        for _ in range(150):
            lost.add("refused", {"shop": 1})
            lost.record()
            clock.now += 1
        lost.record(everything=True)
    assert [count for _, _, count in gaps()] == [1, 60, 60, 29]


def test_a_sender_that_names_ever_new_services_makes_few_gaps(monkeypatch):
    monkeypatch.setattr(losses, "MAX_SERVICES", 2)
    with closing(Assembler(read_settings())) as assembler:
        lost = losses.Losses(assembler, Clock())
        for number in range(50):
            lost.add("refused", {f"s{number}": 1})
            lost.record()
        lost.record(everything=True)
    assert [(name, count) for name, _, count in gaps()] == [
        ("other_services", 1),
        ("other_services", 47),
        ("s0", 1),
        ("s1", 1),
    ]


@pytest.mark.parametrize("odd", [1, 1 << 64, {"a": 1}, [1], "\ud800"], ids=ascii)
@pytest.mark.parametrize(
    "key", ["usage.input_tokens", "response.id", "request.model", "tool.name", "tool.call.id"]
)
def test_an_attribute_of_an_odd_type_or_size_loses_nothing(key, odd):
    spans = [*run(), mcp(9, 5, "get_balance", 5.1, 5.9, server=False)]
    for one in spans[0], spans[-1]:
        others = [pair for pair in one["attributes"] if pair["key"] != f"gen_ai.{key}"]
        one["attributes"] = others + pairs({f"gen_ai.{key}": odd})
    assert ingest(spans).exit_code == 0
    assert gaps() == [] and set(RUN_CALLS) <= {
        (d["agent"], d["tool"], e["outcome"]) for d, e in calls()
    }


def test_an_outline_that_cannot_be_packed_stays_as_a_link():
    fit, unfit = HeldSpan(1, None, 0, 9, name="a"), HeldSpan(2, 1, 3, 4, attributes={"n": 1 << 64})
    found = unpack_batch(pack_batch(RecordedBatch([], [fit, unfit])))
    assert [(s.span_id, s.parent_id, s.name) for s in found.spans] == [(1, None, "a"), (2, 1, "")]
