"""`otel-witness token`."""

import re
from typing import Any

import click
import msgspec

from otel_witness.api.client import Server
from otel_witness.api.tokens import PATH, ROLES, CreatedToken, NewToken, Token, TokenList
from otel_witness.cli.common import clock, home_option, json_option, print_result
from otel_witness.errors import UsageError
from otel_witness.maintenance.notes import make_note
from otel_witness.server.tokens import SHAPE, Tokens
from otel_witness.settings import read_settings


@click.group("token")
def command() -> None:
    """The tokens that a server accepts. With OTEL_WITNESS_SERVER, this needs an admin's."""


@command.command("create")
@click.option("--role", required=True, type=click.Choice(ROLES, case_sensitive=False))
@click.option("--service", metavar="NAME", help="Make it good for this service only.")
@click.option("--name", metavar="WHO", help="Whom it is for, as access records will say.")
@json_option
@home_option
def create(as_json: bool, **options: Any) -> None:
    """Print a new token. Only its hash is kept, so it cannot be shown again."""
    try:
        new, settings = msgspec.convert(options, NewToken), read_settings()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"the token's service or name will not do: {error}") from None
    if settings.server:
        created = Server(settings.server).ask("POST", PATH, CreatedToken, new)
    else:
        created = Tokens(settings).create(new, make_note(None, None))
    print_result(as_json, created, [created.token])


@command.command("list")
@json_option
@home_option
def list_(as_json: bool) -> None:
    """List the tokens, oldest first."""
    if (settings := read_settings()).server:
        found = Server(settings.server).ask("GET", PATH, TokenList)
    else:
        found = TokenList(Tokens(settings).listed())
    print_result(as_json, found, [*map(_describe, found.tokens)] or ["There is no token."])


@command.command("revoke")
@click.argument("given", metavar="ID")
@home_option
def revoke(given: str) -> None:
    """Revoke a token, given its id or itself. Every server refuses it within 5 seconds."""
    name = whole[1] if (whole := SHAPE.fullmatch(given.strip())) else given.strip().lower()
    if not re.fullmatch("[0-9a-f]{12}", name):  # it may be a secret, so it is not repeated
        raise UsageError("that is not a token's id: `token list` shows them")
    if (settings := read_settings()).server:
        Server(settings.server).ask("DELETE", f"{PATH}/{name}", Token)
    elif Tokens(settings).revoke(name, make_note(None, None)) is None:
        raise UsageError(f"no token has the id {name}")
    click.echo(f"Revoked {name}.")


def _describe(token: Token) -> str:
    parts = [
        token.name and f"for {token.name}",
        f"service {token.service}" if token.service else "every service",
        f"made {clock(token.created_us)} UTC",
        token.revoked_us and f"REVOKED {clock(token.revoked_us)} UTC",
    ]
    return f"{token.id}  {token.role:7}  {', '.join(str(one) for one in parts if one)}"
