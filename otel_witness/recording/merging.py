"""Recognizes one call, or one agent, when several spans and hooks describe it.

Merging two real calls would lose one, so descriptions are merged only if they come from different
describers and nothing in them disagrees.
"""

from collections import deque
from contextvars import ContextVar
from functools import partial
from operator import is_not
from typing import Any

from msgspec import UNSET

from otel_witness.interrupts import pass_interruption
from otel_witness.recording.conversations import owner_of
from otel_witness.recording.events import Activity, Agent, Call
from otel_witness.recording.requested import RequestedCalls
from otel_witness.records.schema import clear_text

_NEIGHBOURS = 64
_TOGETHER_US = 100_000
_PREFIX_ENDS = "_-./:"
_COMPARED_DEPTH = 6
_NUMBERS = (int, float)
_LOOP_SPAN = "anthropic.messages.tool_runner"
"""It says `invoke_agent`, but is only the loop of whichever agent runs it."""

ANNOUNCED: ContextVar[tuple[Call, ...]] = ContextVar("otel_witness_announced", default=())
"""Decisions that this task recorded ahead of their calls. Such a call adds no second decision."""


def announce(call: Call) -> None:
    waiting = [one for one in ANNOUNCED.get() if not (one.ended or one.described_by)]
    ANNOUNCED.set((*waiting[-_NEIGHBOURS:], call))


class Merger:
    def __init__(self) -> None:
        self._recent: deque[Call] = deque(maxlen=_NEIGHBOURS)
        self._running: deque[Call] = deque(maxlen=_NEIGHBOURS)
        self._sources: set[str] = set()
        self._only_source: str | None = None
        """While just one source has spoken, its calls have no duplicate beside them."""
        self.requested = RequestedCalls()

    def same_call(self, call: Call) -> Call | None:
        """Return the call if it is already recorded. If not, `call` counts as recorded from now."""
        if (
            call.described_by[0][0] != self._only_source
            or type(call.parent) is Call
            or self.requested.by_key
            or ANNOUNCED.get()
        ) and (known := self._find(call)) is not None:
            known.described_by += call.described_by
            if call.mcp:
                known.bare_name = call.name
            if known.input is UNSET:
                known.input = call.input
            if known.requested:
                _add_what_the_model_cannot_know(known, call)
            return known
        self._recent.append(call)
        self._running.append(call)
        return None

    def _find(self, call: Call) -> Call | None:
        self._sources.add(source := call.described_by[0][0])
        if len(self._sources) == 1:
            self._only_source = source
        if has_others := len(self._sources) > 1:  # asked again, as another thread may add one
            self._only_source = None
        outer = call.parent
        known = outer if type(outer) is Call and _is_nested_duplicate(outer, call) else None
        if known is None and (announced := ANNOUNCED.get()):
            known = next((c for c in announced if _fulfils(c, call)), None)
        if known is None and self.requested.by_key:
            known = self._request_for(call)
        return self._duplicate_beside(call) if known is None and has_others else known

    def _request_for(self, call: Call) -> Call | None:
        """Return the request that a call carries out. One with no record only explains the call."""
        if (waiting := self.requested.fulfil(call, partial(_carries_out, call))) is None:
            return None
        if (request := waiting.request) is None:
            return waiting.call
        call.reasoning, call.model_call = call.reasoning or request.reasoning, request.model_call
        if _scope_of(call) is not waiting.call.scope:  # else the recorder will see to that
            request.seen = True
        return None

    def _duplicate_beside(self, call: Call) -> Call | None:
        """Find another description that overlaps in time, and is not nested with this one."""
        name, begins = call.name, call.started_us or 0
        for other in list(self._recent if call.late else self._running):
            if other.ended and (other.ended_us or 0) <= begins:
                if not call.late:
                    try:
                        self._running.remove(other)
                    except ValueError as error:  # another thread was first
                        pass_interruption(error)
            elif other.name == name and _is_duplicate_beside(other, call):
                return other
        return None

    def same_agent(self, agent: Agent) -> Agent | None:
        """Return the agent around this one if they are the same, as with two instrumentations."""
        outer = agent.parent
        if type(outer) is Agent and not outer.ended and agent.described_by[0][2] == _LOOP_SPAN:
            if agent.described_by[0] not in outer.described_by:
                outer.described_by += agent.described_by
            return outer
        if (
            type(outer) is Agent
            and not outer.ended
            and (outer.name, outer.workflow) == (agent.name, agent.workflow)
            and agent.described_by[0] not in outer.described_by
            and not _is_another_run(outer, agent)
        ):
            outer.described_by += agent.described_by
            if outer.input is UNSET:
                outer.input = agent.input
            return outer
        return None


def _is_another_run(outer: Agent, inner: Agent) -> bool:
    """Return whether an inner agent of the same name has a user or a prompt of its own."""
    if not (outer.hooked and inner.hooked):
        return _users_differ(outer, inner)
    if inner.user_id is not None and str(inner.user_id) != str(outer.user_id):
        return True
    if type(inner.input) is not str or outer.input is UNSET:
        return False
    return type(outer.input) is not str or outer.input != inner.input


def _is_nested_duplicate(outer: Call, inner: Call) -> bool:
    if outer.ended or not _same_tool(outer, inner):
        return False
    if outer.call_id and inner.call_id:
        return outer.call_id == inner.call_id
    if inner.described_by[0] in outer.described_by or _arguments_differ(outer, inner):
        return False
    one, other = outer.input, inner.input  # a tool that only passes a call on keeps its names
    unrelated = type(one) is dict and type(other) is dict and one.keys().isdisjoint(other)
    return not (inner.mcp and unrelated and one and other)


