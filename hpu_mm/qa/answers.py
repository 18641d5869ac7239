"""The checks of what the engine says. Each returns its figures, or raises."""

from collections.abc import Iterator
from dataclasses import replace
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

_MOVED = 1e-4  # alone and in the same shapes, an engine that ignores an image repeats itself exactly
_TIMES_THE_NOISE_OF_FEW_TOKENS = LogprobErrors(4.0, 4.0)  # their mean varies as much as their largest
_ODD_CHUNK = 7
_COLOURS = {"red": "#e00000", "green": "#00a000", "blue": "#0030e0", "yellow": "#f8e800"}
_WORDS = ("STOP", "HELLO", "OPEN", "WATER")


def parity(harness: Harness) -> str:
    if not isinstance(golden := harness.golden, Golden):
        raise golden or CannotRunError("there is no reference")
    chats = harness.prompts.mixed
    requests = [
        harness.forced(chat, answer.token_ids, prompt_logprobs=1)
        for chat, answer in zip(chats, golden.answers, strict=True)
    ]
    for chat, request, answer in zip(chats, requests, golden.answers, strict=True):
        if list(request.token_ids) != answer.prompt_ids:
            raise CheckFailedError("a prompt's tokens are not the reference's", evidence_of(chat))
    with harness.scheduling(prefix_caching=False):
        results = harness.run(requests)
    wanted = [answer.logprobs for answer in golden.answers]
    limits = harness.tolerance(with_prompts=True)
    errors = harness.compare(chats, results, wanted, limits, "against the reference")

    # One unlikely token of a prompt can be so noisy that those limits would hide a fault in decoding.
    answers = [replace(result, prompt_logprobs=None) for result in results]
    wanted = [answer.logprobs[-len(answer.token_ids) :] for answer in golden.answers]
    own_limits = harness.tolerance(with_prompts=False, times=_TIMES_THE_NOISE_OF_FEW_TOKENS)
    own_errors = harness.compare(chats, answers, wanted, own_limits, "in the answers, against the reference")
    figures = f"{_figures(errors, limits)}; in the answers, {_figures(own_errors, own_limits)}"
    return f"{len(chats)} prompts; {figures}"


def fp8(harness: Harness) -> str:
    """How far FP8 moves the answers. `parity` judges whether that is only its rounding."""
    if not uses_fp8(harness.frontend):
        raise CannotRunError("neither the weights nor the caches are FP8")
    if not isinstance(golden := harness.golden, Golden):
        raise golden or CannotRunError("there is no reference")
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
        raise CheckFailedError(f"{detail}; the limit of the mean is {limit:g}")
    return detail


def images(harness: Harness) -> str:
    chat = harness.prompts.with_most_media()
    if len(chat[0]["content"]) == 1:
        raise CannotRunError("the model or its limits allow no media")
    (usual,) = harness.alone([harness.prompts.request(chat)])
    changes = dict(_changes(chat, harness.prompts.with_most_media(1)))
    results = harness.alone(
        [harness.forced(changed, usual.outputs[0].token_ids) for changed in changes.values()]
    )
    before, *after = (chosen_logprobs(result.outputs[0]) for result in (usual, *results))
    moves = [LogprobErrors.between([own], [before]).largest for own in after]
    for change, move in zip(changes, moves, strict=True):
        if not move > _MOVED:
            raise CheckFailedError(f"{change} does not move the logits", evidence_of(chat))
    return f"{len(changes)} changes each move a logprob by {min(moves):.3g} or more"


def _changes(chat: Chat, other: Chat) -> Iterator[tuple[str, Chat]]:
    *items, text = chat[0]["content"]
    others = other[0]["content"]
    for index, item in enumerate(items):
        before = items[:index]
        after = items[index + 1 :]
        yield f"changing item {index}", synthetic.user(*before, others[index], *after, text)
        if item["type"] != "audio":
            yield f"dropping item {index}", synthetic.user(*before, *after, text)
    for a, b in pairwise(range(len(items))):
        swapped = *items[:a], items[b], items[a], *items[b + 1 :]
        yield f"swapping items {a} and {b}", synthetic.user(*swapped, text)


