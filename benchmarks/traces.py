"""Counts how many graphs Dynamo traces while Llama 3.2 11B Vision starts in compile mode.

    python -m benchmarks.traces

The real model code is traced on meta tensors, so the script needs neither a card nor weights.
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
    """This back end counts each graph that `torch.compile` traces, and then runs the graph uncompiled."""

    traces = 0

    def region(self, function):
        return torch.compile(function, backend=self.count, dynamic=False, fullgraph=True)

    def count(self, graph, inputs):
        self.traces += 1
        return graph.forward

    def watch_peak(self):
        # Peaks are not tracked, because that takes a dispatch mode, under which Dynamo does not trace.
        return nullcontext(Peak(self.memory_in_use()))


class WeightlessWorker(Worker):
    """This worker builds the model on meta tensors, without reading any weights."""

    def _load(self):
        return load_model(self._resolved, self._backend, TensorSource())


if __name__ == "__main__":
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 2**20
    card = TracingCard("bfloat16", 96 * 10**9, 1, graphs=False)
    card.kernels = Kernels()
    resolved = ResolvedConfig.read(EngineConfig(model="tests/support/configs/llama-3.2-11b-vision"))
    report = WeightlessWorker(resolved, card).start()
    print(f"{card.traces} traces for {len(report.buckets)} buckets")
