"""These tests show that no method of drafting changes an answer, whatever else the requests use."""

import functools

import pytest

from hpu_mm.config import EngineConfig
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, on_card
from tests.support.checkpoints.heads import HEADS, build_head
from tests.support.marks import cases
from tests.support.padded import exact_llm
from tests.support.parity import assert_drafted_under_pressure
from tests.support.speculation import drafting
from tests.support.weights import adapters

# The targets are dense, cross-attention, windowed and hybrid. A target is its own draft model.
TARGETS = ["llama-tiny", "mllama-tiny", "gemma3-tiny", "mistral-tiny", "qwen3.5-tiny"]
DRAFTERS = [f"{name} {method}" for name in TARGETS for method in ("ngram", "draft_model")]
DRAFTERS += ["eagle3-redhat", "eagle3-angelslim-vl", "mtp-dense", "assistant-e"]


@pytest.fixture(scope="module")
def drafted(checkpoint, tmp_path_factory):
    """Returns a function that gives a drafter's target, by name and folder, and its `speculative_config`."""

    @functools.cache
    def build(drafter):
        if drafter in HEADS:
            return HEADS[drafter].target, *build_head(drafter, tmp_path_factory.mktemp("head"))
        name, method = drafter.split()
        return (
            name,
            checkpoint(name),
            {"method": method, "model": checkpoint(name) if method != "ngram" else None},
        )

    return build


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    """Returns a function that gives a target's adapter, its results without drafts, and tight limits."""

    @functools.cache
    def run(name, folder):
        adapter = tmp_path_factory.mktemp("adapter")
        adapters.write(folder, adapter, target_modules=r"(?!.*(vis|audio)).*\.(up|down)_proj")
        options = {"dtype": "float32", "enable_lora": True, "max_lora_rank": 4, "block_size": 4}
        with exact_llm(folder, max_model_len=chats.context(name), **options) as llm:
            results = drafting.answer_all(llm, name, adapter)
        longest = max(len(result.prompt_token_ids) for result in results) + 20
        options |= {"max_model_len": longest, "max_num_seqs": 4, "max_num_batched_tokens": 24}
        blocks = ResolvedConfig.read(EngineConfig(model=folder, **options)).largest_request.kv
        return adapter, results, options | {"num_gpu_blocks_override": blocks + 2}

    return run


@pytest.fixture
def check(drafted, plain_run):
    """Returns a function that runs the workload with drafts, on a card if `mode` is set, and checks it."""

    def run(drafter, mode=None, **more):
        name, folder, speculation = drafted(drafter)
        adapter, plain, options = plain_run(name, folder)
        more["speculative_config"] = speculation | {"num_speculative_tokens": 3, "adaptive": False}
        work = functools.partial(drafting.run_coached, folder, name, adapter, plain, **options | more)
        results, stats, card = on_card.in_a_fork(on_card.environment(mode), work) if mode else work()
        drafting.assert_same_results(results, plain)
        assert_drafted_under_pressure(stats)
        return card

    return run


def on_the_cpu_cases():
    """Each drafter runs unpadded. Padded runs take a warm-up, so most of them are slow tests."""
    padded = ("mllama-tiny ngram", "gemma3-tiny draft_model")
    return cases(
        DRAFTERS,
        ["exact", "in_place", "gather"],
        usual=lambda drafter, form: form == "exact" or (form == "in_place" and drafter in padded),
        quick=lambda drafter, form: form == "exact" and drafter in ("mllama-tiny ngram", "mtp-dense"),
    )


@pytest.mark.parametrize(("drafter", "form"), on_the_cpu_cases())
def test_on_the_cpu(check, drafter, form):
    padded = {} if form == "exact" else {"is_padded_cpu": True, "decode_attention": form}
    check(drafter, device="cpu", **padded)


@pytest.mark.card
@pytest.mark.parametrize(
    ("drafter", "mode"), cases(DRAFTERS, on_card.MODES, usual=lambda *case: case == ("mtp-dense", "lazy"))
)
def test_on_the_card(check, drafter, mode):
    card = check(drafter, mode)
    assert (card["compilations"], card["captures"], card["dynamic_kernels"]) == (0, 0, 0)
    assert (card["loose_kernels"], card["blocking_uploads"]) == (0, 0)


@pytest.mark.lengthy
@pytest.mark.parametrize("drafter", cases(DRAFTERS, usual=lambda drafter: drafter == "mtp-dense"))
def test_on_two_ranks(check, drafter):
    check(drafter, device="cpu", tensor_parallel_size=2)


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize(("drafter", "mode"), cases(DRAFTERS, on_card.MODES))
def test_on_two_cards(check, drafter, mode):
    check(drafter, mode, tensor_parallel_size=2)
