"""These tests run real agent libraries against a real small model, on the loopback interface.

The libraries have an environment of their own, which `scripts/test-agents` names in AGENTS_PYTHON.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.serving import serving

PYTHON = os.environ.get("AGENTS_PYTHON")
KEY = "secret"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.real_weights,
    pytest.mark.skipif(not PYTHON, reason="scripts/test-agents runs these tests"),
]


@pytest.fixture(scope="module")
def run_program():
    """Returns a function that runs one of `programs/` against the server, and returns its JSON."""
    with serving(
        "HuggingFaceTB/SmolLM2-360M-Instruct", "--max-model-len=2048", "--block-size=16", key=KEY
    ) as server:

        def run(name, *arguments):
            command = [PYTHON, Path(__file__).parent / "programs" / name, server.url, KEY, *arguments]
            # The program gets none of the caller's keys, proxies or tracing settings.
            done = subprocess.run(command, capture_output=True, text=True, env={}, check=False)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        yield run
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("api", "tools"),
    [("responses", ["shell", "find_order", "count_stock"]), ("chat", ["find_order", "ship", "count_stock"])],
)
def test_the_openai_agents_sdk_finishes_a_streamed_loop(run_program, api, tools):
    run = run_program("openai_agents.py", api)
    assert [name for name, _ in run["ran"]] == tools
    assert run["answer"] == 731
    assert run["events"].count("response.completed") == len(tools) + 1
    assert run["events"].count("response.output_text.delta") > 1
    assert 0 < run["cached"][1] < run["cached"][2]


@pytest.mark.parametrize("api", ["messages", "chat"])
def test_pydantic_ai_finishes_a_streamed_loop(run_program, api):
    run = run_program("pydantic_ai_loop.py", api)
    print(run["ran"], run["answer"], run["cached"])
    assert [name for name, _ in run["ran"]] == ["find_order", "ship", "count_stock"]
    assert run["answer"] == 731
    assert run["events"].count("function_tool_result") == 3
    assert 0 < run["cached"][1] < run["cached"][2] < run["cached"][3]
