"""A wrong drafter still gives right answers, so these tests check the drafts themselves."""

import json
import shutil
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hpu_mm import LLM, ConfigError, DoesNotFitError, LoRARequest, ModelError, SamplingParams
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.speculation.shadows import Shadow
from hpu_mm.worker import worker
from tests.support import chats, on_card, reference, scenarios
from tests.support.marks import cases
from tests.support.padded import BOTH, exact_llm
from tests.support.weights import adapters

DRAFTS = 3
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
SEEDED = SamplingParams(
    temperature=1.2, top_k=50, top_p=0.9, seed=3, max_tokens=24, ignore_eos=True, logit_bias={70: 4.0}
)
KINDS = ["llama-tiny", "mllama-tiny", "gemma3-tiny", "qwen3.5-moe-tiny", "whisper-tiny"]
OTHERS = ["qwen2.5-vl-tiny", "smolvlm2-tiny", "mistral-tiny", "gemma4-tiny", "phi3v-tiny"]


class Proposal(NamedTuple):
    sequence: object
    known: int  # The sequence had this many tokens.
    limit: int
    drafts: list


def settings(name, drafter, **more):
    """Returns limits with small blocks and chunks, so that drafts cross blocks and prompts take rounds."""
    speculation = {"model": str(drafter), "num_speculative_tokens": DRAFTS, "adaptive": False}
    length = chats.context(name)
    limits = {"max_model_len": length, "block_size": 8, "max_num_batched_tokens": length // 4}
    return {"speculative_config": speculation, "max_num_seqs": 4, **limits, **more}


def proposer_of(llm):
    return llm._engine.core.speculator.proposer


def recorded(llm, is_paused=lambda sequence: False):
    """Returns a list that gets every proposal from now on. No drafts are asked for while `is_paused`."""
    proposer, proposals = proposer_of(llm), []
    kind = type(proposer)

    def propose(requests):
        drafts = kind.propose(proposer, requests)
        for (sequence, _, limit), ids in zip(requests, drafts, strict=True):
            proposals.append(Proposal(sequence, len(sequence.token_ids), limit, list(ids)))
        return drafts

    proposer.propose = propose
    proposer.has_guess = lambda sequence: not is_paused(sequence) and kind.has_guess(proposer, sequence)
    return proposals


def assert_all_right(proposals, least_share=0.6):
    """Requires that every draft is the target's token, and that most requests for drafts got them all."""
    for sequence, known, _, drafts in proposals:
        assert drafts == sequence.token_ids[known : known + len(drafts)]
    assert sum(len(x.drafts) == x.limit for x in proposals) >= least_share * len(proposals) > 0


def assert_nothing_held(llm):
    scheduler = proposer_of(llm).scheduler
    counts = scheduler.caches.block_counts()
    assert not scheduler.shadows
    assert all(n == counts[key.replace("free", "total")] for key, n in counts.items())


def drafts_for_itself(llm, name):
    """Sends greedy and seeded chats, again for prefix hits, and with a pause. Returns the final stats."""
    asked = chats.standard(name)[:5]
    params = [(GREEDY, SEEDED)[index % 2] for index in range(len(asked))]
    proposals = recorded(llm)
    llm.chat(asked, params)
    llm.chat(asked[::-1], replace(SEEDED, n=2))
    assert_all_right(proposals)
    assert proposer_of(llm).scheduler.stats.cached_tokens > 0

    # The pause is longer than a prefill chunk and a window, and most often ends inside a block.
    proposals = recorded(llm, lambda sequence: 6 <= sequence.num_output_tokens < 75)
    before = replace(proposer_of(llm).scheduler.stats)
    llm.chat(asked[:2], [replace(x, max_tokens=95) for x in (GREEDY, SEEDED)])
    assert_all_right([x for x in proposals if x.known > len(x.sequence.request.token_ids) + 70], 0.5)
    if not name.startswith("phi"):  # LongRoPE may switch, which computes the sequence again.
        prompts = sum({x.sequence: len(x.sequence.request.token_ids) + 1 for x in proposals}.values())
        assert proposer_of(llm).scheduler.stats.prompt_tokens - before.prompt_tokens <= prompts

    assert_nothing_held(llm)
    stats = llm.stats()
    assert stats["spec_accepted_tokens"] == stats["spec_draft_tokens"] > 0
    return stats


@pytest.mark.parametrize(
    ("name", "make"),
    cases(
        KINDS + OTHERS,
        BOTH,
        usual=lambda name, make: name in KINDS and make is exact_llm,
        quick=lambda name, make: name == "qwen3.5-moe-tiny",
    ),
)
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, name, make):
    with make(checkpoint(name), **settings(name, checkpoint(name))) as llm:
        assert drafts_for_itself(llm, name)["late_compilations"] == 0


