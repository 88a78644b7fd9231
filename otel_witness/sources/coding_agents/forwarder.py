"""Sends hooks' events to a `serve`, which keeps the sessions and applies its rules.

Only events that the server has not answered are kept here, in order, and are sent again.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import msgspec

from otel_witness.api.client import Refused, Server
from otel_witness.api.hooks import PATH, HookAnswer, SentDelivery
from otel_witness.errors import StorageError, WitnessError
from otel_witness.log import loss_markers
from otel_witness.log.interface import Log
from otel_witness.log.layout import JournalDir, folder_name
from otel_witness.log.outages import FLUSH_PATIENCE
from otel_witness.recording.buffered_writer import BACKLOG_BYTES
from otel_witness.recording.destinations import named_service
from otel_witness.recording.events import Agent
from otel_witness.records.entries import Entry
from otel_witness.records.schema import Event, Route
from otel_witness.runtime import Runtime
from otel_witness.settings import Settings
from otel_witness.sources.coding_agents.failures import is_owed, marker_homes, new_marker
from otel_witness.sources.coding_agents.hosts import Delivery, Host
from otel_witness.sources.coding_agents.protocol import DEADLINE, MAX_SESSIONS
from otel_witness.sources.coding_agents.wire import to_message

OWN_RULES = "with a server, the rules and the approver are those of `serve`"

_BRIEF, _PATIENT = 1.0, 30.0
"""Seconds to wait for an answer that the host can do without, and for any other."""
_TRIES = 3
_UNFIT = 400, 413
"""After these statuses the same event would be refused again."""


def ask(server: Server, message: SentDelivery, timeout: float) -> HookAnswer:
    try:
        answer = server.request("POST", PATH, message, timeout=timeout)
        return msgspec.json.decode(answer, type=HookAnswer)
    except msgspec.DecodeError:
        raise StorageError(f"{server.url} did not answer as `otel-witness serve` does") from None


@dataclass
class _Markers:
    """Makes gaps of the loss markers that earlier hooks have left."""

    dirs: JournalDir
    log: Log

    def append(self, entries: Sequence[Entry]) -> None:
        self.log.append(entries)


class Forwarder:
    """Takes the place of a `Dispatcher`. Any thread may use it."""

    def __init__(self, settings: Settings, route: Route | None = "hook") -> None:
        assert settings.server is not None
        self._fault = OWN_RULES if settings.rules is not None else None
        self._settings = settings = settings._replace(rules=None, approver=None, per_agent=False)
        self._runtime, self._server = Runtime(settings, route=route), Server(settings.server or "")
        self._named, self._stays = named_service(), route is not None
        self._known = HookAnswer()
        """The server's latest answer, which says whether it guards."""
        self._skew_us = 0
        """How far the server's clock is ahead."""
        self._run_of = lru_cache(MAX_SESSIONS)(lambda session_tag: Agent())
        self._mutex, self._draining = threading.Lock(), threading.Lock()
        self._waiting: deque[tuple[SentDelivery, int]] = deque()
        self._bytes, self._problem, self._heard = 0, "", set[str]()
        self._owed = Counter[str]()
        self._markers: dict[str, loss_markers.LossMarker] = {}
        """For each service, how many events wait, in a marker that outlasts a kill."""
        self._closed = threading.Event()

    @property
    def behind(self) -> bool:
        writers = self._runtime.recorder.destinations
        return bool(self._waiting) or any(writer.waiting for writer in writers)

    @property
    def _must_wait(self) -> bool:
        return self._settings.strict or self._known.guarded

    def answer(self, delivery: Delivery) -> dict[str, Any] | None:
        """Have it recorded, and give what the host is to be told. Raises if it is not stored."""
        host, began_us = delivery.host, time.time_ns() // 1000
        if not (delivery.events or delivery.ends_session):
            return host.silence
        service, recorder = self._named or host.name, self._runtime.recorder
        encode = partial(recorder.encode, recorder.destinations.choose(service))
        unexplained = [e for e in delivery.events if e.kind == "call_over" and e.error is None]
        if unexplained and self._has_untold_losses(service):  # the server would say `denied`
            for event in unexplained:
                event.outcome = "unknown"
        message = to_message(delivery, service, self._run_of(delivery.session_tag), encode)
        is_call = any(event.kind == "call_start" for event in delivery.events)
        message.refused = self._fault if is_call else None
        try:
            refusal = self._send_now(message, is_call).refusal
        except WitnessError as error:
            if is_call and self._must_wait and not message.refused:
                message.refused = f"its decision was not stored: {error}"[:1000]
            message.late_us = began_us + self._skew_us
            self._keep(message, error)
            if not (refusal := message.refused):
                raise
        else:
            ends_turn = any(event.kind == "run_end" for event in delivery.events)
            if service not in self._heard or ends_turn or delivery.ends_session:
                self._greet(service)
        return host.silence if refusal is None else host.denial(f"otel-witness: {refusal}")

    def _send_now(self, message: SentDelivery, is_call: bool) -> HookAnswer:
        if self._waiting and not (is_call and self._must_wait and self._drain(_PATIENT)):
            raise StorageError(f"events wait in memory: {self._problem}")
        for tries_left in reversed(range(_TRIES)):
            message.waits, began = self._must_wait, time.monotonic()
            deadline_us = time.time_ns() // 1000 + self._skew_us + int(_BRIEF * 1e6)
            message.deadline_us = None if message.waits else deadline_us
            message.waits_long = self._known.may_ask
            patience = DEADLINE - 10 if message.waits_long else _PATIENT
            try:
                self._known = answer = ask(
                    self._server, message, patience if message.waits else _BRIEF
                )
            except StorageError:
                # Another replica may answer, but a slow one must not be waited for again.
                is_quick = time.monotonic() - began < (_BRIEF if message.waits else _BRIEF / 10)
                if not (tries_left and is_quick):
                    raise
            else:
                self._skew_us = answer.time_us - time.time_ns() // 1000
                if not answer.must_wait:
                    return answer
        raise StorageError(f"{self._server.url} gave no verdict")

    def _greet(self, service: str) -> None:
        """Once the server answers, say that recording is on, and what earlier hooks have lost."""
        if service not in self._heard and self._stays:
            self._runtime.stay_on(service)
        self._heard.add(service)
        log = self._runtime.recorder.destinations.choose(service).log
        for home in marker_homes(self._settings.home, self._settings.server):
            with suppress(OSError, WitnessError):
                loss_markers.record_abandoned(_Markers(JournalDir(home, folder_name(service)), log))

    def _has_untold_losses(self, service: str) -> bool:
        writer = self._runtime.recorder.destinations.choose(service)
        homes = marker_homes(self._settings.home, self._settings.server)
        return bool(writer.losses and writer.waiting) or is_owed(homes, service)

    def _owe(self, service: str, more: int) -> None:
        """Change the count in a service's marker. The caller holds the mutex."""
        self._owed[service] += more
        if service not in self._markers:
            self._markers[service] = new_marker(self._settings.home, self._settings.server, service)
        if self._owed[service] > 0:
            self._markers[service].note_count(self._owed[service])
        else:
            self._markers.pop(service).clear()

    def _keep(self, message: SentDelivery, error: WitnessError) -> None:
        if isinstance(error, Refused) and error.status in _UNFIT:
            return self._runtime.lose("rejected", service=message.service)
        size = len(message.payload) + sum(len(event.payload) for event in message.events)
        with self._mutex:
            is_first = not self._waiting
            has_room = len(self._waiting) < self._settings.buffer_records
            if fits := is_first or (has_room and self._bytes + size <= BACKLOG_BYTES):
                self._waiting.append((message, size))
                self._bytes += size
                self._owe(message.service, 1)
        if not fits:
            self._runtime.lose("overflow", service=message.service)
        elif is_first:
            self._problem = str(error)
            threading.Thread(target=self._retry, name="otel-witness-hook", daemon=True).start()
        return None

    def _retry(self) -> None:
        pause = 0.05
        while not self._closed.wait(pause) and not self._drain(_PATIENT):
            pause = min(pause * 2, 2.0)

    def _drain(self, timeout: float) -> bool:
        """Send what waits, in order, and return whether all of it is stored."""
        if not self._draining.acquire(timeout=timeout):
            return False
        try:
            while self._waiting:
                message, size = self._waiting[0]
                try:
                    self._known = ask(self._server, message, timeout)
                except WitnessError as error:
                    if not (isinstance(error, Refused) and error.status in _UNFIT):
                        self._problem = str(error)
                        return False
                    self._runtime.lose("rejected", service=message.service)
                with self._mutex:
                    self._waiting.popleft()
                    self._bytes -= size
                    if message.service in self._markers:  # else it has been left for good
                        self._owe(message.service, -1)
            return True
        finally:
            self._draining.release()

    def lose(self, reason: str, host: Host) -> None:
        """Record a gap for an event that could not be read."""
        self._runtime.lose(reason, service=self._named or host.name)

    def close(self) -> None:
        """Leave a loss marker for what still waits."""
        self._closed.set()
        if self._stays:
            self._drain(_BRIEF)
        lost = Counter[str]()
        patience = _BRIEF if self._waiting else FLUSH_PATIENCE
        for writer in self._runtime.recorder.destinations:
            if writer.waiting and not writer.flush(patience):
                records, patience = [entry.record for entry in list(writer.waiting)], _BRIEF
                lost[writer.name] += sum(r.count or 1 for r in records if r.event == Event.GAP)
        with self._mutex:
            for service, count in (+lost).items():
                self._owe(service, count)
            while self._markers:
                self._markers.popitem()[1].abandon()
        # Closing waits several times over for a server that is down, with only a stop left to send.
        (closing := threading.Thread(target=self._runtime.close, daemon=True)).start()
        closing.join(patience)
