"""Provides a CPU engine that runs steps as a card does: padded to buckets, and overlapped with the host."""

import json
import tempfile
from unittest import mock

from hpu_mm import LLM
from hpu_mm.backends import cpu
from hpu_mm.backends.cpu import CpuBackend

PLAN = {"format": 1, "prefill": [[2, 16, 0], [4, 4096, 4096]], "decode": [[2, 16], [4096, 2**20]]}


class OverlappingCpu(CpuBackend):
    overlaps_steps = True


def padded_llm(folder, **options):
    with tempfile.NamedTemporaryFile("w") as plan, mock.patch.object(cpu, "CpuBackend", OverlappingCpu):
        json.dump(PLAN, plan)
        plan.flush()
        llm = exact_llm(folder, bucket_plan=plan.name, **options)
    assert (llm._engine.core.report.pads, llm._engine.core.report.overlaps_steps) == (True, True)
    return llm


def exact_llm(folder, **options):
    return LLM(folder, **{"device": "cpu", "dtype": "float32", **options})


BOTH = [exact_llm, padded_llm]
