"""This module reads the bucket variables and bucket files of vLLM's Gaudi ports.

No setting is silently ignored: each takes effect, gets a warning, or is refused with an error that names it.
"""

import ast
import itertools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, Phase, Shape
from hpu_mm.bucketing.defaults import default_buckets, ladder
from hpu_mm.bucketing.given import GivenBuckets
from hpu_mm.errors import ConfigError
from hpu_mm.utils.validation import brief, is_integer

logger = logging.getLogger(__name__)

FILE_VARIABLE = "VLLM_BUCKETING_FROM_FILE"
_MAX_BUCKETS = 2048  # At a second of warm-up for each bucket, a larger number is surely a mistake.
_AXIS = re.compile(r"VLLM_(PROMPT_(?:BS|SEQ|QUERY|CTX)|DECODE_(?:BS|BLOCK))_BUCKET_(MIN|STEP|MAX)")
_INSTEAD = "unset the variable, and fit buckets with `hpu-mm plan --trace` if the defaults pad too much"


def parse_variables(variables: Mapping[str, str]) -> GivenBuckets | None:
    """Returns the buckets that vLLM's environment variables describe, or None if they change nothing.

    Raises `ConfigError` for a variable that hpu-mm does not support, or for an invalid value.
    """
    axes: dict[str, dict[str, int]] = {}
    linear = False
    # Reverse order reads QUERY after its older spelling SEQ, so that QUERY wins.
    for name, value in sorted(variables.items(), reverse=True):
        if match := _AXIS.fullmatch(name):
            lowest = 0 if match[1] == "PROMPT_CTX" and match[2] != "STEP" else 1
            if not value.isdecimal() or int(value) < lowest:
                raise ConfigError(f"{name} must be a whole number of at least {lowest}, not {brief(value)}")
            axes.setdefault(match[1].replace("SEQ", "QUERY"), {})[match[2]] = int(value)
            if match[1] == "PROMPT_BS" and match[2] != "MAX":
                logger.warning("%s has no effect: prompts are packed, so their number is never padded", name)
        elif (name, value.lower()) in _STRATEGIES:
            linear |= _STRATEGIES[name, value.lower()]
        else:
            raise ConfigError(f"hpu-mm does not support {name}={value}; {_INSTEAD}")
    return _LinearPlan(" with ".join(variables), axes=axes, linear=linear) if axes or linear else None


# This maps each accepted variable and value to whether it selects linear bucketing.
_STRATEGIES = {
    ("VLLM_BUCKETING_STRATEGY", "exp"): False,
    ("VLLM_BUCKETING_STRATEGY", "lin"): True,
    **{("VLLM_EXPONENTIAL_BUCKETING", value): False for value in ("true", "1")},
    **{("VLLM_EXPONENTIAL_BUCKETING", value): True for value in ("false", "0")},
}


@dataclass(frozen=True)
class _LinearPlan(GivenBuckets):
    """A linear plan is the product of axes that vLLM's MIN, STEP and MAX variables describe.

    An axis that no variable names keeps the default plan's sizes, unless the linear strategy is selected.
    """

    axes: dict[str, dict[str, int]] = field(default_factory=dict)
    linear: bool = False

    def _listed(self, bounds: StepBounds) -> dict[Phase, list[Shape]]:
        limits = bounds.limits
        defaults = default_buckets(bounds).shapes
        listed = {}
        size = limits.block_size
        rows = limits.max_num_seqs
        if self.linear or any(name.startswith("PROMPT") for name in self.axes):
            _, tokens, contexts = zip(*defaults[Phase.PREFILL], strict=True)
            listed[Phase.PREFILL] = self._product(
                [self.axes.get("PROMPT_BS", {}).get("MAX", limits.max_num_prefill_seqs)],
                self._sizes("PROMPT_QUERY", size, size, limits.max_num_batched_tokens, tokens),
                self._sizes("PROMPT_CTX", 0, 2, bounds.context_blocks, contexts),
            )
        if defaults[Phase.DECODE] and (self.linear or any(name.startswith("DECODE") for name in self.axes)):
            batches, blocks = zip(*defaults[Phase.DECODE], strict=True)
            listed[Phase.DECODE] = self._product(
                self._sizes("DECODE_BS", 1, 2, rows, batches),
                self._sizes("DECODE_BLOCK", size, size, bounds.max_decode_blocks(rows), blocks),
            )
        return listed

    def _sizes(self, name: str, low: int, step: int, max_size: int, default: Sequence[int]) -> list[int]:
        """Returns the sizes of one axis: MIN, doublings up to STEP, every multiple of STEP, and MAX.

        vLLM compiles a step beyond MAX while it serves. To avoid that, the sizes here go on doubling from MAX
        up to the engine's limit, `max_size`.
        """
        if name not in self.axes and not self.linear:
            return sorted(set(default))
        given = self.axes.get(name, {})
        low = given.get("MIN", low)
        step = given.get("STEP", step)
        high = min(given.get("MAX", max_size), max_size)
        ramp = (low << doublings for doublings in range(step.bit_length()) if low << doublings < step)
        below = {size for size in (low, *ramp, *range(step, high, step)) if low <= size < high}
        return sorted({*below, high, *ladder(max(high, 1), max_size)} if max_size else {0})

    def _product(self, *axes: list[int]) -> list[Shape]:
        _require_few(math.prod(map(len, axes)), self.origin)
        return list(itertools.product(*axes))


