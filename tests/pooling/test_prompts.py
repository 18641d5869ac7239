"""An embedder's or a reranker's prompt has the tokens that sentence-transformers makes of the same input."""

import logging
import shutil
from functools import cache

import pytest

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.inputs.processor import Processor
from hpu_mm.multimodal.sources import Origin
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.chats import picture, user
from tests.support.checkpoints.pooling import DEFAULT_PROMPT, QUERY_PROMPT, TEXT_RERANKER, edit_json
from tests.support.pooling import reference as reference
from tests.support.pooling.reference import EMBEDDERS, RERANKERS

PLAIN = PoolingParams()
TEXTS = ["two cats", " é 猫\n\n", "", "a <|im_end|> b <|endoftext|>", "{{ messages }} <think>"]
LONG = "the two cats in a picture " * 40


def open_processor(folder, **settings):
    return Processor(ResolvedConfig.read(EngineConfig.from_arguments(model=str(folder), **settings)))


@pytest.fixture(scope="module")
def opened(checkpoint):
    return cache(lambda name, **settings: open_processor(checkpoint(name), **settings))


def embedded(processor, given, params=PLAIN, **options):
    draft = processor.pooling.draft_embedding(given, params, **options)
    return list(processor.outline_local(draft).request.token_ids)


def paired(processor, query, document, params=PLAIN, **options):
    draft = processor.pooling.draft_pair(query, document, params, **options)
    return list(processor.outline_local(draft).request.token_ids)


def content(*parts):
    return {"content": user(*parts)["content"]}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_text_gets_the_declared_prompt_and_end_token(name, checkpoint, opened):
    processor, folder = opened(name), checkpoint(name)
    for text in TEXTS:
        expected = reference.token_ids(folder, text)
        assert expected[-1] == processor.tokenizer.token_id("<|endoftext|>")
        for given in (text, {"prompt": text}, content(text), [user(text)]):
            assert embedded(processor, given) == expected
        assert embedded(processor, text, prompt_name="document") == expected
        assert embedded(processor, text, instruction="") == reference.token_ids(folder, text, "")


def test_a_document_never_gets_the_query_prompt(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(EMBEDDERS[0]), tmp_path / "model")
    declared = {"prompts": {"query": QUERY_PROMPT}, "default_prompt_name": "query"}
    edit_json(folder / "config_sentence_transformers.json", **declared)
    expected = reference.token_ids(folder, "cats", reference.loaded(folder).model.prompts["document"] or "")
    assert embedded(open_processor(folder), "cats", prompt_name="document") == expected


def test_an_instruction_is_a_system_turn_or_a_prefix(checkpoint, opened):
    text_model, vision_model = EMBEDDERS
    expected = reference.token_ids(checkpoint(text_model), "cats", QUERY_PROMPT)
    task = QUERY_PROMPT.removeprefix("Instruct: ").removesuffix("\nQuery:")
    for options in ({"prompt_name": "query"}, {"instruction": QUERY_PROMPT}, {"instruction": task}):
        assert embedded(opened(text_model), "cats", as_is=True, **options) == expected
    expected = reference.token_ids(checkpoint(text_model), "cats", "Instruct: Find pets\nQuery:")
    assert embedded(opened(text_model), "cats", instruction="Find pets") == expected

    expected = reference.token_ids(checkpoint(vision_model), "cats", "Find pets.")
    system = {"role": "system", "content": "Find pets."}
    assert embedded(opened(vision_model), "cats", instruction="Find pets.") == expected
    assert embedded(opened(vision_model), [system, user("cats")]) == expected


def test_vllms_recipe_and_a_rendered_text_give_the_same_tokens(checkpoint, opened):
    processor = opened(EMBEDDERS[1])
    expected = reference.token_ids(checkpoint(EMBEDDERS[1]), "cats")
    chat = [{"role": "system", "content": DEFAULT_PROMPT}, user("cats"), user("") | {"role": "assistant"}]
    options = {"continue_final_message": True}
    assert embedded(processor, chat, template_options=options, add_special_tokens=True) == expected
    assert embedded(processor, processor.tokenizer.decode(expected[:-1])) == expected
    assert embedded(processor, expected) == expected


def test_a_prompt_taken_as_it_is_warns_once(checkpoint, caplog):
    for name, warnings in zip(EMBEDDERS, (0, 1), strict=True):
        processor = open_processor(checkpoint(name))
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            for text in ("cats", "dogs"):
                assert embedded(processor, text, as_is=True) == processor.tokenizer.encode(
                    text, add_start=True
                )
        assert caplog.text.count("prompt_name") == warnings


