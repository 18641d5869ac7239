"""These tests compare every draft that the engine makes with a head to the draft of a plain reference.

The target corrects a wrong draft, so no comparison of answers could show that a head is right.
"""

import functools
import shutil
from contextlib import nullcontext
from operator import ne
from typing import NamedTuple

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_mm.backends import cpu
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.memory.estimate import estimate_memory
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, on_card
from tests.support.checkpoints.heads import HEADS, Drafted, build_head
from tests.support.marks import cases
from tests.support.padded import exact_llm
from tests.support.parity import assert_drafted_under_pressure
from tests.support.speculation import head_drafts
from tests.support.speculation.head_references import open_reference
from tests.support.weights import adapters, fp8, int4

# These heads have a cache beside a dense target with M-RoPE, a cache beside a hybrid, and no cache.
KINDS = ["eagle3-angelslim-vl", "mtp-dense", "assistant-e"]
# These add the optional norms, a window, experts, and an assistant without token clusters.
VARIANTS = ["eagle3-redhat-qwen3", "eagle3-redhat-window", "mtp-moe", "assistant-dense"]
BLOCK_SIZE = 4


class Case(NamedTuple):
    """A case has a head with its target, the answers without drafts, and the engine's options."""

    drafted: Drafted
    target_name: str
    adapter: object
    answers: list
    options: dict

    def run(self, launch=lambda function, *args, **kwargs: function(*args, **kwargs), **more):
        speculation = self.drafted.speculation | {"num_speculative_tokens": 3, "adaptive": False}
        options = self.options | {"speculative_config": speculation} | more
        return launch(
            head_drafts.run, self.drafted.target, self.target_name, self.answers, self.adapter, **options
        )

    def traces(self, answers, dtype=torch.float32):
        """Returns the reference's trace of each chat with these answers."""
        reference = open_reference(self.drafted)
        tuned = peft.PeftModel.from_pretrained(reference.target.model, self.adapter)
        for model in (tuned, getattr(reference, "model", tuned)):  # An assistant is a model of its own.
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
        traces = []
        for seed, chat in enumerate(head_drafts.conversations(self.target_name)):
            with nullcontext() if head_drafts.has_adapter(seed) else tuned.disable_adapter():
                traces.append(reference.read(chat, answers[seed]))
        return traces


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp("head")
        drafted, target_name, adapter = build_head(name, folder), HEADS[name].target, folder / "adapter"
        adapters.write(drafted.target, adapter, target_modules=r"(?!.*(vision|visual|audio)).*\.[ov]_proj")
        options = {"dtype": "float32", "enable_lora": True, "max_lora_rank": 4, "block_size": BLOCK_SIZE}
        with exact_llm(drafted.target, max_model_len=chats.context(target_name), **options) as llm:
            results = head_drafts.answer_all(llm, target_name, adapter)
        longest = max(len(result.prompt_token_ids) for result in results) + head_drafts.ANSWER_TOKENS
        options |= {"max_model_len": longest, "num_gpu_blocks_override": 3 * cdiv(longest, BLOCK_SIZE)}
        options |= {"max_num_seqs": 3, "max_num_batched_tokens": 12}
        return Case(drafted, target_name, adapter, [x.outputs[0].token_ids for x in results], options)

    return build


@pytest.fixture(scope="module")
def check(case_of):
    """Returns a function that runs a head in float32, and requires the reference's drafts at every step."""
    traces_of = functools.cache(lambda name: case_of(name).traces(case_of(name).answers))

    def run(name, *launch, **options):
        case = case_of(name)
        answers, proposals, stats, card = case.run(*launch, **options)
        assert answers == case.answers
        wanted = [head_drafts.reference_drafts(traces_of(name)[x.seed], x) for x in proposals]
        assert [x.drafts for x in proposals] == wanted
        assert sum(map(len, wanted)) > 50
        assert_drafted_under_pressure(stats)
        return card

    return run


@pytest.mark.parametrize("name", cases(HEADS, usual=KINDS.__contains__, quick=KINDS[0].__eq__))
def test_drafts_equal_the_reference(check, name):
    check(name, device="cpu")


@pytest.mark.parametrize(
    ("name", "form"),
    cases(
        [*KINDS, "eagle3-redhat-window"],
        ["in_place", "gather"],
        usual=lambda name, form: name in KINDS and form == "in_place",
        quick=lambda *_: False,
    ),
)
def test_padded_and_overlapped_drafts_equal_the_reference(check, name, form):
    check(name, is_padded_cpu=True, decode_attention=form)


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"), cases(KINDS + VARIANTS, on_card.MODES, usual=lambda *case: case == (KINDS[0], "lazy"))
)
def test_drafts_on_the_card_equal_the_reference(check, name, mode):
    card = check(name, functools.partial(on_card.in_a_fork, on_card.environment(mode)))
    assert (card["compilations"], card["captures"], card["dynamic_kernels"]) == (0, 0, 0)
    assert (card["loose_kernels"], card["blocking_uploads"]) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS + VARIANTS)
