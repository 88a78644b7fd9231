"""Finds what would go unrecorded in this environment, without changing anything."""

import importlib
import os
import shutil
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from otel_witness import containers
from otel_witness.api.client import Server
from otel_witness.audit.content import Relatives, check_vault
from otel_witness.errors import EvidenceError, StorageError, UsageError, WitnessError
from otel_witness.keys.signers import Signer, check_signs, public_vkey, wrapping_from_environment
from otel_witness.log.database_path import DatabasePath
from otel_witness.log.keyring import key_in_force
from otel_witness.log.layout import Home, JournalDir, is_database, journals_in
from otel_witness.log.own import has_waiting_spans, left_at_home
from otel_witness.log.reader import LogReader
from otel_witness.log.remote_log import RemoteLog
from otel_witness.log.state_tables import open_state, state_kinds
from otel_witness.log.stored_keys import key_file, own_signers
from otel_witness.query.records import Reader
from otel_witness.recording.destinations import default_service
from otel_witness.records import search
from otel_witness.records.schema import PROCESS_EVENTS
from otel_witness.runtime import check_files
from otel_witness.settings import Settings, check_agent, is_enabled, read_settings
from otel_witness.sources.coding_agents.installed import check_hooks
from otel_witness.sources.declarations.catalog import FRAMEWORKS
from otel_witness.sources.declarations.framework import Framework
from otel_witness.sources.frameworks import switch

_LOW_SPACE = 256 << 20
_LENGTH_LIMITS = ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT")


class Check(msgspec.Struct):
    status: Literal["ok", "note", "problem"]
    subject: str
    message: str


def diagnose() -> Iterator[Check]:
    has_recorded = False
    try:
        is_enabled()
        settings = read_settings()
        check_files(settings)
        signers = [] if settings.server else own_signers(settings.home)
        server = _server(settings, settings.server) if settings.server else None
    except (WitnessError, OSError) as error:
        yield Check("problem", "settings", f"{error}. Nothing would start")
    else:
        yield from _settings(settings)
        yield from server or ()
        has_recorded = bool(server) or (yield from _store(settings, signers))
    yield from _sdk()
    yield from (hooks := [Check(*found) for found in check_hooks()])
    yield from _frameworks(has_recorded or bool(hooks))


def _server(settings: Settings, url: str) -> list[Check]:
    """Ask whether the token may write this service's records, with a batch that stores nothing."""
    check_agent(settings)
    log = RemoteLog(Server(url), default_service())
    try:
        rules = log.probe().rules
    except WitnessError as error:
        return [Check("problem", "server", f"{error}. Records would wait in memory")]
    guarded = ", and has rules" if rules else ""
    return [Check("ok", "server", f"{url} takes the records of {log.name!r}{guarded}")]


def _store(settings: Settings, signers: list[Signer]) -> Generator[Check, None, bool]:
    """Check the home or the database, and return whether anything has been recorded there."""
    key, has_recorded = _key(settings.home, signers), False
    try:
        store = settings.store
        has_recorded = any(map(_has_activity, journals_in(store)))
        if is_database(store):
            yield from _database(store, key, signers)
        else:
            yield from (*_home(settings.home), key)
        yield from _held_spans(store)
        relatives = Relatives(store)
        for dirs in journals_in(store) if key.subject != "signer" else ():
            yield _journal(LogReader.of(dirs), signers, relatives)
    except (StorageError, UsageError) as error:
        yield Check("problem", "database" if settings.database else "home", str(error))
    return has_recorded


def _has_activity(journal: JournalDir) -> bool:
    """Return whether a journal holds more than word that recording was on."""
    rows = Reader(LogReader.of(journal), ()).find(search.every_line, 1)
    return any(row.record.event not in PROCESS_EVENTS for row in rows)


def _settings(settings: Settings) -> Iterator[Check]:
    if settings.redact is not None:
        yield Check("note", "settings", f"content is redacted by {settings.redact}")
    if not settings.record_content:
        yield Check("note", "settings", "record_content is off, so no content is kept")
    elif not settings.record_output:
        yield Check("note", "settings", "record_output is off, so results are not kept")
    if settings.trust is None and settings.server is None:
        yield Check("note", "witnesses", "none set, so only a saved checkpoint can show a rollback")


def _home(home: Path) -> Iterator[Check]:
    nearest = next(folder for folder in (home, *home.parents) if folder.exists())
    free = shutil.disk_usage(nearest).free
    if not os.access(nearest, os.W_OK | os.X_OK):
        yield Check("problem", "home", f"{home} cannot be written, so nothing would be recorded")
    else:
        yield Check(
            "problem" if free < _LOW_SPACE else "ok", "home", f"{home}, {free >> 20:,} MiB free"
        )
    if containers.will_vanish(home):
        yield Check("note", "home", f"it {containers.WILL_VANISH}")


def _held_spans(store: Home) -> Iterator[Check]:
    if has_waiting_spans(store):
        what = "some may wait for a parent. If no `serve` or exporter runs, use `seal --held`"
        yield Check("note", "finished spans", what)


