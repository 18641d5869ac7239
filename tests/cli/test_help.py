"""Tests that each command's help is short and complete, and that suggestions name only flags that work."""

import re

import pytest

from hpu_mm.cli import _COMMANDS, build_parser
from hpu_mm.cli.help import LISTINGS
from hpu_mm.cli.vllm_syntax import suggestion
from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.config.flags import with_flag_names
from hpu_mm.config.vllm_options import vllm_options
from hpu_mm.errors import ConfigError
from hpu_mm.qa.card import read_card
from hpu_mm.utils.validation import options_of


def parser_of(command):
    return build_parser([command])._subparsers._group_actions[0].choices[command]


def described(page):
    """Returns the flags that have an entry of their own, and not only a mention."""
    page = re.sub(r"\n(accepted, but|refused by|  Also ).*?(?=\n\n)", "", page, flags=re.DOTALL)
    return set(re.findall(r"--[\w-]+", " ".join(re.findall(r"^  (-.*?)(?:  |$)", page, re.MULTILINE))))


@pytest.mark.parametrize("columns", [None, 40, 80, 200])
def test_every_help_fits_in_70_lines(run, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns or ""))
    for command in ([], *([name] for name in _COMMANDS)):
        status, page, _ = run(*command, "--help")
        assert status == 0
        assert len(page.splitlines()) <= 70, command
        assert max(map(len, page.splitlines())) <= max(columns or 0, 80), command
        assert "--help=all" in page


@pytest.mark.parametrize("command", _COMMANDS)
def test_help_has_the_own_options_and_help_all_has_every_flag(run, command):
    parser = parser_of(command)
    short, full = (run(command, flag)[1] for flag in ("--help", "--help=all"))
    listed = [x for x in parser._actions if x.option_strings and x.help != "==SUPPRESS=="]
    assert {flag for x in listed for flag in x.option_strings} <= set(re.findall(r"-[\w-]+", full))
    usual, unused = LISTINGS[command].usual, LISTINGS[command].idle
    used = [x for x in listed if x.dest not in unused]
    assert {x.option_strings[-1] for x in used} <= described(full)
    own = {x.option_strings[-1] for x in used if x.default != "==SUPPRESS==" and x.dest != "model_flag"}
    assert own | (set(map(flag_name, usual)) & described(full)) <= described(short)
    assert not set(map(flag_name, unused)) & (described(short) | described(full))


def test_serve_names_what_an_operator_needs_first(run):
    page = run("serve", "--help")[1]
    assert {"--host", "--port", "--api-key", "--max-model-len", "--tensor-parallel-size"} <= described(page)
    assert {"--data-parallel-size", "--truncation"} <= described(page)
    assert "--ssl-certfile" in page
    assert "--max-schema-depth" not in page


def test_doctor_lists_only_settings_of_the_device_and_still_takes_the_others(run):
    assert "--max-schema-depth" not in run("doctor", "--help")[1]
    assert len(described(run("doctor", "--help=all")[1]) & set(map(flag_name, options_of(EngineConfig)))) < 12
    assert build_parser(["doctor"]).parse_args(["doctor", "--max-schema-depth=9"]).max_schema_depth == 9


def test_doctor_refuses_several_engines(run):
    status, _, errors = run("doctor", "--data-parallel-size=2")
    assert (status, "leave out --data-parallel-size" in errors) == (2, True), errors


def test_every_listed_setting_exists():
    for command, listing in LISTINGS.items():
        assert {*listing.usual, *listing.idle} <= {action.dest for action in parser_of(command)._actions}


def test_the_spellings_of_help(run):
    short, full = (run("serve", flag) for flag in ("--help", "--help=all"))
    assert run("serve", "-h") == run("serve", "--help", "model") == run("serve", "model", "--help") == short
    assert run("serve", "--help", "all") == run("serve", "--config=missing.yaml", "--help=all") == full
    assert run("--help=all") == run("--help")
    found = described(run("serve", "--help=Max_Lora")[1])
    assert found == {"--max-loras", "--max-lora-rank"}
    status, _, errors = run("serve", "--help=zebra")
    assert (status, "no flag mentions 'zebra'" in errors) == (2, True)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve m --prot 1", "(did you mean --port?)"),
        ("serve m --limit-mm-per-promt.image 1", "(did you mean --limit-mm-per-prompt?)"),
        ("serve m --shutdown-timout 1", "(did you mean --shutdown-timeout?)"),
        ("serve m --pipeline-paralel-size 2", "(use --tensor-parallel-size, which"),
        ("serve m --cpu-ofload-gb 2", "(to fit a model in memory, use quantization fp8"),
        ("serve m --trust-remote-cod", "(leave it out, as every model family is built in"),
        ("doctor --max-schema-detph 2", "(this command has no use for that setting)"),
        ("bench m --data-paralel-size 2", "(this command has no use for that setting)"),
        ("generate m --shutdown-timout 1", "--shutdown-timout; see"),
    ],
)
def test_a_misspelled_flag_gets_advice_that_works(run, tmp_path, line, advice):
    status, _, errors = run(*line.split())
    assert (status, advice in errors) == (2, True), errors
    command, key = line.partition(" --")[::2]
    (tmp_path / "flags.yaml").write_text(f"{key.split()[0]}: 1")
    assert advice.removesuffix("; see") in run(*command.split(), "--config", tmp_path / "flags.yaml")[2]


@pytest.mark.parametrize("command", ["serve", "doctor"])
def test_no_misspelled_option_of_vllm_leads_to_a_flag_that_does_not_work(run, command):
    actions = parser_of(command)._option_string_actions
    working = described(run(command, "--help=all")[1])
    working |= {flag_name(name) for name, x in vllm_options().items() if flag_name(x.note) in working}
    for name in list(vllm_options())[::3]:
        advice = suggestion(flag_name(name[:-1]), actions, LISTINGS[command].idle)
        assert set(re.findall(r"--[\w-]+", advice)) <= working, name


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pipeline_paralel_size", "; use tensor_parallel_size"),
        ("swap_spce", "; leave it out, as a preempted sequence"),
        ("max_num_seq", "; did you mean max_num_seqs?"),
    ],
)
def test_a_misspelled_argument_or_key_of_a_card_gets_advice_that_works(tmp_path, name, advice):
    with pytest.raises(ConfigError, match=re.escape(advice)):
        EngineConfig.from_arguments(model="m", **{name: 2})
    (tmp_path / "card.yaml").write_text(f"model: m\n{name}: 2")
    with pytest.raises(ConfigError, match=re.escape(advice)):
        read_card(tmp_path / "card.yaml", {})


def test_a_key_of_the_models_config_is_not_spelled_as_a_refused_flag(run, checkpoint):
    errors = run("profile", checkpoint("llama-tiny"), '--hf-overrides={"rope_scalin": 1}')[2]
    assert "--hf-overrides has 'rope_scalin'" in errors
    assert "did you mean rope_scaling?" in errors
    assert with_flag_names("its quantization_config is damaged") == "its quantization_config is damaged"
