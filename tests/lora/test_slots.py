"""These tests check that several adapters in one batch each give peft's answers."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch

from hpu_mm import LLM, AsyncLLM, LoRARequest, RequestError
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.step_costs import StepCosts
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, checkpoints, on_card
from tests.support.padded import BOTH, exact_llm
from tests.support.parity import assert_idle, assert_same_answers
from tests.support.weights import adapters, fp8
from tests.support.weights.adapters import EVERY_MAP, TEXT, TOWER

CHAT = chats.mixed_chats()[2]
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "block_size": 16, "max_model_len": 128}
ON_CARD = LORA | {"dtype": "float32", "block_size": 32}
Q_PROJ = "base_model.model.model.language_model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def four(mllama, expected, tmp_path_factory):
    """Provides requests for three adapters and the base model, with peft's answers to one image chat."""
    requests, wanted = [None], [expected("mllama-tiny")[2]]
    for seed, (targets, rank) in enumerate([(EVERY_MAP, 8), (TOWER, 3), (TEXT, 4)], 1):
        folder = tmp_path_factory.mktemp("adapter")
        wanted += adapters.answers(
            adapters.write(mllama, folder, seed, target_modules=targets, r=rank), [CHAT]
        )
        requests.append(LoRARequest("same name", 1, folder))
    adapters.edit(Path(requests[1].lora_path), adapters.with_old_names)
    assert len({round(sum(answer.logprobs), 1) for answer in wanted}) == 4
    return 2 * requests, 2 * wanted


@pytest.fixture
def on_card_options(tmp_path):
    shapes = {"format": 1, "prefill": [[4, 128, 99]], "decode": [[4, 99]], "encoder": [99]}
    shapes |= {"cross_prefill": [[128, 99]], "cross_decode": [[4, 99]]}
    (tmp_path / "plan.json").write_text(json.dumps(shapes))
    return ON_CARD | {"max_num_seqs": 4, "max_num_batched_tokens": 128, "bucket_plan": tmp_path / "plan.json"}


@pytest.fixture(scope="module")
def served(mllama):
    with exact_llm(mllama, **LORA) as llm:
        yield llm


@pytest.mark.parametrize(
    ("open_llm", "ranks"), [*((x, 1) for x in BOTH), pytest.param(exact_llm, 2, marks=pytest.mark.lengthy)]
)
def test_adapters_and_the_base_share_a_batch(mllama, four, open_llm, ranks):
    requests, wanted = four
    with open_llm(mllama, **LORA, max_num_batched_tokens=32, tensor_parallel_size=ranks) as llm:
        for _ in range(2):
            results = llm.chat([CHAT] * 8, chats.GREEDY, lora_request=requests)
            assert_same_answers(results, wanted)
        assert all(result.num_cached_tokens for result in results)
        assert llm.stats()["encoded_items"] == 4
        assert_idle(llm.stats())


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.COSTLY_MODES)
def test_on_a_card_loading_compiles_nothing(mllama, four, on_card_options, mode):
    requests, wanted = four
    seen = on_card.scenario(
        "with_adapters", on_card.environment(mode), mllama, [CHAT] * 8, requests, **on_card_options
    )
    assert_same_answers(seen["results"], wanted)
    card = seen["card"]
    assert (card["compilations"], card["captures"], card["cpu_fallbacks"], card["blocking_uploads"]) == (
        0,
    ) * 4
    assert seen["peak"] <= seen["memory"].peak


@pytest.mark.lengthy
@pytest.mark.card
def test_on_fp8_weights_and_caches(mllama, on_card_options, tmp_path):
    folder, plain = fp8.write("dynamic", mllama, tmp_path)
    tuned = adapters.write(plain, tmp_path / "adapter", target_modules=EVERY_MAP)
    options = on_card_options | {"kv_cache_dtype": "fp8"}
    requests = [LoRARequest("a", 1, tmp_path / "adapter"), None]
    seen = on_card.scenario("with_adapters", on_card.environment(), folder, [CHAT] * 2, requests, **options)
    errors = []
    for result in seen["results"]:
        (output,) = result.outputs
        scores = tuned.score(CHAT, output.token_ids).log_softmax(-1)
        errors.append(
            sum(abs(x[t].logprob - row[t]) for x, row in zip(output.logprobs, scores, strict=True) for t in x)
        )
    assert errors[0] < errors[1] / 2
    assert (seen["card"]["compilations"], seen["peak"] <= seen["memory"].peak) == (0, True)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", [name for name in checkpoints.TINY.values() if name != "mllama-tiny"])
def test_every_linear_map_of_every_family(checkpoint, tmp_path, name):
    asked = chats.standard(name)[1:3]
    # "all-linear" would include the experts.
    targets = ["q_proj", "o_proj"] if "moe" in name else "all-linear"
    wanted = adapters.answers(adapters.write(checkpoint(name), tmp_path, target_modules=targets), asked)
    llm = exact_llm(checkpoint(name), **LORA | {"max_model_len": chats.context(name)})
    assert_same_answers(llm.chat(asked, chats.GREEDY, lora_request=LoRARequest("a", 1, tmp_path)), wanted)


