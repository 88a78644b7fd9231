"""`otel-witness approvals`."""

import getpass
import json
import re

import click
import msgspec

from otel_witness.api.approvals import NOT_WAITING, PATH, Pending, PendingList, Reply, Standing
from otel_witness.api.client import Server
from otel_witness.cli.common import clock, home_option, json_option, plain, print_json, print_result
from otel_witness.errors import UsageError
from otel_witness.guard.approval_store import Approvals
from otel_witness.maintenance.access import record_access
from otel_witness.maintenance.approvers import why_not
from otel_witness.maintenance.notes import make_note
from otel_witness.settings import Settings, read_settings


def _id(_context: object, _parameter: object, given: str) -> str:
    if not re.fullmatch("[0-9a-f]{32}", name := given.strip().lower()):
        raise UsageError("that is not a request's id: `approvals list` shows them")
    return name


def _find(settings: Settings, name: str) -> Pending:
    if (pending := Approvals(settings.store, settings.key).find(name)) is None:
        raise UsageError(NOT_WAITING)
    return pending


def _describe(one: Pending) -> str:
    why, until = ", ".join(one.reasons), clock(one.expires_us)
    return plain(f"{one.id}  {one.service}  {one.tool}  ({why})  until {until} UTC")


@click.group("approvals")
def command() -> None:
    """Calls that wait for approval. With OTEL_WITNESS_SERVER, this needs an approver's token."""


@command.command("list")
@json_option
@home_option
def list_(as_json: bool) -> None:
    """List the calls that wait, oldest first."""
    if (settings := read_settings()).server:
        found = Server(settings.server).ask("GET", PATH, PendingList)
    else:
        found = PendingList(Approvals(settings.store, settings.key).listed())
    print_result(as_json, found, [*map(_describe, found.approvals)] or ["No call is waiting."])


@command.command("show")
@click.argument("name", metavar="ID", callback=_id)
@json_option
@home_option
def show(name: str, as_json: bool) -> None:
    """Show a call's user and arguments. This leaves an access record."""
    if (settings := read_settings()).server:
        pending = Server(settings.server).ask("GET", f"{PATH}/{name}", Pending)
    else:
        pending = _find(settings, name)
        record_access(settings, "read", pending.service, make_note(None, None), {"approval": name})
    shown = json.loads(msgspec.json.encode(pending))
    if as_json:
        print_json(shown)
    else:  # in ASCII, so that nothing a model wrote can move the cursor or hide a character
        content = json.dumps(shown.get("content", {}), indent=2).replace("\x7f", "\\u007f")
        click.echo(f"{_describe(pending)}\n{content}")


def _answer(name: str, reply: Reply) -> None:
    if (settings := read_settings()).server:
        Server(settings.server).ask("POST", f"{PATH}/{name}", Standing, reply)
    elif why := why_not(by := getpass.getuser(), _find(settings, name)):
        raise UsageError(why)
    elif Approvals(settings.store, settings.key).answer(name, reply, by) is None:
        raise UsageError(NOT_WAITING)
    click.echo(f"{'Approved' if reply.approved else 'Denied'} {name}.")


@command.command("approve")
@click.argument("name", metavar="ID", callback=_id)
@click.option("--comment", help="Why, for the approval record.")
@home_option
def approve(name: str, comment: str | None) -> None:
    """Let one call with exactly these arguments run."""
    _answer(name, Reply(True, comment))


@command.command("deny")
@click.argument("name", metavar="ID", callback=_id)
@click.option("--comment", help="Why, for the approval record.")
@home_option
def deny(name: str, comment: str | None) -> None:
    """Refuse the call."""
    _answer(name, Reply(False, comment))
