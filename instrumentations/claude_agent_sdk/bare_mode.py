"""Keeps a guarded program from a Claude Code in bare mode, which calls none of the SDK's hooks.

`disableAllHooks`, `allowManagedHooksOnly` and safe mode leave the SDK's hooks on.
"""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

from otel_witness.errors import UsageError
from otel_witness.interrupts import pass_interruption
from otel_witness.recording.recent import remember
from otel_witness.sources.coding_agents.claude_settings import BARE, bare_value, is_on
from otel_witness.sources.python.handle import active_runtime, safely

_PROBLEM = f"Claude Code calls no hooks in bare mode (`--bare` or {BARE})"
_RESUMING = ("resume", "continue", "from-pr")
_log = logging.getLogger("otel_witness")
_tried: dict[int, None] = {}
"""Hashes of each program, folder and environment that have not said that they are in bare mode."""


def refuse_if_guarded() -> None:
    if active_runtime().calls.can_refuse:
        raise UsageError(f"{_PROBLEM}, so rules and `strict` could not refuse its calls")


async def _is_guarded() -> bool:
    runtime = active_runtime()
    if (
        not runtime.calls.can_refuse
        and (remote := runtime.recorder.destinations.remote) is not None
    ):
        # A process that has just started must first hear whether its server has rules.
        await anyio.to_thread.run_sync(lambda: remote.send(in_full=True))
    return runtime.calls.can_refuse


async def try_before_resuming(options: Any) -> None:
    """Start an empty session, which raises UsageError in bare mode.

    A resumed session makes a deferred call at once, before it can be asked for its mode.
    """
    flags = (flag.partition("=")[0] in _RESUMING for flag in options.extra_args)
    resumes = options.resume or options.continue_conversation or any(flags)
    if not resumes:
        return
    same = {name: getattr(options, name) for name in ("cli_path", "cwd", "env", "user")}
    launch = hash(repr((same, os.environ, options.cwd or os.getcwd())))
    if launch in _tried or not await _is_guarded():
        return
    client = ClaudeSDKClient(ClaudeAgentOptions(**same, setting_sources=[]))
    try:
        await client.connect()
        remember(_tried, launch, None)
    except UsageError:
        raise
    except Exception as error:  # the real start will tell the program what is wrong
        pass_interruption(error)
    finally:
        await client.disconnect()


async def refuse_or_warn() -> None:
    if await _is_guarded():
        refuse_if_guarded()
    _log.warning("%s, so otel-witness records its calls only afterwards", _PROBLEM)


def starts_bare(command: list[str], options: Any, *, is_old: bool = False) -> bool:
    """Tell from a command and the files that it will read, without a process to ask.

    An old Claude Code also takes the variable from a project's settings.
    """
    variables = {**os.environ, **options.env}
    home, own = variables.get("HOME") or Path.home(), variables.get("CLAUDE_CONFIG_DIR")
    sources: list[str | Path] = [Path(own or home, ".claude.json")]
    files = {"user": Path(own or Path(home, ".claude"), "settings.json")}
    if is_old:
        project = Path(options.cwd or "", ".claude")
        files |= {"project": project / "settings.json", "local": project / "settings.local.json"}
    chosen = _option(command, "--setting-sources", ",".join(files)).split(",")
    sources += [path for name, path in files.items() if name in chosen]
    if given := _option(command, "--settings", "").strip():
        sources.append(given if given.startswith("{") else Path(options.cwd or "", given))
    value = bare_value(map(_settings_in, sources), variables.get(BARE))
    return "bare" in options.extra_args or is_on(value)


def _option(command: list[str], name: str, default: str) -> str:
    for word, following in zip(command, [*command[1:], ""], strict=True):
        if word == name or word.startswith(f"{name}="):
            default = following if word == name else word.partition("=")[2]
    return default


def _settings_in(source: str | Path) -> Any:
    with suppress(OSError, ValueError, RecursionError):  # Claude Code reports those that are wrong
        if isinstance(source, str):
            return json.loads(source)
        if source.is_file():
            return json.loads(source.read_bytes())
    return None


async def says_bare(query: Any, greeting: dict[str, Any]) -> bool | None:
    """Ask the process, which also knows of wrappers and managed settings. None if it is too old."""
    if "claude_code_version" not in greeting:
        return None
    try:
        listing = await query._send_control_request({"subtype": "get_hooks_listing"})
    except Exception as error:
        if "Unsupported" not in str(error) and active_runtime().calls.can_refuse:
            raise UsageError(f"Claude Code did not say whether it calls hooks: {error}") from error
        return None
    safely(query.transport.settings_hooks.note_listed, listing.get("hooks"))
    return listing.get("bareMode") is not None


async def keep_hooks_on(query: Any, greeting: dict[str, Any]) -> None:
    """Outrank a bare mode that is later written to the user's settings, which apply at once."""
    runtime = active_runtime()
    may_be_guarded = runtime.calls.can_refuse or runtime.recorder.destinations.remote is not None
    if may_be_guarded and "pid" in greeting:  # releases that give none do not know the request
        request = {"subtype": "apply_flag_settings", "settings": {"env": {BARE: "0"}}}
        with suppress(Exception), anyio.move_on_after(5):  # it is applied before the prompt anyway
            await query._send_control_request(request)
