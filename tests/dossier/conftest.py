import pytest

from otel_witness.journal import head


@pytest.fixture
def out(tmp_path):
    return tmp_path / "evidence.zip"


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(head, "SEGMENT_BYTES", 20_000)
