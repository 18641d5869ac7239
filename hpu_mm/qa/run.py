"""This module runs a QA card, or records its golden file.

Any error while running a card becomes a failed check, so that one card cannot stop the others.
"""

import gc
import json
import logging
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_mm import env
from hpu_mm.config import flag_name
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import ConfigError, DoesNotFitError, EngineError, HpuMmError
from hpu_mm.lora.request import LoRARequest
from hpu_mm.qa.card import CHECKS, QaCard, read_card
from hpu_mm.qa.labels.accuracy import Accuracy
from hpu_mm.qa.labels.dataset import read_labels
from hpu_mm.qa.results import CannotRunError, CardResult, CheckFailedError, CheckResult

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor
    from hpu_mm.qa.golden import Golden

logger = logging.getLogger(__name__)


def run_card(path: str | Path, checks: Sequence[str] | None = None, **overrides: Any) -> CardResult:
    """Starts the engine that the QA card at `path` describes, runs its checks, and returns their results.

    `checks` replaces the card's list of checks, and `overrides` are engine settings that win over the card's.
    Only an unknown name in `checks` raises. Any other error, even an invalid card, becomes a failed check.
    """
    if unknown := [name for name in checks or () if name not in CHECKS]:
        raise ConfigError(f"there is no check {unknown[0]}; the checks are {', '.join(CHECKS)}")
    result = CardResult(str(path))
    card = None
    try:
        card = read_card(path, overrides)
        card = replace(
            card, checks=tuple(checks or card.checks), lists_checks=card.lists_checks or bool(checks)
        )
        result.model = card.config.model
        result.notices = card.notices
        _run(card, result)
    except Exception as error:
        result.is_bad_input = isinstance(error, HpuMmError) and not isinstance(error, DoesNotFitError)
        result.checks.append(CheckResult("start-up" if card else "card", "failed", _cause(error)))
        result.checks += [
            CheckResult(name, "skipped", "the engine did not start") for name in (card.checks if card else ())
        ]
    gc.collect()  # This frees the device's memory for the next QA card.
    for check in result.checks:
        check.repeat = _command(path, check.name.partition(" ")[0], overrides)
    return result


def record_golden(path: str | Path, **overrides: Any) -> Path:
    """Runs only the reference, on the CPU, and writes the QA card's golden file, whose path it returns.

    Each of the card's LoRA adapters gets a golden file of its own.
    """
    card = read_card(path, overrides)
    processors = {card.golden_of(adapter): _merged(card, adapter) for adapter in (None, *card.adapters)}
    from hpu_mm.qa.golden import Golden, require_same_model
    from hpu_mm.qa.workload import Prompts

    for golden, processor in processors.items():
        if processor.resolved.pooling:
            raise ConfigError("an embedder or a reranker has no golden file; run the card without --record")
        require_same_model(golden, processor)
    try:
        for golden, processor in processors.items():
            Golden.compute(processor, Prompts(processor, card.workload), card.workload.max_tokens).write(
                golden
            )
    except CannotRunError as error:
        raise DoesNotFitError(str(error)) from None
    return card.golden


def _merged(card: QaCard, adapter: LoRARequest | None) -> "Processor":
    """Returns a CPU `Processor` for the model that the reference runs: the base, with `adapter` merged in."""
    if adapter and card.config.adapter_to_merge:
        raise ConfigError("the reference takes one adapter at a time; leave out merge_lora or lora_modules")
    changes: dict[str, Any] = {"merge_lora": adapter.lora_path} if adapter else {}
    return EngineBuilder(replace(card.config, device="cpu", **changes)).processor


