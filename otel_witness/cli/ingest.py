"""`otel-witness ingest`"""

import os
import sys
from contextlib import closing
from dataclasses import asdict

import click

from otel_witness.cli.common import (
    home_option,
    json_option,
    print_result,
    progress,
    redact_option,
    warn,
)
from otel_witness.settings import read_settings
from otel_witness.sources.otlp.batch import collect_less_often
from otel_witness.sources.otlp.ingest import Ingest
from otel_witness.sources.spans.assembly.assembler import MAX_JOURNALS

_MOST_NAMED = 100

rules_option = click.option(
    "--rules", metavar="FILE", help="Judge calls by these rules. Spans are only observed."
)
cap_option = click.option(
    "--max-journals",
    type=click.IntRange(1),
    default=MAX_JOURNALS,
    show_default=True,
    metavar="N",
    help="Once the home has this many, new services share the journal other_services.",
)


@click.command("ingest")
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@rules_option
@redact_option
@cap_option
@json_option
@home_option
def command(
    files: tuple[str, ...], rules: str | None, redact: str | None, max_journals: int, as_json: bool
) -> None:
    """Record the spans in FILES, or on standard input. A second run adds nothing.

    Reads OTLP/JSON, as one document or one a line, and all that the Collector's file exporter
    writes. Exits with 2 if some of the input could not be read; the rest is still recorded,
    beside a gap.
    """
    if not files and sys.stdin.isatty():
        raise click.UsageError("Name a file, or pipe spans in.")

    def complain(problem: str) -> None:
        if ingest.problems <= _MOST_NAMED:
            warn(problem)

    collect_less_often()
    if (settings := read_settings(None, {"rules": rules, "redact": redact})).server:
        raise click.UsageError(
            "OTEL_WITNESS_SERVER is set, but this records into a home or a database. Unset it, or "
            "send the spans to the server's /v1/traces."
        )
    ingest = Ingest(settings, complain, max_journals)
    totals, names = ingest.assembler.totals, files or ("-",)
    size = sum(map(os.path.getsize, names)) if all(map(os.path.isfile, names)) else None
    with closing(ingest.assembler) as assembler:
        with progress("Reading bytes", size) as advance:
            for name in names:
                label, before = "standard input" if name == "-" else name, asdict(totals)
                with click.open_file(name, "rb") as source:
                    ingest.read(label, source, advance)
                if totals.agent_spans == before["agent_spans"]:
                    others = totals.spans - before["spans"]
                    warn(f"{label} has no agent spans, and {others} other span(s)")
        with progress("Recording traces", assembler.count_held()[0]) as advance:
            assembler.record_all(advance=advance)
        ingest.losses.record(everything=True)
    if ingest.problems > _MOST_NAMED:
        warn(f"{ingest.problems - _MOST_NAMED} more problem(s) are not shown")
    if totals.agent_spans and not (totals.records or totals.repeated_spans):
        warn("there are no agent spans to record: none is a tool call, an agent or a memory")
    repeated = totals.repeated_spans
    again = f" {repeated:,} span(s) had been seen before." if repeated else ""
    added = f"{totals.calls:,} tool call(s) in {totals.records:,} new record(s)"
    summary = f"Read {totals.spans:,} span(s), and recorded {added}.{again}"
    print_result(as_json, asdict(totals) | {"problems": ingest.problems}, [summary])
    if ingest.problems:
        sys.exit(2)
