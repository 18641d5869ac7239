"""This module reads the quantization format that a checkpoint's config files declare.

Once the tensors are available, their dtypes decide which matrices are FP8.
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from hpu_mm.errors import ModelError
from hpu_mm.loading.checkpoint import Checkpoint

DEFAULT_BLOCK = (128, 128)
_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


@dataclass(frozen=True)
class Fp8Format:
    """An `Fp8Format` gives the size of an FP8 checkpoint's scaling blocks, and its unquantized modules."""

    # One scale covers this many rows and columns. This applies only to matrices with block-wise scales.
    block: tuple[int, int] = DEFAULT_BLOCK
    # This lists the unquantized modules or their parents, as names, globs or `re:` patterns.
    ignored: tuple[str, ...] = ()

    def ignores(self, module: str) -> bool:
        return any(
            re.match(entry[3:], module)
            if entry.startswith("re:")
            else fnmatchcase(f".{module}.", f"*.{entry}.*")
            for entry in self.ignored
        )


def unsupported_format(sign: str) -> ModelError:
    """Returns the error for a quantization format other than FP8. `sign` says what revealed the format."""
    return ModelError(
        f"the checkpoint is quantized ({sign}), and only FP8 runs; use an FP8 checkpoint, "
        "or the bfloat16 one with quantization fp8, which halves the weights while loading"
    )


def read_fp8_format(checkpoint: Checkpoint) -> Fp8Format | None:
    """Returns the FP8 format that the checkpoint's configs declare, or None if they declare no quantization.

    Any other format raises an error, so that the weights are not downloaded in vain.
    """
    config = checkpoint.read_json("config.json")
    try:
        parts = [config, config.get("text_config") or {}]
        found = [part.get(key) for part in parts for key in ("quantization_config", "compression_config")]
        # NVIDIA's ModelOpt writes this file.
        found.append(checkpoint.read_json("hf_quant_config.json").get("quantization"))
        if not (stored := next(filter(None, found), None)):
            return None
        height, width = _scale_block(stored)
        ignored = tuple(entry for key in _IGNORE_KEYS for entry in stored.get(key) or ())
        found_format = Fp8Format((max(1, height), max(1, width)), ignored)
        found_format.ignores("")  # this trial match makes a broken pattern raise here
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ModelError(
            f"the quantization_config of {checkpoint.name} cannot be read ({error}); restore the config"
        ) from error
    return found_format


def _scale_block(stored: dict[str, Any]) -> Any:
    """Returns the (rows, columns) that one scale covers, and raises if the config's method is not FP8."""
    method = stored.get("quant_method")
    if algorithm := stored.get("quant_algo"):
        if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            raise unsupported_format(f"ModelOpt's {algorithm}")
        return DEFAULT_BLOCK
    if method in ("fp8", "fbgemm_fp8"):
        return stored.get("weight_block_size") or DEFAULT_BLOCK
    if method != "compressed-tensors":
        raise unsupported_format(f"by {method or 'a method without a name'}")
    if (
        stored.get("transform_config")
        or (stored.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise unsupported_format("compressed-tensors with rotated or sparse weights")
    block = DEFAULT_BLOCK
    for group in (stored.get("config_groups") or {}).values():
        weights = group["weights"]
        if (weights["type"], weights["num_bits"]) != ("float", 8):
            raise unsupported_format(
                f"compressed-tensors with {weights['type']}{weights['num_bits']} weights"
            )
        if weights.get("strategy") == "group":
            block = (1, weights["group_size"])
        block = weights.get("block_structure") or block
    return block
