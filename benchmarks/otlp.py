"""Durable spans per second through `serve` and `ingest`. `--long` gives `ingest` 2 million too."""

import http.client
import json
import math
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from threading import Lock

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from benchmarks.harness import QUICK, compare, scratch, script, table

RUN = 8  # spans in a trace: seven calls, then their agent
MARK = b"TRACE-ID-GOES-IN"
TOOLS = "get_order", "get_balance", "search", "refund", "send_invoice", "notify", "close_ticket"


def template(positions):
    """A request with the spans at these places in a run of traces."""
    request = TracesData()
    resourced = request.resource_spans.add()
    resourced.resource.attributes.add(key="service.name").value.string_value = "shop"
    scoped = resourced.scope_spans.add()
    scoped.scope.name = "bench"
    for position in positions:
        trace, n = divmod(position, RUN)
        began = 1_800_000_000 * 10**9 + trace * 10**9
        span = scoped.spans.add(trace_id=MARK, span_id=(2**60 + n).to_bytes(8), kind=1)
        if n == RUN - 1:
            span.name, times = "invoke_agent triage", (began, began + 900_000_000)
            given = {"operation.name": "invoke_agent", "agent.name": "triage", "user.id": "u-1"}
        else:
            span.name, start = f"execute_tool {TOOLS[n]}", began + (n + 1) * 10**8
            span.parent_span_id, times = (2**60 + RUN - 1).to_bytes(8), (start, start + 10**7)
            given = {
                "operation.name": "execute_tool",
                "tool.name": TOOLS[n],
                "tool.call.id": f"call_{position}",
                "tool.call.arguments": '{"account": "A-1", "amount": 120}',
                "tool.call.result": "done",
            }
        span.start_time_unix_nano, span.end_time_unix_nano = times
        for key, value in given.items():
            span.attributes.add(key=f"gen_ai.{key}").value.string_value = value
    return request


def split(request, as_json):
    """The encoded request, in the parts between its trace ids."""
    if not as_json:
        return request.SerializeToString().split(MARK)
    found = MessageToDict(request, use_integers_for_enums=True)
    for span, source in zip(
        found["resourceSpans"][0]["scopeSpans"][0]["spans"],
        request.resource_spans[0].scope_spans[0].spans,
        strict=True,
    ):
        span |= {"spanId": source.span_id.hex(), "parentSpanId": source.parent_span_id.hex()}
        span["traceId"] = MARK.decode()
    return json.dumps(found, separators=(",", ":")).encode().split(MARK)


def requests(spans, batch, as_json=False):
    cycle = math.lcm(batch, RUN)
    shapes = [split(template(range(n, n + batch)), as_json) for n in range(0, cycle, batch)]
    for _ in range(spans // cycle):
        ids = [os.urandom(16) for _ in range(cycle // RUN)]
        ids = [one.hex().encode() for one in ids] if as_json else ids
        for index, (first, *rest) in enumerate(shapes):
            places = enumerate(rest, index * batch)
            yield first + b"".join(ids[n // RUN] + part for n, part in places)


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def finish(process, spans):
    """CPU seconds and peak megabytes, once the process has said that it recorded every call."""
    peak = 0.0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        try:
            peak = peak_megabytes(process)
        except TypeError:  # it has just ended
            continue
        time.sleep(0.01)
    said = process.communicate()[0]
    assert f"recorded {spans // RUN * (RUN - 1):,} tool" in said, said
    return ended[2].ru_utime + ended[2].ru_stime, peak


def start(folder, *arguments):
    command = [script("otel-witness"), *map(str, arguments), "--home", str(folder / "home")]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def serve(spans, batch, as_json):
    """Seconds, CPU seconds, and peak megabytes after a fifth of the spans and at the end."""
    with scratch() as folder:
        process = start(folder, "serve", "--http", "127.0.0.1:0")
        port = int(re.search(r":(\d+)/", process.stdout.readline())[1])
        headers = {"Content-Type": "application/json" if as_json else "application/x-protobuf"}
        bodies, taking = requests(spans, batch, as_json), Lock()

        def send(count):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            for _ in range(count):
                with taking:
                    body = list(islice(bodies, 1))
                if not body:
                    return
                connection.request("POST", "/v1/traces", body[0], headers)
                response = connection.getresponse()
                assert (response.status, response.read())[0] == 200

        began = time.perf_counter()
        with ThreadPoolExecutor(10) as senders:
            list(senders.map(send, [spans // batch // 50] * 10))
            early = peak_megabytes(process)
            list(senders.map(send, [spans] * 10))
        process.terminate()
        cpu, peak = finish(process, spans)
        return time.perf_counter() - began, cpu, early, peak


def ingest(spans, batch, as_json):
    with scratch() as folder:
        with open(folder / "spans", "wb") as file:
            for body in requests(spans, batch, as_json):
                file.write(body + b"\n" if as_json else len(body).to_bytes(4) + body)
        began = time.perf_counter()
        cpu, peak = finish(start(folder, "ingest", folder / "spans"), spans)
        return time.perf_counter() - began, cpu, None, peak


def peer_cpu():
    import witness_log

    with scratch() as folder:
        log = witness_log.open(str(folder / "peer"), store_payloads=True)
        step = witness_log.step(log)(lambda account, amount: "done")
        cost = compare({"peer": lambda: step("A-1", 120)}, 4000, rounds=3)["peer"].cpu
        log.close()
    return cost


def rows():
    long = 2**21 if "--long" in sys.argv else 2**17
    cases = [
        (serve, 2**21, 512, False),
        (serve, 2**17, 512, True),
        (serve, 2**13, 1, False),
        (ingest, long, 512, False),
        (ingest, 2**17, 512, True),
        (ingest, 2**16, 1, True),
    ]
    for route, spans, batch, as_json in cases[::3] if QUICK else cases:
        spans = 1024 if QUICK else spans
        peer, (seconds, cpu, early, peak) = peer_cpu(), route(spans, batch, as_json)
        each = cpu / spans * 1e6
        name = f"`{route.__name__}`, {'JSON' if as_json else 'protobuf'}"
        yield name, batch, spans, spans / seconds, each, peer, each / peer, early, peak


def main():
    print("### OTLP\n")
    print(
        "Each trace is an agent with seven tool calls, and each span becomes two records. `serve` "
        "is fed by ten connections, as a Collector does. Time runs until every record is signed. "
        "CPU is microseconds of the whole process for one span, start-up included. The peer is "
        "witness-log's in-process `step` with `store_payloads=True`, which syncs nothing.\n"
    )
    memory = "Peak MB, first fifth", "Peak MB"
    table(["Route", "Batch", "Spans", "Spans/s", "CPU", "Peer CPU", "Ratio", *memory], rows())


if __name__ == "__main__":
    main()
