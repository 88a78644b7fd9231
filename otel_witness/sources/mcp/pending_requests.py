"""Follows a host's requests to their answers, and records the calls among them.

It does no I/O on the connection and is not thread-safe: a transport and its `Gate` see to both.
"""

import re
from collections.abc import Callable, Hashable
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple, cast

from msgspec import UNSET

from otel_witness.recording.events import Call
from otel_witness.recording.recent import remember
from otel_witness.records.payload import Payload
from otel_witness.records.schema import Outcome, Record, clear_text
from otel_witness.runtime import Runtime
from otel_witness.sources.mcp import tool_calls
from otel_witness.sources.mcp.definitions import Definitions
from otel_witness.sources.mcp.known_tools import ToolDigests
from otel_witness.sources.mcp.wire import Message, RequestId, as_id, mapping

MAX_SHARED_IDS = 10_000

_MAX_ID_LENGTH = 1024
"""A longer id is replaced by its digest, since ids stay in memory after their calls."""
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-")
_INTEGER = re.compile(r"-?[0-9]{1,30}")
_TASK_REQUESTS = ("tasks/get", "tasks/result", "tasks/cancel")
_TASK_NOTICES = ("notifications/tasks", "notifications/tasks/status")
_FINAL: dict[str, Outcome] = {"completed": "ok", "failed": "error", "cancelled": "cancelled"}
_SHARED_ID = "another open request had the same id"


class Caller(NamedTuple):
    """Who sent a message, where several hosts share a server."""

    scope: Hashable = None
    """Request ids mean the same only within one scope: a session, or else one HTTP request."""
    session: str | None = None
    """A digest of the session's id."""
    user: str | None = None
    """From a verified token."""


