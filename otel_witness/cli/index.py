"""`otel-witness index`."""

import click

from otel_witness.cli.common import home_option, json_option, print_result
from otel_witness.log import index_tables
from otel_witness.log.own import journals_at
from otel_witness.log.stores import find_store
from otel_witness.maintenance.index import extend_index
from otel_witness.query import workers


@click.command("index")
@click.option("--rebuild", is_flag=True, help="Delete the index first.")
@json_option
@home_option
def command(rebuild: bool, as_json: bool) -> None:
    """Index the records that are not yet. `serve` and `console` do this by themselves.

    The index is a cache: searches and erasures find the same without it, only more slowly.
    """
    journals_at(None, home := find_store())
    if rebuild:
        index_tables.delete(home)
    with workers.allowed():
        count = extend_index(home)
    print_result(as_json, {"indexed": count}, [f"{count:,} record(s) newly indexed"])