def invariance(harness: Harness) -> str:
    twins = [_filling_a_block(harness, harness.prompts.with_most_media(variant)) for variant in range(2)]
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
    chunk = _small_chunk(harness, max(len(request.token_ids) for request in requests))
    with harness.scheduling(prefix_caching=False, max_num_batched_tokens=chunk):
        compare(f"in chunks of {chunk} tokens", harness.run(requests))
    with harness.scheduling(prefix_caching=True):
        _, twin = (_prefilled(harness, request) for request in requests[-2:])
        if any(twin.num_cached_tokens > span.start for span in requests[-1].spans):
            raise CheckFailedError("the prefix cache reused the blocks of other media", evidence_of(twins[1]))
        compare("with the prefix cache", harness.run(requests))
        compare("repeated from the prefix cache", [_repeated(harness, request) for request in requests])
        cached = harness.engine.counters()["cached_tokens"]
    with harness.scheduling(prefix_caching=False):
        compare("under preemption", harness.run(requests, preempt_every=3))
        preemptions = harness.engine.counters()["preemptions"]
    worst = LogprobErrors(*map(max, zip(*found, strict=True)))
    tried = f"batch, chunks of {chunk}, {cached} cached tokens, {preemptions} preemptions"
    return f"{tried}; {_figures(worst, limits)}"


def _small_chunk(harness: Harness, longest: int) -> int:
    """Less than a block only if the warm buckets hold that: they may expect chunks to start with a block."""
    block = harness.limits.block_size
    bounds = harness.engine.report.bounds
    chunk = max(_ODD_CHUNK, longest // 8 | 1, bounds.whole_item_tokens)
    if chunk > bounds.longest_chunk(cdiv(longest - 1, block)):
        chunk = max(chunk, block)
    return min(chunk, harness.limits.max_num_batched_tokens)


def _prefilled(harness: Harness, request: Request) -> RequestOutput:
    return harness.run([replace(request, params=replace(request.params, max_tokens=1))])[0]


def _repeated(harness: Harness, request: Request) -> RequestOutput:
    """Right after its own prompt, before that can be evicted."""
    _prefilled(harness, request)
    return harness.run([request])[0]


def _filling_a_block(harness: Harness, chat: Chat) -> Chat:
    """With text after its media until a block is full, since only full blocks are cached."""
    size = harness.limits.block_size
    request = harness.prompts.request(chat)
    wanted = (max((span.start for span in request.spans), default=0) // size + 1) * size + 1
    if (
        "audio" in harness.limits.max_items
        or wanted + 4 + harness.card.workload.max_tokens > harness.limits.max_model_len
    ):
        return chat
    while len(harness.prompts.request(chat).token_ids) < wanted:
        *media, text = chat[0]["content"]
        chat = synthetic.user(*media, text["text"] + " a")
    return chat


def accuracy(harness: Harness) -> str:
    if (floor := harness.card.thresholds.accuracy) is None:
        raise CannotRunError("the card gives no accuracy threshold")
    if not harness.limits.max_items.get("image"):
        raise CannotRunError("the model or its limits allow no images")
    questions = dict(_questions())
    results = harness.run(
        [harness.prompts.request(chat, ignore_eos=False, max_tokens=24) for chat in questions.values()]
    )
    texts = dict(zip(questions, (result.outputs[0].text for result in results), strict=True))
    wrong = [known for known, text in texts.items() if known.lower() not in text.lower()]
    detail = (
        f"{len(questions) - len(wrong)} of {len(questions)} drawn pictures are right; the floor is {floor:g}"
    )
    if 1 - len(wrong) / len(questions) < floor:
        evidence = replace(evidence_of(questions[wrong[0]]), answer=texts[wrong[0]])
        raise CheckFailedError(detail, replace(evidence, wrong_token=f"it should say {wrong[0]}"))
    return detail


def _questions() -> Iterator[tuple[str, Chat]]:
    for known in (*_COLOURS, *_WORDS):
        image = Image.new("RGB", (448, 448), "white")
        if known in _COLOURS:
            ImageDraw.Draw(image).ellipse((64, 64, 384, 384), _COLOURS[known])
        else:
            ImageDraw.Draw(image).text((224, 224), known, "black", ImageFont.load_default(110), "mm")
        question = "What color is the circle?" if known in _COLOURS else "What word is written here?"
        picture = {"type": "image_pil", "image_pil": image}
        yield known, synthetic.user(picture, f"{question} Answer with one word.")


def _figures(errors: LogprobErrors, limits: LogprobErrors) -> str:
    largest = f"largest error {errors.largest:.2g} of {limits.largest:.2g}"
    return f"{largest}, mean {errors.mean:.2g} of {limits.mean:.2g}"
