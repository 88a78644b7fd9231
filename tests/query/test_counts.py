"""Each call, failure and verdict counts once, where it happened."""

import msgspec
import pytest

from otel_witness.query.counts import count
from otel_witness.query.journals import Query
from tests.query.support import write

TRACE = {"trace_id": "ab" * 16}
AGENT, CALL = TRACE | {"span_id": "01" * 8, "agent": "a"}, TRACE | {"span_id": "02" * 8}


def counted():
    with Query() as query:
        return msgspec.to_builtins(count(query))


def totals():
    return {name: number for name, number in counted()["total"].items() if number}


def verdict(decision, said):
    results = [{"name": "large", "verdict": said}]
    return "evaluation", CALL | {"decision": decision, "verdict": said}, {"results": results}


def late(records):
    return [
        (event, fields | ({} if event == "evaluation" else {"span_time_us": 10 + n}), payload)
        for n, (event, fields, payload) in enumerate(records)
    ]


RUN = [
    ("user_prompt_submit", AGENT, {}),
    ("pre_tool_use", CALL | {"tool": "refund", "parent": 1}, {}),
    verdict(2, "ask"),
    verdict(2, "block"),
    ("post_tool_use", CALL | {"decision": 2, "outcome": "denied"}, {}),
    ("stop", AGENT | {"parent": 1, "outcome": "error"}, {}),
]


@pytest.mark.parametrize("written", range(len(RUN) + 1))
def test_a_run_counts_once_however_much_of_it_another_replica_wrote(home, written):
    write(home, *late(RUN)[:written], journal="one")
    write(home, *late(RUN), journal="two")
    assert totals() == {"calls": 1, "denied": 1}
    assert counted()["tools"] == {"refund": {"calls": 1, "errors": 0, "denied": 1}}
    assert counted()["rules"] == {"large": {"calls": 1, "blocked": 1, "asked": 0}}


def test_replicas_that_disagree_on_an_outcome_both_count_and_both_show(home):
    for journal, outcome in ("one", "ok"), ("two", "error"):
        ended = "post_tool_use", CALL | {"decision": 1, "outcome": outcome}, {}
        write(home, *late([("pre_tool_use", CALL, {}), ended]), journal=journal)
    assert totals() == {"calls": 1, "errors": 1}
    with Query() as query:
        assert [row.record.outcome for row in query.rows() if row.record.outcome] == ["ok", "error"]


def test_an_agent_that_ends_in_a_later_journal_still_passes_its_failure_on(home):
    write(home, *RUN[:-1], journal="one")
    write(home, ("stop", AGENT | {"outcome": "error"}, {}), journal="two")
    assert totals() == {"calls": 1, "denied": 1}


def test_an_agent_that_went_on_after_a_failure_fails_by_itself(home):
    asked = "model_call", TRACE | {"parent": 1, "outcome": "ok"}, {}
    write(home, *RUN[:-1], asked, RUN[-1])
    assert totals() == {"calls": 1, "denied": 1, "errors": 1}


def test_a_span_that_comes_after_its_agent_was_recorded_explains_the_agents_failure(home):
    write(
        home,
        ("user_prompt_submit", AGENT | {"span_time_us": 1}, {}),
        ("stop", AGENT | {"parent": 1, "outcome": "error", "span_time_us": 9}, {}),
        ("pre_tool_use", CALL | {"parent": 1, "span_time_us": 2}, {}),
        ("post_tool_use", CALL | {"decision": 3, "outcome": "error", "span_time_us": 3}, {}),
    )
    assert totals() == {"calls": 1, "errors": 1}


@pytest.mark.parametrize("received_first", [False, True])
def test_a_call_passes_on_the_failure_of_the_agent_that_it_handed_over_to(home, received_first):
    shared = TRACE | {"binding": "ef" * 32}
    sender = [
        ("pre_tool_use", CALL | {"span_time_us": 1}, {}),
        ("handoff_sent", shared | {"decision": 1}, {}),
        ("post_tool_use", CALL | {"decision": 1, "outcome": "error", "span_time_us": 4}, {}),
    ]
    receiver = [
        ("subagent_start", AGENT | {"span_time_us": 2}, {}),
        ("handoff_received", shared | {"parent": 1}, {}),
        ("subagent_stop", AGENT | {"parent": 1, "outcome": "error", "span_time_us": 3}, {}),
    ]
    for journal, records in sorted({"a": sender, "b": receiver}.items(), reverse=received_first):
        write(home, *records, journal=journal)
    assert totals() == {"calls": 1, "errors": 1}
    assert counted()["tools"]["(unnamed)"]["errors"] == 0
