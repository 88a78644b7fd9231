"""Stands between the SDK and its Claude Code process."""

import json
from collections.abc import AsyncIterator
from typing import Any

import anyio
import wrapt

from otel_witness.sources.python.handle import safely

from ..mcp.hooks import HOST_CALLS
from . import bare_mode
from .session import Message, SdkSession
from .settings_hooks import SettingsHooks, is_asked_for

_PATIENCE_S = 7 * 24 * 3600
"""An approval has its own time limit. Claude Code's would let the call run."""


class Tap(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Shows the session each message as it arrives, however far the program has read."""

    def __init__(self, transport: Any, session: SdkSession) -> None:
        super().__init__(transport)
        self._self_session, self._self_opened = session, False
        self._self_others = SettingsHooks()

    @property
    def settings_hooks(self) -> SettingsHooks:
        return self._self_others

    @property
    def session(self) -> SdkSession:
        return self._self_session

    async def write(self, data: str) -> None:
        if not self._self_opened:
            self._self_opened, data = True, safely(_with_patience, data) or data
        elif self.session.is_bare and json.loads(data.partition("\n")[0]).get("type") == "user":
            bare_mode.refuse_if_guarded()  # rules may have come since it connected
        await self.__wrapped__.write(data)

    async def read_messages(self) -> AsyncIterator[Message]:
        session = self.session
        HOST_CALLS.set(session.tool_calls)  # in-process servers are started from this task
        try:
            async for message in self.__wrapped__.read_messages():
                safely(self._self_others.read, message)
                if getattr(self, "_otel_witness_asked", False) and safely(is_asked_for, message):
                    continue
                safely(session.read, message)
                yield message
        except Exception as error:
            safely(session.close, "unknown", "error", error)
            raise

    async def close(self) -> None:
        try:
            await self.__wrapped__.close()
        finally:
            safely(self.session.close, "cancelled", "cancelled")


class HeldOpen(Tap):
    """Keeps Claude Code's input open until the last prompt has a result, for hooks to answer."""

    def __init__(self, transport: Any, session: SdkSession) -> None:
        super().__init__(transport, session)
        self._self_answered: anyio.Event | None = None

    async def write(self, data: str) -> None:
        if self._self_answered is None and json.loads(data).get("type") == "user":
            self._self_answered = anyio.Event()
        await super().write(data)

    async def read_messages(self) -> AsyncIterator[Message]:
        async for message in super().read_messages():
            if message.get("type") == "result" and self._self_answered is not None:
                self._self_answered.set()
                self._self_answered = None
            yield message

    async def end_input(self) -> None:
        if self._self_answered is not None:  # if the process dies, the SDK cancels this
            await self._self_answered.wait()
        await self.__wrapped__.end_input()


async def as_stream(prompt: str) -> AsyncIterator[Message]:
    yield {"type": "user", "message": {"role": "user", "content": prompt}}


def _with_patience(opening: str) -> str:
    """Give our hook its time limit in the opening request, since older releases pass none on."""
    message = json.loads(opening)
    if message.get("request", {}).get("subtype") != "initialize":
        return opening
    message["request"]["hooks"]["PreToolUse"][-1]["timeout"] = _PATIENCE_S
    return json.dumps(message) + "\n"
