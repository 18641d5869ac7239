"""This module reads a peft adapter's config and safetensors file.

The tensors show which modules the adapter changes, and the config gives the scaling of each update.
"""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hpu_mm.errors import ModelError
from hpu_mm.loading.checkpoint import ADAPTER_CONFIG, Repository
from hpu_mm.utils.settings_files import unquoted
from hpu_mm.utils.validation import brief, is_number

_WEIGHTS = "adapter_model.safetensors"
_SAVE_AGAIN = "save the whole adapter again"
# The next three sets list the options that are understood. peft adds options with each release, so an adapter
# that sets any other is refused.
_APPLIED_OPTIONS = {"lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices"}
_SHOWN_BY_TENSORS = {
    *("r", "rank_pattern", "use_dora", "bias", "lora_bias", "modules_to_save", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_IGNORED_OPTIONS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    # Only `init_lora_weights` turns the next four options on.
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config"),
    *("unsloth_training_method", "unsloth_fixed"),  # these only record how Unsloth trained the adapter
    "fan_in_fan_out",  # peft turns this off for the kinds of layer that the supported models have
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt)")
# These tensor files may share an adapter's folder: the adapter itself, a trainer's state, and a whole model.
_EXPECTED_FILE = re.compile(
    r"(\.|adapter_model\.|optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state|sampler"
    r"|dl_state_dict|custom_checkpoint|pytorch_model_fsdp|(pytorch_)?model(\.|-\d)).*"
)
_FIELDS = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_B.bias": "bias",
    ".lora_embedding_A": "a",
    ".lora_embedding_B": "b",
    ".lora_magnitude_vector": "magnitude",
    ".lora_magnitude_vector.weight": "magnitude",
}
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


class Update(NamedTuple):
    """An `Update` is one module's LoRA update, y = W x + scaling (B A x + bias).

    A convolution's kernel is flattened.
    """

    a: Tensor  # The shape is [rank, inputs].
    b: Tensor  # The shape is [outputs, rank].
    scaling: float
    is_embedding: bool  # an embedding's weight is stored as [inputs, outputs]
    bias: Tensor | None = None
    magnitude: Tensor | None = None  # This is DoRA's magnitude: the norm of each output's merged weights.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), self.a.shape[1]


