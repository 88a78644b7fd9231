"""The Claude Agent SDK, whose agent loop runs in a Claude Code process.

Hooks are per options object. `query()` and `ClaudeSDKClient` both hand them to one `Query`, so ours
are added there, and the program's own options stay as they are.
"""

import inspect
from contextvars import copy_context
from functools import partial
from typing import Any

import anyio
import claude_agent_sdk
from claude_agent_sdk._internal.query import Query

from otel_witness.errors import GuardrailViolation
from otel_witness.sources.coding_agents import file_paths
from otel_witness.sources.coding_agents.claude_code import HookEvent, denial, read_hook
from otel_witness.sources.frameworks.hooks import Hooks, refuse_if_guarded
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.python.handle import active_runtime, safely

from ..mcp.hooks import note_swallowed, serve_directly
from . import bare_mode, settings_hooks
from .session import SOURCE, SdkSession
from .transport import HeldOpen, Tap, as_stream

__all__ = ["SOURCE", "install"]

_OBSERVED = (
    "UserPromptSubmit", "SubagentStart", "SubagentStop", "PostToolUse", "PostToolUseFailure",
)  # fmt: skip
_ENDS_INPUT_EARLY = not hasattr(Query, "wait_for_result_and_end_input")
"""Such a release closes Claude Code's input after the prompt, so that no hook can answer."""


def install(hooks: Hooks) -> None:
    stored = inspect.unwrap(Query.__init__).__code__.co_names
    if missing := {"hooks", "transport", "can_use_tool"}.difference(stored):
        raise AttributeError(f"Query has no {missing}")
    hooks.add(Query, "__init__", _attach)
    hooks.add(Query, "initialize", _check_hooks, admits=True)
    spawning = "claude_agent_sdk._internal.transport.subprocess_cli"
    hooks.add(spawning, "SubprocessCLITransport._build_command", _check_command)
    hooks.add(spawning, "SubprocessCLITransport.connect", _check_program, admits=True)
    if _ENDS_INPUT_EARLY:
        client = "claude_agent_sdk._internal.client"
        hooks.add(client, "InternalClient.process_query", _stream_prompt)
    relay = getattr(Query, "_handle_sdk_mcp_request", None)
    if relay and "request_handlers" in inspect.unwrap(relay).__code__.co_names:
        hooks.add(Query, relay.__name__, _serve)
    prompting = claude_agent_sdk.ClaudeSDKClient, "query", _note_prompt
    hooks.extra("the user of each prompt", lambda part: part.add(*prompting))
    swallowing = claude_agent_sdk, "_tool_error_result", note_swallowed
    hooks.extra("the exceptions of in-process tools", lambda part: part.wrap(*swallowing))


def _attach(original: Original, self: Any) -> None:
    original()
    _Callbacks().add_to(self, active_runtime().calls.can_refuse)
    if not getattr(self, "is_streaming_mode", True):  # Claude Code will call no hook
        refuse_if_guarded()


def _check_command(original: Original, self: Any) -> Any:
    """Refuse before the process starts, since it makes a deferred call without a prompt."""
    command = original()
    self._otel_witness_bare_if_old = bare_mode.starts_bare(command, self._options, is_old=True)
    if bare_mode.starts_bare(command, self._options):
        bare_mode.refuse_if_guarded()
    self._otel_witness_asked = settings_hooks.FLAG not in command and _needs_events(self._options)
    return [*command, settings_hooks.FLAG] if self._otel_witness_asked else command


def _needs_events(options: Any) -> bool:
    """Return whether rules may be in force. A Claude Code that is too old fails on the flag."""
    runtime = active_runtime()
    may_hear = runtime.recorder.destinations.remote is not None and options.cli_path is None
    return hasattr(options, "include_hook_events") and (runtime.calls.can_refuse or may_hear)


async def _check_program(original: Original, self: Any) -> Any:
    await bare_mode.try_before_resuming(self._options)
    return await original()


async def _check_hooks(original: Original, self: Any) -> Any:
    """Find out, before the first prompt, whether Claude Code will call our hooks."""
    greeting = await original()
    if greeting is not None and isinstance(tap := self.transport, Tap):
        if (is_bare := await bare_mode.says_bare(self, greeting)) is None:
            is_bare = getattr(tap, "_otel_witness_bare_if_old", False)
            tap.settings_hooks.note_listed(None)
        tap.session.is_bare = is_bare
        if is_bare:
            await bare_mode.refuse_or_warn()
        else:
            await bare_mode.keep_hooks_on(self, greeting)
    return greeting


def _stream_prompt(original: Original, prompt: Any, transport: Any) -> Any:
    """Send a prompt as a message. Given on the command line, it leaves no channel for hooks."""
    if isinstance(prompt, str) and transport is None:
        return original(prompt=as_stream(prompt))
    return original()


