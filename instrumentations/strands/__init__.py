"""Strands Agents."""

from otel_witness.sources.declarations.framework import Framework

FRAMEWORK = Framework(
    "strands",
    "strands-agents",
    "strands",
    ">=1.21",
    packages=("strands",),
    context_classes=("Agent", "ToolContext"),
    control_flow={"InterruptException": "deferred"},
    handoff_tools={"handoff_to_agent": "agent_name"},
    drops_providers_calls=True,
    as_provider="strands-agents",
)
