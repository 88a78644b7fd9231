"""Records the calls that are known only from a model's reply, and ends those left waiting."""

from collections import Counter
from collections.abc import Collection
from copy import copy

from msgspec import UNSET

from otel_witness import process
from otel_witness.errors import GuardrailViolation
from otel_witness.recording import outcomes
from otel_witness.recording.call_table import CallTable
from otel_witness.recording.conversations import Conversation, SentResult
from otel_witness.recording.events import Call
from otel_witness.recording.requested import Waiting
from otel_witness.sources.models import model_call, unseen
from otel_witness.sources.models.data import plain
from otel_witness.sources.models.model_call import SOURCE
from otel_witness.sources.models.wire import ToolResult, ToolUse
from otel_witness.sources.python.calls import ToolCall
from otel_witness.sources.python.handle import active_runtime

NO_RESULT = "The model asked for this call, and no result was sent back. It may not have run."
FORCED = (
    "The program made the model give this call, as is done for structured output, and sent no "
    "result back. It may not have run."
)
NO_PROVIDERS_RESULT = "The provider made this call, and no reply had its result."
AMBIGUOUS = "A result was sent back, and it cannot be told whether it was this call's or another's."
WITHHELD = "The program was not given this call, as another in the same reply was refused."

_tables: set[CallTable] = set()
"""Those in which calls may be waiting."""


class ModelsCall(ToolCall):
    """A call that a model asked the program for, or that its provider has made."""

    __slots__ = ()

    def __init__(self, use: ToolUse, here: Call) -> None:
        arguments, call_id = plain(use.arguments), use.call_id or None
        late, why = use.by_provider, use.reasoning
        super().__init__(SOURCE, use.tool, arguments, call_id=call_id, reasoning=why, late=late)
        call = self.activity
        call.requested = not late
        if type(arguments) is str:
            call.cut = use.cut
        call.parent, call.service, call.trace_id = here.parent, here.service, here.trace_id
        call.user_id, call.conversation_id = here.user_id, here.conversation_id
        call.attributes = here.attributes

    @classmethod
    def locate(cls) -> Call:
        """Return where, and for whom, a call would be made now. A stream may be read elsewhere."""
        probe = cls(ToolUse("", "", None), Call())
        probe._find_place()
        probe._join_spans()
        return probe.activity

    def _start(self, *, emit: bool = True) -> None:
        """Record the decision. It is the first description of its call, and so joins no other."""
        self._owns = True
        self._runtime.calls.start(self.activity)

    def wait(self, waiting: Waiting) -> None:
        """Leave the call for its result, or for whichever hook or span sees it run."""
        table = self._runtime.calls
        _tables.add(table)
        if self.activity.requested:
            self.activity.described_by = ()
        for oldest in table.merger.requested.add(waiting):
            _give_up(table, oldest)

    def withhold(self, error: BaseException) -> None:
        """End a call that the program will not get, because `error` takes its reply's stead."""
        call = self.activity
        if call.ref is None:
            self.start()
            call.judgement = None  # it is neither judged nor counted
        if isinstance(error, GuardrailViolation):
            if call.judgement is not None:
                call.judgement.refusal = WITHHELD  # so that it stops counting in tallies
            self.finish("denied", WITHHELD)
        else:
            self.finish("cancelled")


class RevisedCall(ModelsCall):
    """A call whose arguments a stream has changed. It keeps its decision, and is judged again."""

    __slots__ = ("_use", "_waiting")

    def __init__(self, use: ToolUse, waiting: Waiting) -> None:
        self._set_up(SOURCE)
        self.activity, self._use, self._waiting = waiting.call, use, waiting

    @staticmethod
    def can_revise(use: ToolUse, waiting: Waiting) -> bool:
        """Return False once the call may have begun to run, or if it is now of another tool."""
        is_free = not (waiting.is_taken or waiting.call.ended) and waiting.token is None
        return is_free and waiting.call.name == use.tool

    def _start(self, *, emit: bool = True) -> None:
        call, self._owns = self.activity, True
        call.input = self._waiting.arguments = plain(self._use.arguments)
        call.cut = self._use.cut
        self._runtime.recorder.note_arguments(call, call.input)

    def wait(self, waiting: Waiting) -> None:
        """Do nothing, since the call waits already."""

    def withhold(self, error: BaseException) -> None:
        if not self.activity.ended and self._waiting.take():
            self._owns = True
            super().withhold(error)


