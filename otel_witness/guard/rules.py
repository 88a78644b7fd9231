"""Reads a rules file. Whatever is wrong with it is reported now, with the rule's name."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from otel_witness.durations import SECONDS, parse_duration
from otel_witness.errors import UsageError
from otel_witness.guard import counters
from otel_witness.guard.approval import DEFAULT_TIMEOUT
from otel_witness.guard.cel import Expression, Language
from otel_witness.guard.verdicts import Action
from otel_witness.toml_files import parse_toml

STARTER = Path(__file__).with_name("starter.toml")
MAX_FILE_BYTES = 4 << 20
MAX_ENTRIES = 5000
MAX_WINDOW_DAYS = 3660

_TALLY = re.compile(r"\btally\s*\.\s*(\w+)")
_PER = ("run", "user", "agent", "service")

_BEFORE = {
    **dict.fromkeys(("tool", "agent", "user", "previous", "kind"), "string"),
    **dict.fromkeys(("depth", "agents"), "int"),
    **dict.fromkeys(("arguments", "attributes", "paths"), "dyn"),
    "arguments_text": "string",
}
_AFTER = {"result": "dyn", "result_text": "string", "outcome": "string"}
_RECURRING = "tool", "agent", "previous", "kind", "depth", "agents", "outcome"

Entry = TypeVar("Entry", "_RuleEntry", "_TallyEntry")


class Rule(NamedTuple):
    name: str
    when: Expression
    action: Action
    on_error: Action
    timeout: float


class Tally(NamedTuple):
    name: str
    variable: str
    when: Expression
    add: Expression | None
    after: bool
    """It reads what came of a call, so it is kept when the call ends."""
    per: str
    window_us: int | None
    key: str
    """A digest of its definition. Counts are kept under this, and so outlive other edits."""

    @property
    def is_lasting(self) -> bool:
        """Whether it outlives a run."""
        return self.per != "run"


class Rules(NamedTuple):
    path: Path
    digest: str
    text: str
    """In UTF-8, it is the file's very bytes."""
    rules: list[Rule]
    tallies: list[Tally]
    language: Language


class _RuleEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    when: str
    action: Action = "block"
    on_error: Action = "block"
    timeout: Annotated[float, msgspec.Meta(gt=0, le=7 * 86400)] = DEFAULT_TIMEOUT
    description: str = ""


class _TallyEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    when: str
    add: str | None = None
    per: str = "run"
    window: str | None = None
    description: str = ""


def load_rules(path: Path) -> Rules:
    """Read and compile a rules file. This and its two steps raise UsageError."""
    return parse_rules(path, read_rules(path))


def read_rules(path: Path) -> bytes:
    with _blaming(str(path)):
        try:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UsageError(f"it cannot be read: {error.strerror}") from None
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return data


def tallies_read_by(*expressions: Expression | None) -> set[str]:
    """Return the name of each tally that the expressions could read."""
    return {name for one in expressions if one for name in _TALLY.findall(one.source)}


def parse_rules(path: Path, data: bytes) -> Rules:
    with _blaming(str(path)):
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UsageError("it is not UTF-8 text: save it again with that encoding") from None
        return _compile(path, data, parse_toml(text))


def _compile(path: Path, data: bytes, tables: dict[str, Any]) -> Rules:
    for name in tables.keys() - {"rule", "tally"}:
        raise UsageError(f"{name!r} is not known here: a file holds [[rule]] and [[tally]] tables")
    rule_entries = _entries(tables, "rule", _RuleEntry)
    tally_entries = _entries(tables, "tally", _TallyEntry)
    if not rule_entries:
        raise UsageError("it has no [[rule]], so it would allow every call")
    for tally in tally_entries:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", tally.name):
            raise UsageError(f"tally {tally.name!r}: its name can hold only letters, digits and _")
    totals = {f"tally.{tally.name}": "dyn" for tally in tally_entries}
    functions = {"calls": (counters.calls, (0, 1, 2))}
    language = Language(_BEFORE | _AFTER | totals, functions, [*_RECURRING, *totals])
    rules = [_rule(entry, language) for entry in rule_entries]
    tallies = [_tally(entry, language) for entry in tally_entries]
    lasting = {tally.name for tally in tallies if tally.is_lasting}
    for one in tallies:
        for name in lasting & tallies_read_by(one.when, one.add):
            raise UsageError(f"tally {one.name!r}: only a rule can read {name}, as it has `per`")
    return Rules(path, sha256(data).hexdigest(), data.decode(), rules, tallies, language)


