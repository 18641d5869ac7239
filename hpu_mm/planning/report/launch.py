"""Writes the command that starts a proposal's replicas, and says whether that command needs Ray."""

import json
import shlex
from dataclasses import replace
from typing import Any

from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.planning.proposal import Proposal
from hpu_mm.utils.numbers import cdiv
from hpu_mm.utils.validation import options_of

_CARDS_PER_HOST = 8  # Intel's servers for both Gaudi 2 and Gaudi 3 have this many cards.
_RAY_SETUP = "Install hpu-mm with the extra [ray] on every host, and join the hosts with ray start."


def launch_fields(proposal: Proposal) -> dict[str, Any]:
    """Returns the JSON output's fields on how to start the replicas."""
    return {
        "replicas": proposal.replicas,
        "command": _command(proposal),
        "needs_ray": bool(_why_ray(proposal)),
    }


def launch_lines(proposal: Proposal) -> list[str]:
    """Returns the launch command, after a sentence on Ray if the command needs it."""
    reason = _why_ray(proposal)
    notes = [f"This command needs Ray, because {reason}. {_RAY_SETUP}"] if reason else []
    return [*notes, _command(proposal)]


def _why_ray(proposal: Proposal) -> str | None:
    config = proposal.estimate.resolved.config
    ranks = config.tensor_parallel_size
    if (cards := proposal.replicas * ranks) > _CARDS_PER_HOST:
        is_whole = ranks <= _CARDS_PER_HOST  # A replica that fits on one host is never split between two.
        hosts = (
            cdiv(proposal.replicas, _CARDS_PER_HOST // ranks) if is_whole else cdiv(cards, _CARDS_PER_HOST)
        )
        return f"its {cards:,} cards take {hosts:,} hosts of {_CARDS_PER_HOST} cards"
    return "--distributed-executor-backend is ray" if config.distributed_executor_backend == "ray" else None


def _command(proposal: Proposal) -> str:
    """Returns `hpu-mm serve` for one host or one replica, and else Ray Serve's command."""
    resolved = proposal.estimate.resolved
    config = resolved.config
    # Buckets that the user gave, and that the planner kept, stay where they are.
    if proposal.question.plan_file and (proposal.has_fitted_buckets or not resolved.given_buckets):
        config = replace(config, bucket_plan=proposal.question.plan_file)
    if config.tensor_parallel_size > _CARDS_PER_HOST:
        config = replace(config, distributed_executor_backend="ray")
    if proposal.replicas > 1 and _why_ray(proposal):
        settings = {"model": config.model, "replicas": proposal.replicas, **_changed_settings(config)}
        return shlex.join(
            ["serve", "run", "hpu_mm.server.replicas:application", *(f"{k}={v}" for k, v in settings.items())]
        )
    config = replace(config, data_parallel_size=proposal.replicas)
    words = ["hpu-mm", "serve", config.model]
    for name, text in _changed_settings(config).items():
        value = getattr(config, name)
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        else:
            words += [flag_name(name), *(value if isinstance(value, list) else [text])]
    return shlex.join(words)


def _changed_settings(config: EngineConfig) -> dict[str, str]:
    """Returns the text of each setting that differs from its default."""
    return {
        name: json.dumps(value, separators=(",", ":"))
        if isinstance(value, dict | list | bool)
        else str(value)
        for name, option in options_of(config).items()
        if (value := getattr(config, name)) != option.default
    }
