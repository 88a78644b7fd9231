"""Takes the calls that a model has asked for to a worker process, whose `step` may carry one out.

The worker then adds the outcome to the request's decision, and makes no decision of its own.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from otel_witness import runtime
from otel_witness.interrupts import ignoring
from otel_witness.recording.conversations import Conversation
from otel_witness.recording.enclosing import enclosing
from otel_witness.recording.events import Agent, Call
from otel_witness.recording.requested import Waiting, begin_turn

_FIELDS = (
    *("name", "call_id", "input", "reasoning", "model_call", "agent", "requested", "stoppable"),
    *("service", "trace_id", "span_id", "user_id", "conversation_id", "attributes"),
    *("hooked", "cut", "input_recorded", "recorded"),
)
_MAX_OF_OTHER_TASKS = 16 << 10
"""Larger requests go only with the jobs of the task that was given them."""


def _may_be_meant(waiting: Waiting) -> bool:
    is_likely = not waiting.is_forced and waiting.size <= _MAX_OF_OTHER_TASKS
    return waiting.call.requested and (waiting.is_here or is_likely)


def pack(is_wanted: Callable[[Waiting], bool] = _may_be_meant) -> bytes | None:
    """Return the requests that wait in this process, if any do."""
    active = runtime.this_process.active
    if active is None or not (requested := active.calls.merger.requested):
        return None
    here = enclosing()
    scope = here if here is None or type(here) is Agent else here.scope
    found = []
    for one in requested.share(is_wanted):
        call = Call(**{name: getattr(one.call, name) for name in _FIELDS}, ref=one.call.ref)
        state, policy = one.call.judgement, None
        if state is not None and state.engine is not None:
            call.judgement = replace(
                state, engine=None, assessment=None, charge=None, real=UNSET, remote=None
            )
            policy = state.engine.rules.digest
        is_in_run = scope is not None and one.call.scope is scope
        found.append((call, one.request, one.token, policy, one.is_here, is_in_run))
    return pickle.dumps((active.settings.home, found)) if found else None


def unpack(data: bytes) -> list[Waiting]:
    """Let this process's calls carry out the requests that another has packed."""
    active, (home, found) = runtime.current(), pickle.loads(data)
    if home != active.settings.home:
        return []
    engine, turn, adopted = active.guard.engine if active.guard else None, begin_turn(), []
    known = active.calls.merger.requested.shared_tokens()
    for call, request, token, policy, is_here, is_in_run in found:
        if token.path in known or not token.is_free():
            continue
        if engine is None or engine.rules.digest != policy:
            call.judgement = None
        else:
            call.judgement.engine = engine
        call.parent = enclosing() if is_in_run else None
        if call.ref is not None:
            active.recorder.resume(call, call.ref)
        waiting = Waiting(call, turn if is_here else 0, call.input, Conversation(call).origin)
        waiting.request, waiting.token, waiting.is_inherited = request, token, True
        active.calls.merger.requested.add(waiting)
        adopted.append(waiting)
    return adopted


@contextmanager
def lent(data: bytes | None) -> Iterator[None]:
    """Run one job of a pool with the requests that came with it."""
    adopted: list[Waiting] = []
    with ignoring(Exception):  # the job runs all the same
        adopted = unpack(data) if data else []
    try:
        yield
    finally:
        for waiting in adopted:
            runtime.current().calls.merger.requested.discard(waiting)


class ForChild:
    """Packs the requests as a Process that holds it is pickled, and unpacks them in the child."""

    def __reduce__(self) -> tuple[Any, ...]:
        data = None
        with ignoring(Exception):
            data = pack()
        return _arrive, (data,)


def _arrive(data: bytes | None) -> None:
    if data is not None:
        with ignoring(Exception):
            unpack(data)


def for_queue(item: Any) -> Any:
    """Return what to put on a queue between processes, so that its reader gets `item`."""
    with ignoring(Exception):
        if data := pack(_goes_with_an_item):
            return _WithRequests(item, data)
    return item


def _goes_with_an_item(waiting: Waiting) -> bool:
    """A process that only passes a job on passes its requests on too, until they are taken."""
    is_open = waiting.token is None or waiting.token.is_free()
    return waiting.call.requested and waiting.is_here and is_open


class _WithRequests:
    def __init__(self, item: Any, data: bytes) -> None:
        self._parts = item, data

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive_with, self._parts


def _arrive_with(item: Any, data: bytes) -> Any:
    has_steps = "otel_witness.sources.python.functions" in sys.modules
    if has_steps or runtime.this_process.active is not None:  # else it records nothing
        _arrive(data)
    return item
