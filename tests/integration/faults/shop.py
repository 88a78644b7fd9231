"""A web application that knows OpenTelemetry, and nothing of otel-witness."""

import json
import os
import time
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(TracerProvider())
tracer = trace.get_tracer("shop")


def tool(name, order):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    attributes["gen_ai.tool.call.arguments"] = json.dumps({"order": order})
    return tracer.start_as_current_span(f"execute_tool {name}", attributes=attributes)


with tool("warm_up", "none"):  # so that the master has the journal open when it forks
    pass


def application(request, respond):
    order = request["PATH_INFO"].lstrip("/")
    with tool("look_up", order):
        if order.startswith("slow"):
            Path(order).write_text(f"{os.getpid()}\n")
            while not Path(f"{order}-go").exists():
                time.sleep(0.01)
    body = str(os.getpid()).encode()
    respond("200 OK", [("Content-Length", str(len(body)))])
    return [body]
