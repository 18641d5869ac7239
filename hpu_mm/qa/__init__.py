"""This package implements `hpu-mm qa` and `hpu-mm doctor`, which check a deployment before sign-off.

A QA card is a YAML file that names a model and the engine's limits. Running the card shows that, on this
machine, the model gives the reference's answers, compiles nothing after warm-up and fits in memory.
"""

from hpu_mm.qa.results import CardResult, CheckResult
from hpu_mm.qa.run import record_golden, run_card

__all__ = ["CardResult", "CheckResult", "record_golden", "run_card"]