def _on_the_card(folder, name, options):
    with LLM(folder, dtype="float32", **options) as llm:
        card, counters = scenarios._card()
        before, card.peak = counters.snapshot(), card.in_use
        stats = drafts_for_itself(llm, name)
        return stats, counters.since(before), card.peak, llm._engine.core.report


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"), cases(KINDS, on_card.MODES, usual=lambda *case: case == ("whisper-tiny", "lazy"))
)
def test_on_a_card_the_drafter_is_warmed_up_and_within_the_budget(checkpoint, name, mode):
    options = settings(name, checkpoint(name), max_num_seqs=2, block_size=16)
    env = on_card.environment(mode, memory_mb=64)
    stats, counters, peak, report = on_card.in_a_fork(env, _on_the_card, checkpoint(name), name, options)
    assert (stats["late_compilations"], stats["cpu_fallbacks"], counters["compilations"]) == (0, 0, 0)
    assert peak <= report.memory.budget
    assert {x.bucket for x in report.warmed if x.of_drafter} == set(report.drafter.buckets)
    assert 0.8 < report.drafter.bounds.kv_blocks / report.bounds.kv_blocks < 1.25


def _memory_plan(folder, options, unprofiled_bytes=0):
    """Starts an engine whose first warm-up seems to take more bytes than planned, and returns its plan."""
    real, excess = worker.serving_peak, [unprofiled_bytes]
    with (
        mock.patch.object(worker, "serving_peak", lambda runner: real(runner) + (excess or [0]).pop()),
        LLM(folder, dtype="float32", **options) as llm,
    ):
        proposals = recorded(llm)
        llm.chat(chats.text_chats()[1], GREEDY)
        assert_all_right(proposals)
        report, stats = llm._engine.core.report, llm.stats()
    assert any(x.startswith("drafter decode") for x in stats["late_buckets"]) == (not report.warmed)
    assert stats["late_compilations"] >= len(stats["late_buckets"])
    return report.memory


@pytest.mark.card
@pytest.mark.slow
def test_both_models_keep_their_cached_recipes_and_survive_a_second_warm_up(checkpoint, tmp_path):
    folder = checkpoint("llama-tiny")
    options = settings("llama-tiny", folder, max_num_seqs=2, block_size=16)

    def blocks(memory_mb):
        env = on_card.environment("lazy", memory_mb, VLLM_SKIP_WARMUP="true")
        memory = on_card.in_a_fork(env, _memory_plan, folder, options | {"recipe_cache": tmp_path})
        return memory.blocks, memory.drafter.plan.blocks

    first = blocks(32)
    assert [blocks(32.5), blocks(31.9)] == [first, first]
    shrunk = on_card.in_a_fork(on_card.environment("lazy", 32), _memory_plan, folder, options, 2**21)
    assert shrunk.fits
    assert shrunk.blocks.kv < first[0].kv


@pytest.mark.parametrize("name", cases(KINDS, usual=lambda x: x == "gemma3-tiny", quick=lambda _: False))
def test_drafts_stay_right_when_both_models_run_out_of_blocks(checkpoint, name):
    options = settings(name, checkpoint(name), num_gpu_blocks_override=chats.context(name) // 8)
    with exact_llm(checkpoint(name), **options) as llm:
        proposals = recorded(llm)
        llm.chat(chats.standard(name)[:4], [replace(x, max_tokens=90) for x in (GREEDY, SEEDED) * 2])
        assert llm.stats()["preemptions"] > 0
        assert_all_right(proposals, 0.5)
        assert_all_right([x for x in proposals if x.sequence.num_preemptions], 0.4)
        assert_nothing_held(llm)


def changed_copy(source, folder, change):
    """Copies a checkpoint, with `change(name, tensor)` in place of each tensor."""
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    for path in sorted(folder.glob("*.safetensors")):
        tensors = {name: change(name, tensor).contiguous() for name, tensor in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})
    return folder


def _noisy(name, tensor):
    return tensor * (1 + 0.06 * torch.randn_like(tensor))


