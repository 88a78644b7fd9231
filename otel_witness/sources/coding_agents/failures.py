"""Leaves word of events that hooks could not record, for a later hook to make a gap of."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from otel_witness.files import make_private_folder
from otel_witness.home import find_home
from otel_witness.log.layout import folder_name
from otel_witness.log.loss_markers import LossMarker, abandoned
from otel_witness.recording.destinations import named_service
from otel_witness.settings import PREFIX
from otel_witness.sources.coding_agents.hosts import sender_of
from otel_witness.sources.coding_agents.protocol import private_folder
from otel_witness.sources.coding_agents.tags import tag


def mark_lost(event: bytes) -> None:
    """Leave a loss marker, which `verify` reports and the journal's next writer makes a gap."""
    server = os.environ.get(PREFIX + "SERVER", "").strip()
    marker = new_marker(find_home(), server, named_service() or sender_of(event).name)
    marker.note_count(1)
    marker.abandon()


def marker_homes(home: Path, server: str | None) -> list[Path]:
    """List where markers may be. A sender needs no home, so it has a temporary folder too."""
    if server:
        with suppress(OSError, ValueError):
            return [home, Path(private_folder(), f"lost-{tag(urlsplit(server).netloc)}")]
    return [home]


def is_owed(homes: list[Path], service: str) -> bool:
    """Return whether a hook has left word of a loss that is not yet a gap."""
    return any(folder == folder_name(service) for home in homes for folder, _ in abandoned(home))


def new_marker(home: Path, server: str | None, service: str) -> LossMarker:
    return LossMarker(
        next(filter(_is_writable, marker_homes(home, server)), home), folder_name(service)
    )


def _is_writable(home: Path) -> bool:
    with suppress(OSError):
        make_private_folder(home / "vault")
    return os.access(home / "vault", os.W_OK)
