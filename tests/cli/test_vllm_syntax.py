"""Tests that vLLM's launch commands are accepted, and that the docs list its options."""

import json
import shlex
from functools import cache
from pathlib import Path

import pytest

from hpu_mm.cli import build_parser
from hpu_mm.cli.options import engine_config
from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.config.vllm_options import translate_vllm_options, vllm_options
from hpu_mm.errors import ConfigError
from hpu_mm.server.settings import ServerSettings
from hpu_mm.utils.validation import options_of
from tests.support import option_tables

parser = cache(build_parser)


def parsed(line):
    arguments = parser().parse_args(["serve", *shlex.split(line)])
    vars(arguments).update(translate_vllm_options(arguments.vllm_options))
    return arguments


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--model m -tp 2 --max-model-len 8k", {"tensor_parallel_size": 2, "max_model_len": 8000}),
        (
            "--trust-remote-code m --max_model_len=1.5K --dtype half",
            {"max_model_len": 1536, "dtype": "bfloat16"},
        ),
        ("--swap-space 4 m --async_scheduling --no-enable-chunked-prefill -O3 -pp 1 --task generate", {}),
        (
            "m --limit-mm-per-prompt.image 2 --limit_mm_per_prompt.video=0",
            {"limit_mm_per_prompt": {"image": 2, "video": 0}},
        ),
        (
            "m --mm-processor-kwargs.size.longest_edge 512 -cc.level=3",
            {"mm_processor_kwargs": {"size": {"longest_edge": 512}}},
        ),
        ("m --quantization None --max-logprobs 500", {}),
        ("m --language-model-only", {"limit_mm_per_prompt": {"image": 0, "video": 0, "audio": 0}}),
        ("--api-key a m --enable-auto-tool-choice --tool-call-parser hermes", {}),
        ("--served-model-name a b m --cuda-graph-sizes 1 2 4 --download_dir d", {"download_dir": "d"}),
    ],
)
def test_spellings(line, settings):
    assert engine_config(parsed(line)) == EngineConfig(model="m", **settings)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            "--pipeline_parallel_size 2",
            "--pipeline-parallel-size 2 is not supported; use --tensor-parallel-size",
        ),
        ("--speculative-config.method medusa", "method must be one of 'ngram', 'draft_model'"),
        ("--task reward", "task 'reward' is not supported"),
        ("--tool-call-parser minimax_m3_py", "hermes"),
        ("--tensor_paralel_size 8", "did you mean --tensor-parallel-size?"),
        ("--swap-space", "needs a value"),
        ("--config missing.yaml", "cannot be read"),
    ],
)
def test_refusals(run, flags, words):
    status, _, errors = run("serve", "m", *flags.split())
    assert (status, words in errors, errors.count("\n")) == (2, True, 1), errors


def test_every_option_has_its_fate_as_a_flag_and_as_an_argument(caplog):
    assert not vllm_options().keys() & options_of(EngineConfig).keys()
    for name, option in vllm_options().items():
        nothing = option.noop_values[0]
        spelled = nothing if isinstance(nothing, str) else json.dumps(nothing)
        idle = flag_name(f"no_{name}") if option.is_switch else f"{flag_name(name)} '{spelled}'"
        caplog.clear()
        assert EngineConfig.from_arguments(model="m", **{name: nothing}) == engine_config(parsed(f"m {idle}"))
        assert not caplog.records, name
        asking = f"m {flag_name(name)}" + " 77" * (not option.is_switch)
        if name in options_of(ServerSettings):  # The entry is for Python and for the other commands.
            assert getattr(parsed(asking), name) is True
        elif option.fate == "accepted":
            assert engine_config(parsed(asking)) == EngineConfig(model="m")
            assert option.note in caplog.text
        elif option.fate == "refused":
            with pytest.raises(ConfigError, match=name):
                parsed(asking)


def test_a_config_file(tmp_path):
    file = tmp_path / "serve.yaml"
    file.write_text(
        "model: a\nport: 9\nmax-model-len: 2k\nenable_prefix_caching: false\nenforce-eager: Yes\n"
        "api-key: 0123\n"
        "served-model-name: [x, y]\nlimit-mm-per-prompt: {image: 2}\ndisable-log-requests: true\n",
        "utf-16",
    )
    arguments = parsed(f"--port 7 --config {file} b")
    assert (arguments.port, arguments.api_key, arguments.served_model_name) == (7, ["0123"], ["x", "y"])
    wanted = {"max_model_len": 2000, "enable_prefix_caching": False, "enforce_eager": True}
    assert engine_config(arguments) == EngineConfig(model="b", limit_mm_per_prompt={"image": 2}, **wanted)
    assert parsed(f"--config={file}").model == "a"
    file.write_text("model: a\nmm-processor-kwargs.max_pixels: 9")
    assert parsed(f"--config {file}").mm_processor_kwargs == {"max_pixels": 9}
    file.write_text("model: a\nmax-model-length: 9")
    with pytest.raises(ConfigError, match=r"line 2: .*did you mean --max-model-len"):
        parsed(f"--config {file}")


def test_the_docs_have_the_table():
    """If this test fails, regenerate the table with `python -m tests.support.option_tables`."""
    page = Path(option_tables.PAGE).read_text()
    assert option_tables.with_tables(page) == page
