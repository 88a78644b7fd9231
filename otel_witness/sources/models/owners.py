"""Decides whose loop a request to a model is part of, and so who records and judges its calls."""

import sys
from types import FrameType
from typing import NamedTuple

from otel_witness.recording.events import Activity, Call
from otel_witness.sources.declarations.catalog import FRAMEWORKS
from otel_witness.sources.frameworks.model_methods import ASKING
from otel_witness.sources.python.functions import WRAPPED_TOOLS
from otel_witness.sources.python.handle import active_runtime
from otel_witness.sources.spans.suppressed_scopes import OWN_SCOPE

_AGENT_RUN = "loop"
_ON_THE_WAY = (
    *(f"{one.trigger.removesuffix('.client')}." for one in FRAMEWORKS if one.is_model_sdk),
    *("aiobotocore.", "anyio.", "backoff.", "instructor.", "tenacity.", "wrapt."),
    *("ddtrace.", "openinference.", "opentelemetry.", "otel_witness."),
)
"""The starts of the modules that only pass a request on."""
_BLIND = frozenset(one.name for one in FRAMEWORKS if one.drops_providers_calls)


class Owner(NamedTuple):
    is_in_run: bool = False
    """A run is reported around the loop, and so its calls may be reported too."""
    is_framework: bool = False
    """A framework's hooks record and judge the calls that the model asks for."""
    sees_providers_calls: bool = False

    def leaves_to_step(self, tool: str) -> bool:
        """Return whether a request is left for the program's own `step` or `tool_call` to record.

        Theirs is the better record, and the program expects a refusal from them. But where no call
        may run unjudged, only a function that is known to be wrapped can be relied on, and only
        until the program is seen to go round it.
        """
        calls = active_runtime().calls
        is_wrapped = tool in WRAPPED_TOOLS and tool not in calls.merger.requested.bypassed
        return self.is_in_run and (is_wrapped or not calls.can_refuse)


def owner_around(activity: Activity | None) -> Owner:
    hooks = _hooks_around(activity)
    frameworks = hooks - {_AGENT_RUN}
    if ASKING.get() is None and not (frameworks and _is_sent_by(frameworks)):
        return Owner(bool(hooks))
    return Owner(bool(hooks), bool(frameworks), not frameworks <= _BLIND)


def _is_sent_by(hooks: set[str]) -> bool:
    """Return whether the code that is calling an SDK is that of one of these hooks' frameworks.

    They also send requests outside their model methods, and an old release may have none hooked.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        package = module.partition(".")[0]
        if not (package in sys.stdlib_module_names or module.startswith(_ON_THE_WAY)):
            is_installed = "-packages" in frame.f_code.co_filename  # as `autogen_ext` is
            return any(
                package in one.packages or (is_installed and package.startswith(f"{one.folder}_"))
                for one in FRAMEWORKS
                if any(name.startswith(one.name) for name in hooks) and not one.is_model_sdk
            )
        frame = frame.f_back
    return False


def _hooks_around(activity: Activity | None) -> set[str]:
    """Return the hooks that report the run around here. A tool's body is no part of its loop."""
    while activity is not None and (activity.ended or not isinstance(activity, Call)):
        if not activity.ended:
            names = (name.partition(":") for name, _, _ in activity.described_by)
            if hooks := {name for scope, _, name in names if name and scope == OWN_SCOPE}:
                return hooks
        activity = activity.parent
    return set()
