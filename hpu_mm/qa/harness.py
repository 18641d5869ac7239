"""This module holds the harness through which QA checks drive one warmed-up engine."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from hpu_mm.engine.local import Engine
from hpu_mm.outputs import CompletionOutput, RequestOutput
from hpu_mm.qa.card import QaCard
from hpu_mm.qa.golden import Golden, LogprobErrors, uses_fp8
from hpu_mm.qa.results import CheckFailedError, Evidence
from hpu_mm.qa.synthetic import Chat
from hpu_mm.qa.workload import Prompts
from hpu_mm.request import ForcedTokens, Request
from hpu_mm.scheduler.scheduler import Scheduler

_FLOAT32_TOLERANCE = LogprobErrors(1e-3, 1e-3)
# Without golden answers, the noise is assumed to be that of the small test checkpoints.
_BFLOAT16_NOISE = LogprobErrors(0.25, 0.05)
_FP8_NOISE = LogprobErrors(1.5, 0.3)
# A tolerance is the noise times these factors. Two rounded results differ more from each other than one does
# from the exact result, and a measured noise varies with the sample.
_NOISE_FACTORS = LogprobErrors(4.0, 2.5)


def chosen_logprobs(output: CompletionOutput) -> list[float]:
    """Returns the logprob of each token that the output contains."""
    return [
        entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs or (), strict=True)
    ]


class Harness:
    """A harness gives a QA check the engine, the card's prompts and the golden answers, and runs requests.

    `golden` is the reference's answers, the exception that kept them from being computed or read, or None if
    no check needs them.
    """

    def __init__(
        self,
        card: QaCard,
        engine: Engine,
        prompts: Prompts,
        golden: Golden | Exception | None,
    ) -> None:
        self.card = card
        self.processor = engine.processor
        self.engine = engine
        self.golden = golden
        self.prompts = prompts
        self.limits = engine.processor.limits

    def tolerance(self, with_prompts: bool, factors: LogprobErrors = _NOISE_FACTORS) -> LogprobErrors:
        """Returns the largest and the mean logprob error that a check allows.

        The card's thresholds win. Otherwise the tolerance is fixed in float32. In bfloat16 or FP8, it is
        `factors` times the noise, which is how far that rounding moves the reference's logprobs, or an
        assumed amount without golden answers. `with_prompts` selects the noise that includes the prompts'
        tokens.
        """
        noise = _FP8_NOISE if uses_fp8(self.processor) else _BFLOAT16_NOISE
        if isinstance(self.golden, Golden):
            noise = self.golden.noise if with_prompts else self.golden.answer_noise
        derived = LogprobErrors(*(max(n * factor, 0.01) for n, factor in zip(noise, factors, strict=True)))
        if self.engine.core.report.dtype == "float32" and not uses_fp8(self.processor):
            derived = _FLOAT32_TOLERANCE
        given = self.card.thresholds.max_logprob_error, self.card.thresholds.mean_logprob_error
        return LogprobErrors(
            *(default if limit is None else limit for limit, default in zip(given, derived, strict=True))
        )

    def forced(self, chat: Chat, token_ids: Sequence[int], **settings: Any) -> Request:
        """Returns a request that decodes exactly `token_ids`, so that a near-tie cannot change the answer."""
        constraint = ForcedTokens(tuple(token_ids), self.processor.spec.vocab_size)
        return replace(self.prompts.request(chat, **settings), constraint=constraint)

    def add(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """Adds the requests to the engine, and returns their outputs, which fill in as the engine steps."""
        arrival_time = time.time()
        return [self.engine.add(request, arrival_time) for request in requests]

    def run(self, requests: Sequence[Request], preempt_every: int = 0) -> list[RequestOutput]:
        """Runs the requests to their end, and raises `CheckFailedError` if one of them fails.

        With `preempt_every`, the newest sequence is preempted after every so many steps, if it is decoding.
        """
        engine = self.engine
        steps = 0
        results = self.add(requests)
        while engine.has_work:
            engine.step()
            steps += 1
            if preempt_every and steps % preempt_every == 0:
                newest = next(reversed(engine.core.scheduler.running.values()), None)
                # The scheduler preempts in the same way when KV blocks run out.
                if newest and newest.is_decoding:
                    engine.core.scheduler.preempt(newest)
        if failed := [output for r in results for output in r.outputs if output.finish_reason == "error"]:
            raise CheckFailedError(f"a request failed: {failed[0].stop_reason}")
        return results

    def alone(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """Runs each request by itself, without prefix caching."""
        with self.scheduling(prefix_caching=False):
            return [self.run([request])[0] for request in requests]

    @contextmanager
    def scheduling(self, prefix_caching: bool, **smaller_limits: Any) -> Iterator[None]:
        """Gives the engine a temporary scheduler with empty caches, and optionally with smaller limits.

        That scheduler's steps fit the buckets that are already warm, so the engine needs no restart. On exit,
        all open requests are aborted, and the original scheduler returns with empty caches.
        """
        original = self.engine.core.scheduler
        bounds = replace(original.bounds, limits=replace(self.limits, **smaller_limits))
        self.engine.core.scheduler = Scheduler(bounds, original.buckets, prefix_caching, original.bounds)
        try:
            yield
        finally:
            self.engine.abort_all()
            self.engine.core.scheduler = original
            original.clear()

    def compare(
        self,
        chats: Sequence[Chat],
        results: Sequence[RequestOutput],
        wanted: Sequence[Sequence[float]],
        tolerance: LogprobErrors,
        against: str,
    ) -> LogprobErrors:
        """Returns the errors between the results' logprobs and `wanted`, or fails the check if too large.

        The failure names the prompt with the largest error, and the first token in it that exceeds
        `tolerance`. `against` says what was compared, and opens the message.
        """
        scored = list(map(self._scored, chats, results))
        ours = [[entry[token].logprob for _, token, entry in listed] for listed in scored]
        errors = LogprobErrors.between(ours, wanted)
        # The test is written this way round so that NaN fails it.
        if errors.largest <= tolerance.largest and errors.mean <= tolerance.mean:
            return errors
        each = [
            np.nan_to_num(np.abs(np.subtract(a, b)), nan=np.inf) for a, b in zip(ours, wanted, strict=True)
        ]
        worst = max(range(len(each)), key=lambda index: each[index].max())
        step = int((each[worst] >= min(tolerance.largest, each[worst].max())).argmax())
        position, token, entry = scored[worst][step]
        decode = self.processor.tokenizer.decode
        answered = position - len(results[worst].prompt_token_ids)
        where = f"token {answered} of the answer" if answered >= 0 else f"token {position} of the prompt"
        favourite = min(entry.values(), key=lambda listed: listed.rank).decoded_token
        wrong = (
            f"{where}, {decode([token])!r}: logprob {ours[worst][step]:.4f}, "
            f"expected {wanted[worst][step]:.4f}; the engine's likeliest token is {favourite!r}"
        )
        answer = decode(results[worst].outputs[0].token_ids[: max(0, answered)])
        raise CheckFailedError(
            f"{against}, logprobs are off by up to {errors.largest:.3g} and {errors.mean:.3g} on average; "
            f"the limits are {tolerance.largest:.3g} and {tolerance.mean:.3g}",
            replace(evidence_of(chats[worst]), answer=answer, wrong_token=wrong),
        )

    def _scored(self, chat: Chat, result: RequestOutput) -> list[tuple[int, int, Any]]:
        """Returns the position, the id and the logprobs entry of each token to compare.

        Those are the answer's tokens, preceded by the prompt's scored tokens if the result has prompt
        logprobs.
        """
        prompt = result.prompt_token_ids
        (output,) = result.outputs
        ids = prompt + output.token_ids
        entries = [*(result.prompt_logprobs or [None] * len(prompt)), *(output.logprobs or ())]
        positions = (
            self.prompts.scored_positions(self.prompts.request(chat)) if result.prompt_logprobs else []
        )
        return [(index, ids[index], entries[index]) for index in (*positions, *range(len(prompt), len(ids)))]


def evidence_of(chat: Chat) -> Evidence:
    """Returns a chat's text and pictures, for the report of a failed check."""
    parts = [part for message in chat for part in message["content"]]
    text = " ".join(part.get("text") or f"[{part['type'].removesuffix('_pil')}]" for part in parts)
    return Evidence(text, [x for part in parts for x in part.get("video") or [part.get("image_pil")] if x])
