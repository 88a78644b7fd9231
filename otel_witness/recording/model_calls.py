"""Records each model call once, however many hooks and spans describe it.

The first description to end is stored. That is the innermost, and so the nearest to what the model
was really sent.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from otel_witness import process
from otel_witness.locks import atomically
from otel_witness.recording.events import Agent, Call, ModelCall, ModelTurn, Request
from otel_witness.recording.messages import requests_in
from otel_witness.recording.recent import remember
from otel_witness.recording.recorder import Recorder
from otel_witness.recording.sightings import Sighting, Sightings, are_near

_HELD, _OPEN = 16, 1024
_SOON_US = 1_000_000
_FILLED = (
    "name", "provider", "agent", "prompt", "output", "response_model", "response_id",
    "finish_reason", "usage",
)  # fmt: skip


class ModelCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.askers: dict[tuple[str | None, str], str] = {}
        """By trace and a tool call's id, the model call that asked for it."""
        self.reset()
        process.reset_on_fork(self)

    def reset(self) -> None:
        self._sightings = Sightings()
        self._open: dict[ModelCall, list[ModelCall]] = {}
        """Descriptions that have begun, each with those that are held until it ends."""

    def begin(self, call: ModelCall) -> None:
        """Note that a description has begun, so that a span of the same call can wait for it."""
        self._open[call] = []
        if len(self._open) > _OPEN:
            self.drop(next(iter(list(self._open))))

    def drop(self, call: ModelCall) -> None:
        """Expect no more of a description, and record what was held only for its sake."""
        for held in atomically(self._open.pop, call, ()):
            if held.sighting.held is held and not _awaits_hooks(held):
                self._record(held)

    def drop_all(self) -> None:
        for call in list(self._open):
            self.drop(call)

    def recall(self, call: ModelCall, identifier: str) -> None:
        """Take note of a call that is recorded already, so that nothing records it again."""
        self._recorder.place(call)
        call.sighting = atomically(self._sightings.add, call, identifier)
        call.sighting.is_recorded = True
        self.identify(call, requests_in(call.output))

    def pass_over(self, call: ModelCall) -> None:
        """Take note that a cache gave a reply, which a span around it would take for a model's."""
        call.ended_us = time.time_ns() // 1000
        self._recorder.place(call)
        self._sightings.note_scopes(call)
        call.sighting = atomically(self._sightings.add, call, "")
        call.sighting.is_recorded = call.sighting.is_cached = True
        self.identify(call)

    def identify(self, call: ModelCall, requests: Sequence[Request] = ()) -> str:
        """Return the id that a call's record has or will have, and give it to its `requests`."""
        if not call.order:
            self._recorder.place(call)
        ids = frozenset(request.call_id for request in requests if request.call_id)
        sighting: Sighting = atomically(self._sightings.sight, call, ids)
        if sighting.is_cached:
            return sighting.id
        for request in requests:
            request.model_call = sighting.id
        for call_id in ids:
            remember(self.askers, (call.trace_id, call_id), sighting.id)
        return sighting.id

    def ask(self, call: ModelCall, requests: list[Request]) -> None:
        """Tell a call's agent what the model has asked for, which may be before the call ends."""
        self.identify(call, requests)
        if call.parent is not None:
            self._recorder.model_turn(call.parent, ModelTurn(requests, call.hooked))

    def link(self, call: Call) -> None:
        """Name the model call that asked for a tool call, where no agent has been told of it."""
        if call.model_call is None and call.call_id:
            trace_id = call.trace_id or (call.parent.trace_id if call.parent else None)
            call.model_call = self.askers.get((trace_id, call.call_id))

    def end(self, call: ModelCall, *, hold: bool = False) -> None:
        """Record a model call, unless another description of it is recorded.

        With `hold`, a better description is expected, and this one only fills in what that lacks.
        It is recorded by itself if its agent ends first. A span's is held for an agent's hooks.
        """
        if call.ended:
            return
        call.ended_us = call.ended_us or time.time_ns() // 1000
        self.identify(call, requests_in(call.output))
        call.ended, agent = True, call.scope
        sighting: Sighting = call.sighting
        if not call.hooked:
            hold = hold or _awaits_hooks(call) or atomically(self._wait_for_another, call)
        if hold and not sighting.is_recorded:
            _fill_in(call, sighting.held)
            sighting.held = call
            if agent is not None:
                agent.held = [*(agent.held or ()), call]
                self.release(agent, keep=_HELD)
        else:
            self._record(call)
        self.drop(call)

    def _wait_for_another(self, call: ModelCall) -> bool:
        """Find the open description that is likeliest to be of the same call, and may say more."""

        def gap(other: ModelCall) -> int:
            return abs((other.started_us or 0) - (call.started_us or 0))

        others = [
            other
            for other in list(self._open)
            if other.described_by != call.described_by
            and gap(other) < _SOON_US
            and are_near(other, call)
        ]
        if others:
            self._open[min(others, key=gap)].append(call)
        return bool(others)

    def release(self, agent: Agent, keep: int = 0) -> None:
        """Record the calls that an agent holds, but for the newest `keep`."""
        held = [call for call in agent.held or () if call.sighting.held is call]
        due = max(len(held) - keep, 0)
        agent.held = held[due:]
        for call in held[:due]:
            self._record(call)

    def _record(self, call: ModelCall) -> None:
        sighting: Sighting = call.sighting
        if atomically(_take, sighting):
            _fill_in(call, sighting.held)
            self._recorder.model_call(call, sighting.id)
        sighting.held, call.prompt, call.output = None, None, ()


def counted(usage: Mapping[str, Any]) -> dict[str, int]:
    """Keep the counts that are known. A zero is what frameworks give for one that is not."""
    known = {name: n for name, n in usage.items() if type(n) is int and 0 < n < 1 << 63}
    is_empty_reply = "input_tokens" in known and usage.get("output_tokens") == 0
    return known | {"output_tokens": 0} if is_empty_reply else known


def _awaits_hooks(call: ModelCall) -> bool:
    agent = call.scope
    return agent is not None and not agent.ended and agent.hooked and agent.reports_turns


def _take(sighting: Sighting) -> bool:
    is_first, sighting.is_recorded = not sighting.is_recorded, True
    return is_first


def _fill_in(call: ModelCall, other: ModelCall | None) -> None:
    for name in _FILLED if other is not None else ():
        if not getattr(call, name):
            setattr(call, name, getattr(other, name))
