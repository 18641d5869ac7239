"""From a config to a warm engine. Whatever can be refused without the weights is refused first."""

from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.trace import TraceRecorder
from hpu_mm.config import EngineConfig
from hpu_mm.engine.core import Engine
from hpu_mm.engine.defaults import GenerationDefaults
from hpu_mm.inputs.requests import RequestBuilder
from hpu_mm.runner.blueprint import Blueprint
from hpu_mm.runner.worker import Report, Worker
from hpu_mm.tokenizer import Tokenizer


class Startup:
    def __init__(self, config: EngineConfig, backend: Backend) -> None:
        self.blueprint = blueprint = Blueprint.read(config)
        self.tokenizer = Tokenizer(blueprint.checkpoint)
        self.defaults = GenerationDefaults.read(
            blueprint.checkpoint, self.tokenizer, blueprint.family.default_sampling
        )
        self.requests = RequestBuilder(
            blueprint.family,
            blueprint.spec,
            self.tokenizer,
            blueprint.limits,
            self.defaults.end_ids,
            config,
        )
        self._backend = backend

    def profile(self) -> Report:
        return Worker(self.blueprint, self._backend).profile()

    def rehearse(self) -> Report:
        return Worker(self.blueprint, self._backend).start(rehearsal=True)

    def serve(self) -> Engine:
        path = self.blueprint.config.record_trace
        recorder = TraceRecorder(path) if path else None
        worker = Worker(self.blueprint, self._backend)
        worker.start()
        return Engine(worker.runner, self.tokenizer, self.blueprint.config, recorder)
