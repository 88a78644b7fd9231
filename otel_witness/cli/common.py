"""Options and output that commands share."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import click

from otel_witness.errors import without_passwords
from otel_witness.home import is_database_url
from otel_witness.records.times import utc

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

_OBEYED = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def _set_home(context: click.Context, _option: click.Parameter, home: str | None) -> None:
    if home is not None:
        if not home.strip():
            raise click.BadParameter("it is empty")
        if "://" in home:
            raise click.BadParameter("it must be a folder: give a database's URL with --database")
        context.meta["has_store"] = True
        os.environ["OTEL_WITNESS_HOME"] = os.path.abspath(os.path.expanduser(home))


def _set_database(context: click.Context, _option: click.Parameter, url: str | None) -> None:
    if url is not None:
        if not is_database_url(url):
            raise click.BadParameter("it must be a URL that starts with postgresql://")
        context.meta["has_store"] = True
        os.environ["OTEL_WITNESS_DATABASE"] = url


def home_option(command: Decorated) -> Decorated:
    """Add `--home` and `--database`. Each sets its variable, so every child process agrees."""
    command = click.option(
        "--database",
        metavar="URL",
        expose_value=False,
        is_eager=True,
        callback=_set_database,
        help="PostgreSQL, in place of the home's journals. [default: OTEL_WITNESS_DATABASE]",
    )(command)
    return click.option(
        "--home",
        metavar="DIR",
        expose_value=False,
        is_eager=True,
        callback=_set_home,
        help="Holds keys, journals and vaults. [default: OTEL_WITNESS_HOME, or your data folder]",
    )(command)


def json_option(command: Decorated) -> Decorated:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


redact_option = click.option(
    "--redact", metavar="secrets|FILE", help="Keep credentials and more out of what is stored."
)
trust_option = click.option(
    "--trust", metavar="FILE", help="Have the witnesses of this policy cosign."
)
enforce_option = click.option("--rules", metavar="FILE", help="Enforce these guard rules.")


def plain(text: str) -> str:
    """Escape control and direction characters, so that a terminal shows users' text as it is."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(message: object) -> None:
    click.echo(f"otel-witness: {plain(without_passwords(str(message)))}", err=True)


def exit_cannot_run(program: str, error: OSError) -> NoReturn:
    """Say why a program did not start, and exit with the status that a shell would give."""
    warn(f"cannot run {program}: {error.strerror}")
    sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def clock(time_us: int) -> str:
    return utc(time_us // 1_000_000) or str(time_us)


def plain_json(data: bytes) -> bytes:
    """Escape the control and direction characters that JSON allows. No value changes."""
    data = data.replace(b"\r", b" ")  # only ever between two tokens
    if data.isascii():
        return data
    return _OBEYED.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)


def print_json(value: Any) -> None:
    import msgspec

    click.echo(plain_json(msgspec.json.encode(value)))


def print_result(as_json: bool, value: Any, lines: Iterable[str]) -> None:
    """Print a command's result as JSON, or else the lines that describe it, escaped."""
    if as_json:
        print_json(value)
    else:
        for line in lines:
            click.echo(plain(line))


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Give a function that advances a bar. The bar appears only on a terminal, after a moment."""
    began, done = time.monotonic(), 0
    bar: Any = None

    def advance(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is None and time.monotonic() - began > 0.4 and sys.stderr.isatty():
            from rich import console, progress

            columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()
            screen = console.Console(stderr=True)
            bar = progress.Progress(*columns, console=screen, transient=True)
            bar.add_task(label, total=total)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()
