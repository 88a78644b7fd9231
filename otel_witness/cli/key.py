"""`otel-witness key`."""

import sys
from contextlib import ExitStack, suppress
from datetime import datetime
from typing import TYPE_CHECKING

import click

from otel_witness.cli.common import home_option, json_option, print_result, warn
from otel_witness.cli.times import Cutoff
from otel_witness.errors import EvidenceError, StorageError, UsageError
from otel_witness.keys.signers import (
    KEY_NAME,
    key_from_environment,
    public_vkey,
    wrapping_from_environment,
)
from otel_witness.log.layout import Home, JournalDir, folder_name, is_database, journals_in
from otel_witness.log.stored_keys import current_signer, key_file, own_signers
from otel_witness.log.stores import find_store
from otel_witness.tlog.note import VerifierKey

if TYPE_CHECKING:
    from otel_witness.maintenance.rotate import Rotation


@click.group("key")
@home_option
def command() -> None:
    """The key that signs this home's journals."""


@command.command("show")
@click.option(
    "--journal",
    metavar="NAME",
    help="Print the key under this journal's origin, as other witnesses and tools need it.",
)
@json_option
@home_option
def show(journal: str | None, as_json: bool) -> None:
    """Print the public key, for an auditor's --key. A home with no key or journal gets one.

    If the home holds no key, it prints those that sign its journals, one on each line.
    """
    home = find_store()
    vkeys = [_journal_key(home, journal)] if journal else _home_keys(home)
    print_result(as_json, {"key": vkeys[0], "keys": vkeys}, vkeys)


def _home_keys(home: Home) -> list[str]:
    """Find the key at hand or, where a writer brought its own, the keys that journals name."""
    from otel_witness.log.reader import find_evidence

    if not journals_in(home):
        if is_database(home) and wrapping_from_environment():
            current_signer(home.local)
            warn(f"back up {key_file(home)}, and give each replica its line as OTEL_WITNESS_KEY")
        return [str(public_vkey(current_signer(home)))]
    own, named = [str(public_vkey(one)) for one in own_signers(home, signing=False)], {}
    for journal in find_evidence(None, home):
        with suppress(EvidenceError, UsageError):  # `verify` says what is wrong with it
            key = VerifierKey.parse(journal.header().key or "").public_key
            journal.checkpoint().check(key)
            named[str(VerifierKey(KEY_NAME, key))] = journal.name
    if not own and not named:
        raise UsageError(f"{home} holds no key, and none of its journals can be read")
    for vkey, name in named.items() if own else ():
        if vkey not in own:
            warn(f"another key signs {name}: {vkey}")
    if not own and is_database(home):
        warn("no key is at hand, so this is only the database's word: do not verify with it")
    return own[:1] or list(named)


def _journal_key(home: Home, name: str) -> str:
    from otel_witness.log.reader import LogReader

    known = journals_in(home)
    for dirs in (JournalDir(home, name), JournalDir(home, folder_name(name))):
        if dirs in known:
            return LogReader.of(dirs).header().key or ""
    names = ", ".join(dirs.name for dirs in known) or "none"
    raise UsageError(f"{home} has no journal {name!r}; it has {names}")


@command.command("rotate")
@click.option("--new-key", metavar="KEY", help="A key file or URI. [default: a fresh key]")
@click.option("--old-key", metavar="KEY", help="The earlier key, if the home does not hold it.")
@click.option("--finish", is_flag=True, help="Only end journals begun since with a retired key.")
@json_option
@home_option
def rotate(new_key: str | None, old_key: str | None, finish: bool, as_json: bool) -> None:
    """Move to a new key. Each journal ends, and names its successor. Writers may keep running.

    A key in Vault moves to its latest version, and one that AWS KMS wraps to another that it wraps.
    Run it again to finish a rotation that was cut off. Exits with 1 if a journal was left open.
    """
    from otel_witness.maintenance.rotate import rotate

    if new_key and finish:
        raise click.UsageError("--finish keeps the current key, so it takes no --new-key")
    done = rotate(new_key=new_key, old_key=old_key, finish=finish)
    print_result(as_json, done, _describe(done))
    sys.exit(bool(done.left))


def _describe(done: "Rotation") -> list[str]:
    folder = key_file(find_store()).parent
    lines = ["Finished a rotation that had been cut off."] if done.resumed else []
    lines += [f"{old}: ended, and goes on in {new}" for old, new in done.successors.items()]
    lines += [f"{name}: left as it is, because {why}" for name, why in done.left.items()]
    lines += [
        f"The key is now {done.key}",
        f"Old vaults need their key: one that the home held stays in {folder}.",
        "Give the new key to auditors and witnesses, then run `witness submit`.",
    ]
    given = key_from_environment()
    if is_database(store := find_store()):
        lines.append(
            f"Each writer to {store} needs it now, as OTEL_WITNESS_KEY or a file in its home's "
            "keys/. One that lacks it stores nothing more, and its senders try again."
        )
        lines += [f"It is {done.uri}"] if done.uri else []
    elif given is not None and str(public_vkey(given)) != done.key:
        lines.append(
            "Writers go on with OTEL_WITNESS_KEY until you change it and restart them. "
            "Then run `key rotate --finish --old-key OLD`."
        )
        lines += [f"Set it to {done.uri}"] if done.uri else []
    return lines


@command.command("revoke")
@click.argument("key", required=False)
@click.option("--since", type=Cutoff(), help="When it may have been taken. [default: now]")
@click.option("--reason", help="Why. It is public.")
@click.option("--out", type=click.Path(dir_okay=False), help="Also write the statement here.")
@json_option
@home_option
def revoke(
    key: str | None, since: datetime | None, reason: str | None, out: str | None, as_json: bool
) -> None:
    """State that KEY counts only for what was witnessed before now. This cannot be undone.

    KEY is a public key, and may be left out if there is only one. If it is the home's current
    key, that is rotated too.
    """
    from otel_witness.exports.output import whole_file
    from otel_witness.log.rotation import revocation_file
    from otel_witness.maintenance.rotate import revoke, rotate
    from otel_witness.verification.findings import moment

    home = find_store()
    with ExitStack() as stack:  # a file that cannot be written is refused before it is too late
        copy = stack.enter_context(whole_file(out, private=False)) if out else None
        revocation = revoke(key, since=since, reason=reason)
        if copy is not None:
            copy.write(bytes(revocation.note))
    in_use = public_vkey(current_signer(home)) == revocation.key
    rotation, unrotated = None, "OTEL_WITNESS_KEY is the revoked key, so change it too"
    if in_use and key_from_environment() is None:
        try:
            rotation = rotate()
        except (UsageError, StorageError) as error:  # the statement stands, and must be shown
            unrotated = str(error)
    file = revocation_file(home, revocation)
    found = {"key": str(revocation.key), "time": revocation.time, "file": str(file)}
    lines = [
        f"Revoked {revocation.key} as of {moment(revocation.time)}.",
        f"Send {out or file} to your auditors, for `verify --revocation`.",
        *([] if rotation is None else _describe(rotation)),
    ]
    print_result(as_json, found | {"rotation": rotation}, lines)
    if in_use and rotation is None:
        warn(f"the revoked key is still in use. Run `key rotate --new-key`: {unrotated}")
