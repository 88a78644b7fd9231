"""Finds what the PreToolUse hooks of settings files and plugins make of a call's arguments.

Claude Code runs them beside ours, and the last rewrite to arrive wins. Its hook events name no
call, but those that start for a call come just before the SDK is asked about it.
"""

import json
from contextlib import suppress
from typing import Any

import anyio

FLAG = "--include-hook-events"
_EVENTS = ("hook_started", "hook_progress", "hook_response")
_ALWAYS_TOLD = ("SessionStart", "Setup")


class _Answers:
    """What the hooks of one call have answered."""

    def __init__(self, due: set[str]) -> None:
        self.due, self.are_in = due, anyio.Event()
        self.rewrite: Any = None


class SettingsHooks:
    def __init__(self) -> None:
        self._has_background = False
        """A hook that Claude Code does not wait for looks like others, and must delay nothing."""
        self._started: dict[str, str] = {}
        """By id, the names of the hooks whose call is not yet known."""
        self._by_call: dict[str, _Answers] = {}

    def note_listed(self, hooks: list[dict[str, Any]] | None) -> None:
        """Take Claude Code's list of its hooks, or None if it is too old to give one."""
        self._has_background = hooks is None or any(
            one["event"] == "PreToolUse" and one.get("runsInBackground") and not one.get("disabled")
            for one in hooks
        )

    def read(self, message: dict[str, Any]) -> None:
        if message.get("type") == "control_request":
            if self._started and message["request"].get("subtype") == "hook_callback":
                self._assign(message["request"]["input"])
        elif message.get("hook_event") == "PreToolUse":
            if message["subtype"] == "hook_started":
                self._started[message["hook_id"]] = message["hook_name"]
            elif message["subtype"] == "hook_response":
                self._answer(message)

    def _assign(self, given: dict[str, Any]) -> None:
        name = f"{given.get('hook_event_name')}:{given.get('tool_name')}"
        if due := {one for one, its_name in self._started.items() if its_name == name}:
            self._started = {one: its for one, its in self._started.items() if one not in due}
            self._by_call[given["tool_use_id"]] = _Answers(due)

    def _answer(self, message: dict[str, Any]) -> None:
        self._started.pop(hook_id := message["hook_id"], None)
        for answers in (one for one in self._by_call.values() if hook_id in one.due):
            answers.due.remove(hook_id)
            if message.get("outcome") == "success" and (found := _rewrite_in(message)) is not None:
                answers.rewrite = found
            if not answers.due:
                answers.are_in.set()

    async def rewrite_of(self, call_id: str, *, waits: bool) -> Any:
        """Return the last rewrite of a call's hooks, or None."""
        try:
            if (answers := self._by_call.get(call_id)) is None or not waits or self._has_background:
                return None
            await answers.are_in.wait()
            return answers.rewrite
        finally:
            self._by_call.pop(call_id, None)


def is_asked_for(message: dict[str, Any]) -> bool:
    """Return whether Claude Code sends a message only with `FLAG`."""
    is_event = message.get("type") == "system" and message.get("subtype") in _EVENTS
    return is_event and message.get("hook_event") not in _ALWAYS_TOLD


def _rewrite_in(message: dict[str, Any]) -> Any:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        specific = json.loads(message.get("stdout") or message["output"])["hookSpecificOutput"]
        return specific["updatedInput"] if specific["hookEventName"] == "PreToolUse" else None
    return None
