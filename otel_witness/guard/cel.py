"""CEL, on Google's implementation, which checks names and types before anything runs."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from threading import get_ident
from typing import Any

from otel_witness.errors import UsageError
from otel_witness.extras import require
from otel_witness.guard.values import tame_text
from otel_witness.interrupts import is_interruption, pass_interruption

_LITERAL = r"""[rR]?(?:'{3}.*?'{3}|"{3}.*?"{3}|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_NAME = re.compile(rf"{_LITERAL}|//[^\n]*|(?<![\w.])([A-Za-z_]\w*)", re.DOTALL)
_MEMBER = re.compile(rf"{_LITERAL}|//[^\n]*|(?<!\w)(\w+)(?:\.(\w++)(?!\s*\())?", re.DOTALL)
_REDACTED = re.compile(r"Non-CEL value type.*\bRedacted\b")
_MATCHES = re.compile(rf"{_LITERAL}|//[^\n]*|(\.matches)\(", re.DOTALL)
_CONSTANT_CALL = re.compile(
    rf"(?<=\.)matches\(\s*{_LITERAL}\s*\)|\bcalls\(\s*{_LITERAL}\s*,\s*{_LITERAL}\s*\)", re.DOTALL
)
_ONLY_SEARCH = re.compile(rf"\s*(\w+_text)\.matches\(\s*((?>{_LITERAL}))\s*\)\s*", re.DOTALL)
_STATUS = re.compile(r"^[A-Z_]+: (?:ERROR: )?| \[[A-Z_]+\]$| \(in container ''\)")
_UNBOUND = re.compile(r'No value with name "(.*?)" found in Activation')
_MIXED = re.compile(r"_[-+*/]_\((?:int64, double|double, int64)\)")
_MISFIT = re.compile("Key not found in map|No matching overloads found")
"""The usual failures: a member is absent, or is of another type."""
_EXTENSIONS = ("Strings", "Optional", "Math", "Lists", "Bindings")
_MAX_ERROR = 2000
_REMEMBERED = 256
_ENTRY = 0x80
"""Marks the first byte of each entry in CPython's exception tables."""

_interruptions: dict[int, BaseException] = {}
"""By thread."""


class Unevaluable(Exception):
    """An expression has no value for these variables."""


class Expression:
    __slots__ = ("_eval", "names", "source")

    def __init__(self, source: str, compiled: Any) -> None:
        self.source = source
        self.names = frozenset(filter(None, _NAME.findall(source)))
        """Every variable that it could read, so that the others need not be worked out."""
        self._eval = compiled.eval
        self.is_false({})  # the library prepares it now, and would lose an interruption of that

    def holds(self, variables: Mapping[str, Any]) -> bool:
        found = self.value(variables)
        if found is True or found is False:
            return found
        raise Unevaluable("the condition is neither true nor false")

    def is_false(self, variables: Mapping[str, Any]) -> bool:
        try:
            found = self._eval(None, variables).value()
        except Exception as error:
            pass_interruption(error)
            found = None
        _raise_interruption()
        return found is False

    def value(self, variables: Mapping[str, Any]) -> Any:
        try:
            result = self._eval(None, variables)
            found = result.value()
        except Exception as error:
            pass_interruption(error)
            return self._after_failure(error, variables)
        finally:
            _raise_interruption()
        if type(found) is str and result.type().name() == "ERROR":
            return self._after_failure(found, variables)
        return found

    def _after_failure(self, error: object, variables: Mapping[str, Any]) -> Any:
        """Raise Unevaluable, unless all that is wrong is a redacted member that is never read."""
        if not _REDACTED.search(str(error)):
            raise Unevaluable(_explain(error)) from None
        narrowed, uses = dict(variables), _MEMBER.findall(self.source)
        for name in "arguments", "result", "attributes":
            read = {member for variable, member in uses if variable == name}
            if type(given := variables.get(name)) is dict and "" not in read:
                narrowed[name] = {key: given[key] for key in read & given.keys()}
        if narrowed == variables:
            raise Unevaluable("it reads a value that was redacted") from None
        return self.value(narrowed)


class _Search(Expression):
    """A condition that is only `text.matches("pattern")`, which skips the library's slow call."""

    __slots__ = ("_is_in_nothing", "_pattern", "_variable")

    def __init__(self, source: str, compiled: Any, variable: str, pattern: str) -> None:
        self._variable, self._pattern = variable, pattern
        self._is_in_nothing = _search("", pattern)
        super().__init__(source, compiled)

    def is_false(self, variables: Mapping[str, Any]) -> bool:
        found = self._found(variables)
        return super().is_false(variables) if found is None else not found

    def value(self, variables: Mapping[str, Any]) -> Any:
        return super().value(variables) if (found := self._found(variables)) is None else found

    def _found(self, variables: Mapping[str, Any]) -> bool | None:
        """Search the text. None leaves to the library one that is absent, or not plain text."""
        if type(text := variables.get(self._variable)) is not str or tame_text(text) is not text:
            return None
        return _search(text, self._pattern) if text else self._is_in_nothing


class _Remembering(Expression):
    """An expression of only a few names and numbers, which is evaluated once for each set."""

    __slots__ = ("_answer", "_read")

    def __init__(self, source: str, compiled: Any, read: list[str]) -> None:
        plain = Expression(source, compiled)

        def answer(*values: Any) -> Any:
            return plain.value({k: v for k, v in zip(read, values, strict=True) if v is not None})

        self.source, self.names, self._read = source, plain.names, read
        self._answer = lru_cache(_REMEMBERED, typed=True)(answer)

    def is_false(self, variables: Mapping[str, Any]) -> bool:
        try:
            return self._answer(*map(variables.get, self._read)) is False
        except Unevaluable:
            return False

    def value(self, variables: Mapping[str, Any]) -> Any:
        return self._answer(*map(variables.get, self._read))


class AnyOf:
    """Conditions, as few expressions that are all false only if each condition is."""

    def __init__(self, parts: list[Expression]) -> None:
        self._parts = parts

    def is_false(self, variables: Mapping[str, Any]) -> bool:
        for part in self._parts:  # noqa: SIM110 (`all` would slow each guarded call)
            if not part.is_false(variables):
                return False
        return True


class Language:
    """Compiles expressions.

    `variables` maps each name to a CEL type. `counters` take strings, and return an int.
    `recurring` names the variables that take the same few texts or numbers again and again.
    """

    def __init__(
        self,
        variables: Mapping[str, str],
        counters: Mapping[str, tuple[Callable[..., int], Iterable[int]]] = {},
        recurring: Collection[str] = (),
    ) -> None:
        self._inputs, self._recurring = [*variables, *counters], frozenset(recurring)
        cel = require("cel_expr_python.cel", "guard")
        kind = cel.Type
        search = cel.Overload(
            "search", kind.BOOL, [kind.STRING] * 2, is_member=True, impl=_callback(_search)
        )
        functions = [cel.FunctionDecl("matches_", [search])]
        for name, (function, arities) in counters.items():
            overloads = [
                cel.Overload(f"{name}_{n}", kind.INT, [kind.STRING] * n, impl=_callback(function))
                for n in arities
            ]
            functions.append(cel.FunctionDecl(name, overloads))
        require("re2", "guard")
        self._env = cel.NewEnv(
            variables={name: getattr(kind, of.upper()) for name, of in variables.items()},
            extensions=[
                getattr(require(f"cel_expr_python.ext.ext_{name.lower()}", "guard"), f"Ext{name}")()
                for name in _EXTENSIONS
            ],
            functions=functions,
        )

    def condition(self, source: str) -> Expression:
        return self._checked(source, ("BOOL",), "true or false")

    def number(self, source: str) -> Expression:
        return self._checked(source, ("INT", "UINT", "DOUBLE"), "a number")

    def any_of(self, conditions: Sequence[Expression]) -> AnyOf:
        """Join conditions into one that is false only if each is false, and none fails."""
        parts: list[Expression] = [one for one in conditions if type(one) is _Search]
        for kind in Expression, _Remembering:
            if source := "||".join(f"({one.source}\n)" for one in conditions if type(one) is kind):
                parts.insert(0, self._expression(source, self._compile(source)))
        return AnyOf(parts)

    def _expression(self, source: str, compiled: Any) -> Expression:
        words = set(re.findall(r"\w+", source))  # too many, if anything
        read = [name for name in self._inputs if name.rpartition(".")[2] in words]
        if read and self._recurring.issuperset(read):
            return _Remembering(source, compiled, read)
        return Expression(source, compiled)

    def _compile(self, source: str) -> Any:
        try:
            compiled = self._env.compile(source)
            # The library compiles a pattern anew at each use, so `matches` is swapped for our own.
            swapped = _MATCHES.sub(lambda found: ".matches_(" if found[1] else found[0], source)
            return compiled if swapped == source else self._env.compile(swapped)
        except (RuntimeError, TypeError, ValueError) as error:
            raise UsageError(_explain(error)) from None

    def _checked(self, source: str, types: tuple[str, ...], wanted: str) -> Expression:
        compiled = self._compile(source)
        if (found := compiled.return_type().name()) not in (*types, "DYN"):
            raise UsageError(f"it must be {wanted}, but is of type {found.lower()}")
        # The type checker does not look inside a pattern, or the name of an outcome.
        for constant in _CONSTANT_CALL.findall(source):
            probe = f"''.{constant}" if constant.startswith("matches") else constant
            try:
                Expression(probe, self._compile(probe)).value({})
            except UsageError:  # it was part of a string, and no call
                continue
            except Unevaluable as error:
                if not str(error).endswith("is not known"):
                    raise UsageError(str(error)) from None
        if search := _ONLY_SEARCH.fullmatch(source):
            pattern = Expression(search[2], self._compile(search[2])).value({})
            return _Search(source, compiled, search[1], pattern)
        return self._expression(source, compiled)


class Screen:
    """Evaluates a condition for many sets of variables in one call, which costs far less for each.

    It can only rule out all of them. Where it does not, evaluate each by itself.
    """

    def __init__(self, condition: Expression, names: Iterable[str]) -> None:
        """Prepare a condition that reads these variables. Raises UsageError if it is too deep."""
        source, item = f"({condition.source}\n)", "_" * max(map(len, condition.names | {"_"})) + "_"
        for name in names:
            source = f"cel.bind({name}, {item}.{name}, {source})"
        source = f"all.exists({item}, {source})"
        self._any = Expression(source, Language({"all": "dyn"})._compile(source))

    def rules_out(self, sets: list[dict[str, Any]], *, failures: bool) -> bool:
        """Return whether the expression is false for each of the `sets` of variables.

        With `failures`, a failure that `_MISFIT` matches counts as false.
        """
        try:
            return not self._any.holds({"all": sets})
        except Unevaluable as error:
            # `exists` goes on past a failure, but does not begin if one value is not CEL's.
            return failures and _MISFIT.match(str(error)) is not None


def _callback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function for the library, which would turn an interruption of it into a value."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:
            if is_interruption(error):
                _interruptions[get_ident()] = error
            raise

    # A signal's handler can run as a function is entered, which no `try` statement covers. So the
    # first entry of the exception table, a start and a length, is stretched back to the start.
    start, length, *rest = call.__code__.co_exceptiontable
    table = bytes([_ENTRY, start - _ENTRY + length, *rest])
    call.__code__ = call.__code__.replace(co_exceptiontable=table)
    return call


def _raise_interruption() -> None:
    if _interruptions and (error := _interruptions.pop(get_ident(), None)):
        raise error


def _search(text: str, pattern: str) -> bool:
    return _pattern(pattern).search(text.encode()) is not None


@lru_cache(4096)
def _pattern(pattern: str) -> Any:
    """Compile with RE2, as CEL prescribes, whose time is linear in any text that a model writes."""
    re2 = require("re2", "guard")
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(f"invalid regular expression: {reason}") from None


def _explain(error: object) -> str:
    return _reworded(str(error).partition("\n")[0][:_MAX_ERROR])


@lru_cache(64)  # a rule that fails for one call tends to fail alike for the next
def _reworded(error: str) -> str:
    text = _STATUS.sub("", error).replace("<input>:", "at ")
    if _MIXED.search(text):
        text += "; CEL does no sums on an int and a double, so write double(x) and 2.0"
    return _UNBOUND.sub(r"\1 is not known", text)[:500]
