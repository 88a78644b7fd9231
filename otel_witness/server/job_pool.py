"""Has heavy jobs done in other processes, where they hold up no event, and streams answers."""

import asyncio
from asyncio.subprocess import Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
from aiohttp import web

from otel_witness.api.evidence import EvidenceRequest, Failure
from otel_witness.server import background
from otel_witness.server.api import PRIVATE_HEADERS
from otel_witness.server.callers import ApiError, Caller
from otel_witness.server.frames import Failed, Head, Job, Reply, decode_reply, frame

MAX_READING, MAX_WAITING = 4, 64
WAIT_SECONDS = 30.0
"""How long a job waits for its turn."""
STALL_SECONDS = 300.0
"""How long a caller may leave an answer unread."""

_IDLE_SECONDS, _LOOK_SECONDS = 60.0, 1.0
_HEADERS = PRIVATE_HEADERS | {"Content-Disposition": "attachment"}
"""The last is so that no report runs as a page of this server."""


class Workers:
    """Use it on one event loop. Jobs that change the store have a turn of their own."""

    def __init__(self) -> None:
        self._turns = {False: asyncio.Semaphore(MAX_READING), True: asyncio.Semaphore(1)}
        self._waiting = 0
        self._all: set[Process] = set()
        self._idle: dict[Process, asyncio.TimerHandle] = {}
        self._spare: asyncio.Task[Process | None] | None = None

    async def close(self, _app: web.Application) -> None:
        for timer in self._idle.values():
            timer.cancel()
        if self._spare is not None:
            await self._spare
        await asyncio.gather(*map(self._kill, list(self._all)))

    def prepare(self) -> None:
        """Start a spare worker, unless one is waiting.

        A new one holds no job's memory, so it may wait for good.
        """

        async def start() -> Process | None:
            with suppress(ApiError):
                return await self._start()
            return None

        if self._spare is None and not self._idle:
            self._spare = asyncio.create_task(start())

    async def answer(
        self, request: web.Request, caller: Caller, asked: EvidenceRequest, *, changes: bool = False
    ) -> web.StreamResponse:
        """Do a job. One that `changes` the store is finished even if its caller has gone."""
        packed = msgspec.Raw(msgspec.msgpack.encode(asked))
        job = Job(type(asked).__name__, packed, caller.who(asked.reason))
        async with self._turn(changes):
            worker, is_sound = await self._take(), False
            try:
                assert worker.stdin is not None
                worker.stdin.write(frame(job))
                reply = await _next(worker, None if changes else request)
                if isinstance(reply, Failed):
                    is_sound = reply.status < 500
                    raise ApiError(reply.status, reply.message)
                assert isinstance(reply, Head)
                response, is_sound = await _stream(worker, request, reply)
                return response
            finally:
                if is_sound:
                    loop = asyncio.get_running_loop()
                    self._idle[worker] = loop.call_later(_IDLE_SECONDS, self._retire, worker)
                else:
                    await self._kill(worker)

    @asynccontextmanager
    async def _turn(self, changes: bool) -> AsyncIterator[None]:
        turn = self._turns[changes]
        busy = ApiError(429, "too many reads, exports or erasures are under way")
        if self._waiting >= MAX_WAITING and not changes:
            raise busy
        self._waiting += 1
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await turn.acquire()
        except TimeoutError:
            raise busy from None
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            turn.release()

    async def _take(self) -> Process:
        self._all = {worker for worker in self._all if worker.returncode is None}
        while self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
            if worker.returncode is None:
                return worker
        starting, self._spare = self._spare, None
        if starting and (spare := await starting) and spare.returncode is None:
            return spare
        return await self._start()

    async def _start(self) -> Process:
        try:
            worker = await background.start_worker("job_runner")
        except OSError as error:
            raise ApiError(503, f"a worker cannot be started: {error.strerror}") from None
        self._all.add(worker)
        return worker

    def _retire(self, worker: Process) -> None:
        del self._idle[worker]
        assert worker.stdin is not None
        worker.stdin.close()
        self.prepare()

    async def _kill(self, worker: Process) -> None:
        with suppress(ProcessLookupError):
            worker.kill()
        with suppress(RuntimeError, OSError):  # another task may be reading
            await worker.communicate()


async def _next(worker: Process, request: web.Request | None) -> Reply:
    """Await a worker's next reply, or give up once the caller of `request` has gone."""
    assert worker.stdout is not None
    try:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    size = int.from_bytes(await worker.stdout.readexactly(4))
                reply: Reply = decode_reply(await worker.stdout.readexactly(size))
                return reply
            if request is not None and request.transport is None:
                return Failed("the caller has gone", 503)
    except asyncio.IncompleteReadError:
        return Failed("the server's worker ended before its job did", 503)


async def _stream(
    worker: Process, request: web.Request, head: Head
) -> tuple[web.StreamResponse, bool]:
    """Pass an answer on, and tell whether it was whole. No caller can take part for the whole."""
    response = web.StreamResponse(headers=_HEADERS)
    response.content_type, response.content_length = head.content_type, head.length
    with suppress(TimeoutError, ConnectionError):
        await response.prepare(request)
        left, last = head.length, b""
        while isinstance(reply := await _next(worker, request), bytes):
            if left is not None and (left := left - len(reply)) <= 0:
                last += reply  # it waits for the job's end, so the next request finds a free worker
                continue
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(reply)
        if reply is None:
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(last)
            return response, True
        if isinstance(reply, Failed) and head.length is None:
            await response.write(msgspec.json.encode(Failure(reply.message, reply.status)) + b"\n")
            return response, False
    if request.transport is not None:
        request.transport.abort()
    return response, False
