"""What goes into each record's payload, and what is kept out."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from otel_witness.interrupts import ignoring, pass_interruption
from otel_witness.recording.ancestry import whose
from otel_witness.recording.buffered_writer import BufferedWriter
from otel_witness.recording.events import Activity, Call, ModelCall
from otel_witness.records.payload import Payload, decode_payload, encode_payload
from otel_witness.settings import Settings

if TYPE_CHECKING:
    from otel_witness.redaction.redactor import Redactor

_IDS = frozenset({"user_id", "claimed_user_id", "conversation_id"})
_NOT_CONTENT = frozenset({"from", "to", "usage", "finish_reason", "response_id", "requested_model"})


def closing_payload(activity: Activity, input_name: str) -> Payload:
    payload = whose(activity)
    if not activity.input_recorded and activity.input is not UNSET:
        payload[input_name] = activity.input
    if activity.result is not UNSET:
        payload["result"] = activity.result
    if activity.error is not None:
        payload["error"] = activity.error
    return payload


def of_model_call(call: ModelCall) -> Payload:
    """Return all of a model call's payload but its messages."""
    known = {
        "requested_model": call.name if call.response_model not in (None, call.name) else None,
        "response_id": call.response_id,
        "finish_reason": call.finish_reason,
        "usage": call.usage,
        "error": call.error,
    }
    return whose(call) | {name: value for name, value in known.items() if value}


def handed(
    side: Activity, sender: str | None, target: str | None, state: Any, secret: bytes | None
) -> Payload:
    payload = whose(side) | {"from": sender, "to": target}
    if state is not UNSET:
        payload["state"] = state
    if secret is not None:
        payload["secret"] = secret.hex()
    return payload


