"""The judge against llama.cpp's server. This proves the protocol, and nothing about accuracy."""

import asyncio
import os
import subprocess

import httpx
import pytest

from otel_witness import GuardrailViolation, OpenAIJudge, guard_tool
from tests.guard.support import results, story
from tests.integration.services import free_port
from tests.support import wait_until

KEY = "local-test-key"


@pytest.fixture(scope="module")
def url():
    port = free_port()
    base = f"http://127.0.0.1:{port}"
    command = ["nice", os.environ["LLAMA_SERVER"], "--model", os.environ["JUDGE_GGUF"], "--offline"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    command += ["--ctx-size", "1024", "--threads", "1", "--parallel", "1"]

    def ready():
        assert server.poll() is None, "llama-server has exited"
        try:
            return httpx.get(f"{base}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(command) as server:
        try:
            wait_until(ready, 200)
            yield f"{base}/v1"
        finally:
            server.kill()


def guard(url, key=KEY, contexts="The caller owns T-1.", timeout=200, **options):
    backend = OpenAIJudge(url, "smollm2", api_key=key)
    policy = "Only read the caller's own tickets."
    return guard_tool(
        policy, "Show my ticket.", contexts, backend=backend, timeout=timeout, **options
    )


def read(ticket):
    return "ran"


async def read_async(ticket):
    return "ran"


def test_the_model_gives_a_score_and_the_threshold_decides(url):
    assert guard(url, threshold=0)(read)("T-1") == "ran"
    assert asyncio.run(guard(url, threshold=0)(read_async)("T-2")) == "ran"
    guard(url, on_fail="annotate")(read)("T-2")
    found = [one for (one,) in results()]
    print([one["score"] for one in found])
    assert all(0 <= one["score"] <= 1 and one["model"] == "smollm2" for one in found)
    assert found[2]["verdict"] == ("allow" if found[2]["score"] >= 0.9 else "annotate")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"key": "wrong"}, "HTTP 401"),
        ({"contexts": "more than the model can hold " * 1000}, "HTTP 400"),
        ({"timeout": 0.001}, "Timeout"),
    ],
)
def test_what_the_server_cannot_answer_blocks(url, options, error):
    with pytest.raises(GuardrailViolation, match=error):
        guard(url, threshold=0, **options)(read)("T-1")
    assert story() == ["pre_tool_use", "block", "denied"]
