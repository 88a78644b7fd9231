"""Decides whether journals are intact. The steps are those of docs/format.md."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import closing, suppress
from typing import NamedTuple

from otel_witness.audit.contents import Contents, Progress
from otel_witness.audit.evidence import Evidence, find_evidence
from otel_witness.audit.findings import JournalReport, Report, worst
from otel_witness.audit.inputs import PublicKey, public_keys, saved_checkpoints
from otel_witness.audit.scan import call_key
from otel_witness.errors import EvidenceError, UsageError
from otel_witness.journal.checkpoints import SignedCheckpoint
from otel_witness.journal.keys import Signer, own_signers
from otel_witness.journal.layout import StrPath, find_home
from otel_witness.records.schema import FORMAT, Record
from otel_witness.tlog.note import VerifierKey


class _Task(NamedTuple):
    given: set[bytes]
    own: list[Signer]
    saved: list[SignedCheckpoint]
    several: bool
    progress: Progress | None
    workers: Executor | None


def verify(
    path: StrPath | None = None,
    keys: Iterable[PublicKey] | PublicKey = (),
    *,
    checkpoints: Iterable[StrPath | bytes] | StrPath | bytes = (),
    home: StrPath | None = None,
    progress: Progress | None = None,
    workers: Executor | None = None,
) -> Report:
    """Verify a journal or a folder of them; by default, the home's.

    Trusts `keys` or, without any, the key of the verifier's own home. Bad evidence gives a verdict.
    UsageError means that there was nothing to verify, or that a key or checkpoint is unreadable.
    """
    own_home = find_home(home)
    given, saved = public_keys(keys), saved_checkpoints(checkpoints)
    journals = find_evidence(path, own_home)
    task = _Task(given, own_signers(own_home), saved, len(journals) > 1, progress, workers)
    found = [_verify_journal(journal, task) for journal in journals]
    reports = [report for report, _ in found]
    calls = _reconcile(found)
    reports += _missing_journals(saved, reports)
    verdict = worst(*(report.verdict for report in reports))
    return Report(verdict, all(report.rollback_checked for report in reports), calls, reports)


def _verify_journal(journal: Evidence, task: _Task) -> tuple[JournalReport, Contents]:
    report, contents = JournalReport(journal.name, str(journal)), Contents()
    try:
        # 1. Read the checkpoint, then the record that names the journal's format, origin and key.
        try:
            signed = journal.checkpoint()
        except EvidenceError as error:
            raise EvidenceError(f"the checkpoint cannot be read: {error}") from None
        checkpoint = signed.checkpoint
        report.origin, report.signed = checkpoint.origin, checkpoint.size
        header = _read_header(journal)

        # 2. Follow the chain and every link, and work out the root at each size that matters.
        saved = [one for one in task.saved if one.checkpoint.origin == checkpoint.origin]
        sizes = [checkpoint.size, *(one.checkpoint.size for one in saved)]
        contents = journal.contents(
            header, sizes, with_keys=task.several, progress=task.progress, workers=task.workers
        )
        report.records, report.calls = contents.end - contents.first, contents.calls
        problem = contents.problem
        if problem is not None and not (contents.unreadable and contents.end >= checkpoint.size):
            report.lower("invalid", problem.message, problem.seq)
            return report, contents

        # 3. The checkpoint is this journal's, is signed by its key, and has these records' root.
        key = _check_checkpoint(signed, header, contents, report)
        if report.verdict == "invalid":
            return report, contents
        # 4. That key is one that the verifier trusts.
        _check_trust(key, task, report)
        # 5. Nothing seen earlier is contradicted.
        for one in saved:
            _check_saved(one, key, contents, report)
        # 6. Nothing is missing or unsigned.
        _check_tail(journal, signed, contents, task, report)
        _read_notable(contents, report)
        report.open_calls = contents.open_calls()
    except EvidenceError as error:
        report.lower("invalid", str(error))
    return report, contents


def _read_header(journal: Evidence) -> Record:
    try:
        return journal.header()
    except EvidenceError:
        if journal.segments.firsts[:1] != [0]:
            raise
        return Record(0, "", 0, "attestation", "unreadable")  # step 2 will say what is wrong


def _check_checkpoint(
    signed: SignedCheckpoint, header: Record, contents: Contents, report: JournalReport
) -> VerifierKey:
    checkpoint = signed.checkpoint
    if header.event not in ("journal_open", "prune") or not header.key:
        raise EvidenceError("record 0 is not a journal_open record")
    try:
        key = VerifierKey.parse(header.key)
    except UsageError as error:
        raise EvidenceError(f"record {header.seq} was changed: {error}") from None
    report.key = header.key
    if checkpoint.origin != header.origin:
        raise EvidenceError(f"the checkpoint is that of another journal, {checkpoint.origin!r}")
    try:
        signed.check(key.public_key)
    except EvidenceError as error:
        raise EvidenceError(f"the checkpoint is not the journal's: {error}") from None
    if checkpoint.size > contents.end:
        missing = f"records {contents.end} to {checkpoint.size - 1} were signed, and are gone"
        report.lower("invalid", f"the end was cut off: {missing}", contents.end)
    elif checkpoint.size <= header.seq or contents.roots.get(checkpoint.size) != checkpoint.root:
        last = checkpoint.size - 1
        what = f"record {last} was changed, or an earlier one was and the chain re-linked"
        report.lower("invalid", f"the records do not have the signed root: {what}", last)
    elif header.format != FORMAT:
        raise UsageError(f"{report.journal} has format {header.format}: use a newer otel-witness")
    return key


def _check_trust(key: VerifierKey, task: _Task, report: JournalReport) -> None:
    if task.given:
        if key.public_key not in task.given:
            report.lower("invalid", "it is signed by a key other than those given")
    elif all(signer.public_key != key.public_key for signer in task.own):
        whose = "a key that is not this home's" if task.own else "a key that nothing vouches for"
        report.lower("unpinned", f"it is signed by {whose}. Get the owner's key, and give --key")


def _check_saved(
    saved: SignedCheckpoint, key: VerifierKey, contents: Contents, report: JournalReport
) -> None:
    size, root = saved.checkpoint.size, saved.checkpoint.root
    try:
        saved.note.check(key)
    except EvidenceError:
        report.lower("diverged", f"the checkpoint given, of size {size}, is not signed by its key")
        return
    if size < contents.first:
        report.notes.append(f"The checkpoint of size {size} covers only records since pruned.")
        return
    report.rollback_checked = True
    if size > contents.end:
        was = f"it had {size} records, and now has {contents.end}"
        report.lower("diverged", f"it was rolled back: {was}", contents.end)
    elif contents.roots.get(size) != root:
        report.lower("diverged", f"it was rewritten: its first {size} records are not those saved")


def _check_tail(
    journal: Evidence,
    signed: SignedCheckpoint,
    contents: Contents,
    task: _Task,
    report: JournalReport,
) -> None:
    size = signed.checkpoint.size
    if contents.end > size:
        tail = f"records {size} to {contents.end - 1} are not signed yet"
        if _is_authentic(journal, signed, contents, task):
            report.notes.append(f"The vault shows that this home's key wrote them, but {tail}.")
        else:
            report.lower("incomplete", f"{tail}, and cannot be authenticated here", size)
    if contents.problem is not None:
        message = f"{contents.problem.message}, after the signed records, as a crash can leave it"
        report.lower("incomplete", message, contents.problem.seq)


def _is_authentic(
    journal: Evidence, signed: SignedCheckpoint, contents: Contents, task: _Task
) -> bool:
    key = VerifierKey.parse(journal.header().key or "").public_key
    with suppress(EvidenceError, OSError):
        vault = journal.payloads(signed, [one for one in task.own if one.public_key == key])
        if vault is not None:
            with closing(vault):
                return vault.read(contents.end - 1, contents.last_leaf) is not None
    return False


def _read_notable(contents: Contents, report: JournalReport) -> None:
    for record in contents.notable:
        if record.event == "gap":
            report.gaps.append(record)
            lost = "some" if record.count is None else record.count
            what = f"record {record.seq} is a gap: {lost} record(s) lost ({record.reason})"
            report.lower("incomplete", what, record.seq)
        elif record.event == "journal_open" and record.seq:
            report.lower("invalid", f"record {record.seq} opens the journal again", record.seq)
        elif record.event == "journal_open" and record.previous:
            report.notes.append(f"It succeeds {record.previous} (reason: {record.reason}).")
        elif record.event == "repair":
            report.notes.append(f"Record {record.seq} repairs a torn line of {record.count} bytes.")
        elif record.event == "erasure":
            report.notes.append(
                f"Record {record.seq} erases the content of {record.count} records."
            )
    if contents.first:
        report.notes.append(f"Records 0 to {contents.first - 1} were pruned, as it records.")


def _reconcile(found: list[tuple[JournalReport, Contents]]) -> int:
    """Close calls whose outcome is in another journal, and count each call once."""
    closed = {link for _, contents in found for link in contents.closed_elsewhere}
    copies: Counter[int] = Counter()
    for _, contents in found:
        copies.update(set(contents.late_calls))
    still_open = Counter(_key(call) for report, _ in found for call in report.open_calls)
    for report, _ in found:
        report.open_calls = [
            call
            for call in report.open_calls
            if (report.origin, call.seq) not in closed
            and copies[_key(call)] <= still_open[_key(call)]
        ]
    return sum(report.calls for report, _ in found) - (copies.total() - len(copies))


def _key(call: Record) -> int:
    with suppress(ValueError):
        return call_key(call.trace_id or "", call.span_id or "")
    return -1


def _missing_journals(
    saved: list[SignedCheckpoint], seen: list[JournalReport]
) -> list[JournalReport]:
    missing = []
    for origin in sorted({one.checkpoint.origin for one in saved} - {r.origin for r in seen}):
        report = JournalReport(origin, "", origin=origin, rollback_checked=True)
        report.lower("diverged", "a checkpoint of this journal was given, but it is not here")
        missing.append(report)
    return missing
