"""This module holds the QA checks of an embedder's vectors and of a reranker's scores.

Each check returns a line with its measurements if it passes. It raises `CheckFailedError` to fail, and
`CannotRunError` to be skipped.
"""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from hpu_mm.inputs.processor import Processor
from hpu_mm.loading.checkpoint import MODULES
from hpu_mm.outputs import RequestOutput
from hpu_mm.qa import resources, synthetic
from hpu_mm.qa.answers import small_chunk
from hpu_mm.qa.card import QaCard
from hpu_mm.qa.golden import uses_fp8
from hpu_mm.qa.harness import Harness, evidence_of
from hpu_mm.qa.references.pooling import PoolingReference
from hpu_mm.qa.results import CannotRunError, CheckFailedError
from hpu_mm.qa.synthetic import Chat
from hpu_mm.qa.workload import QUERY, Prompts
from hpu_mm.utils.numbers import format_bytes

CHECKS = ("parity", "invariance", "shapes", "memory", "leaks")  # The other checks need generated text.

_FLOAT32_TOLERANCE = 1e-3
_NOISE_FACTOR = 4  # Two rounded results differ more from each other than one does from the exact result.
_UNSHARED_SETTINGS = ("hf_overrides", "chat_template", "default_chat_template_kwargs", "mm_processor_kwargs")


class Expected(NamedTuple):
    """These are the reference's results in float32, and the largest error that bfloat16 adds to them."""

    values: NDArray[np.float32]
    noise: float


def expected_for(card: QaCard, processor: Processor, prompts: Prompts) -> Expected | Exception | None:
    """Runs sentence-transformers on the card's prompts, if a check needs that. An exception is returned."""
    is_noisy = card.config.dtype != "float32" or uses_fp8(processor)
    if not ("parity" in card.checks or ("invariance" in card.checks and is_noisy)):
        return None
    try:
        _require_reference(processor, prompts)
        pooling = processor.resolved.pooling
        assert pooling
        reference = PoolingReference(processor.checkpoint.weight_files()[0].parent, pooling.task == "score")
        inputs = list(map(_pictures_and_text, prompts.mixed))
        if pooling.task == "score":
            results = partial(reference.scores, QUERY, inputs)
        else:  # The library normalizes before it applies `truncate_dim`, so it is asked to do so again.
            results = partial(reference.vectors, inputs, normalize_embeddings=pooling.use_activation)
        exact = results().reshape(len(inputs), -1)
        if processor.config.dtype == "float32":
            return Expected(exact, 0)
        reference.round_to_bfloat16()
        return Expected(exact, float(_errors(results().reshape(exact.shape), exact).max()))
    except Exception as error:
        return error


def check(name: str, harness: Harness, expected: Expected | Exception | None) -> str:
    """Runs the check `name` on a pooling model."""
    if name not in CHECKS:
        raise CannotRunError("this check needs a model that generates text")
    if name in ("parity", "invariance"):
        return (_parity if name == "parity" else _invariance)(harness, expected)
    return str(getattr(resources, name)(harness))


def _parity(harness: Harness, expected: Expected | Exception | None) -> str:
    """Checks the results for texts and pictures against those of sentence-transformers."""
    reference = _available(expected)
    chats = [_as_chat(_pictures_and_text(chat)) for chat in harness.prompts.mixed]
    results = harness.alone(list(map(harness.prompts.request, chats)))
    limit = _tolerance(harness, expected)
    error = _compare(chats, results, reference.values, limit, "against sentence-transformers")
    return f"{len(chats)} prompts are within {error:.3g} of sentence-transformers; the limit is {limit:.3g}"


