"""What the MCP proxy adds to a call, beside witness-log-mcp-proxy."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import QUICK, compare, scratch, script, table

SERVER = """
import json, sys
results = json.load(open(sys.argv[1]))
for line in sys.stdin.buffer:
    request = json.loads(line)
    result = results[request["params"].get("name", "small")]
    sys.stdout.write('{"jsonrpc":"2.0","id":%d,"result":%s}\\n' % (request["id"], result))
    sys.stdout.flush()
"""
RULE = """
[[rule]]
name = "large-refund"
when = 'arguments.amount > 500'
action = "block"
"""
ROWS = [{"id": n, "name": f"item {n}", "price": n / 4, "tags": ["a", "b"]} for n in range(2000)]
SMALL = {"order": 17, "amount": 120}
CASES = {  # label, arguments, result, calls in a round
    "small": ("Small call", SMALL, "done", 500),
    "write": ("10 kB of arguments", SMALL | {"text": "A line of text.\n" * 625}, "done", 100),
    "read": ("200 kB text result", SMALL, "A line of text.\n" * 12_500, 4),
    "rows": ("2,000 structured rows", SMALL, ROWS, 4),
}


def result_of(value: object) -> str:
    if isinstance(value, str):
        return json.dumps({"content": [{"type": "text", "text": value}]})
    return json.dumps({"content": [], "structuredContent": {"rows": value}})


class Host:
    def __init__(self, command: Sequence[object]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(list(map(str, command)), 1 << 16, stdin=pipe, stdout=pipe)
        self._id = 0

    def caller(self, tool: str, arguments: object) -> Callable[[], None]:
        params = json.dumps({"name": tool, "arguments": arguments}).encode()
        return partial(self._call, params)

    def _call(self, params: bytes) -> None:
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        self._id += 1
        request = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":%b}\n'
        stdin.write(request % (self._id, params))
        stdin.flush()
        reply = stdout.readline()
        assert b'"content"' in reply[:80] and b"isError" not in reply[-40:], reply[:200]


def commands(folder: Path) -> dict[str, list[object]]:
    results = folder / "results.json"
    results.write_text(json.dumps({tool: result_of(case[2]) for tool, case in CASES.items()}))
    (folder / "rules.toml").write_text(RULE)
    server = [sys.executable, "-S", "-c", SERVER, results]
    ours = [script("otel-witness"), "mcp", "proxy", "--home", folder / "home", "--name"]
    peer = [script("witness-log-mcp-proxy"), "--name", "bench", "--journal", folder / "peer.wlog"]
    return {
        "direct": server,
        "ours": [*ours, "bench", "--", *server],
        "peer": [*peer, "--", *server],
        "rules": [*ours, "guarded", "--rules", folder / "rules.toml", "--", *server],
    }


def first_answer(command: Sequence[object]) -> float:
    began = time.perf_counter()
    host = Host(command)
    with host.process:
        host.caller("small", SMALL)()
        seconds = time.perf_counter() - began
        host.process.communicate()
    return seconds * 1e6


def row(label: str, times: dict[str, float]) -> Sequence[object]:
    direct = times["direct"]
    ours, peer, rules = (times[name] - direct for name in ("ours", "peer", "rules"))
    return label, direct, ours, peer, ours / peer, rules


def rows() -> Iterator[Sequence[object]]:
    with scratch() as folder, ExitStack() as stack:
        ways = commands(folder)
        starts = [{n: first_answer(c) for n, c in ways.items()} for _ in range(1 if QUICK else 5)]
        hosts = {name: Host(command) for name, command in ways.items()}
        for host in hosts.values():
            stack.callback(host.process.communicate)
        for tool, (label, arguments, _, calls) in CASES.items():
            costs = compare({n: h.caller(tool, arguments) for n, h in hosts.items()}, calls)
            yield row(label, {name: cost.p50 for name, cost in costs.items()})
        yield row("Start to first answer", {n: median(one[n] for one in starts) for n in ways})


def main() -> None:
    print("### MCP proxy\n")
    print(
        "Median microseconds from request to reply, one call at a time, against a stdio server "
        "that answers at once. Each proxy's column is what it adds to the direct time. We store "
        "the content, encrypted; witness-log stores hashes. With rules, each call also waits for "
        "the disk.\n"
    )
    table(("", "Direct", "otel-witness", "witness-log", "Ratio", "With rules"), rows())


if __name__ == "__main__":
    main()
