"""`otel-witness bind`."""

import sys
from collections.abc import Iterator
from typing import Any

import click

from otel_witness.cli.common import (
    home_option,
    json_option,
    print_result,
    progress,
)
from otel_witness.cli.verify import MEANINGS, worker_pool
from otel_witness.exports.handoffs.bind import Binding, bind
from otel_witness.exports.handoffs.pairs import SIDES, Basis, OneEnd
from otel_witness.records.schema import Event

_BASES: dict[Basis, str] = {
    "content": "both sides commit to the same content",
    "token": "both sides hold the same token; the content was not compared",
    "trace": "same trace and agent; the content was not compared",
    "timing": "the run began during a tool call of its trace; neither side calls it a handoff",
}
_MEANINGS = {
    "agree": "each handoff between them is on both sides",
    "disagree": "a handoff is on one side only, or its content differs",
    "undecided": "nothing is contradicted, but not everything is borne out",
    "unrelated": "there is no handoff between them",
}


@click.command("bind")
@click.argument("a")
@click.argument("b")
@click.option(
    "--key", "keys", multiple=True, metavar="KEY", help="Trust this key. Give each side's."
)
@click.option("--trust", metavar="FILE", help="A policy: trusted keys, witnesses and a quorum.")
@json_option
@home_option
def command(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Verify A and B, and check that they agree on who handed what to whom.

    Each is a journal, a folder of journals or a dossier.

    \b
    Exit status: 0 agree, 1 disagree, 2 no handoff between them, 4 undecided,
    or that of `verify` if a side does not pass it.
    """
    with worker_pool() as workers, progress("Verifying records") as advance:
        found = bind(a, b, progress=advance, workers=workers, **options)
    print_result(as_json, found, _lines(found))
    sys.exit(found.exit_code)


def _lines(found: Binding) -> Iterator[str]:
    for side, report in zip(SIDES, found.sides, strict=True):
        for journal in report.journals:
            yield f"{side} {journal.journal}: {journal.verdict}, key {journal.key or 'unknown'}"
            yield from (f"  Problem: {problem.message}" for problem in journal.problems[:3])
    for one in found.matched:
        way = "A to B" if one.sent_by == "A" else "B to A"
        names = f"{one.sender or '?'} → {one.receiver or '?'}"
        yield f"Matched {one.count:,} from {way}, {names}: {_BASES[one.basis]}"
    for sent, received in found.differing:
        yield f"Content differs: {_end(sent)}; {received.side} has it in record {received.seq}"
    yield from (f"One side only: {_end(end)}" for end in found.one_sided)
    yield from (f"Unexplained: {_end(end)}" for end in found.unexplained)
    yield from (f"With an agent that the other side lacks: {_end(end)}" for end in found.elsewhere)
    yield from found.notes
    meanings: dict[Any, str] = {**MEANINGS, **_MEANINGS}
    yield f"Verdict: {found.verdict} ({meanings[found.verdict]})"


def _end(end: OneEnd) -> str:
    sender, receiver = end.sender or "an unnamed agent", end.receiver or "an unnamed agent"
    what = {
        Event.HANDOFF_SENT: f"{sender} sent to {receiver}",
        Event.HANDOFF_RECEIVED: f"{receiver} received from {sender}",
    }.get(end.event, f"{receiver} began a run")
    trace = f", trace {end.trace_id}" if end.trace_id else ""
    return f"{what} ({end.side} {end.journal}, record {end.seq}{trace})"
