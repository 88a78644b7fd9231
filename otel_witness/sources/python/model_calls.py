"""The handle through which a hook reports one request to a model.

    with ModelRequest(SOURCE, model, provider, prompt=partial(read, list(history))) as request:
        reply = ask_the_model()
        request.answered(output, usage=..., response_id=...)

A framework with separate callbacks uses `start` and `end`. Nothing here raises.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from otel_witness.recording.events import Message, ModelCall, Prompt, Request
from otel_witness.recording.messages import requests_in
from otel_witness.recording.model_calls import counted as counted
from otel_witness.sources.python.handle import Handle
from otel_witness.sources.python.source import Source


class ModelRequest(Handle):
    """It never becomes the current activity, and makes no span."""

    __slots__ = ()
    activity: ModelCall

    def __init__(
        self,
        source: Source,
        model: str | None,
        provider: str | None = None,
        *,
        prompt: Callable[[], Prompt] | None = None,
        parent: Handle | None = None,
    ) -> None:
        self._set_up(source)
        self.activity = ModelCall(
            name=_text(model),
            provider=_text(provider),
            prompt=prompt,
            parent=parent.activity if parent else None,
            hooked=True,
            described_by=source.describes,
        )

    def _start(self) -> None:
        self._find_place()
        self._join_spans()
        self._owns = True
        self._runtime.calls.models.begin(self.activity)

    def answered(
        self,
        output: Sequence[Message],
        *,
        usage: Mapping[str, Any] = {},
        model: Any = None,
        response_id: Any = None,
        finish_reason: Any = None,
        requests: list[Request] | None = None,
    ) -> None:
        """Note the reply, and report its tool calls. Give `requests` if `output` misstates them."""
        call = self.activity
        call.output, call.response_model = output, _text(model)
        call.response_id, call.finish_reason = _text(response_id), _text(finish_reason)
        call.usage = counted(usage)
        self.safely(lambda: self.asked(requests_in(output) if requests is None else requests))

    def asked(self, requests: list[Request]) -> None:
        """Report tool calls before they run. A stream gives the same objects again, with more."""
        if requests:
            self.safely(self._runtime.calls.models.ask, self.activity, requests)

    def __enter__(self) -> Self:
        return self.start()

    async def __aenter__(self) -> Self:
        return self.start()


def _text(value: Any) -> str | None:
    return (str.__str__(value) or None) if isinstance(value, str) else None
