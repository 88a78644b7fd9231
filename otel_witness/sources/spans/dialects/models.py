"""Reads a model's span by the GenAI conventions, and adds what other dialects find on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from otel_witness.recording import messages
from otel_witness.recording.events import Message, ModelCall, Prompt
from otel_witness.recording.model_calls import counted
from otel_witness.records.schema import clear_text
from otel_witness.sources.declarations.catalog import FRAMEWORKS
from otel_witness.sources.spans.dialects import names
from otel_witness.sources.spans.dialects.base import mappings, structured
from otel_witness.sources.spans.dialects.contents import read_messages
from otel_witness.sources.spans.view import Attributes, Span

OPERATIONS = ("chat", "generate_content", "text_completion")
MARKERS = (names.REQUEST_MODEL, names.INPUT_MESSAGES, names.OUTPUT_MESSAGES)

_USAGE = "gen_ai.usage."
_TOKENS = {
    "input_tokens": ("input_tokens", "prompt_tokens"),
    "output_tokens": ("output_tokens", "completion_tokens"),
    "cache_read_input_tokens": ("cache_read.input_tokens", "cache_read_input_tokens"),
    "cache_creation_input_tokens": (
        "cache_creation.input_tokens",
        "cache_write.input_tokens",
        "cache_creation_input_tokens",
        "cache_write_input_tokens",
    ),
    "reasoning_output_tokens": ("reasoning.output_tokens", "reasoning_tokens"),
}
_PROVIDERS = {
    **dict.fromkeys(("gemini", "google.generative-ai", "google_genai"), "gcp.gemini"),
    **dict.fromkeys(("vertex_ai", "vertexai", "google_vertexai"), "gcp.vertex_ai"),
    **dict.fromkeys(("aws", "amazon-bedrock", "amazon_bedrock"), "aws.bedrock"),
    **dict.fromkeys(("openai.chat", "openai.responses", "openai.completion"), "openai"),
    **{one.as_provider: None for one in FRAMEWORKS if one.as_provider},
    "anthropic.messages": "anthropic",
    "az.ai.openai": "azure.ai.openai",
    "az.ai.inference": "azure.ai.inference",
}
_NO_NAME = ("", "None", "unknown")


def is_model_call(span: Span) -> bool:
    """Return whether a span stands for a request to a model.

    A name such as `chat room` is not enough, without some attribute or event of GenAI's.
    """
    if operation := span.attributes.get(names.OPERATION):
        return operation in OPERATIONS
    if span.name.partition(" ")[0] not in OPERATIONS:
        return False
    has_event = any(name.startswith("gen_ai.") for name, _ in span.events)
    return has_event or any(key in span.attributes for key in MARKERS)


def fill(call: ModelCall, span: Span) -> None:
    said = dict(span.attributes)
    for name, attributes in span.events:
        if name == names.DETAILS_EVENT:
            said = {**attributes, **said}
    get = said.get
    reasons = structured(get(names.FINISH_REASONS))
    replies = structured(get(names.OUTPUT_MESSAGES))
    add_facts(
        call,
        model=get(names.REQUEST_MODEL),
        provider=get(names.PROVIDER) or get("gen_ai.system"),
        response_model=get(names.RESPONSE_MODEL),
        response_id=get(names.RESPONSE_ID),
        finish_reason=(reasons[0] if reasons and isinstance(reasons, list | tuple) else reasons)
        or next((one.get("finish_reason") for one in mappings(replies)), None),
        **{
            name: next((said[_USAGE + key] for key in keys if _USAGE + key in said), None)
            for name, keys in _TOKENS.items()
        },
    )
    call.agent = get(names.AGENT_NAME)
    call.prompt, call.output = partial(_prompt, said), read_messages(replies, "assistant")
    for name, key in ("messages", names.INPUT_MESSAGES), ("output", names.OUTPUT_MESSAGES):
        if type(text := get(key)) is str and len(text) == span.length_limit:
            call.cut += (name,)


def _prompt(said: Attributes) -> Prompt:
    system, tools = said.get(names.SYSTEM_INSTRUCTIONS), said.get(names.TOOL_DEFINITIONS)
    sent = read_messages(said.get(names.INPUT_MESSAGES), "user")
    return Prompt(sent, structured(system), structured(tools))


def add_facts(
    call: ModelCall,
    *,
    model: Any = None,
    provider: Any = None,
    response_model: Any = None,
    response_id: Any = None,
    finish_reason: Any = None,
    **usage: Any,
) -> None:
    """Fill in what is not known yet. What has the wrong type is passed over."""
    call.name = call.name or _name(model)
    call.response_model = call.response_model or _name(response_model)
    call.response_id = call.response_id or _name(response_id)
    call.finish_reason = call.finish_reason or _name(finish_reason)
    if call.provider is None and (given := _name(provider)):
        call.provider = _PROVIDERS.get(given.lower(), given.lower())
    call.usage = counted(usage) | call.usage


def _name(value: Any) -> str | None:
    return clear_text(value) if isinstance(value, str) and value not in _NO_NAME else None


def add_content(
    call: ModelCall, prompt: Callable[[], Prompt] | None, output: Sequence[Message]
) -> None:
    """Take from another account of a call whatever it has more of."""
    call.output = _fuller(call.output, output)
    if call.prompt is None or prompt is None:
        call.prompt = call.prompt or prompt
    else:
        call.prompt = partial(_fuller_prompt, call.prompt, prompt)


def _fuller(one: Sequence[Message], other: Sequence[Message]) -> Sequence[Message]:
    def size(some: Sequence[Message]) -> tuple[int, int]:
        kinds = [str(part.get("type")) for found in some for part in messages.parts_of(found)]
        return len(set(kinds) - {messages.UNPARSED}), len(kinds)

    return max(one, other, key=size)


def _fuller_prompt(first: Callable[[], Prompt], second: Callable[[], Prompt]) -> Prompt:
    one, other = first(), second()
    sent = _fuller(one.messages, other.messages)
    return Prompt(sent, one.system or other.system, one.tools or other.tools)


def without_content(call: ModelCall) -> dict[str, Any]:
    """Return attributes, free of content, that give the same journal lines as a call's span."""
    asked = [
        messages.tool_call(clear_text(request.call_id), clear_text(request.tool), None)
        for request in messages.requests_in(call.output)
    ]
    told = {
        names.OPERATION: OPERATIONS[0],
        names.AGENT_NAME: clear_text(call.agent),
        names.PROVIDER: call.provider,
        names.REQUEST_MODEL: call.name,
        names.RESPONSE_MODEL: call.response_model,
        names.RESPONSE_ID: call.response_id,
        names.FINISH_REASONS: call.finish_reason,
        names.OUTPUT_MESSAGES: [{"parts": asked}] if asked else None,
        names.OUTCOME: None if call.outcome == "ok" else call.outcome,
        **{_USAGE + _TOKENS[name][0]: count for name, count in call.usage.items()},
    }
    return {key: value for key, value in told.items() if value is not None}


def outline(call: ModelCall) -> dict[str, Any]:
    """Return attributes by which late spans can be matched to a call that is recorded."""
    asked = [messages.tool_call(clear_text(one), None, None) for one in call.sighting.call_ids]
    ids = {names.RECORDED_AS: call.sighting.id, names.OUTPUT_MESSAGES: [{"parts": asked}]}
    return without_content(call) | ids
