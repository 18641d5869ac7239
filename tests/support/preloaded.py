"""Spares every test the seconds of these imports, and of collecting garbage among them."""

import importlib

from hpu_mm import collector

with collector.paused():
    for name in (
        "torch._dynamo",
        "transformers.modeling_utils",
        "transformers.processing_utils",
        "hpu_mm.engine.startup",
        "tests.support.scenarios",
    ):
        importlib.import_module(name)
collector.settle()
