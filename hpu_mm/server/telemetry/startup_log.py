"""Logs a server's settings before its warm-up, and its memory plan afterwards."""

import logging

from hpu_mm.config import EngineConfig
from hpu_mm.engine.client import EngineClient
from hpu_mm.loading.pooling import Pooling
from hpu_mm.utils.validation import options_of
from hpu_mm.utils.versions import versions
from hpu_mm.worker.memory_report import memory_rows

logger = logging.getLogger(__name__)

_MAX_VALUE_CHARS = 200


def log_settings(config: EngineConfig) -> None:
    """Logs the installed versions, and each setting that differs from its default."""
    logger.info("Versions: %s", ", ".join(f"{name} {version}" for name, version in versions().items()))
    changed = [
        f"{name}={str(value)[:_MAX_VALUE_CHARS]}"
        for name, option in options_of(config).items()
        if (value := getattr(config, name)) != option.default
    ]
    logger.info("Starting %s with %s", config.model, ", ".join(changed))


def log_startup_report(engine: EngineClient) -> None:
    """Logs the limits, how the device's memory is divided, and how long warm-up took."""
    if not (report := engine.report):
        return
    if pooling := engine.processor.resolved.pooling:
        logger.info("%s", _describe(pooling))
    if len(engine.engines) > 1:
        logger.info(
            "All %d engines are warm; the limits and the memory below are each one's", len(engine.engines)
        )
    logger.info("Limits: %s", report.bounds.limits)
    for name, size, note in memory_rows(report.memory, report.weights_bytes):
        logger.info("Memory: %-16s %10s  %s", name, size, note)
    if report.warmed:
        seconds = sum(entry.seconds for entry in report.warmed)
        logger.info("Warmed up %d buckets in %.0f s", len(report.warmed), seconds)


def _describe(pooling: Pooling) -> str:
    """Says which routes a pooling model answers, and what its results are by default."""
    if pooling.task == "score":
        scale = (
            "from 0 to 1" if pooling.use_activation else "in logits; use_activation scales them from 0 to 1"
        )
        return f"This reranker answers /v1/rerank and /v1/score, with scores {scale}"
    size = pooling.truncate_dim or pooling.width
    prompts = ", ".join(pooling.format.prompts) or "none"
    return (
        f"This embedder answers /v1/embeddings, with vectors of {size} values; its named prompts: {prompts}"
    )
