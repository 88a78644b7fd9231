"""What needs no browser. tests/integration/report drives one."""

import csv
import random
import re

import pytest

import otel_witness
from tests.exports.helpers import audit, run, shown
from tests.query.support import write
from tests.support import ROOT, agent_span, cli, record_runs, tool_span, traced


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def record_tool(name):
    provider = traced()
    tracer = provider.get_tracer("test")
    with agent_span(tracer, name), tool_span(tracer, name, {"note": name}, name):
        pass
    provider.shutdown()


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1", "＝1"])
def test_a_cell_that_looks_like_a_formula_stays_text(tmp_path, name):
    record_tool(name)
    run("report", "--out", out := tmp_path / "report.CSV")
    row = rows(out)[3]
    assert row["agent"] == row["tool"] == row["call_id"] == "'" + name


@pytest.mark.parametrize("seed", range(3))
def test_an_odd_id_among_plain_ones_is_quoted_as_it_would_be_alone(home, tmp_path, seed):
    chance, fields = random.Random(seed), ("call_id", "trace_id", "span_id", "model_call")
    odd = {"-1": "'-1", "\x1f1": "'\x1f1", "\u30001": "'\u30001", "＠a": "'＠a", 'a"b': 'a"b'}
    records = [dict.fromkeys(chance.sample(fields, 2), f"call_{n}") for n in range(700)]
    for text in odd:
        chance.choice(records)[chance.choice(fields)] = text
    write(home, *(("memory", record, {}) for record in records))
    run("report", "--out", out := tmp_path / "report.csv")
    found = [{name: row[name] for name in fields if row[name]} for row in rows(out)[1:]]
    assert found == [{k: odd.get(text, text) for k, text in one.items()} for one in records]


def test_csv_holds_each_record_and_only_the_content_named(tmp_path):
    record_runs(2)
    record_tool('a;b,"c"\nü')
    otel_witness.report(out := tmp_path / "report.txt", format="csv", disclose=[2, 5])
    found = rows(out)
    assert [int(row["seq"]) for row in found] == list(range(19))
    assert [row["seq"] for row in found if row["content"]] == ["2", "5"]
    assert "over the limit" in found[5]["content"] and found[5]["outcome"] == "error"
    assert found[15]["tool"] == 'a;b,"c"\nü'
    run("report", "-o", out, "--format", "csv", "--tool", "refund")
    assert [row["seq"] for row in rows(out)] == ["0", "4", "5", "10", "11"]


def test_csv_of_a_changed_journal_is_refused(home, tmp_path):
    record_runs()
    segment = home / "journals/shop/records/000000000000.jsonl"
    segment.write_bytes(segment.read_bytes().replace(b"error", b"ok"))
    assert cli("report", "-o", out := tmp_path / "report.csv").exit_code == 1
    assert not out.exists()


def test_verify_and_show_read_a_page(home, tmp_path):
    record_runs()
    record_tool(name := "</script><!-- 100%3C")
    run("report", "-o", out := tmp_path / "report.html", "--disclose", 9)
    page = out.read_bytes()
    assert b"A-0" not in page and page.count(b"</script>") == page.count(b"<script")
    assert audit(out, home)[1]["journals"][0]["disclosed"] == 1
    assert shown(out)[9]["payload"]["arguments"] == {"note": name}
    for changed in (page.replace(b'"tool":"refund"', b'"tool":"refunt"', 1), page[:-100]):
        out.write_bytes(changed)
        assert audit(out, home)[0] == 1


def test_csv_can_still_be_made_after_a_key_is_revoked(tmp_path):
    record_runs()
    run("key", "revoke", "--since", "1h")
    run("report", "-o", tmp_path / "records.csv")
    assert sum(row["event"] == "pre_tool_use" for row in rows(tmp_path / "records.csv")) == 2


def test_the_page_has_words_for_every_event_of_the_format():
    table = (ROOT / "docs/format.md").read_text().split("| Event |")[1].split("\n\n")[0]
    events = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    script = (ROOT / "otel_witness/log/containers/web/words.js").read_text()
    assert "late_result" in events
    assert [event for event in events if f'case "{event}":' not in script] == []
