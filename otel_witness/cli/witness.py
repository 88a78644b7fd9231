"""`otel-witness witness`."""

import sys
from contextlib import closing

import click

from otel_witness.addresses import Address
from otel_witness.cli.common import home_option, json_option, plain, print_json, print_result
from otel_witness.errors import UsageError
from otel_witness.extras import require
from otel_witness.home import find_home

_name_option = click.option(
    "--name", help="Its name, such as example.com/w1. Fixed at first use. [default: a random one]"
)


@click.group("witness")
@home_option
def command() -> None:
    """Be a witness, or collect cosignatures and timestamps."""


@command.command("submit")
@click.argument("path", required=False)
@click.option(
    "--trust",
    metavar="FILE",
    envvar="OTEL_WITNESS_TRUST",
    help="The policy that lists the witnesses and their URLs. [default: OTEL_WITNESS_TRUST]",
)
@click.option(
    "--timestamp",
    metavar="URL",
    envvar="OTEL_WITNESS_TIMESTAMP",
    help="An RFC 3161 timestamp authority. [default: OTEL_WITNESS_TIMESTAMP]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=10.0,
    metavar="SECONDS",
    help="How long a witness or the authority may take over one journal. [default: 10]",
)
@json_option
@home_option
def submit(
    path: str | None, trust: str | None, timestamp: str | None, timeout: float, as_json: bool
) -> None:
    """Have the journals at PATH, or else the home's, cosigned or timestamped, or both.

    \b
    Exit status: 0 each has its quorum and timestamp, 1 a witness knows another history,
    5 no quorum, or no timestamp.
    """
    from otel_witness.witness.client import submit
    from otel_witness.witness.timestamping import stamp_journals

    timestamp = (timestamp or "").strip()
    if not trust and not timestamp:
        raise click.UsageError("Give --trust, --timestamp, or both.")
    stamps = stamp_journals(timestamp, path, timeout=timeout) if timestamp else []
    rounds = submit(trust, path, timeout=timeout) if trust else []
    if as_json:
        print_json({"journals": rounds, **({"timestamps": stamps} if stamps else {})})
    for one in () if as_json else rounds:
        state = f"{one.size:,} records, {'witnessed' if one.witnessed else 'no quorum'}"
        click.echo(plain(f"{one.journal}: {one.problem or state}"))
        for reply in one.replies:
            click.echo(
                plain(f"  {reply.witness}: {reply.status}" + (reply.detail and f": {reply.detail}"))
            )
    for stamp in () if as_json else stamps:
        if stamp.time is None:
            state = f"no timestamp: {stamp.problem}"
        else:
            state = f"{stamp.size:,} records, timestamped at {stamp.time:%Y-%m-%dT%H:%M:%SZ}"
        click.echo(plain(f"{stamp.journal}: {state}"))
    if any(one.diverged for one in rounds):
        sys.exit(1)
    sys.exit(0 if all(one.witnessed for one in rounds) and all(s.time for s in stamps) else 5)


@command.command("key")
@_name_option
@click.option(
    "--algorithm",
    type=click.Choice(["ed25519", "ml-dsa-44"], case_sensitive=False),
    default="ed25519",
    show_default=True,
    help="It cosigns with both keys. A policy needs one.",
)
@json_option
@home_option
def key(name: str | None, algorithm: str, as_json: bool) -> None:
    """Print this home's witness key, for a trust policy. A home with none yet gets one."""
    from otel_witness.witness.store import WitnessStore

    with closing(WitnessStore(find_home(), name)) as store:
        vkey = str(store.cosigners[algorithm != "ed25519"].key)
    print_result(as_json, {"key": vkey}, [vkey])


@command.command("serve")
@click.option("--listen", default="127.0.0.1:7380", show_default=True, metavar="HOST:PORT")
@click.option(
    "--log-key",
    "keys",
    multiple=True,
    required=True,
    metavar="KEY",
    help="Witness the journals of this key, as `key show` prints it, or of a file of keys.",
)
@_name_option
@click.option(
    "--max-journals",
    type=click.IntRange(1),
    default=10_000,
    show_default=True,
    help="The most that one key may have.",
)
@home_option
def serve(listen: str, keys: tuple[str, ...], name: str | None, max_journals: int) -> None:
    """Cosign each checkpoint that extends the last one seen. Put TLS in front of it."""
    require("aiohttp", "server")
    from otel_witness.audit.inputs import log_keys
    from otel_witness.witness import server
    from otel_witness.witness.service import WitnessService
    from otel_witness.witness.store import WitnessStore

    logs = log_keys(keys)
    with closing(WitnessStore(find_home(), name)) as store, server.listen(listen) as listener:
        vkey, url = store.cosigners[0].key, f"http://{Address(*listener.getsockname()[:2])}"
        click.echo(f"Listening on {url}. A trust policy names this witness so:")
        click.echo(f"witness {vkey.name} {vkey} {url}")
        server.serve(WitnessService(store, logs, max_journals), listener)


@command.command("forks")
@json_option
@home_option
def forks(as_json: bool) -> None:
    """List the forks that this witness was shown. --json has the signed evidence."""
    from otel_witness.log.layout import witness_file
    from otel_witness.verification.findings import moment
    from otel_witness.witness.store import WitnessStore

    home = find_home()
    if not witness_file(home).exists():
        raise UsageError(f"{home} has no witness")
    with closing(WitnessStore(home)) as store:
        found = store.forks()
    if as_json:
        print_json({"forks": found})
    elif not found:
        click.echo("No fork has been shown to this witness.")
    for fork in () if as_json else found:
        origin = fork["held"].partition("\n")[0]
        what = "its key signed two histories" if fork["proven"] else "a proof failed"
        click.echo(plain(f"{moment(fork['time'])}  {origin}: {what}"))