class _BucketFile(GivenBuckets):
    """A `_BucketFile` holds the buckets of a vLLM bucket file, and gives advice in that file's syntax."""

    def _remedy(self, step: Bucket) -> str:
        batch, *_, blocks = step.shape
        return f"add the line ({batch}, {step.shape[1] if step.phase is Phase.PREFILL else 1}, {blocks})"


def is_bucket_file(text: str) -> bool:
    """Returns whether the text is a vLLM bucket file, which starts with a tuple after any comments."""
    return bool(re.match(r"\s*(#.*\n\s*)*\(", text))


def parse_bucket_file(text: str, origin: str) -> GivenBuckets:
    """Parses a vLLM bucket file, whose lines are (batch, query, blocks). A query of 1 means decode.

    vLLM's prefill sizes are per prompt and ours are totals, so they are multiplied by the batch size.
    """
    shapes: dict[Phase, set[Shape]] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        try:
            members = [_members(node) for node in ast.parse(line.rstrip(","), mode="eval").body.elts]  # type: ignore[attr-defined]
            batches, queries, _ = members
            _require_few(math.prod(map(len, members)), f"{origin}, line {number},")
            if min(*batches, *queries) < 1:
                raise ValueError
        except ConfigError:
            raise
        except (SyntaxError, ValueError, AttributeError, TypeError, OverflowError):
            raise ConfigError(
                f"{origin}, line {number}: {brief(line)} must be (batch, query, blocks), "
                "each a positive number, a [list] or a range()"
            ) from None
        for batch, query, blocks in itertools.product(*members):
            if query > 1:
                shapes.setdefault(Phase.PREFILL, set()).add((batch, batch * query, batch * blocks))
            elif blocks:
                shapes.setdefault(Phase.DECODE, set()).add((batch, blocks))
    if not shapes:
        raise ConfigError(f"{origin} has no buckets; add lines of (batch, query, blocks)")
    return _BucketFile(origin, {phase: sorted(listed) for phase, listed in shapes.items()})


def _members(node: ast.expr) -> Sequence[int]:
    """Returns the sizes that a number, a list or a `range()` stands for, or raises `ValueError`."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "range" and not node.keywords:
        sizes = range(*map(ast.literal_eval, node.args))
        if min(sizes.start, sizes.stop) < 0:
            raise ValueError
        return sizes
    value = ast.literal_eval(node)
    listed = value if isinstance(value, list) else [value]
    if not all(is_integer(size) and size >= 0 for size in listed):
        raise ValueError
    return listed


def _require_few(count: int, origin: str) -> None:
    """Raises `ConfigError` if `count` buckets would take unreasonably long to warm up."""
    if count > _MAX_BUCKETS:
        raise ConfigError(
            f"{origin} makes {count} buckets, and the limit is {_MAX_BUCKETS}; use larger steps"
        )
