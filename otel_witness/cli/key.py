"""`otel-witness key`."""

import click

from otel_witness.cli.common import home_option, json_option, print_json
from otel_witness.journal.keys import home_signer, key_from_environment, public_vkey
from otel_witness.journal.layout import find_home


@click.group("key")
@home_option
def command() -> None:
    """The key that signs this home's journals."""


@command.command("show")
@json_option
@home_option
def show(as_json: bool) -> None:
    """Print the public key, for an auditor's --key. A home with no key yet gets one."""
    vkey = str(public_vkey(key_from_environment() or home_signer(find_home())))
    if as_json:
        print_json({"key": vkey})
    else:
        click.echo(vkey)
