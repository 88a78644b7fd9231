"""The condition of `show --where`: the language of rules, over one record at a time."""

from collections.abc import Callable, Iterable, Iterator, Reversible
from contextlib import suppress
from functools import lru_cache
from itertools import compress, tee
from operator import attrgetter
from typing import Any

import msgspec

from otel_witness.errors import UsageError
from otel_witness.guard.cel import Language, Screen, Unevaluable
from otel_witness.guard.values import as_arguments, for_cel, tame_text, text_in
from otel_witness.lazy import lazy
from otel_witness.query.records import Row, with_content
from otel_witness.records.flatten import SAME_AS
from otel_witness.records.limits import allowed_expansion
from otel_witness.records.payload import decode_payload, parse_json
from otel_witness.records.schema import SALT_SIZE, Event
from otel_witness.records.search import payloads_with

_CLEAR = ("tool", "agent", "event", "outcome", "verdict", "counterparty")
_WHOLE = {"record": "dyn", "enforced": "bool"}
_PRIVATE = {
    **dict.fromkeys(("user", "arguments_text", "result_text", "payload_text"), "string"),
    **dict.fromkeys(("arguments", "attributes", "result", "payload"), "dyn"),
}
_TYPES = dict.fromkeys(_CLEAR, "string") | _PRIVATE | _WHOLE
_MEMBERS = {"arguments": "arguments", "arguments_text": "arguments", "result": "result"}
"""The variables that have a value only if a payload has a certain member."""
_SCREENED_ROWS, _SCREENED_BYTES = 64, 1 << 18
_may_share = payloads_with(SAME_AS)
"""CEL gets a copy of a shared value for each reference, which may be far more than is stored."""
_MAX_KNOWN = 4096
_NOT_KNOWN = "is not known"


class _Known(msgspec.Struct):
    """Some public fields of a record, and what the condition comes to with only those."""

    variables: dict[str, str]
    answer: bool | str
    """Text says why it has no value."""
    may_match: bool
    needs_member: bool
    """It has no value unless the record's own payload gives it another variable."""


_Candidate = tuple[Row, _Known, dict[str, Any] | None]
"""A row that its public fields do not rule out, and its variables if it has others."""


_may_match = attrgetter("may_match")


