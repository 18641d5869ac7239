"""These tests run scripts/setup with a fake pip, where Intel's stack is in a virtual environment."""

import shutil
import subprocess
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment(folder, *packages):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for name in (*packages, "pip"):
        (site / name).mkdir()
        (site / name / "__init__.py").touch()
    (site / "pip/__main__.py").write_text("import sys; print('pip', *sys.argv[1:])")
    return folder / "bin/python"


def set_up(folder, *own_packages):
    (folder / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/setup", folder / "scripts")
    (folder / "pyproject.toml").touch()
    environment(folder / ".venv", *own_packages)
    env = {
        "PYTHON": environment(folder / "habanalabs-venv", "habana_frameworks", "torch"),
        "PATH": "/usr/bin:/bin",
    }
    return subprocess.run([folder / "scripts/setup"], env=env, capture_output=True, text=True, check=False)


def test_the_stack_and_its_torch_are_kept(tmp_path):
    done = set_up(tmp_path)
    assert (done.returncode, done.stderr.splitlines()[1:]) == (0, ["pip install --quiet --editable ."])
    where = "import habana_frameworks, torch; print(torch.__file__)"
    assert b"habanalabs-venv" in subprocess.check_output([tmp_path / ".venv/bin/python", "-c", where])


def test_another_torch_in_front_of_it_is_an_error(tmp_path):
    done = set_up(tmp_path, "torch")
    assert (done.returncode, "remove .venv" in done.stderr) == (1, True)
