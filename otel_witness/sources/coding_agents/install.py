"""Makes the settings with which a host calls the hook, and merges them into the user's own."""

import codecs
import json
import os
import re
import shlex
import stat
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from otel_witness import files
from otel_witness.errors import UsageError
from otel_witness.keys.remote import RemoteSigner
from otel_witness.keys.uris import parse_uri
from otel_witness.recording.destinations import named_service
from otel_witness.settings import PREFIX, Settings
from otel_witness.sources.coding_agents.codex_config import without_terminals
from otel_witness.sources.coding_agents.hosts import (
    CLAUDE_CODE,
    CODEX,
    COPILOT,
    CURSOR,
    GEMINI,
    Host,
)
from otel_witness.sources.coding_agents.protocol import OPTIONS, TOKEN
from otel_witness.sources.coding_agents.settings_files import MAX_FILE_BYTES, user_file
from otel_witness.sources.coding_agents.tags import tag

PROGRAM = "otel-witness-hook"
HTTP_PATH = "/v1/hooks"

_TIMEOUT = 600
_BY_HAND = "Mend it, or leave out --write and add the hooks by hand."
_UNGROUPED = CURSOR, COPILOT
"""Their files have a version, and list handlers with no groups around them."""
_OF_THE_SERVER = "key", "trust", "timestamp", "sync", "per_agent"

Json = dict[str, Any]


def find_program() -> Path:
    """Find this installation's hook, since a host seldom has the user's PATH."""
    folders = (
        sysconfig.get_path("scripts"),
        Path(sys.argv[0]).resolve().parent,
        sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")),
    )
    for folder in folders:
        if os.access(program := Path(folder, PROGRAM), os.X_OK):
            return program.absolute()
    raise UsageError(f"{PROGRAM} is not installed in {folders[0]}")


def _options_for(settings: Settings) -> Iterator[str]:
    """Give all that differs from the defaults. A host seldom has this shell's variables."""
    if settings.strict:
        yield "--strict"
    for option in OPTIONS:
        value = getattr(settings, name := option.replace("-", "_"))
        if settings.server is not None and name in _OF_THE_SERVER:
            continue
        given = os.environ.get(PREFIX + name.upper(), "").strip()
        if name == "key" and given:
            value = _key_option(given, value)
        elif not given if name == "home" else value == Settings._field_defaults[name]:
            continue
        yield from (f"--{option}", str(value).lower() if isinstance(value, bool) else str(value))
    if (service := named_service()) is not None:
        yield from ("--service", service)


def _key_option(given: str, key: object) -> str:
    if os.path.isfile(path := os.path.abspath(os.path.expanduser(given))):
        return path
    if parse_uri(given, PREFIX + "KEY"):
        return key.portable_uri() if isinstance(key, RemoteSigner) else given
    raise UsageError(
        f"{PREFIX}KEY holds a secret, which must not stand in a command. "
        "Put it in a file, and set the variable to the file's path."
    )


def command_hooks(
    host: Host, settings: Settings, token_file: Path | None = None, file_name: str | None = None
) -> dict[str, Json]:
    """Return a handler for each event."""
    token = ["--token-file", os.path.abspath(token_file)] if token_file else []
    command = shlex.join([str(find_program()), *_options_for(settings), *token])
    # Copilot runs the hooks of each file in a folder, and equal commands could not be told apart.
    is_read_by_copilot = host is COPILOT or file_name == "settings.local.json"
    if is_read_by_copilot and file_name not in (None, user_file(host).name):
        command += f" --source {tag(file_name, 6)}"
    guards = bool(settings.strict or settings.rules)
    return {event: _handler(host, event, command, guards) for event in host.events}


