"""This module computes, stores and reads a golden file: the reference's answers to a QA card's prompts.

The file also records how much the reference's logprobs change in bfloat16, which is the noise that sets the
tolerances. It can be recorded once, on another machine with enough host memory.
"""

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

from hpu_mm.errors import ConfigError
from hpu_mm.inputs.processor import Processor
from hpu_mm.loading.fingerprint import tensor_samples
from hpu_mm.qa.references import load_reference
from hpu_mm.qa.references.base import Generation, Reference
from hpu_mm.qa.results import CannotRunError, CheckFailedError
from hpu_mm.qa.synthetic import Chat
from hpu_mm.qa.workload import Prompts
from hpu_mm.utils import files
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.stored_files import Kind, require_known_format, require_replaceable
from hpu_mm.utils.versions import versions

FORMAT = 1  # This is the version of the golden file's format.


class LogprobErrors(NamedTuple):
    """This tuple holds the largest and the mean absolute difference between two sets of logprobs."""

    largest: float
    mean: float

    @classmethod
    def between(cls, ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> "LogprobErrors":
        """Compares two lists of logprob sequences token by token."""
        differences = np.abs(np.concatenate(ours) - np.concatenate(theirs))
        return cls(float(differences.max()), float(differences.mean()))


@dataclass(frozen=True)
class Golden:
    """A `Golden` holds the reference's float32 answers to a QA card's prompts, and their bfloat16 noise."""

    model: str  # `model` and `inputs` are hashes that tie the file to one model and one workload.
    inputs: str
    answers: list[Generation]  # Each answer's logprobs start with those of the prompt's scored tokens.
    noise: LogprobErrors  # This is the reference's error in bfloat16, over the prompts and the answers.
    # This is the same error over the answers alone. It is lower, because an answer's tokens are likely ones.
    answer_noise: LogprobErrors
    versions: dict[str, str]
    # With FP8, both noise fields include FP8's rounding, and this field holds the answers' logprobs in
    # bfloat16 without that rounding.
    before_fp8: list[list[float]] | None = None

    @classmethod
    def compute(cls, processor: Processor, prompts: Prompts, max_tokens: int) -> "Golden":
        """Runs the reference on the prompts in float32, and scores them again in bfloat16 to measure noise.

        It raises `CannotRunError` if the host has too little free memory for the reference.
        """
        # The reference takes about 5 bytes a parameter.
        need = 5 * processor.resolved.tensor_files().parameters
        free = psutil.virtual_memory().available
        if need > free:
            raise CannotRunError(
                f"the reference needs about {format_bytes(need)} of host memory, "
                f"and {format_bytes(free)} is free; record a golden file elsewhere with `hpu-mm qa --record`"
            )
        reference = load_reference(processor.resolved)
        chats = prompts.mixed
        answers = [reference.greedy(chat, max_tokens) for chat in chats]
        positions = [prompts.scored_positions(prompts.request(chat)) for chat in chats]
        logprobs = partial(_logprobs, reference)
        exact = map(logprobs, chats, answers, positions)
        answers = [answer._replace(logprobs=scored) for answer, scored in zip(answers, exact, strict=True)]
        with reference.in_bfloat16():
            rounded = list(map(logprobs, chats, answers, positions))
            before_fp8 = None
            if uses_fp8(processor):
                before_fp8 = [scored[-max_tokens:] for scored in rounded]
                _round_to_fp8(reference, processor)
                rounded = list(map(logprobs, chats, answers, positions))
        noise = LogprobErrors.between(rounded, [answer.logprobs for answer in answers])
        answer_noise = LogprobErrors.between(
            [x[-max_tokens:] for x in rounded], [a.logprobs[-max_tokens:] for a in answers]
        )
        return cls(
            *_fingerprints(processor, chats, max_tokens), answers, noise, answer_noise, versions(), before_fp8
        )

    @classmethod
    def read(cls, path: Path, processor: Processor, prompts: Prompts, max_tokens: int) -> "Golden":
        """Reads a golden file, and raises if it is damaged, too new, or for another model or other inputs."""
        again = "remove the file, and record it again with `hpu-mm qa --record`"
        text = files.read_text(path, "golden file")
        try:
            stored = json.loads(text)
            require_known_format(f"golden file {path}", stored["format"], FORMAT)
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
                raise ValueError("a stored number is not finite")
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise ConfigError(f"golden file {path} is damaged ({error}); {again}") from None
        model, inputs = _fingerprints(processor, prompts.mixed, max_tokens)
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


def uses_fp8(processor: Processor) -> bool:
    """Returns whether the model's weights or its KV cache are in FP8."""
    return processor.resolved.has_fp8_weights or processor.config.kv_cache_dtype == "fp8"


def _round_to_fp8(reference: Reference, processor: Processor) -> None:
    """Makes the reference round to FP8 in the same linear layers and caches as the engine does."""
    family = processor.family
    config = processor.config
    files = processor.resolved.tensor_files()
    stored = {family.current_name(name) for name in files.shapes if files.is_fp8(name)}

    def in_decoder(name: str) -> bool:
        return not re.search(family.tower_tensors, name) and name != family.head_tensor

    reference.round_to_fp8(
        lambda name: name in stored or (config.quantization == "fp8" and in_decoder(name)),
        lambda name: config.kv_cache_dtype == "fp8" and in_decoder(name),
    )


def _logprobs(reference: Reference, chat: Chat, answer: Generation, in_prompt: list[int]) -> list[float]:
    """Returns the reference's logprobs of the prompt tokens at `in_prompt`, and then of the answer."""
    ids = answer.prompt_ids + answer.token_ids
    scores = reference.score(chat, answer.token_ids, with_prompt=True).float().log_softmax(-1)
    scored = [*in_prompt, *range(len(answer.prompt_ids), len(ids))]
    return [
        float(scores[index - 1, min(ids[index], scores.shape[1] - 1)]) for index in scored if index < len(ids)
    ]


def require_same_model(path: Path, processor: Processor) -> None:
    """Raises `ConfigError` if recording would overwrite anything but this model's golden file."""
    require_replaceable(path, Kind.GOLDEN)
    stored = re.search(r'"model": "(\w+)"', files.read_text(path, "golden file")) if path.is_file() else None
    if stored and stored[1] != _model_fingerprint(processor):
        raise ConfigError(
            f"golden file {path} was recorded for another model; "
            "remove the file, or set `golden` in the QA card to another path"
        )


def _model_fingerprint(processor: Processor) -> str:
    """Returns a hash of the config and of the first bytes of every tensor, including a merged adapter's."""
    model = hashlib.sha256(json.dumps(processor.checkpoint.read_json("config.json"), sort_keys=True).encode())
    paths = processor.checkpoint.weight_files()
    if adapter := processor.resolved.merged_adapter:
        paths.append(adapter.weights_file)
        model.update(repr([update.scaling for update in adapter.updates.values()]).encode())
    for path in paths:
        for sample in tensor_samples(path):
            model.update(sample)
    return model.hexdigest()


def _fingerprints(processor: Processor, chats: list[Chat], max_tokens: int) -> tuple[str, str]:
    """Returns the hash of the model, and the hash of the prompts and of the settings that affect answers."""
    config = processor.config
    fp8 = [config.quantization, config.kv_cache_dtype] if uses_fp8(processor) else []
    inputs = json.dumps(
        [chats, max_tokens, config.mm_processor_kwargs, *fp8], sort_keys=True, default=_media_fingerprint
    )
    return _model_fingerprint(processor), hashlib.sha256(inputs.encode()).hexdigest()


def _media_fingerprint(medium: Any) -> list[Any]:
    """Returns the size and the hash of an image or of audio samples, in a form that JSON can hold."""
    return [
        medium.size if isinstance(medium, Image) else len(medium),
        hashlib.sha256(medium.tobytes()).hexdigest(),
    ]
