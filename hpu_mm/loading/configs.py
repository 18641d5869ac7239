"""This module reads a checkpoint's model and processor configs, and merges in `mm_processor_kwargs`."""

import difflib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import transformers
from packaging.version import Version
from pydantic import Field, StrictBool

from hpu_mm.errors import ConfigError, HpuMmError, ModelError, RequestError
from hpu_mm.loading.checkpoint import Checkpoint, Repository
from hpu_mm.loading.pooling_prompts import with_declared_preprocessing
from hpu_mm.utils.validation import Number, PositiveInteger, brief, validate

Rules = Mapping[str, Any]  # Each setting's name maps to the pydantic annotation that validates it.

# The engine reads these keys even if a config lacks them, so `hf_overrides` may always set them.
_ALWAYS_READ = (
    "rope_scaling",
    "rope_theta",
    "rope_parameters",
    "quantization_config",
    "head_dim",
    "layer_types",
    # vLLM's users describe a pooling model with these keys.
    *("classifier_from_token", "is_original_qwen3_reranker", "is_matryoshka", "matryoshka_dimensions"),
)
_ROPE_OPTIONS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor"),
    *("low_freq_factor", "high_freq_factor", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    *("full_attention", "sliding_attention", "interleaved"),
}
# These rules validate the settings of frame sampling, which happens before a family sees a video's frames.
VIDEO_RULES: Rules = {
    "fps": Annotated[Number, Field(gt=0)],
    "do_sample_frames": StrictBool,
    **dict.fromkeys(("nframes", "min_frames", "max_frames"), PositiveInteger),
}


def read_config(checkpoint: Checkpoint, since: str = "0") -> Any:
    """Returns transformers' config object for the checkpoint, with defaults and `hf_overrides` applied.

    `since` is the first release of transformers that knows the model type. An older release is refused.
    """
    if Version(transformers.__version__).release < Version(since).release:
        raise ModelError(
            f"{checkpoint.name} needs transformers {since} or later, "
            f"and {transformers.__version__} is installed; upgrade transformers"
        )
    stored = checkpoint.read_json("config.json")
    if (model_type := stored.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} does not know the model type {model_type!r}; upgrade "
            "transformers, or register a config class with AutoConfig.register in the family's module"
        )
    try:
        if checkpoint.overrides:
            kind = transformers.CONFIG_MAPPING[model_type]
            _require_known(checkpoint.overrides, Repository.read_json(checkpoint, "config.json"), kind)
            return kind.from_dict(stored)
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except ConfigError:
        raise
    except Exception as error:  # the exception's type depends on the field and on the release of transformers
        reason = " ".join(str(error).split())
        raise ModelError(
            f"the config.json of {checkpoint.name} is not valid ({reason}); correct the file"
        ) from error


def _require_known(overrides: Mapping[str, Any], stored: Mapping[str, Any], kind: Any) -> None:
    """Raises for an override that neither the stored config nor its class has, as nothing reads it."""
    known = {*_ALWAYS_READ, *stored, *(stored.get("text_config") or ()), *kind.attribute_map, *dir(kind())}
    for key, value in overrides.items():
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            fix = f"did you mean {close[0]}?" if close else "remove that key"
            raise ConfigError(f"hf_overrides has {brief(key)}, which this model's config lacks; {fix}")
        if isinstance(value, Mapping) and key in ("rope_scaling", "rope_parameters"):
            for name in value.keys() - _ROPE_OPTIONS:
                if close := difflib.get_close_matches(str(name), _ROPE_OPTIONS, n=1, cutoff=0.75):
                    raise ConfigError(f"hf_overrides has {brief(name)} in {key}; did you mean {close[0]}?")
        elif isinstance(value, Mapping) and hasattr(inner := getattr(kind(), key, None), "attribute_map"):
            _require_known(value, stored.get(key) or {}, type(inner))


def read_video_preprocessor(checkpoint: Repository) -> dict[str, Any]:
    """Returns the settings of the checkpoint's video processor, or an empty dict if it stores none.

    In that case transformers uses the image processor's settings.
    """
    nested = checkpoint.read_json("processor_config.json").get("video_processor")
    stored = nested or checkpoint.read_json("video_preprocessor_config.json")
    return with_declared_preprocessing(checkpoint, "video", stored)


def read_preprocessor(checkpoint: Repository) -> dict[str, Any]:
    """Returns the settings of the checkpoint's image processor or audio feature extractor, or raises."""
    # transformers 5 saves these settings in processor_config.json, and leaves a stale
    # preprocessor_config.json.
    nested = checkpoint.read_json("processor_config.json")
    stored = nested.get("image_processor") or nested.get("feature_extractor")
    if not (stored := stored or checkpoint.read_json("preprocessor_config.json")):
        raise ModelError(f"{checkpoint.name} has no usable preprocessor_config.json; restore the file")
    return with_declared_preprocessing(checkpoint, "image", stored)


class ProcessorSettings:
    """`ProcessorSettings` checks and merges the `mm_processor_kwargs` that a family accepts.

    A request's settings override the engine's, and the engine's override the checkpoint's.
    """

    def __init__(
        self,
        rules: Rules,
        given: Mapping[str, Any],
        stored: Mapping[str, Any],
        respell: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict,
    ) -> None:
        """Checks the engine's settings, `given`, against `rules`, and merges them over the `stored` ones.

        `respell` converts a setting that has two names to the one that the family reads.
        """
        self._rules = rules
        self._respell = respell
        self._defaults = {**stored, **self._checked(given, ConfigError)}

    def merged(self, request_settings: Mapping[str, Any]) -> dict[str, Any]:
        """Checks a request's settings, and returns them merged over the engine's and the checkpoint's."""
        return {**self._defaults, **self._checked(request_settings, RequestError)}

    def _checked(self, settings: Mapping[str, Any], error: type[HpuMmError]) -> Mapping[str, Any]:
        for name in settings:
            if name not in self._rules:
                raise error(
                    f"mm_processor_kwargs or a content part has {brief(name)}; "
                    f"this model takes {', '.join(self._rules) or 'none'}"
                )
        return self._respell(
            {
                name: validate(f"{name} in mm_processor_kwargs", value, self._rules[name], error)
                for name, value in settings.items()
            }
        )
