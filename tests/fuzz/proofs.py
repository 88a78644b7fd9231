"""Proof files. The second mode changes the record and content behind the base64."""

from contextlib import suppress

from otel_witness import prove, read_records
from otel_witness.errors import EvidenceError
from otel_witness.tlog.proof_file import ProofFile
from tests.fuzz import scene
from tests.fuzz.harness import JSON_WORDS, remembered


class Harness:
    words = (*JSON_WORDS, b"extra ", b"index ", "— ".encode(), b"A" * 43 + b"=\n")

    def __init__(self, folder):
        self.file, home = folder / "input.tlog-proof", folder / "home"
        proofs = remembered(folder, lambda: self._make(home))
        self.auditor, self.true = scene.Auditor(home), list(read_records(home=home))
        self.proof = ProofFile.parse(proofs[0])
        self.seeds = [b"\1" + self.proof.extra, *(b"\0" + proof for proof in proofs)]

    def _make(self, home):
        scene.record(home)
        return [prove(4, home=home, disclose=True), prove(0, home=home), prove(13, home=home)]

    def __call__(self, data):
        mode, body = data[:1], data[1:]
        if mode == b"\1":
            body = bytes(self.proof._replace(extra=body))
        with suppress(EvidenceError):
            assert bytes(ProofFile.parse(body)) == body
        self.file.write_bytes(body)
        self.auditor.check(self.file, self.true)
