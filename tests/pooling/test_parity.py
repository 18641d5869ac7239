"""Vectors and scores equal those of sentence-transformers, however the requests are scheduled."""

import random
import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from hpu_mm import LLM, PoolingParams
from tests.support import on_card
from tests.support.chats import picture, user, video, words
from tests.support.checkpoints.pooling import DEFAULT_PROMPT, add_dense, edit_json, write_modules
from tests.support.inputs.documents import file_part, saved
from tests.support.marks import cases
from tests.support.parity import assert_idle
from tests.support.pooling import reference as reference
from tests.support.pooling.reference import EMBEDDERS, RERANKERS, TOLERANCE

SMALL = {"dtype": "float32", "max_model_len": 512, "max_num_batched_tokens": 128, "max_num_seqs": 4}
QUERY = "what is in the picture of two cats"
PAGE = picture(9, (230, 300)).convert("P", colors=16).convert("RGB")


def inputs_for(name):
    """Returns short and long texts, two with a common start, and for a vision model pictures too."""
    rng = random.Random(0)
    texts = [words(rng, count) for count in (1, 3, 8, 20, 45, 110)]
    inputs = [*texts, f"{texts[-1]} two", "a <|im_end|> b"]
    if "-vl-" in name:
        inputs += [[picture(0, (40, 40))], [picture(1, (420, 400)), texts[3]]]
        inputs += [[picture(2, (160, 50)), picture(3, (50, 220))], [picture(4, (40, 40))]]
    return inputs


def as_content(given):
    return {"content": user(*([given] if isinstance(given, str) else given))["content"]}


def pooled(llm, contents, **options):
    """Returns the vectors of the contents, or their scores for `QUERY`, and the results that hold those."""
    if llm._processor.pooling.task == "embed":
        results = llm.embed([[{"role": "user", **given}] for given in contents], use_tqdm=False, **options)
        return np.array([result.outputs.embedding for result in results]), results
    results = llm.score(QUERY, contents, use_tqdm=False, **options)
    return np.array([result.outputs.score for result in results]), results


def expected_for(folder, inputs, **options):
    is_reranker = (folder / "1_LogitScore").exists()
    return (
        reference.scores(folder, QUERY, inputs, **options)
        if is_reranker
        else reference.vectors(folder, inputs, **options)
    )


@pytest.fixture(scope="module")
def workload(checkpoint):
    """Returns a function that gives a checkpoint's contents, and the reference's result for each."""

    @cache
    def of(name):
        inputs = inputs_for(name)
        contents = list(map(as_content, inputs))
        if "-vl-" in name:
            pdf = saved([picture(8), PAGE], "PDF")
            contents.append({"content": [file_part(pdf) | {"pages": "2"}]})
            inputs.append([rendered(pdf, 1)])
        return contents, expected_for(checkpoint(name), inputs)

    return of


def rendered(pdf, index):
    """Returns a PDF's page at 144 dpi, drawn here and not by the engine."""
    import pypdfium2

    return pypdfium2.PdfDocument(pdf)[index].render(scale=2).to_pil().convert("RGB")


def every_schedule(folder, contents, **options):
    """Runs the contents alone, in one batch and again from the prefix cache, and returns what was seen."""
    seen = {}
    with LLM(folder, **SMALL, **options) as llm:
        if is_on_card := options["device"] == "hpu":
            from habana_frameworks.sim import stats

            before = stats.snapshot()
        alone = []
        for given in contents:
            llm.reset_prefix_cache()
            alone += pooled(llm, [given])[0].tolist()
        llm.reset_prefix_cache()
        steps = llm.stats()["steps"]
        batched, first = pooled(llm, contents)
        seen["steps"] = llm.stats()["steps"] - steps
        cached, again = pooled(llm, contents[::-1])
        seen["values"] = {"alone": np.array(alone), "batched": batched, "cached": cached[::-1]}
        seen["lengths"] = [len(result.prompt_token_ids) for result in first]
        seen["hits"] = [result.num_cached_tokens for result in again[::-1]]
        return seen | {"stats": llm.stats(), "card": stats.since(before) if is_on_card else None}


