"""A settings file gives the same settings as the equivalent flags, however the file was typed or saved."""

import json
import shutil

import pytest

from hpu_mm import LLM, ConfigError
from hpu_mm.cli import build_parser
from hpu_mm.cli.options import engine_settings
from hpu_mm.qa.card import read_card
from hpu_mm.utils.settings_files import parse_json
from tests.support import chats, reference
from tests.support.inputs.typed import JSON_STYLES, SAVED_AS, YAML_STYLES
from tests.support.padded import exact_llm
from tests.support.parity import assert_same_answers

TEMPLATE = "{% for m in messages %}\n\t“{{ m.content }}” isn\u2019t\xa0// all\n{% endfor %}\n"
SETTINGS = {
    "hf_overrides": {"rope_scaling": None, "rms_norm_eps": 1e-5},
    "default_chat_template_kwargs": {
        "shopName": "Café, Inc.",
        "v": "1.10",
        "open": "no",
        "on": False,
        "day": "2024-07-26",
    },
    "override_generation_config": {"top_k": -1},
    "revision": "1.10",
    "chat_template": TEMPLATE,
}
YAML = """hf-overrides: {rope_scaling: null, rms_norm_eps: 1e-5}
default-chat-template-kwargs:
  shopName: "Café, Inc."
  v: "1.10"
  open: "no"
  "on": false
  day: 2024-07-26
override-generation-config: {top_k: -1}
revision: 1.10
"""
BLOCK = "chat-template: |\n" + "".join(f"  {line}\n" for line in TEMPLATE.splitlines())
SPELLINGS = [(name, str, save) for name, save in SAVED_AS.items()]
SPELLINGS += [(name, style, str.encode) for name, style in YAML_STYLES.items()]


def parsed(*words):
    return build_parser().parse_args(["generate", "model", *map(str, words)])


@pytest.mark.parametrize(("name", "style", "save"), SPELLINGS, ids=[name for name, *_ in SPELLINGS])
def test_a_config_and_a_card_give_what_the_flags_give(tmp_path, name, style, save):
    flags = [f"--{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in SETTINGS.items()]
    (tmp_path / "config.yaml").write_bytes(save(style(YAML) + BLOCK))
    assert (
        engine_settings(parsed("--config", tmp_path / "config.yaml"))
        == engine_settings(parsed(*flags))
        == SETTINGS
    )
    (tmp_path / "card.yaml").write_bytes(save(style("model: m\n" + YAML) + BLOCK))
    config = read_card(tmp_path / "card.yaml", {}).config
    assert {key: getattr(config, key) for key in SETTINGS} == SETTINGS


def test_lists_dotted_keys_and_spaces_in_a_config(tmp_path):
    (tmp_path / "config.yaml").write_text(
        'stop: ["\\n", " Q:"]\nprompt: " hi "\nimage: [a.png, b.png]\nhf-overrides: {A: 1}\n'
        'hf-overrides.text_config.Rope: null\ndefault-chat-template-kwargs.shopName: "12"\n'
    )
    found = parsed("--config", tmp_path / "config.yaml", "--file=c.png")
    assert (found.stop, found.prompt, found.image) == (["\n", " Q:"], " hi ", ["c.png"])
    assert found.hf_overrides == {"A": 1, "text_config": {"Rope": None}}
    assert found.default_chat_template_kwargs == {"shopName": "12"}


def test_a_schema_and_a_template_however_they_were_typed_or_saved(run, checkpoint, tmp_path):
    schema = json.dumps(
        {"enum": [{"café": "a, b // c", "ok": True, "no": None}]}, indent=2, ensure_ascii=False
    )
    template = "{% for m in messages %}\n{{ m.content }} café\n{% endfor %}\n{{- 'So:' }}\n"
    files = [(save(schema), save(template)) for save in SAVED_AS.values()]
    files += [
        (style(schema).encode(), template.replace("%}\n", "%} \n").encode()) for style in JSON_STYLES.values()
    ]
    ask = [
        "generate",
        checkpoint("llama-tiny"),
        "--prompt=a",
        "--dtype=float32",
        "--max-model-len=128",
        "--json",
    ]
    ask += ["--json-schema", tmp_path / "s.json", "--chat-template", tmp_path / "t.jinja"]
    answers = []
    for schema_bytes, template_bytes in files:
        (tmp_path / "s.json").write_bytes(schema_bytes)
        (tmp_path / "t.jinja").write_bytes(template_bytes)
        answers.append(run(*ask)[1])
    assert answers == answers[:1] * len(files)
    assert json.loads(json.loads(answers[0])["text"]) == json.loads(schema)["enum"][0]


def test_yarn_lengthens_the_context_and_equals_transformers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3-tiny"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 40}
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}
    (folder / "config.json").write_text(json.dumps(config))
    chat = [chats.user("a" * 80)]
    with exact_llm(folder, hf_overrides=yarn, max_model_len=128) as llm:
        results = llm.chat(chat, chats.GREEDY)
    (folder / "config.json").write_text(json.dumps(config | yarn))
    assert len(results[0].prompt_token_ids) > 64
    assert_same_answers(results, [reference.greedy(folder, chat, chats.ANSWER_TOKENS)])
    with pytest.raises(ConfigError, match="has 128 positions"):
        LLM(folder, max_model_len=129)


