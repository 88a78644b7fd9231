"""The calls that were recorded at a model's request, until their results are sent back."""

import os
import weakref
from collections.abc import Callable, Collection
from contextvars import ContextVar
from itertools import count
from typing import Any

from msgspec import UNSET, Struct

from otel_witness import process
from otel_witness.interrupts import ignoring
from otel_witness.locks import atomically
from otel_witness.recording.conversations import Conversation, Origin, SentResult
from otel_witness.recording.events import Call, Request, next_order
from otel_witness.recording.recent import remember

MAX_WAITING, MAX_FORCED, MAX_BYTES = 4096, 512, 32 << 20
"""Past these, the oldest is given up. Forced calls seldom get a result, so they are kept apart."""
_TURNS_KEPT = 16
_MAX_SHARED = 256
"""So many of the newest calls can be taken by another process. Each costs an empty file."""

_turns = count(1)
_TURNS_HERE: ContextVar[tuple[int, ...]] = ContextVar("otel_witness_turns", default=())


def begin_turn() -> int:
    """Number a request to a model, and note that this task made it."""
    turn = next(_turns)
    _TURNS_HERE.set((*_TURNS_HERE.get()[1 - _TURNS_KEPT :], turn))
    return turn


class Token:
    """An empty file, which only one of the processes that know its path can remove."""

    def __init__(self) -> None:
        import tempfile

        folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        descriptor, self.path = tempfile.mkstemp(prefix="otel-witness-", dir=folder)
        os.close(descriptor)
        weakref.finalize(self, _remove_own, self.path, os.getpid()).atexit = False

    def is_free(self) -> bool:
        return os.path.exists(self.path)

    def take(self) -> bool:
        with ignoring(OSError):
            os.unlink(self.path)
            return True
        return False


def _remove_own(path: str, maker: int) -> None:
    if os.getpid() == maker:
        with ignoring(OSError):
            os.unlink(path)


class Waiting(Struct, eq=False):
    call: Call
    turn: int
    arguments: Any
    """As the model gave them."""
    origin: Origin
    is_forced: bool = False
    size: int = 0
    keys: tuple[tuple[str, str | None], ...] = ()
    request: Request | None = None
    """Set if the call has no decision yet, because a `step` is expected to make one."""
    is_taken: bool = False
    """Something in this process has taken on recording its outcome."""
    token: Token | None = None
    """Set once other processes know the call. The one that takes it records the outcome."""
    is_inherited: bool = False
    results_due: int = 0
    """How many more results may be its own, once one has fitted it and others equally well."""
    as_judged: Call | None = None
    """A copy of the call through which tallies count those results."""

    @property
    def is_here(self) -> bool:
        """Whether this task made the request."""
        return self.turn in _TURNS_HERE.get()

    def take(self) -> bool:
        """Return True to only one caller, of all the processes that know the call.

        The token is never given back, so no process waits for it, and none that is killed can
        cause a second outcome.
        """
        return atomically(self._take)

    def _take(self) -> bool:
        if self.is_taken or not (self.token is None or self.token.take()):
            return False
        if self.is_inherited:
            self.call.order = next_order()  # or the recorder would leave its end to the parent
        self.is_taken = True
        return True


