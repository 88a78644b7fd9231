"""An audit trail for AI agents that a stranger can verify.

Each name is imported when it is first used, so importing the package costs next to nothing.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from otel_witness.audit.handoffs.bind import bind as bind
    from otel_witness.audit.handover.export import export as export
    from otel_witness.audit.handover.prove import prove as prove
    from otel_witness.audit.handover.report import report as report
    from otel_witness.audit.query import read_records as read_records
    from otel_witness.audit.verifier import verify as verify
    from otel_witness.errors import GuardrailViolation as GuardrailViolation
    from otel_witness.errors import WitnessError as WitnessError
    from otel_witness.guard.approval import Approval as Approval
    from otel_witness.guard.openai_judge import OpenAIJudge as OpenAIJudge
    from otel_witness.instrumentations.switch import instrument as instrument
    from otel_witness.instrumentations.switch import uninstrument as uninstrument
    from otel_witness.live.guard_tool import guard_tool as guard_tool
    from otel_witness.live.manual import agent_run as agent_run
    from otel_witness.live.manual import record_decision as record_decision
    from otel_witness.live.manual import step as step
    from otel_witness.live.manual import tool_call as tool_call
    from otel_witness.spans.exporter import WitnessSpanExporter as WitnessSpanExporter
    from otel_witness.spans.processor import WitnessSpanProcessor as WitnessSpanProcessor
    from otel_witness.upkeep.forget import forget as forget
    from otel_witness.upkeep.rotate import revoke as revoke
    from otel_witness.upkeep.rotate import rotate as rotate
    from otel_witness.witness.client import submit as submit

_MODULES = {
    "Approval": "guard.approval",
    "GuardrailViolation": "errors",
    "OpenAIJudge": "guard.openai_judge",
    "WitnessError": "errors",
    "WitnessSpanExporter": "spans.exporter",
    "WitnessSpanProcessor": "spans.processor",
    "agent_run": "live.manual",
    "bind": "audit.handoffs.bind",
    "export": "audit.handover.export",
    "forget": "upkeep.forget",
    "guard_tool": "live.guard_tool",
    "instrument": "instrumentations.switch",
    "prove": "audit.handover.prove",
    "read_records": "audit.query",
    "record_decision": "live.manual",
    "report": "audit.handover.report",
    "revoke": "upkeep.rotate",
    "rotate": "upkeep.rotate",
    "step": "live.manual",
    "submit": "witness.client",
    "tool_call": "live.manual",
    "uninstrument": "instrumentations.switch",
    "verify": "audit.verifier",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        found = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return found

    def __dir__():
        return __all__
