"""Gives rules `kind` and `paths`, which mean the same under every coding agent.

Both depend on nothing but what a call's decision holds, so a replay agrees.
"""

import posixpath
import re
from typing import Any

_TOOLS = {
    "shell": "Bash PowerShell Shell run_shell_command bash powershell",
    "read": "Read read_file read_many_files view",
    "write": "Write Edit MultiEdit NotebookEdit Delete apply_patch write_file replace create edit "
    "str_replace_editor",
}
_KINDS = {tool: kind for kind, tools in _TOOLS.items() for tool in tools.split()}
_PATH_ARGUMENTS = "file_path", "path", "notebook_path", "include"
_PATCHED = re.compile(r"^[^\S\n]*\*\*\* (?:(?:Add|Update|Delete) File|Move to):(.*)", re.MULTILINE)


def kind_and_paths(
    tool: str, arguments: dict[str, Any] | None, resolved: Any = None
) -> dict[str, Any]:
    """Return the two variables. One that is not known is left out, so that its rules fail.

    `resolved` is what a hook has found the call's paths to lead to.
    """
    if not tool:
        return {}
    if (paths := spelled_paths(tool, arguments)) and resolved is None:
        paths = [posixpath.normpath(path) for path in paths]
    elif paths:
        paths = resolved if _is_known(resolved) else None
    return {"kind": kind_of(tool, arguments)} | ({} if paths is None else {"paths": paths})


def _is_known(paths: Any) -> bool:
    if type(paths) is not list or not paths:
        return False
    return all(type(path) is str and "[REDACTED:" not in path for path in paths)


def kind_of(tool: str, arguments: dict[str, Any] | None) -> str:
    if tool == "str_replace_editor" and arguments and arguments.get("command") == "view":
        return "read"
    return _KINDS.get(tool, "")


def spelled_paths(tool: str, arguments: dict[str, Any] | None) -> list[str] | None:
    """List the files that a call reads or writes, as it spells them. None if they are not known."""
    if _KINDS.get(tool) not in ("read", "write"):
        return []
    paths = []
    for name, value in (arguments or {}).items():
        if name in _PATH_ARGUMENTS:
            paths += value if type(value) is list else [value]
        elif tool == "apply_patch" and type(value) is str:
            paths += [path.strip() for path in _PATCHED.findall(value)]
    return paths if paths and all(type(path) is str for path in paths) else None
