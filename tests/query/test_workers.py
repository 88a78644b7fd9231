"""Workers change how long a scan takes, and nothing else."""

import os
import random

import pytest

from otel_witness.errors import EvidenceError, StorageError
from otel_witness.log.layout import JournalDir
from otel_witness.query import workers
from otel_witness.query.replay import Replay
from tests.query.indexed import assert_same_answers, covered, fill
from tests.query.support import call, write
from tests.support import cli

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def forks(monkeypatch):
    """Counts the workers, on a machine of two cores."""
    made, fork = [], os.fork
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(os, "fork", lambda: made.append(pid := fork()) or pid)
    return made


def test_commands_answer_as_without_them(home, forks, monkeypatch, tmp_path):
    pytest.importorskip("cel_expr_python")
    calls = (one for n in range(8) for one in call(2 * n + 1, {"n": n} if n != 2 else {}))
    write(home, *calls, roll_every=3)

    def answers():
        cli("report", "-o", out := tmp_path / "out.csv")
        (vault := JournalDir(home, "shop").vault_segment(7)).rename(away := tmp_path / "away")
        shown = [
            cli("show", "--where", where, *more)
            for where, *more in (
                ["arguments.n > 3"],
                ["arguments.n < 6", "--last", "3"],
                ["arguments.amount > 1"],
            )
        ]
        away.rename(vault)
        return out.read_bytes(), [(one.stdout, one.stderr) for one in shown]

    found = answers()
    assert len(forks) == 10 and "cannot tell" in found[1][0][1] and "amount" in found[1][2][1]
    monkeypatch.setattr(workers, "MIN_ITEMS", 1000)
    assert found == answers() and len(forks) == 10


def test_they_tell_of_a_missing_segment(home, forks, tmp_path):
    pytest.importorskip("cel_expr_python")
    write(home, *(one for n in range(8) for one in call(2 * n + 1, {"n": n})), roll_every=3)
    sorted((home / "journals/shop/records").iterdir())[2].unlink()
    (rules := tmp_path / "rules.toml").write_text(RULES)
    for command in ["show", "--where", "arguments.n > 3"], ["rules", "test", rules]:
        assert "signed records are missing" in cli(*command).stderr
    assert len(forks) == 4


def test_they_build_the_same_index(home, forks):
    fill(home, chance := random.Random(3), 200)
    cli("index")
    assert forks and covered(home) > 100
    assert_same_answers(home, chance, 4)


RULES = """
[[rule]]
name = "again"
when = 'calls() % 2 == 1 || agents > 1'
action = "annotate"
"""


def interleaved_runs(chance, count):
    """Runs that share traces, nest, cross segments and stay open, and calls outside any."""
    opened = []
    for seq in range(1, count):
        start, end, trace = one = chance.choice(opened[-3:]) if opened else (None,) * 3
        if opened and (step := chance.random()) < 0.5:
            opened.remove(one)
            yield end, {"decision" if end == "post_tool_use" else "parent": start}, {}
            continue
        if not opened or step < 0.56:
            start, trace, events = None, chance.choice("abcdefgh"), ("user_prompt_submit", "stop")
        elif step < 0.62:
            start, events = chance.choice([start, None]), ("subagent_start", "subagent_stop")
        else:
            events = "pre_tool_use", "post_tool_use"
        yield events[0], {"parent": start, "trace_id": trace, "tool": "t"}, {"arguments": {}}
        if chance.random() < 0.98:
            opened.append((seq, events[1], trace))


def test_rules_are_tested_as_without_them(home, forks, monkeypatch, tmp_path):
    pytest.importorskip("cel_expr_python")
    write(home, *interleaved_runs(random.Random(1), 400), roll_every=50)
    (rules := tmp_path / "rules.toml").write_text(RULES)
    here, add = [], Replay.add
    monkeypatch.setattr(Replay, "add", lambda self, row: here.append(row) or add(self, row))
    found = cli("rules", "test", rules).stdout
    assert forks and 0 < len(here) < 350 and found.count("again") > 20
    monkeypatch.setattr(workers, "MIN_ITEMS", 1000)
    assert found == cli("rules", "test", rules).stdout


def calls_that_change(chance, count):
    """Calls that cross segments, stay open, end twice, and get their tool or arguments late."""
    decisions = []
    for seq in range(1, count):
        given = chance.choice([{"n": chance.randrange(9)}, {"n": "[REDACTED:card]"}, "text", {}])
        payload = {"arguments": given} if chance.random() < 0.7 else {}
        fields = {"tool": chance.choice(["refund", "refund", "mail", None])}
        if not decisions or chance.random() < 0.4:
            decisions.append(seq)
            yield "pre_tool_use", fields, payload
        else:
            event = chance.choice(["post_tool_use"] * 4 + ["tool_arguments", "evaluation"])
            yield event, fields | {"decision": chance.choice(decisions[-3:])}, payload


@pytest.mark.parametrize("seed", range(4))
def test_rules_of_one_call_are_tested_as_with_its_run(home, forks, monkeypatch, tmp_path, seed):
    pytest.importorskip("cel_expr_python")
    write(home, *calls_that_change(random.Random(seed), 300), roll_every=40)

    def tested(more=""):
        when = f'tool == "refund" && arguments.n > 4{more}'
        (rules := tmp_path / "rules.toml").write_text(f"[[rule]]\nname = 'n'\nwhen = '{when}'")
        return cli("rules", "test", rules).stdout

    found = tested()
    assert forks and "redacted argument" in found and "were not recorded" in found
    monkeypatch.setattr(workers, "MIN_ITEMS", 1000)
    assert found == tested() == tested(" // previous")


@pytest.mark.parametrize("seed", range(2))
def test_they_find_the_same_changed_arguments(home, forks, monkeypatch, seed):
    pytest.importorskip("cel_expr_python")
    write(home, *calls_that_change(random.Random(seed), 400), roll_every=4)
    command = "show", "--json", "--where", 'event == "pre_tool_use" && arguments.n > 2'
    found = cli(*command).stdout
    assert len(forks) == 4 and found
    monkeypatch.setattr(workers, "MIN_ITEMS", 1000)
    assert found == cli(*command).stdout


def test_the_library_starts_none(forks):
    assert list(workers.each(abs, range(-9, 0))) == list(range(9, 0, -1)) and not forks


@pytest.mark.parametrize("error", [EvidenceError, StorageError])
def test_an_error_or_a_death_is_raised_in_its_turn_and_all_end(forks, error):
    def work(n):
        if n == 3:
            raise EvidenceError("it is damaged") if error is EvidenceError else os._exit(1)
        return n

    found = []
    with workers.allowed(), pytest.raises(error):
        found.extend(workers.each(work, range(9)))
    assert found == [0, 1, 2] and len(forks) == 2
    for pid in forks:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
