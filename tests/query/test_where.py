"""Rows that are judged many at a time get the answers that each gets alone."""

import random

import pytest

import otel_witness
from otel_witness.log.layout import JournalDir
from otel_witness.query import where as module
from otel_witness.query.filters import Filter
from otel_witness.query.journals import Query
from otel_witness.query.records import Reader
from otel_witness.query.where import Where
from tests.query.support import call, write

pytest.importorskip("cel_expr_python")

REDACTED = {"$types": [[["arguments", "card"], "repr"]]}
ODD = {
    3: ({"other": 1}, {}),
    7: ({"n": "text"}, {}),
    20: ({"other": 1}, {}),
    21: ({"n": 900}, {}),
    30: ({"other": 1}, {}),
    31: ({"n": 901, "card": "<redacted>"}, REDACTED),
    **dict.fromkeys(range(40, 46), ({"n": 0, "list": [0] * 4000}, {})),
    46: ({"n": 0, "list": [902]}, {}),
    55: ({"n": True, "text": "a\0needle"}, {}),
}


def fill(home):
    records = []
    for n in range(60):
        arguments, more = ODD.get(n, ({"n": n}, {}))
        tool, decided = "refund" if n % 3 else "mail", {"arguments": arguments, **more}
        records += [("pre_tool_use", {"tool": tool}, decided), call(2 * n + 1, {}, tool)[1]]
    write(home, *records, roll_every=50)


def answers(source, *, alone):
    where = Where(source)
    with Query() as query:
        rows = query.readers[0].rows(Filter(where=(lambda row: where(row)) if alone else where))
        seqs = [row.record.seq for row in rows]
        return seqs, where.failure, where.matched, list(query.readers[0].unsearched)


@pytest.mark.parametrize("size", [4, 9, 128])
@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("arguments.n > 500", [21, 31]),
        ('tool == "refund" && arguments.n > 500 // large', [31]),
        ("arguments.list.exists(_, _ > 500)", [46]),
        ("arguments.n", [55]),
        ("arguments.absent > 1", []),
        ('payload_text.contains("needle")', [55]),
        ('arguments_text.matches("needle")', [55]),
        ("record.seq == 11 || arguments.n == 900", [5, 21]),
        ("[1].all(result, arguments.n == 900 + result)", None),
        (".arguments.n == 900 && has(arguments.n)", [21]),
    ],
)
def test_they_match_and_fail_alike(home, monkeypatch, source, calls, size):
    fill(home)
    monkeypatch.setattr(module, "_SCREENED_ROWS", size)
    found = answers(source, alone=False)
    assert found == answers(source, alone=True)
    assert calls is None or found[0] == [2 * n + 1 for n in calls]
    JournalDir(home, "shop").vault_segment(51).unlink()
    found = answers(source, alone=False)
    assert found == answers(source, alone=True) and found[3]


def awkward_records(chance):
    values = [1, 900, "900", None, [900], {"n": 900}, 2**70, float("nan"), "a\0", '{"n": 900}']
    events = "pre_tool_use", "post_tool_use", "tool_arguments", "stop"
    for seq in range(1, 700):
        members = chance.sample(["arguments", "result", "prompt", "error"], chance.randrange(3))
        value = chance.choice(values)
        payload = {name: chance.choice([{"n": value}, value]) for name in members}
        fields = {"tool": chance.choice(["refund", "mail", None])}
        if (event := chance.choice(events)) in events[1:3]:
            fields["decision"] = chance.randrange(seq)
        yield event, fields, payload


@pytest.mark.parametrize("seed", range(3))
def test_they_match_and_fail_alike_on_any_records(home, seed):
    write(home, *awkward_records(random.Random(seed)), roll_every=300)
    JournalDir(home, "shop").vault_segment(601).unlink()
    for source in (
        "arguments.n == 900",
        'event == "stop" || arguments.n > 1',
        'tool == "refund" && result.n == 900',
        'tool != "mail" && (arguments_text.contains("900") || result == 900)',
        'int(tool) > 1 || result_text == "900" || has(payload.prompt)',
    ):
        found = answers(source, alone=False)
        assert found == answers(source, alone=True) and found[0] and found[3]


def test_few_are_judged_alone_though_most_lack_the_argument(home, monkeypatch):
    write(home, *(one for n in range(600) for one in call(2 * n + 1, {"other": n})))
    alone, answer = [], Where._answer
    monkeypatch.setattr(
        Where, "_answer", lambda self, given: alone.append(1) or answer(self, given)
    )
    seqs, failure, *_ = answers("arguments.n > 5", alone=False)
    assert not seqs and "Key not found" in failure and len(alone) < 100


def test_going_back_finds_changed_arguments_and_reads_each_segment_once(home, monkeypatch):
    changes = [("tool_arguments", {"decision": seq}, {"arguments": {"n": 9}}) for seq in (1, 8)]
    calls = [("pre_tool_use", {"tool": "refund"}, {"arguments": {"n": 0}})] * 12
    write(home, *calls, *changes, roll_every=3)
    read, to_end = [], Reader._to_end
    monkeypatch.setattr(
        Reader, "_to_end", lambda self, part, at: read.append(part.first) or to_end(self, part, at)
    )
    with Query() as query:
        rows = query.stored(Filter(where=Where("arguments.n == 9")), 10)
        assert [row.record.seq for row in rows] == [1, 8, 13, 14]
    assert max(map(read.count, read)) == 2  # for its rows, and for changes


def test_values_that_expand_are_not_gathered(home, monkeypatch):
    value = ["leaf"]
    for _ in range(14):
        value = [value, value]
    for _ in range(3):
        otel_witness.step(name="double")(lambda rows: None)(value)
    monkeypatch.setattr(module, "Screen", lambda *_: pytest.fail("they were judged together"))
    assert len(answers("size(arguments.rows) == 2", alone=False)[0]) == 3
