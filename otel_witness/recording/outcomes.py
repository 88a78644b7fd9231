"""Decides what an exception or a result says came of a call or a run, for every way in."""

from collections.abc import Mapping
from typing import Any

from otel_witness.errors import GuardrailViolation
from otel_witness.interrupts import ignoring
from otel_witness.recording.events import Activity, Call
from otel_witness.records.payload import parse_json
from otel_witness.records.schema import Outcome

REFUSED_INSIDE = "This tool started, and then failed: a call that it made was not permitted."
"""What a model is told of a tool that ran until a call inside it was refused."""

_FAILURE_KEYS = "status", "error", "isError", "is_error"
_GIVEN_UP = ("error", "cancelled")
_CONTROL_FLOW: dict[tuple[str, str], Any] = {
    ("builtins", "GeneratorExit"): "cancelled",
    ("builtins", "KeyboardInterrupt"): "cancelled",
    ("builtins", "SystemExit"): "cancelled",
    ("asyncio", "CancelledError"): "cancelled",
    ("concurrent", "CancelledError"): "cancelled",
    ("trio", "Cancelled"): "cancelled",
    ("otel_witness", "GuardrailViolation"): "denied",
}
"""The outcomes of exceptions that are no failure, by top-level package and class name."""


def declare(control_flow: Mapping[tuple[str, str], str]) -> None:
    """Add the exceptions by which frameworks pause, cancel and hand off."""
    _CONTROL_FLOW.update(control_flow)


def outcome_of(exception_type: str, scope: str = "") -> Outcome:
    """Return the outcome of an exception, given its class's name with its module.

    Some spans give a bare name, which a program's own class could have too. It is taken as a
    framework's only if the span's instrumentation `scope` names that framework.
    """
    module, _, name = exception_type.rpartition(".")
    if module:
        packages = [module.partition(".")[0]]
    else:
        packages = ["builtins", "asyncio", "otel_witness", *scope.replace("-", "_").split(".")]
    return next(filter(None, (_CONTROL_FLOW.get((one, name)) for one in packages)), "error")


def outcome_of_class(kind: type) -> Outcome:
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return next((one for one in map(outcome_of, names) if one != "error"), "error")


def fail(activity: Activity, error: Any = None, outcome: Outcome | None = None) -> None:
    """Note an exception, or a failure or pause that a framework reports. A refusal stands."""
    if activity.outcome == "denied" or activity.ended:
        return
    if isinstance(error, BaseException):
        _note_exception(activity, error, outcome)
    else:
        activity.outcome = outcome or "error"
        if error is not None and activity.error is None:
            activity.error = error if isinstance(error, dict) else {"message": error}
    if type(activity) is Call and activity.left_running and activity.outcome in _GIVEN_UP:
        activity.outcome = "unknown"


def _note_exception(activity: Activity, error: BaseException, outcome: Outcome | None) -> None:
    kind = type(error)
    found = outcome_of_class(kind)
    refused = error.refused_call if isinstance(error, GuardrailViolation) else None
    if type(activity) is Call and refused not in (None, activity.order):
        found = "error"  # this call was let through, and one inside it was not
        _reword(error)
    activity.outcome = outcome or found
    if found != "ok":
        module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
        activity.error = {"type": module + kind.__qualname__, "message": ""}
        with ignoring(Exception):
            activity.error["message"] = str(error)


def _reword(refused: Any) -> None:
    """Make a refusal true of the call that it is leaving, since that call's model will read it."""
    if refused.args == (refused.refusal,):
        refused.args = (REFUSED_INSIDE,)
    refused.refusal = REFUSED_INSIDE


def reports_failure(result: Any) -> bool:
    """Return whether a structured result says that its call failed, as MCP and frameworks do.

    It looks only at plain data, so that none of the application's code runs. A number under
    `error` is a measurement, and no failure.
    """
    if type(result) is str:
        if result[:1] != "{" or "rror" not in result:
            return False
        with ignoring(ValueError, RecursionError):
            result = parse_json(result)
    if not issubclass(type(result), dict) or dict.keys(result).isdisjoint(_FAILURE_KEYS):
        return False
    get = dict.get
    status, error = get(result, "status"), get(result, "error")
    return (
        get(result, "isError") is True
        or get(result, "is_error") is True
        or (type(status) is str and status == "error")
        or (type(error) in (str, dict, list, bool) and bool(error))
        or issubclass(type(error), BaseException)
    )


def awaits_retry(call: Call) -> bool:
    """Return whether a call was put off, to be made again. An MCP task goes on by itself."""
    if call.outcome != "deferred":
        return False
    result = call.result if type(call.result) is dict else {}
    return not (result.get("task") or result.get("taskId"))
