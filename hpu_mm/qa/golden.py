"""The reference's answers, and its own noise in bfloat16. They can be recorded once, on another machine."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from PIL.Image import Image

from hpu_mm.engine.frontend import Frontend
from hpu_mm.errors import ConfigError
from hpu_mm.loading.fingerprint import tensor_samples
from hpu_mm.qa.references import load_reference
from hpu_mm.qa.references.base import Generation, Reference
from hpu_mm.qa.results import CannotRunError, CheckFailedError
from hpu_mm.qa.synthetic import Chat
from hpu_mm.qa.workload import Prompts
from hpu_mm.utils import files
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.stored_files import Kind, require_replaceable
from hpu_mm.utils.versions import versions

FORMAT = 1


class LogprobErrors(NamedTuple):
    """Absolute differences of logprobs."""

    largest: float
    mean: float

    @classmethod
    def between(cls, ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> "LogprobErrors":
        differences = np.abs(np.concatenate(ours) - np.concatenate(theirs))
        return cls(float(differences.max()), float(differences.mean()))


@dataclass(frozen=True)
class Golden:
    model: str  # fingerprints
    inputs: str
    answers: list[Generation]  # with the logprobs of the prompt's scored tokens before the answer's
    noise: LogprobErrors
    answer_noise: LogprobErrors  # lower, since an answer's tokens are likely ones
    versions: dict[str, str]
    # With FP8, both noises include its rounding. These are the answers' logprobs in bfloat16 without it.
    before_fp8: list[list[float]] | None = None

    @classmethod
    def compute(cls, frontend: Frontend, prompts: Prompts, max_tokens: int) -> "Golden":
        need = 5 * frontend.resolved.tensor_files().parameters
        free = psutil.virtual_memory().available
        if need > free:
            raise CannotRunError(
                f"the reference needs about {format_bytes(need)} of host memory, "
                f"and {format_bytes(free)} is free; record a golden file elsewhere with `hpu-mm qa --record`"
            )
        reference = load_reference(frontend.resolved)
        chats = prompts.mixed
        answers = [reference.greedy(chat, max_tokens) for chat in chats]
        positions = [prompts.scored_positions(prompts.request(chat)) for chat in chats]
        logprobs = partial(_logprobs, reference)
        exact = map(logprobs, chats, answers, positions)
        answers = [answer._replace(logprobs=own) for answer, own in zip(answers, exact, strict=True)]
        with reference.in_bfloat16():
            rounded = list(map(logprobs, chats, answers, positions))
            before_fp8 = None
            if uses_fp8(frontend):
                before_fp8 = [own[-max_tokens:] for own in rounded]
                _round_to_fp8(reference, frontend)
                rounded = list(map(logprobs, chats, answers, positions))
        noise = LogprobErrors.between(rounded, [answer.logprobs for answer in answers])
        of_answers = LogprobErrors.between(
            [x[-max_tokens:] for x in rounded], [a.logprobs[-max_tokens:] for a in answers]
        )
        return cls(
            *_fingerprints(frontend, chats, max_tokens), answers, noise, of_answers, versions(), before_fp8
        )

    @classmethod
    def read(cls, path: Path, frontend: Frontend, prompts: Prompts, max_tokens: int) -> "Golden":
        again = "remove it, and record it again with `hpu-mm qa --record`"
        text = files.read_text(path, "golden file")
        try:
            stored = json.loads(text)
            newer = stored["format"] > FORMAT
            if not newer:
                answers = [Generation(**answer) for answer in stored["answers"]]
                noises = LogprobErrors(**stored["noise"]), LogprobErrors(**stored["answer_noise"])
                golden = cls(
                    stored["model"],
                    stored["inputs"],
                    answers,
                    *noises,
                    stored["versions"],
                    stored.get("before_fp8"),
                )
                if not np.isfinite(np.concatenate([*noises, *(a.logprobs for a in answers)])).all():
                    raise ValueError("a figure is not finite")
        except (ValueError, TypeError, KeyError) as error:
            raise ConfigError(f"golden file {path} is damaged ({error}); {again}") from None
        if newer:
            raise ConfigError(f"golden file {path} has format {stored['format']}; upgrade hpu-mm")
        model, inputs = _fingerprints(frontend, prompts.mixed, max_tokens)
        if (golden.model, golden.inputs) != (model, inputs):
            other = "another model" if golden.model != model else "other inputs or FP8 settings"
            raise CheckFailedError(f"golden file {path} was recorded for {other}; {again}")
        return golden

    def write(self, path: Path) -> None:
        parts = {
            "answers": [answer._asdict() for answer in self.answers],
            "noise": self.noise._asdict(),
            "answer_noise": self.answer_noise._asdict(),
        }
        files.write_text(path, json.dumps({"format": FORMAT, **asdict(self), **parts}) + "\n")


def uses_fp8(frontend: Frontend) -> bool:
    return frontend.resolved.has_fp8_weights or frontend.config.kv_cache_dtype == "fp8"


def _round_to_fp8(reference: Reference, frontend: Frontend) -> None:
    family = frontend.family
    config = frontend.config
    files = frontend.resolved.tensor_files()
    stored = {family.current_name(name) for name in files.shapes if files.is_fp8(name)}

    def in_decoder(name: str) -> bool:
        return not re.search(family.tower_tensors, name) and name != family.head_tensor

    reference.round_to_fp8(
        lambda name: name in stored or (config.quantization == "fp8" and in_decoder(name)),
        lambda name: config.kv_cache_dtype == "fp8" and in_decoder(name),
    )


def _logprobs(reference: Reference, chat: Chat, answer: Generation, in_prompt: list[int]) -> list[float]:
    """Of those tokens of the prompt, and then of the answer's."""
    ids = answer.prompt_ids + answer.token_ids
    scores = reference.score(chat, answer.token_ids, with_prompt=True).float().log_softmax(-1)
    scored = [*in_prompt, *range(len(answer.prompt_ids), len(ids))]
    return [
        float(scores[index - 1, min(ids[index], scores.shape[1] - 1)]) for index in scored if index < len(ids)
    ]


