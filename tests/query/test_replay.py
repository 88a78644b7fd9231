"""A replay leaves out only the work that no verdict depends on."""

from decimal import Decimal
from pathlib import Path

import pytest

import otel_witness
from tests.query.support import call, write
from tests.support import cli

pytest.importorskip("cel_expr_python")


@pytest.mark.parametrize(
    ("when", "blocked"),
    [
        ("arguments.n > 0", 1),
        ('previous == "read"', 2),
        ('.previous == "read"', 2),
        ('calls("read", "ok") > 0', 2),
    ],
)
def test_a_call_that_no_rule_is_about_still_counts(home, tmp_path, when, blocked):
    redacted = call(1, {"card": "[REDACTED:card]"}, "read")
    unknown = ("pre_tool_use", {"tool": "list"}, {})
    write(home, *redacted, *call(3, {"n": 1}, "send"), unknown, *call(6, {"n": 0}, "send"))
    (rules := tmp_path / "rules.toml").write_text(
        f"[[rule]]\nname = 'r'\nwhen = '''tool == \"send\" && {when} '''"
    )
    printed = cli("rules", "test", rules).stdout
    assert "shop#3" in printed and "1 have a redacted" in printed and "arguments of 1 " in printed
    # The open call is judged only at the end, so the second `send` also follows `read`.
    assert f"4 call(s): {blocked} blocked" in printed


@pytest.mark.parametrize("beside", ["", "[REDACTED:card]"])
@pytest.mark.parametrize(
    ("when", "allowed", "blocked"),
    [
        ("arguments.v > 500.0", Decimal(5), Decimal(9000)),
        ('arguments.v[0].startsWith("/etc")', [Path("/srv")], [Path("/etc/passwd")]),
    ],
)
def test_a_replay_reads_objects_as_the_live_guard_did(tmp_path, when, allowed, blocked, beside):
    (rules := tmp_path / "rules.toml").write_text(f"[[rule]]\nname = 'r'\nwhen = '''{when} '''")
    otel_witness.WitnessSpanProcessor(rules=rules)
    tool = otel_witness.step(name="t")(lambda v, note: None)
    tool(allowed, beside), tool(allowed, beside)
    with pytest.raises(otel_witness.GuardrailViolation):
        tool(blocked, beside)
    assert "3 call(s): 1 blocked" in cli("rules", "test", rules).stdout
