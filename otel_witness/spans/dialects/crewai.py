"""CrewAI: `gen_ai.agent.name` is an opaque key, and a failed call gets a second span."""

from otel_witness.recording.events import Activity, Agent, Call
from otel_witness.spans.dialects.base import Dialect, hand_off
from otel_witness.spans.view import Span

_ROLE = "crewai.agent.role"


class CrewAi(Dialect):
    markers = frozenset({_ROLE})
    names = ("tool failure",)

    def identify(self, span: Span, found: Activity | None) -> Activity | None:
        return None if span.name == "tool failure" else found

    def fill(self, activity: Activity, span: Span) -> None:
        role = span.attributes.get(_ROLE)
        if isinstance(activity, Call):
            activity.agent = role or activity.agent
            hand_off(activity, "delegate_work_to_coworker", "coworker")
        elif isinstance(activity, Agent):
            activity.name = role or activity.name
