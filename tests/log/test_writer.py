import json
import os
import random
import shutil
import stat
import threading
import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from otel_witness import files, scheduler, verify
from otel_witness.errors import UsageError
from otel_witness.keys.signers import load_signer
from otel_witness.log import file_writer, segments
from otel_witness.log.file_journal import FileJournal
from otel_witness.log.layout import folder_name
from otel_witness.log.opening import open_journal
from otel_witness.log.stored_keys import home_signer
from otel_witness.records.entries import Entry
from otel_witness.records.schema import attestation
from otel_witness.tlog.merkle import leaf_hash
from tests.support import calls, cli, record_runs, records, tool_span, traced, wait_until


def opened(home, name="shop"):
    return open_journal(home, name, home_signer(home))


def fill(journal, count):
    for n in range(count):
        journal.append([Entry(attestation("memory", count=n), b'{"n":%d}' % n)])


def segment(home, name="shop"):
    return max((home / "journals" / name / "records").iterdir())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def verdicts():
    return {report.journal: report.verdict for report in verify().journals}


def forge_line(path):
    last = path.read_bytes().splitlines()[-1]
    forged = json.loads(last) | {"prev": leaf_hash(last).hex(), "event": "memory"}
    forged |= {"seq": forged["seq"] + 1, "kind": "attestation"}
    with path.open("a") as file:
        print(json.dumps(forged, separators=(",", ":")), file=file)


def test_records_are_signed_without_a_flush(home):
    fill(opened(home), 3)
    wait_until(lambda: verify().journals[0].signed == 4)


def test_sync_makes_a_decision_durable_before_the_tool_runs(home, monkeypatch):
    synced = {}
    monkeypatch.setattr(scheduler, "later", lambda *_: None)
    monkeypatch.setattr(files, "sync_data", lambda fd: synced.update([extent(os.fstat(fd))]))
    with tool_span(traced(sync=True).get_tracer("t"), "refund"):
        for path in segment(home), *home.glob("vault/shop/*.vault"):
            assert extent(path.stat()) in synced.items()
        assert (verify().verdict, verify().journals[0].records) == ("valid", 3)


def extent(status):
    return status.st_ino, status.st_size


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-20], lambda data: data[:-20] + bytes(20)], ids=["cut", "zeros"]
)
def test_what_was_synced_is_signed_though_power_loss_spoils_a_later_record(
    home, monkeypatch, spoil
):
    monkeypatch.setattr(scheduler, "later", lambda *_: None)
    journal = opened(home)
    fill(journal, 2)
    with journal.locked() as end:
        end.roll()
    fill(journal, 2), journal.sync(), fill(journal, 1), journal.reset()
    vault = max(home.glob("vault/shop/*.vault"))
    vault.write_bytes(spoil(vault.read_bytes()))
    assert verify().journals[0].signed == 1
    record_runs()
    old, new = verify().journals
    assert (old.signed, old.records, old.verdict, new.verdict) == (5, 6, "incomplete", "valid")


