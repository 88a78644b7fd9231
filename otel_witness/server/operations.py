"""Runs the workers that verify, forward and index records, and reports on them and on the fleet."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
from aiohttp import web

from otel_witness import metrics
from otel_witness.metrics import Metric
from otel_witness.server import api, background
from otel_witness.server.intakes import Intakes
from otel_witness.server.worker import Job, Round
from otel_witness.settings import Settings

FORWARD_SECONDS = 1.0
INDEX_SECONDS = 5.0
CONSOLE_VERIFY_SECONDS = 2.0

_RESTART_SECONDS = 10.0
_STOP_SECONDS = 3.0
_MAX_REPORT_BYTES = 64 << 20

_log = logging.getLogger("otel_witness")

Announce = Callable[[str, dict[str, str]], object]
"""Is given a sentence for people, and the same as fields."""


class _Worker:
    def __init__(self, job: Job, announce: Announce) -> None:
        self._job, self._announce = job, announce
        self._verb = job.verb
        self.last: Round | None = None
        self._succeeded_at, self._has_succeeded = time.monotonic(), False

    def metrics(self, name: str) -> list[Metric]:
        found = [
            _gauge(f"{name}.behind", lambda: self.last.behind if self.last else None),
            _gauge(f"{name}.age", lambda: time.monotonic() - self._succeeded_at, "s"),
        ]
        if self._job.forward_to is None:
            found.append(_gauge(f"{name}.failed", self._count_failing))
        return found

    def _count_failing(self) -> int | None:
        """Give no number while the store has never been read, as 0 would say that all is well."""
        last = self.last
        return len(last.failing) if last and (last.failing or self._has_succeeded) else None

    async def keep_running(self) -> None:
        await asyncio.sleep(self._job.seconds)
        while True:
            try:
                ending = f"it ended with status {await self._run()}"
            except (OSError, ValueError, msgspec.DecodeError) as error:
                ending = str(error)
            _log.error("otel-witness restarts its process to %s records: %s", self._verb, ending)
            await asyncio.sleep(_RESTART_SECONDS)

    async def _run(self) -> int:
        child = await background.start_worker("worker", limit=_MAX_REPORT_BYTES)
        assert child.stdin is not None and child.stdout is not None
        try:
            child.stdin.write(msgspec.json.encode(self._job) + b"\n")
            async for line in child.stdout:
                self._take(msgspec.json.decode(line, type=Round))
        finally:
            child.stdin.close()
            try:
                await asyncio.wait_for(child.wait(), _STOP_SECONDS)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    child.kill()
        return await child.wait()

    def _take(self, done: Round) -> None:
        before, self.last = self.last or Round(), done
        if done.error is None:
            self._succeeded_at, self._has_succeeded = time.monotonic(), True
        elif done.error != before.error:
            _log.warning("otel-witness cannot %s records for now: %s", self._verb, done.error)
        for journal in done.failing.keys() - before.failing.keys():
            _log.error("otel-witness: %s", _sentence(journal, done.failing[journal]))
        for journal, problem in done.found.items():
            event = {"type": "verification_failed", "journal": journal, "problem": problem}
            self._announce(_sentence(journal, problem), event)


def keep_indexed(settings: Settings, *, verify: bool = False) -> AbstractAsyncContextManager[None]:
    """Keep a store's index up to date during a block, and `verify` it too, in other processes."""
    where = str(settings.home), settings.database
    jobs = [Job(*where, INDEX_SECONDS, indexes=True)]
    jobs += [Job(*where, CONSOLE_VERIFY_SECONDS, has_all_keys=False)] if verify else []
    return background.tasks(*(_Worker(job, lambda *_: None).keep_running() for job in jobs))


def _sentence(journal: str, problem: str) -> str:
    text = f"Journal {journal} failed verification: {problem}"
    return text if text.isprintable() else ascii(text)


def _gauge(name: str, read: Callable[[], float | None], unit: str = "") -> Metric:
    return Metric(name, unit, "", lambda: [] if (now := read()) is None else [({}, now)], False)


def _fleet_metrics(intakes: Intakes) -> list[Metric]:
    return [
        _gauge("senders.alive", lambda: sum(one.alive for one in intakes.each())),
        Metric("senders.lost", "", "", lambda: [({}, sum(one.lost for one in intakes.each()))]),
        Metric("commits.failed", "", "", lambda: [({}, intakes.failed_commits)]),
    ]


class Operations:
    def __init__(
        self, settings: Settings, verify_every: float, forward_to: str | None, announce: Announce
    ) -> None:
        """Set up the workers that verify and forward.

        Raises UsageError. With `verify_every` of 0, nothing is verified.
        """
        self._settings = settings
        where, self._workers = (str(settings.home), settings.database), {}
        if verify_every:
            self._workers["verification"] = _Worker(Job(*where, verify_every), announce)
        if forward_to is not None:
            from otel_witness.exports.log_forwarding import LogReceiver

            LogReceiver(forward_to)
            job = Job(*where, FORWARD_SECONDS, forward_to)
            self._workers["forwarding"] = _Worker(job, announce)

    async def running(self, app: web.Application) -> AsyncIterator[None]:
        """Run beside an application, as one of its cleanup contexts."""
        own = [metric for name, one in self._workers.items() for metric in one.metrics(name)]
        metrics.served[:] = [*_fleet_metrics(app[api.INTAKES]), *own]
        workers = (one.keep_running() for one in self._workers.values())
        try:
            async with background.tasks(*workers), keep_indexed(self._settings):
                yield
        finally:
            metrics.served.clear()
