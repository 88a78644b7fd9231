"""Applies the server's own `redact` and `record_*` settings to what senders post."""

from collections.abc import Sequence

import msgspec

from otel_witness.api.events import SentEvent
from otel_witness.api.verdicts import CallFacts
from otel_witness.recording import tokens
from otel_witness.recording.contents import kept_members
from otel_witness.recording.recent import remember
from otel_witness.records.payload import Payload, decode_payload, encode_payload, is_whole, mentions
from otel_witness.records.schema import PROCESS_EVENTS, Event
from otel_witness.settings import Settings

_FLAGS = ("record_content", "record_output", "record_messages")
_MESSAGES = ("system", "tools", "messages", "output", "same_as")
_OF_A_TOOL = (Event.SUBAGENT_START, Event.HANDOFF_SENT, Event.HANDOFF_RECEIVED)


def keeps_all(settings: Settings) -> bool:
    return settings.redact is None and all(getattr(settings, flag) for flag in _FLAGS)


def _as_event(call: CallFacts) -> SentEvent:
    return SentEvent(
        Event.PRE_TOOL_USE, call.agent, call.tool, call.call_id, call.trace_id, payload=call.content
    )


class SentContent:
    """One thread at a time may use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._quoted: dict[str | None, dict[str, None]] = {}
        """By trace, the values that paths have named, which later records may quote."""

    def reduce(self, events: list[SentEvent]) -> None:
        """Take out of each event what must not be stored."""
        for event in events:
            try:
                event.payload = msgspec.Raw(self._kept(event, bytes(event.payload)))
            except Exception as error:  # the record is kept, and its content is not
                why = f"redaction failed: {type(error).__name__}"
                event.payload = msgspec.Raw(encode_payload({"unrecorded": {"payload": why}}))
                event.arguments_bound = event.arguments_bound and False

    def reduce_own(self, events: list[SentEvent], calls: Sequence[CallFacts]) -> None:
        """Take what must not be stored out of the server's own records of `calls`.

        Their words may quote the values of those calls.
        """
        if (redactor := self._settings.redact) is not None and redactor.has_paths:
            quoting = [bytes(one.payload) for one in events if one.event != Event.POLICY]
            if any(mentions(one, "error", "comment") for one in quoting):
                self.reduce(list(map(_as_event, calls)))  # another replica may have stored them
        self.reduce(events)

    def redacted(self, call: CallFacts) -> bytes:
        """Return a call's content with markers. This may raise anything."""
        return self._redact(_as_event(call), bytes(call.content))

    def _kept(self, event: SentEvent, data: bytes) -> bytes:
        settings = self._settings
        if event.event == Event.PROCESS_START:
            return encode_payload(self._with_settings(decode_payload(data)))
        if event.event in PROCESS_EVENTS or data == b"{}":
            return data
        if not all(getattr(settings, flag) for flag in _FLAGS):
            kept = kept_members(settings, payload := decode_payload(data))
            if event.event == Event.MODEL_CALL:  # any of the three keeps its messages out
                kept = {name: value for name, value in kept.items() if name not in _MESSAGES}
            data = data if kept.keys() == payload.keys() else encode_payload(kept)
        if not settings.record_content:
            event.arguments_bound = event.arguments_bound and False
            event.tier = event.tier and "minimal"
        if (redacted := self._redact(event, data)) is not data:
            event.arguments_bound = event.arguments_bound and is_whole(redacted, "arguments")
            if event.binding and not is_whole(redacted, "state"):  # guesses could be tested on it
                secret = bytes.fromhex(decode_payload(data).get("secret", ""))
                event.binding = tokens.binding(secret, msgspec.UNSET) if secret else None
        return redacted

    def _redact(self, event: SentEvent, data: bytes) -> bytes:
        if (redactor := self._settings.redact) is None:
            return data
        is_cut = mentions(data, "possibly_cut") or event.event in (Event.EVALUATION, Event.APPROVAL)
        if not redactor.has_paths:
            return redactor.redact(data, cut=is_cut)
        quoted = remember(self._quoted, event.trace_id, self._quoted.get(event.trace_id, {}))
        redactor.note_call(event.call_id, event.tool)
        is_own = event.tool is not None or event.decision is not None
        paths = redactor.paths_in_record(event.tool, is_own=is_own)
        if not (is_own or event.event in _OF_A_TOOL):
            paths = frozenset()
        return redactor.redact(data, paths, quoted, cut=is_cut)

    def _with_settings(self, payload: Payload) -> Payload:
        """Make a process's start say what is kept of it, so that no reader expects more."""
        own = given if isinstance(given := payload.get("settings"), dict) else {}
        own |= {flag: False for flag in _FLAGS if not getattr(self._settings, flag)}
        own |= {"redact": True} if self._settings.redact else {}
        return payload | {"settings": own}
