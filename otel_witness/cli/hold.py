"""`otel-witness hold`, and the options that it shares with `forget` and `prune`."""

import sys
from typing import Any

import click

from otel_witness.cli.common import (
    Decorated,
    clock,
    home_option,
    json_option,
    plain,
    print_result,
)
from otel_witness.cli.times import Cutoff
from otel_witness.log.archives import known_archives
from otel_witness.log.stores import find_store
from otel_witness.maintenance.holds import Hold, add_hold, list_holds, release_hold
from otel_witness.query.remote import find_remote

old_key_option = click.option(
    "--old-key", "keys", multiple=True, metavar="KEY", help="An earlier key that the home lacks."
)


def note_options(command: Decorated) -> Decorated:
    by = click.option("--by", metavar="NAME", help="Who does this. [default: the login name]")
    return by(click.option("--reason", help="Why. It is stored encrypted.")(command))


@click.group("hold")
def command() -> None:
    """Legal holds, which keep records from `forget` and `prune`."""


@command.command("add")
@click.option("--user", metavar="ID", help="Every run for this user.")
@click.option("--conversation", metavar="ID", help="Every run in this conversation.")
@click.option("--since", type=Cutoff(), help="Everything from this UTC time, or age such as 6mo.")
@click.option("--until", type=Cutoff(), help="Everything before this time.")
@note_options
@json_option
@home_option
def add(as_json: bool, **options: Any) -> None:
    """Hold a user's records, a conversation's, or those of a period, including later ones."""
    hold = add_hold(**options)
    print_result(as_json, hold, [_describe(hold)])


@command.command("list")
@click.argument("url", required=False)
@old_key_option
@json_option
@home_option
def list_(url: str | None, keys: tuple[str, ...], as_json: bool) -> None:
    """List this home's holds in force, and those in the archive at URL.

    Exits with 1 if one cannot be read.
    """
    holds = list_holds(url, keys=keys)
    unread = [] if url or find_remote(None, None) else list(known_archives(find_store()))
    none = "This home has no hold in force." if unread else "No hold is in force."
    print_result(as_json, {"holds": holds}, [*map(_describe, holds)] or [none])
    for address in unread:
        hint = f"Other homes' holds in its archive apply too: see `hold list {address}`"
        click.echo(plain(f"Only this home was read. {hint}"), err=True)
    sys.exit(not all(hold.is_readable for hold in holds))


@command.command("release")
@click.argument("hold_id", metavar="ID")
@note_options
@home_option
def release(hold_id: str, by: str | None, reason: str | None) -> None:
    """End a hold. Run `forget` again for an erasure that it had stopped."""
    release_hold(hold_id, by=by, reason=reason)
    click.echo(plain(f"Released {hold_id}."))


def _describe(hold: Hold) -> str:
    if not hold.is_readable:
        return f"{hold.id}  cannot be read, so nothing can be erased or pruned"
    parts = [
        hold.user and f"user {hold.user}",
        hold.conversation and f"conversation {hold.conversation}",
        hold.since_us is not None and f"from {clock(hold.since_us)} UTC",
        hold.until_us is not None and f"before {clock(hold.until_us)} UTC",
        f"added by {hold.by} at {clock(hold.added_us)} UTC",
    ]
    why = f": {hold.reason}" if hold.reason else ""
    return f"{hold.id}  {', '.join(part for part in parts if part)}{why}"