def _run(card: QaCard, result: CardResult) -> None:
    """Gets the golden answers, starts the engine, and adds each check's outcome to `result`.

    The checks run on the base model, and then again with each LoRA adapter.
    """
    dataset = card.dataset if "accuracy" in card.checks else None
    labels, notices = read_labels(dataset) if dataset else ([], [])
    result.notices += notices
    builder = EngineBuilder(card.config)
    # These modules import torch, which must not be imported before the device is set up.
    from hpu_mm.qa import answers, pooled, rank_hooks, resources
    from hpu_mm.qa.golden import uses_fp8
    from hpu_mm.qa.harness import Harness
    from hpu_mm.qa.labels.measure import Questions
    from hpu_mm.qa.workload import Prompts

    processor = builder.processor
    # FP8 may be declared only in the checkpoint, where reading the card could not see it.
    if uses_fp8(processor) and not (card.lists_checks or card.dataset):
        card = replace(card, checks=tuple(name for name in CHECKS if name in (*card.checks, "fp8")))
    pools = processor.resolved.pooling is not None
    if dataset:
        processor.require_generation()
    elif pools and not card.lists_checks:  # A check with a threshold stays, and is reported as skipped.
        card = replace(card, checks=tuple(name for name in card.checks if name not in ("images", "fp8")))
    questions = Questions(processor, dataset, labels) if dataset else None
    subjects = []
    # The reference runs first, while the engine has not yet taken the host's memory.
    for adapter in (None, *card.adapters):
        prompts = Prompts(processor, card.workload, processor.adapters.get(adapter))
        golden = None if pools else _golden(card, adapter, processor)
        expected = pooled.expected_for(card, processor, prompts) if pools else None
        subjects.append((adapter, prompts, golden, expected))

    engine = builder.build()
    with closing(engine):
        result.device = f"{engine.core.report.device}, {engine.core.report.dtype}"
        result.limits = f"{processor.limits}, tensor_parallel_size {card.config.tensor_parallel_size}"
        result.facts = engine.core.executor.call(rank_hooks.device_facts)
        for adapter, prompts, golden, expected in subjects:
            suffix = f" ({adapter.lora_name})" if adapter else ""
            harness = Harness(card, engine, prompts, golden)
            for name in card.checks:
                logger.info("Checking %s%s", name, suffix)
                check: Callable[[], str | Accuracy]
                if name == "accuracy" and questions:
                    check = partial(questions.measure, engine, adapter, card.thresholds.accuracy)
                elif pools:
                    check = partial(pooled.check, name, harness, expected)
                else:
                    check = partial(getattr(answers, name, None) or getattr(resources, name), harness)
                result.checks.append(_check(name + suffix, check))
                engine.abort_all()


def _golden(card: QaCard, adapter: LoRARequest | None, processor: "Processor") -> "Golden | Exception | None":
    """Returns the reference's answers, from the golden file, or computed now if there is none.

    An exception is returned and not raised. The result is None if no check needs the answers.
    """
    from hpu_mm.qa.golden import Golden, uses_fp8
    from hpu_mm.qa.workload import Prompts

    # In bfloat16 or FP8, the invariance check takes its tolerance from the reference's noise.
    is_noisy = card.config.dtype != "float32" or uses_fp8(processor)
    if not ({"parity", "fp8"} & set(card.checks) or ("invariance" in card.checks and is_noisy)):
        return None
    processor = _merged(card, adapter) if adapter else processor
    path = card.golden_of(adapter)
    inputs = processor, Prompts(processor, card.workload), card.workload.max_tokens
    try:
        return Golden.read(path, *inputs) if path.exists() else Golden.compute(*inputs)
    except Exception as error:
        return error


def _check(name: str, run: Callable[[], str | Accuracy]) -> CheckResult:
    """Runs one check, and returns its outcome and duration. No error of the check escapes."""
    started = time.perf_counter()
    try:
        if isinstance(found := run(), Accuracy):
            result = CheckResult(name, "passed" if found.passes else "failed", found.summary, labels=found)
        else:
            result = CheckResult(name, "passed", found)
    except CannotRunError as error:
        result = CheckResult(name, "skipped", str(error))
    except Exception as error:
        result = CheckResult(name, "failed", _cause(error), getattr(error, "evidence", None))
    result.seconds = time.perf_counter() - started
    return result


def _cause(error: Exception) -> str:
    """Returns an error's message for a report, and logs the traceback if the error is unexpected."""
    if isinstance(error, HpuMmError | EngineError | CheckFailedError):
        return str(error)
    logger.error("A QA run raised an unexpected error", exc_info=error)
    return f"{type(error).__name__}: {error}"


def _command(path: str | Path, check: str, overrides: Mapping[str, Any]) -> str:
    """Returns the shell command that repeats one check with the same overrides and the same Gaudi mode."""
    words = ["hpu-mm", "qa", str(path), *([f"--checks={check}"] if check in CHECKS else [])]
    for name, value in overrides.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += (f"{flag_name(name)}={item}" for item in value)
        else:
            words.append(f"{flag_name(name)}={json.dumps(value) if isinstance(value, dict) else value}")
    mode = env.lazy_mode()
    return (f"PT_HPU_LAZY_MODE={shlex.quote(mode)} " if mode else "") + shlex.join(words)