@pytest.mark.parametrize(
    ("name", "make"),
    cases(
        [*KINDS, "qwen2.5-vl-tiny"],
        BOTH,
        usual=lambda name, make: name in ("gemma3-tiny", "qwen3.5-moe-tiny") and make is exact_llm,
        quick=lambda *_: False,
    ),
)
def test_drafts_after_rejections_are_transformers_continuation(checkpoint, tmp_path, name, make):
    drafter = changed_copy(checkpoint(name), tmp_path / "drafter", _noisy)
    with make(checkpoint(name), **settings(name, drafter)) as llm:
        accepted = set()
        # The second time, the drafter starts from its prefix cache, which must hold no rejected draft.
        for chat in [chats.standard(name)[2]] * 2:
            proposals = recorded(llm)
            llm.chat(chat, replace(GREEDY, max_tokens=32))
            for sequence, known, _, drafts in filter(lambda x: x.drafts, proposals):
                answer = sequence.token_ids[len(sequence.request.token_ids) : known]
                logits = reference.score(drafter, chat, answer + drafts)[len(answer) :]
                if rules := sequence.request.constraint:  # Whisper never generates these tokens.
                    logits[:, rules.suppressed] = -torch.inf
                assert drafts == logits.argmax(-1).tolist()
                agrees = [a == b for a, b in zip(drafts, sequence.token_ids[known:], strict=False)]
                accepted.add([*agrees, False].index(False))
    assert 0 in accepted
    assert accepted & set(range(1, DRAFTS))


@pytest.mark.parametrize("name", cases(["mllama-tiny", "idefics3-tiny"], quick=lambda x: x == "mllama-tiny"))
def test_a_text_model_drafts_from_the_text_alone(checkpoint, name):
    drafter = checkpoint("llama-tiny")
    model = AutoModelForCausalLM.from_pretrained(drafter).float()
    with exact_llm(checkpoint(name), **settings(name, drafter)) as llm:
        tokenizer, proposals = llm.get_tokenizer(), recorded(llm)
        is_mllama = name == "mllama-tiny"
        foreign = {512} if is_mllama else set(tokenizer.added_tokens_decoder)
        # The logit bias and the token mask must be cut to the drafter's vocabulary.
        params = replace(GREEDY, max_tokens=10, allowed_token_ids=list(range(460)), logit_bias={500: -9.0})
        llm.chat([chats.user("first", chats.picture(0), "then")], params)
    assert sum(len(x.drafts) for x in proposals) > 10
    for sequence, known, _, drafts in proposals:
        text = [token for token in sequence.token_ids[:known] if token not in foreign]
        if not is_mllama:  # The line break between an image's rows belongs to the image.
            (span,) = sequence.request.spans
            kept = sequence.token_ids[: span.start] + sequence.token_ids[span.end : known]
            text = [token for token in kept if token not in foreign]
        with torch.no_grad():
            logits = model(torch.tensor([text + drafts])).logits[0, len(text) - 1 : -1]
        logits[:1, 460:] = -torch.inf
        logits[:, 500] -= 9
        assert drafts == logits.argmax(-1).tolist()


@pytest.mark.lengthy
def test_media_beyond_the_drafters_sizes_is_left_out(checkpoint):
    folder = checkpoint("idefics3-tiny")
    with exact_llm(folder, **settings("idefics3-tiny", folder)) as llm:
        proposals = recorded(llm)
        llm.chat(chats.mixed_chats()[0], GREEDY)
        target, drafter = proposals[0].sequence, llm._engine.core.report.drafter
    assert Shadow(target, drafter).request.spans == target.request.spans != ()
    no_images = replace(drafter.bounds.limits, max_items={"image": 0, "video": 1})
    for change in ({"media_blocks": 4}, {"piece_tiles": 3}, {"limits": no_images}):
        assert Shadow(target, drafter._replace(bounds=replace(drafter.bounds, **change))).request.spans == ()


@pytest.mark.lengthy
def test_the_targets_adapter_does_not_apply_to_the_drafter(checkpoint, tmp_path):
    folder, chat = checkpoint("llama-tiny"), chats.text_chats()[1]
    adapters.write(folder, tmp_path, target_modules=["q_proj", "down_proj"])
    with exact_llm(folder, **settings("llama-tiny", folder, enable_lora=True)) as llm:
        proposals = recorded(llm)
        llm.chat(chat, GREEDY, lora_request=LoRARequest("tuned", 1, str(tmp_path)))
        stats = llm.stats()
    assert stats["spec_accepted_tokens"] < stats["spec_draft_tokens"]
    for sequence, known, _, drafts in filter(lambda x: x.drafts, proposals):
        answer = sequence.token_ids[len(sequence.request.token_ids) : known]
        assert drafts == reference.score(folder, chat, answer + drafts)[len(answer) :].argmax(-1).tolist()


