"""Reads the replies of Converse and ConverseStream."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from botocore.client import BaseClient
from botocore.eventstream import EventStream

from otel_witness.sources.frameworks.hooks import Hooks, Steps
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.models.calls import give_up_all
from otel_witness.sources.models.converse import Converse
from otel_witness.sources.models.exchange import Exchange, begin
from otel_witness.sources.models.model_call import SOURCE

__all__ = ["SOURCE", "install"]

_exchanges: WeakKeyDictionary[Any, Exchange] = WeakKeyDictionary()
"""By stream, so that a stream stays botocore's own object."""


def install(hooks: Hooks) -> None:
    hooks.add(BaseClient, "_make_api_call", _api_call, admits=True)
    hooks.add(EventStream, "__iter__", partial(_iterate, Exchange.watch), admits=True)
    hooks.extra("closing a stream", lambda part: part.add(EventStream, "close", _close))
    if find_spec("aiobotocore") is not None:
        hooks.when_imported("aiobotocore.client", partial(_install_async, hooks))
    hooks.on_undo(give_up_all)


def _install_async(hooks: Hooks, module: Any) -> None:
    from aiobotocore.eventstream import AioEventStream

    hooks.add(module.AioBaseClient, "_make_api_call", _api_call, admits=True)
    hooks.add(AioEventStream, "__anext__", partial(_iterate, Exchange.watch_async), admits=True)


def _api_call(original: Original, self: Any, operation_name: str, api_params: Any) -> Steps:
    is_chat = (
        operation_name in ("Converse", "ConverseStream")
        and self.meta.service_model.service_name == "bedrock-runtime"
    )
    exchange = is_chat and begin(Converse, api_params, api_params.get("modelId"), "aws.bedrock")
    if not exchange:
        return (yield original())
    with exchange.calling():
        response = yield original()
    if "stream" in response:
        _exchanges[response["stream"]] = exchange
    else:
        exchange.read(response)
        yield exchange.admit_for(original)
    return response


def _close(original: Original, self: Any) -> Any:
    if (exchange := _exchanges.get(self)) is not None:
        exchange.stop()
    return original()


def _iterate(watch: Callable[..., Any], original: Original, self: Any) -> Any:
    exchange = _exchanges.get(self)
    return original() if exchange is None else watch(exchange, original(), lambda one: [one])
