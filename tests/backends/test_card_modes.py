"""These tests cover the card's execution modes, and several threads or engines in one process."""

import pytest

from tests.support import chats, on_card
from tests.support.parity import assert_same_answers

pytestmark = pytest.mark.card
SMALL = {
    "dtype": "float32",
    "max_model_len": 256,
    "block_size": 32,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
}


def test_float32_scores_in_float32(checkpoint, expected):
    env = on_card.environment(VLLM_SKIP_WARMUP="true")
    seen = on_card.scenario("answers", env, checkpoint("qwen2-tiny"), chats.text_chats()[:2], **SMALL)
    assert_same_answers(seen["results"], expected("qwen2-tiny")[:2])


@pytest.mark.parametrize("mode", on_card.MODES)
@pytest.mark.parametrize(("count", "first", "total"), [(4, 0, 8), (4, 4, 8), (70, 0, 70), (70, 70, 140)])
def test_a_ranks_experts_in_any_number(mode, count, first, total):
    assert max(on_card.scenario("experts_errors", on_card.environment(mode), count, first, total)) < 1e-4


@pytest.mark.parametrize("mode", on_card.MODES)
def test_an_engine_in_a_thread_is_warm_and_leaves_the_card_to_the_next(checkpoint, expected, mode):
    engines = on_card.scenario(
        "two_async_engines", on_card.environment(mode, 32), checkpoint("llama-tiny"), **SMALL
    )
    for seen in engines:
        assert_same_answers([seen["result"]], expected("llama-tiny")[:1])
        assert (seen["card"]["loose_kernels"], seen["card"]["compilations"], seen["memory_after_close"]) == (
            0,
            0,
            0,
        )


def test_a_failed_start_leaves_the_card_to_the_next(mllama):
    assert on_card.scenario("after_a_failed_start", on_card.environment("lazy", 8), mllama) == 0


def test_a_profile_has_the_cards_events(checkpoint, tmp_path):
    env = on_card.environment(VLLM_SKIP_WARMUP="true")
    found = on_card.scenario(
        "profiled_activities", env, checkpoint("llama-tiny"), profile_dir=tmp_path, **SMALL
    )
    assert found == ["CPU", "HPU"]
