"""This module manages the disk cache of recipes, which are the programs that a Gaudi compiles.

Each combination of model, dtype, card and software has a separate folder.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError
from hpu_mm.utils import files
from hpu_mm.utils.versions import version_of

FORMAT = 1
# This is the cache's size limit in MB. Intel's default of 1024 evicts recipes within one warm-up of a large
# bucket plan.
_MAX_MEGABYTES = 16384
_BLOCKS_FILES = {False: "blocks.json", True: "drafter-blocks.json"}  # The key is True for a draft model.
_WARM_UPS = "warm-ups"  # This folder has an empty file for each set of settings whose warm-up has finished.
# These settings choose the shapes and operators that warm-up compiles, within one folder of the cache.
_SHAPE_SETTINGS = (
    *("runner", "enable_lora", "max_loras", "max_lora_rank", "max_model_len", "max_num_seqs"),
    *("max_num_prefill_seqs", "max_num_batched_tokens", "limit_mm_per_prompt", "block_size"),
    *("gpu_memory_utilization", "num_gpu_blocks_override", "window_cache_seqs", "num_state_snapshots"),
    *("enforce_eager", "encoder_graphs", "disabled_kernels", "decode_attention", "fast_softmax"),
    *("enable_prefix_caching", "speculative_config", "max_logprobs", "mm_processor_kwargs"),
    *("media_io_kwargs", "max_video_frames"),
)
_DRIVER = Path("/sys/class/accel")


class RecipeCache:
    """A recipe cache is the folder in which Intel's software keeps one configuration's compiled recipes.

    Intel's software reads the folder's path when it opens the card, which is before it can report the card's
    type. So the folder's name is derived from the card types that the driver lists in sysfs.
    """

    def __init__(self, root: str, config: EngineConfig) -> None:
        self._config = config
        local = Path(config.model).expanduser()
        self._key: dict[str, Any] = {
            "format": FORMAT,
            "model": str(local.resolve()) if local.is_dir() else config.model,
            "revision": config.revision or _content_hash(local / "config.json"),
            "dtype": config.card_dtype,
            "tensor_parallel_size": config.tensor_parallel_size,
            "lazy_mode": env.lazy_mode(),
            "driver_cards": _card_types(),
            "software": {name: version_of(name) for name in ("habana-torch-plugin", "torch")},
        }
        weights = "fp8" if config.quantization == "fp8" else None  # The other values change no recipe.
        if weights or config.kv_cache_dtype != "auto":
            self._key["fp8"] = [weights, config.kv_cache_dtype]
        if config.compiler_inference_mode:
            self._key["compiler_inference_mode"] = True
        if config.hf_overrides:
            self._key["hf_overrides"] = json.dumps(config.hf_overrides, default=repr)
        digest = hashlib.sha256(json.dumps(self._key).encode()).hexdigest()[:12]
        name = re.sub(r"[^\w.-]", "_", Path(self._key["model"]).name)
        self.folder = Path(root).expanduser().resolve() / f"{name}-{config.card_dtype}-{digest}"
        if "," in str(self.folder):
            raise ConfigError(
                f"Intel's Gaudi software takes no comma in recipe_cache; rename {self.folder.parent}"
            )

    def enable(self) -> None:
        """Creates the folder, and points Intel's software at it. Call this before the card is opened."""
        try:
            (self.folder / "recipes").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"recipe_cache {self.folder.parent} cannot be written: {error.strerror}; "
                "choose another folder"
            ) from error
        env.set_recipe_cache(f"{self.folder / 'recipes'},false,{_MAX_MEGABYTES}")

    def record_card(self, card: str) -> None:
        """Records in key.json which type of card fills the cache, and raises if another type has filled it.

        The file tells people what the folder holds, and protects a host whose driver does not name its cards.
        """
        key_file = self.folder / "key.json"
        filled_on = _read_record(key_file).get("card")
        if filled_on is None:
            files.write_text(key_file, json.dumps(self._key | {"card": card}, indent=2) + "\n")
        elif filled_on != card:
            raise ConfigError(f"{self.folder} was not filled on a {card}; give another recipe_cache folder")

    def is_warm(self) -> bool:
        """Tells whether a warm-up with these settings has finished. A wrong answer costs only time."""
        return os.path.exists(self._warm_up_mark())  # noqa: PTH110 - Unlike Path's, it never raises.

    def mark_warm(self) -> None:
        with suppress(ConfigError):  # a cache that is already filled may be mounted read-only
            files.write_text(self._warm_up_mark(), "")

    def _warm_up_mark(self) -> Path:
        config = self._config
        plan = config.bucket_plan and _content_hash(Path(config.bucket_plan).expanduser())
        shapes = [getattr(config, name) for name in _SHAPE_SETTINGS], plan, env.bucket_variables()
        return self.folder / _WARM_UPS / hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]

    def block_counts(self, of_drafter: bool = False) -> list[tuple[int, int, int, int]]:
        """Returns the numbers of blocks in each kind of cache that earlier starts recorded."""
        with suppress(ValueError, LookupError, TypeError, OverflowError):
            recorded = _read_record(self.folder / _BLOCKS_FILES[of_drafter])["blocks"]
            padded = ([*counts, 0][:4] for counts in recorded)  # A record may lack the state cache's count.
            return [(int(kv), int(media), int(window), int(state)) for kv, media, window, state in padded]
        return []

    def add_block_counts(self, blocks: tuple[int, int, int, int], of_drafter: bool = False) -> None:
        """Records the caches' sizes of this start, so that a later start can reuse them and their recipes."""
        if blocks not in (known := self.block_counts(of_drafter)):
            with suppress(ConfigError):  # a cache that is already filled may be mounted read-only
                record = {"format": FORMAT, "blocks": [*known, blocks]}
                files.write_text(self.folder / _BLOCKS_FILES[of_drafter], json.dumps(record))


def _read_record(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty one if the file is missing, damaged or of another
    format.

    An unreadable file therefore costs only a cache miss.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if (stored := json.loads(path.read_bytes()))["format"] == FORMAT:
            return stored
    return {}


def _content_hash(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _card_types() -> list[str]:
    with suppress(OSError):
        return sorted({path.read_text().strip() for path in _DRIVER.glob("accel*/device/device_type")})
    return []
