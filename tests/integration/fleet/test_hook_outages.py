"""What a coding agent's hooks could not send becomes a gap, with no home and with no hook."""

import signal

import pytest

from tests.integration.fleet.support import TOKEN
from tests.integration.fleet.test_hosts import by_http, diskless, outcomes, stored
from tests.sources.coding_agents.support import (
    event,
    hook,
    post,
    pre,
    prompt,
    runtime,  # noqa: F401
    stop,
    stop_helpers,
)


def batch(*members):
    return event("PostToolBatch", tool_calls=list(members))


def refused(call_id):
    return post(call_id, result="Permission to use Bash with command ls has been denied.")


def whole(call_id):
    return [pre(call_id), post(call_id), batch(post(call_id))]


def gaps(store):
    return [(r["reason"], r.get("count")) for r in stored(store, "gap")]


@pytest.mark.parametrize("options", [["--idle", 0], []], ids=["no helper", "killed helper"])
def test_a_hook_with_no_home_counts_what_it_lost(store, serve, runtime, options):  # noqa: F811
    one = serve()

    def send(given, *more, url=one.url):
        return hook(given, "--server", url, *options, *more, env=diskless(WITNESS_TOKEN=TOKEN))

    one.kill()
    assert [send(given).returncode for given in (prompt(), *whole("a"), stop())] == [1] * 5
    stop_helpers(runtime, signal.SIGKILL)
    other = serve()
    assert send(prompt(prompt_id="p-2"), "--strict", url=other.url).returncode == 0
    assert not gaps(store)  # they were not meant for that server
    one.start()
    for given in pre("b", prompt_id="p-2"), stop(prompt_id="p-2"):
        assert send(given, "--strict").returncode == 0
    assert {reason for reason, _ in gaps(store)} == {"ended"}
    assert sum(count for _, count in gaps(store)) == 5


def test_an_http_turn_shows_what_it_lacks(store, serve):
    url, found = serve().url, {}
    invalid = batch(post("n", "Nope", result="<tool_use_error>No such tool</tool_use_error>"))
    turns = {
        "nothing": [
            prompt(),
            *whole("a"),
            pre("no"),
            batch(refused("no")),
            invalid,
            stop(),
        ],
        "nothing, if interrupted": [prompt(), pre("a"), event("Interrupt")],
        "its prompt": [*whole("a"), stop()],
        "all but its stop": [stop()],
        "a start": [prompt(), *whole("a")[1:], stop()],
        "a start and an end": [prompt(), *whole("a")[2:], stop()],
        "an end": [prompt(), pre("a"), stop()],
        "a stop": [prompt(), *whole("a"), prompt(prompt_id="p-2"), stop(prompt_id="p-2")],
        "nothing, if a prompt is refused": [prompt(), prompt(prompt_id="2"), stop(prompt_id="2")],
    }
    for lacking, events in turns.items():
        before = len(gaps(store))
        for given in events:
            by_http(url, given | {"session_id": lacking})
        found[lacking] = gaps(store)[before:]
    assert found == {name: [] if "nothing" in name else [("unheard", None)] for name in turns}


def test_an_http_turn_that_no_server_could_hear_has_a_gap(store, serve):
    one, idle = serve(), {"session_id": "idle"}
    for given in prompt(), pre("a"), prompt(**idle), stop(**idle):
        by_http(one.url, given)
    one.kill()
    one.start()
    two = serve()
    by_http(two.url, prompt(prompt_id="p-2", **idle))
    assert not gaps(store)
    by_http(two.url, batch(post("a")))
    for given in *whole("c"), stop():
        by_http(one.url, given)
    assert gaps(store) == [("unheard", None)]
    assert outcomes(store) == [("a", "unknown"), ("c", "ok")]  # it may have run, so is not denied


def test_replicas_that_restart_in_turn_miss_nothing(store, serve):
    replicas = serve(), serve()
    for given in prompt(), pre("a"):
        by_http(replicas[0].url, given)
    for one in replicas:
        one.kill()
        one.start()
    for given in batch(refused("a")), stop():
        by_http(replicas[1].url, given)
    assert not gaps(store) and outcomes(store) == [("a", "denied")]


def test_an_http_call_whose_result_is_lost_is_not_denied(store, serve):
    url = serve().url
    for given in prompt(), pre("ran"), pre("no"), batch(post("ran"), refused("no")), stop():
        by_http(url, given)
    assert outcomes(store) == [("ran", "unknown"), ("no", "denied")]
    assert stored(store, "post_tool_use")[0]["payload"]["result"] == "done"


@pytest.mark.parametrize("options", [["--idle", 0], []], ids=["no helper", "killed helper"])
def test_nor_is_one_whose_result_our_hook_lost(store, serve, runtime, options):  # noqa: F811
    one, environment = serve(), diskless(WITNESS_TOKEN=TOKEN)

    def send(*events):
        for given in events:
            hook(given, "--server", one.url, "--strict", *options, env=environment)

    send(prompt(), pre("ran"))
    one.kill()
    send(post("ran"))
    stop_helpers(runtime, signal.SIGKILL)
    one.start()
    send(batch(post("ran")), pre("no"), batch(post("no", result="Not today.")), stop())
    assert outcomes(store) == [("ran", "unknown"), ("no", "denied")]


def test_a_result_that_comes_after_its_batch_is_a_late_result(store, serve):
    url = serve().url
    for given in prompt(), pre("a"), batch(post("a")), post("a"), post("a"), stop():
        by_http(url, given)
    assert outcomes(store) == [("a", "unknown")]
    late = [(r["outcome"], r["payload"]["result"]) for r in stored(store, "late_result")]
    assert late == [("ok", "done")]