def identify(result: ToolResult, counts: Counter[int]) -> SentResult:
    """Return what tells a result from others, and count it among those of its request."""
    use = result.use
    tool, arguments = (use.tool, plain(use.arguments)) if use else (result.tool, UNSET)
    digest = hash((result.call_id, tool, repr(arguments), repr(result.content)))
    counts[digest] += 1
    return SentResult(result.call_id, tool, arguments, digest, counts[digest])


def answer(
    result: ToolResult, sent: SentResult, conversation: Conversation, turns: Collection[int] | None
) -> Waiting | None:
    """End the waiting call that a result is for. With `turns`, it must be from one of those."""
    table = active_runtime().calls
    found = table.merger.requested.answer(sent, conversation, turns)
    left = [waiting for waiting in found if waiting.request is not None]
    if left and (late := unseen.start_late(table, left)):
        describe(late.call, result)
        table.end(late.call)
    recorded = [waiting for waiting in found if waiting.request is None]
    if len(found) == len(recorded) == 1 and _take(found[0]):
        describe(found[0].call, result)
        table.end(found[0].call)
    else:
        _count(table, recorded, result)
    return found[0] if len(found) == 1 else None


def _count(table: CallTable, fitting: list[Waiting], result: ToolResult) -> None:
    """Show tallies a result that no outcome of ours can hold, once in each run that it may be of.

    Either it fits several calls, or a forked child has made the call, and kept its own tallies.
    """
    runs = {}
    for waiting in fitting:
        call = waiting.call
        if waiting.as_judged is None and not waiting.is_taken:
            waiting.as_judged, call.judgement = copy(call), None
            if waiting.take():
                table.end(call, "unknown", AMBIGUOUS)
            elif call.ref is not None:
                call.ref.closed = True
        if waiting.as_judged is not None:
            runs[call.scope and call.scope.run, waiting.origin.owner] = waiting.as_judged
    for call in map(copy, runs.values()):
        describe(call, result)
        if call.outcome == "ok" and outcomes.reports_failure(call.result):
            call.outcome = "error"
        if table.guard is not None:
            table.guard.ending(call)


def describe(call: Call, result: ToolResult) -> None:
    content = plain(result.content)
    if result.outcome == "ok":
        call.result = content
    else:
        outcomes.fail(call, None if content is UNSET else content, result.outcome)


def was_asked(use: ToolUse) -> bool:
    requested = active_runtime().calls.merger.requested
    return requested.was_asked(use.call_id, use.tool, plain(use.arguments))


def give_up_all() -> None:
    """End each waiting call as `unknown`, and each request whose reply has not been read."""
    model_call.give_up_all()
    while _tables:
        table = _tables.pop()
        for waiting in table.merger.requested.take_all():
            _give_up(table, waiting)


def _give_up(table: CallTable, waiting: Waiting) -> None:
    call = waiting.call
    if waiting.request is None and not waiting.is_inherited and _take(waiting):
        why = NO_PROVIDERS_RESULT if call.late else FORCED if waiting.is_forced else NO_RESULT
        table.end(call, "unknown", why)
    elif not waiting.is_inherited:
        waiting.take()  # which removes its token


def _take(waiting: Waiting) -> bool:
    """Return False for a call that another will end. `record_decision` only announces one."""
    call = waiting.call
    return not (call.ended or call.described_by) if waiting.is_taken else waiting.take()


process.on_exit("write", give_up_all)
