"""Runs code on the simulated card. Its mode is read at import, so each run is a process of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
CARD = Path(__file__).parent / "card"
MODES = {"lazy": "1", "compile": "0"}

_CALL = """
import pickle, sys
from tests.support import scenarios
name, args, kwargs = pickle.load(sys.stdin.buffer)
with open(sys.argv[1], "wb") as file:
    pickle.dump(getattr(scenarios, name)(*args, **kwargs), file)
"""


def environment(mode="lazy", memory_mb=64, **more):
    """With `mode` None, the engine chooses."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PT_HPU", "VLLM_"))
    }
    variables |= {"PYTHONPATH": f"{CARD}{os.pathsep}{ROOT}", "GAUDI_SIM_MEMORY_MB": str(memory_mb)}
    variables |= {"OMP_NUM_THREADS": "1", **({"PT_HPU_LAZY_MODE": MODES[mode]} if mode else {})}
    return variables | more


def scenario(name, env, *args, **kwargs):
    """The result of that function of `scenarios`."""
    with tempfile.NamedTemporaryFile() as result:
        command, call = [sys.executable, "-c", _CALL, result.name], pickle.dumps((name, args, kwargs))
        done = subprocess.run(command, input=call, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-4000:]
        return pickle.load(result)


def command(env, *arguments):
    line = [sys.executable, "-m", "hpu_mm", *map(str, arguments)]
    return subprocess.run(line, env=env, capture_output=True, text=True)
