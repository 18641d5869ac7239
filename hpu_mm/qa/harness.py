"""One warm engine, and the ways in which checks drive it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from hpu_mm.engine.core import Engine
from hpu_mm.outputs import CompletionOutput, RequestOutput
from hpu_mm.qa.card import QaCard
from hpu_mm.qa.golden import Golden, LogprobErrors, uses_fp8
from hpu_mm.qa.results import CheckFailedError, Evidence
from hpu_mm.qa.synthetic import Chat
from hpu_mm.qa.workload import Prompts
from hpu_mm.request import ForcedTokens, Request
from hpu_mm.scheduler.scheduler import Scheduler

_FLOAT32 = LogprobErrors(1e-3, 1e-3)
_BFLOAT16_NOISE = LogprobErrors(0.25, 0.05)  # that of the small checkpoints, for when none was measured
_FP8_NOISE = LogprobErrors(1.5, 0.3)
_TIMES_THE_NOISE = LogprobErrors(
    4.0, 2.5
)  # two roundings differ more than one from the truth, and samples vary


def chosen_logprobs(output: CompletionOutput) -> list[float]:
    return [
        entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs or (), strict=True)
    ]


class Harness:
    def __init__(
        self,
        card: QaCard,
        engine: Engine,
        prompts: Prompts,
        golden: Golden | Exception | None,
    ) -> None:
        self.card = card
        self.frontend = engine.frontend
        self.engine = engine
        self.golden = golden
        self.prompts = prompts
        self.limits = engine.frontend.limits

    def tolerance(self, with_prompts: bool, times: LogprobErrors = _TIMES_THE_NOISE) -> LogprobErrors:
        noise = _FP8_NOISE if uses_fp8(self.frontend) else _BFLOAT16_NOISE
        if isinstance(self.golden, Golden):
            noise = self.golden.noise if with_prompts else self.golden.answer_noise
        derived = LogprobErrors(*(max(n * factor, 0.01) for n, factor in zip(noise, times, strict=True)))
        if self.engine.report.dtype == "float32" and not uses_fp8(self.frontend):
            derived = _FLOAT32
        given = self.card.thresholds.max_logprob_error, self.card.thresholds.mean_logprob_error
        return LogprobErrors(
            *(default if own is None else own for own, default in zip(given, derived, strict=True))
        )

    def forced(self, chat: Chat, token_ids: Sequence[int], **settings: Any) -> Request:
        """It decodes the given tokens, so that a near-tie cannot send two answers apart."""
        constraint = ForcedTokens(tuple(token_ids), self.frontend.spec.vocab_size)
        return replace(self.prompts.request(chat, **settings), constraint=constraint)

    def add(self, requests: Sequence[Request]) -> list[RequestOutput]:
        arrival_time = time.time()
        return [self.engine.add(request, arrival_time) for request in requests]

    def run(self, requests: Sequence[Request], preempt_every: int = 0) -> list[RequestOutput]:
        engine = self.engine
        steps = 0
        results = self.add(requests)
        while engine.has_work:
            engine.step()
            steps += 1
            if preempt_every and steps % preempt_every == 0:
                newest = next(reversed(engine.scheduler.running.values()), None)
                if newest and newest.is_decoding:  # as if the blocks had run out
                    engine.scheduler.preempt(newest)
        if failed := [output for r in results for output in r.outputs if output.finish_reason == "error"]:
            raise CheckFailedError(f"a request failed: {failed[0].stop_reason}")
        return results

    def alone(self, requests: Sequence[Request]) -> list[RequestOutput]:
        with self.scheduling(prefix_caching=False):
            return [self.run([request])[0] for request in requests]

    @contextmanager
    def scheduling(self, prefix_caching: bool, **smaller_limits: Any) -> Iterator[None]:
        """A scheduler with empty caches. Its steps fit the warm buckets, so nothing restarts."""
        usual = self.engine.scheduler
        bounds = replace(usual.bounds, limits=replace(self.limits, **smaller_limits))
        self.engine.scheduler = Scheduler(bounds, usual.buckets, prefix_caching)
        try:
            yield
        finally:
            self.engine.abort_all()
            self.engine.scheduler = usual
            usual.clear()

    def compare(
        self,
        chats: Sequence[Chat],
        results: Sequence[RequestOutput],
        wanted: Sequence[Sequence[float]],
        tolerance: LogprobErrors,
        against: str,
    ) -> LogprobErrors:
        scored = list(map(self._scored, chats, results))
        ours = [[entry[token].logprob for _, token, entry in listed] for listed in scored]
        errors = LogprobErrors.between(ours, wanted)
        if errors.largest <= tolerance.largest and errors.mean <= tolerance.mean:  # so that NaN fails
            return errors
        each = [
            np.nan_to_num(np.abs(np.subtract(a, b)), nan=np.inf) for a, b in zip(ours, wanted, strict=True)
        ]
        worst = max(range(len(each)), key=lambda index: each[index].max())
        step = int((each[worst] >= min(tolerance.largest, each[worst].max())).argmax())
        position, token, entry = scored[worst][step]
        decode = self.frontend.tokenizer.decode
        answered = position - len(results[worst].prompt_token_ids)
        where = f"token {answered} of the answer" if answered >= 0 else f"token {position} of the prompt"
        favourite = min(entry.values(), key=lambda listed: listed.rank).decoded_token
        wrong = (
            f"{where}, {decode([token])!r}: logprob {ours[worst][step]:.4f}, "
            f"expected {wanted[worst][step]:.4f}; the engine's likeliest is {favourite!r}"
        )
        answer = decode(results[worst].outputs[0].token_ids[: max(0, answered)])
        raise CheckFailedError(
            f"{against}, logprobs are off by up to {errors.largest:.3g} and {errors.mean:.3g} on average; "
            f"the limits are {tolerance.largest:.3g} and {tolerance.mean:.3g}",
            replace(evidence_of(chats[worst]), answer=answer, wrong_token=wrong),
        )

    def _scored(self, chat: Chat, result: RequestOutput) -> list[tuple[int, int, Any]]:
        """The position, token and logprobs of the answer's tokens, after the prompt's if it was scored."""
        prompt = result.prompt_token_ids
        (output,) = result.outputs
        ids = prompt + output.token_ids
        entries = [*(result.prompt_logprobs or [None] * len(prompt)), *(output.logprobs or ())]
        positions = (
            self.prompts.scored_positions(self.prompts.request(chat)) if result.prompt_logprobs else []
        )
        return [(index, ids[index], entries[index]) for index in (*positions, *range(len(prompt), len(ids)))]


def evidence_of(chat: Chat) -> Evidence:
    parts = [part for message in chat for part in message["content"]]
    text = " ".join(part.get("text") or f"[{part['type'].removesuffix('_pil')}]" for part in parts)
    return Evidence(text, [x for part in parts for x in part.get("video") or [part.get("image_pil")] if x])
