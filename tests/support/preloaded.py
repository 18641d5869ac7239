"""Imports the slow modules once with the garbage collector paused, so that no test has to wait for them."""

import importlib

from hpu_mm.utils import gc_control

with gc_control.paused():
    for name in (
        "torch._dynamo",
        "transformers.modeling_utils",
        "transformers.processing_utils",
        "hpu_mm.engine.core",
        "tests.support.scenarios",
    ):
        importlib.import_module(name)
gc_control.freeze_heap()