class Encoder:
    """Turns payloads into the bytes that may be stored. All content passes through it."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._redactor = settings, settings.redact
        self._keeps_less = not (settings.record_content and settings.record_output)

    def encode(self, writer: BufferedWriter, payload: Payload, activity: Activity) -> bytes:
        """Return the payload as it may be kept. What cannot be encoded is left out, with a gap."""
        if activity.cut or activity.redacted or self._keeps_less:
            payload = self._as_kept(payload, activity)
        try:
            data = encode_payload(payload)
        except Exception as error:  # a value's own code may raise anything
            pass_interruption(error)
            _lose_value(writer, activity)
            data = _encode_what_can_be(payload)
        if self._redactor is not None:
            try:
                data = _redact(self._redactor, data, payload, activity)
            except Exception as error:
                pass_interruption(error)
                _lose_value(writer, activity)
                data = _without_content(payload, error)
        if len(data) > writer.max_payload:
            _lose_value(writer, activity)
            return _cut_to(writer.max_payload, decode_payload(data))
        return data

    def _as_kept(self, payload: Payload, activity: Activity) -> Payload:
        """Mark what may have been cut, and take out what the settings keep out."""
        if activity.cut and (cut := [n for n in dict.fromkeys(activity.cut) if n in payload]):
            payload["possibly_cut"] = cut
        payload = kept_members(self._settings, payload)
        if taken := activity.redacted:
            if "arguments" in taken:  # a call hands them over as the state
                taken = taken | {"state": taken["arguments"]}
            if taken := {name: kinds for name, kinds in taken.items() if name in payload}:
                payload["redacted"] = taken
        return payload


def _lose_value(writer: BufferedWriter, activity: Activity) -> None:
    activity.incomplete = True
    writer.lose("value")


def _without_content(payload: Payload, error: Exception) -> bytes:
    kept = {name: payload[name] for name in payload if name in _NOT_CONTENT | _IDS}
    why = f"redaction failed: {type(error).__name__}"  # its message may be content
    return _encode_what_can_be(kept, {name: why for name in payload if name not in kept})


def kept_members(settings: Settings, payload: Payload) -> Payload:
    """Take out of a payload what `record_content` and `record_output` keep out."""
    if not settings.record_content:
        return {name: value for name, value in payload.items() if name in _NOT_CONTENT}
    if not settings.record_output:
        return {name: value for name, value in payload.items() if name != "result"}
    return payload


def _redact(redactor: "Redactor", data: bytes, payload: Payload, activity: Activity) -> bytes:
    is_cut = (
        bool(activity.cut) or activity.incomplete or "results" in payload or "reasons" in payload
    )
    if not redactor.has_paths:
        return redactor.redact(data, cut=is_cut)
    outermost, call = activity, activity if type(activity) is Call else activity.parent
    while outermost.parent is not None:
        outermost = outermost.parent
    if outermost.quoted is None:
        outermost.quoted = {}
    if type(call) is not Call:
        return redactor.redact(data, quoted=outermost.quoted, cut=is_cut)
    redactor.note_call(call.call_id, call.name)
    paths = redactor.paths_in_record(call.name, is_own=call is activity)
    return redactor.redact(data, paths, outermost.quoted, cut=is_cut)


def redacted(settings: Settings, activity: Activity, name: str, value: Any) -> Any:
    """Return one member as it may leave the process, or UNSET if it cannot be redacted.

    It is `value` itself if there is nothing to take out.
    """
    if settings.redact is None or value is UNSET:
        return value
    with ignoring(Exception):  # it is reported when it is recorded
        data = encode_payload(payload := {name: value})
        kept = _redact(settings.redact, data, payload, activity)
        return value if kept is data else decode_payload(kept)[name]
    return UNSET


def for_sending(settings: Settings, activity: Activity, payload: Payload) -> bytes:
    """Encode and redact a payload that a server is to judge. This may raise anything."""
    data = encode_payload(payload)
    return data if settings.redact is None else _redact(settings.redact, data, payload, activity)


def unredacted(arguments: Any) -> bytes:
    """Return a payload for `adds_arguments`, as two secrets have one marker. It is never stored."""
    return _encode_what_can_be({"arguments": arguments})


def adds_arguments(recorded: bytes, arguments: Any, *, is_all: bool = False) -> bool:
    """Return whether `arguments` hold anything that `recorded` does not, or with `is_all` less."""
    with ignoring(Exception):  # what cannot be encoded is reported when it is recorded
        known = decode_payload(recorded).get("arguments", UNSET)
        given = decode_payload(encode_payload({"arguments": arguments}))["arguments"]
        if type(known) is dict and type(given) is dict:
            if is_all and not known.keys() <= given.keys():
                return True
            known = {name: known.get(name, UNSET) for name in given}
        return given != {} and not _is_same(known, given)
    return True


def _is_same(one: Any, other: Any) -> bool:
    """Compare decoded values. A number keeps its value as a float, but true is not 1."""
    if type(one) is dict and type(other) is dict:
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if type(one) is list and type(other) is list:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other) and (type(one) is bool) == (type(other) is bool)


def _cut_to(size: float, payload: Payload) -> bytes:
    """Encode a payload without its largest members."""
    left_out, room = dict(payload.pop("unrecorded", {})), size - (1 << 16)
    sizes = {name: len(encode_payload({name: value})) for name, value in payload.items()}
    for name in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[name]) < 0:
            left_out[name] = f"a server takes at most {size:,.0f} bytes in a record"
            del payload[name]
    return _encode_what_can_be(payload, left_out)


def _encode_what_can_be(payload: Payload, left_out: Mapping[str, str] = {}) -> bytes:
    kept, unrecorded = {}, dict(left_out)
    for name, value in payload.items():
        try:
            encode_payload({name: value})
            kept[name] = value
        except Exception as error:
            pass_interruption(error)
            unrecorded[name] = f"{type(error).__name__}: {error}"[:200]
    try:
        return encode_payload(kept | {"unrecorded": unrecorded})
    except Exception as error:
        pass_interruption(error)
        return encode_payload({"unrecorded": dict.fromkeys(payload, "too large together")})
