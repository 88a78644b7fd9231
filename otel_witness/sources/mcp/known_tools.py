"""Keeps the digests of an MCP server's tools as they were last recorded, wherever records go."""

import json
import time
from hashlib import sha256

import msgspec

from otel_witness import files
from otel_witness.api.tools import PATH, KnownTools
from otel_witness.log.layout import known_tools_file
from otel_witness.log.state import Row, State
from otel_witness.log.state_tables import open_state
from otel_witness.settings import Settings

KIND = "mcp-tools"

_KEPT = 400 * 86400
_TIMEOUT = 1.0

Digests = dict[str, str]


def exchange(state: State, given: KnownTools) -> KnownTools:
    """Store the digests given, or else fill in the stored ones."""
    name = ascii((given.service, given.server))
    if given.digests is None:
        return KnownTools(given.service, given.server, json.loads(state.get(name) or b"{}"))
    row = Row(json.dumps(given.digests).encode(), int((time.time() + _KEPT) * 1e6))
    state.update([name], lambda rows: rows.update({name: row}))
    state.remove_expired()
    return given


class ToolDigests:
    """Each method raises OSError, ValueError or a WitnessError."""

    def __init__(self, settings: Settings, service: str, identity: str) -> None:
        self._settings, self._service = settings, service
        self._file = known_tools_file(settings.home, f"{service}\0{identity}")
        self._server = sha256(identity.encode(errors="surrogateescape")).hexdigest()[:32]
        self._is_local = settings.server is None and settings.database is None

    def load(self) -> Digests:
        try:
            if self._is_local:
                return msgspec.convert(json.loads(self._file.read_bytes()), Digests)
            return self._exchange(None)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    def save(self, digests: Digests) -> None:
        if not self._is_local:
            self._exchange(digests)
            return
        files.make_private_folder(self._file.parent)
        with files.FileLock(self._file.with_name("lock")):
            files.replace(self._file, json.dumps(digests).encode(), 0o600)

    def _exchange(self, digests: Digests | None) -> Digests:
        settings, given = self._settings, KnownTools(self._service, self._server, digests)
        if settings.server is None:
            return exchange(open_state(settings.store, KIND, settings.key), given).digests or {}
        from otel_witness.api.client import Server

        return Server(settings.server).ask("POST", PATH, KnownTools, given, _TIMEOUT).digests or {}