def _database(store: DatabasePath, key: Check, signers: list[Signer]) -> Iterator[Check]:
    yield Check("ok", "database", str(store))
    if not store.database.syncs():
        yield Check("problem", "database", "fsync is off, so a crash can lose what was signed")
    for folder in left_at_home(store):
        yield Check("note", "home", f"{folder} has content that `forget` does not reach")
    if not signers:
        yield Check("problem", "key", "a database's writers need one: set OTEL_WITNESS_KEY")
        return
    yield key
    if key.subject == "signer":
        return
    if (now := key_in_force(store, signers[0])) is not signers[0]:
        yield Check("note", "key", f"it was rotated, so writers use {public_vkey(now)}")
    for kind in state_kinds(store):
        if not open_state(store, kind, signers=signers).opens():
            yield Check("problem", "key", f"it does not open the database's {kind}")


def _key(home: Path, signers: list[Signer]) -> Check:
    try:
        if signers:
            check_signs(signers[0])
        elif wrapping := wrapping_from_environment():
            wrapping.next_key()
    except WitnessError as error:
        return Check("problem", "signer", f"{error}. Records would wait, and no journal is checked")
    key = key_file(home)
    if key.exists() and key.stat().st_mode & 0o077 and key.parent.stat().st_mode & 0o077:
        return Check("problem", "key", f"other users can read {key}")
    return Check("ok", "key", str(public_vkey(signers[0])) if signers else "made on first use")


def _journal(journal: LogReader, signers: list[Signer], relatives: Relatives) -> Check:
    subject = f"journal {journal.name}"
    try:
        signed = journal.checkpoint()
        is_all_signed = journal.tree_at(signed.checkpoint).segments.end_at(signed.checkpoint.size)
    except EvidenceError as error:
        return Check("problem", subject, f"damaged ({error}). Recording goes on in a successor")
    if signed.signer(signers) is None:
        return Check("note", subject, "another key's. Recording goes on in a journal beside it")
    lost, note, unerased = check_vault(journal, signers, relatives)
    if unerased:
        return Check("problem", subject, unerased + (f". Also, {lost[0].message}" if lost else ""))
    if lost:
        more = f", and {len(lost) - 1:,} more such run(s)" if lost[1:] else ""
        return Check("problem", subject, f"{lost[0].message}{more}. Restore its vault")
    if not is_all_signed:
        return Check(
            "note", subject, "its last records are unsigned. If no writer runs, use `seal`"
        )
    count = f"{signed.checkpoint.size:,} records signed"
    return Check("note", subject, f"{count}. {note}") if note else Check("ok", subject, count)


def _sdk() -> Iterator[Check]:
    from opentelemetry.sdk.version import __version__

    def variable(name: str) -> str:
        return os.environ.get(name, "").strip().lower()

    yield Check("ok", "OpenTelemetry SDK", __version__)
    if variable("OTEL_SDK_DISABLED") == "true":
        what = "no span is made, so only hooked frameworks and `step` are recorded"
        yield Check("problem", "OTEL_SDK_DISABLED", what)
    if variable("OTEL_PYTHON_TRACER_CONFIGURATOR"):
        yield Check(
            "note", "OTEL_PYTHON_TRACER_CONFIGURATOR", "a scope that it disables is not seen"
        )
    if variable("OTEL_PYTHON_TRACER_PROVIDER") not in ("", "sdk_tracer_provider"):
        what = "its spans are seen only if that provider is ddtrace's or holds the SDK's"
        yield Check("note", "OTEL_PYTHON_TRACER_PROVIDER", what)
    for name in filter(variable, _LENGTH_LIMITS):
        yield Check("note", name, "arguments and results read from spans are cut to this length")
    if "witness" in variable("OTEL_TRACES_EXPORTER"):
        what = "the exporter sees only sampled spans, after the tool has run. Prefer the processor"
        yield Check("note", "OTEL_TRACES_EXPORTER", what)


def _frameworks(has_recorded: bool) -> Iterator[Check]:
    checks = [
        (one, _framework(one, v)) for one in FRAMEWORKS if (v := switch.installed_version(one))
    ]
    for _, found in checks:
        yield from found
    # Libraries with other uses, such as botocore, are installed for all kinds of reasons.
    if not any(found[0].status == "ok" for one, found in checks if one.is_for_agents):
        yield Check(
            "note" if has_recorded else "problem",
            "frameworks",
            f"no agent framework or model SDK that is hooked is installed for {sys.executable}, so "
            "`run` records only GenAI spans, `step`, and any library listed above as hooked",
        )


def _framework(framework: Framework, version: str) -> list[Check]:
    """Say whether it is hooked, and then which of its extras are missing."""
    subject = f"{framework.distribution} {version}"
    if sum(one.distribution == framework.distribution for one in FRAMEWORKS) > 1:
        subject += f" ({framework.name})"
    if switch.is_left_out(framework):
        return [Check("note", subject, "left out by OTEL_PYTHON_DISABLED_INSTRUMENTATIONS")]
    try:
        importlib.import_module(framework.trigger)
    except Exception as error:
        return [Check("problem", subject, f"it cannot be imported ({error!r})")]
    cause, missing = switch.try_hooks(framework, version)
    if cause is not None:
        effect = "With rules or `strict` a program that uses it stops, and else gets a gap"
        return [Check("problem", subject, f"not hooked: {cause}. {effect}")]
    return [
        Check("ok", subject, "hooked by `run`, `instrument()` and opentelemetry-instrument"),
        *(Check("note", subject, f"hooked without {name}: {why}") for name, why in missing.items()),
    ]