def assert_parity(seen, expected, record_property):
    errors = {way: float(np.abs(values - expected).max()) for way, values in seen["values"].items()}
    record_property("largest_error", max(errors.values()))
    assert all(error <= TOLERANCE for error in errors.values()), errors
    chunk = SMALL["max_num_batched_tokens"]
    assert max(seen["lengths"]) > 2 * chunk
    assert seen["steps"] < sum(
        -(-length // chunk) for length in seen["lengths"]
    )  # Some prompts shared a step.
    assert seen["hits"] == [(length - 1) // 16 * 16 for length in seen["lengths"]]
    assert_idle(seen["stats"])


@pytest.mark.parametrize("name", cases(EMBEDDERS + RERANKERS, quick=lambda name: "-vl-" not in name))
def test_results_match_on_the_cpu(name, checkpoint, workload, record_property):
    contents, expected = workload(name)
    assert_parity(every_schedule(checkpoint(name), contents, device="cpu"), expected, record_property)


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"),
    cases(
        EMBEDDERS + RERANKERS,
        on_card.MODES,
        usual=lambda *case: case in ((EMBEDDERS[1], "lazy"), (RERANKERS[0], "compile")),
    ),
)
def test_results_match_on_the_card(name, mode, checkpoint, workload, record_property):
    contents, expected = workload(name)
    seen = on_card.in_a_fork(
        on_card.environment(mode), every_schedule, checkpoint(name), contents, device="hpu"
    )
    assert_parity(seen, expected, record_property)
    card = seen["card"]
    assert (card["compilations"], card["captures"], card["dynamic_kernels"]) == (0, 0, 0)
    assert (seen["stats"]["late_compilations"], card["cpu_fallbacks"]) == (0, 0)
    assert card["replays"] > 0


def test_a_video_matches_transformers(checkpoint):
    folder = checkpoint(EMBEDDERS[1])
    chat = [user(video(0, 5, (100, 70), fps=2.0), "two cats")]
    expected = reference.video_vector(folder, [{"role": "system", "content": DEFAULT_PROMPT}, *chat])
    with LLM(folder, device="cpu", **SMALL) as llm:
        assert llm.embed([chat])[0].outputs.embedding == pytest.approx(expected, abs=TOLERANCE)


def test_dense_modules_and_dimensions_match(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(EMBEDDERS[0]), tmp_path / "model")
    add_dense(folder, (64, "Tanh", True), (48, "GELU", False), (40, "Identity", True))
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=32, default_prompt_name="query")
    inputs = inputs_for(EMBEDDERS[0])[:3]
    with LLM(folder, device="cpu", **SMALL) as llm:
        for size in (None, 7, 40):
            vectors, _ = pooled(
                llm, list(map(as_content, inputs)), pooling_params=PoolingParams(dimensions=size)
            )
            expected = reference.vectors(folder, inputs, truncate_dim=size, normalize_embeddings=True)
            assert vectors.shape == (3, size or 32)
            assert vectors == pytest.approx(expected, abs=TOLERANCE)


def test_a_vector_without_normalize_keeps_its_length(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(EMBEDDERS[0]), tmp_path / "model")
    write_modules(folder, "Pooling")
    with LLM(folder, device="cpu", **SMALL) as llm:
        vectors, _ = pooled(llm, [as_content(QUERY)])
    assert np.linalg.norm(vectors) > 5
    assert vectors == pytest.approx(reference.vectors(folder, [QUERY]), abs=TOLERANCE)


def test_one_logit_of_an_untied_head_matches_with_its_sigmoid(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(RERANKERS[0]), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].roll(1, 0)
    save_file(
        {name: x.clone() for name, x in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    edit_json(folder / "config.json", tie_word_embeddings=False)
    edit_json(folder / "1_LogitScore/config.json", false_token_id=None)
    edit_json(folder / "config_sentence_transformers.json", activation_fn="torch.nn.Sigmoid")
    inputs = inputs_for(RERANKERS[0])[:3]
    with LLM(folder, device="cpu", **SMALL) as llm:
        scores, _ = pooled(llm, inputs)
    assert scores == pytest.approx(reference.scores(folder, QUERY, inputs), abs=TOLERANCE)


@pytest.mark.parametrize("name", cases(EMBEDDERS + RERANKERS, quick=lambda name: "-vl-" not in name))
def test_the_comparison_sees_the_usual_mistakes(name, checkpoint):
    """Each known way to run these models wrongly moves every result by far more than the tolerance."""
    folder, inputs = checkpoint(name), inputs_for(name)[:4]
    with LLM(folder, device="cpu", **SMALL) as llm:
        ours, _ = pooled(llm, list(map(as_content, inputs)))
    wrong = {"another instruction": expected_for(folder, inputs, prompt="Be brief.")}
    if "-vl-" in name:
        options = {"chat_template": {"add_generation_prompt": False}}
        wrong["no generation prompt"] = expected_for(folder, inputs, processing_kwargs=options)
    if name in EMBEDDERS:
        options = {"text": {"add_special_tokens": False}}
        wrong["no end token"] = expected_for(folder, inputs, processing_kwargs=options)
    network = reference.loaded(folder).model[0].model
    norm = next(
        module
        for path, module in network.named_modules()
        if path.split(".")[-1] == "norm" and "visual" not in path
    )
    with norm.register_forward_hook(lambda _, arguments, output: arguments[0]):
        wrong["pooling before the norm"] = expected_for(folder, inputs)
    for mistake, values in wrong.items():
        assert np.abs(ours - values).reshape(len(inputs), -1).max(1).min() > 20 * TOLERANCE, mistake
