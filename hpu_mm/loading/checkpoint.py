"""This module finds a checkpoint's files, in a local folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import tqdm as hub_tqdm

from hpu_mm.errors import ConfigError, ModelError
from hpu_mm.utils import files
from hpu_mm.utils.settings_files import parse_json, unquoted
from hpu_mm.utils.validation import brief

ADAPTER_CONFIG = "adapter_config.json"
MODULES = "modules.json"  # sentence-transformers lists the stages of an embedder or a reranker in this file.
# AutoGPTQ and AutoAWQ keep their settings in these files, and their older releases nowhere else.
QUANTIZER_FILES = ("quantize_config.json", "quant_config.json")
# These files, beside the weights, determine a model's answers.
SETTINGS_FILES = (
    ADAPTER_CONFIG,
    *QUANTIZER_FILES,
    *("config.json", "generation_config.json", "*processor_config.json", "hf_quant_config.json"),
    *("tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "chat_template.j*"),
)
MODEL_FILES = (*SETTINGS_FILES, "*.safetensors", "*.safetensors.index.json")
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_ROPE_KEYS = {"rope_theta", "rope_scaling", "rope_parameters"}
# Overrides of these keys never reach `text_config`, which has different values for them.
_OUTER_KEYS = {"model_type", "architectures"}
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Repository:
    """A repository is a local folder or a hub repository that holds a model's or an adapter's files.

    A hub repository's small files are downloaded at once. Weights are downloaded only on request, so that a
    config which is refused costs no large download.
    """

    def __init__(self, name: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name = name
        self._download_dir = download_dir
        self._source: dict[str, Any] = {"revision": revision}
        if download_dir:
            self._source["cache_dir"] = os.path.expanduser(download_dir)  # noqa: PTH111 - Path's can raise
        self.folder = Path(name).expanduser()
        self._on_hub = not os.path.isdir(self.folder)  # noqa: PTH112 - Path's can raise
        if self._on_hub:
            if name.endswith(".gguf") and os.path.isfile(self.folder):  # noqa: PTH113 - Path's can raise
                raise _gguf_error(name)
            with self._explain_hub_errors():
                # One file is fetched first, because `snapshot_download` hides why a repository cannot be
                # read.
                for known in ("config.json", ADAPTER_CONFIG, "tokenizer_config.json"):
                    try:
                        hf_hub_download(name, known, **self._source)
                        break
                    except hub_errors.EntryNotFoundError:
                        if known == "tokenizer_config.json":
                            self._refuse_gguf()
                            raise
            self.folder = self._download(_SMALL_FILES)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def fetch(self, name: str) -> Path | None:
        """Returns the path of the file `name`, downloaded if necessary, or None if there is no such file."""
        path = (self._download([name]) if self._on_hub else self.folder) / name
        return path if path.is_file() else None

    def file_names(self) -> list[str]:
        """Lists the top-level files, including those of a hub repository that are not downloaded."""
        names = {path.name for path in self.folder.glob("*") if path.is_file()}
        # Offline, only the cached files are known. The error's class depends on the hub client's release.
        with suppress(Exception):
            listed = list_repo_files(self.name, revision=self._source["revision"]) if self._on_hub else ()
            names.update(name for name in listed if "/" not in name)
        return sorted(names)

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the JSON object in the file `name`, or an empty dict if there is no such file.

        A file that is damaged, or holds anything but an object, raises `ModelError`.
        """
        path = self.folder / name
        try:
            # People edit an adapter's config by hand, so it is parsed leniently.
            if name == ADAPTER_CONFIG and path.is_file():
                content = parse_json(files.read_text(path, "adapter config"), str(path))
            else:
                content = json.loads(path.read_bytes()) if path.is_file() else {}
        except ConfigError as error:
            raise ModelError(str(error)) from None
        except (OSError, ValueError) as error:
            raise ModelError(f"{path} cannot be read as JSON ({error}); restore the file") from error
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object; restore the file")
        return content

    def _refuse_gguf(self) -> None:
        """Raises if the repository has a GGUF file. Call this only after a needed file was found missing."""
        if any(name.endswith(".gguf") for name in self.file_names()):
            raise _gguf_error(self.name)

    def _download(self, patterns: list[str]) -> Path:
        """Downloads the files that match. Sub-folders are searched only if a pattern names one."""
        ignored = None if any("/" in pattern for pattern in patterns) else ["*/*"]
        wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ignored}
        with self._explain_hub_errors(), _delayed_bars() as bars:
            return Path(snapshot_download(self.name, tqdm_class=bars, **wanted, **self._source))

    @contextmanager
    def _explain_hub_errors(self) -> Iterator[None]:
        """Turns an error of the hub inside the `with` block into a `ModelError` that says what to do."""
        try:
            yield
        except hub_errors.HFValidationError as error:
            raise ModelError(f"{self.name} is neither a folder nor a hub id such as owner/name") from error
        except (OSError, hub_errors.HfHubHTTPError, hub_errors.EntryNotFoundError) as error:
            access = (
                f"request access at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
            if isinstance(error, hub_errors.GatedRepoError):
                raise ModelError(f"{self.name} is a gated repository: {access}") from error
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"{self.name} is not a folder, and the hub did not provide it ({reason}). "
                f"Check the name and the connection; if the repository is gated or private, {access}"
            ) from error


