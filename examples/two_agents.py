"""One agent hands work to another, and each keeps a journal of its own.

python examples/two_agents.py
otel-witness show
"""

import pydantic_ai
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

import otel_witness

pydantic_ai.BANNER_ENABLED = False
otel_witness.instrument(per_agent=True)

# A TestModel calls each tool once and then answers, so no API key is needed.
triage = Agent(TestModel(custom_output_text="Your invoice is on its way."), name="triage")
billing = Agent(TestModel(custom_output_text="Sent."), name="billing")


@triage.tool_plain
async def ask_billing(request: str = "Send the invoice for order A-1042 again.") -> str:
    """Pass a request to the billing agent."""
    return (await billing.run(request)).output


@billing.tool_plain
def send_invoice(order: str = "A-1042") -> str:
    """Send the customer an invoice."""
    return f"Invoice for {order} sent."


print(triage.run_sync("I have lost my invoice.").output)
