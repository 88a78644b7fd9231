"""Finds the files that a call's paths lead to, on the machine where the call is to run.

Rules then judge a file however it is spelled. The answer is recorded with the call's decision, so
that a server or a replay needs no such disk.
"""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from otel_witness.guard.tool_kinds import kind_of, spelled_paths
from otel_witness.guard.values import as_arguments
from otel_witness.sources.coding_agents.claude_code import HookEvent

MAX_PATHS, MAX_LENGTH = 10_000, 4096
_MAX_READINGS, _MAX_LINKS = 32, 64


def resolve(event: HookEvent, given: Mapping[str, Any], *, is_gemini: bool = False) -> None:
    """Set the `paths` of a call's start, unless its arguments already spell just those."""
    if event.kind != "call_start" or not isinstance(event.tool, str):
        return
    event.paths, arguments = None, as_arguments(event.input)
    if not (spelled := spelled_paths(event.tool, arguments)):
        return
    folders = _folders(given)
    try:
        if len(spelled) > MAX_PATHS:
            raise ValueError("too many paths")
        found = [one for path in spelled for at in folders for one in _files(at, path, is_gemini)]
        if is_gemini and event.tool == "replace" and _is_searched_for(folders[0], arguments):
            found = []
        if kind_of(event.tool, arguments) == "write" and any(map(_has_other_names, found)):
            found = []
    except (ValueError, OSError):
        found = []
    if (found := list(dict.fromkeys(found))) != spelled:
        event.paths = found


def _folders(given: Mapping[str, Any]) -> list[str]:
    """List the folders in which a relative path may start. Cursor may name only its workspace's."""
    roots = given.get("workspace_roots")
    named = [given["cwd"]] if given.get("cwd") else roots if isinstance(roots, list) else []
    return [one for one in named[:_MAX_READINGS] if isinstance(one, str)] or [""]


def _files(folder: str, path: str, is_gemini: bool) -> list[str]:
    """List each file that the host may take a path for, or raise ValueError."""
    if is_gemini:  # it drops NULs and a leading @, and decodes %XX, in places more than once
        path = path.replace("\0", "")
        spellings = [path, path[1:].lstrip("/\\")] if path.startswith("@") else [path]
    else:
        spellings = [path, bare := path.strip()]
        spellings += [os.path.expanduser(bare)] if bare.startswith("~/") else []
    readings = list(dict.fromkeys(os.path.join(folder, one) for one in spellings))
    for reading in readings:
        if len(reading) > MAX_LENGTH or len(readings) > _MAX_READINGS:
            raise ValueError("the path is too long, or has too many readings")
        # A host may take `..` out before it follows links, and the system does so after.
        further = [os.path.normpath(reading)]
        if os.path.isabs(reading):
            further += [real := _follow_links(reading), _as_on_disk(real)]
        further += [unquote(reading)] if is_gemini else []
        readings += [one for one in dict.fromkeys(further) if one not in readings]
    return [one for one in readings if one == os.path.normpath(one)]


def _follow_links(path: str) -> str:
    """Do as `realpath`, but raise ValueError at a link that leads each process elsewhere."""
    if os.name == "nt":
        return os.path.realpath(path)
    reached, names, links = os.sep, path.split(os.sep)[::-1], 0
    own = f"/proc/{os.getpid()}/", "/dev/fd/"
    while names:
        step = os.path.normpath(os.path.join(reached, names.pop()))
        is_link = os.path.islink(step)
        if step.startswith(own) and (is_link or "/fd/" in step or not os.path.exists(step)):
            raise ValueError("the path passes through what only this process has, or lacks")
        if not is_link:
            reached = step
            continue
        if (links := links + 1) > _MAX_LINKS:
            raise ValueError("the links make a loop")
        reached = os.sep if os.path.isabs(target := os.readlink(step)) else reached
        names += target.split(os.sep)[::-1]
    return reached


def _has_other_names(path: str) -> bool:
    """Return whether a file has hard links. It does not tell where they are."""
    with suppress(OSError):
        found = os.stat(path)
        return os.path.isabs(path) and stat.S_ISREG(found.st_mode) and found.st_nlink > 1
    return False


def _as_on_disk(path: str) -> str:
    """Spell a real path as its folders do, where a disk ignores letter case or Unicode form."""
    reached = os.sep
    for name in path.split(os.sep):
        others = {name.swapcase(), normalize("NFC", name), normalize("NFD", name)} - {name}
        is_loose = any(os.path.lexists(os.path.join(reached, one)) for one in others)
        if is_loose and os.path.lexists(os.path.join(reached, name)):
            with suppress(PermissionError):  # a folder may be entered that cannot be listed
                if name not in (names := os.listdir(reached)):
                    name = next((one for one in names if _folded(one) == _folded(name)), name)
        reached = os.path.join(reached, name)
    return reached


def _folded(name: str) -> str:
    return normalize("NFD", normalize("NFD", name).casefold())


def _is_searched_for(folder: str, arguments: Mapping[str, Any]) -> bool:
    """Tell whether Gemini CLI will edit a file of that name in whichever folder has one."""
    path = str(arguments.get("file_path"))
    if os.path.isabs(path) or arguments.get("old_string") == "":
        return False
    return not os.path.exists(os.path.normpath(os.path.join(folder, unquote(path))))