def _serve(original: Original, message: Any) -> Any:
    """See an in-process tool's exception, which the oldest releases report as a success."""
    return serve_directly(original, message.get("params") or {})


def _note_prompt(original: Original, self: Any) -> Any:
    if self._query is not None and isinstance(tap := self._query.transport, Tap):
        if tap.session.is_bare:  # rules may have come since it connected
            bare_mode.refuse_if_guarded()
        tap.session.context = copy_context()
    return original()


class _Callbacks:
    """The hooks that Claude Code calls for one query."""

    def __init__(self) -> None:
        self._session = SdkSession()
        self._rewriting: dict[str, list[anyio.Event]] = {}
        self._cwd: str | None = None
        self._rewritten: dict[str, Any] = {}

    def add_to(self, query: Any, fails_closed: bool) -> None:
        hooks = dict(query.hooks)
        theirs = [
            matcher | {"hooks": [partial(self._their_hook, one) for one in matcher["hooks"]]}
            for matcher in hooks.get("PreToolUse", ())
        ]
        ours: dict[str, Any] = {"hooks": [self._before_call]}
        hooks["PreToolUse"] = [*theirs, ours | ({"on_failure": "block"} if fails_closed else {})]
        for name in _OBSERVED:
            hooks[name] = [*hooks.get(name, ()), {"hooks": [self._observe]}]
        tap = HeldOpen if _ENDS_INPUT_EARLY else Tap
        query.hooks, query.transport = hooks, tap(query.transport, self._session)
        self._others: settings_hooks.SettingsHooks = query.transport.settings_hooks
        if query.can_use_tool is not None:
            query.can_use_tool = partial(self._their_permission, query.can_use_tool)

    async def _observe(self, given: Any, *_: Any) -> dict[str, Any]:
        for event in safely(read_hook, given) or ():
            safely(self._session.handle, event)
        return {}

    async def _before_call(self, given: Any, call_id: str, *_: Any) -> dict[str, Any]:
        """Decide on a call, with the arguments that the other hooks, run beside ours, leave."""
        try:
            for finished in self._rewriting.get(call_id, ()):
                await finished.wait()
        finally:
            self._rewriting.pop(call_id, None)
        other = await self._others.rewrite_of(call_id, waits=active_runtime().calls.can_refuse)
        own, answer = self._rewritten.pop(call_id, None), {}
        if own is not None or other is not None:
            given = given | {"tool_input": other if own is None else own}
        if own is not None and other is not None:  # ours is the last answer, so it decides
            answer = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": own}}
        try:
            [event] = read_hook(given)
            self._cwd = given.get("cwd")
            refusal = await self._decide(event)
        except Exception:  # in older releases, a hook that fails lets the call run
            (runtime := active_runtime()).report_fault()
            refusal = GuardrailViolation.refusal if runtime.calls.can_refuse else None
        return answer if refusal is None else denial(refusal)

    async def _decide(self, event: HookEvent) -> str | None:
        """Record a call's decision, and return the refusal if there is one."""
        if active_runtime().calls.can_refuse:
            file_paths.resolve(event, {"cwd": self._cwd})
        self._session.handle(event)
        call = self._session.tool_calls[event.call_id or ""]
        try:
            await call.admit_async()
        except GuardrailViolation as refused:
            self._session.end(call.activity, "denied")
            return refused.refusal
        return None

    async def _their_hook(self, hook: Any, given: Any, call_id: str, context: Any) -> Any:
        finished = anyio.Event()
        self._rewriting.setdefault(call_id, []).append(finished)
        try:
            answer = await hook(given, call_id, context)
            if (arguments := safely(_updated_input, answer)) is not None:
                self._rewritten[call_id] = arguments
            return answer
        finally:
            finished.set()

    async def _their_permission(self, ask: Any, tool: str, arguments: Any, context: Any) -> Any:
        """Ask the program. If it allows other arguments, deny the call and make a new one."""
        call_id = getattr(context, "tool_use_id", None) or self._session.call_id_of(tool, arguments)
        answer = await ask(tool, arguments, context)
        if isinstance(answer, claude_agent_sdk.PermissionResultDeny):  # not every release says so
            safely(self._session.reject, call_id, answer.message)
        changed = getattr(answer, "updated_input", None)
        if changed is not None and (event := self._session.supersede(call_id, changed)):
            refusal = await self._decide(event)
            if refusal is not None:
                return claude_agent_sdk.PermissionResultDeny(message=refusal)
        return answer


def _updated_input(answer: Any) -> Any:
    specific = answer.get("hookSpecificOutput") if isinstance(answer, dict) else None
    return specific.get("updatedInput") if isinstance(specific, dict) else None
