"""The MCP Python SDK, 1.x and 2.x: each `tools/call` that a client sends or a server handles.

Middleware is per object and provisional, so the points that every request passes are wrapped. If
those of a server have moved, its public `call_tool` stands in.
"""

import sys
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from mcp import ClientSession, types
from mcp.server import Server
from mcp.shared.message import ClientMessageMetadata
from msgspec import UNSET
from opentelemetry import trace

from otel_witness.errors import GuardrailViolation
from otel_witness.recording.events import CURRENT, Call
from otel_witness.recording.recent import remember
from otel_witness.sources.frameworks.hooks import Hooks, callback, setting
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.mcp import tool_calls
from otel_witness.sources.python.calls import ToolCall
from otel_witness.sources.python.handle import safely
from otel_witness.sources.python.source import Source

IS_VERSION_2 = not hasattr(Server, "call_tool")
"""Only that has spans of its own."""

_OPENLLMETRY = ("opentelemetry.instrumentation.mcp",)  # OpenInference's makes no spans
SOURCE = Source("mcp", native_scopes=("mcp-python-sdk",), foreign_scopes=_OPENLLMETRY)
_CLIENT = Source("mcp-client", foreign_scopes=_OPENLLMETRY, has_spans=lambda: IS_VERSION_2)
"""Apart from the server's, so that the two ends of a call in one process count once."""

HOST_CALLS: ContextVar[Mapping[str, ToolCall] | None] = ContextVar("host_calls", default=None)
"""The open calls, by id, of a host that starts a server in this process and calls it by message."""
_SERVING: ContextVar[tuple[ToolCall, list[str]] | None] = ContextVar("serving", default=None)
"""The call that a server is handling, and the wording of any refusal that its tool raised."""

_listed: dict[str, None] = {}
"""The tools that servers have offered. An adapter may open a new session for each call."""

_METHOD = "tools/call"
_UNANSWERED = (-32001, 408)
"""The codes with which a client of 2.x and of 1.x stops waiting. The server may go on."""


def install(hooks: Hooks) -> None:
    hooks.add(ClientSession, "send_request", _send_request, admits=True)
    hooks.first_of(_hook_server_2, _hook_server_1, _hook_public_server)


def _hook_server_2(hooks: Hooks) -> None:
    from mcp.server.mcpserver import MCPServer
    from mcp.server.runner import ServerRunner

    hooks.add(ServerRunner, "_compose_server_middleware", _compose_2, admits=True)
    ServerRunner._serialize  # noqa: B018
    hooks.extra("tools' exceptions", lambda part: part.add(MCPServer, "call_tool", _call_tool_2))


def _hook_server_1(hooks: Hooks) -> None:
    hooks.add(Server, "_handle_request", partial(_handle_request_1, hooks), admits=True)
    swallowing = Server, "_make_error_result", note_swallowed
    hooks.extra("tools' exceptions", lambda part: part.wrap(*swallowing))


def _hook_public_server(hooks: Hooks) -> None:
    hooks.add("mcp.server.mcpserver", "MCPServer.call_tool", _call_public_tool, admits=True)
    hooks.missing["low-level servers"] = "the point that their requests pass has moved"


class _Sent(ClientMessageMetadata):
    """Tells a 1.x server in this process of the client's call. No other transport carries it."""

    def __init__(self, call: ToolCall) -> None:
        super().__init__()
        self.call = call


async def _send_request(original: Original, request: Any, metadata: Any = None) -> Any:
    request = getattr(request, "root", request)
    if (method := getattr(request, "method", None)) != _METHOD:
        result = await original()
        if method == "tools/list":
            safely(_note_listed, result)
        return result
    params = _fields(request.params)
    try:
        async with _call(_CLIENT, params) as call:
            try:
                has_room = metadata is None and not IS_VERSION_2  # whose spans link the two ends
                result = await (original(metadata=_Sent(call)) if has_room else original())
            except BaseException as error:
                code = getattr(getattr(error, "error", None), "code", None)
                if code in _UNANSWERED or not isinstance(error, Exception):
                    call.activity.left_running = True  # a server may ignore a cancellation too
                raise
            safely(_read_result, call, result)
    except GuardrailViolation as refused:
        if params.get("task"):  # the caller expects a task, which cannot stand for a refusal
            raise
        return _refusal(refused.refusal)
    return result


def _note_listed(result: Any) -> None:
    for tool in getattr(result, "tools", ()):
        remember(_listed, tool.name, None)


def _is_renamed(outer: object, name: str | None) -> bool:
    """Tell a host's call of another tool from one whose name only has a server's prefix."""
    if not (isinstance(outer, Call) and outer.name and name and outer.name.endswith(name)):
        return False
    return any(outer.name[at:] in _listed for at in range(len(outer.name) - len(name)))


def _compose_2(original: Original, self: Any, inner: Any) -> Any:
    """Add an innermost hook: inside the span, and after any middleware that changes arguments."""

    def hooked(context: Any) -> Any:
        if context.method != _METHOD:
            return inner(context)

        def refuse(text: str) -> Any:
            return self._serialize(_METHOD, context.protocol_version, _refusal(text))

        return _serve(partial(inner, context), context.params or {}, refuse)

    chain = original(inner=hooked)
    if HOST_CALLS.get() is None:
        return chain
    return lambda context: _as_hosted(context.params or {}, partial(chain, context))