def _entries(tables: dict[str, Any], kind: str, shape: type[Entry]) -> list[Entry]:
    given = tables.get(kind, [])
    if not isinstance(given, list) or not all(isinstance(table, dict) for table in given):
        raise UsageError(f"write each {kind} as [[{kind}]], with two brackets")
    if len(given) > MAX_ENTRIES:
        raise UsageError(f"it has more than {MAX_ENTRIES:,} [[{kind}]] tables")
    found: dict[str, Entry] = {}
    for number, table in enumerate(given, 1):
        with _blaming(f"{kind} {table.get('name', number)!r}"):
            for key in "action", "on_error":
                if isinstance(table.get(key), str):
                    table[key] = table[key].strip().lower()
            try:
                entry = msgspec.convert(table, shape)
            except msgspec.ValidationError as error:
                hint = '; write "block", "ask" or "annotate"' if "enum" in str(error) else ""
                raise UsageError(str(error).replace("$.", "") + hint) from None
            if found.setdefault(entry.name, entry) is not entry:
                raise UsageError(f"another {kind} has the same name")
    return list(found.values())


def _rule(entry: _RuleEntry, language: Language) -> Rule:
    when = _expression(f"rule {entry.name!r}: when", language.condition, entry.when)
    for name in when.names & _AFTER.keys():
        raise UsageError(
            f"rule {entry.name!r}: {name} is not known before a call runs; read it in a [[tally]]"
        )
    return Rule(entry.name, when, entry.action, entry.on_error, entry.timeout)


def _tally(entry: _TallyEntry, language: Language) -> Tally:
    when = _expression(f"tally {entry.name!r}: when", language.condition, entry.when)
    add, names = None, when.names
    if entry.add is not None:
        add = _expression(f"tally {entry.name!r}: add", language.number, entry.add)
        names |= add.names
    with _blaming(f"tally {entry.name!r}"):
        per, window = _per(entry.per.strip()), _window_us(entry.window)
        if per == "run" and window is not None:
            raise UsageError('a window needs `per`, such as "user", or "service" for all calls')
    definition = ascii((entry.name, entry.when.strip(), (entry.add or "").strip(), per, window))
    key, after = sha256(definition.encode()).hexdigest()[:24], not names.isdisjoint(_AFTER)
    return Tally(entry.name, f"tally.{entry.name}", when, add, after, per, window, key)


def _per(given: str) -> str:
    if given in ("", "user_id", "conversation_id"):  # `context` makes no attribute of these
        raise UsageError(f"per: write {', '.join(_PER)} or an attribute's name, not {given!r}")
    if given.startswith("attributes."):  # as a condition names it
        raise UsageError(f"per: write an attribute's name alone, as {given.partition('.')[2]!r}")
    return given.lower() if given.lower() in _PER else given


def _window_us(given: str | None) -> int | None:
    if given is None:
        return None
    try:
        count, unit = parse_duration(given.strip()) or (0, "")
    except ValueError:  # of its two meanings, only minutes will do here
        raise UsageError(f"window: {given!r} is ambiguous: write minutes as min") from None
    if not 0 < (seconds := count * SECONDS.get(unit, 0)) <= MAX_WINDOW_DAYS * 86400:
        wanted = f"a fixed length from 1s to {MAX_WINDOW_DAYS}d, such as 15min, 24h or 30d"
        raise UsageError(f"window: write {wanted}, not {given!r}")
    return seconds * 1_000_000


def _expression(place: str, compile_: Callable[[str], Expression], source: str) -> Expression:
    with _blaming(place):
        return compile_(source)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