class Checkpoint(Repository):
    """A checkpoint is a model's repository, whose config.json is read with `hf_overrides` applied."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        download_dir: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, revision, download_dir)
        self.overrides = overrides or {}  # These `hf_overrides` apply to config.json.
        if not (self.has("config.json") or self.has(ADAPTER_CONFIG)):
            self._refuse_gguf()
            raise ModelError(f"{model} has no config.json; give the folder of a Hugging Face checkpoint")

    def read_json(self, name: str) -> dict[str, Any]:
        content = super().read_json(name)
        return _overridden(content, self.overrides) if name == "config.json" and self.overrides else content

    def base_of_adapter(self) -> "Checkpoint | None":
        """Returns the base model's checkpoint if this repository holds only a LoRA adapter, or else None.

        Raises `ModelError` if the adapter's config names no base model, or one that cannot be opened.
        """
        if not self.has(ADAPTER_CONFIG):
            return None
        if self.has("config.json") and (self.has(_INDEX) or self.fetch(_SINGLE)):
            return None
        config = self.read_json(ADAPTER_CONFIG)
        fix = "give its base model as the model, and the adapter as merge_lora"
        if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
            raise ModelError(f"{self.name} holds only an adapter, and names no base model; {fix}")
        try:
            return Checkpoint(name.strip(), config.get("revision"), self._download_dir, self.overrides)
        except ModelError as error:
            raise ModelError(f"{self.name} holds only an adapter, and its base {error}. Or {fix}") from error

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files' paths, downloaded if necessary, and raises if one is missing.

        As in transformers, model.safetensors takes precedence over a shard index, because saving a model in
        place may leave a stale index behind.
        """
        if single := self.fetch(_SINGLE):
            return [single]
        names = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values())) or [self._only_file()]
        folder = self._download(names) if self._on_hub else self.folder
        if missing := [name for name in names if not (folder / name).is_file()]:
            self._refuse_gguf()
            raise ModelError(f"{self.name} lacks {missing[0]}; only complete safetensors checkpoints load")
        return [folder / name for name in names]

    def indexed_files(self, prefix: str) -> list[Path]:
        """Returns the files in which the shard index lists tensors under `prefix`, if the files exist."""
        listed = self.read_json(_INDEX).get("weight_map", {})
        names = sorted({file for name, file in listed.items() if name.startswith(prefix)})
        return list(filter(None, map(self.fetch, names)))

    def _only_file(self) -> str:
        """Returns the name of an unsharded checkpoint's weights, which AutoGPTQ names after its settings."""
        listed = self.file_names() if self.has(QUANTIZER_FILES[0]) else ()
        names = [name for name in listed if name.endswith(".safetensors") and not name.startswith("adapter_")]
        return names[0] if len(names) == 1 else _SINGLE


def _gguf_error(name: str) -> ModelError:
    return ModelError(f"{name} is in the GGUF format, which is not supported; use a safetensors checkpoint")


def _typed(key: str, value: Any, stored: Any) -> Any:
    """Returns an `hf_overrides` value, with a quoted number or boolean converted to that type.

    The value stays a string if the config's `stored` value is a string. Other text in place of a number
    raises `ConfigError`.
    """
    if isinstance(value, Mapping) and key in _ROPE_KEYS:
        return {name: _typed(name, item, None) for name, item in value.items()}
    if not isinstance(value, str) or isinstance(stored, str):
        return value
    if isinstance(typed := unquoted(value), str) and (isinstance(stored, int | float) or key == "rope_theta"):
        raise ConfigError(f"hf_overrides has {brief(value)} for {key}; give a number, true or false")
    return float(typed) if isinstance(stored, float) else typed


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `config` with `hf_overrides` applied.

    A nested config such as `vision_config` is updated key by key. As in vLLM, any other dict is replaced
    whole. A top-level override also applies to `text_config`, if that has the same setting.
    """
    changed = dict(config)
    # The language model reads its settings from `text_config`, so top-level overrides apply there too.
    if isinstance(text := config.get("text_config"), dict):
        ropes = _ROPE_KEYS if _ROPE_KEYS & text.keys() else set()
        inner = {key: overrides[key] for key in overrides.keys() & ({*text, *ropes} - _OUTER_KEYS)}
        changed["text_config"] = _overridden(text, inner)
        config = dict(changed)
    for key, value in overrides.items():
        is_nested = str(key).endswith("_config") and isinstance(config.get(key), dict)
        if is_nested and isinstance(value, Mapping):
            changed[key] = _overridden(config[key], value)
        else:
            changed[key] = _typed(key, value, config.get(key))
    # transformers 5 keeps both `rope_theta` and `rope_scaling` inside `rope_parameters`.
    if isinstance(rope := config.get("rope_parameters"), dict):
        theta = {"rope_theta": changed.pop("rope_theta", rope.get("rope_theta"))}
        scaling = changed.pop("rope_scaling", changed["rope_parameters"]) or {"rope_type": "default"}
        if _ROPE_KEYS & overrides.keys() and isinstance(scaling, dict):
            changed["rope_parameters"] = scaling | theta if "rope_theta" in overrides else theta | scaling
    return changed


@contextmanager
def _delayed_bars() -> Iterator[type[hub_tqdm]]:
    """Yields a class of progress bars that appear only after a second, so files that are cached get none."""
    with ExitStack() as open_bars:

        class DelayedBar(hub_tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"delay": 1.0})
                open_bars.callback(self.close)  # The hub leaves bars open, which pushes later ones down.

            def refresh(self, *arguments: Any, **options: Any) -> None:
                """Draws the bar once the delay is over. The hub calls this, and tqdm's ignores the delay."""
                if not self.disable and self.format_dict["elapsed"] >= self.delay:
                    super().refresh(*arguments, **options)

        yield DelayedBar