@pytest.mark.parametrize("name", ["llama-tiny", "mllama-tiny"])
def test_an_override_reaches_the_language_model_or_is_refused(checkpoint, tmp_path, name):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(rope_theta=77.0, rope_scaling={"rope_type": "default"})
    (folder / "config.json").write_text(json.dumps(config))
    chat = chats.text_chats()[0]
    overrides = {
        "rope_theta": 77.0,
        "rope_scaling": None if name == "llama-tiny" else {"rope_type": "default"},
    }
    with exact_llm(checkpoint(name), hf_overrides=overrides) as llm:
        assert_same_answers(
            llm.chat(chat, chats.GREEDY), [reference.greedy(folder, chat, chats.ANSWER_TOKENS)]
        )
    with pytest.raises(ConfigError, match="did you mean rope_scaling"):
        LLM(checkpoint(name), hf_overrides={"rope_scalling": None})


def test_an_override_in_quotes_is_the_number_that_it_spells(checkpoint):
    def answers(theta, factor):
        overrides = {"rope_theta": theta, "rope_scaling": {"rope_type": "linear", "factor": factor}}
        with exact_llm(checkpoint("llama-tiny"), hf_overrides=overrides) as llm:
            return llm.chat(chats.text_chats()[0], chats.GREEDY)[0].outputs

    assert answers("5000.5", "2") == answers(5000.5, 2.0) != answers(5000.5, 4.0)
    with pytest.raises(ConfigError, match="'high' for rope_theta"):
        answers("high", 2)


def test_keys_and_texts_that_yaml_would_read_otherwise():
    text = "{no: 1, On: x, input: scans/**/*.png, /* why */ prompt: “Total” or “Sum”}"
    assert parse_json(text, "it") == {
        "no": 1,
        "On": "x",
        "input": "scans/**/*.png",
        "prompt": "“Total” or “Sum”",
    }
    with pytest.raises(ConfigError, match="'a' twice"):
        parse_json("{a: 1, a: 2}", "it")


def test_a_flag_wins_over_a_files_dotted_key(tmp_path):
    (path := tmp_path / "config.yaml").write_text("hf-overrides.a: 2\nhf-overrides.b: 3")
    words = ["serve", "m", "--config", str(path), "--hf-overrides", "a=6"]
    assert build_parser().parse_args(words).hf_overrides == {"a": 6, "b": 3}


def test_a_misspelt_option_of_rope_is_refused(checkpoint):
    with pytest.raises(ConfigError, match="did you mean beta_fast"):
        LLM(checkpoint("llama-tiny"), hf_overrides={"rope_scaling": {"rope_type": "yarn", "beta_fats": 9}})
