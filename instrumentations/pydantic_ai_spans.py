"""The fallback for a pydantic-ai that cannot be hooked: its own spans, which are off by default."""

import logging

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from otel_witness.live import auto

_log = logging.getLogger("otel_witness")


def switch_on() -> None:
    """The spans carry content for the vault, so they go to a provider that exports nothing.

    A program that switches them on itself, before or after, has its own way.
    """
    try:
        from pydantic_ai import Agent
        from pydantic_ai.models.instrumented import InstrumentationSettings

        if not getattr(Agent, "_instrument_default", False):
            Agent.instrument_all(InstrumentationSettings(tracer_provider=_private_provider()))
    except Exception as error:
        _log.warning("otel-witness cannot switch on the spans of pydantic-ai either: %r", error)


def _private_provider() -> TracerProvider:
    resource = getattr(trace.get_tracer_provider(), "resource", None)
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(auto.processor())
    return provider
