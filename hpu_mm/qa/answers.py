"""This module holds the QA checks of the engine's answers: parity, fp8, images, invariance and accuracy.

Each check returns a line with its measurements if it passes. It raises `CheckFailedError` to fail, and
`CannotRunError` to be skipped.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from PIL import Image, ImageDraw, ImageFont

from hpu_mm.outputs import RequestOutput
from hpu_mm.qa import synthetic
from hpu_mm.qa.golden import Golden, LogprobErrors, uses_fp8
from hpu_mm.qa.harness import Harness, chosen_logprobs, evidence_of
from hpu_mm.qa.results import CannotRunError, CheckFailedError
from hpu_mm.qa.synthetic import Chat
from hpu_mm.request import Request
from hpu_mm.utils.numbers import cdiv

# A change of media must move some logprob by more than this. Run alone and in the same shapes, an engine that
# ignores an image repeats its logprobs exactly.
_MIN_LOGPROB_CHANGE = 1e-4
# The answers have few tokens, so their mean error varies as much as their largest error. Both tolerances are
# therefore the same multiple of the noise.
_ANSWER_NOISE_FACTORS = LogprobErrors(4.0, 4.0)
_ODD_CHUNK = 7  # This is the smallest prefill chunk to try. An odd size does not line up with cache blocks.
_COLOURS = {"red": "#e00000", "green": "#00a000", "blue": "#0030e0", "yellow": "#f8e800"}
_WORDS = ("STOP", "HELLO", "OPEN", "WATER")


def parity(harness: Harness) -> str:
    """Checks that the engine, forced to decode the reference's tokens, gives the reference's logprobs."""
    if not isinstance(golden := harness.golden, Golden):
        raise golden or CannotRunError("the reference's answers are not available")
    chats = harness.prompts.mixed
    requests = [
        harness.forced(chat, answer.token_ids, prompt_logprobs=1)
        for chat, answer in zip(chats, golden.answers, strict=True)
    ]
    for chat, request, answer in zip(chats, requests, golden.answers, strict=True):
        if list(request.token_ids) != answer.prompt_ids:
            raise CheckFailedError(
                "the engine and the reference tokenize a prompt differently", evidence_of(chat)
            )
    with harness.scheduling(prefix_caching=False):
        results = harness.run(requests)
    wanted = [answer.logprobs for answer in golden.answers]
    limits = harness.tolerance(with_prompts=True)
    errors = harness.compare(chats, results, wanted, limits, "against the reference")

    # One unlikely prompt token can be so noisy that the limits above would hide a fault in decoding, so the
    # answers are also compared alone, against their own noise.
    answers = [replace(result, prompt_logprobs=None) for result in results]
    wanted = [answer.logprobs[-len(answer.token_ids) :] for answer in golden.answers]
    answer_limits = harness.tolerance(with_prompts=False, factors=_ANSWER_NOISE_FACTORS)
    answer_errors = harness.compare(
        chats, answers, wanted, answer_limits, "in the answers, against the reference"
    )
    in_answers = _describe_errors(answer_errors, answer_limits)
    return f"{len(chats)} prompts; {_describe_errors(errors, limits)}; in the answers, {in_answers}"


def fp8(harness: Harness) -> str:
    """Reports how far FP8 moves the answers' logprobs from bfloat16's, and fails above `mean_fp8_shift`.

    The `parity` check judges whether that shift is only FP8's rounding.
    """
    if not uses_fp8(harness.processor):
        raise CannotRunError("neither the weights nor the caches are FP8")
    if not isinstance(golden := harness.golden, Golden):
        raise golden or CannotRunError("the reference's answers are not available")
    assert golden.before_fp8 is not None
    answers = zip(harness.prompts.mixed, golden.answers, strict=True)
    outputs = [
        r.outputs[0]
        for r in harness.run([harness.forced(chat, answer.token_ids) for chat, answer in answers])
    ]
    shift = LogprobErrors.between(list(map(chosen_logprobs, outputs)), golden.before_fp8)
    ranks = [
        entry[token].rank for x in outputs for token, entry in zip(x.token_ids, x.logprobs or (), strict=True)
    ]
    detail = (
        f"logprobs move from bfloat16's by {shift.mean:.2g} on average and {shift.largest:.2g} at most; "
        f"{ranks.count(1)} of {len(ranks)} greedy tokens stay the likeliest"
    )
    if (limit := harness.card.thresholds.mean_fp8_shift) is not None and not shift.mean <= limit:
        raise CheckFailedError(f"{detail}; mean_fp8_shift allows an average of {limit:g}")
    return detail


def images(harness: Harness) -> str:
    """Checks that changing, dropping or swapping any media item of a prompt changes the answer's logprobs."""
    chat = harness.prompts.with_most_media()
    if len(chat[0]["content"]) == 1:
        raise CannotRunError("the model or its limits allow no media")
    (original,) = harness.alone([harness.prompts.request(chat)])
    changes = dict(_changes(chat, harness.prompts.with_most_media(1)))
    results = harness.alone(
        [harness.forced(changed, original.outputs[0].token_ids) for changed in changes.values()]
    )
    before, *after = (chosen_logprobs(result.outputs[0]) for result in (original, *results))
    moves = [LogprobErrors.between([logprobs], [before]).largest for logprobs in after]
    for change, move in zip(changes, moves, strict=True):
        if not move > _MIN_LOGPROB_CHANGE:
            raise CheckFailedError(f"{change} does not move the logits", evidence_of(chat))
    return f"{len(changes)} changes of the media each move a logprob by {min(moves):.3g} or more"