def _invariance(harness: Harness, expected: Expected | Exception | None) -> str:
    """Checks that batching, chunked prefill and prefix caching leave each prompt's result unchanged.

    Two of the prompts have the same tokens but different media, which the prefix cache must tell apart.
    """
    limit = _tolerance(harness, expected)
    chats = [*harness.prompts.mixed, *map(harness.prompts.with_most_media, range(2))]
    requests = list(map(harness.prompts.request, chats))
    wanted = _values(harness.alone(requests))
    chunk = small_chunk(harness, max(len(request.token_ids) for request in requests))
    runs = {}
    with harness.scheduling(prefix_caching=False):
        runs["in one batch"] = harness.run(requests)
    with harness.scheduling(prefix_caching=False, max_num_batched_tokens=chunk):
        runs[f"in chunks of {chunk} tokens"] = harness.run(requests)
    with harness.scheduling(prefix_caching=True):
        runs["with the prefix cache"] = [harness.run([request])[0] for request in requests]
        runs["repeated from the prefix cache"] = harness.run(requests)
        cached = harness.engine.core.counters()["cached_tokens"]
    error = max(
        _compare(chats, x, wanted, limit, f"{how}, against each prompt alone") for how, x in runs.items()
    )
    tried = f"tried one batch, chunks of {chunk}, {cached} cached tokens"
    return f"{tried}; the results are within {error:.3g}, and the limit is {limit:.3g}"


def _require_reference(processor: Processor, prompts: Prompts) -> None:
    """Raises `CannotRunError` unless sentence-transformers can run the very model that the engine runs."""
    resolved, config = processor.resolved, processor.config
    if not find_spec("sentence_transformers") or (processor.family.inputs and not find_spec("torchvision")):
        needed = "sentence-transformers" + " and torchvision" * bool(processor.family.inputs)
        raise CannotRunError(f"the reference needs {needed}; install what is missing")
    lacks = {name: getattr(config, name) for name in _UNSHARED_SETTINGS} | {
        f"a model without {MODULES}": not processor.checkpoint.has(MODULES),
        "a LoRA adapter": resolved.merged_adapter or prompts.adapter,
        "quantization": resolved.stored_format or uses_fp8(processor),
        "random weights": config.load_format == "dummy",
    }
    if cause := next((name for name, is_given in lacks.items() if is_given), None):
        raise CannotRunError(f"the reference, sentence-transformers, is not run with {cause}")
    need, free = 5 * resolved.tensor_files().parameters, psutil.virtual_memory().available
    if need > free:
        raise CannotRunError(
            f"the reference needs about {format_bytes(need)} of host memory, and {format_bytes(free)} is free"
        )


def _available(expected: Expected | Exception | None) -> Expected:
    if isinstance(expected, Exception):
        raise expected
    assert expected
    return expected


def _tolerance(harness: Harness, expected: Expected | Exception | None) -> float:
    """Returns the largest allowed error, which is fixed in float32 and else follows the reference's noise."""
    if harness.engine.core.report.dtype == "float32" and not uses_fp8(harness.processor):
        return _FLOAT32_TOLERANCE
    return max(_NOISE_FACTOR * _available(expected).noise, _FLOAT32_TOLERANCE)


def _compare(
    chats: Sequence[Chat],
    results: Sequence[RequestOutput],
    wanted: NDArray[np.float32],
    limit: float,
    how: str,
) -> float:
    """Returns the largest error of the results, or fails the check with the prompt that has it."""
    errors = np.nan_to_num(_errors(_values(results), wanted), nan=np.inf)
    if (largest := float(errors.max())) > limit:
        raise CheckFailedError(
            f"{how}, a result is off by {largest:.3g}; the limit is {limit:.3g}",
            evidence_of(chats[int(errors.argmax())]),
        )
    return largest


def _errors(values: NDArray[np.float32], wanted: NDArray[np.float32]) -> Any:
    """Returns each row's distance from the wanted one, relative to the length of a vector."""
    lengths = np.linalg.norm(wanted, axis=1) if wanted.shape[1] > 1 else 1
    return np.linalg.norm(values - wanted, axis=1) / lengths


def _values(results: Sequence[RequestOutput]) -> NDArray[np.float32]:
    return np.array([result.outputs[0].pooled for result in results], np.float32)


def _pictures_and_text(chat: Chat) -> list[Any]:
    """Returns a chat's pictures and then its text, which is an input that sentence-transformers can take."""
    parts = chat[0]["content"]
    text = " ".join(part["text"] for part in parts if "text" in part)
    return [*(part["image_pil"] for part in parts if "image_pil" in part), text]


def _as_chat(parts: Sequence[Any]) -> Chat:
    return synthetic.user(
        *(x if isinstance(x, str) else {"type": "image_pil", "image_pil": x} for x in parts)
    )
