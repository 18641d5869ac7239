"""Counts Dynamo's traces during the start-up of 11B in compile mode. Run it as `python -m benchmarks.traces`.

It traces the real model code on tensors without data, so it needs neither a card nor weights.
"""

from contextlib import nullcontext

import torch

from hpu_mm.backends.base import Peak
from hpu_mm.backends.kernels import Kernels
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.config import EngineConfig
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig
from hpu_mm.worker.worker import Worker


class TracingCard(MetaBackend):
    traces = 0

    def region(self, function):
        return torch.compile(function, backend=self.count, dynamic=False, fullgraph=True)

    def count(self, graph, inputs):
        self.traces += 1
        return graph.forward

    def watch_peak(self):
        return nullcontext(Peak(self.memory_in_use()))  # Dynamo does not trace under a dispatch mode


class WorkerOnPaper(Worker):
    def _load(self):
        return load_model(self._resolved, self._backend, TensorSource())


if __name__ == "__main__":
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 2**20
    card = TracingCard("bfloat16", 96 * 10**9, 1, graphs=False)
    card.kernels = Kernels()
    resolved = ResolvedConfig.read(EngineConfig(model="tests/support/configs/llama-3.2-11b-vision"))
    report = WorkerOnPaper(resolved, card).start()
    print(f"{card.traces} traces for {len(report.buckets)} buckets")