def _handler(host: Host, event: str, command: str, guards: bool) -> Json:
    is_call = event.lower() in ("pretooluse", "beforetool")
    if host is COPILOT:
        command += f" --event {event}"
    elif host is GEMINI:  # it expands variables in its settings, even between single quotes
        command = command.replace("$", "$''")
    if is_call and guards:  # else a hook that crashes lets the call run
        command += " || { echo 'otel-witness-hook failed' >&2; exit 2; }"
        # Cursor, which also runs Claude Code's hooks, appends its input as a here-document.
        # Codex does not, and would stop trusting a command that changed.
        command = command if host is CODEX else f"{{ {command}; }}"
    elif host is GEMINI:  # any other status, as of a missing program, would block a call or a turn
        command += " || exit 1"
    elif host is COPILOT and event.endswith(("preToolUse", "ToolCall")):  # any failure would
        command += " || true"
    # Both give up on a hook within a minute, while another call may be waiting for a person.
    if host is COPILOT:
        return {"type": "command", "bash": command, "timeoutSec": _TIMEOUT}
    if host is GEMINI:
        return {"type": "command", "command": command, "timeout": _TIMEOUT * per_second(host)}
    handler: Json = {"type": "command", "command": command}
    if is_call:
        handler["timeout"] = _TIMEOUT
        if guards and host is CURSOR:
            handler["failClosed"] = True
    return handler


def per_second(host: Host) -> int:
    """Return how many units of a host's timeouts make a second."""
    return 1000 if host is GEMINI else 1


def http_hooks(url: str, *, guards: bool) -> dict[str, Json]:
    if not re.fullmatch(r"https?://[^/\s]\S*", url, re.IGNORECASE):
        raise UsageError(f"{url!r} is not a URL, such as http://127.0.0.1:4318")
    handler = {
        "type": "http",
        "url": url.rstrip("/").removesuffix(HTTP_PATH) + HTTP_PATH,
        "headers": {"Authorization": f"Bearer ${TOKEN}"},
        "allowedEnvVars": [TOKEN],
    }
    handlers: dict[str, Json] = dict.fromkeys(CLAUDE_CODE.events, handler)
    if guards:
        for event in "UserPromptSubmit", "PreToolUse":  # so that no turn passes unheard either
            handlers[event] = handler | {"onFailure": "block"}
    return handlers


def merged(host: Host, settings: Json, handlers: dict[str, Json]) -> Json:
    """Return `settings` with these handlers, which replace any earlier ones of ours."""
    if not isinstance(given := settings.get("hooks") or {}, dict):
        raise UsageError('its "hooks" is not an object')
    hooks = dict(given)
    for event, handler in handlers.items():
        if not isinstance(entries := hooks.get(event) or [], list):
            raise UsageError(f'its "hooks.{event}" is not a list')
        ours = handler if host in _UNGROUPED else {"hooks": [handler]}
        # Ours keeps its position, since Codex trusts each hook by its own.
        position = next((n for n, entry in enumerate(entries) if _only_ours(entry)), len(entries))
        others = [_without_ours(entry) for entry in entries if not _only_ours(entry)]
        hooks[event] = [*others[:position], ours, *others[position:]]
    version = {"version": 1} if host in _UNGROUPED and "version" not in settings else {}
    return version | settings | {"hooks": hooks}


def _is_ours(handler: Any) -> bool:
    if not isinstance(handler, dict):
        return False
    if handler.get("type") == "http":
        return str(handler.get("url")).endswith(HTTP_PATH) and TOKEN in str(handler.get("headers"))
    return Path(program_of(handler)).name == PROGRAM


def program_of(handler: Json) -> str:
    return next(iter(_words_of(handler)), "")


def option_of(handler: Json, name: str) -> str | None:
    words = _words_of(handler)
    return words[words.index(name) + 1] if name in words[:-1] else None


def _words_of(handler: Json) -> list[str]:
    try:
        return shlex.split(str(handler.get("bash") or handler.get("command")).removeprefix("{ "))
    except ValueError:
        return []


def may_have_ours(data: bytes) -> bool:
    return PROGRAM.encode() in data or TOKEN.encode() in data


def ours_in(settings: Json) -> dict[str, list[Json]]:
    """Return our handlers, by event."""
    hooks, found = settings.get("hooks"), {}
    for event, entries in hooks.items() if isinstance(hooks, dict) else ():
        listed = entries if isinstance(entries, list) else []
        if ours := [one for entry in listed for one in _inner(entry) or [entry] if _is_ours(one)]:
            found[event] = ours
    return found


def _inner(entry: Any) -> list[Any]:
    found = entry.get("hooks") if isinstance(entry, dict) else None
    return found if isinstance(found, list) else []


def _only_ours(entry: Any) -> bool:
    return all(map(_is_ours, _inner(entry) or [entry]))