def test_replayed_steps_follow_the_slots(mllama, four, monkeypatch):
    def logprobs():
        with LLM(mllama, device="cpu", **LORA) as llm:
            results = [llm.chat(CHAT, chats.GREEDY, lora_request=request)[0] for request in four[0][:4]]
        return [result.outputs[0].cumulative_logprob for result in results]

    replayed = logprobs()
    monkeypatch.setattr("hpu_mm.backends.cpu._MAX_REPLAYED_ROWS", 0)
    assert (replayed, len(set(replayed))) == (logprobs(), 4)


def test_streams_take_turns(mllama, four):
    async def answer(llm, request):
        return [result async for result in llm.chat(CHAT, chats.GREEDY, lora_request=request)][-1]

    async def main():
        async with AsyncLLM(mllama, device="cpu", dtype="float32", **LORA | {"max_loras": 1}) as llm:
            return await asyncio.gather(*(answer(llm, request) for request in four[0]))

    assert_same_answers(asyncio.run(main()), four[1])


def test_a_folder_that_is_saved_again_is_another_adapter(served, four, tmp_path):
    for request, wanted in zip(four[0][1:4], four[1][1:4], strict=True):
        shutil.copytree(request.lora_path, tmp_path, dirs_exist_ok=True)
        assert_same_answers(
            served.chat(CHAT, chats.GREEDY, lora_request=LoRARequest("a", 1, tmp_path)), [wanted]
        )


def configured(**options):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | options))

    return change


def with_tensors(more):
    return lambda folder: adapters.edit(folder, lambda tensors: tensors | more)


def pair(module, inputs, rank=4):
    return {
        f"{module}.lora_A.weight": torch.ones(rank, inputs),
        f"{module}.lora_B.weight": torch.ones(128, rank),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (configured(init_lora_weights="pissa_niter_4"), "init_lora_weights 'pissa_niter_4'"),
        (configured(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (configured(next_years_option={"on": 1}), "next_years_option"),
        (configured(peft_type="IA3"), "IA3"),
        (configured(lora_alpha="eight"), "as its lora_alpha"),
        (configured(lora_alpha=1e300), "overflows"),
        (configured(r=2), "its config says 2"),
        (
            lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"),
            "pickle",
        ),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "no adapter_config.json"),
        (with_tensors({f"{Q_PROJ}.lora_A.weight": torch.full((4, 128), torch.nan)}), "NaN .*q_proj"),
        (with_tensors({f"{Q_PROJ}.lora_magnitude_vector": torch.ones(128)}), "use_dora.*merge_lora"),
        (
            with_tensors({"base_model.model.lm_head.weight": torch.ones(512, 128)}),
            "modules_to_save.*merge_lora",
        ),
        (with_tensors(pair(Q_PROJ, 96)), r"as \[128, 96\], and this model has \[128, 128\]"),
        (with_tensors(pair(Q_PROJ.replace("0", "9"), 128)), "layers.9.self_attn.q_proj, which fits no layer"),
        (
            lambda folder: [
                with_tensors(pair(Q_PROJ, 128, 32))(folder),
                configured(rank_pattern={"0.self_attn.q_proj": 32})(folder),
            ],
            "max_lora_rank is 8; raise max_lora_rank to 32",
        ),
    ],
)
def test_a_bad_adapter_costs_only_its_request(served, four, tmp_path, change, message):
    change(shutil.copytree(four[0][3].lora_path, tmp_path, dirs_exist_ok=True))
    with pytest.raises(RequestError, match=f"request 1: .*{message}"):
        served.chat([CHAT] * 2, lora_request=[None, LoRARequest("bad", 9, tmp_path)])
    assert_same_answers(served.chat(CHAT, chats.GREEDY, lora_request=four[0][3]), four[1][3:4])


def test_wrong_calls(llm, served, four):
    with pytest.raises(RequestError, match="set enable_lora"):
        llm.generate("a", lora_request=four[0][1])
    with pytest.raises(RequestError, match="8 lora_request for 1 requests"):
        served.generate("a", lora_request=four[0])
    with pytest.raises(RequestError, match="must be a LoRARequest"):
        served.generate("a", lora_request="folder")


def test_four_slots_cost_11b_under_five_percent():
    def flops(**options):
        config = EngineConfig(
            model=Path(checkpoints.__file__).parents[1] / "configs/llama-3.2-11b-vision", **options
        )
        costs = StepCosts(ResolvedConfig.read(config), "bfloat16", NumBlocks(512, 128))
        shapes = {Phase.DECODE: (32, 32), Phase.CROSS_DECODE: (32, 32), Phase.SAMPLER: (32, 0, 0, 0, 0)}
        return sum(costs.of(Bucket(*size)).flops for size in shapes.items())

    assert 1.02 < flops(enable_lora=True, max_loras=4, max_lora_rank=16) / flops() < 1.05
