"""The engine's face to its callers: all that turns their input into requests. It needs no weights."""

from functools import partial

from hpu_mm.config import EngineConfig
from hpu_mm.inputs.preparer import Preparer
from hpu_mm.inputs.requests import RequestBuilder
from hpu_mm.loading.checkpoint import Repository
from hpu_mm.loading.generation_config import GenerationDefaults
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.lora.conventions import end_ids, read_conventions
from hpu_mm.lora.library import AdapterLibrary
from hpu_mm.worker.model_loader import adapter_targets
from hpu_mm.worker.resolved_config import ResolvedConfig


class Frontend:
    def __init__(self, resolved: ResolvedConfig) -> None:
        self.resolved = resolved
        self.config: EngineConfig = resolved.config
        self.checkpoint = resolved.checkpoint
        self.family = resolved.family
        self.limits = resolved.limits
        self.spec = resolved.spec
        merged = resolved.merged_adapter
        self.tokenizer_files = self._open_tokenizer_files()
        self.tokenizer = Tokenizer(
            self.tokenizer_files, merged.repository if merged else None, self.config.chat_template
        )
        defaults = GenerationDefaults.read(
            self.checkpoint, self.tokenizer, self.family.default_sampling, self.config
        )
        if merged:
            defaults = defaults._replace(
                end_ids=defaults.end_ids | end_ids(merged.repository, self.tokenizer)
            )
        self.default_params = defaults.params
        self.requests = RequestBuilder(
            self.family, self.spec, self.tokenizer, self.limits, defaults, self.config
        )
        self.preparer = Preparer(self.requests, self.config)
        self.adapters = AdapterLibrary(
            self.config,
            adapter_targets(resolved) if self.config.enable_lora else None,
            partial(read_conventions, base=self.checkpoint, tokenizer=self.tokenizer, config=self.config),
        )

    def _open_tokenizer_files(self) -> Repository:
        config = self.config
        if not (config.tokenizer or config.tokenizer_revision):
            return self.checkpoint
        return Repository(config.tokenizer or config.model, config.tokenizer_revision, config.download_dir)
