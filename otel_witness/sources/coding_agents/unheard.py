"""Tells from what a server hears of a Claude Code session that it has missed some of it.

A command hook counts its own losses, where it can write. An HTTP hook keeps nothing.
"""

from otel_witness.records.schema import clear_text
from otel_witness.sources.coding_agents.claude_code import HookEvent, was_never_started
from otel_witness.sources.coding_agents.hook_session import HookSession
from otel_witness.sources.coding_agents.hosts import CLAUDE_CODE, Delivery


def shows_a_loss(session: HookSession, delivery: Delivery) -> bool:
    """Judge a delivery that the session has not yet been given."""
    if delivery.host is not CLAUDE_CODE:
        return False
    if any(_lacks_its_start(session, event) for event in delivery.events):
        return True
    if not delivery.by_http:
        return False
    if session.heard_us < session.listening_us and session.open_agents():
        return True  # it was at work while no server listened
    return any(_turn_lacks_events(session, delivery, event) for event in delivery.events)


def _lacks_its_start(session: HookSession, event: HookEvent) -> bool:
    is_end = event.kind in ("call_end", "call_over") and not was_never_started(event)
    return is_end and bool(event.call_id) and clear_text(event.call_id) not in session.by_call_id


def _turn_lacks_events(session: HookSession, delivery: Delivery, event: HookEvent) -> bool:
    """Return whether its prompt is missing, or it has ended and a call or another turn has not."""
    if not delivery.turn_id or event.agent_id or event.kind == "run_start":
        return False
    if (run := session.by_trace.get(session.trace_of(delivery))) is None:
        return clear_text(event.call_id) not in session.by_call_id  # a deferred call has no prompt
    has_finished = event.kind == "run_end" and event.outcome == "ok"
    # Neither a refused prompt nor the run of a resumed call, which has no prompt, gets a stop.
    others = (session.seen[one] for one in session.open_runs() if one.trace_id != run.trace_id)
    return has_finished and (
        any(call.scope is run for call in session.open_calls())
        or any(one.has_called and one.input is not None for one in others)
    )
