"""`otel-witness database`."""

import click

from otel_witness.cli.common import home_option, json_option, print_result
from otel_witness.cli.hold import old_key_option
from otel_witness.maintenance.move import import_home


@click.group("database")
@home_option
def command() -> None:
    """The PostgreSQL database that holds a fleet's journals."""


@command.command("import")
@click.argument("source", metavar="HOME")
@old_key_option
@json_option
@home_option
def import_(source: str, keys: tuple[str, ...], as_json: bool) -> None:
    """Move the journals of HOME into the database, where they go on. Stop their writers first.

    It checks them first. Run it again to finish a move that was cut off.
    """
    done = import_home(source, keys=keys)
    lines = [f"{name}: {size:,} records moved" for name, size in done.journals.items()]
    lines += [f"{note}." for note in done.notes]
    lines += [f"A copy stays in {done.kept}. Delete it soon, as `forget` cannot erase there."]
    print_result(as_json, done, lines)
