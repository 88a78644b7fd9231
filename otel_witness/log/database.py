"""Connects to PostgreSQL, and turns each of its faults into a StorageError."""

import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

from otel_witness import process
from otel_witness.errors import StorageError, UsageError
from otel_witness.log.migrations import SCHEMA, migrate

Parameters = Sequence[Any] | Mapping[str, Any]

_MAX_IDLE = 8
_DEFAULTS = {
    "application_name": "otel-witness",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "target_session_attrs": "read-write",
    "tcp_user_timeout": 15_000,
}
"""The URL may give other values."""
_SESSION = f"""
SET search_path = {SCHEMA};
SET default_transaction_isolation = 'read committed';
SET lock_timeout = '40s';
SET idle_in_transaction_session_timeout = '30s';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'
"""
_EPOCH = """
SELECT concat_ws('-', system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8),
    'journals'::regclass::oid) FROM pg_control_system()
"""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    epoch: str
    """Changes with each promotion of a standby and each restore, which may have lost commits."""

    def rows(self, sql: str, parameters: Parameters = ()) -> list[tuple[Any, ...]]:
        cursor = self.execute(sql.encode(), parameters, binary=True, prepare=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def changes(self, sql: str, parameters: Parameters = ()) -> int:
        """Run a statement, and count the rows that it changed."""
        return self.execute(sql.encode(), parameters, prepare=True).rowcount


class Database:
    """Lends connections to any thread. A forked child makes its own."""

    def __init__(self, url: str) -> None:
        if "@" in re.sub(r"^[^@/]*@", "", url.partition("://")[2]).partition("?")[0]:
            # Part of the password would be taken for a host or database, and be shown or sent.
            raise UsageError(
                "in the database's user name and password, write @ as %40 and / as %2F"
            )
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:  # whose message may quote the password
            raise UsageError("the database's URL is not one that PostgreSQL can read") from None
        self._options: dict[str, Any] = {**_DEFAULTS, **given}
        host = ":".join(str(given[name]) for name in ("host", "port") if name in given)
        self._label = f"postgresql://{host}/{given.get('dbname', '')}"
        self.reset()
        process.reset_on_fork(self)

    def reset(self) -> None:
        self._idle: list[Connection] = []
        self._pinned = threading.local()

    def __str__(self) -> str:
        return self._label

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Lend a connection, on which each statement commits by itself."""
        connection = pinned = getattr(self._pinned, "connection", None)
        try:
            try:
                connection = pinned or self._idle.pop()
            except IndexError:
                connection = self._connect()
            yield connection
        except psycopg.Error as error:
            if connection is not None and connection.broken:
                self.close()  # the others went with it
            raise StorageError(f"{self} cannot be used: {' '.join(str(error).split())}") from error
        finally:
            if connection is not None and pinned is None:
                status = connection.pgconn.transaction_status
                if status == psycopg.pq.TransactionStatus.IDLE and len(self._idle) < _MAX_IDLE:
                    self._idle.append(connection)
                else:
                    connection.close()

    @contextmanager
    def one_connection(self) -> Iterator[Connection]:
        """Lend a connection, and give this thread no other meanwhile, even if it breaks."""
        with self.connection() as connection:
            self._pinned.connection = connection
            try:
                yield connection
            finally:
                self._pinned.connection = None

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.connection() as connection, connection.transaction():
            yield connection

    def rows(self, sql: str, parameters: Parameters = ()) -> list[tuple[Any, ...]]:
        """Run a statement that does no harm if it runs twice, as after a restart of the server."""
        connection = None
        try:
            with self.connection() as connection:
                return connection.rows(sql, parameters)
        except StorageError:
            if connection is None or not connection.broken:
                raise
        with self.connection() as connection:
            return connection.rows(sql, parameters)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Keep out, however long that takes, every other process that wants this lock."""
        with self.connection() as connection:
            try:
                connection.execute("SET lock_timeout = 0")
                connection.rows("SELECT pg_advisory_lock(hashtextextended(%s, 0))", [name])
                yield
                connection.execute("SELECT 1")  # raises if the lock was lost on the way
            finally:
                connection.close()

    def wait_for_lock(self, name: str, patience: float) -> bool:
        """Wait until nobody holds a `lock`, for at most so many seconds. True if somebody did."""
        is_free = "SELECT pg_try_advisory_xact_lock_shared(hashtextextended(%s, 0))"
        deadline, waited = time.monotonic() + patience, False
        while not self.rows(is_free, [name])[0][0] and time.monotonic() < deadline:
            waited = True
            time.sleep(0.02)
        return waited

    def syncs(self) -> bool:
        return self.rows("SELECT current_setting('fsync')") != [("off",)]

    def _connect(self) -> Connection:
        connection = Connection.connect(autocommit=True, **self._options)
        try:
            connection.execute(_SESSION.encode())
            migrate(connection)
            [(connection.epoch,)] = connection.rows(_EPOCH)
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        """Close the connections that are not lent. It can still be used."""
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()
