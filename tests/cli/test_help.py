"""Tests that each command's help is short, and that `--help=all` leaves nothing out."""

import re

import pytest

from hpu_mm.cli import _COMMANDS, build_parser
from hpu_mm.cli.help import LISTINGS
from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.utils.validation import options_of


def described(page):
    """Returns the flags that have an entry of their own, and not only a mention."""
    page = re.sub(r"\n(accepted, but|  Also ).*?\n\n", "\n", page, flags=re.DOTALL)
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
    parser = build_parser([command])._subparsers._group_actions[0].choices[command]
    short, full = (run(command, flag)[1] for flag in ("--help", "--help=all"))
    listed = [x for x in parser._actions if x.option_strings and x.help != "==SUPPRESS=="]
    assert {flag for x in listed for flag in x.option_strings} <= set(re.findall(r"-[\w-]+", full))
    usual, unused = LISTINGS[command]
    used = [x for x in listed if x.dest not in unused]
    assert {x.option_strings[-1] for x in used} <= described(full)
    own = {x.option_strings[-1] for x in used if x.default != "==SUPPRESS==" and x.dest != "model_flag"}
    assert own | (set(map(flag_name, usual)) & described(full)) <= described(short)
    assert not set(map(flag_name, unused)) & (described(short) | described(full))


def test_serve_names_what_an_operator_needs_first(run):
    page = run("serve", "--help")[1]
    assert {"--host", "--port", "--api-key", "--max-model-len", "--tensor-parallel-size"} <= described(page)
    assert "--ssl-certfile" in page
    assert "--max-schema-depth" not in page


def test_doctor_lists_only_settings_of_the_device_and_still_takes_the_others(run):
    assert "--max-schema-depth" not in run("doctor", "--help")[1]
    assert len(described(run("doctor", "--help=all")[1]) & set(map(flag_name, options_of(EngineConfig)))) < 12
    assert build_parser(["doctor"]).parse_args(["doctor", "--max-schema-depth=9"]).max_schema_depth == 9


def test_the_spellings_of_help(run):
    short, full = (run("serve", flag) for flag in ("--help", "--help=all"))
    assert run("serve", "-h") == run("serve", "--help", "model") == run("serve", "model", "--help") == short
    assert run("serve", "--help", "all") == run("serve", "--config=missing.yaml", "--help=all") == full
    assert run("--help=all") == run("--help")
    found = described(run("serve", "--help=Max_Lora")[1])
    assert found == {"--max-loras", "--max-lora-rank"}
    status, _, errors = run("serve", "--help=zebra")
    assert (status, "no flag mentions 'zebra'" in errors) == (2, True)
