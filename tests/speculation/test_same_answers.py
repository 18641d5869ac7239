"""These tests show that no method of drafting changes an answer, whatever else the requests use."""

import functools

import pytest

from hpu_mm.utils.numbers import cdiv
from tests.support import adapters, chats, drafting, on_card
from tests.support.marks import cases
from tests.support.padded import exact_llm
from tests.support.parity import assert_idle

# The targets are dense, cross-attention, windowed and hybrid. A target is its own draft model.
TARGETS = ["llama-tiny", "mllama-tiny", "gemma3-tiny", "mistral-tiny", "qwen3.5-tiny"]
PAIRS = [(name, method) for name in TARGETS for method in ("ngram", "draft_model")]
BLOCK_SIZE = 4


@pytest.fixture(scope="module")
def plain_run(checkpoint, tmp_path_factory):
    """Returns a target's adapter, its results without drafts, and options under which it must preempt."""

    @functools.cache
    def run(name):
        adapter = tmp_path_factory.mktemp("adapter")
        adapters.write(checkpoint(name), adapter, target_modules=["up_proj", "down_proj"])
        options = {"dtype": "float32", "enable_lora": True, "max_lora_rank": 4, "block_size": BLOCK_SIZE}
        with exact_llm(checkpoint(name), max_model_len=chats.context(name), **options) as llm:
            results = drafting.answer_all(llm, name, adapter)
        longest = max(len(result.prompt_token_ids) for result in results) + 20
        options |= {"max_model_len": longest, "num_gpu_blocks_override": cdiv(longest, BLOCK_SIZE) + 4}
        return adapter, results, options | {"max_num_seqs": 4, "max_num_batched_tokens": 32}

    return run


@pytest.fixture
def check(checkpoint, plain_run):
    """Returns a function that runs the workload with drafts through `launch`, and checks every promise."""

    def run(pair, launch=lambda function, *args, **kwargs: function(*args, **kwargs), **more):
        name, method = pair
        adapter, plain, options = plain_run(name)
        drafter = {"method": method, "model": checkpoint(name) if method == "draft_model" else None}
        more["speculative_config"] = drafter | {"num_speculative_tokens": 3, "adaptive": False}
        results, stats, card = launch(
            drafting.run_coached, checkpoint(name), name, adapter, plain, **options | more
        )
        drafting.assert_same_results(results, plain)
        assert stats["spec_drafts"] / 2 < stats["spec_accepted_tokens"] < stats["spec_draft_tokens"]
        assert stats["preemptions"] > 0
        assert stats["cached_tokens"] > 0
        assert (stats["late_compilations"], stats["cpu_fallbacks"]) == (0, 0)
        assert_idle(stats)
        return card

    return run


def ids(value):
    return "-".join(value) if isinstance(value, tuple) else None


@pytest.mark.parametrize(("pair", "form"), cases(PAIRS, ["exact", "in_place", "gather"]), ids=ids)
def test_on_the_cpu(check, pair, form):
    padded = {} if form == "exact" else {"is_padded_cpu": True, "decode_attention": form}
    check(pair, device="cpu", **padded)


@pytest.mark.card
@pytest.mark.parametrize(("pair", "mode"), cases(PAIRS, on_card.MODES), ids=ids)
def test_on_the_card(check, pair, mode):
    card = check(pair, functools.partial(on_card.in_a_fork, on_card.environment(mode)))
    assert (card["compilations"], card["captures"], card["dynamic_kernels"]) == (0, 0, 0)
    assert (card["loose_kernels"], card["blocking_uploads"]) == (0, 0)


@pytest.mark.parametrize("pair", cases(PAIRS), ids=ids)
def test_on_two_ranks(check, pair):
    check(pair, device="cpu", tensor_parallel_size=2)


@pytest.mark.card
@pytest.mark.parametrize(("pair", "mode"), cases(PAIRS, on_card.MODES), ids=ids)
def test_on_two_cards(check, pair, mode):
    check(pair, functools.partial(on_card.in_a_fork, on_card.environment(mode)), tensor_parallel_size=2)