@pytest.mark.parametrize("name", RERANKERS)
def test_a_pair_gets_the_rerankers_template(name, checkpoint, opened):
    processor, folder = opened(name), checkpoint(name)
    for text in TEXTS:
        assert paired(processor, "cats", text) == reference.token_ids(folder, ("cats", text))
    expected = reference.token_ids(folder, ("cats", "dogs"), "Find pets.")
    assert paired(processor, content("cats"), "dogs", instruction="Find pets.") == expected
    assert paired(processor, "cats", "dogs", template_options={"instruction": "Find pets."}) == expected
    head, marker, tail = processor.tokenizer.decode(expected).partition("<Document>")
    assert paired(processor, head, marker + tail) == expected
    with pytest.raises(RequestError, match="already in the model's template"):
        paired(processor, head, marker + tail, instruction="Find cars.")


def test_pictures_are_placed_as_the_reference_places_them(checkpoint, opened):
    wide, tall = picture(0, (200, 70)), picture(1, (64, 130))
    name = EMBEDDERS[1]
    expected = reference.token_ids(checkpoint(name), [wide, tall, "cats"])
    assert embedded(opened(name), [user(wide, tall, "cats")]) == expected
    alone = {"multi_modal_data": {"image": wide}}
    assert embedded(opened(name), alone, as_is=True) == reference.token_ids(checkpoint(name), [wide])
    name = RERANKERS[1]
    expected = reference.token_ids(checkpoint(name), ([wide, "cats"], [tall]))
    assert paired(opened(name), content(wide, "cats"), content(tall)) == expected


def test_a_picture_that_just_fills_the_context_is_not_shrunk(checkpoint, opened):
    name, page = EMBEDDERS[1], picture(0, (640, 640))
    expected = reference.token_ids(checkpoint(name), [page])
    assert embedded(opened(name, max_model_len=len(expected)), [user(page)]) == expected
    with pytest.raises(RequestError, match="max_model_len is 400; send less"):
        embedded(opened(name, max_model_len=400), [user(page, page)])


def test_a_typed_placeholder_stays_text(opened):
    text = "a <|image_pad|> b <|video_pad|> c"
    for name in (EMBEDDERS[1], RERANKERS[1]):
        processor = opened(name)
        tokenizer = processor.tokenizer
        token_ids = embedded(processor, text) if name in EMBEDDERS else paired(processor, text, text)
        assert text in tokenizer.decode(token_ids)
        assert tokenizer.token_id("<|image_pad|>") not in token_ids
        assert token_ids.count(tokenizer.token_id("<|endoftext|>")) == (name in EMBEDDERS)


@pytest.mark.parametrize("name", EMBEDDERS + RERANKERS)
def test_truncation_keeps_the_tail_and_the_pooled_token(name, checkpoint, opened):
    processor = opened(name, max_model_len=200)
    given = ("cats", LONG) if name in RERANKERS else LONG

    def cut(**params):
        if name in RERANKERS:
            return paired(processor, *given, PoolingParams(**params))
        return embedded(processor, given, PoolingParams(**params))

    with pytest.raises(RequestError, match=r"is 200; .*truncate_prompt_tokens"):
        cut()
    for keep, length in ((-1, 200), (150, 150)):
        expected = reference.token_ids(checkpoint(name), given, text={"max_length": length})
        assert cut(truncate_prompt_tokens=keep) == expected
    whole = reference.token_ids(checkpoint(name), given)
    left = cut(truncate_prompt_tokens=150, truncation_side="left")
    assert (len(left), left[-40:]) == (150, whole[-40:])
    assert left[:20] == whole[:20] or name == EMBEDDERS[0]
    with pytest.raises(RequestError, match="no room"):
        cut(truncate_prompt_tokens=1)
    if name in EMBEDDERS:  # Token ids keep their tail too.
        assert embedded(processor, whole, PoolingParams(truncate_prompt_tokens=150)) == expected


def test_truncation_never_cuts_the_query_of_an_empty_document(opened):
    with pytest.raises(RequestError, match="no room"):
        paired(opened(RERANKERS[0]), LONG, "", PoolingParams(truncate_prompt_tokens=150))


def test_each_side_of_a_pair_can_be_limited(opened):
    processor = opened(RERANKERS[0])
    limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 4}
    assert paired(processor, "bako mide", "猫猫", **limits) == paired(processor, "bako", "猫")


def test_declared_sizes_apply(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(EMBEDDERS[1]), tmp_path / "model")
    size = {"shortest_edge": 4096, "longest_edge": 9000}
    declared = {"chat_template": {"add_generation_prompt": True}, "image": {"size": size}}
    edit_json(folder / "sentence_bert_config.json", processing_kwargs=declared, max_seq_length=300)
    edit_json(folder / "preprocessor_config.json", min_pixels=4096, max_pixels=100_000)
    processor, page = open_processor(folder), picture(0, (400, 300))
    assert processor.limits.max_model_len == 300
    assert embedded(processor, [user(page)]) == reference.token_ids(folder, [page])
    assert open_processor(folder, max_model_len=400).limits.max_model_len == 400


