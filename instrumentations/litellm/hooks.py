"""Reads LiteLLM's replies as the program gets them, whichever provider or SDK it has asked.

Only the outermost function reads. A refusal from further in would be retried, or sent to a
fallback model, as if the provider had failed.
"""

import inspect
from collections.abc import Awaitable
from functools import partial
from importlib import import_module
from typing import Any

import litellm

from otel_witness.sources.frameworks.hooks import Hook, Hooks, Steps
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.models.calls import give_up_all
from otel_witness.sources.models.chat_completions import ChatCompletions
from otel_witness.sources.models.data import mapping
from otel_witness.sources.models.exchange import Exchange, begin
from otel_witness.sources.models.messages import Messages
from otel_witness.sources.models.model_call import SOURCE
from otel_witness.sources.models.responses import Responses
from otel_witness.sources.models.wire import Reader

from . import streams

__all__ = ["SOURCE", "install"]

_SENT = "tools", "tool_choice", "functions", "function_call", "system", "instructions"
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "bedrock_converse": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
} | {name: name for name in ("anthropic", "cohere", "deepseek", "groq", "openai", "perplexity")}
"""The conventions' names for LiteLLM's."""


def install(hooks: Hooks) -> None:
    _add(hooks, "litellm.main", "completion", _completion)
    _add(hooks, "litellm.responses.main", "responses", _responses)
    hooks.extra("Anthropic's Messages", _install_messages)
    hooks.extra(
        "Router", lambda part: part.when_imported("litellm.router", partial(_install_router, part))
    )
    hooks.on_undo(streams.undo)
    hooks.on_undo(give_up_all)


def _add(hooks: Hooks, home: str, name: str, hook: Hook) -> None:
    """Hook a function and its async form under each of their names, which pickle wants to agree."""
    for one in name, f"a{name}":
        _add_one(hooks, one, hook, home, "litellm")


def _add_one(hooks: Hooks, name: str, hook: Hook, *homes: str) -> None:
    hooked: dict[object, object] = {}
    holders = dict.fromkeys([getattr(import_module(homes[-1]), name).__module__, *homes])
    for module in map(import_module, holders):
        if (function := getattr(module, name, None)) in hooked:
            hooks.set(module, name, hooked[function])
        elif function is not None:  # another library's wrapper names that library's module
            hooks.add(module, name, hook, admits=True)
            hooked[function] = getattr(module, name)


def _install_messages(hooks: Hooks) -> None:
    home = "litellm.anthropic_interface"
    for name in "create", "acreate":
        _add_one(hooks, name, _messages, f"{home}.messages", home)
    _add_one(hooks, "anthropic_messages", _messages, "litellm")  # which a Router calls


def _install_router(hooks: Hooks, module: Any) -> None:
    for name in "completion", "acompletion":
        hooks.add(module.Router, name, _routed, admits=True)
        if name not in vars(module.Router):  # its metaclass has passed the hook to another class
            hooks.on_undo(partial(delattr, module.Router, name))


def _routed(original: Original) -> Steps:
    """Record a routed completion as a model call.

    The method may declare no parameters. They are `self`, `model` and `messages`.
    """
    given = dict(zip(("model", "messages"), original.args[1:], strict=False))
    given = {name: original.kwargs.get(name) for name in ("model", "messages")} | given
    return (yield from _ask(original, ChatCompletions, given, is_routed=True))


def _completion(original: Original, messages: Any, model: Any = None) -> Steps:
    given = {"model": model, "messages": messages}
    return (yield from _ask(original, ChatCompletions, given))


def _responses(original: Original, input: Any, model: Any = None) -> Steps:
    return (yield from _ask(original, Responses, {"model": model, "input": input}))


def _messages(original: Original, messages: Any, model: Any = None) -> Steps:
    return (yield from _ask(original, Messages, {"model": model, "messages": messages}))


def _provider(model: str, options: dict[str, Any]) -> str | None:
    """Return who serves a model. At an address of the program's, `openai` is only a format."""
    listed = litellm.model_cost.get(model, {}).get("litellm_provider")
    name = options.get("custom_llm_provider") or (model.split("/")[0] if "/" in model else listed)
    is_elsewhere = options.get("api_base") or options.get("base_url") or litellm.api_base
    return None if is_elsewhere and name in ("openai", "anthropic") else _PROVIDERS.get(name)


def _ask(original: Original, reader: type[Reader], given: Any, is_routed: bool = False) -> Steps:
    given |= {name: original.kwargs.get(name) for name in _SENT}
    provider = None if is_routed else _provider(str(given["model"]), original.kwargs)
    if (exchange := begin(reader, given, provider=provider)) is None:
        return (yield original())
    with exchange.calling():
        reply = yield original()
    if inspect.isawaitable(reply):  # LiteLLM's own `completion(acompletion=True)`
        if reader is Messages:
            return _read_later(reply, exchange)
        exchange.sent.discard()
        return reply
    if _is_from_cache(reply):
        exchange.sent.discard()
    if streams.is_stream(reply):
        return streams.watch(reply, exchange)
    exchange.read(reply)
    yield exchange.admit_for(original)
    return reply


def _is_from_cache(reply: Any) -> bool:
    is_replayed = getattr(reply, "custom_llm_provider", None) == "cached_response"
    return is_replayed or mapping(getattr(reply, "_hidden_params", None)).get("cache_hit") is True


async def _read_later(pending: Awaitable[Any], exchange: Exchange) -> Any:
    """Read the reply of a plain `create` that has returned a coroutine."""
    with exchange.calling():
        reply = await pending
    if streams.is_stream(reply):
        return streams.watch(reply, exchange)
    exchange.read(reply)
    await exchange.admit_async()
    return reply
