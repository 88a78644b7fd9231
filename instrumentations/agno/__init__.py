"""Agno."""

from otel_witness.sources.declarations.framework import Framework

FRAMEWORK = Framework(
    "agno",
    "agno",
    "agno",
    ">=2.3.21",
    packages=("agno",),
    context_classes=("Agent", "RunContext", "Team"),
    control_flow={"RunCancelledException": "cancelled"},
    delegation_tools={"delegate_task_to_member": "member_id"},
    drops_providers_calls=True,
)
