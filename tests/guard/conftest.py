import threading

import pytest

import otel_witness


@pytest.fixture
def rules_file(tmp_path):
    pytest.importorskip("cel_expr_python")

    def write(*tables):
        path = tmp_path / "rules.toml"
        path.write_text("\n".join(tables), encoding="utf-8")
        return path

    return write


@pytest.fixture
def enforce(rules_file):
    def start(*tables, **options):
        return otel_witness.WitnessSpanProcessor(rules=rules_file(*tables), **options)

    return start


@pytest.fixture
def hang():
    """Blocks until the test is over."""
    over = threading.Event()
    yield lambda *_: over.wait()
    over.set()
