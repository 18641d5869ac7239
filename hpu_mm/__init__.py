"""An inference engine for multimodal models on Intel Gaudi.

Importing this package does not import torch: Intel's stack reads its environment at that moment.
"""

from hpu_mm.engine.llm import LLM
from hpu_mm.errors import ConfigError, DoesNotFitError, HpuMmError, ModelError, RequestError
from hpu_mm.outputs import CompletionOutput, Logprob, RequestOutput, Segment, Transcript
from hpu_mm.sampling_params import SamplingParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CompletionOutput",
    "ConfigError",
    "DoesNotFitError",
    "HpuMmError",
    "Logprob",
    "ModelError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "Transcript",
]