class Where:
    """Tests rows against a condition. One for which it cannot be evaluated does not match."""

    def __init__(self, source: str) -> None:
        language = Language(_TYPES)
        try:
            self._condition = language.condition(source)
        except UsageError as error:
            raise UsageError(f"--where: {error}") from None
        self.source, self._names = source, self._condition.names
        self._clear = [name for name in _CLEAR if name in self._names]
        self.needs_vault = not self._names.isdisjoint(_PRIVATE)
        self.reads_arguments = not self._names.isdisjoint(("arguments", "arguments_text"))
        self._clear_values = attrgetter(*(f"record.{name}" for name in [*self._clear, "event"]))
        self._known = lru_cache(_MAX_KNOWN)(self._learn)
        self._reads_values = not self._names.isdisjoint(_PRIVATE.keys() - {"payload_text"})
        self._may_give_values: Callable[[bytes], bool] = bool
        """Tells from a payload's bytes whether any variable may have a value, if that can be."""
        if self._names.isdisjoint((_PRIVATE.keys() | _WHOLE.keys()) - _MEMBERS.keys()):
            members = {_MEMBERS[name] for name in self._names & _MEMBERS.keys()}
            self._may_give_values = payloads_with(*members)
        self.matched = False
        self.failure: str | None = None
        """Why the condition had no value, for a record that did have the content it reads."""

    def __call__(self, row: Row) -> bool:
        known = self._known(self._clear_values(row))
        return known.may_match and self._matches(row, known, self._variables(row, known))

    def select(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Give those of one journal's rows that match, more quickly than by a call for each."""
        known_of, values_of, needs_vault = self._known, self._clear_values, self.needs_vault
        if self._clear:
            rows, ahead = tee(rows)
            rows = compress(rows, map(_may_match, map(known_of, map(values_of, ahead))))
        waiting, size, may_give_values = list[_Candidate](), 0, self._may_give_values
        for row in with_content(rows) if needs_vault else rows:
            known = known_of(values_of(row))
            salted = needs_vault and row.salted
            if salted and known.needs_member and not may_give_values(salted):
                continue
            waiting.append((row, known, variables := self._variables(row, known)))
            if salted:
                may_expand = variables and self._reads_values and _may_share(salted)
                size += allowed_expansion(len(salted)) if may_expand else len(salted)
            if len(waiting) >= _SCREENED_ROWS or size > _SCREENED_BYTES:
                yield from self._matching(waiting)
                waiting, size = [], 0
        yield from self._matching(waiting)

    def _matching(self, candidates: list[_Candidate]) -> Iterator[Row]:
        sets = [variables for _, _, variables in candidates if variables is not None]
        # Only the first failure is told, so the later ones need not be told apart from false.
        if len(sets) > 1 and self._rules_out(sets, failures=self.failure is not None):
            lacks = self.needs_vault
            candidates = [
                one for one in candidates if one[2] is None or (lacks and not one[0].salted)
            ]
        return (one[0] for one in candidates if self._matches(*one))

    @lazy
    def _rules_out(self) -> Callable[..., bool]:
        try:
            return Screen(self._condition, self._names & _TYPES.keys()).rules_out
        except UsageError:  # it is too long or deep to be put inside another expression
            return lambda sets, failures: False

    def _lacks_content(self, row: Row) -> bool:
        return self.needs_vault and row.salted is None

    def _matches(self, row: Row, known: _Known, variables: dict[str, Any] | None) -> bool:
        found = known.answer if variables is None else self._answer(variables)
        if found is True or found is False:
            self.matched |= found
            return found
        if self._lacks_content(row):
            row.note_unsearched()
        if self.failure is None and not found.endswith(_NOT_KNOWN):
            self.failure = found
        return False

    def _learn(self, key: tuple[str | None, ...] | str) -> _Known:
        """Go by public fields. Most conditions name a tool or event, so most rows stay unopened."""
        values = (key,) if isinstance(key, str) else key
        variables = {
            name: tame_text(one or "") for name, one in zip(self._clear, values, strict=False)
        }
        answer = self._answer(variables)
        is_elsewhere = self.reads_arguments and values[-1] == Event.PRE_TOOL_USE
        needs_member = str(answer).endswith(_NOT_KNOWN) and not is_elsewhere
        return _Known(variables, answer, answer is not False, needs_member)

    def _answer(self, variables: dict[str, Any]) -> bool | str:
        try:
            return self._condition.holds(variables)
        except Unevaluable as error:
            return str(error)

    def _variables(self, row: Row, known: _Known) -> dict[str, Any] | None:
        """Give all of a row's variables, or None if it has none but those that are known."""
        names = self._names
        found: dict[str, Any] = {}
        if "record" in names:
            found["record"] = for_cel(msgspec.json.encode(row.record))
        if "enforced" in names:
            found["enforced"] = bool(row.record.enforced)
        if not self.needs_vault or (salted := row.salted) is None:
            return found | known.variables if found else None
        changed = None
        if self.reads_arguments and row.record.event == Event.PRE_TOOL_USE:
            changed = row.reader.changed_arguments(row.record.seq)
        is_read = self._reads_values and (changed is not None or self._may_give_values(salted))
        payload = for_cel(salted[SALT_SIZE:]) if is_read else {}
        if "payload" in names:
            found["payload"] = payload
        if "payload_text" in names:
            # Its own member names, and the seqs in `inputs`, are nobody's content.
            (content := decode_payload(salted[SALT_SIZE:])).pop("inputs", None)
            found["payload_text"] = _all_text(content.values())
        if "user" in names:
            found["user"] = "" if (user := payload.get("user_id")) is None else str(user)
        if "attributes" in names:
            found["attributes"] = payload.get("attributes", {})
        holder = payload if changed is None else _payload_of(row.reader.row(changed))
        if self.reads_arguments and "arguments" in holder:
            found["arguments"] = as_arguments(holder["arguments"])
            if "arguments_text" in names:
                found["arguments_text"] = text_in(found["arguments"])
        if "result" in names and "result" in payload:
            found["result"] = payload["result"]
        if "result_text" in names and row.record.outcome is not None:
            found["result_text"] = text_in([payload.get("result"), payload.get("error")])
        return found | known.variables if found else None


def _all_text(values: Reversible[Any]) -> str:
    """Join every key, string and number in some values, one to a line."""
    found, waiting = [], [*reversed(values)]
    while waiting:
        item = waiting.pop()
        if type(item) is str and "\\" not in item:
            found.append(item)
        elif type(item) is int:
            found.append(str(item))
        elif isinstance(item, dict):
            for key, inner in reversed(item.items()):
                waiting += inner, key
        elif isinstance(item, (list, tuple, set, frozenset)):
            waiting += reversed(list(item))
        elif isinstance(item, (bytes, bytearray)):
            waiting.append(item.decode(errors="replace"))
        elif item is not None:
            found.append(text := str(item))
            if "\\" in text and text.lstrip().startswith(("{", "[", '"')):
                with suppress(ValueError, RecursionError):  # JSON in a string hides what it escapes
                    waiting.append(parse_json(text))
    return tame_text("\n".join(found))


def _payload_of(later: Row | None) -> dict[str, Any]:
    """Give the payload with the arguments that the body of a decision's tool got."""
    if later is None or later.salted is None:
        if later is not None:
            later.note_unsearched()
        return {}
    return dict(for_cel(later.salted[SALT_SIZE:]))
