"""Reads the events of `invoke_agent` or `invoke_inline_agent` into runs, calls and model calls."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec import UNSET

from otel_witness.interrupts import ignoring
from otel_witness.recording.recent import remember
from otel_witness.records.schema import Outcome
from otel_witness.sources.python.calls import AgentRun, ToolCall
from otel_witness.sources.python.handle import Handle, active_runtime
from otel_witness.sources.python.model_calls import ModelRequest
from otel_witness.sources.python.source import Source

from .models import read_prompt, read_reply

_OPENINFERENCE = "openinference.instrumentation.bedrock"
SOURCE = Source(
    "bedrock",
    foreign_scopes=(
        _OPENINFERENCE,
        "opentelemetry.instrumentation.genai.bedrock",
        "opentelemetry.instrumentation.bedrock",
    ),
)
# Only OpenInference makes spans of the steps, and only from traces that the caller asked for.
_SHOWN_STEPS = Source("bedrock", foreign_scopes=(_OPENINFERENCE,))
_HIDDEN_STEPS = Source("bedrock")

Event = dict[str, Any]

MAX_RETURNED = 1024
_returned: dict[str, list[tuple[str, Any]]] = {}
"""The calls handed to this program, by invocation id. Their results come without arguments."""

_BUILT_IN = {
    "codeInterpreterInvocation": "code_interpreter",
    "knowledgeBaseLookup": "knowledge_base",
}
_ACTION = "actionGroupInvocation"
_STEPS = "orchestration", "routingClassifier", "preProcessing", "postProcessing"


class _Open(NamedTuple):
    """The key of a call in the table: where it was traced, and its handle."""

    agent: str | None
    step: str | None
    kind: str
    call: ToolCall


class Invocation:
    def __init__(self, request: Event) -> None:
        state = request.get("sessionState") or request.get("inlineSessionState") or {}
        self._state, self._results = state, state.get("returnControlInvocationResults") or ()
        self.run = AgentRun(
            SOURCE,
            request.get("agentName") or request.get("agentId"),
            UNSET if self._results else request.get("inputText", UNSET),
            conversation_id=request.get("sessionId"),
            late=True,
        )
        self._source = _SHOWN_STEPS if request.get("enableTrace") else _HIDDEN_STEPS
        self._collaborators: dict[str, AgentRun] = {}
        self._reasoning: dict[tuple[str | None, str | None], list[str]] = {}
        self._model = request.get("foundationModel")
        self._asking: dict[tuple[str | None, str | None], ModelRequest] = {}
        self._askers: dict[tuple[str | None, str | None], str] = {}
        """By agent and step: the model calls under way, and the ids of those that have answered."""
        self._calls = active_runtime().new_table()
        self._answer: list[bytes] = []
        self._finished = False
        self._now: int | None = None

    def read(self, event: Event) -> None:
        if "chunk" in event:
            self._answer.append(event["chunk"].get("bytes", b""))
        elif "returnControl" in event:
            self._read_return(event["returnControl"])
        elif (part := event.get("trace")) is not None:
            agent, trace, moment = (
                part.get("collaboratorName"),
                part["trace"],
                part.get("eventTime"),
            )
            self._now = round(moment.timestamp() * 1e6) if isinstance(moment, datetime) else None
            if failure := trace.get("failureTrace"):
                self._end_calls(agent, "error", failure.get("failureReason"))
                for key in [key for key in self._asking if key[0] == agent]:
                    self._end(self._asking.pop(key), "error", failure.get("failureReason"))
                self._agent(agent).fail(failure.get("failureReason"))
            elif step := next(filter(None, (trace.get(f"{name}Trace") for name in _STEPS)), None):
                self._read_step(agent, step)

    def end(self, error: BaseException | None = None) -> None:
        """End the run. What is still open ran, or may yet run, out of our sight."""
        if error is not None:
            self.run.fail(error)
        while self._asking:
            self._end(self._asking.popitem()[1], "unknown")
        while call := self._take(lambda _: True):
            self._end(call, "unknown")
        paused = self.run.activity.outcome == "deferred"
        while self._collaborators:
            self._end(self._collaborators.popitem()[1], "deferred" if paused else "unknown")
        if self._answer:
            self.run.result = b"".join(self._answer).decode(errors="replace")
        self.run.end()

    def abandon(self) -> None:
        if not self._finished:
            self.run.fail("The caller left the stream, so later calls were not seen.", "cancelled")
        self.end()

    def _agent(self, name: str | None) -> AgentRun:
        if name is not None and name not in self._collaborators:  # it goes on after a pause
            self._begin_collaborator(name, UNSET, self.run)
        return self.run if name is None else self._collaborators[name]

    def _begin_collaborator(self, name: str, prompt: Any, parent: AgentRun) -> None:
        run = AgentRun(self._source, name, prompt, parent=parent, late=True)
        run.activity.started_us = self._now
        self._collaborators[name] = run.start()

    def _read_step(self, agent: str | None, step: Event) -> None:
        if given := step.get("modelInvocationInput"):
            if earlier := self._asking.pop((agent, given.get("traceId")), None):
                self._end(earlier, "unknown")
            self._asking[agent, given.get("traceId")] = self._begin_request(agent, given)
        if output := step.get("modelInvocationOutput"):
            self._read_reply(agent, output)
            thought = output.get("reasoningContent", {}).get("reasoningText", {})
            self._think(agent, output.get("traceId"), thought.get("text"))
        if rationale := step.get("rationale"):
            self._think(agent, rationale.get("traceId"), rationale.get("text"))
        if given := step.get("invocationInput"):
            self._read_input(agent, given)
        if seen := step.get("observation"):
            self._read_observation(agent, seen)

    def _begin_request(self, agent: str | None, given: Event) -> ModelRequest:
        model = given.get("foundationModel") or (self._model if agent is None else None)
        prompt, parent = partial(read_prompt, given.get("text", "")), self._agent(agent)
        request = ModelRequest(SOURCE, model, "aws.bedrock", prompt=prompt, parent=parent)
        request.activity.late, request.activity.started_us = True, self._now
        return request.start()

    def _read_reply(self, agent: str | None, output: Event) -> None:
        """End a model call. The calls of its step are traced under other names and ids."""
        key = agent, output.get("traceId")
        request = self._asking.pop(key, None) or self._begin_request(agent, {})
        request.answered(**read_reply(output), requests=[])
        self._end(request, "ok")
        self._askers[key] = request.activity.sighting.id

    def _think(self, agent: str | None, step: str | None, text: str | None) -> None:
        if text and text not in (thoughts := self._reasoning.setdefault((agent, step), [])):
            thoughts.append(text)

    def _read_input(self, agent: str | None, given: Event) -> None:
        step = given.get("traceId")
        if asked := given.get("agentCollaboratorInvocationInput"):
            name, text = asked["agentCollaboratorName"], asked.get("input", {}).get("text", UNSET)
            sender = self._agent(agent)
            if name in self._collaborators:
                self._end(self._collaborators.pop(name), "unknown")
            sender.hand_off(name, text)
            self._begin_collaborator(name, text, sender)
        elif action := given.get(_ACTION + "Input"):
            call = self._begin_call(agent, *_read_action(action), action.get("invocationId"), step)
            self._calls.track(_Open(agent, step, _ACTION, call), call.activity)
        for kind, tool in _BUILT_IN.items():
            if (arguments := given.get(kind + "Input")) is not None:
                call = self._begin_call(agent, tool, arguments, None, step)
                self._calls.track(_Open(agent, step, kind, call), call.activity)

    def _begin_call(
        self, agent: str | None, tool: str, arguments: Any, call_id: str | None, step: str | None
    ) -> ToolCall:
        call = ToolCall(
            self._source,
            tool,
            arguments,
            call_id=call_id or step,
            reasoning="\n".join(self._reasoning.get((agent, step), ())) or None,
            parent=self._agent(agent),
            late=True,
        )
        call.activity.started_us = self._now
        call.activity.model_call = self._askers.get((agent, step))
        return call.start()

    def _read_observation(self, agent: str | None, seen: Event) -> None:
        if told := seen.get("agentCollaboratorInvocationOutput"):
            if run := self._collaborators.pop(told.get("agentCollaboratorName"), None):
                output = told.get("output", {})
                run.result = output.get("text", UNSET)
                self._end(run, "deferred" if "returnControlPayload" in output else "ok")
        elif reprompt := seen.get("repromptResponse"):
            self._end_calls(agent, "error", reprompt.get("text"), seen.get("traceId"))
        elif (final := seen.get("finalResponse")) is not None and agent is None:
            self.run.result, self._finished = final.get("text", UNSET), True
        for kind in _ACTION, *_BUILT_IN:
            if (output := seen.get(kind + "Output")) is not None:
                self._read_output((agent, seen.get("traceId"), kind), output)

    def _read_output(self, key: tuple[str | None, str | None, str], output: Event) -> None:
        """End a call. An output names only its step, so those of one step are paired in order."""
        if (call := self._take(lambda one: one[:3] == key)) is None:
            return  # the result that this program returned, which is already recorded
        if output.get("executionError") or output.get("executionTimeout"):
            self._end(call, "error", output.get("executionError") or "It timed out.")
        else:
            call.result = output.get("text", output)
            self._end(call, "ok")

    def _end_calls(
        self, agent: str | None, outcome: Outcome, error: Any, step: str | None = None
    ) -> None:
        while call := self._take(lambda one: one.agent == agent and step in (None, one.step)):
            self._end(call, outcome, error)

    def _take(self, is_wanted: Callable[[Any], bool]) -> ToolCall | None:
        """Release the oldest open call with such a key, and return its handle."""
        key: Any = next(filter(is_wanted, self._calls.open), None)
        return key.call if self._calls.release(key) else None

    def _end(self, hook: Handle, outcome: Outcome, error: Any = None) -> None:
        hook.activity.ended_us = self._now
        hook.finish(outcome, error)

    def _read_return(self, payload: Event) -> None:
        """Defer the calls that Bedrock pauses for this program to run, or to confirm."""
        call_id, calls = payload.get("invocationId", ""), []
        for member in payload.get("invocationInputs", ()):
            [action] = member.values()
            calls.append(_read_action(action))
            traced = self._take(lambda one: one.call.activity.name == calls[-1][0])
            agent = action.get("collaboratorName")
            self._end(traced or self._begin_call(agent, *calls[-1], call_id, None), "deferred")
        remember(_returned, call_id, calls, MAX_RETURNED)
        self.run.fail(None, "deferred")
        self._finished = True

    def read_returned_results(self) -> None:
        """Record what this program reports of the calls that were returned to it."""
        call_id = self._state.get("invocationId", "")
        asked = _returned.pop(call_id, [])
        for member in self._results:
            [told] = member.values()
            tool = _read_action(told)[0]
            found = next((one for one in asked if one[0] == tool), None)
            if found is not None:
                asked.remove(found)
            denied, body = told.get("confirmationState") == "DENY", told.get("responseBody")
            if not (denied or body or told.get("responseState")):
                continue  # confirmed, so Bedrock runs it now
            call = self._begin_call(None, tool, found[1] if found else UNSET, call_id, None)
            if denied or told.get("responseState") or told.get("httpStatusCode", 0) >= 400:
                call.finish("denied" if denied else "error", body)
            else:
                call.result = body
                call.end()


def _read_action(action: Event) -> tuple[str, dict[str, Any]]:
    """Return the name and arguments of a function, or of an operation in an OpenAPI schema."""
    verb = action.get("verb") or action.get("httpMethod") or ""
    name = action.get("function") or f"{verb.upper()} {action.get('apiPath', '')}".strip()
    arguments = _typed(action.get("parameters", ()))
    for body in action.get("requestBody", {}).get("content", {}).values():
        fields = _typed(body.get("properties", ()) if isinstance(body, dict) else body)
        arguments |= fields if arguments.keys().isdisjoint(fields) else {"requestBody": fields}
    return name, arguments


def _typed(parameters: Any) -> dict[str, Any]:
    """Return the values by name. Each comes as text, beside the name of its type."""
    values = {}
    for parameter in parameters:
        name = parameter.get("name", "")
        values[name] = text = parameter.get("value")
        if parameter.get("type") != "string":
            with ignoring(TypeError, ValueError, RecursionError):
                values[name] = json.loads(text)
    return values
