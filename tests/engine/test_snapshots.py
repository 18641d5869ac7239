"""These tests compare a recurrent model with its reference, where a state is resumed or could run twice."""

import random
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from hpu_mm.request import SelfContainedSpec, TokenMask
from tests.support import chats, reference
from tests.support.padded import BOTH, exact_llm, padded_llm
from tests.support.parity import assert_idle, assert_same_answers

TOKENS = 6
GREEDY = replace(chats.GREEDY, max_tokens=TOKENS)
PROMPT = {"add_generation_prompt": True}


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3.5-tiny")


@pytest.fixture(scope="module", params=[exact_llm, pytest.param(padded_llm, marks=pytest.mark.lengthy)])
def llm(request, folder):
    """Gives an engine with the default block size and the default limits on a step."""
    with request.param(folder, max_model_len=1024) as llm:
        yield llm
        assert_idle(llm.stats())
        assert llm.stats()["late_compilations"] == 0


def checked(llm, folder, *conversations):
    results = llm.chat(list(conversations), GREEDY)
    assert_same_answers(results, [reference.greedy(folder, chat, TOKENS) for chat in conversations])
    return results


def turn_starts(llm, token_ids):
    marker = llm.get_tokenizer().convert_tokens_to_ids("<|im_start|>")
    return [index for index, token in enumerate(token_ids) if token == marker]


def recorded_steps(llm, monkeypatch):
    scheduler = llm._engine.core.scheduler
    steps, schedule = [], scheduler.schedule
    monkeypatch.setattr(scheduler, "schedule", lambda *args: steps.append(schedule(*args)) or steps[-1])
    return steps


def test_each_of_ten_turns_computes_from_the_start_of_the_turn_before(llm, folder):
    rng, chat, start = random.Random(0), [chats.user(chats.picture(0), "what is this?")], 0
    for _ in range(10):
        before = llm.stats()
        (result,) = checked(llm, folder, chat)
        after = llm.stats()
        assert result.num_cached_tokens == start
        assert after["prefill_tokens"] - before["prefill_tokens"] == len(result.prompt_token_ids) - start
        assert after["encoded_items"] - before["encoded_items"] == (start == 0)
        start = turn_starts(llm, result.prompt_token_ids)[-1]
        answer = f"<think>\n{chats.words(rng, 3)}\n</think>\n\n{chats.words(rng, 4)}"
        chat = [*chat, chats.assistant(answer), chats.user(chats.words(rng, 4))]
    assert start > 2 * 128


def test_a_prompt_of_token_ids_has_a_last_turn_too(llm, folder):
    first = [chats.user("two cats in the picture")]
    second = [*first, chats.assistant("bako"), chats.user("what is in it?")]
    answers = [reference.greedy(folder, chat, TOKENS) for chat in (first, second)]
    results = [llm.generate({"prompt_token_ids": x.prompt_ids}, GREEDY)[0] for x in answers]
    assert_same_answers(results, answers)
    assert results[1].num_cached_tokens == turn_starts(llm, answers[0].prompt_ids)[-1] > 0


def test_another_question_about_a_picture_starts_after_it(llm, folder):
    asked = [(1, "what is this?"), (1, "two cats"), (2, "two cats")]
    results = [checked(llm, folder, [chats.user(chats.picture(seed), text)])[0] for seed, text in asked]
    end = results[0].prompt_token_ids.index(llm.get_tokenizer().convert_tokens_to_ids("<|vision_end|>"))
    assert [result.num_cached_tokens for result in results] == [0, end, 0]


def test_eight_short_prompts_share_one_prefill_step(folder):
    rng = random.Random(1)
    with exact_llm(folder) as llm:
        checked(llm, folder, *([chats.user(chats.words(rng, 3 + count))] for count in range(8)))
        stats = llm.stats()
    assert (stats["peak_prefill_seqs"], stats["steps"], stats["snapshots"]) == (8, TOKENS, 8)


