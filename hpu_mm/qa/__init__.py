"""Shows that a model, on this machine and with these limits, is right, compiles nothing late and fits."""

from hpu_mm.qa.results import CardResult, CheckResult
from hpu_mm.qa.run import record_golden, run_card

__all__ = ["CardResult", "CheckResult", "record_golden", "run_card"]
