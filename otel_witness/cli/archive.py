"""`otel-witness archive`."""

import signal
import sys
import threading
from collections.abc import Iterator

import click

from otel_witness.cli.common import home_option, json_option, print_result, warn
from otel_witness.errors import StorageError
from otel_witness.log.layout import journals_in
from otel_witness.log.own import journals_at
from otel_witness.log.stores import find_store
from otel_witness.maintenance.archive import Archived, archive


@click.command("archive")
@click.argument("url")
@click.argument("path", required=False)
@click.option("--vault", is_flag=True, help="Copy the encrypted vault too.")
@click.option("--vault-to", metavar="URL", help="Copy the encrypted vault to another address.")
@click.option(
    "--every", type=click.FloatRange(0.1), metavar="SECONDS", help="Go on copying until stopped."
)
@json_option
@home_option
def command(
    url: str,
    path: str | None,
    vault: bool,
    vault_to: str | None,
    every: float | None,
    as_json: bool,
) -> None:
    """Copy what is signed in the journals at PATH, or else the home's, to s3://BUCKET/PREFIX.

    `verify` and `show` read from the same URL. Exits with 1 if a journal was refused.
    """
    home, vault_url = find_store(), vault_to if vault_to is not None else url if vault else None
    if every is None:
        results = archive(url, journals_at(path, home), vault_url)
        print_result(as_json, {"journals": results}, _lines(results))
        sys.exit(any(result.problem for result in results))
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    archive(url, [], vault_url)  # a wrong address fails now; later trouble is waited out
    last, unsigned = False, dict[str, int]()
    while not last:
        last = stop.is_set()  # one more round, for what was written just before the signal
        try:
            results = archive(
                url, journals_at(path, home) if path else journals_in(home), vault_url
            )
            before, unsigned = unsigned, {one.journal: one.unsigned for one in results}
            if news := [
                one
                for one in results
                if one.files or one.problem or one.unsigned > before.get(one.journal, 0)
            ]:
                print_result(as_json, {"journals": news}, _lines(news))
        except (StorageError, OSError) as error:
            if last:
                raise
            warn(f"{error}; trying again")
        stop.wait(every)


def _lines(results: list[Archived]) -> Iterator[str]:
    for result in results:
        done = f"{result.records:,} records archived, {result.files} file(s) uploaded"
        outcome = f"not archived, because {result.problem}" if result.problem else done
        yield f"{result.journal}: {outcome}"
        if result.unsigned:
            yield (
                f"  Left out: {result.unsigned:,} record(s) that are not signed yet. "
                "Run `otel-witness seal`, then this again."
            )
