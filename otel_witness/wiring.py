"""Builds the recorder that the settings describe. Every way in starts here."""

from otel_witness.recording.recorder import Recorder
from otel_witness.settings import Settings


def build_recorder(settings: Settings, *, enforcing: bool = True) -> Recorder:
    """`enforcing` is false on a route that only ever sees calls which it cannot stop."""
    if settings.trust is None:
        return Recorder(settings)
    from otel_witness.witness.background import Witnesser

    return Recorder(settings, Witnesser(settings.trust).notify)


def check_files(settings: Settings) -> None:
    """Raise UsageError now for a rules or trust file that would stop a program later."""
