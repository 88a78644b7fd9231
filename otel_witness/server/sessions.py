"""Keeps the sessions of those who have logged in to the console, where every replica finds them."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable

import msgspec
from aiohttp import web

from otel_witness.log.state import Row
from otel_witness.log.state_tables import open_state
from otel_witness.maintenance.logins import SESSIONS, Session, decode_session
from otel_witness.server import background
from otel_witness.server.callers import ApiError, Caller, Callers
from otel_witness.server.site import Site
from otel_witness.settings import Settings

COOKIE = "session"
SECONDS = 12 * 3600

_SWEEP_SECONDS = 600
_SECRET = re.compile("[0-9a-f]{64}")


class Sessions:
    def __init__(self, settings: Settings, callers: Callers, site: Site) -> None:
        self.site, self._callers = site, callers
        self._state = open_state(settings.store, SESSIONS, settings.key)
        self.issuers: dict[str | None, Callable[[Session], Caller | None]] = {}
        """Tells, for each issuer that this server trusts, whom one of its sessions stands for."""

    async def identify(self, request: web.Request) -> Caller:
        """Return whose session a request has, or raise ApiError."""
        caller = None
        if stored := await self._stored(request):
            session = decode_session(stored)
            if session.digest is not None:
                caller = await self._callers.holder_of(session.digest)
            elif session.issuer in self.issuers:
                caller = self.issuers[session.issuer](session)
        if caller is None:
            raise ApiError(401, "you are not logged in, or your session has ended")
        return self._callers.counted(caller)

    async def begin(self, request: web.Request, response: web.Response, session: Session) -> None:
        """Store a session, in place of any that the browser had, and set its cookie."""
        secret, expires_us = secrets.token_hex(32), time.time_ns() // 1000 + SECONDS * 10**6
        await self._put(request, {secret: Row(msgspec.msgpack.encode(session), expires_us)})
        self.site.set_cookie(request, response, COOKIE, secret, SECONDS)

    async def end(self, request: web.Request, response: web.Response) -> None:
        if await self._stored(request):
            await self._put(request, {})
        self.site.set_cookie(request, response, COOKIE, "", 0)

    async def sweeping(self, _app: web.Application) -> AsyncIterator[None]:
        """Delete expired sessions, which hold names, as one of an application's contexts."""
        sweeps = background.keep_sweeping(self._state.remove_expired, _SWEEP_SECONDS)
        async with background.tasks(sweeps):
            yield

    def _secret(self, request: web.Request) -> str | None:
        secret = self.site.cookie(request, COOKIE)
        return secret if secret and _SECRET.fullmatch(secret) else None

    async def _stored(self, request: web.Request) -> bytes | None:
        secret = self._secret(request)
        return None if secret is None else await asyncio.to_thread(self._state.get, secret)

    async def _put(self, request: web.Request, new: dict[str, Row | None]) -> None:
        changed = new | ({old: None} if (old := self._secret(request)) else {})
        await asyncio.to_thread(self._state.update, changed, lambda rows: rows.update(changed))