def test_a_reranker_without_modules_json_needs_its_template(checkpoint, tmp_path):
    overrides = {"architectures": ["Qwen3VLForSequenceClassification"], "is_original_qwen3_reranker": True}
    overrides["classifier_from_token"] = ["no", "si"]
    folder = shutil.copytree(checkpoint(RERANKERS[1]), tmp_path / "model")
    (folder / "modules.json").unlink()
    expected = reference.token_ids(checkpoint(RERANKERS[1]), ("cats", "dogs"), "")
    assert paired(open_processor(folder, hf_overrides=overrides), "cats", "dogs") == expected
    moved = shutil.move(folder / "additional_chat_templates/reranker.jinja", tmp_path)
    with pytest.raises(ConfigError, match=r"query, document.*chat_template"):
        open_processor(folder, hf_overrides=overrides)
    processor = open_processor(folder, hf_overrides=overrides, chat_template=moved, runner="pooling")
    assert paired(processor, "cats", "dogs") == expected


def test_files_that_describe_only_text_leave_pictures_and_pairs_their_template(checkpoint, tmp_path):
    embedder, reranker = (
        shutil.copytree(checkpoint(name), tmp_path / name, ignore=shutil.ignore_patterns("sentence_bert*"))
        for name in (EMBEDDERS[1], RERANKERS[1])
    )
    processor, page = open_processor(embedder), picture(0, (64, 64))
    assert embedded(processor, [user(page)]) == reference.token_ids(checkpoint(EMBEDDERS[1]), [page])
    assert embedded(processor, "cats") == reference.token_ids(embedder, "cats")
    expected = reference.token_ids(checkpoint(RERANKERS[1]), ("cats", "dogs"))
    assert paired(open_processor(reranker), "cats", "dogs") == expected


def test_a_users_template_keeps_its_own_instruction(checkpoint, opened):
    template = TEXT_RERANKER.replace("Match them.", "Find pets.")
    expected = reference.token_ids(checkpoint(RERANKERS[0]), ("cats", "dogs"), "Find pets.")
    assert paired(opened(RERANKERS[0], chat_template=template), "cats", "dogs") == expected
    assert (
        paired(opened(RERANKERS[0]), "cats", "dogs", template_options={"chat_template": template}) == expected
    )


def test_a_template_for_strings_gets_its_pictures_as_placeholders(checkpoint, opened):
    template = "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    processor = opened(RERANKERS[1], chat_template=template)
    text = processor.tokenizer.decode(paired(processor, "cats", content(picture(0, (64, 64)))))
    assert text == f"<query>cats<document><|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>"
    with pytest.raises(RequestError, match="system, query, document"):
        paired(processor, "cats", "dogs", instruction="Find pets.")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("a", {"params": PoolingParams(dimensions=97)}, "at most 96"),
        ("a", {"prompt_name": "querry"}, "one of query, document"),
        ("a", {"prompt_name": "query", "instruction": "b"}, "only one of"),
        ("a", {"instruction": 3}, "must be a string"),
        ([1, 2], {"instruction": "b"}, "token ids"),
        ([1, 10**6], {}, "token id 1000000"),
        ([1.5], {}, "integers"),
        ([], {}, "empty"),
        (None, {}, "must be a string"),
        ([user("a"), {"role": "assistant", "content": "b"}], {}, "no chat template"),
        ([user(picture(0))], {}, "no images"),
        ({"multi_modal_data": {"image": "a.png"}}, {"origin": Origin.HTTP}, '"content"'),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(given, options, message, opened):
    with pytest.raises(RequestError, match=message):
        embedded(opened(EMBEDDERS[0]), given, **options)


def test_a_model_refuses_the_other_kinds_of_work(opened):
    embedder, reranker = opened(EMBEDDERS[0]), opened(RERANKERS[0])
    for processor, use in ((embedder, "llm.embed"), (reranker, "llm.score")):
        with pytest.raises(RequestError, match=use):
            processor.draft_prompt("a", SamplingParams())
        with pytest.raises(RequestError, match=use):
            processor.draft_chat([user("a")], SamplingParams(), {})
        with pytest.raises(RequestError, match=use):
            _ = processor.speech
    with pytest.raises(RequestError, match="is a reranker"):
        embedded(reranker, "a")
    with pytest.raises(RequestError, match="generates text"):
        embedded(opened(RERANKERS[0], runner="generate"), "a")


def test_generate_refuses_an_embedder_before_it_writes_a_row(checkpoint, run, tmp_path):
    picture(0).save(tmp_path / "a.png")
    output = tmp_path / "answers.jsonl"
    status, _, error = run(
        "generate", checkpoint(EMBEDDERS[1]), "--input", tmp_path, "--prompt=a", "--output", output
    )
    assert (status, output.exists()) == (2, False)
    assert "hpu-mm embed" in error
