"""Rules judge the file that a path leads to, under every host."""

import json
import os
import random
from unicodedata import normalize

import pytest

from otel_witness.guard.tool_kinds import kind_and_paths
from otel_witness.sources.coding_agents import file_paths
from otel_witness.sources.coding_agents.claude_code import HookEvent
from otel_witness.sources.coding_agents.helper import record_once
from otel_witness.sources.coding_agents.hosts import HOSTS
from tests.integration.hooks.test_all_hosts import call, writes
from tests.sources.coding_agents.support import assert_valid, rules_file
from tests.support import cli, records


@pytest.fixture
def project(tmp_path, monkeypatch):
    (project := tmp_path.resolve() / "project").joinpath("locked/inner").mkdir(parents=True)
    (project / "door").symlink_to("locked")
    (project / "deep").symlink_to("locked/inner")
    (project / "dangling").symlink_to("locked/new")
    (project / "out").symlink_to("..")
    (project / "free").touch()
    monkeypatch.setenv("HOME", str(project))
    return project


@pytest.fixture
def refused(project, tmp_path, monkeypatch):
    def refused(host, condition, made):
        rules = rules_file(tmp_path, f"[[rule]]\nname = 'a'\nwhen = '{condition}'")
        monkeypatch.setenv("OTEL_WITNESS_RULES", str(rules))
        where = {"workspace_roots": [str(project)]} if host == "cursor" else {"cwd": str(project)}
        events = [call(host, n, *one) | where for n, one in enumerate(made)]
        replies = [record_once(json.dumps(event).encode()) for event in events]
        assert all(reply.startswith(b"+") for reply in replies), replies
        return [b'"deny"' in reply for reply in replies]

    return refused


@pytest.mark.parametrize("host", HOSTS)
def test_a_forbidden_folder_is_forbidden_however_it_is_spelled(host, project, refused, tmp_path):
    spellings = ["locked/a", "./x/..//locked/a", "door/a", "deep/../a", "dangling", "a" * 5000]
    spellings += ["locked%252Fa", "@door/a", "loc\0ked/a"] if host == "gemini" else ["~/locked/a"]
    bad = [one for path in spellings for one in writes(host, path)]
    good = writes(host, "free") + writes(host, f"{project}/locked/../free")
    found = refused(host, f'paths.exists(p, p.startsWith("{project}/locked/"))', bad + good)
    assert found == [True] * len(bad) + [False] * len(good)
    (project / "door").unlink()
    assert f"{len(bad)} blocked" in cli("rules", "test", tmp_path / "rules.toml").stdout
    assert_valid()


@pytest.mark.parametrize("host", HOSTS)
def test_no_write_passes_through_a_hard_link_or_the_hosts_own_folder(host, project, refused):
    (project / "locked/kept").touch()
    (project / "twin").hardlink_to(project / "locked/kept")
    (project / "here").symlink_to("/proc/self/cwd")  # which is not the hook's
    spellings = "twin", "out/project/twin", "/proc/self/cwd/locked/a", "here/locked/a", "free"
    spellings += "/proc/self/fd/777", "/dev/fd/777/a"  # which only the host may have open
    made = [writes(host, path)[0] for path in spellings]
    found = refused(host, f'paths.exists(p, p.startsWith("{project}/locked/"))', made)
    assert found == [True, True, True, True, False, True, True]


def test_a_file_with_hard_links_can_be_read(project, refused):
    (project / "twin").hardlink_to(project / "free")
    made = [("Read", {"file_path": "twin"})]
    assert refused("claude-code", 'paths.exists(p, p.contains("/locked/"))', made) == [False]


@pytest.mark.parametrize("host", HOSTS)
def test_calls_can_be_kept_in_one_folder(host, project, refused):
    made = [writes(host, path)[0] for path in ("free", "door/a", "out/a", f"{project}/../a")]
    found = refused(host, f'!paths.all(p, p.startsWith("{project}/"))', made)
    assert found == [False, False, True, True]


@pytest.mark.parametrize(
    ("host", "path", "is_hidden"),
    [
        ("gemini", "arguments.file_path", True),
        ("gemini", "arguments", True),
        ("copilot", "arguments.**.path", True),
        ("codex", "arguments.command", True),
        ("gemini", "arguments.command", False),
        ("gemini", "arguments.**.password", False),
    ],
)
def test_a_redacted_path_is_judged_and_not_stored(
    host, path, is_hidden, refused, tmp_path, monkeypatch
):
    (tmp_path / "redact.toml").write_text(f'[[tool]]\nname = "*"\npaths = ["{path}"]')
    monkeypatch.setenv("OTEL_WITNESS_REDACT", str(tmp_path / "redact.toml"))
    made = [writes(host, one)[0] for one in ("door/./diagnosis", "./diagnosis")]
    assert refused(host, 'paths.exists(p, p.contains("/locked/"))', made) == [True, False]
    assert ("diagnosis" not in json.dumps(records())) == is_hidden


def test_the_file_that_the_system_would_open_is_always_listed(project):
    draw, parts = random.Random(1), ["..", ".", "", "door", "deep", "locked", "out", "a", "%2E"]
    for _ in range(300):
        path = "./" + "/".join(draw.choices(parts, k=draw.randint(1, 5)))
        event = HookEvent("call_start", None, "a", None, "Write", input={"file_path": path})
        file_paths.resolve(event, {"cwd": str(project)}, is_gemini=draw.random() < 0.5)
        assert os.path.realpath(project / path) in event.paths


@pytest.mark.parametrize("resolved", [[], "[REDACTED:field]", ["/a/[REDACTED:name]/b"], [1]])
def test_paths_that_were_redacted_or_not_found_are_not_known(resolved):
    assert kind_and_paths("Write", {"file_path": "b"}, resolved) == {"kind": "write"}


def test_without_a_hook_dots_are_taken_out():
    assert kind_and_paths("Write", {"file_path": "/a/b/../c.lock/."})["paths"] == ["/a/c.lock"]


@pytest.mark.parametrize("ignores_case", [True, False])
def test_a_path_is_also_spelled_as_on_the_disk(project, refused, monkeypatch, ignores_case):
    (project / "locked/caf\u00e9").touch()
    if ignores_case:  # as on macOS. All that is in the project has small letters
        lstat, size = os.lstat, len(str(project))

        def ignoring_case(path, **more):
            return lstat(str(path)[:size] + normalize("NFC", str(path)[size:].lower()), **more)

        monkeypatch.setattr(os, "lstat", ignoring_case)
    wanted = 'paths.exists(p, p.endsWith("/locked/caf\u00e9") || p.endsWith("/locked/new"))'
    spellings = "LOCKED/new", "locked/CAF\u00c9", "Locked/cafe\u0301", "FREE"
    made = [writes("claude-code", path)[0] for path in spellings]
    assert refused("claude-code", wanted, made) == [ignores_case] * 3 + [False]
