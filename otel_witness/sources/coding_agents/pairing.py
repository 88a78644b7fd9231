"""Pairs the end of a call with its start, for hosts whose hooks carry no call id.

Each input gets an id of ours, which has nothing of its content:

    hook-TIME-HOOK-RUN    the host's time, which installed hook got it, and which run of that hook

Two hooks that get one event share its TIME. Two identical calls may too, but they differ in RUN.
"""

from msgspec import Struct

from otel_witness.recording.events import Activity, Call
from otel_witness.records.schema import clear_text
from otel_witness.sources.coding_agents.claude_code import HookEvent
from otel_witness.sources.coding_agents.copilot import plain_name
from otel_witness.sources.coding_agents.session import Session, digest


class Seen(Struct):
    """What tells a repeated event of a run or call from a new one."""

    input: int | None
    recorded_us: int
    """When its start was recorded."""
    result: int | None = None
    """It and `input` are digests."""
    has_called: bool = False
    refusal: str | None = None
    rivals: list[Call] = []
    """Calls that were open with this one, and whose ends look like its own."""


class Pairing:
    def __init__(self, session: Session, seen: dict[Activity, Seen]) -> None:
        self._session, self._seen = session, seen

    def note_rivals(self, call: Call) -> None:
        """Note the open calls whose end could not be told from that of a new one."""
        for other in self._alike(self._session.open_calls(), self._seen[call].input):
            if other is not call and other.scope is call.scope and other.name == call.name:
                self._seen[other].rivals.append(call)
                self._seen[call].rivals.append(other)

    def same_call_by_other_hooks(self, event: HookEvent) -> list[Call]:
        """List the calls that a start may be, if another of our hooks has recorded it already."""
        time, hook = _time_and_hook(event.call_id)
        calls = [
            call
            for call_id, call in self._session.by_call_id.items()
            if call_id and call_id.startswith(f"hook-{time}-") and _hook_of(call) != hook
        ]
        return self._alike(self._of_tool(calls, event), digest(event.input)) if calls else []

    def pair_end(self, event: HookEvent) -> bool:
        """Give an end the id of its call, and return False if it has been recorded already.

        Its outcome becomes `unknown` unless that call is certain. If it fits none, it keeps its id.
        """
        session, hook, given = self._session, _time_and_hook(event.call_id)[1], digest(event.input)
        if event.call_id in session.by_call_id:
            return False
        waiting = [c for c in self._of_tool(session.open_calls(), event) if _hook_of(c) == hook]
        if found := self._alike(waiting, given):
            event.call_id = found[-1].call_id
            if not all(map(_was_denied, self._seen[found[-1]].rivals)):
                event.outcome = "unknown"
            return True
        earlier = self._of_tool(
            [c for c in session.by_call_id.values() if not _was_denied(c)], event
        )
        others = [call for call in earlier if _hook_of(call) != hook]
        if self._alike(others, given) or (others and not waiting):
            return False  # the hook that recorded a call's start records its end
        results = None, digest(event.result)
        if any(self._seen[call].result in results for call in self._alike(earlier, given)):
            return False
        if len(waiting) == 1:  # another hook has changed its arguments, or so it seems
            event.call_id, event.outcome = waiting[0].call_id, "unknown"
        return True

    def _alike(self, calls: list[Call], given: int | None) -> list[Call]:
        """Keep the calls whose arguments have this digest, or may have."""
        return [call for call in calls if given is None or self._seen[call].input in (None, given)]

    def _of_tool(self, calls: list[Call], event: HookEvent) -> list[Call]:
        """Keep the calls of the event's tool, by the event's agent."""
        tool = plain_name(clear_text(event.tool))
        calls = [call for call in calls if plain_name(call.name) == tool]
        if event.agent_id is None:
            return [call for call in calls if call.scope is None or call.scope.scope is None]
        return [call for call in calls if call.scope is self._session.subagents.get(event.agent_id)]


def _was_denied(call: Call) -> bool:
    return call.ended and call.outcome == "denied"


def _hook_of(call: Call) -> str:
    return _time_and_hook(call.call_id)[1]


def _time_and_hook(call_id: str | None) -> list[str]:
    return [*str(call_id).split("-"), "", ""][1:3]