def test_drafts_on_two_ranks_equal_the_reference(check, name):
    check(name, device="cpu", tensor_parallel_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*KINDS, "assistant-dense"])
def test_bfloat16_changes_about_as_many_drafts_as_in_the_reference(case_of, monkeypatch, name):
    monkeypatch.setattr(head_drafts, "SETTINGS", [{"temperature": 0}])
    case = case_of(name)
    answers, proposals, _, _ = case.run(device="cpu", dtype="bfloat16")

    def drafts_of(traces):
        return [token for x in proposals for token in head_drafts.reference_drafts(traces[x.seed], x)]

    exact = drafts_of(case.traces(answers))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = drafts_of(case.traces(answers, torch.bfloat16))
    ours = [token for x in proposals for token in x.drafts]
    assert sum(map(ne, ours, exact)) <= 1.25 * sum(map(ne, rounded, exact)) < len(exact) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_fp8_drafts_do_not_depend_on_padding(case_of, name):
    """No reference rounds a head to FP8, so this compares the two forms of attention with each other."""
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8", "device": "cpu"}
    exact, padded = (
        {(x.seed, *x.known_ids): x.drafts[0] for x in case_of(name).run(is_padded_cpu=pads, **fp8).proposals}
        for pads in (False, True)
    )
    common = exact.keys() & padded.keys()
    assert len(common) > 10
    assert [exact[key] for key in common] == [padded[key] for key in common]


@pytest.mark.parametrize("name", cases(KINDS, usual=KINDS[0].__eq__, quick=lambda name: False))
def test_replayed_steps_give_the_same_drafts(case_of, monkeypatch, name):
    replayed = case_of(name).run(device="cpu", dtype="bfloat16")
    monkeypatch.setattr(cpu, "_MAX_REPLAYED_ROWS", 0)
    assert replayed.proposals == case_of(name).run(device="cpu", dtype="bfloat16").proposals != []


def test_a_head_that_computes_nan_drafts_nothing_and_fails_no_request(case_of, tmp_path):
    case = case_of(KINDS[0])
    shutil.copytree(case.drafted.speculation["model"], tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"fc.weight": tensors["fc.weight"] * torch.nan}, tmp_path / "model.safetensors")
    broken = case.drafted._replace(speculation=case.drafted.speculation | {"model": str(tmp_path)})
    answers, proposals, _, _ = case._replace(drafted=broken).run(device="cpu")
    assert answers == case.answers
    assert {len(proposal.drafts) for proposal in proposals} == {0}


@pytest.mark.parametrize("name", cases(KINDS, usual=KINDS[0].__eq__, quick=lambda name: False))
def test_the_estimate_counts_a_head_without_opening_its_weights(tmp_path, name):
    target, speculation = build_head(name, tmp_path)
    options = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 2}
    with exact_llm(target, speculative_config=speculation, **options) as llm:
        report = llm._engine.core.report
    for file in tmp_path.glob("*/*.safetensors"):
        file.unlink()
    with_head, without = (
        estimate_memory(
            ResolvedConfig.read(EngineConfig(model=str(target), speculative_config=x, **options)),
            CARDS["gaudi2"],
        )
        for x in (speculation, {"method": "ngram"})
    )
    assert with_head.weights_bytes == report.weights_bytes > without.weights_bytes
    assert with_head.memory.block_bytes == report.memory.block_bytes > without.memory.block_bytes


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8", "gptq"])
def test_a_quantized_checkpoint_drafts_with_the_values_that_it_stands_for(
    case_of, monkeypatch, tmp_path, form
):
    monkeypatch.setattr(head_drafts, "SETTINGS", [{"temperature": 0}])
    case = case_of("mtp-moe")
    target, speculation = case.drafted
    if form == "fp8":
        folders = fp8.write("fp8-block", target, tmp_path)
    else:
        folders = int4.write(target, tmp_path, int4.Scheme(form, symmetric=True))
    narrow, plain = (case._replace(drafted=Drafted(folder, speculation)) for folder in folders)
    answers, proposals, _, _ = narrow.run(device="cpu")
    traces = plain.traces(answers)
    wanted = [head_drafts.reference_drafts(traces[x.seed], x) for x in proposals]
    assert [x.drafts for x in proposals] == wanted
    assert sum(map(len, wanted)) > 50
