"""Checks a command's output paths before it does any work, so that no output overwrites an unrelated file."""

import argparse
import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError
from hpu_mm.loading.checkpoint import MODEL_FILES
from hpu_mm.lora.request import lora_module
from hpu_mm.utils import files
from hpu_mm.utils.stored_files import Kind, require_replaceable

Output = tuple[str | Path | None, Kind]
_INPUT_FLAGS = (  # These flags name files that a command reads.
    "config",
    "input",
    "json_schema",
    "trace",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_ca_certs",
)
# These kinds of file are appended to, and their writers themselves refuse a file of another kind.
_APPENDED = (Kind.ROWS, Kind.TRACE)


def protect_files(
    arguments: argparse.Namespace,
    configs: Sequence[EngineConfig],
    outputs: Iterable[Output] = (),
    inputs: Iterable[str | Path | None] = (),
) -> None:
    """Raises if an output would overwrite an input, a model file, another output or other content.

    Other content is an existing file of a different `Kind`, such as a trace where a bucket plan would go.
    `outputs` and `inputs` list the files specific to the command. This function adds the files that common
    flags and `configs` name. An output that is not appended to must be writable, and its folder is created.
    """
    traces = dict.fromkeys(config.record_trace for config in configs)
    written = [(path, kind) for path, kind in (*outputs, *((path, Kind.TRACE) for path in traces)) if path]
    read = [*inputs, *(getattr(arguments, name, None) for name in _INPUT_FLAGS)]
    read += (path for config in configs for path in (config.bucket_plan, config.chat_template))
    files.require_distinct([path for path, _ in written], filter(None, read))
    folders = {os.path.realpath(os.path.expanduser(name)) for name in _model_folders(arguments, configs)}  # noqa: PTH111
    for path, kind in written:
        target = Path(path).expanduser()
        if str(target.parent.resolve()) in folders and any(
            fnmatch(target.name, pattern) for pattern in MODEL_FILES
        ):
            raise ConfigError(f"{path} is one of the model's files; choose another path")
        if kind not in _APPENDED:
            require_replaceable(path, kind)
            files.require_writable(path)


def _model_folders(arguments: argparse.Namespace, configs: Sequence[EngineConfig]) -> Iterator[str]:
    """Yields the given model, drafter, tokenizer, generation config and adapters, which may be folders."""
    for config in configs:
        yield from filter(None, (config.model, config.tokenizer, config.merge_lora, config.generation_config))
        if config.speculation and config.speculation.model:
            yield config.speculation.model
    yield from (lora_module(given).lora_path for given in getattr(arguments, "lora_modules", None) or ())
