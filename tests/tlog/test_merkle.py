import hashlib
import json
from base64 import b64decode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_witness.errors import EvidenceError
from otel_witness.tlog import proofs
from otel_witness.tlog.merkle import Range, leaf_hash
from tests.support import SHARED, needs_shared

LEAVES = [leaf_hash(b"%d" % n) for n in range(300)]


def plain_root(leaves):
    """RFC 6962's own recursive definition."""
    if len(leaves) <= 1:
        return leaves[0] if leaves else hashlib.sha256().digest()
    split = 1
    while split * 2 < len(leaves):
        split *= 2
    return hashlib.sha256(b"\1" + plain_root(leaves[:split]) + plain_root(leaves[split:])).digest()


def node(level, index):
    return plain_root(LEAVES[index << level : index + 1 << level])


def damaged(proof):
    for n, digest in enumerate(proof):
        yield [*proof[:n], bytes([digest[0] ^ 1]) + digest[1:], *proof[n + 1 :]]
    yield [*proof, LEAVES[0]]


@given(st.lists(st.integers(0, len(LEAVES)), max_size=6))
def test_ranges_cut_anywhere_join_to_the_same_root(cuts):
    tree = Range()
    for end in sorted(cuts):
        piece = Range(tree.end)
        piece.extend(LEAVES[tree.end : end])
        tree.join(piece)
        assert tree.root() == plain_root(LEAVES[:end])


@pytest.mark.parametrize("size", range(1, 35))
def test_every_proof_in_a_small_tree_holds_and_no_damaged_one_does(size):
    root = plain_root(LEAVES[:size])
    for index in range(size):
        proof = proofs.prove_inclusion(node, index, size)
        proofs.check_inclusion(LEAVES[index], index, size, proof, root)
        for bad in damaged(proof):
            with pytest.raises(EvidenceError):
                proofs.check_inclusion(LEAVES[index], index, size, bad, root)
        old, old_root = index + 1, plain_root(LEAVES[: index + 1])
        proof = proofs.prove_consistency(node, old, size)
        proofs.check_consistency(old, old_root, size, root, proof)
        for bad in damaged(proof):
            with pytest.raises(EvidenceError):
                proofs.check_consistency(old, old_root, size, root, bad)


def check_inclusion_case(case, proof):
    leaf, root = b64decode(case["leafHash"]), b64decode(case["root"])
    proofs.check_inclusion(leaf, case["leafIdx"], case["treeSize"], proof, root)


def check_consistency_case(case, proof):
    old, new = b64decode(case["root1"]), b64decode(case["root2"])
    proofs.check_consistency(case["size1"], old, case["size2"], new, proof)


@needs_shared
@pytest.mark.parametrize(
    ("kind", "check"),
    [("inclusion", check_inclusion_case), ("consistency", check_consistency_case)],
)
def test_agrees_with_the_transparency_dev_vectors(kind, check):
    files = list((SHARED / "vectors/transparency-dev-merkle" / kind).rglob("*.json"))
    assert len(files) == 98
    for file in files:
        case = json.loads(file.read_text())
        try:
            check(case, [b64decode(digest) for digest in case["proof"] or ()])
            refused = False
        except EvidenceError:
            refused = True
        assert refused == case["wantErr"], file