class PendingRequests:
    """Keeps calls in the call table, under `(scope, id)` or under `("task", owner, id)`.

    A call that ends unanswered stays there, so that a result which still comes can be recorded.
    `identity` tells this server from others, for comparing its tools with the last run's.
    """

    def __init__(self, runtime: Runtime, service: str, server: str, identity: str) -> None:
        self._runtime, self._service, self._server = runtime, service, clear_text(server)
        known_tools = ToolDigests(runtime.settings, service, identity)
        self.on_tools = Definitions(known_tools, self._attest_tool, runtime.flush).page
        """Takes each page of tools, and may wait for the disk."""
        self.caller = Caller()
        self._table = runtime.calls
        self._calls = cast(dict[Any, Call], self._table.open)
        self._asked: dict[Hashable, Callable[[Message], None]] = {}
        """What to do with the answer to each other request of interest."""
        self._shared: dict[Hashable, int] = {}
        """Ids that several open requests share, with the number of answers still to come."""
        self._id_types: frozenset[type] = frozenset()
        """The types of the ids that the host has used. Each view has its own."""

    def of(self, caller: Caller) -> "PendingRequests":
        """Return a view of the same requests, which takes messages as that caller's."""
        view = object.__new__(PendingRequests)
        view.__dict__ = self.__dict__ | {"caller": caller}
        return view

    def _key(self, request_id: RequestId | None) -> Hashable:
        return self.caller.scope, _short(request_id)

    def _task_key(self, task_id: str) -> Hashable:
        return "task", self.caller.session or self.caller.user, _short(task_id)

    @property
    def is_waiting(self) -> bool:
        """Whether an answer is awaited. If not, only news of a task needs reading."""
        return bool(self._calls or self._asked or self._shared)

    def is_open(self, request_id: RequestId | None) -> bool:
        if (call := self._calls.get(key := self._key(request_id))) is not None and not call.ended:
            return True
        return key in self._asked or key in self._shared

    def awaiting(self, request_id: RequestId) -> object:
        """Return what would take the answer to a request, or None. A later request has another."""
        return self._calls.get(key := self._key(request_id)) or self._asked.get(key)

    def give_up(self, request_id: RequestId, outcome: Outcome, why: str) -> None:
        """End a request's call, unless it has ended. A result that still comes is recorded."""
        if (call := self._calls.get(key := self._key(request_id))) is not None:
            self._table.end(call, outcome, why)
            self._track(key, call)

    def forget(self, request_id: RequestId) -> None:
        """Stop waiting for an answer that can no longer come."""
        self._table.release(key := self._key(request_id))
        self._asked.pop(key, None)

    def decide(self, request: Message) -> Call:
        """Write the decision for a `tools/call`. Then give the call to `sent`, or end it."""
        params = mapping(request.get("params"))
        name, arguments = params.get("name"), params.get("arguments")
        call = self._new_call(params)
        call.name = name if type(name) is str else None
        call.input = {} if arguments is None else arguments
        self._table.start(call)
        return call

    def _new_call(self, params: Message) -> Call:
        call = Call(service=self._service, server=self._server, mcp=True, stoppable=True)
        if meta := mapping(params.get("_meta")):
            call.call_id, call.conversation_id = tool_calls.call_id_in(meta), meta.get("sessionId")
            if len(str(call.conversation_id)) > _MAX_ID_LENGTH:
                call.conversation_id = _digest(str(call.conversation_id)).hex()
            if type(text := meta.get("traceparent")) is str and (ids := _TRACEPARENT.match(text)):
                call.trace_id, call.span_id = ids.groups()
        call.user_id = self.caller.user
        if call.conversation_id is None:
            call.conversation_id = self.caller.session
        return call

    def sent(self, request_id: RequestId | None, call: Call) -> None:
        """Note that a call is about to go to the server."""
        if request_id is None:
            self._table.end(call, "unknown", "it was sent without an id, so it gets no answer")
        elif self._take_id(request_id, key := self._key(request_id)):
            self._track(key, call)
        else:
            self._table.end(call, "unknown", _SHARED_ID)

    def _track(self, key: Any, call: Call) -> None:
        call.key = key
        self._table.track(key, call)

    def _take_id(self, request_id: RequestId, key: Hashable) -> bool:
        """Give an id to a new request. If an open one has it, neither gets an answer recorded."""
        if type(request_id) not in self._id_types:
            self._id_types |= {type(request_id)}
        if not (key in self._calls or key in self._asked or key in self._shared):
            return True
        is_free = not self.is_open(request_id)
        if (earlier := self._table.release(key)) is not None:
            self._table.end(earlier, "unknown", _SHARED_ID)
        if not is_free:
            self._asked.pop(key, None)
            remember(self._shared, key, self._shared.get(key, 1) + 1, MAX_SHARED_IDS)
        return is_free

    def undelivered(self, request_id: RequestId | None) -> None:
        if (call := self._calls.get(self._key(request_id))) is not None:
            why = "the server had stopped reading, so it did not get the call"
            self._table.end(call, "error", why)

    def lose(self, reason: str) -> None:
        """Record a gap for a message that could not be read."""
        self._runtime.lose(reason, service=self._service)

    def from_host(self, message: Message) -> None:
        """Take note of anything but a `tools/call`."""
        method, params = message.get("method"), mapping(message.get("params"))
        if method == "notifications/cancelled":
            self._cancel(as_id(params.get("requestId")), params.get("reason"))
        elif method is not None and (request_id := as_id(message.get("id"))) is not None:
            if not self._take_id(request_id, key := self._key(request_id)):
                return
            if method == "tools/list":
                self._asked[key] = partial(self._listed, params.get("cursor"))
            elif method in _TASK_REQUESTS and type(params.get("taskId")) is str:
                self._asked[key] = partial(self._polled, method, params)

    def _cancel(self, request_id: RequestId | None, reason: Any) -> None:
        call = self._calls.get(self._key(request_id))
        if request_id is not None and call is not None and call.user_id == self.caller.user:
            why = reason if type(reason) is str else "the host cancelled it"
            self.give_up(request_id, "cancelled", why)

    def from_server(self, message: Message) -> None:
        if "method" in message:  # a server's own request may have the id of one of the host's
            if message["method"] in _TASK_NOTICES:
                self._task_state(mapping(message.get("params")), {})
        elif (request_id := self._as_sent(as_id(message.get("id")))) is None:
            return
        elif (call := self._calls.get(key := self._key(request_id))) is not None:
            self._answered(key, call, message)
        elif (due := self._shared.pop(key, 0)) > 1:
            self._shared[key] = due - 1
        elif (take := self._asked.pop(key, None)) is not None:
            take(message)

    def _as_sent(self, given: RequestId | None) -> RequestId | None:
        """Take "7" for 7, or 7 for "7", if the host uses only the other type. Clients do so too."""
        if type(given) is str and self._id_types == {int} and _INTEGER.fullmatch(given):
            return int(given)
        return str(given) if type(given) is int and self._id_types == {str} else given

    def _answered(self, key: Hashable, call: Call, answer: Message) -> None:
        _read_answer(call, answer)
        if not call.ended:
            if call.outcome != "deferred" or not self._follow_task(call):
                self._table.end(call)
        elif "result" in answer:  # an error here is how some servers confirm a cancellation
            self._record_late(call, {})
        self._table.release(key)

    def _listed(self, cursor: Any, answer: Message) -> None:
        self.on_tools(cursor, mapping(answer.get("result")))

    def _follow_task(self, call: Call) -> bool:
        """Keep a call open as a task. If the session ends first, it ends as `deferred`."""
        task = mapping(call.result.get("task")) or call.result  # nested in 2025-11-25
        if type(task_id := task.get("taskId")) is not str or self._task_key(task_id) in self._calls:
            return False
        self._track(self._task_key(task_id), call)
        if call.judgement is None:  # a task may last for days, and only rules need its arguments
            call.input, call.recorded = UNSET, b"{}"
        self._task_state(task, {})
        return True

    def _polled(self, method: str, params: Message, answer: Message) -> None:
        task_id = params["taskId"]
        if method == "tasks/result":
            self._finish_task(task_id, params, answer)
        elif "result" in answer:
            call = self._calls.get(self._task_key(task_id))
            if method == "tasks/cancel" and call is not None:
                call.outcome = "cancelled"  # unless a later poll says otherwise
            self._task_state(mapping(answer["result"]) | {"taskId": task_id}, params)

    def _task_state(self, task: Message, params: Message) -> None:
        task_id, status = task.get("taskId"), task.get("status")
        if type(task_id) is not str or type(status) is not str or status not in _FINAL:
            return
        call = self._calls.get(self._task_key(task_id))
        if task.get("result") is not None or task.get("error") is not None:
            self._finish_task(task_id, params, task)
        elif call is not None:  # in 2025-11-25 the result itself comes through `tasks/result`
            call.outcome, call.result = _FINAL[status], task
            if status == "cancelled":
                self._table.end(call)

    def _finish_task(self, task_id: str, params: Message, answer: Message) -> None:
        if (call := self._calls.get(key := self._task_key(task_id))) is not None:
            _read_answer(call, answer)
            self._table.end(call)
        elif self._table.find(key) is None:  # it began before a restart
            self._track(key, call := self._new_call(params))
            self._table.release(key)  # `find` then knows that its result is recorded
            _read_answer(call, answer)
            self._record_late(call, {"task_id": task_id})

    def _record_late(self, call: Call, payload: Payload) -> None:
        payload |= {"error": call.error} if call.result is UNSET else {"result": call.result}
        call.call_id = clear_text(call.call_id)
        self._table.late_result(call, call.outcome, payload)
        call.result, call.error = UNSET, None

    def _attest_tool(self, tool: str, record: Record, payload: Payload) -> None:
        about = Call(name=clear_text(tool), server=self._server, service=self._service)
        self._runtime.recorder.attest(about, record, payload)

    def end_all(self, why: str) -> None:
        """End every open call: a task as it last stood, and the rest as `unknown`."""
        for task in [call for key, call in self._calls.items() if key[0] == "task"]:
            self._table.end(task)
        unanswered = dict(self._calls)
        self._table.end_all("unknown", why)
        self._calls |= unanswered


def _short(given: RequestId | None) -> Hashable:
    return _digest(given) if type(given) is str and len(given) > _MAX_ID_LENGTH else given


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()


def _read_answer(call: Call, answer: Message) -> None:
    result = answer.get("result")
    call.result, call.error = UNSET, None
    if (error := answer.get("error")) is not None:
        call.outcome, call.error = "error", error
        if type(error) is dict:
            call.error = {"type": str(error.get("code", "")), **error}
    elif type(result) is not dict:
        call.outcome, call.result = "unknown", result
    else:
        call.outcome = tool_calls.outcome_of(result)
        if call.outcome == "error":
            call.error = {"type": "tool_error", "message": _text_of(result)}
        call.result = result


def _text_of(result: Message) -> str:
    try:
        return tool_calls.text_of(result)
    except (TypeError, KeyError, AttributeError):  # the result is kept as it came
        return ""
