"""Service "python-agent": a pydantic-ai agent with a scripted model, sending OTLP over gRPC."""

import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

provider = TracerProvider(resource=Resource({"service.name": "python-agent"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(sys.argv[1], insecure=True)))
trace.set_tracer_provider(provider)
Agent.instrument_all()
agent = Agent(TestModel(), name="banker")


@agent.tool_plain
def get_balance(account: str) -> str:
    return "120.50"


agent.run_sync("What is my balance?")
provider.shutdown()