def test_a_round_catches_up_on_a_bounded_part_of_a_prompt(checkpoint):
    folder = checkpoint("llama-tiny")
    with exact_llm(folder, **settings("llama-tiny", folder, max_num_batched_tokens=16)) as llm:
        proposals = recorded(llm)
        llm.generate({"prompt_token_ids": list(range(100))}, GREEDY)
    # Six rounds compute 96 tokens. The seventh finishes the prompt and the six tokens decoded meanwhile.
    assert [len(x.drafts) for x in proposals[:8]] == [0] * 6 + [DRAFTS] * 2
    assert_all_right(proposals, 0.3)


@pytest.mark.lengthy
@pytest.mark.parametrize("fault", ["nan", "short context", "encoder"])
def test_a_drafters_fault_only_ends_the_drafts(checkpoint, tmp_path, fault):
    folder, chat = checkpoint("idefics3-tiny"), chats.mixed_chats()[0]
    drafter = folder
    if fault == "nan":
        drafter = changed_copy(
            folder, tmp_path / "d", lambda name, x: x * torch.nan if "layers.1" in name else x
        )
    elif fault == "short context":
        drafter = with_json(
            checkpoint("llama-tiny"), tmp_path / "d", "config.json", max_position_embeddings=40
        )
    with exact_llm(folder, **settings("idefics3-tiny", drafter)) as llm:
        if fault == "encoder":
            (tower,) = llm._engine.core.executor.worker.draft_runner._encoder._towers
            tower._launch = mock.Mock(side_effect=RuntimeError("bad tiles"))
        proposals = recorded(llm)
        (result,) = llm.chat(chat, GREEDY)
        assert_nothing_held(llm)
    assert list(result.outputs[0].token_ids) == reference.greedy(folder, chat, 24).token_ids
    assert bool(proposals[0].drafts) == (fault == "short context")
    assert not proposals[-1].drafts
    assert len(proposals) < 20


def with_json(source, folder, file, **changes):
    shutil.copytree(source, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("target", "drafter", "file", "changes", "message"),
    [
        ("llama-tiny", "whisper-tiny", "config.json", {}, "without audio, which the target does not take"),
        (
            "llama-tiny",
            "idefics3-tiny",
            "config.json",
            {},
            "tokenizer differs from the target's in 30 tokens",
        ),
        ("llama-tiny", "llama-tiny", "config.json", {"model_type": "bert"}, "has the model type 'bert'"),
        ("idefics3-tiny", "mllama-tiny", "config.json", {}, "reads image input with other tiles"),
        ("whisper-tiny", "whisper-tiny", "preprocessor_config.json", {"feature_size": 32}, "other tiles"),
        ("whisper-tiny", "whisper-tiny", "config.json", {"max_target_positions": 64}, "lower max_model_len"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_before_weights_load(
    checkpoint, tmp_path, monkeypatch, target, drafter, file, changes, message
):
    monkeypatch.setattr(worker, "load_within_budget", lambda *_: pytest.fail("weights were loaded"))
    folder = with_json(checkpoint(drafter), tmp_path / "drafter", file, **changes)
    with pytest.raises((ConfigError, ModelError), match=f"the draft model {folder} .*{message}"):
        exact_llm(checkpoint(target), **settings(target, folder))


def test_a_drafter_without_room_is_refused(checkpoint, monkeypatch):
    folder = checkpoint("llama-tiny")
    options = settings("llama-tiny", folder)
    monkeypatch.setattr(CpuBackend, "memory_budget", lambda *_: 3_400_000)
    with pytest.raises(DoesNotFitError, match=r"for the draft model's caches.*a smaller draft model"):
        exact_llm(folder, **options)
    monkeypatch.setattr(CpuBackend, "memory_budget", lambda *_: 2_500_000)
    monkeypatch.setattr(worker, "load_within_budget", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(DoesNotFitError, match=r"its weights take 1\.47 MiB.*choose a smaller drafter"):
        exact_llm(folder, **options)


@pytest.mark.slow
def test_the_drafter_is_split_over_the_targets_ranks(checkpoint):
    folder = checkpoint("mllama-tiny")
    with exact_llm(folder, **settings("mllama-tiny", folder, tensor_parallel_size=2)) as llm:
        drafts_for_itself(llm, "mllama-tiny")
    with pytest.raises(ConfigError, match=r"the draft model .* tensor_parallel_size 4 does not divide"):
        exact_llm(folder, **settings("mllama-tiny", checkpoint("llama-tiny"), tensor_parallel_size=4))