class PeftAdapter:
    """A `PeftAdapter` reads a LoRA adapter in peft's format into host memory, and refuses a bad one.

    `current_name` translates each module and tensor name to the form that the model uses.
    """

    def __init__(self, repository: Repository, current_name: Callable[[str], str]) -> None:
        self.name = repository.name
        self.repository = repository
        self.updates: dict[str, Update] = {}  # This maps each module's name to its LoRA update.
        # This maps an embedding table's module name to token ids, and to the trained rows that replace
        # theirs.
        self.token_rows: dict[str, tuple[list[int], Tensor]] = {}
        # This holds the fully trained tensors (`modules_to_save`) that replace the model's, by tensor name.
        self.saved_modules: dict[str, Tensor] = {}
        # This holds the base tensors of adapted modules as they were during training, by tensor name.
        self.base_tensors: dict[str, Tensor] = {}
        self._config = self._read_config(repository)

        fields: dict[str, dict[str, Any]] = {}
        for key, tensor in self._read_tensors(repository).items():
            path = key.removeprefix("base_model.model.")
            if ending := next(filter(path.endswith, _FIELDS), None):
                module_fields = fields.setdefault(path.removesuffix(ending), {"is_embedding": False})
                module_fields[_FIELDS[ending]] = tensor
                module_fields["is_embedding"] |= "embedding" in ending
            elif path.endswith(_TOKEN_ROWS):
                module = path.removesuffix(_TOKEN_ROWS)
                self.token_rows[current_name(module)] = self._token_ids(module, len(tensor)), tensor
            elif (plain := re.sub(r"(\.token_adapter)?\.base_layer\.", ".", path)) != path:
                self.base_tensors[current_name(plain)] = tensor
            else:
                self.saved_modules[current_name(path)] = tensor
        for module, module_fields in fields.items():
            self.updates[current_name(module)] = self._update(module, module_fields)

    def error(self, cause: str) -> ModelError:
        """Returns an error whose message is the adapter's name followed by `cause`."""
        return ModelError(f"the adapter {self.name} {cause}")

    def misfit(self, name: str, shape: Any = None, wanted: Any = None) -> ModelError:
        """Returns the error for a tensor that fits no layer of the model, or that has the wrong shape."""
        cause = f"has {name}, which fits no layer of this model"
        if wanted:
            cause = f"has {name} as {list(shape)}, and this model has {list(wanted)}"
        return self.error(
            f"{cause}; use the model that the adapter was trained on. "
            "If training added tokens or a head, save the model after peft's merge_and_unload()"
        )

    def _read_config(self, repository: Repository) -> dict[str, Any]:
        """Returns the adapter's config, and raises if it uses a peft feature that is not supported."""
        if not repository.has(ADAPTER_CONFIG):
            raise self.error(f"has no {ADAPTER_CONFIG}; give a folder that peft's save_pretrained wrote")
        stored = repository.read_json(ADAPTER_CONFIG)
        config = {key: unquoted(value) if isinstance(value, str) else value for key, value in stored.items()}
        merge_elsewhere = "merge the adapter with peft's merge_and_unload(), and load the result as a model"
        if str(kind := config.pop("peft_type", "LORA")).strip().upper() != "LORA":
            raise self.error(f"has the peft_type {brief(kind)}, and only LORA loads; {merge_elsewhere}")
        init = config.pop("init_lora_weights", True)
        if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
            raise self.error(
                f"has init_lora_weights {brief(init)}, which changes the base weights; "
                "save the adapter with peft's path_initial_model_for_weight_conversion"
            )
        if config.get("target_parameters"):
            raise self.error(
                f"adapts stacked experts or their router, by 'target_parameters'; {merge_elsewhere}. "
                "An adapter on attention alone loads without merging"
            )
        for option in sorted(config.keys() - _APPLIED_OPTIONS - _SHOWN_BY_TENSORS - _IGNORED_OPTIONS):
            if config[option]:
                raise self.error(f"sets {brief(option)}, which is not supported; {merge_elsewhere}")
        return config

    def _read_tensors(self, repository: Repository) -> dict[str, Tensor]:
        """Returns the adapter's tensors, or raises if they are missing, damaged or not finite."""
        if (path := repository.fetch(_WEIGHTS)) is None:
            raise self.error(
                f"has no {_WEIGHTS}, and a pickle such as adapter_model.bin is never opened; "
                "save the adapter with safe_serialization=True"
            )
        for name in repository.file_names():
            if _TENSOR_FILE.fullmatch(name) and not _EXPECTED_FILE.fullmatch(name):
                raise self.error(
                    f"has more tensors in {name}, which would not be applied; merge the adapter with the "
                    "trainer that wrote that file, or remove the file if the model does not need them"
                )
        self.weights_file = path
        try:
            tensors = load_file(path)
        except (SafetensorError, OSError) as error:
            raise self.error(f"has a damaged {_WEIGHTS} ({error}); copy the file again") from error
        if not tensors:
            raise self.error("has no tensors; a sharded training run must gather the tensors before saving")
        for key, tensor in tensors.items():
            if not (tensor.numel() and tensor.dim() and tensor.is_floating_point()):
                raise self.error(f"has {key} as {tensor.dtype} {list(tensor.shape)}; {_SAVE_AGAIN}")
            if not tensor.float().isfinite().all():
                raise self.error(
                    f"has a NaN or an infinity in {key}; use an adapter saved before the training diverged"
                )
        return tensors

    def _update(self, module: str, fields: Mapping[str, Any]) -> Update:
        """Builds one module's `Update` from its tensors, and raises if they disagree with the config."""
        a, b = (
            fields[name].flatten(1) if name in fields and fields[name].dim() > 1 else None for name in "ab"
        )
        if a is None or b is None or len(a) != b.shape[1]:
            raise self.error(f"has no matching lora_A and lora_B for {module}; {_SAVE_AGAIN}")
        if any(fields[name].numel() != len(b) for name in fields.keys() & {"bias", "magnitude"}):
            raise self.misfit(f"a bias or magnitude for {module}")
        if self._config.get("use_dora") and "magnitude" not in fields:
            raise self.error(f"sets use_dora, and has no magnitude for {module}; {_SAVE_AGAIN}")
        rank = self._for_module(module, "rank_pattern", "r", len(a))
        if rank != len(a):
            raise self.error(
                f"has rank {len(a)} for {module}, and its config says {rank}; restore the config"
            )
        alpha = self._for_module(module, "alpha_pattern", "lora_alpha", 8)
        scaling = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        return Update(**{**fields, "a": a, "b": b, "scaling": scaling})

    def _for_module(self, module: str, patterns: str, option: str, default: float) -> float:
        """Returns one module's LoRA rank or alpha from the adapter's config.

        `patterns` names the config's per-module table, such as "rank_pattern", and `option` names the global
        value that applies otherwise, such as "r". The first pattern wins that matches the module's whole name
        as the adapter saved it, or the end of that name after a dot.
        """
        try:
            by_pattern = (self._config.get(patterns) or {}).items()
            matches = (value for key, value in by_pattern if re.fullmatch(rf"(.*\.)?({key})", module))
            value = next(matches, self._config.get(option, default))
        except (AttributeError, re.error) as error:
            raise self.error(f"has a broken {patterns} ({error}); restore {ADAPTER_CONFIG}") from error
        if not (is_number(value) and math.isfinite(value)):
            raise self.error(f"has {brief(value)} as its {option}; restore {ADAPTER_CONFIG}")
        return value

    def _token_ids(self, module: str, count: int) -> list[int]:
        """Returns the ids of the `count` tokens whose rows of the table `module` were trained."""
        ids = self._config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((listed for key, listed in ids.items() if f".{module}".endswith(f".{key}")), None)
        if not (isinstance(ids, list) and len(ids) == count and all(isinstance(x, int) for x in ids)):
            raise self.error(f"has no trainable_token_indices for {module}; restore {ADAPTER_CONFIG}")
        return ids


def file_versions(folder: Path) -> list[tuple[str, int, int]]:
    """Returns the name, modification time and size of each file in `folder`, to detect a new save."""
    stats = [(path.name, path.stat()) for path in sorted(folder.glob("*.*")) if path.is_file()]
    return [(name, stat.st_mtime_ns, stat.st_size) for name, stat in stats]
