"""Answers hooks, however they arrive: through the helper, in the hook's own process, or by HTTP."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_witness import scheduler
from otel_witness.errors import StorageError
from otel_witness.files import FileLock
from otel_witness.log import loss_markers
from otel_witness.log.layout import is_database, serving_lock_file
from otel_witness.log.session_lock import SessionLock, sessions_folder
from otel_witness.log.session_notes import SessionNotes
from otel_witness.recording.destinations import named_service
from otel_witness.records.entries import gap
from otel_witness.records.schema import Route
from otel_witness.runtime import Runtime
from otel_witness.settings import Settings
from otel_witness.sources.coding_agents.copilot_subagents import join_outermost
from otel_witness.sources.coding_agents.cursor_subagents import Notes, join_parent
from otel_witness.sources.coding_agents.hook_session import HookSession
from otel_witness.sources.coding_agents.hosts import COPILOT, CURSOR, Delivery, Host
from otel_witness.sources.coding_agents.protocol import ANSWER_SECONDS, MAX_SESSIONS
from otel_witness.sources.coding_agents.restore import Restorer
from otel_witness.sources.coding_agents.unheard import shows_a_loss
from otel_witness.waiting import SECONDS_LEFT

if TYPE_CHECKING:
    from otel_witness.log.database_sessions import DatabaseSessions

_PATIENCE = 25.0
"""Seconds to wait for a session that is busy, unless it may be waiting for an approver."""
_LISTENING = "listening"


def _ends_outage(home: Path) -> bool:
    """Return whether no server is running on a home in which hooks have been recorded."""
    if not sessions_folder(home).is_dir():
        return False
    with closing(FileLock(serving_lock_file(home))) as lock:
        return lock.try_acquire()


class _SharedSession:
    """Lets threads and processes take turns at one session."""

    def __init__(self, dispatcher: "Dispatcher", service: str, session_tag: str) -> None:
        self._dispatcher = dispatcher
        self._session = HookSession(dispatcher.runtime.new_table(), service, session_tag)
        self._mutex = threading.Lock()
        self._lock = SessionLock(dispatcher.settings.home, session_tag)
        self._restorer = Restorer(dispatcher.runtime, self._session)

    @contextmanager
    def held(self, patience: float) -> Iterator[HookSession]:
        """Give the session as the journal has it, with every other thread and process kept out."""
        deadline = time.monotonic() + patience
        if not self._mutex.acquire(timeout=patience):
            raise StorageError("an earlier event is holding up this session")
        try:
            if (since := self._lock.enter(deadline)) is not None:
                self._restorer.catch_up(since)
            yield self._session
        except BaseException:
            self._lock.forget()
            raise
        finally:
            self._leave()

    def _leave(self) -> None:
        """Unlock, unless records wait in memory: another process would end a call a second time."""
        if not (behind := self._dispatcher.behind):
            self._lock.leave()
        self._mutex.release()
        if behind:
            scheduler.later(self._leave_if_idle)

    def _leave_if_idle(self) -> None:
        if self._mutex.acquire(blocking=False):
            self._leave()


class _DatabaseSession:
    """Does the same through a database, whose lock a process can lose without knowing it.

    So an event is stored before its turn ends, or else its records are given up.
    """

    def __init__(
        self, dispatcher: "Dispatcher", sessions: "DatabaseSessions", service: str, session_tag: str
    ) -> None:
        self._dispatcher, self._sessions, self._key = dispatcher, sessions, (service, session_tag)
        self._mutex = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        from otel_witness.log.database_sessions import SharedLock

        self._session = HookSession(self._dispatcher.runtime.new_table(), *self._key)
        self._restorer = Restorer(self._dispatcher.runtime, self._session)
        self._lock = SharedLock(self._sessions, *self._key)

    @contextmanager
    def held(self, patience: float) -> Iterator[HookSession]:
        deadline = time.monotonic() + patience
        if not self._mutex.acquire(timeout=patience):
            raise StorageError("an earlier event is holding up this session")
        lock = self._lock
        try:
            self._dispatcher.secure_waiting()  # what was given up must not be ours again
            if (start := lock.enter(deadline, self._restorer.ends)) is not None:
                self._restorer.catch_up(start=start)
            yield self._session
            self._dispatcher.secure_waiting()
            if not lock.is_held:
                raise StorageError("the connection to the database was lost")
        except BaseException:
            self._forget()
            raise
        finally:
            lock.leave()
            self._mutex.release()


class Dispatcher:
    """Records each delivery in its session. Sessions run in parallel, and their events in turn."""

    def __init__(
        self,
        settings: Settings,
        fault: str | None = None,
        route: Route | None = "hook",
        *,
        watches: bool = True,
    ) -> None:
        """Set up the recording of coding agents' hooks.

        With a `fault`, every call is recorded and refused.
        """
        if str(settings.approver).lower() == "terminal":  # any terminal is the host's
            settings = settings._replace(approver=None)
        self.settings, self._fault = settings, fault
        self.runtime = Runtime(settings, route=route, watches=watches)
        self.stale: str | None = None
        """Why earlier rules are in force. Nobody reads a hook's log, so each refusal says it."""
        self._listening_us: int | None = None
        self._named = named_service()
        self._sessions: OrderedDict[tuple[str, str], _SharedSession | _DatabaseSession] = (
            OrderedDict()
        )
        self._mutex = threading.Lock()
        self.runtime.recorder.resumptions = None  # no host defers a call
        self._shared: DatabaseSessions | None = None
        if is_database(store := settings.store):
            from otel_witness.log import database_sessions

            self._shared = database_sessions.DatabaseSessions(store, settings.key)
            self.runtime.recorder.destinations.fence = self._shared.fence

    @property
    def behind(self) -> bool:
        return any(writer.waiting for writer in self.runtime.recorder.destinations)

    @property
    def has_sessions(self) -> bool:
        return bool(self._sessions)

    @property
    def may_ask(self) -> bool:
        """Whether a call may wait for a person."""
        engine = self.runtime.guard and self.runtime.guard.engine
        return bool(engine and any(rule.action == "ask" for rule in engine.rules.rules))

    def start_listening(self) -> None:
        """Be a server's, and find out since when it or another has listened without a break."""
        self._listening_us, notes = 0, self._notes("")
        with suppress(OSError, StorageError):
            if self._shared.join_servers() if self._shared else _ends_outage(self.settings.home):
                notes.put(_LISTENING, str(time.time_ns() // 1000))
            since = notes.get(_LISTENING)
            self._listening_us = int(since) if since.isdecimal() else 0

    def secure_waiting(self) -> None:
        """Store the records that wait in memory, or raise StorageError with the cause."""
        for writer in self.runtime.recorder.destinations:
            if writer.waiting:
                writer.secure()

    def record(self, delivery: Delivery, service: str, fault: str | None = None) -> str | None:
        """Apply it to its session, and return why its call must not run, if it must not."""
        if delivery.host is CURSOR:
            join_parent(self._notes(service), delivery)
        elif delivery.host is COPILOT:
            join_outermost(self._notes(service), delivery)
        shared = self._session(service, delivery.session_tag)
        end, seconds_left = time.monotonic() + ANSWER_SECONDS, SECONDS_LEFT.get()
        (limited := copy_context()).run(
            SECONDS_LEFT.set, lambda: min(end - time.monotonic(), seconds_left())
        )
        with shared.held(ANSWER_SECONDS if self.may_ask else _PATIENCE) as session:
            if delivery.deadline_us and delivery.deadline_us < time.time_ns() // 1000:
                delivery.late_us = delivery.late_us or delivery.deadline_us
            if self._listening_us is not None:
                session.listening_us = self._listening_us
                if shows_a_loss(session, delivery):
                    self.runtime.recorder.destinations.choose(service).write(gap("unheard", None))
                    loss_markers.report(service, "unheard", 1, ", and there may be more")
            return limited.run(session.deliver, delivery, fault)

    def answer(self, delivery: Delivery, service: str | None = None) -> dict[str, Any] | None:
        """Record it, and give what the host is to be told. Raises if it is not in the journal."""
        host = delivery.host
        if not (delivery.events or delivery.ends_session):
            return host.silence
        try:
            refusal = self.record(delivery, service or self._named or host.name, self._fault)
        except BaseException:
            self.lose("fault", host, service)
            raise
        if refusal is not None:
            stale = f" (Earlier rules are in force: {self.stale}.)" if self.stale else ""
            return host.denial(f"otel-witness: {refusal}{stale}")
        self.secure_waiting()
        return host.silence

    def lose(self, reason: str, host: Host, service: str | None = None) -> None:
        """Record a gap for an event that could not be recorded."""
        self.runtime.lose(reason, service=service or self._named or host.name)

    def close(self) -> None:
        self.runtime.close()

    def _notes(self, service: str) -> Notes:
        if self._shared is None:
            return SessionNotes(self.settings.home)
        from otel_witness.log.database_sessions import SharedNotes

        return SharedNotes(self._shared, service)

    def _session(self, service: str, session_tag: str) -> _SharedSession | _DatabaseSession:
        key = service, session_tag
        with self._mutex:
            if key not in self._sessions:
                self._sessions[key] = (
                    _DatabaseSession(self, self._shared, *key)
                    if self._shared
                    else _SharedSession(self, *key)
                )
                if len(self._sessions) > MAX_SESSIONS:
                    self._sessions.popitem(last=False)
            self._sessions.move_to_end(key)
            return self._sessions[key]