async def _handle_request_1(hooks: Hooks, original: Original, self: Any, message: Any) -> Any:
    """Wrap the handler, which is looked up in a table and can be replaced at any time."""
    handler = self.request_handlers.get(types.CallToolRequest)
    if handler is not None and getattr(handler, "hooks", None) is not hooks:

        async def hooked(request: Any) -> Any:
            if not hooks.active:
                return await handler(request)
            params = _fields(request.params)
            serve = partial(_serve, partial(handler, request), params, _refusal_1)
            return await _as_hosted(params, serve)

        hooked.hooks = hooks  # type: ignore[attr-defined]
        self.request_handlers[types.CallToolRequest] = hooked
    if not isinstance(sent := getattr(message, "message_metadata", None), _Sent):
        return await original()
    with setting(CURRENT, sent.call.activity):
        return await original()


async def _call_public_tool(original: Original, name: str, arguments: Any) -> Any:
    serve = partial(_call_tool_2, original)
    return await _serve(serve, {"name": name, "arguments": arguments}, _refusal)


async def _as_hosted(params: Mapping[str, Any], handle: Callable[[], Awaitable[Any]]) -> Any:
    """Handle a request inside the host's own call, so that the two count once."""
    if (host := _host_of(params)) is None:
        return await handle()
    agent = host.activity.scope
    outer = None if agent is None else agent.own_span or agent.run.own_span
    host.activate()
    try:
        if outer is None or host.activity.own_span is not None:
            return await handle()
        with trace.use_span(outer, record_exception=False, set_status_on_exception=False):
            return await handle()  # the server's span is the call's, so it belongs in the agent's
    finally:
        host.deactivate(closing=isinstance(sys.exception(), GeneratorExit))


async def serve_directly(original: Original, params: Mapping[str, Any]) -> Any:
    """Run a host's own call of a 1.x server's handler, which passes none of our hooks."""
    if (host := _host_of(params)) is None:
        return await original()
    host.activity.bare_name = params.get("name")  # by which a decorator on the tool knows it
    with setting(CURRENT, host.activity), setting(_SERVING, (host, [])):
        return await original()


def _host_of(params: Mapping[str, Any]) -> ToolCall | None:
    return (HOST_CALLS.get() or {}).get(tool_calls.call_id_in(params.get("_meta")) or "")


@partial(callback, form="coroutine", admits=True)
async def _serve(
    original: Original, params: Mapping[str, Any], refuse: Callable[[str], Any]
) -> Any:
    call = _call(SOURCE, params)
    refusals: list[str] = []

    def read(call: ToolCall, result: Any) -> None:
        if not refusals:
            _read_result(call, result)

    try:
        with setting(_SERVING, (call, refusals)):
            result = await original.inside(call, read)
    except GuardrailViolation as refused:
        return refuse(refused.refusal)
    return refuse(refusals[0]) if refusals else result  # the SDK's own message may name the rule


async def _call_tool_2(original: Original) -> Any:
    try:
        return await original()
    except Exception as error:
        _note(error)
        raise


def note_swallowed(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Note the tool's exception that is being handled, then run the wrapped function.

    That function makes an error result of the exception.
    """
    safely(_note, sys.exception())
    return wrapped(*args, **kwargs)


def _note(error: BaseException | None) -> None:
    """Keep the tool's own exception, which the SDK wraps and then reduces to text."""
    while error and error.__cause__ and type(error).__module__.startswith("mcp.server."):
        error = error.__cause__
    if error is not None and (serving := _SERVING.get()) is not None:
        serving[0].fail(error)
        if isinstance(error, GuardrailViolation):
            serving[1].append(error.refusal)


class _McpCall(ToolCall):
    """A request, whose arguments replace those of a framework's call that it is part of.

    Other inner hooks only add to them. A request has all that the tool gets, so it also counts
    that an interceptor has removed an argument or set it to None.
    """

    __slots__ = ()

    def _start(self, *, emit: bool = True) -> None:
        own = self.activity
        own.mcp = not _is_renamed(CURRENT.get(), own.name)
        super()._start(emit=emit)
        if (call := self.activity) is own or not isinstance(sent := own.input, dict):
            return
        earlier = call.input if isinstance(call.input, dict) else {}
        # In another order they would be judged again, though nothing has changed.
        call.input = {name: None for name in earlier if name in sent} | sent
        if call.judgement is not None:
            call.judgement.real = UNSET
        self._runtime.recorder.note_arguments(call, call.input, is_all=True)


def _call(source: Source, params: Mapping[str, Any]) -> ToolCall:
    name, arguments = params.get("name"), params.get("arguments")
    return _McpCall(
        source,
        name if isinstance(name, str) else None,
        {} if arguments is None else arguments,
        call_id=tool_calls.call_id_in(params.get("_meta")),
        mcp=True,
    )


def _fields(params: Any) -> Mapping[str, Any]:
    """Return typed parameters as on the wire, without copying the arguments."""
    if params is None or isinstance(params, Mapping):
        return params or {}
    meta = getattr(params, "meta", None)
    return {**vars(params), "_meta": getattr(meta, "model_extra", meta)}


def _read_result(call: ToolCall, result: Any) -> None:
    if not isinstance(result, dict):
        result = result.model_dump(by_alias=True, mode="json", exclude_none=True)
    outcome = tool_calls.outcome_of(result)
    if outcome == "error":
        call.fail(tool_calls.text_of(result))
    elif "code" in result and "content" not in result:  # a 1.x handler may return ErrorData
        call.fail(result)
    else:
        call.result = result
        if outcome == "deferred":
            call.fail(None, outcome)


def _refusal(text: str) -> Any:
    return types.CallToolResult.model_validate(tool_calls.error_result(text))


def _refusal_1(text: str) -> Any:
    envelope: Any = types.ServerResult  # in 2.x, which types are checked against, only a union
    return envelope(_refusal(text))
