"""The call of a framework's function that a hook stands in for, and its arguments by name."""

import inspect
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from msgspec import Struct

from otel_witness.sources.python.calls import ToolCall
from otel_witness.sources.python.handle import Handle, safely
from otel_witness.sources.python.streams import relay, stream, stream_async

Read = Callable[[Any, Any], object]
"""Takes a handle, and the function's result or each of its items."""
Picker = Callable[[Any, Any], Sequence[Any]]
"""Takes a call's positional and keyword arguments, and gives those of a hook."""

_KEYWORD = 1 << 30
"""The position of a parameter that has none."""
_NOTHING = object()


class Parameters:
    """A function's signature. A method's first parameter is `self`, whatever it is called."""

    def __init__(self, function: Any, is_method: bool) -> None:
        self._name = getattr(function, "__qualname__", repr(function))
        self.positions: dict[str, int] = {"self": 0} if is_method else {}
        self._defaults: dict[str, Any] = {}
        for position, one in enumerate(inspect.signature(function).parameters.values()):
            if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                self.positions[one.name] = _KEYWORD if one.kind == one.KEYWORD_ONLY else position
                self._defaults[one.name] = None if one.default is one.empty else one.default

    def picker(self, hook: Any) -> Picker:
        """Return what finds a hook's arguments among a call's. Raises if it cannot have one."""
        plan = []
        for one in list(inspect.signature(hook).parameters.values())[1:]:
            if one.name not in self.positions and one.default is one.empty:
                raise AttributeError(f"{self._name} has no parameter {one.name!r}")
            default = self._defaults.get(one.name, one.default)
            plan.append((one.name, self.positions.get(one.name, _KEYWORD), default))

        def pick(args: Any, kwargs: Any) -> list[Any]:
            count, values = len(args), []
            for name, at, other in plan:  # a comprehension would be a further call in Python 3.11
                values.append(args[at] if at < count else kwargs.get(name, other))
            return values

        return pick


class Original(Struct, eq=False):
    """Calling it runs the function. Keywords replace the arguments of those names."""

    function: Any
    args: Any
    kwargs: Any
    _form: str
    _parameters: Any = None
    _result: Any = _NOTHING
    raised: BaseException | None = None

    def __call__(self, /, **changes: Any) -> Any:
        args, kwargs = self._changed(changes) if changes else (self.args, self.kwargs)
        try:
            self._result = self.function(*args, **kwargs)
        except Exception as error:
            self.raised = error
            raise
        return self._result

    def _changed(self, changes: dict[str, Any]) -> tuple[Any, Any]:
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in changes.items():
            if (position := self._parameters.positions[name]) < len(args):
                args[position] = value
            else:
                kwargs[name] = value
        return args, kwargs

    @property
    def is_async(self) -> bool:
        return self._form in ("coroutine", "async generator")

    @property
    def has_ended(self) -> bool:
        return self.raised is not None or self._result is not _NOTHING

    def repeat(self) -> Any:
        """Return or raise what the function did. It runs now only if it has not yet."""
        if self.raised is not None:
            raise self.raised
        return self() if self._result is _NOTHING else self._result

    def like(self, function: Callable[[], Any]) -> "Original":
        """Return a call of a plain function that is awaited if this one is."""
        return Original(function, (), {}, self._form)

    def inside(self, handle: Handle | None, read: Read | None = None) -> Any:
        """Run the function, of any kind, as the run or call that `handle` reports, if any.

        `read` takes the result in place of `handle.result`, or sees each item of a generator.
        """
        if handle is None:
            return self()
        if self._form == "plain":
            with handle:  # type: ignore[attr-defined]
                safely(read or _keep, handle, result := self())
            return result
        see = None if read is None else lambda item: read(handle, item)
        if self._form == "async generator":
            if isinstance(handle, ToolCall):
                return _admitted(handle, self, see)
            return stream_async(handle, self, see, start=True)
        if isinstance(handle, ToolCall):
            handle.start().admit()
        return stream(handle, self, see, start=not isinstance(handle, ToolCall))


class AwaitedOriginal(Original, eq=False):
    """The call of a coroutine function."""

    async def __call__(self, /, **changes: Any) -> Any:
        args, kwargs = self._changed(changes) if changes else (self.args, self.kwargs)
        try:
            self._result = await self.function(*args, **kwargs)
        except Exception as error:
            self.raised = error
            raise
        return self._result

    def like(self, function: Callable[[], Any]) -> Original:
        async def coroutine() -> Any:
            return function()

        return AwaitedOriginal(coroutine, (), {}, self._form)

    async def inside(self, handle: Any, read: Read | None = None) -> Any:
        if handle is None:
            return await self()
        async with handle:
            safely(read or _keep, handle, result := await self())
        return result


def _keep(handle: Handle, result: Any) -> None:
    handle.result = result


@relay
async def _admitted(call: ToolCall, begin: Any, see: Any) -> AsyncGenerator[Any, Any]:
    await call.start().admit_async()
    return stream_async(call, begin, see)
