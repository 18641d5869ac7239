"""This module reads an EAGLE-3 head's config, in either of the two published layouts.

In the flat layout, of EAGLE's authors, AngelSlim and SpecForge, the head's options stand beside those of a
one-layer Llama. The speculators library, which Red Hat uses, nests the layer in `transformer_layer_config`.
"""

from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictInt
from transformers import LlamaConfig

from hpu_mm.errors import ModelError
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.models.text_config import TextConfig
from hpu_mm.utils.validation import Number, PositiveInteger, validate

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_LAYER_KEYS = (
    *_SIZES,
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "partial_rotary_factor"),
)
_Positive = Annotated[Number, Field(gt=0)]
_Integers = Annotated[list[StrictInt], Field(min_length=1)]


class Eagle3Config(TextConfig):
    """The EAGLE-3 config describes the head's one Llama layer, and how the head reads its target."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Reads config.json, and raises `ModelError` if it is not valid or describes a head that cannot run.

        `tie_word_embeddings` is not read, because trainers copy it from the target, and never apply it.
        """
        self._name = checkpoint.name
        stored = checkpoint.read_json("config.json")
        nested = self._option(stored, "transformer_layer_config", dict[str, Any])
        layer = nested or stored
        rope = self._option(layer, "rope_parameters", dict) or self._option(layer, "rope_scaling", dict, {})
        super().__init__(self._llama_config(layer, rope), tied=False)
        options = self._option(stored, "eagle_config", dict[str, Any], {})
        self._require_supported(stored | options)

        self.qk_norm = bool(nested) and layer.get("model_type") == "qwen3"
        if layer.get("layer_types") == ["sliding_attention"]:
            self.windows = [self._option(layer, "sliding_window", PositiveInteger)]
        self.mrope_sections: list[int] | None = self._option(rope, "mrope_section", _Integers)
        self.is_interleaved: bool = self._option(rope, "mrope_interleaved", StrictBool, False)
        sections = self.mrope_sections
        if sections and (len(sections) != 3 or min(sections) < 0 or 2 * sum(sections) != self.head_dim):
            raise ModelError(
                f"the mrope_section of {self._name} is {sections}; give three counts that add up to "
                f"{self.head_dim // 2}, which is half of head_dim"
            )

        self.target_type: str | None = self._option(stored, "target_model_type", str)
        self.target_size: int = self._option(stored, "target_hidden_size", PositiveInteger, self.hidden_size)
        self.draft_vocab_size: int = self._option(
            stored, "draft_vocab_size", PositiveInteger, self.vocab_size
        )
        self.trains_embedding: bool = self._option(stored, "embed_requires_grad", StrictBool, False)
        # vLLM serves a nested config that lacks this key with the norm before the residual.
        self.norm_before_residual: bool = self._option(
            stored, "norm_before_residual", StrictBool, bool(nested)
        )
        self.norm_before_fc, self.fc_norm, self.norm_output = (
            self._option(stored | options, key, StrictBool, False)
            for key in ("norm_before_fc", "fc_norm", "norm_output")
        )
        # The top-level ids count layers by their inputs. SpecForge's, in `eagle_config`, count by outputs.
        outputs = self._option(options, _LAYER_IDS, _Integers, [])
        self._taps: list[int] = self._option(stored, _LAYER_IDS, _Integers, [layer + 1 for layer in outputs])

    def taps(self, num_layers: int) -> tuple[int, ...]:
        """Returns the layers whose inputs the head reads, in a target of `num_layers` layers."""
        return tuple(sorted(self._taps or (2, num_layers // 2, num_layers - 3)))

    def _option(self, section: dict[str, Any], key: str, annotation: Any, default: Any = None) -> Any:
        """Returns the validated value of `key`, or the default if the key is missing or null."""
        if section.get(key) is None:
            return default
        return validate(f"{key} in the config.json of {self._name}", section[key], annotation, ModelError)

    def _llama_config(self, layer: dict[str, Any], rope: dict[str, Any]) -> LlamaConfig:
        """Returns transformers' config of the layer, without the M-RoPE keys that Llama's does not know."""
        for key in _SIZES:
            if self._option(layer, key, PositiveInteger) is None:
                raise ModelError(f"the config.json of {self._name} has no {key}; restore the file")
        keys = {key: layer[key] for key in _LAYER_KEYS if layer.get(key) is not None}
        theta = self._option(layer, "rope_theta", _Positive, 10000.0)
        keys["rope_theta"] = self._option(rope, "rope_theta", _Positive, theta)
        if (rope.get("rope_type") or rope.get("type")) not in (None, "default", "mrope"):
            keys["rope_scaling"] = {key: x for key, x in rope.items() if not key.startswith("mrope_")}
        if "partial_rotary_factor" in rope:
            keys["partial_rotary_factor"] = rope["partial_rotary_factor"]
        try:
            return LlamaConfig(**keys)
        except Exception as error:  # The exception's type depends on the release of transformers.
            reason = " ".join(str(error).split())
            raise ModelError(
                f"the config.json of {self._name} is not valid ({reason}); correct the file"
            ) from error

    def _require_supported(self, options: dict[str, Any]) -> None:
        """Raises for the variants of EAGLE-3 that compute something else."""
        unsupported = {
            f"has {self.num_layers} layers": self.num_layers != 1,
            "drafts in parallel": options.get("parallel_drafting") or "pard_token" in options,
            "reads only the target's last layer": options.get("use_aux_hidden_state") is False,
        }
        for what, applies in unsupported.items():
            if applies:
                raise ModelError(
                    f"the EAGLE-3 head {self._name} {what}, which is not supported; use a head with one "
                    "layer that reads several of the target's layers, and drafts one token at a time"
                )
