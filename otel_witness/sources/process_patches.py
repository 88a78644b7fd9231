"""Makes the changes to the standard library and OpenTelemetry that any recording needs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from otel_witness import locks
from otel_witness.interrupts import pass_interruption
from otel_witness.sources.patches import Patches

_patches: Patches | None = None
_added: dict[Callable[[Patches], None], Patches] = {}


def install() -> None:
    """Install them, unless they are in place. Nothing is imported for this alone."""
    if _patches is None and not sys.is_finalizing():
        locks.atomically(_install)


def add(installer: Callable[[Patches], None]) -> None:
    """Install them, and with them those of `installer`, which not every program needs."""
    install()
    if _added.get(installer) is not _patches:
        locks.atomically(_add, installer)


def _add(installer: Callable[[Patches], None]) -> None:
    if _patches is not None and _added.get(installer) is not _patches:
        _added[installer] = _patches
        installer(_patches)


def _install() -> None:
    global _patches
    if _patches is None:
        _patches = patches = Patches()
        patches.when_imported("opentelemetry.trace", lambda _: _follow_context(patches))
        patches.when_imported(
            "opentelemetry.sdk.trace", lambda sdk: patches.wrap(sdk.logger, "exception", _logged)
        )


def _follow_context(patches: Patches) -> None:
    from otel_witness.sources import threads, users

    users.install(patches)
    threads.install(patches)
    patches.when_imported(
        "concurrent.futures.process", lambda m: _pools().wrap_executor(patches, m)
    )
    patches.when_imported("multiprocessing.pool", lambda m: _pools().wrap_pool(patches, m))
    patches.when_imported(
        "multiprocessing.process", lambda m: patches.wrap(m.BaseProcess, "start", _start_child)
    )
    patches.when_imported("multiprocessing.queues", partial(_wrap_queues, patches))


def _wrap_queues(patches: Patches, module: Any) -> None:
    """Leave out `SimpleQueue`, as also pipes: their senders block once 64 kB are unread."""
    for kind in module.Queue, module.JoinableQueue:
        patches.wrap(kind, "put", _put)


def _put(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    """Send the calls that a model has asked for with an item. A subclass may look at its items."""
    is_plain = type(queue).__module__ == "multiprocessing.queues"
    if is_plain and "otel_witness.sources.models.calls" in sys.modules:
        from otel_witness.sources.shared_requests import for_queue

        if args:
            args = for_queue(args[0]), *args[1:]
        elif "obj" in kwargs:
            kwargs["obj"] = for_queue(kwargs["obj"])
    return wrapped(*args, **kwargs)


def _start_child(wrapped: Any, child: Any, args: Any, kwargs: Any) -> Any:
    """Give a child that is started afresh the calls that a model has asked for, if it has."""
    if "otel_witness.sources.models.calls" in sys.modules:
        from otel_witness.sources.shared_requests import ForChild

        getattr(child, "_config", {})["otel_witness_requests"] = ForChild()
    return wrapped(*args, **kwargs)


def _pools() -> Any:
    from otel_witness.sources import process_pools

    return process_pools


def _logged(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Raise an interruption of a processor again, where the SDK would log and swallow it."""
    if (error := sys.exception()) is not None:
        pass_interruption(error)
    return wrapped(*args, **kwargs)


def remove() -> None:
    global _patches
    patches, _patches = _patches, None
    if patches is not None:
        patches.undo()
