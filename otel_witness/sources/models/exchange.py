"""Follows one request to a model and its reply, and judges the reply's calls as they are read.

A call is recorded and judged before the program has it, unless `owners` leaves it to another.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from otel_witness.errors import GuardrailViolation
from otel_witness.sources.frameworks.hooks import refuse_if_guarded, setting
from otel_witness.sources.frameworks.model_methods import sent_in
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.models.calls import ModelsCall
from otel_witness.sources.models.data import Data, mapping, plain
from otel_witness.sources.models.framing import END
from otel_witness.sources.models.model_call import SentRequest
from otel_witness.sources.models.owners import owner_around
from otel_witness.sources.models.turn import Pending, Turn
from otel_witness.sources.models.wire import Reader
from otel_witness.sources.python.handle import active_runtime, safely

_OUTER: ContextVar["Exchange | None"] = ContextVar("otel_witness_exchange", default=None)
"""The exchange of a library that calls another SDK, as LiteLLM calls `openai`."""

Events = Callable[[Any], list[Any]]
"""Returns the chunks, as plain data, in one item of a stream."""


def begin(
    reader: type[Reader], request: Any, model: Any = None, provider: str | None = None
) -> "Exchange | None":
    """Record the results in a request. Returns None if its reply is another hook's to read."""
    if (outer := _OUTER.get()) is not None and outer.is_calling:
        return None
    return Exchange(reader(), mapping(safely(plain, request)), model, provider)


class Exchange:
    """Give it the reply with `read` or `read_chunk`, and `admit` before the program gets that."""

    def __init__(self, reader: Reader, request: Data, model: Any, provider: str | None) -> None:
        here = ModelsCall.locate()
        self._reader, self._owner, of_span = reader, owner_around(here.parent), here.trace_id
        self._refusal: GuardrailViolation | None = None
        self.is_calling = False
        self._turn = Turn(reader, request, here, self._owner)
        self.sent = SentRequest(reader, request, model or request.get("model"), provider, here)
        self.sent.activity.trace_id = of_span or here.trace_id  # by which it is merged with a span
        sent_in(self.sent.activity.trace_id)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Send the request in this block. What is asked of any SDK in it is this same request."""
        self.is_calling = True
        try:
            with setting(_OUTER, self):
                yield
        except (StopIteration, StopAsyncIteration):
            raise
        except BaseException as error:
            self.stop(error)
            raise
        finally:
            self.is_calling = False  # for the tasks that the block has started

    @property
    def is_due(self) -> bool:
        """Whether `admit` has anything to do."""
        return bool(self._reader.found) or self._refusal is not None

    def read(self, reply: Any) -> None:
        self._safely(lambda: self._read(plain(reply)))
        self.finish()

    def _read(self, reply: Any) -> None:
        if not isinstance(reply, dict | list | str | int | float | None):
            raise TypeError(f"a reply is a {type(reply).__name__}, which we cannot read")
        self._reader.read(mapping(reply))

    def read_chunk(self, item: Any, events: Events) -> None:
        try:
            for event in events(item):
                if event is END:
                    self.finish()
                elif isinstance(event, dict):
                    self._reader.read_chunk(event)
        except Exception:
            self._fault()

    def finish(self) -> None:
        """Take note that the whole reply has been read."""
        self._safely(self._reader.finish)
        safely(self.sent.complete)

    def stop(self, error: BaseException | None = None) -> None:
        """Take note that no more of the reply will be read. A refusal is no failure of it."""
        safely(
            self.sent.stop, None if isinstance(error, GeneratorExit | GuardrailViolation) else error
        )

    def _safely(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception:
            self._fault()

    def _fault(self) -> None:
        """Write a gap. A reply that we cannot read may hold any call, so rules refuse it."""
        active_runtime().report_fault()
        try:
            if not self._owner.is_framework:
                refuse_if_guarded()
        except GuardrailViolation as refusal:
            self._refusal = refusal

    def admit(self) -> None:
        """Record and judge what has been found, and raise GuardrailViolation for a refused call."""
        pending = self._take()
        try:
            for call, _ in pending:
                call.start().admit()
        except BaseException as error:
            self._withhold(pending, error)
            raise
        self._release(pending)

    async def admit_async(self) -> None:
        pending = self._take()
        try:
            for call, _ in pending:
                await call.start().admit_async()
        except BaseException as error:
            self._withhold(pending, error)
            raise
        self._release(pending)

    def admit_for(self, original: Original) -> Any:
        """Admit in a hook that serves functions of both kinds, and yields this."""
        return self.admit_async() if original.is_async else self.admit()

    def _take(self) -> Pending:
        """Record the provider's own calls, and return those that the program is asked to make."""
        pending: Pending = []
        found, self._reader.found = self._reader.found, []
        if self._refusal is None:
            self._safely(lambda: self._turn.sort(found, self.sent, pending))
        if self._refusal is not None:
            self.stop()
            raise self._refusal
        return pending

    def _withhold(self, pending: Pending, error: BaseException) -> None:
        if isinstance(error, GuardrailViolation):
            self._refusal = error
        for call, _ in pending:
            call.withhold(error)
        self.stop()

    @staticmethod
    def _release(pending: Pending) -> None:
        for call, waiting in pending:
            safely(call.wait, waiting)

    def watch(self, stream: Any, events: Events, last: Any = None) -> Iterator[Any]:
        """Pass on a stream's items unchanged. `last` is read after them, to flush `events`."""
        try:
            for item in stream:
                self.read_chunk(item, events)
                if self.is_due:
                    self.admit()
                yield item
            if last is not None:
                self.read_chunk(last, events)
            self.finish()
            self.admit()
        except BaseException as error:
            self.stop(error)
            raise
        finally:
            if hasattr(stream, "close"):
                stream.close()

    async def watch_async(
        self, stream: Any, events: Events, last: Any = None
    ) -> AsyncIterator[Any]:
        try:
            async for item in stream:
                self.read_chunk(item, events)
                if self.is_due:
                    await self.admit_async()
                yield item
            if last is not None:
                self.read_chunk(last, events)
            self.finish()
            await self.admit_async()
        except BaseException as error:
            self.stop(error)
            # On any other way out, the event loop closes it as before.
            if isinstance(error, GuardrailViolation) and hasattr(stream, "aclose"):
                await stream.aclose()
            raise