def test_a_checkpoint_follows_the_sync_of_its_records(home, monkeypatch):
    journal, steps = opened(home), []
    monkeypatch.setattr(scheduler, "later", lambda *_: None)
    fill(journal, 1)
    wanted = {path.stat().st_ino for path in (segment(home), *home.glob("vault/shop/*.vault"))}
    monkeypatch.setattr(files, "sync_data", lambda fd: steps.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(files, "replace", lambda *_: steps.append("publish"))
    journal.seal()
    assert wanted <= set(steps[: steps.index("publish")])


@pytest.mark.parametrize("count", [254, 255, 256, 257, 1030])
def test_reopening_at_and_around_a_segment_edge(home, small_segments, count):
    for _ in range(2):
        journal = opened(home)
        fill(journal, count)
        journal.close()
    assert verdicts() == {"shop": "valid"}
    assert [r["payload"]["n"] for r in records()] == [*range(count)] * 2


def test_reopening_reads_only_the_end(home, small_segments, monkeypatch):
    journal = opened(home)
    fill(journal, 3000)
    journal.close()
    read, original = set(), segments.Segments.file
    monkeypatch.setattr(segments.Segments, "file", lambda s, n: read.add(n) or original(s, n))
    opened(home).close()
    assert 0 < len(read) <= 2 < len(list(segment(home).parent.iterdir()))


@pytest.mark.parametrize("spoil", [shutil.rmtree, lambda tree: (tree / "8").write_bytes(b"x" * 64)])
def test_the_tree_cache_is_rebuilt(home, spoil):
    journal = opened(home)
    fill(journal, 600)
    journal.close()
    tree = home / "journals/shop/tree"
    before = snapshot(tree)
    spoil(tree)
    record_runs()
    assert verdicts() == {"shop": "valid"}
    assert snapshot(tree) == before


def test_writers_in_threads_follow_each_other_across_segments(home, small_segments):
    journals = [opened(home) for _ in range(3)]
    threads = [threading.Thread(target=fill, args=(j, 400)) for j in journals * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    journals[0].seal()
    assert verdicts() == {"shop": "valid"}
    assert sorted(r["payload"]["n"] for r in records()) == sorted([*range(400)] * 6)


def test_a_torn_line_is_repaired_and_the_repair_recorded(home):
    record_runs()
    torn = b'{"seq":7,"prev":"ab' + b"c" * 900
    with segment(home).open("ab") as file:
        file.write(torn)
    assert verdicts() == {"shop": "incomplete"}
    record_runs()
    assert verdicts() == {"shop": "valid"}
    (repair,) = records("repair")
    assert (repair["seq"], repair["count"], repair["payload"]) == (7, len(torn), {"removed": torn})


def edit_last_line(path):
    path.write_bytes(path.read_bytes()[:-5] + b'xx"}\n')


def cut_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize(
    ("damage", "verdict"),
    [(forge_line, "incomplete"), (edit_last_line, "invalid"), (cut_last_line, "invalid")],
)
def test_a_damaged_journal_is_left_as_it_is_and_never_signed(home, damage, verdict):
    record_runs()
    damage(segment(home))
    before = snapshot(home / "journals/shop")
    assert cli("seal").exit_code == 1
    record_runs()
    record_runs()
    assert snapshot(home / "journals/shop") == before
    assert verdicts() == {"shop": verdict, "shop~2": "valid"}
    header = records("journal_open", home / "journals/shop~2")[0]
    assert (header["previous"], header["reason"]) == ("shop", "damaged")


def test_a_line_forged_under_a_running_writer_is_never_signed(home):
    provider = traced()
    with tool_span(provider.get_tracer("t"), "refund"):
        provider.force_flush()
        forge_line(segment(home))
    provider.shutdown()
    report = verify()
    assert [(j.signed, j.verdict) for j in report.journals] == [(3, "incomplete"), (4, "valid")]
    assert not report.open_calls  # the successor holds the outcome, and names the decision


def test_a_journal_deleted_under_a_running_writer_leaves_a_gap(home):
    provider = traced()
    with tool_span(provider.get_tracer("t"), "refund"):
        provider.force_flush()
        shutil.rmtree(home / "journals/shop")
    provider.shutdown()
    assert verdicts() == {"shop~2": "incomplete"}
    assert [(gap["reason"], gap["count"]) for gap in records("gap")] == [("removed", 1)]


def test_a_journal_restored_without_its_vault_goes_on(home):
    record_runs()
    shutil.rmtree(home / "vault")
    record_runs()
    record_runs()
    assert verdicts() == {"shop": "valid"}
    assert ["payload" in decision for decision, _ in calls()] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("is_written_meanwhile", [True, False])
def test_a_thread_in_a_crowd_returns_only_once_its_records_are_written(
    home, monkeypatch, is_written_meanwhile
):
    journal, asleep, woken = opened(home), threading.Event(), threading.Event()
    entries = [Entry(attestation("memory", count=n)) for n in range(2)]

    def sleep(seconds):
        asleep.set()
        woken.wait(60)

    monkeypatch.setattr(file_writer, "time", SimpleNamespace(monotonic=float, sleep=sleep))
    monkeypatch.setattr(file_writer, "_CROWDED_RECORDS", 0)
    thread = threading.Thread(target=journal.append, args=(entries,))
    with journal.locked() as appender:
        thread.start()
        assert asleep.wait(60)
        if is_written_meanwhile:
            appender.write(entries)
        woken.set()
        thread.join(60 if is_written_meanwhile else 0.05)
        assert thread.is_alive() != is_written_meanwhile
    thread.join()
    journal.seal()
    assert [record["count"] for record in records("memory")] == [0, 1]
    assert verdicts() == {"shop": "valid"}


def test_no_background_sync_touches_a_journal_once_it_is_closed(home, monkeypatch):
    began, ended, sync = threading.Event(), threading.Event(), FileJournal.sync

    def late_sync(journal, *args, **kwargs):
        if journal.dirs.name != "late":
            sync(journal, *args, **kwargs)
            return
        began.set()
        wait_until(lambda: journal._appender is None)
        time.sleep(0.05)
        sync(journal, *args, **kwargs)
        ended.set()

    monkeypatch.setattr(FileJournal, "sync", late_sync)
    monkeypatch.setattr(scheduler, "_TASK_PATIENCE", 60)
    provider = traced("late")
    with tool_span(provider.get_tracer("test"), "refund", {}, "call_1"):
        assert began.wait(60)
    provider.shutdown()
    assert ended.is_set()
    assert not [journal for journal in file_writer._open if journal.dirs.name == "late"]


def test_a_stopped_lock_holder_does_not_hang_the_agent(home, monkeypatch):
    monkeypatch.setattr(files, "LOCK_PATIENCE", 0.05)
    record_runs()
    with files.FileLock(home / "vault/shop/lock"):
        record_runs()
    assert verdicts() == {"shop": "valid", "shop~2": "valid"}
    assert len(calls()) == 4


def test_another_keys_journal_is_never_written_to(home):
    record_runs()
    before = snapshot(home / "journals/shop")
    record_runs(key=bytes(32))
    assert snapshot(home / "journals/shop") == before
    record_runs()
    assert [(j.journal, j.calls) for j in verify().journals] == [("shop", 4), ("shop~2", 2)]


def test_any_name_has_a_journal_of_its_own_inside_the_home(home):
    names = ["请求", "退款", "../x", "a/b", "a-b", "A-b", "shop~2", ".", "x" * 500, "\udc80"]
    for name in names:
        fill(opened(home, name), 1)
    assert len({folder_name(name).lower() for name in names}) == len(names)
    assert list(verdicts().values()) == ["valid"] * len(names)
    assert os.listdir(home.parent) == ["home"]


def test_keys_and_vault_are_private(home):
    record_runs()
    modes = [
        stat.S_IMODE((home / part).stat().st_mode) for part in ("keys", "vault", "keys/signing.key")
    ]
    assert modes == [0o700, 0o700, 0o600]


def test_a_key_in_any_of_its_forms(home, tmp_path, monkeypatch):
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf\r\n" + pem.replace(b"\n", b"\r\n"))
    for form in pem.decode(), key.private_bytes_raw().hex().upper(), str(tmp_path / "key"):
        monkeypatch.setenv("OTEL_WITNESS_KEY", form)
        record_runs()
    assert verdicts() == {"shop": "valid"}
    assert not (home / "keys").exists()


def test_a_bad_key_is_named_and_not_repeated(monkeypatch):
    monkeypatch.setenv("OTEL_WITNESS_KEY", "hunter2")
    with pytest.raises(UsageError, match="OTEL_WITNESS_KEY") as error:
        traced()
    assert "hunter2" not in str(error.value)


def test_each_agent_can_have_a_key_that_stays_in_its_kms():
    class Kms:
        def __init__(self):
            self._key = load_signer(os.urandom(32))
            self.public_key = self._key.public_key

        def sign(self, message):
            return self._key.sign(message)

    kms = Kms()
    record_runs(key_for={"triage": kms}.get)
    assert verify(keys=[kms.public_key]).verdict == "valid"
    assert "payload" not in calls()[0][0]
    decision, _ = calls(keys=[kms])[0]
    assert (decision["journal"], decision["payload"]["arguments"]) == ("triage", {"account": "A-0"})


@pytest.mark.parametrize("seed", range(3))
def test_single_records_and_batches_of_two_writers_make_one_chain(home, small_segments, seed):
    chance, writers, entries, short = random.Random(seed), [opened(home), opened(home)], [], 0
    while len(entries) < 900:
        if chance.random() < 0.1:
            writers.reverse()
        if chance.random() < 0.01:
            writers[0].close()
        size = chance.choices([10, 100_000], [100, 1])[0]
        entries.append(entry := Entry(attestation("memory"), b'{"n":"%b"}' % (b"x" * size)))
        if chance.random() < 0.9 and writers[0].try_append(entry):
            short += 1
        else:
            assert entry.ref.origin is None
            writers[0].append([entry])
        assert not writers[0].try_append(entry)  # it is stored once
    for writer in writers:
        writer.close()
    assert short > 200
    assert [entry.ref.seq for entry in entries] == list(range(1, 901))
    assert len(list(segment(home).parent.iterdir())) > 3
    assert verdicts() == {"shop": "valid"}
