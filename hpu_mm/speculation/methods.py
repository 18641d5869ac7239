"""This module builds the proposer for each `method` of `speculative_config`."""

from hpu_mm.config import EngineConfig
from hpu_mm.executors.base import Executor
from hpu_mm.speculation.draft_model import DraftModelProposer
from hpu_mm.speculation.head import HeadProposer
from hpu_mm.speculation.ngram import NgramProposer
from hpu_mm.speculation.proposer import Proposer
from hpu_mm.worker.worker import StartupReport


def make_proposer(config: EngineConfig, executor: Executor, report: StartupReport) -> Proposer:
    """Returns the host's side of the configured method. The workers have already loaded any drafter."""
    speculation = config.speculation
    assert speculation is not None
    match speculation.method:
        case "draft_model":
            return DraftModelProposer(executor, report, config.enable_prefix_caching)
        case "mtp" | "eagle3":
            return HeadProposer(executor)
        case "ngram":
            lengths = range(speculation.prompt_lookup_min, speculation.prompt_lookup_max + 1)
            return NgramProposer(lengths, report.bounds.vocab_size)
