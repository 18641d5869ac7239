"""Tests that the commands that serve requests never load the planner."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.serving import serving

FLAGS = ["--device=cpu", "--max-model-len=128"]
# With PYTHONVERBOSE, Python logs each import to stderr, in child processes too.
ENV = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONVERBOSE": "1"}


def assert_engine_ran_without_planner(log):
    packages = set(re.findall(r"import 'hpu_mm\.(\w+)", log))
    assert "scheduler" in packages
    assert "planning" not in packages


@pytest.mark.lengthy
def test_generate_does_not_load_the_planner(checkpoint):
    command = [sys.executable, "-m", "hpu_mm", "generate", checkpoint("llama-tiny"), *FLAGS]
    done = subprocess.run(
        [*command, "--prompt=a", "--max-tokens=1"], env=ENV, capture_output=True, text=True, check=True
    )
    assert_engine_ran_without_planner(done.stderr)


@pytest.mark.lengthy
def test_serve_does_not_load_the_planner(checkpoint):
    with serving(checkpoint("llama-tiny"), *FLAGS, env=ENV) as server:
        server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
        assert_engine_ran_without_planner(server.log)
