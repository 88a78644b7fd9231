"""`otel-witness rules`."""

import sys
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import click

from otel_witness.cli.common import (
    clock,
    home_option,
    json_option,
    plain,
    print_json,
    print_result,
    warn,
)
from otel_witness.guard import reloading
from otel_witness.guard.rules import STARTER, load_rules
from otel_witness.home import find_home
from otel_witness.query import workers
from otel_witness.query.journals import Query
from otel_witness.query.policies import rules_file
from otel_witness.query.replay import Replayed
from otel_witness.query.replay_all import VerdictCounts, not_allowed

_LINES_AT_ONCE = 100
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group("rules")
@home_option
def command() -> None:
    """Write, check and try guard rules. `run --rules FILE` enforces them."""


@command.command()
@home_option
def starter() -> None:
    """Print rules to start from."""
    click.echo(STARTER.read_text(encoding="utf-8"), nl=False)


@command.command()
@click.argument("file", type=_FILE)
@json_option
@home_option
def check(file: Path, as_json: bool) -> None:
    """Check FILE, and print the digest that evaluations will name it by."""
    rules = load_rules(file)
    found = {"policy": rules.digest, "rules": [rule.name for rule in rules.rules]}
    print_result(as_json, found, [f"{len(rules.rules)} rule(s), policy {rules.digest}"])


@command.command()
@click.argument("file", type=_FILE)
@home_option
def accept(file: Path) -> None:
    """Let FILE, as it is now, apply to coding agents.

    They can edit files, so an edit that changes or removes a rule waits for this.
    """
    rules = load_rules(file.expanduser().absolute())
    reloading.accept(find_home(None), rules)
    click.echo(f"Accepted {len(rules.rules)} rule(s), policy {rules.digest}")


@command.command()
@click.argument("digest")
@click.argument("path", required=False)
@home_option
def show(digest: str, path: str | None) -> None:
    """Print the rules file whose digest starts with DIGEST, as stored at PATH or else in the home.

    Sent to a file or a pipe, it is the original byte for byte.
    """
    with Query(path) as query:
        data = rules_file(query.readers, digest)
    if sys.stdout.isatty():
        click.echo("\n".join(map(plain, data.decode("utf-8-sig").splitlines())))
    else:
        click.echo(data, nl=False)


@command.command()
@click.argument("file", type=_FILE)
@click.argument("path", required=False)
@click.option("--fail-on-block", is_flag=True, help="Exit with 1 if any call would be blocked.")
@json_option
@home_option
def test(file: Path, path: str | None, fail_on_block: bool, as_json: bool) -> None:
    """Show what FILE would have stopped among the calls at PATH, or else the home's.

    With --json, each such call is one line. Nothing is written.
    """
    rules, totals, verdicts = load_rules(file), VerdictCounts(), Counter[str]()
    with workers.allowed(), Query(path) as query:
        query.require_content("`rules test`")
        stopped = not_allowed(rules, query, totals)
        for found in stopped if as_json else ():
            print_json(_as_data(found))
        while lines := list(map(_as_line, islice(stopped, _LINES_AT_ONCE))):
            click.echo("\n".join(lines))
        unreadable, unknown, redacted = query.unreadable, 0, 0
        doubt = query.doubt()
    for (verdict, is_known, is_redacted), count in totals.items():
        verdicts[verdict] += count
        unknown += 0 if is_known else count
        redacted += count if is_redacted else 0
    summary = (
        f"{verdicts.total():,} call(s): {verdicts['block']:,} blocked, {verdicts['ask']:,} sent "
        f"for approval, {verdicts['annotate']:,} annotated, {verdicts['allow']:,} allowed"
    )
    if unknown:
        summary += f"\nThe arguments of {unknown:,} were not recorded, are erased or are locked."
    if redacted:
        summary += f"\n{redacted:,} have a redacted argument. A rule that reads one fails here."
    if unreadable:
        summary += f"\n{unreadable:,} line(s) are not records. Run `otel-witness verify`."
    click.echo(summary, err=as_json)
    if doubt:
        warn(doubt)
    sys.exit(1 if fail_on_block and verdicts["block"] else 0)


def _as_data(found: Replayed) -> dict[str, Any]:
    row, record = found.decision, found.decision.record
    data = {"journal": row.journal, "seq": record.seq, "time_us": row.time_us}
    call = {"agent": record.agent, "tool": record.tool}
    return data | call | {"verdict": found.verdict, "results": found.findings}


def _as_line(found: Replayed) -> str:
    row, record = found.decision, found.decision.record
    tool = "/".join(filter(None, (record.agent, record.tool)))
    why = "; ".join(map(str, found.findings))
    return plain(
        f"{found.verdict:<8}  {clock(row.time_us)}  {row.journal}#{record.seq}  {tool}  {why}"
    )
