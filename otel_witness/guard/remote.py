"""Has a server's rules judge a sender's calls. It needs no extra.

The steps of a run go in order, one request at a time. One that can wait goes with the next.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from otel_witness import locks, process, scheduler
from otel_witness.api import verdicts
from otel_witness.api.client import Refused, Server, Unavailable
from otel_witness.api.verdicts import Answer, Question, RulesInForce, Ruling, Step
from otel_witness.errors import StorageError, WitnessError
from otel_witness.interrupts import ignoring, pass_interruption
from otel_witness.log import outages as limits
from otel_witness.recording.events import Call
from otel_witness.recording.recorder import Recorder
from otel_witness.waiting import on_event_loop

Message = TypeVar("Message")

MAX_WAITING, MAX_WAITING_BYTES = 10_000, 64 << 20
"""Of steps that nothing waits for. Past either, more are dropped, with a gap."""
_REQUEST_BYTES, _RETRY_SECONDS, _ANNOUNCE_SECONDS = 8 << 20, 2.0, 10.0

_log = logging.getLogger("otel_witness")


class Queued(msgspec.Struct, eq=False):
    step: Step
    call: Call
    is_due: bool = False
    """It must not be left for the run's next call."""
    ruling: Ruling | None = None
    is_dropped: bool = False


class RemoteRun:
    """A sender's part of a run: what the server last said of it, and has yet to be told."""

    def __init__(self) -> None:
        self.packed, self.is_partial, self.queue = "", False, deque[Queued]()
        self._locks: dict[int, threading.Lock] = {}

    @property
    def lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