def test_a_long_system_prompt_is_computed_once(llm, folder):
    system = {"role": "system", "content": chats.words(random.Random(2), 110)}
    results = checked(llm, folder, *([system, chats.user(f"{word} " * 90)] for word in ("cats", "is", "two")))
    shared = turn_starts(llm, results[0].prompt_token_ids)[1]
    assert results[0].num_cached_tokens == 0
    assert all(result.num_cached_tokens > shared > 128 for result in results[1:])


def test_tokens_that_lack_only_a_snapshot_are_counted(llm):
    """The second prompt finds a block of the system prompt cached, and leaves a snapshot for the third."""
    system = {"role": "system", "content": chats.words(random.Random(4), 70)}

    def missed():
        return next(x.value for x in llm.get_metrics() if x.name == "hpu_mm:snapshot_miss_tokens")

    before, seen = missed(), []
    for word in ("cats", "is", "two"):
        (result,) = llm.chat([system, chats.user(word)], GREEDY)
        seen.append((result.num_cached_tokens, missed() - before))
    assert seen == [(0, 0), (0, 128), (128, 128)]


def test_several_answers_start_from_one_snapshot(llm, folder):
    chat = [chats.user(chats.words(random.Random(3), 120))]
    before = llm.stats()["prefill_tokens"]
    (result,) = llm.chat(chat, replace(GREEDY, n=3, temperature=1, top_k=1))
    for output in result.outputs:
        assert_same_answers([replace(result, outputs=[output])], [reference.greedy(folder, chat, TOKENS)])
    header = len(result.prompt_token_ids) - turn_starts(llm, result.prompt_token_ids)[-1]
    assert llm.stats()["prefill_tokens"] - before == len(result.prompt_token_ids) + 2 * header


@dataclass(frozen=True)
class LateMasks(SelfContainedSpec):
    """This constraint allows every token, but its masks are futures that the test completes."""

    pending: list = field(default_factory=list)

    def start(self):
        return self

    def allowed(self):
        self.pending.append(Future())
        return self.pending[-1]

    def accept_token(self, token_id):
        pass


def test_a_late_token_mask_does_not_advance_the_state_twice(llm, folder, monkeypatch):
    engine, masks = llm._engine, LateMasks()
    monkeypatch.setattr(engine.core, "mask_timeout", 0.0)
    steps = recorded_steps(llm, monkeypatch)
    chat = [chats.user("what is sulo?")]
    request = engine.processor.from_chat(chat, GREEDY, PROMPT)
    results = [engine.add(replace(request, constraint=masks)), engine.add(request)]
    while engine.has_work:
        for _ in range(3):
            engine.step()
        if masks.pending:
            masks.pending.pop().set_result(TokenMask.of(np.ones(engine.processor.spec.vocab_size, bool)))
    assert_same_answers(results, [reference.greedy(folder, chat, TOKENS)] * 2)
    assert sum(row.state.is_repeat for step in steps if step for row in step.rows) == TOKENS - 1


@pytest.mark.lengthy
@pytest.mark.parametrize("open_llm", BOTH)
def test_a_preempted_sequence_resumes_from_its_snapshot(folder, open_llm, monkeypatch):
    """The second answer runs out of KV blocks, but its prompt's blocks outlast the first answer."""
    conversations = [[chats.user(word)] for word in ("cats", "two")]
    answers = [reference.greedy(folder, chat, chats.ANSWER_TOKENS) for chat in conversations]
    blocks = sum(-(-(len(answer.prompt_ids) + chats.ANSWER_TOKENS) // 16) for answer in answers) - 1
    with open_llm(folder, max_model_len=64, block_size=16, num_gpu_blocks_override=blocks) as llm:
        steps = recorded_steps(llm, monkeypatch)
        assert_same_answers(llm.chat(conversations, chats.GREEDY), answers)
        starts = [row.start for step in steps if step and not step.is_decode for row in step.rows]
        assert starts == [0, 0, turn_starts(llm, answers[1].prompt_ids)[-1]]
        assert_idle(llm.stats())
