"""Logs a server's settings before its warm-up, and its memory plan afterwards."""

import logging

from hpu_mm.config import EngineConfig
from hpu_mm.engine.client import EngineClient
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
    logger.info("Limits: %s", report.bounds.limits)
    for name, size, note in memory_rows(report.memory, report.weights_bytes):
        logger.info("Memory: %-16s %10s  %s", name, size, note)
    if report.warmed:
        seconds = sum(entry.seconds for entry in report.warmed)
        logger.info("Warmed up %d buckets in %.0f s", len(report.warmed), seconds)
