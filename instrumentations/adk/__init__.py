"""Google ADK."""

from otel_witness.sources.declarations.framework import Framework

FRAMEWORK = Framework(
    "adk",
    "google-adk",
    "google.adk.runners",
    ">=1.21",
    packages=("google",),
    context_classes=("Context", "ToolContext"),
    control_flow={"NodeInterruptedError": "deferred"},
    handoff_tools={"transfer_to_agent": "agent_name"},
    as_provider="gcp.vertex.agent",
    no_call_id="<not specified>",
)
