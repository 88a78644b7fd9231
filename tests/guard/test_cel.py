import random

import pytest

from otel_witness.guard.cel import Language, Unevaluable
from tests.support import python


def test_a_signal_at_any_moment_of_a_condition_reaches_the_program():
    pytest.importorskip("cel_expr_python")
    python("""
        import signal
        from otel_witness.guard.cel import Language

        language = Language({"x": "string"}, {"calls": (lambda tool: 1, [1])})
        condition = language.condition("calls('a') > 0 && x.matches('a') && calls('b') > 0")

        def time_out(number, frame):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_out)
        for attempt in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, (50 + attempt % 37) / 1e6)
                while condition.holds({"x": "a"}):
                    pass
                raise AssertionError("the condition was false")
            except TimeoutError:
                pass
    """)


@pytest.mark.parametrize("pattern", ['"^a.c$"', r"r'(?i)\bÉ'", r'"a\x00"', "'''b'''", "'a' + 'b'"])
@pytest.mark.parametrize("text", ["abc", "", "x\né", "a\0b", "b\ud800", 5, object(), None])
def test_a_condition_that_is_only_a_search_gets_the_librarys_answer(pattern, text):
    pytest.importorskip("cel_expr_python")
    from otel_witness.guard.cel import Language, Unevaluable

    language, variables = Language({"a_text": "string"}), {} if text is None else {"a_text": text}
    never = language.condition("false")

    def answers(source):
        condition = language.condition(source)
        is_false = condition.is_false(variables)
        assert language.any_of([never, condition]).is_false(variables) == is_false
        try:
            return is_false, condition.holds(variables)
        except Unevaluable as error:
            return is_false, str(error)

    assert answers(f"a_text.matches({pattern})") == answers(f"(a_text.matches({pattern}))")


def test_an_answer_that_is_remembered_is_the_one_that_evaluating_gives():
    pytest.importorskip("cel_expr_python")
    types = {"tool": "string", "depth": "int", "tally.paid": "dyn", "arguments": "dyn"}
    chance, made = random.Random(1), [0]
    counters = {"calls": (lambda: made[0], [0])}
    languages = Language(types, counters), Language(types, counters, list(types)[:3])
    sources = [
        'tool.matches("^re") && tally . paid > 1',
        'depth > 1 || .tool == "mail"',
        "type(tally.paid) == int",
        "[1, 2].exists(depth, depth == tally.paid)",
        "depth > 0 && calls() > 0",
        "depth > 1 && arguments.n > 0",
    ]
    values = {
        "tool": ["refund", "mail"],
        "depth": [0, 1, 2],
        "tally.paid": [1, 1.0, True, 2.5],
        "arguments": [{}, {"n": 0}, {"n": 1}],
    }

    def answer(condition, variables):
        try:
            return condition.is_false(variables), condition.holds(variables)
        except Unevaluable as error:
            return condition.is_false(variables), str(error)

    plain, remembering = ([one.condition(source) for source in sources] for one in languages)
    assert sum(type(a) is not type(b) for a, b in zip(plain, remembering, strict=True)) == 4
    joined = languages[1].any_of(remembering)
    for _ in range(1500):
        given = {k: chance.choice(some) for k, some in values.items() if chance.random() < 0.9}
        made[0] = chance.randrange(2)
        found = [answer(one, given) for one in plain]
        assert found == [answer(one, given) for one in remembering]
        assert joined.is_false(given) == all(is_false for is_false, _ in found)
