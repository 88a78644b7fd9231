"""Turns spans and messages that are known to be lost into a few gaps."""

import json
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice

from otel_witness.sources.otlp.batch import service_name
from otel_witness.sources.spans.assembly.assembler import Assembler
from otel_witness.sources.spans.assembly.batch_writer import OVERFLOW

INTERVAL = 60.0
"""Seconds for which further losses of one service and reason are added up in one gap."""
MAX_SERVICES = 256
"""In one message, and in one interval. The losses of any more go to `other_services`."""

_IN_JSON = re.compile(
    rb'"service(?:Name"|\.name"\s*,\s*"value"\s*:\s*\{\s*"stringValue")\s*:\s*'
    rb'("(?:[^"\\]|\\.){1,8192}")'
)
_IN_PROTOBUF = re.compile(rb"\n\x0cservice\.name\x12[\x80-\xff]?[\0-\x7f]\n([\x01-\x7f])")


def services_named(data: bytes) -> set[str]:
    """Return the services that a message names, though it cannot be decoded."""
    names = []
    for found in islice(_IN_JSON.finditer(data), 16 * MAX_SERVICES):
        with suppress(ValueError):
            names.append(json.loads(found[1]))
    for found in islice(_IN_PROTOBUF.finditer(data), 16 * MAX_SERVICES):
        if (end := found.end() + found[1][0]) <= len(data):
            with suppress(ValueError):
                names.append(data[found.end() : end].decode())
    return set(map(service_name, list(dict.fromkeys(names))[:MAX_SERVICES]))


class Losses:
    """The first loss of a service and reason is recorded at once, so that a kill cannot hide it."""

    def __init__(self, assembler: Assembler, clock: Callable[[], float] = time.monotonic) -> None:
        self._assembler, self._clock = assembler, clock
        self._waiting: Counter[tuple[str | None, str]] = Counter()
        self._recorded: set[tuple[str | None, str]] = set()
        self._services: set[str] = set()
        self._interval_ends = clock() + INTERVAL

    def add(self, reason: str, counts: Mapping[str, int]) -> None:
        for service, count in counts.items():
            if len(self._services) < MAX_SERVICES:
                self._services.add(service)
            self._waiting[service if service in self._services else OVERFLOW, reason] += count

    def record(self, *, everything: bool = False) -> None:
        """Write the gaps that are due. After a StorageError they are still waiting."""
        if not self._waiting:
            return
        if self._clock() >= self._interval_ends:
            self._interval_ends = self._clock() + INTERVAL
            self._recorded.clear()
            self._services.clear()
        due = {k: n for k, n in self._waiting.items() if everything or k not in self._recorded}
        self._assembler.record_losses(dict(due))
        self._waiting.subtract(due)
        self._waiting = +self._waiting
        self._recorded.update(due)
