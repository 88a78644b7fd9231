"""Has an RFC 3161 authority stamp each journal's newest checkpoint, and keeps its responses."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

import msgspec

from otel_witness.errors import EvidenceError, StorageError
from otel_witness.home import StrPath
from otel_witness.interrupts import pass_interruption
from otel_witness.log import timestamps
from otel_witness.log.layout import JournalDir
from otel_witness.log.own import journals_at
from otel_witness.log.reader import LogReader
from otel_witness.log.stores import find_store
from otel_witness.settings import http_url
from otel_witness.tlog import timestamp
from otel_witness.witness.client import TIMEOUT
from otel_witness.witness.http import Unavailable, fetch


class Stamped(msgspec.Struct):
    """What came of asking for one journal's timestamp."""

    journal: str
    size: int = 0
    time: datetime | None = None
    """The time that the authority states. Only `verify --tsa` checks its signature."""
    problem: str | None = None
    worth_retrying: bool = False
    retry_after: float = 0


def stamp_journals(
    url: str, path: StrPath | None = None, *, timeout: float = TIMEOUT
) -> list[Stamped]:
    """Get a timestamp for each journal at `path`, or else the home's. It needs no private key."""
    authority, found = Authority(url), list[Stamped]()
    for journal in journals_at(path, find_store()):
        if found and found[-1].worth_retrying:
            found.append(msgspec.structs.replace(found[-1], journal=journal.name, size=0))
        else:
            found += authority.start([journal], timeout)()
    return found


class Authority:
    def __init__(self, url: str) -> None:
        """Prepare to ask `url`. Raises UsageError if it is wrong, or the extra is missing."""
        self.url = http_url(url, "timestamp")
        timestamp.load_libraries()  # now: a thread that imports during a fork hangs the child

    def start(
        self, journals: list[JournalDir], seconds: float, *, only_new: bool = False
    ) -> Callable[[], list[Stamped]]:
        """Begin asking on a thread, and return a function that waits for what `seconds` allow.

        `only_new` leaves the authority alone if a journal's checkpoint has a timestamp already.
        """
        deadline, done = time.monotonic() + seconds, list[Stamped]()

        def ask(until: float) -> None:
            for journal in journals:
                done.append(self._stamp(journal, until, only_new))
                if done[-1].worth_retrying:
                    return

        def wait() -> list[Stamped]:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))
            found = done[:]
            if not found or not (last := found[-1]).worth_retrying:
                last = Stamped("", problem="it did not answer in time", worth_retrying=True)
            rest = journals[len(found) :]
            return found + [msgspec.structs.replace(last, journal=j.name, size=0) for j in rest]

        thread = threading.Thread(None, ask, "otel-witness", (deadline,), daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # Python 3.12 starts no thread at exit
            pass_interruption(error)
            ask(deadline - seconds / 2)  # the rest is the witnesses'
        return wait

    def _stamp(self, journal: JournalDir, deadline: float, only_new: bool) -> Stamped:
        result = Stamped(journal.name)
        try:
            signed = LogReader.of(journal).checkpoint().without_cosignatures()
            result.size, message = signed.checkpoint.size, bytes(signed.note)
            with suppress(EvidenceError):
                newest = LogReader.of(journal).timestamps().newest() if only_new else None
                if newest and newest.message == message:
                    result.time = timestamp.stated_time(newest.response, message)
                    return result
            response = self._request(message, deadline)
            kept = timestamps.keep(journal, signed, response, int(time.time()))
            result.time = timestamp.stated_time(kept, message)
        except Unavailable as error:
            result.problem, result.retry_after = str(error), error.retry_after
            result.worth_retrying = True
        except (EvidenceError, OSError, StorageError) as error:
            pass_interruption(error)
            result.problem = f"the journal's files cannot be used: {error}"
        return result

    def _request(self, message: bytes, deadline: float) -> bytes:
        """Return a response for `message`, or raise Unavailable."""
        request, limit = timestamp.build_request(message), timestamp.MAX_RESPONSE_BYTES + 1
        answer = fetch(self.url, request, "application/timestamp-query", deadline, limit)
        if answer.status not in (200, 201):
            raise answer.as_error()
        try:
            timestamp.stated_time(answer.body, message)
        except EvidenceError as error:
            raise Unavailable(f"its answer is not a timestamp: {error}") from None
        return answer.body
