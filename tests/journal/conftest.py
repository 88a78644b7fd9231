import pytest

from otel_witness.journal import head


@pytest.fixture
def small_segments(monkeypatch):
    """A new segment every 256 records."""
    monkeypatch.setattr(head, "SEGMENT_BYTES", 20_000)
