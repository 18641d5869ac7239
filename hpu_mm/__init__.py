"""hpu-mm is an inference engine for multimodal models on Intel Gaudi.

Importing this package does not import torch. Intel's stack reads its environment variables when torch is
imported, and the engine must set them first.
"""

from hpu_mm.config.engine_args import EngineArgs
from hpu_mm.engine.async_llm import AsyncLLM
from hpu_mm.engine.llm import LLM
from hpu_mm.errors import ConfigError, DoesNotFitError, EngineError, HpuMmError, ModelError, RequestError
from hpu_mm.inputs.prompt_types import PromptType, TextPrompt, TokensPrompt
from hpu_mm.lora.request import LoRARequest
from hpu_mm.outputs import (
    CompletionOutput,
    DroppedMedia,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    SeenMedia,
    Segment,
    Transcript,
    Word,
)
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ConfigError",
    "DoesNotFitError",
    "DroppedMedia",
    "EmbeddingOutput",
    "EngineArgs",
    "EngineError",
    "HpuMmError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "SeenMedia",
    "Segment",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Transcript",
    "Word",
]