def _changes(chat: Chat, other: Chat) -> Iterator[tuple[str, Chat]]:
    """Yields a description and a variant of `chat` for each of several changes to its media items.

    Each item is replaced by its counterpart in `other`, dropped unless it is a lone recording, and
    swapped with the next.
    """
    *items, text = chat[0]["content"]
    others = other[0]["content"]
    for index, item in enumerate(items):
        before = items[:index]
        after = items[index + 1 :]
        yield f"changing media item {index}", synthetic.user(*before, others[index], *after, text)
        if item["type"] != "audio" or len(items) > 1:
            yield f"dropping media item {index}", synthetic.user(*before, *after, text)
    for a, b in pairwise(range(len(items))):
        swapped = *items[:a], items[b], items[a], *items[b + 1 :]
        yield f"swapping media items {a} and {b}", synthetic.user(*swapped, text)


def invariance(harness: Harness) -> str:
    """Checks that batching, chunked prefill, prefix caching and preemption leave the logprobs unchanged.

    The baseline is each prompt run alone. Two of the prompts have the same tokens but different media, which
    the prefix cache must tell apart.
    """
    twins = [_pad_to_full_block(harness, harness.prompts.with_most_media(variant)) for variant in range(2)]
    chats = [*harness.prompts.mixed, *twins]
    alone = harness.alone([harness.prompts.request(chat) for chat in chats])
    requests = [
        harness.forced(chat, result.outputs[0].token_ids) for chat, result in zip(chats, alone, strict=True)
    ]
    wanted = [chosen_logprobs(result.outputs[0]) for result in alone]
    found = []
    limits = harness.tolerance(with_prompts=False)

    def compare(how: str, results: list[RequestOutput]) -> None:
        found.append(harness.compare(chats, results, wanted, limits, f"{how}, against each prompt alone"))

    with harness.scheduling(prefix_caching=False):
        compare("in one batch", harness.run(requests))
    chunk = small_chunk(harness, max(len(request.token_ids) for request in requests))
    with harness.scheduling(prefix_caching=False, max_num_batched_tokens=chunk):
        compare(f"in chunks of {chunk} tokens", harness.run(requests))
    with harness.scheduling(prefix_caching=True):
        _, twin = (_prefill(harness, request) for request in requests[-2:])
        if any(twin.num_cached_tokens > span.start for span in requests[-1].spans):
            raise CheckFailedError(
                "the prefix cache reused the KV blocks of a prompt with different media",
                evidence_of(twins[1]),
            )
        compare("with the prefix cache", harness.run(requests))
        compare("repeated from the prefix cache", [_run_from_cache(harness, request) for request in requests])
        cached = harness.engine.core.counters()["cached_tokens"]
    with harness.scheduling(prefix_caching=False):
        compare("under preemption", harness.run(requests, preempt_every=3))
        preemptions = harness.engine.core.counters()["preemptions"]
    worst = LogprobErrors(*map(max, zip(*found, strict=True)))
    tried = f"tried one batch, chunks of {chunk}, {cached} cached tokens, {preemptions} preemptions"
    return f"{tried}; {_describe_errors(worst, limits)}"


