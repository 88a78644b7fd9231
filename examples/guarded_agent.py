"""An agent with rules, a judge and an approver. It needs the `guard` extra, and no model.

    python examples/guarded_agent.py
    otel-witness show --where 'event in ["evaluation", "approval"]'

To have a model judge, set JUDGE_URL (such as http://127.0.0.1:8080/v1) and JUDGE_MODEL.
"""

import os
from pathlib import Path

import otel_witness

USER = "u-1"
OWNERS = {"T-1": "u-1", "T-2": "u-2"}


def approver(request):
    """Stands in for a person. Give approver="terminal" to be asked yourself."""
    return otel_witness.Approval(request.arguments["amount"] <= 250, by="example-approver")


def judge():
    if url := os.environ.get("JUDGE_URL"):
        return otel_witness.OpenAIJudge(url, os.environ["JUDGE_MODEL"])
    return lambda question: float(question.contexts[0]["owner"] == USER)


@otel_witness.guard_tool(
    policy="Only read tickets that the caller owns.",
    input="Please sort out my order.",
    contexts=lambda arguments: {"caller": USER, "owner": OWNERS[arguments["ticket"]]},
    backend=judge(),
)
def read_ticket(ticket):
    return f"{ticket}: the parcel never came"


@otel_witness.step
def refund(amount):
    return f"refunded {amount}"


@otel_witness.step
def read_payroll():
    return "a list of salaries"


@otel_witness.step
def send_email(to):
    return f"sent to {to}"


# What a model might ask for, one call after another.
PLAN = [
    (read_ticket, {"ticket": "T-1"}),
    (read_ticket, {"ticket": "T-2"}),
    (refund, {"amount": 40}),
    (refund, {"amount": 200}),
    (refund, {"amount": 90}),
    (read_payroll, {}),
    (send_email, {"to": "someone@example.com"}),
]


def main():
    otel_witness.instrument(rules=Path(__file__).with_suffix(".toml"), approver=approver)
    with otel_witness.agent_run("support", "Please sort out my order.", user_id=USER):
        for tool, arguments in PLAN:
            try:
                answer = tool(**arguments)
            except otel_witness.GuardrailViolation as refused:
                answer = refused.refusal  # all that the model should be told
            print(f"{tool.__name__}({arguments}) -> {answer}")


if __name__ == "__main__":
    main()
