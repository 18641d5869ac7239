import fcntl
import functools
import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from hpu_mm import LLM
from hpu_mm.cli import main
from hpu_mm.utils import gc_control
from tests.support import chats, checkpoints, preloaded, reference  # noqa: F401
from tests.support.serving import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# An engine that a test builds in its own process runs its core in a thread, which starts at once and which
# monkeypatching reaches. Real servers, and tests with the fixture `core_process`, run the default.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already use every core
    import torch

    torch.set_num_threads(1)
    os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}  # for Numba, and for child processes


def pytest_addoption(parser):
    parser.addoption(
        "--outside-checkpoint",
        metavar="FOLDER",
        help="add a small checkpoint of another package's family to the conformance suite",
    )


def pytest_configure(config):
    if folder := config.getoption("--outside-checkpoint"):
        checkpoints.add_outside(folder)


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Exempts all that has been imported or cached so far from garbage collection.

    Closing an engine runs a full collection, which would otherwise take longer than most tests.
    """
    gc_control.freeze_heap()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small checkpoint, by name."""

    # Each xdist worker has a temporary folder under the run's, in which all workers share one checkpoint.
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "checkpoints"
    root.mkdir(exist_ok=True)

    @functools.cache
    def build(name):
        if name.startswith("qwen3-vl"):
            pytest.importorskip("transformers.models.qwen3_vl")  # transformers 4.55 lacks this model.
        if name.startswith("gemma4"):
            pytest.importorskip("transformers.models.gemma4")
        with (root / f"{name}.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not lock.seek(0, os.SEEK_END):
                checkpoints.build(name, root / name)
                lock.write("built")
        return root / name

    return build


@pytest.fixture(scope="session")
def mllama(checkpoint):
    return checkpoint("mllama-tiny")


@pytest.fixture(scope="session")
def expected(checkpoint):
    """The reference's answers to a checkpoint's standard conversations."""

    @functools.cache
    def answers(name):
        return [
            reference.greedy(checkpoint(name), chat, chats.ANSWER_TOKENS) for chat in chats.standard(name)
        ]

    return answers


@pytest.fixture(scope="session")
def shared_server(checkpoint):
    """Returns a function that gives a checkpoint's running server, which every test module may share."""
    flags = "--dtype=float32", "--max-model-len=2048", "--block-size=16"
    with ExitStack() as servers:
        yield functools.cache(lambda name: servers.enter_context(serving(checkpoint(name), *flags)))


@pytest.fixture(scope="module")
def llm(mllama):
    options = {"max_model_len": 256, "block_size": 16, "max_num_batched_tokens": 64}
    with LLM(mllama, device="cpu", dtype="float32", **options) as opened:
        yield opened


@pytest.fixture
def core_process(monkeypatch):
    """Restores the default, in which a serving engine runs its core in a process of its own."""
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")


@pytest.fixture
def run(capsys):
    """The command line, in this process: its exit status, stdout and stderr."""

    def call(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
