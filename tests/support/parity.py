"""What "the reference's answers" means."""

import pytest
import torch

from tests.support import reference

FLOAT32_TOLERANCE = 1e-3
# On logprobs of the engine's own tokens. transformers in bfloat16 is off by about 0.1 on mllama-tiny.
BFLOAT16_TOLERANCE = 0.25


def own_logprobs(output):
    return [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]


def assert_same_answers(results, expected):
    for index, (result, answer) in enumerate(zip(results, expected, strict=True)):
        (output,) = result.outputs
        assert result.prompt_token_ids == answer.prompt_ids, f"request {index}"
        assert output.token_ids == answer.token_ids, f"request {index}"
        assert own_logprobs(output) == pytest.approx(answer.logprobs, abs=FLOAT32_TOLERANCE), (
            f"request {index}"
        )


def assert_close_in_bfloat16(folder, conversations, results, **settings):
    """Tokens may differ where two are close, so the reference scores the engine's own."""
    for chat, result in zip(conversations, results, strict=True):
        (output,) = result.outputs
        scores = reference.score(folder, chat, output.token_ids, **settings).log_softmax(-1)
        own = scores.gather(1, torch.tensor(output.token_ids)[:, None])[:, 0]
        assert own_logprobs(output) == pytest.approx(own.tolist(), abs=BFLOAT16_TOLERANCE)
        assert (scores.amax(-1) - own).max() <= 2 * BFLOAT16_TOLERANCE


def assert_idle(stats):
    assert stats["kv_blocks_free"] == stats["kv_blocks_total"]
    assert stats["media_blocks_free"] == stats["media_blocks_total"]
