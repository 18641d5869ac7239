"""Provides a CPU engine that runs steps as a card does: padded to buckets, and overlapped with the host.

With PADDED_DEVICE=cuda in the environment, every such engine of one rank runs in CUDA graphs instead.
"""

import json
import os
import tempfile
from unittest import mock

from hpu_mm import LLM
from hpu_mm.backends import cpu
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.backends.cuda import CudaBackend

PLAN = {"format": 1, "prefill": [[2, 16, 0], [4, 4096, 4096]], "decode": [[2, 16], [4096, 2**20]]}


class OverlappingCpu(CpuBackend):
    overlaps_steps = True


def padded_llm(folder, **options):
    if options.get("tensor_parallel_size", 1) == 1:
        options["device"] = os.environ.get("PADDED_DEVICE", "cpu")
    with (
        tempfile.NamedTemporaryFile("w") as plan,
        mock.patch.object(cpu, "CpuBackend", OverlappingCpu),
        mock.patch.object(CudaBackend, "has_dedicated_memory", False),  # The tests' workers share the GPU.
    ):
        json.dump(PLAN, plan)
        plan.flush()
        llm = exact_llm(folder, bucket_plan=plan.name, **options)
    assert (llm._engine.core.report.pads, llm._engine.core.report.overlaps_steps) == (True, True)
    return llm


def exact_llm(folder, **options):
    return LLM(folder, **{"device": "cpu", "dtype": "float32", **options})


BOTH = [exact_llm, padded_llm]
