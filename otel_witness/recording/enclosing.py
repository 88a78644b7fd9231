"""Finds the run or call that the running code is inside.

A context variable says so, but can be out of date in three ways. A generator shares its context
with its consumer. An interruption can leave a `with` block without calling its exit. And a process
pool's worker is forked from whichever run first uses the pool. Each would sign the wrong user.
"""

import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType

from otel_witness import process
from otel_witness.recording.events import (
    CONTEXT,
    CURRENT,
    INHERITED,
    Activity,
    Context,
    inherited,
    next_order,
)

_POOLS = ("concurrent.futures.process", "multiprocessing.pool")

_in_generators: dict[int, list[Activity]] = {}
"""The open activities of each generator's frame, by the frame's id, outermost first."""
_contexts_in_generators: dict[int, list[Activity]] = {}
_foreign_below = 0
"""In a pool's worker, the order of the first activity that is its own."""


class Block:
    """A `with` block that the program wrote around an activity."""

    def __init__(
        self, activity: Activity, exit: Callable[[], object] | None, generator: FrameType | None
    ) -> None:
        """Attach the block to `activity`.

        `exit` is a weak reference to what the `with` statement holds until it is left.
        """
        self._exit, self._frame, self._task = exit, id(generator) if generator else 0, _task()
        self._is_closed = False
        self._open = _contexts_in_generators if type(activity) is Context else _in_generators
        if generator is not None:
            self._open.setdefault(self._frame, []).append(activity)
        activity.block = self

    def close(self, activity: Activity) -> None:
        self._exit, self._is_closed = None, True
        if activity in (activities := self._open.get(self._frame, [])):
            activities.remove(activity)
            if not activities:
                self._open.pop(self._frame, None)

    def is_left(self) -> bool:
        """Return whether the running code is outside the block, though its context says not."""
        if self._exit is not None and self._exit() is None:
            return True
        if not self._frame:
            return False
        return self._is_closed or (self._task == _task() and self._frame not in _stack())


def enclosing(by_span: Activity | None = None) -> Activity | None:
    """Return the inner of what a parent span says and what this task or thread is inside."""
    here = CURRENT.get()
    if here is not None and (here.block or here.abandoned or _foreign_below):
        here = _still_inside(here)
    if here is None and INHERITED.get() is not None:
        here = _still_inside(inherited())
    if _in_generators:
        here = _resumed(here, _in_generators)
    if by_span is None or by_span is here:
        return here
    if by_span.block or by_span.abandoned or _foreign_below:
        by_span = _still_inside(by_span)
    return by_span if here is None or (by_span and by_span.order > here.order > 0) else here


def current_context() -> Activity | None:
    """Return the innermost block of `otel_witness.context` that the running code is inside."""
    here = None if CONTEXT.get() is None else _still_inside(inherited(CONTEXT))
    return _resumed(here, _contexts_in_generators) if _contexts_in_generators else here


def _still_inside(activity: Activity | None) -> Activity | None:
    while activity and (activity.abandoned or (activity.block and activity.block.is_left())):
        activity = activity.parent
    return None if activity is None or 0 < activity.order < _foreign_below else activity


def _resumed(here: Activity | None, by_frame: dict[int, list[Activity]]) -> Activity | None:
    """Return the activity of a running generator, or `here` if there is none or it is inside."""
    for frame in _stack():
        if running := by_frame.get(frame, [])[-1:]:
            above = here
            while above is not None and above is not running[0]:
                above = above.parent
            return running[0] if above is None else here
    return here


def _stack() -> list[int]:
    found, frame = [], sys._getframe().f_back
    while frame is not None:
        found.append(id(frame))
        frame = frame.f_back
    return found


def _task() -> tuple[int, int]:
    asyncio = sys.modules.get("_asyncio")
    is_running = asyncio is not None and asyncio._get_running_loop() is not None
    return get_ident(), id(sys.modules["asyncio"].current_task()) if is_running else 0


def _after_fork() -> None:
    global _foreign_below
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__") not in _POOLS:
        frame = frame.f_back
    if frame is not None:
        _foreign_below = next_order()


process.on_fork(_after_fork)
