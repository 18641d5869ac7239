"""`Engine` runs the core and the output processor together, in the thread that calls it."""

import time

from hpu_mm.engine.completion import Completion
from hpu_mm.engine.core import EngineCore
from hpu_mm.engine.output_processor import OutputProcessor
from hpu_mm.inputs.processor import Processor
from hpu_mm.outputs import RequestOutput
from hpu_mm.request import Request


class Engine:
    """This synchronous engine serves `LLM`, QA and benchmarks. It runs a step only when `step` is called."""

    def __init__(self, processor: Processor, core: EngineCore) -> None:
        self.processor = processor
        self.core = core
        self._outputs = OutputProcessor(processor.tokenizer, processor.spec.vocab_size, core.add, core.abort)

    @property
    def has_work(self) -> bool:
        return self.core.has_work

    def add(self, request: Request, arrival_time: float | None = None, client: int = 0) -> RequestOutput:
        """Queues a request, and returns its result, which later steps fill in."""
        return self._outputs.add(request, arrival_time or time.time(), client)

    def step(self) -> list[Completion]:
        """Runs one step, and returns the answers that got a token or ended."""
        return self._outputs.process(self.core.step())

    def abort(self, request_id: str) -> None:
        self._outputs.abort(request_id)

    def abort_all(self) -> None:
        """Aborts every request, and empties the prefix cache and the encoder cache."""
        self.core.abort_all()
        self._outputs.abort_all()

    def close(self) -> None:
        self.core.close()