def _without_ours(entry: Any) -> Any:
    inner = _inner(entry)
    return entry | {"hooks": [one for one in inner if not _is_ours(one)]} if inner else entry


def write_into(path: Path, host: Host, handlers: dict[str, Json]) -> bool:
    """Merge the handlers into a settings file. Returns False if it had them already."""

    def edit(data: bytes) -> bytes:
        after = merged(host, before := parse(data), handlers)
        if after != before:
            data = _in_the_style_of(data, after)
        return as_read_by(host, data)

    return _rewrite(path, edit)


def remove_from(path: Path, host: Host) -> bool:
    """Take our handlers out of a settings file. Returns False if it had none."""

    def edit(data: bytes) -> bytes:
        if not may_have_ours(data) or not (events := ours_in(settings := parse(data))):
            return data
        hooks = settings["hooks"]
        for event in events:
            hooks[event] = [_without_ours(one) for one in hooks[event] if not _only_ours(one)]
            if not hooks[event]:
                del hooks[event]
        if not hooks and host not in _UNGROUPED:
            del settings["hooks"]
        return as_read_by(host, _in_the_style_of(data, settings))

    return _rewrite(path, edit, "Mend it, or delete our hooks by hand.")


def switch_off_terminals(path: Path) -> bool:
    """Switch off terminals in a `config.toml` of Codex. Returns False if they were off."""
    return _rewrite(path, without_terminals)


def as_read_by(host: Host, data: bytes) -> bytes:
    """Spell JSON so that the host reads it right.

    Cursor takes `//` and `/*` for comments even inside a string. It fails on a byte order mark,
    and so do Gemini CLI and Copilot CLI.
    """
    if host in (GEMINI, COPILOT):
        return data.removeprefix(codecs.BOM_UTF8)
    if host is not CURSOR:
        return data
    data = re.sub(rb"(?<=/)/", rb"\\/", data.removeprefix(codecs.BOM_UTF8))
    return data.replace(b"/*", rb"/\u002a")


def _rewrite(path: Path, edit: Callable[[bytes], bytes], advice: str = _BY_HAND) -> bool:
    """Edit a file, and return whether it changed. On UsageError it is left as it was."""
    target = Path(os.path.realpath(path))  # a link stays a link
    data, mode = b"", 0o600
    if target.exists():
        if not target.is_file() or (status := target.stat()).st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is not a file of at most {MAX_FILE_BYTES >> 20} MiB")
        data, mode = target.read_bytes(), stat.S_IMODE(status.st_mode)
    try:
        edited = edit(data)
    except UsageError as error:
        hint = f"It was left as it is. {advice}"
        raise UsageError(f"{path} cannot be changed: {error}. {hint}") from None
    if edited == data:
        return False
    if data and not os.access(target, os.W_OK):
        raise UsageError(f"{path} is read-only")
    target.parent.mkdir(parents=True, exist_ok=True)
    files.replace(target, edited, mode)
    target.chmod(mode)
    return True


def parse(data: bytes) -> Json:
    try:
        text = data.decode("utf-8-sig")
        settings = json.loads(text if text.strip() else "{}", object_pairs_hook=_each_once)
    except json.JSONDecodeError as error:
        if text.startswith(("//", "/*", "#"), error.pos):
            raise UsageError(f"line {error.lineno} has a comment, which would be lost") from None
        raise UsageError(f"it is not JSON ({error})") from None
    except UnicodeDecodeError:
        raise UsageError("it is not in UTF-8") from None
    except RecursionError:
        raise UsageError("it is nested too deeply") from None
    if not isinstance(settings, dict):
        raise UsageError("it is not a JSON object")
    return settings


def _each_once(members: list[tuple[str, Any]]) -> Json:
    found: Json = {}
    for name, value in members:
        if name in found:
            raise UsageError(f"{name!r} stands twice in one object, and one would be lost")
        found[name] = value
    return found


def _in_the_style_of(old: bytes, settings: Json) -> bytes:
    indented = re.search(rb'\n([ \t]+)"', old)
    text = json.dumps(settings, indent=indented[1].decode() if indented else 2, ensure_ascii=False)
    ending = b"" if indented and old.endswith(b"}") else b"\n"
    data = text.encode(errors="backslashreplace") + ending
    mark = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b""
    return mark + (data.replace(b"\n", b"\r\n") if b"\r\n" in old else data)
