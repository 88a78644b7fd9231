"""What the guard tests share."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import otel_witness
from otel_witness import GuardrailViolation
from tests.support import records


def rule(when, action="block", name="r", **more):
    return table("rule", name=name, when=when, action=action, **more)


def table(kind, **fields):
    return f"[[{kind}]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in fields.items())


def runs(tool, arguments=None, result="done", **details):
    """Make one call, and say whether its body ran."""
    try:
        with otel_witness.tool_call(tool, {} if arguments is None else arguments, **details) as c:
            c.result = result
    except GuardrailViolation:
        return False
    return True


def story():
    """Each record about a call, as its verdict or outcome, or else its event."""
    about_calls = [record for record in records() if "tool" in record]
    return [r.get("verdict") or r.get("outcome") or r["event"] for r in about_calls]


def results():
    return [record["payload"]["results"] for record in records("evaluation")]


@contextmanager
def server(answer):
    """Yields a loopback URL and the requests seen. `answer(body)` gives a status and a reply."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append({"path": self.path, "headers": self.headers, "body": body})
            status, reply = answer(body)
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.handle_error = lambda *_: None  # a client that has given up
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{httpd.server_port}", seen
        finally:
            httpd.shutdown()
