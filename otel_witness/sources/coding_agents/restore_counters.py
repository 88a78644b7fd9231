"""Brings a guard up to date with calls that another process judged. It writes nothing."""

from typing import cast

from msgspec import UNSET

from otel_witness.guard.assessment import Assessment, is_put_off
from otel_witness.guard.enforcer import Guard
from otel_witness.guard.judgement import Judgement
from otel_witness.guard.rule_engine import RuleEngine
from otel_witness.guard.values import freeze, without_markers
from otel_witness.query.records import Row
from otel_witness.recording.events import Call
from otel_witness.records.schema import Event
from otel_witness.runtime import Runtime

_RESULT_NAMES = frozenset({"result", "result_text"})


def remember(runtime: Runtime, call: Call, row: Row) -> None:
    """Give it a call's decision, evaluations, approval and outcome, in the journal's order.

    Tallies that outlive a run are left alone: the process that judged the call has counted it.
    """
    engine, record = cast(RuleEngine, cast(Guard, runtime.guard).engine), row.record
    if record.event == Event.PRE_TOOL_USE:
        stored = row.payload_to_judge.get("arguments", UNSET)
        snapshot = None if stored is UNSET else freeze(without_markers(stored))
        assessment = engine.assess(call, snapshot)
        call.judgement = Judgement(engine, None, snapshot, snapshot, assessment=assessment)
        return
    state: Judgement | None = call.judgement
    if state is None or state.assessment is None:
        return
    assessment = state.assessment
    if record.event == Event.POST_TOOL_USE:
        ran = state.refusal is None if state.asked else call.outcome != "denied"
        if ran:
            _let_through(engine, assessment)
            kept = runtime.settings.record_content and runtime.settings.record_output
            if row.payload is None or not kept:
                _lose_results(assessment)
        payload = row.payload_to_judge
        call.result, call.error = without_markers([payload.get("result"), payload.get("error")])
        engine.finish(call, assessment, ran=ran)
        call.judgement = call.error = None
    elif state.engine is not None and record.policy == state.engine.rules.digest:
        if record.event == Event.EVALUATION and record.verdict != "ask":
            assessment.findings = [one for one in assessment.findings if not is_put_off(one)]
        state.asked, state.written = bool(record.enforced), state.all_findings()
        if not state.asked:
            return
        if record.verdict in ("block", "denied"):
            reasons = "; ".join(str(one) for one in state.written if one.verdict == "block")
            state.refusal = reasons or "it has already been refused"
            engine.withdraw(assessment)
        else:
            _let_through(engine, assessment)
        if record.verdict == "approved":
            state.approved = {finding.name for finding in state.written}, call.input


def _let_through(engine: RuleEngine, assessment: Assessment) -> None:
    """Count a call that was let through, and mark as lost each tally that now fails for it.

    Its arguments no longer give that sum, so rules that read it must block.
    """
    engine.reinstate(assessment)
    failed = {finding.name for finding in assessment.findings if finding.evaluator == "tally"}
    for tally in assessment.plan.before:
        if tally.name in failed:
            assessment.history.lose(tally.key)


def _lose_results(assessment: Assessment) -> None:
    for tally in assessment.plan.after:
        if _RESULT_NAMES & (tally.when.names | (tally.add.names if tally.add else frozenset())):
            assessment.history.lose(tally.key)