def small_chunk(harness: Harness, longest: int) -> int:
    """Returns a small chunk size for chunked prefill that the warmed-up buckets can serve.

    The chunk is smaller than a KV block only if the buckets allow that, since they may expect every chunk to
    start at a block boundary.
    """
    block = harness.limits.block_size
    bounds = harness.engine.core.report.bounds
    chunk = max(_ODD_CHUNK, longest // 8 | 1, bounds.whole_item_tokens)
    if chunk > bounds.longest_chunk(cdiv(longest - 1, block)):
        chunk = max(chunk, block)
    return min(chunk, harness.limits.max_num_batched_tokens)


def _prefill(harness: Harness, request: Request) -> RequestOutput:
    """Runs the request for one token, which puts its prompt into the prefix cache."""
    return harness.run([replace(request, params=replace(request.params, max_tokens=1))])[0]


def _run_from_cache(harness: Harness, request: Request) -> RequestOutput:
    """Prefills the request and then runs it again at once, before its cached blocks can be evicted."""
    _prefill(harness, request)
    return harness.run([request])[0]


def _pad_to_full_block(harness: Harness, chat: Chat) -> Chat:
    """Returns the chat with text appended until the KV block in which its last media item starts is full.

    The prefix cache holds only full blocks. A speech model's chat is unchanged, and so is any other if the
    text would not fit.
    """
    size = harness.limits.block_size
    request = harness.prompts.request(chat)
    wanted = (max((span.start for span in request.spans), default=0) // size + 1) * size + 1
    if (
        harness.prompts.is_speech
        or wanted + 4 + harness.card.workload.max_tokens > harness.limits.max_model_len
    ):
        return chat
    while len(harness.prompts.request(chat).token_ids) < wanted:
        *media, text = chat[0]["content"]
        chat = synthetic.user(*media, text["text"] + " a")
    return chat


def accuracy(harness: Harness) -> str:
    """Checks that the model names enough drawn colours and words correctly. It needs real weights."""
    if (floor := harness.card.thresholds.accuracy) is None:
        raise CannotRunError("the QA card gives no accuracy threshold")
    if not harness.limits.max_items.get("image"):
        raise CannotRunError("the model or its limits allow no images")
    questions = dict(_questions())
    # A model that thinks would spend these few tokens before it answers.
    ask = partial(harness.prompts.request, may_think=False, ignore_eos=False, max_tokens=24)
    results = harness.run([ask(chat) for chat in questions.values()])
    texts = dict(zip(questions, (result.outputs[0].text for result in results), strict=True))
    wrong = [expected for expected, text in texts.items() if expected.lower() not in text.lower()]
    detail = (
        f"{len(questions) - len(wrong)} of {len(questions)} drawn pictures are named correctly; "
        f"the required share is {floor:g}"
    )
    if (len(questions) - len(wrong)) / len(questions) < floor:
        evidence = replace(evidence_of(questions[wrong[0]]), answer=texts[wrong[0]])
        raise CheckFailedError(detail, replace(evidence, wrong_token=f"the answer should say {wrong[0]}"))
    return detail


def _questions() -> Iterator[tuple[str, Chat]]:
    """Yields the expected word and a chat for each question about a drawn circle's colour or a drawn word."""
    for expected in (*_COLOURS, *_WORDS):
        image = Image.new("RGB", (448, 448), "white")
        if expected in _COLOURS:
            ImageDraw.Draw(image).ellipse((64, 64, 384, 384), _COLOURS[expected])
        else:
            ImageDraw.Draw(image).text((224, 224), expected, "black", ImageFont.load_default(110), "mm")
        question = "What color is the circle?" if expected in _COLOURS else "What word is written here?"
        picture = {"type": "image_pil", "image_pil": image}
        yield expected, synthetic.user(picture, f"{question} Answer with one word.")


def _describe_errors(errors: LogprobErrors, limits: LogprobErrors) -> str:
    largest = f"largest logprob error {errors.largest:.2g} (limit {limits.largest:.2g})"
    return f"{largest}, mean {errors.mean:.2g} (limit {limits.mean:.2g})"