def _fulfils(announced: Call, call: Call) -> bool:
    return (
        not (announced.ended or announced.described_by)
        and announced.name == call.name
        and not (announced.scope is not None and announced.scope.run.ended)
        and not _users_differ(announced, call)
        and not _arguments_differ(announced, call)
    )


def _may_carry_out(call: Call, request: Call) -> bool:
    ids_differ = request.call_id and call.call_id and request.call_id != call.call_id
    return request.requested and not ids_differ and _fulfils(request, call)


def _carries_out(call: Call, request: Call, is_here: bool) -> bool:
    """Return whether a call is the one that a model asked for, in this task or in another."""
    chats, scope = (owner_of(request)[1], owner_of(call)[1]), _scope_of(call)
    if None not in chats and chats[0] != chats[1]:
        return False
    if scope is not None and scope is not request.scope:  # arguments alone cannot join two runs
        is_linked = is_here or bool(request.call_id and call.call_id)
        return is_linked and not scope.requests and _may_carry_out(call, request)
    if request.call_id and call.call_id:
        same = request.call_id == call.call_id and request.name == call.name
        if is_here and same:  # if the program has changed the arguments, they are judged anew
            return not (request.ended or _users_differ(request, call))
        return same and _fulfils(request, call)
    if not _fulfils(request, call):
        return False
    if is_here:
        return True
    asked, given = request.input, call.input
    if type(asked) is dict and type(given) is dict:
        return asked.keys() <= given.keys()
    return call.trace_id == request.trace_id or (type(given) is str and given == asked)


def _add_what_the_model_cannot_know(request: Call, call: Call) -> None:
    """Take the run, the agent and the user from the call that runs, and have rules see them."""
    before = request.agent, request.user_id, request.conversation_id, request.attributes
    scope = _scope_of(call)
    around = None if scope is None or scope.workflow else scope.name
    agent = clear_text(call.agent) or around or request.agent
    if request.judgement is not None and scope not in (None, request.scope):
        request.judgement.snapshot = None  # it counts in the run that makes it
    request.scope = scope or request.scope
    if agent != request.agent:
        request.agent = agent
    for source in call, call.parent or call:
        if request.user_id is None:
            request.user_id = source.user_id
        if request.conversation_id is None:
            request.conversation_id = source.conversation_id
        if source.attributes and not source.attributes.keys() <= (request.attributes or {}).keys():
            request.attributes = source.attributes | (request.attributes or {})
    request.counterparty = request.counterparty or call.counterparty
    request.delegates = request.delegates or call.delegates
    after = request.agent, request.user_id, request.conversation_id, request.attributes
    if request.judgement is not None and any(map(is_not, before, after)):
        request.judgement.snapshot = None  # which makes the guard assess it again


def _scope_of(call: Call) -> Agent | None:
    """Return the agent around a call that has not started."""
    parent = call.parent
    return parent if parent is None or type(parent) is Agent else parent.scope


def _is_duplicate_beside(first: Call, second: Call) -> bool:
    if first.hooked and second.hooked:
        return False
    if any(source == second.described_by[0][0] for source, _, _ in first.described_by):
        return False
    began, begins = first.started_us or 0, second.started_us or 0
    if (second.ended_us or began) < began:
        return False
    if _arguments_differ(first, second) or _encloses(first, second) or _users_differ(first, second):
        return False
    same_trace, together = first.trace_id == second.trace_id, abs(begins - began) < _TOGETHER_US
    if first.call_id and second.call_id:
        return first.call_id == second.call_id and (same_trace or together)
    return together and (same_trace or (first.input is not UNSET and first.input == second.input))


def _encloses(outer: Call, inner: Activity) -> bool:
    parent = inner.parent
    while parent is not None and parent is not outer:
        parent = parent.parent
    return parent is outer


def _same_tool(outer: Call, inner: Call) -> bool:
    if outer.name == inner.name or (inner.name and inner.name == outer.bare_name):
        return True
    if not (inner.mcp and outer.name and inner.name and outer.name.endswith(inner.name)):
        return False
    return outer.name[-len(inner.name) - 1] in _PREFIX_ENDS


def _users_differ(recorded: Activity, new: Activity) -> bool:
    user = new.user_id
    if user is None and new.parent is not None:
        user = new.parent.user_id
    return user is not None and recorded.user_id is not None and str(user) != str(recorded.user_id)


def _arguments_differ(first: Call, second: Call) -> bool:
    return type(first.input) is dict and _contradicts(first.input, second.input, _COMPARED_DEPTH)


def _contradicts(one: Any, other: Any, depth: int) -> bool:
    """Return whether values plainly disagree. Frameworks fill in defaults and coerce types."""
    kind = type(one)
    if one is other or not depth:
        return False
    if kind in _NUMBERS and type(other) in _NUMBERS:
        return bool(one < other or one > other)  # NaN contradicts nothing
    if kind is not type(other):
        return False
    if kind is dict:
        return any(_contradicts(one[key], other[key], depth - 1) for key in one.keys() & other)
    if kind is list:
        pairs = zip(one, other, strict=False)
        return len(one) != len(other) or any(_contradicts(*pair, depth - 1) for pair in pairs)
    return isinstance(one, str | int | float) and one != other
