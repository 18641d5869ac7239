"""These tests cover the keys of `speculative_config`."""

import pytest

from hpu_mm import ConfigError
from hpu_mm.config import EngineConfig
from hpu_mm.config.speculative import SpeculativeConfig
from hpu_mm.qa.card import read_card


def read(**arguments):
    return EngineConfig.from_arguments(model="m", **arguments).speculation


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, None),
        ({"model": "[ngram]", "prompt_lookup_max": 2}, SpeculativeConfig("ngram", None, None, 7, 2, 2)),
        ({"method": "ngram", "prompt_lookup_min": 7}, SpeculativeConfig("ngram", None, None, 7, 7, 7)),
        ({"model": "small", "method": None}, SpeculativeConfig("draft_model", "small")),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2}, SpeculativeConfig("mtp", None, None, 2)),
    ],
)
def test_what_vllm_infers_is_inferred(given, wanted):
    assert read(speculative_config=given) == wanted


def test_vllms_shorthand_options_join_the_keys():
    found = read(spec_method="eagle3", spec_tokens=2, speculative_config={"model": "head"})
    assert found == SpeculativeConfig("eagle3", "head", num_speculative_tokens=2)


def test_the_options_of_earlier_vllm_releases_set_the_keys():
    lookup = {"ngram_prompt_lookup_min": 2, "ngram_prompt_lookup_max": 6}
    found = read(speculative_model="[ngram]", num_speculative_tokens=3, **lookup)
    assert found == SpeculativeConfig("ngram", None, None, 3, 2, 6)


def test_a_qa_card_finds_its_drafter_beside_it(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "card.yaml").write_text("model: m\nengine:\n  speculative_config: {model: small}")
    assert read_card(tmp_path / "card.yaml", {}).config.speculation.model == str(tmp_path / "small")


def test_no_output_replaces_a_file_of_the_drafter(run, tmp_path):
    (tmp_path / "merges.txt").write_text("a b")
    status, _, errors = run(
        "generate", "m", "--prompt=a", "--spec-model", tmp_path, "--output", tmp_path / "merges.txt"
    )
    assert (status, "is one of the model's files" in errors) == (2, True), errors


def test_a_command_warns_once_of_a_key_without_effect(run, tmp_path):
    _, _, errors = run("generate", tmp_path, "--prompt=a", "-sc.method=ngram", "-sc.disable_by_batch_size=4")
    assert errors.count("disable_by_batch_size in speculative_config has no effect") == 1, errors


@pytest.mark.parametrize("command", ["doctor", "qa"])
def test_qa_and_doctor_warn_once_too(run, tmp_path, command):
    (tmp_path / "card.yaml").write_text(f"model: {tmp_path}")
    cards = [tmp_path / "card.yaml"] * (command == "qa")
    _, _, errors = run(command, *cards, "--device=cpu", "-sc.method=ngram", "-sc.disable_by_batch_size=4")
    assert errors.count("disable_by_batch_size in speculative_config has no effect") == 1, errors


def test_a_key_without_effect_gets_one_warning(caplog):
    assert read(speculative_config={"method": "ngram", "draft_tensor_parallel_size": 1}).method == "ngram"
    assert caplog.text.count("draft_tensor_parallel_size in speculative_config has no effect") == 1


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"num_speculative_tokens": 3}, "needs a method"),
        ({"method": "medusa"}, "method must be one of 'ngram', 'draft_model', 'mtp', 'eagle3'"),
        ({"method": "eagle3"}, "needs a drafter; set model"),
        ({"method": "ngram", "model": "small"}, "takes no drafter"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "an integer from 1 to 16"),
        ({"method": "ngram", "num_speculative_tokens": "3"}, "an integer from 1 to 16"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "lower prompt_lookup_min"),
        ({"method": "ngram", "tokens": 3}, "no key 'tokens'; its keys are method, model"),
    ],
)
def test_a_wrong_key_is_refused_with_the_fix(given, words):
    with pytest.raises(ConfigError, match=words):
        read(speculative_config=given)
