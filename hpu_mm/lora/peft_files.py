"""Reads an adapter's two files. The tensors show what it adapts, and the config how strongly."""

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
# peft adds options with each release, so any other that is set is refused.
_COMPUTED = {"lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices"}
_SHOWN_BY_TENSORS = {
    *("r", "rank_pattern", "use_dora", "bias", "lora_bias", "modules_to_save", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_IDLE = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config"),  # `init_lora_weights` decides
    *("unsloth_training_method", "unsloth_fixed"),  # they only note how Unsloth trained it
    "fan_in_fan_out",  # peft turns it off for the layers that our models have
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt)")
# These are the adapter itself, a trainer's own state, and a whole model that shares the folder.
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
    """Of one module: y = W x + scaling (B A x + bias). A convolution's kernel is flattened."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scaling: float
    is_embedding: bool  # so that its weight is stored as [inputs, outputs]
    bias: Tensor | None = None
    magnitude: Tensor | None = None  # DoRA's: the norm of each output's merged weights

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), self.a.shape[1]


class PeftAdapter:
    """All names are those that `current_name` gives."""

    def __init__(self, repository: Repository, current_name: Callable[[str], str]) -> None:
        self.name = repository.name
        self.repository = repository
        self.updates: dict[str, Update] = {}  # by module
        self.token_rows: dict[str, tuple[list[int], Tensor]] = {}  # that replace a table's own, by module
        self.saved_modules: dict[str, Tensor] = {}  # by tensor: trained copies, which replace the model's
        self.base_tensors: dict[str, Tensor] = {}  # by tensor: of an adapted module, as it was in training
        self._config = self._read_config(repository)

        fields: dict[str, dict[str, Any]] = {}
        for key, tensor in self._read_tensors(repository).items():
            path = key.removeprefix("base_model.model.")
            if ending := next(filter(path.endswith, _FIELDS), None):
                own = fields.setdefault(path.removesuffix(ending), {"is_embedding": False})
                own[_FIELDS[ending]] = tensor
                own["is_embedding"] |= "embedding" in ending
            elif path.endswith(_TOKEN_ROWS):
                module = path.removesuffix(_TOKEN_ROWS)
                self.token_rows[current_name(module)] = self._token_ids(module, len(tensor)), tensor
            elif (plain := re.sub(r"(\.token_adapter)?\.base_layer\.", ".", path)) != path:
                self.base_tensors[current_name(plain)] = tensor
            else:
                self.saved_modules[current_name(path)] = tensor
        for module, own in fields.items():
            self.updates[current_name(module)] = self._update(module, own)

    def error(self, cause: str) -> ModelError:
        return ModelError(f"the adapter {self.name} {cause}")

    def misfit(self, name: str, shape: Any = None, wanted: Any = None) -> ModelError:
        cause = f"has {name}, which fits no layer of this model"
        if wanted:
            cause = f"has {name} as {list(shape)}, and this model has {list(wanted)}"
        return self.error(
            f"{cause}; use the model that it was trained on. "
            "If training added tokens or a head, save the model after peft's merge_and_unload()"
        )

    def _read_config(self, repository: Repository) -> dict[str, Any]:
        if not repository.has(ADAPTER_CONFIG):
            raise self.error(f"has no {ADAPTER_CONFIG}; give a folder that peft's save_pretrained wrote")
        stored = repository.read_json(ADAPTER_CONFIG)
        config = {key: unquoted(value) if isinstance(value, str) else value for key, value in stored.items()}
        merge_elsewhere = "merge it with peft's merge_and_unload(), and load the result as a model"
        if str(kind := config.pop("peft_type", "LORA")).strip().upper() != "LORA":
            raise self.error(f"has the peft_type {brief(kind)}, and only LORA loads; {merge_elsewhere}")
        init = config.pop("init_lora_weights", True)
        if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
            raise self.error(
                f"has init_lora_weights {brief(init)}, which changes the base weights; "
                "save it with peft's path_initial_model_for_weight_conversion"
            )
        if config.get("target_parameters"):
            raise self.error(
                f"adapts stacked experts or their router, by 'target_parameters'; {merge_elsewhere}. "
                "An adapter on attention alone loads as it is"
            )
        for option in sorted(config.keys() - _COMPUTED - _SHOWN_BY_TENSORS - _IDLE):
            if config[option]:
                raise self.error(f"sets {brief(option)}, which is not supported; {merge_elsewhere}")
        return config

    def _read_tensors(self, repository: Repository) -> dict[str, Tensor]:
        if (path := repository.fetch(_WEIGHTS)) is None:
            raise self.error(
                f"has no {_WEIGHTS}, and a pickle such as adapter_model.bin is never opened; "
                "save it with safe_serialization=True"
            )
        for name in repository.file_names():
            if _TENSOR_FILE.fullmatch(name) and not _EXPECTED_FILE.fullmatch(name):
                raise self.error(
                    f"has more tensors in {name}, which would not be applied; merge the adapter with the "
                    "trainer that wrote it, or remove that file if the model does not need it"
                )
        self.weights_file = path
        try:
            tensors = load_file(path)
        except (SafetensorError, OSError) as error:
            raise self.error(f"has a damaged {_WEIGHTS} ({error}); copy it again") from error
        if not tensors:
            raise self.error("has no tensors; a sharded training run must gather them before it saves")
        for key, tensor in tensors.items():
            if not (tensor.numel() and tensor.dim() and tensor.is_floating_point()):
                raise self.error(f"has {key} as {tensor.dtype} {list(tensor.shape)}; save it again, whole")
            if not tensor.float().isfinite().all():
                raise self.error(
                    f"has a NaN or an infinity in {key}; use a checkpoint from before it diverged"
                )
        return tensors

    def _update(self, module: str, fields: Mapping[str, Any]) -> Update:
        a, b = (
            fields[name].flatten(1) if name in fields and fields[name].dim() > 1 else None for name in "ab"
        )
        if a is None or b is None or len(a) != b.shape[1]:
            raise self.error(f"has no matching lora_A and lora_B for {module}; save it again, whole")
        if any(fields[name].numel() != len(b) for name in fields.keys() & {"bias", "magnitude"}):
            raise self.misfit(f"a bias or magnitude for {module}")
        if self._config.get("use_dora") and "magnitude" not in fields:
            raise self.error(f"sets use_dora, and has no magnitude for {module}; save it again, whole")
        rank = self._for_module(module, "rank_pattern", "r", len(a))
        if rank != len(a):
            raise self.error(
                f"has rank {len(a)} for {module}, and its config says {rank}; restore the config"
            )
        alpha = self._for_module(module, "alpha_pattern", "lora_alpha", 8)
        scaling = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        return Update(**{**fields, "a": a, "b": b, "scaling": scaling})

    def _for_module(self, module: str, patterns: str, option: str, default: float) -> float:
        """The first pattern wins that matches the adapter's own path, or its end after a dot."""
        try:
            by_pattern = (self._config.get(patterns) or {}).items()
            matches = (value for key, value in by_pattern if re.fullmatch(rf"(.*\.)?({key})", module))
            value = next(matches, self._config.get(option, default))
        except (AttributeError, re.error) as error:
            raise self.error(f"has a broken {patterns} ({error}); restore its config") from error
        if not (is_number(value) and math.isfinite(value)):
            raise self.error(f"has {brief(value)} as its {option}; restore its config")
        return value

    def _token_ids(self, module: str, count: int) -> list[int]:
        ids = self._config.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((own for key, own in ids.items() if f".{module}".endswith(f".{key}")), None)
        if not (isinstance(ids, list) and len(ids) == count and all(isinstance(x, int) for x in ids)):
            raise self.error(f"has no trainable_token_indices for {module}; restore its config")
        return ids


def file_versions(folder: Path) -> list[tuple[str, int, int]]:
    """Returns a value that changes when an adapter, or anything beside it, is saved again."""
    stats = [(path.name, path.stat()) for path in sorted(folder.glob("*.*")) if path.is_file()]
    return [(name, stat.st_mtime_ns, stat.st_size) for name, stat in stats]
