"""Runs what a server does beside its requests: tasks, sweeps and other processes."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from otel_witness.errors import WitnessError


@asynccontextmanager
async def tasks(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run coroutines during a block, and cancel them at its end."""
    running = list(map(asyncio.create_task, work))
    try:
        yield
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def keep_sweeping(sweep: Callable[[], object], seconds: float, first: float = 0) -> None:
    """Call `sweep` on a thread at intervals, beginning after `first` seconds."""
    await asyncio.sleep(first)
    while True:
        with suppress(WitnessError):  # a request that needs the store reports it
            await asyncio.to_thread(sweep)
        await asyncio.sleep(seconds)


async def start_worker(module: str, **options: Any) -> Process:
    """Run a module of this package beside the store, where a terminal's signals do not reach."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))  # as for a `python:` key
    environment = os.environ | {"PYTHONPATH": paths}
    environment.pop("OTEL_WITNESS_SERVER", None)
    command = sys.executable, "-P", "-m", f"{__package__}.{module}"
    return await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, env=environment, process_group=0, **options
    )
