"""A command that is pointed at some other web server says so."""

import pytest

from otel_witness.api.client import Server
from tests.support import cli


@pytest.mark.parametrize("command", ["token", "approvals"])
def test_an_answer_of_another_kind_is_a_usage_error(command, monkeypatch):
    monkeypatch.setenv("OTEL_WITNESS_SERVER", "http://127.0.0.1:4318")
    monkeypatch.setattr(Server, "request", lambda *_, **__: b"<html>It works!</html>")
    done = cli(command, "list")
    assert done.exit_code == 2
    assert "http://127.0.0.1:4318 is not an otel-witness server" in done.stderr