def require_same_model(path: Path, frontend: Frontend) -> None:
    """Refuses to record over a file of another kind, or over another model's golden file."""
    require_replaceable(path, Kind.GOLDEN)
    stored = re.search(r'"model": "(\w+)"', files.read_text(path, "golden file")) if path.is_file() else None
    if stored and stored[1] != _model_fingerprint(frontend):
        raise ConfigError(
            f"golden file {path} was recorded for another model; remove it, or give the card another golden"
        )


def _model_fingerprint(frontend: Frontend) -> str:
    """Hashes the config, and the first bytes of every tensor."""
    model = hashlib.sha256(json.dumps(frontend.checkpoint.read_json("config.json"), sort_keys=True).encode())
    paths = frontend.checkpoint.weight_files()
    if adapter := frontend.resolved.merged_adapter:
        paths.append(adapter.weights_file)
        model.update(repr([update.scaling for update in adapter.updates.values()]).encode())
    for path in paths:
        for sample in tensor_samples(path):
            model.update(sample)
    return model.hexdigest()


def _fingerprints(frontend: Frontend, chats: list[Chat], max_tokens: int) -> tuple[str, str]:
    """Returns the hash of the model, and that of its inputs."""
    config = frontend.config
    fp8 = [config.quantization, config.kv_cache_dtype] if uses_fp8(frontend) else []
    inputs = json.dumps(
        [chats, max_tokens, config.mm_processor_kwargs, *fp8], sort_keys=True, default=_content
    )
    return _model_fingerprint(frontend), hashlib.sha256(inputs.encode()).hexdigest()


def _content(medium: Any) -> list[Any]:
    return [
        medium.size if isinstance(medium, Image) else len(medium),
        hashlib.sha256(medium.tobytes()).hexdigest(),
    ]
