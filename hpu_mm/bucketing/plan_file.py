"""Reads a bucket plan from a JSON file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.defaults import default_plan
from hpu_mm.bucketing.plan import AXES, BucketPlan, Phase, Shape
from hpu_mm.checks import brief, is_integer
from hpu_mm.errors import ConfigError

FORMAT = 1
_REQUIRED = (Phase.PREFILL, Phase.DECODE)
_OPTIONAL = (Phase.ENCODER, Phase.CROSS_PREFILL, Phase.CROSS_DECODE)


@dataclass(frozen=True)
class PlanFile:
    path: str
    shapes: dict[Phase, list[Shape]]

    @classmethod
    def read(cls, path: str) -> "PlanFile":
        try:
            content = json.loads(Path(path).expanduser().read_bytes())
        except OSError as error:
            raise ConfigError(f"bucket plan {path} cannot be read: {error.strerror}") from error
        except ValueError as error:
            raise ConfigError(f"bucket plan {path} is not valid JSON: {error}") from error
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise ConfigError(
                f"bucket plan {path} has format {version}; upgrade hpu-mm, which reads {FORMAT}"
            )
        if version != FORMAT:
            raise ConfigError(f'bucket plan {path} must be a JSON object with "format": {FORMAT}')
        phases = [*_REQUIRED, *(phase for phase in _OPTIONAL if content.get(phase.value))]
        return cls(path, {phase: _shapes(path, phase, content.get(phase.value)) for phase in phases})

    def plan(self, bounds: StepBounds) -> BucketPlan:
        """The file's buckets, cut to the limits. A phase that it leaves out gets the default ones."""
        shapes = default_plan(bounds).shapes
        for phase, listed in self.shapes.items():
            if shapes[phase]:  # or else the model has no such phase
                shapes[phase] = [_within_limits(phase, shape, bounds) for shape in listed]
        return BucketPlan(shapes)

    def require_coverage(self, bounds: StepBounds) -> None:
        if step := bounds.uncovered_step(self.plan(bounds)):
            raise ConfigError(
                f"bucket plan {self.path} has no bucket for the step {step}; add {list(step.shape)} "
                f'to its "{step.phase.value}" list, or lower the limits'
            )


def _shapes(path: str, phase: Phase, listed: Any) -> list[Shape]:
    axes = AXES[phase]
    form = f"[{', '.join(axes)}]"
    if not isinstance(listed, list) or not listed:
        raise ConfigError(f'bucket plan {path}: "{phase.value}" must be a list of {form}')
    lowest = [0 if axis == "context_blocks" else 1 for axis in axes]
    shapes = [entry if isinstance(entry, list) else [entry] for entry in listed]
    for shape in shapes:
        if len(shape) != len(axes) or not all(
            is_integer(size) and size >= low for size, low in zip(shape, lowest, strict=True)
        ):
            raise ConfigError(
                f'bucket plan {path}: {brief(shape)} in "{phase.value}" must be {form}, '
                f"in whole numbers of at least {lowest}"
            )
    return [tuple(shape) for shape in shapes]


def _within_limits(phase: Phase, shape: Shape, bounds: StepBounds) -> Shape:
    """Room that no step can use would only be padding."""
    limits = bounds.limits
    if phase is Phase.ENCODER:
        return (min(shape[0], bounds.piece_tiles),)
    if phase is Phase.PREFILL:
        batch = min(shape[0], shape[1], limits.max_num_prefill_seqs)
        tokens = min(shape[1], limits.max_num_batched_tokens, batch * limits.max_model_len)
        return batch, tokens, min(shape[2], batch * bounds.context_pages)
    if phase is Phase.CROSS_PREFILL:
        most_tiles = limits.max_num_prefill_seqs * bounds.cross_tiles_per_sequence
        return min(shape[0], limits.max_num_batched_tokens), min(shape[1], most_tiles)
    per_row = bounds.pages_per_sequence if phase is Phase.DECODE else bounds.cross_tiles_per_sequence
    batch = min(shape[0], limits.max_num_seqs)
    return batch, min(shape[1], batch * per_row)
