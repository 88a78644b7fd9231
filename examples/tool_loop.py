"""A tool loop with no framework. A list stands in for the model.

python examples/tool_loop.py
otel-witness show
"""

import otel_witness

MODEL_ASKS = [
    ("call_1", "get_balance", {"account": "A-1"}, "The balance decides what can be paid out."),
    ("call_2", "pay_out", {"account": "A-1", "amount": 900}, "The customer asked for 900."),
]


def get_balance(account):
    return 120.5


def pay_out(account, amount):
    if amount > get_balance(account):
        raise ValueError("not enough money")
    return "paid"


@otel_witness.step  # each call is recorded, whoever makes it
def notify(account, text):
    print(f"To {account}: {text}")


TOOLS = {"get_balance": get_balance, "pay_out": pay_out}

with otel_witness.agent_run("teller", "Pay me 900 from A-1.", user_id="customer-17") as run:
    replies = []  # what a real loop would send back to its model
    for call_id, tool, arguments, why in MODEL_ASKS:
        try:
            with otel_witness.tool_call(tool, arguments, call_id=call_id, reasoning=why) as call:
                reply = call.result = TOOLS[tool](**arguments)
        except otel_witness.GuardrailViolation as refused:
            reply = refused.refusal
        except ValueError as error:
            reply = f"Error: {error}"
        replies.append(reply)
    run.result = f"The balance is {replies[0]}. {replies[1]}."
    notify("A-1", run.result)
