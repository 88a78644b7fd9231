"""Reads what a verifier is told to trust: public keys and saved checkpoints."""

import os
from collections.abc import Iterable
from pathlib import Path

from otel_witness.errors import EvidenceError, UsageError
from otel_witness.journal.checkpoints import SignedCheckpoint
from otel_witness.journal.keys import read_key_file
from otel_witness.journal.layout import StrPath
from otel_witness.tlog.note import ED25519, VerifierKey

PublicKey = VerifierKey | bytes | StrPath
"""A vkey, a file of vkeys, or the 32 raw bytes."""


def public_keys(given: Iterable[PublicKey] | PublicKey) -> set[bytes]:
    keys: set[bytes] = set()
    for one in [given] if isinstance(given, VerifierKey | bytes | str | os.PathLike) else given:
        if isinstance(one, VerifierKey):
            keys.add(_log_key(one))
        elif isinstance(one, bytes) and len(one) == 32:
            keys.add(one)
        elif isinstance(one, str | os.PathLike):
            keys.update(map(_log_key, _parse(os.fspath(one))))
        else:
            raise UsageError("a public key is a vkey, a file that holds one, or 32 raw bytes")
    return keys


def _parse(text: str) -> list[VerifierKey]:
    path = os.path.expanduser(text)
    if not os.path.exists(path):
        if "+" not in text:  # not repeated, as it may be a private key given by mistake
            raise UsageError("the key given is no file, and no public key as `key show` prints it")
        return [VerifierKey.parse(text)]
    lines = [line.strip() for line in read_key_file(Path(path)).splitlines()]
    try:
        keys = [VerifierKey.parse(line) for line in lines if line and not line.startswith("#")]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if not keys:
        raise UsageError(f"{path} holds no key")
    return keys


def _log_key(key: VerifierKey) -> bytes:
    if key.algorithm != ED25519 or len(key.public_key) != 32:
        raise UsageError(f"{key.name} is not a journal's Ed25519 key; is it a witness's?")
    return key.public_key


def saved_checkpoints(given: Iterable[StrPath | bytes] | StrPath | bytes) -> list[SignedCheckpoint]:
    found = []
    for one in [given] if isinstance(given, bytes | str | os.PathLike) else given:
        try:
            if isinstance(one, bytes):
                found.append(SignedCheckpoint.parse(one))
            else:
                found.append(SignedCheckpoint.read(Path(one).expanduser()))
        except EvidenceError as error:
            name = "the checkpoint given" if isinstance(one, bytes) else os.fspath(one)
            raise UsageError(f"{name} cannot be read as a checkpoint: {error}") from None
    return found
