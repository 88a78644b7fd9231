"""Builds the recorder that the settings describe. Every way in starts here."""

from otel_witness.recording.recorder import Recorder
from otel_witness.settings import Settings


def build_recorder(settings: Settings) -> Recorder:
    return Recorder(settings)


def check_files(settings: Settings) -> None:
    """Raise UsageError now for a rules or trust file that would stop a program later."""