class RequestedCalls:
    """Holds the waiting calls. Their ids need not be unique, and may be missing."""

    def __init__(self) -> None:
        self._by_age: tuple[dict[Waiting, None], dict[Waiting, None]] = {}, {}
        """The free calls, and the forced ones."""
        self.by_key: dict[tuple[str, str | None], dict[Waiting, None]] = {}
        self._bytes = 0
        self._asked: dict[int, None] = {}
        self._answered: dict[int, Origin] = {}
        """By a result's digest, the request whose call it last answered."""
        self.bypassed: set[str | None] = set()
        """The tools that the program has run without the `step` to which a request was left."""
        process.reset_on_fork(self)
        _instances.add(self)

    def _all(self) -> list[Waiting]:
        free, forced = self._by_age
        return [*forced, *free]

    def share(self, is_wanted: Callable[[Waiting], bool] = lambda _: True) -> list[Waiting]:
        """Let another process take the calls that it can name in a record, and return those."""
        return atomically(self._share, is_wanted)

    def _share(self, is_wanted: Callable[[Waiting], bool]) -> list[Waiting]:
        free = (one for one in self._all() if not one.is_taken and is_wanted(one))
        shared = [one for one in free if one.call.is_recorded or one.request][-_MAX_SHARED:]
        with ignoring(OSError):  # no folder can be written
            for waiting in shared:
                waiting.token = waiting.token or Token()
        return [waiting for waiting in shared if waiting.token]

    def shared_tokens(self) -> set[str]:
        """Return the paths of the tokens that are known here. Drop what another has taken since."""
        shared = [(one, one.token) for one in atomically(self._all) if one.token]
        for waiting, token in shared:
            if waiting.is_inherited and not token.is_free():
                self.discard(waiting)
        return {token.path for _, token in shared}

    def discard(self, waiting: Waiting) -> None:
        atomically(lambda: waiting in self._by_age[waiting.is_forced] and self._remove(waiting))

    def reset(self) -> None:
        for waiting in self._all():
            waiting.is_inherited = True
            if waiting.is_taken or waiting.token is None:
                self._remove(waiting)

    def __bool__(self) -> bool:
        return bool(self.by_key)

    def has(self, call_id: str) -> bool:
        return ("id", call_id) in self.by_key

    def was_asked(self, call_id: str, tool: str, arguments: Any) -> bool:
        """Return whether this very call has waited here lately, even if it no longer does."""
        return hash((call_id, tool, repr(arguments))) in self._asked

    def add(self, waiting: Waiting) -> list[Waiting]:
        """Keep a call, and return those that there is no more room for."""
        call = waiting.call
        waiting.size = len(call.recorded if waiting.request is None else repr(waiting.arguments))
        waiting.keys = (("tool", call.name), *([("id", call.call_id)] if call.call_id else []))
        return atomically(self._add, waiting)

    def _add(self, waiting: Waiting) -> list[Waiting]:
        free, forced = self._by_age
        self._by_age[waiting.is_forced][waiting] = None
        self._bytes += waiting.size
        call = waiting.call
        remember(self._asked, hash((call.call_id, call.name, repr(waiting.arguments))), None)
        for key in waiting.keys:
            self.by_key.setdefault(key, {})[waiting] = None
        dropped = []
        for pool, limit in (forced, MAX_FORCED), (free, MAX_WAITING):
            while pool and (oldest := next(iter(pool))).request and oldest.call.run_has_ended:
                self._remove(oldest)
            while len(pool) > limit or (self._bytes > MAX_BYTES and len(pool) > 1):
                dropped.append(self._remove(next(iter(pool))))
        return dropped

    def _remove(self, waiting: Waiting) -> Waiting:
        self._by_age[waiting.is_forced].pop(waiting, None)
        self._bytes -= waiting.size
        for key in waiting.keys:
            same = self.by_key.get(key, {})
            same.pop(waiting, None)
            if not same:
                self.by_key.pop(key, None)
        return waiting

    def take_all(self) -> list[Waiting]:
        return atomically(lambda: [self._remove(w) for w in self._all()])

    def answer(
        self, sent: SentResult, conversation: Conversation, turns: Collection[int] | None
    ) -> list[Waiting]:
        """Return the call that a result is for, or all those that it fits equally well.

        Those go on waiting until there has been a result for each, so that tallies miss none.
        """
        return atomically(self._answer, sent, conversation, turns)

    def _answer(
        self, sent: SentResult, conversation: Conversation, turns: Collection[int] | None
    ) -> list[Waiting]:
        key = ("id", sent.call_id) if self.has(sent.call_id) else ("tool", sent.tool)
        same_key = list(self.by_key.get(key, ()))
        ranks = {
            waiting: rank
            for waiting in same_key
            if (turns is None or waiting.turn in turns)
            and (rank := self._rank(waiting, sent, conversation, is_alone=len(same_key) == 1))
        }
        if not ranks:
            return []
        highest = max(ranks.values())
        best = [waiting for waiting, rank in ranks.items() if rank == highest]
        if all(one.turn == best[0].turn and not one.results_due for one in best):
            del best[1:]  # the results of one reply's calls come in their order
        remember(self._answered, sent.digest, best[0].origin)
        unanswered = sum(not waiting.results_due for waiting in best)
        for waiting in best:
            waiting.results_due = (waiting.results_due or unanswered) - 1
            if not waiting.results_due or waiting.request is not None:
                self._remove(waiting)
        return best

    def _rank(
        self, waiting: Waiting, sent: SentResult, conversation: Conversation, *, is_alone: bool
    ) -> tuple[int, bool, bool] | None:
        """Return how well a result fits a call, or None if it is not that call's."""
        call, origin = waiting.call, waiting.origin
        by_id = bool(sent.call_id and call.call_id)
        if by_id and sent.call_id != call.call_id:
            return None
        if conversation.is_anothers(origin) or origin.had(sent):
            return None
        reach, is_here = conversation.reach(origin), waiting.is_here
        earlier = self._answered.get(sent.digest)
        if earlier is not None and reach < max(conversation.reach(earlier), 0):
            return None  # it is sent again, as in a retry
        same_owner = origin.owner == conversation.origin.owner
        if reach < 0 and not (by_id or is_here or (same_owner and any(origin.owner))):
            return None
        if sent.arguments is not UNSET and waiting.arguments != sent.arguments:
            is_edited = by_id and is_alone and is_here and reach >= 0 and sent.tool == call.name
            if not is_edited or earlier is not None:
                return None
        return reach, same_owner, is_here

    def fulfil(self, call: Call, fits: Callable[[Call, bool], bool]) -> Waiting | None:
        """Take the request that `call` carries out. `fits` is told if this task was given it."""
        if ("tool", call.name) not in self.by_key:
            return None

        def takes(waiting: Waiting, is_here: bool) -> bool:
            is_open = not waiting.is_taken and waiting.call.requested
            return is_open and fits(waiting.call, is_here) and waiting.take()

        has_id = call.call_id and self.has(call.call_id)
        return atomically(
            self._best, ("id", call.call_id) if has_id else ("tool", call.name), takes
        )

    def _best(
        self, key: tuple[str, str | None], fits: Callable[[Waiting, bool], bool]
    ) -> Waiting | None:
        """Return the first call that fits in this task's latest turn that has one, else any."""
        candidates, here = list(self.by_key.get(key, ())), _TURNS_HERE.get()
        ours = sorted((one for one in candidates if one.turn in here), key=lambda one: -one.turn)
        return next((one for one in ours if fits(one, True)), None) or next(
            (one for one in candidates if fits(one, False)), None
        )


def _share_all() -> None:
    for calls in filter(None, list(_instances)):
        calls.share()


_instances: "weakref.WeakSet[RequestedCalls]" = weakref.WeakSet()
process.on_fork(lambda: None, before=_share_all)