class ServerRules:
    def __init__(self, recorder: Recorder, changed: Callable[[str | None], object]) -> None:
        """Follow the rules of the recorder's server.

        `changed` is told the digest of the rules that are in force from then on.
        """
        writers = recorder.destinations.remote
        assert writers is not None
        self._recorder, self._changed, self._outages = recorder, changed, writers.outages
        self.server: Server = writers.server
        self._digest: str | None = None
        self.has_answered = False
        self._announced: dict[str | None, float] = {None: 0}
        """When each digest was last announced, with the latest last."""
        writers.on_rules, writers.ask_for_rules = self.learn, self.ask
        self.reset()
        process.reset_on_fork(self)

    def reset(self) -> None:
        self._due: dict[RemoteRun, None] = {}
        self._count = self._bytes = 0
        self._is_flushing = False

    @property
    def digest(self) -> str | None:
        """The digest of the server's rules, "unknown" if it is not told, or None for no rules.

        A server that refuses this sender says only that it has rules, and not which.
        """
        return self._digest or ("unknown" if self.server.is_guarded else None)

    @property
    def may_have_rules(self) -> bool:
        return self.digest is not None or not self.has_answered

    def ask(self) -> None:
        """Find out whether there are rules. This counts as the agent's one wait in an outage."""
        outages, began = self._outages, time.monotonic()
        try:
            path = verdicts.RULES_PATH
            self.learn(self.server.ask("GET", path, RulesInForce, None, limits.PATIENCE).rules)
        except (WitnessError, ValueError) as error:
            pass_interruption(error)
            if isinstance(error, Unavailable):
                outages.failed(began, error)
            if time.monotonic() - began >= limits.PATIENCE * 0.9 and not outages.spent:
                outages.spent = limits.PATIENCE
                outages.hold_for(limits.PATIENCE)  # nothing is retried that would show its end

    def learn(self, digest: str | None) -> None:
        """Note the digest of the rules in a server's answer, and announce a change.

        Replicas differ during an edit, so a return to earlier rules is announced late.
        """
        self._digest, self.has_answered, now = digest, True, time.monotonic()
        self.server.is_guarded = digest is not None
        latest, since = list(self._announced.items())[-1]
        if digest != latest and (digest not in self._announced or now - since > _ANNOUNCE_SECONDS):
            earlier = {one: at for one, at in self._announced.items() if one != digest}
            self._announced = dict([*earlier.items(), (digest, now)][-8:])
            self._changed(digest)

    def request(self, path: str, body: Any, kind: type[Message], deadline: float) -> Message:
        """Post until there is an answer, or raise Unavailable at the deadline, or Refused."""
        pause = 0.05
        while True:
            began = time.monotonic()
            try:
                timeout = max(min(deadline - began, limits.ATTEMPT_SECONDS), 0.01)
                answer = self.server.request("POST", path, body, timeout=timeout)
                self._outages.since = None
                return msgspec.json.decode(answer, type=kind)
            except (ValueError, msgspec.DecodeError) as error:
                pass_interruption(error)
                raise Refused(f"{self.server.url} is not an otel-witness server", 200) from None
            except Unavailable as error:
                self._outages.since = self._outages.since or began
                if time.monotonic() + (wait := max(pause, error.retry_after)) >= deadline:
                    raise
            time.sleep(wait)
            pause = min(pause * 2, 1)

    def add(self, run: RemoteRun, queued: Queued) -> None:
        if queued.is_due:
            size = len(queued.step.call.content)
            if self._count >= MAX_WAITING or self._bytes + size > MAX_WAITING_BYTES:
                run.is_partial = True
                self._recorder.writer_of(queued.call).lose("overflow")
                return
            self._count, self._bytes = self._count + 1, self._bytes + size
        run.queue.append(queued)
        if queued.is_due:
            self._due[run] = None
            scheduler.later(self._send_later)

    def judge(self, run: RemoteRun, queued: Queued) -> Ruling:
        """Wait for a queued step's ruling, after all that is owed to budgets."""
        deadline = self._outages.deadline(limits.STRICT_PATIENCE)
        try:
            for other in list(self._due):
                self._send(other, deadline)
            self._send(run, deadline, queued)
        except Refused as error:
            raise StorageError(str(error)) from None
        if queued.ruling is None:
            raise StorageError("the server did not take the request")
        return queued.ruling

    def send_due(self, run: RemoteRun) -> None:
        """Send a run's steps now, if this thread may wait and the server is answering."""
        is_well = self.digest is not None and not (self._outages.spent or self._outages.since)
        if run in self._due and is_well and not (on_event_loop() or locks.held.rank):
            with ignoring(WitnessError):
                self._send(run, time.monotonic() + limits.PATIENCE)

    def flush(self) -> None:
        """Send all that is due, or else try again later."""
        try:
            for run in list(self._due):
                self._send(run, self._outages.deadline(limits.PATIENCE))
        except WitnessError as error:
            pass_interruption(error)
            if not process.is_exiting():
                scheduler.later(self._send_later, _RETRY_SECONDS)
            elif self.digest is not None:
                _log.error("otel-witness is stopping with calls not evaluated: %s", error)

    def _send_later(self) -> None:
        if self._due and not self.has_answered and not process.is_exiting():
            scheduler.later(self._send_later, _RETRY_SECONDS)  # a receipt will tell
        elif self._due and self.has_answered:
            if process.is_exiting():
                self.flush()
                return
            scheduler.later(self._send_later, _RETRY_SECONDS)  # so that the exit looks too
            if not self._is_flushing:
                self._is_flushing = True
                if not scheduler.soon(self._flush_alone):
                    self._flush_alone()
        elif self._due and all([one.flush() for one in self._recorder.destinations]):  # noqa: C419
            self.flush()

    def _flush_alone(self) -> None:
        """Flush on one thread of the pool, and leave the rest to the calls that await them."""
        try:
            self.flush()
        finally:
            self._is_flushing = False

    def _send(self, run: RemoteRun, deadline: float, until: Queued | None = None) -> None:
        if not (lock := run.lock).acquire(timeout=max(deadline - time.monotonic(), 0.01)):
            raise StorageError(f"{self.server.url} has not answered yet")
        try:
            while run.queue and (run in self._due if until is None else until.ruling is None):
                self._send_some(run, deadline)
                if not any(one.is_due for one in list(run.queue)):
                    self._due.pop(run, None)
                    if any(one.is_due for one in list(run.queue)):  # one was added just now
                        self._due[run] = None
        finally:
            lock.release()

    def _send_some(self, run: RemoteRun, deadline: float) -> None:
        taken, size, writer = [], 0, self._recorder.writer_of(run.queue[0].call)
        for one in list(run.queue)[: verdicts.MAX_STEPS]:
            if size > _REQUEST_BYTES or one.call.log != writer.name:
                break
            taken.append(one)
            size += len(one.step.call.content)
        sent = [one for one in taken if not one.is_dropped]
        for one in sent:
            if (ref := one.call.ref) is not None and ref.origin is None:
                writer.secure(max(deadline - time.monotonic(), 0.01))
            if ref is not None and ref.origin is not None:
                one.step.call.origin, one.step.call.decision = ref.origin, ref.seq
        rulings = [Ruling() for _ in sent]
        if sent and self.may_have_rules:
            question = Question(writer.name, [one.step for one in sent], run.packed)
            try:
                answer = self.request(verdicts.PATH, question, Answer, deadline)
                self.learn(answer.rules)
                run.packed, rulings = answer.run, answer.rulings
            except Refused as error:
                if error.status not in (400, 413):
                    raise
                _log.error("otel-witness could not have calls evaluated: %s", error)
                run.is_partial, rulings = True, []
                writer.lose("rejected")
        for one, ruling in zip(sent, rulings, strict=False):
            one.ruling = ruling
        for one in taken:
            run.queue.popleft()
            if one.is_due:
                self._count, self._bytes = self._count - 1, self._bytes - len(one.step.call.content)
