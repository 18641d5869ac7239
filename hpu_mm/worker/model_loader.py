"""The model loader builds a model on a device from a checkpoint, with its quantization and LoRA applied."""

import logging
import re
from functools import partial

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.errors import DoesNotFitError, ModelError
from hpu_mm.layers.experts import built_experts
from hpu_mm.layers.linear import Linear, built_linears
from hpu_mm.layers.lora import Adapters, LoraSlots
from hpu_mm.layers.pooler import Pooler, label_ids
from hpu_mm.layers.weights import Weights, full_shape
from hpu_mm.loading.tensor_sources import RandomTensors, TensorFiles, TensorSource
from hpu_mm.lora.library import AdaptableModel
from hpu_mm.lora.merge import MergedTensors
from hpu_mm.models.drafters.protocol import DraftHead
from hpu_mm.models.protocol import Decoder, Model
from hpu_mm.runner.runner import LoadedModel
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.progress import Progress
from hpu_mm.worker.resolved_config import ResolvedConfig

logger = logging.getLogger(__name__)


def load_within_budget(resolved: ResolvedConfig, backend: Backend) -> LoadedModel:
    """Loads this rank's part of the model, and raises `DoesNotFitError` if the weights exceed the budget.

    The weights' size is estimated first, so that a model that is too large is refused before any tensor is
    read. That check is skipped for a multimodal model whose limits allow no media, because its encoder is not
    loaded.
    """
    config = resolved.config
    itemsize = backend.dtype.itemsize
    if resolved.family.has_experts and not backend.kernels.has_fp8_experts:
        estimated_bytes(resolved, backend)  # This dry run refuses FP8 experts before any weight is fetched.
    source: TensorSource
    if config.load_format == "dummy":
        logger.warning("The weights are random, as load_format is dummy")
        source = RandomTensors()
    else:
        # An adapter is merged into the exact weights, so that their sum is rounded only once.
        is_exact = resolved.merged_adapter or itemsize > 2
        source = resolved.tensor_files(torch.float32 if is_exact else backend.dtype)
    if isinstance(source, TensorFiles) and not (config.quantization or resolved.head or resolved.pooling):
        share = source.nbytes(itemsize, 1 if backend.has_fp8 else itemsize) // backend.group.size
    else:
        share = estimated_bytes(resolved, backend)
    packing = resolved.int4_format
    if isinstance(source, TensorFiles) and not source.is_packed:
        packing = None  # A copy that was dequantized may have kept its quantization config.
    budget = backend.memory_budget(config.gpu_memory_utilization) - backend.memory_in_use()
    too_large = DoesNotFitError(
        f"the weights of {resolved.checkpoint.name} take {format_bytes(share)} a device"
        f"{' once they are widened from 4 bits' * bool(packing)}, and the budget "
        f"is {format_bytes(max(budget, 0))}; raise tensor_parallel_size or gpu_memory_utilization"
        f"{', or use dtype bfloat16' * (itemsize > 2)}"
        f"{', or set quantization to fp8' * (backend.has_fp8 and not resolved.has_fp8_weights)}"
        f"{', or lower max_loras or max_lora_rank' * config.enable_lora}"
    )
    loads_all = resolved.limits.allows_media or not resolved.family.inputs
    if loads_all and share > budget:
        raise too_large
    progress = Progress("Loading the weights", is_shown=backend.group.rank == 0)
    with backend.on_out_of_memory(lambda: too_large), progress:
        loaded = load_model(resolved, backend, source)
    if packing and isinstance(source, TensorFiles) and not backend.group.rank:
        logger.info(
            "The 4-bit %s weights were widened to %s: the files hold %s, and the model takes %s a device",
            packing.method,
            "FP8" if config.quantization and backend.has_fp8 else config.card_dtype,
            format_bytes(source.stored_bytes),
            format_bytes(loaded.weights_bytes),
        )
    return loaded


def load_model(resolved: ResolvedConfig, backend: Backend, source: TensorSource) -> LoadedModel:
    """Builds the model on `backend` from the tensors of `source`, with LoRA slots if they are enabled.

    Raises `ModelError` if the model leaves one of the checkpoint's weights unread without expecting to.
    """
    head_source = _head_source(resolved, backend, source)  # A missing head is refused before the long wait.
    quantizes = partial(_quantizes, resolved, backend.has_fp8 and not source.is_checkpoint)
    weights = Weights(
        with_merged_adapter(resolved, source), backend, quantizes, label_ids=_label_ids(resolved)
    )
    decoder, encoder = resolved.family.load(weights, resolved.spec, resolved.limits)
    weights.source.require_all_read(resolved.unused_tensors)
    weights_bytes = _loaded_bytes(weights, sum(source.elements_read.values()))
    head, head_bytes = _load_head(resolved, backend, head_source, decoder)
    adapters = _add_slots(resolved, backend, built_linears(weights)) if resolved.config.enable_lora else None
    pooler = _load_pooler(resolved, weights, decoder)
    weights_bytes += pooler.nbytes if pooler else 0
    model = Model(resolved.spec, decoder, encoder, adapters, pooler)
    return LoadedModel(model, backend, weights_bytes + head_bytes, resolved.config.encoder_graphs, head)


def with_merged_adapter(resolved: ResolvedConfig, source: TensorSource) -> TensorSource:
    """Returns a tensor source that adds the `merge_lora` adapter to the weights, if there is one."""
    if resolved.merged_adapter is None:
        return source
    return MergedTensors(source, resolved.merged_adapter, resolved.family.current_name)


def adapter_targets(resolved: ResolvedConfig) -> AdaptableModel:
    """Returns the names and shapes of the linear layers against which a LoRA adapter is checked.

    The model is built on the meta device, so no weights are read.
    """
    family = resolved.family
    weights = Weights(TensorSource(), _meta_backend(resolved), label_ids=_label_ids(resolved))
    family.load(weights, resolved.spec, resolved.limits)
    parts = [part for linear in built_linears(weights) for part in linear.parts]
    shapes = {family.current_name(part.name): full_shape((part.outputs, part.inputs)) for part in parts}
    return AdaptableModel(
        shapes, resolved.unused_tensors, family.current_name, partial(_equals_base, resolved)
    )


def estimated_bytes(resolved: ResolvedConfig, backend: Backend) -> int:
    """Returns the size of one rank's weights on `backend`, from a dry run that needs only the config."""
    meta = _meta_backend(resolved)
    meta.has_fp8 = backend.has_fp8
    meta.kernels.has_fp8_experts = backend.kernels.has_fp8_experts
    return load_model(resolved, meta, TensorSource()).weights_bytes


def _label_ids(resolved: ResolvedConfig) -> tuple[int, ...] | None:
    return label_ids(resolved.pooling) if resolved.pooling else None


def _load_pooler(resolved: ResolvedConfig, weights: Weights, decoder: Decoder) -> Pooler | None:
    """Returns the pooler of an embedder or a reranker, or None for a model that generates."""
    if not (pooling := resolved.pooling):
        return None
    if not decoder.can_pool:
        raise ModelError(
            f"the decoder of {resolved.checkpoint.name}, {type(decoder).__name__}, cannot embed or rerank; "
            "set runner to generate, or use a model such as Qwen3-Embedding"
        )
    if pooling.task == "score":
        return Pooler(weights, pooling, lambda hidden: decoder.logits(hidden, None))
    return Pooler(weights, pooling, decoder.final_norm)


def _head_source(resolved: ResolvedConfig, backend: Backend, target: TensorSource) -> TensorSource:
    """Returns the source of any draft head's tensors, which may be `target`, the source of the model's."""
    if not resolved.head:
        return target
    if not target.is_checkpoint:
        return type(target)()  # A head's tensors may have the same names as its target's.
    return resolved.head.tensor_files(backend.dtype) or target


def _load_head(
    resolved: ResolvedConfig, backend: Backend, source: TensorSource, target: Decoder
) -> tuple[DraftHead | None, int]:
    """Returns this rank's part of any draft head, which gets no LoRA slots, and the size of its weights."""
    family, spec, speculation = resolved.head, resolved.spec.head, resolved.config.speculation
    if not (family and spec and speculation):
        return None, 0
    # The target's quantization config describes only a head that lies in the target's checkpoint.
    by_config = backend.has_fp8 and not source.is_checkpoint and not speculation.model
    weights = Weights(source, backend, partial(_quantizes, resolved, by_config))
    read_before = sum(source.elements_read.values())
    head = family.load(weights, target, spec, resolved.limits)
    if not read_before:  # A source that the target has read too was checked with the target.
        source.require_all_read(family.unused_tensors)
    return head, _loaded_bytes(weights, sum(source.elements_read.values()) - read_before)


def _loaded_bytes(weights: Weights, elements: int) -> int:
    """Returns the size on the device of the `elements` that were read through `weights`."""
    itemsize = weights.backend.dtype.itemsize
    saved_by_fp8 = sum(x.shape[0] * x.shape[1] * itemsize - x.weight.nbytes for x in built_linears(weights))
    saved_by_fp8 += sum(mlp.parameters * itemsize - mlp.nbytes for mlp in built_experts(weights))
    return elements * itemsize - saved_by_fp8


def _quantizes(resolved: ResolvedConfig, by_config: bool, name: str) -> bool:
    """Returns whether the weight `name`, of a linear layer or of experts, should be quantized to FP8.

    `quantization` covers every layer outside the media tower. `by_config` is for a model built without its
    checkpoint's tensors, which takes its FP8 layers from the quantization config.
    """
    family = resolved.family
    if resolved.config.quantization and not re.search(family.tower_tensors, name):
        return True
    if not (by_config and resolved.fp8_format):
        return False
    module = name.removesuffix(".weight")
    return not any(map(resolved.fp8_format.ignores, (module, family.current_name(module))))


def _add_slots(resolved: ResolvedConfig, backend: Backend, linears: list[Linear]) -> Adapters:
    """Gives every linear layer `max_loras` LoRA slots, and returns the `Adapters` that fills them."""
    config = resolved.config
    by_map = []
    for linear in linears:
        linear.lora = LoraSlots(backend, linear.parts, linear.shape, config.max_loras, config.max_lora_rank)
        by_map.append((linear.lora, [resolved.family.current_name(part.name) for part in linear.parts]))
    return Adapters(backend, config.max_loras, by_map)


def _equals_base(resolved: ResolvedConfig, name: str, tensor: Tensor) -> bool:
    """Returns whether a full tensor that an adapter stores equals the base model's tensor of that name.

    peft saves the whole weight of an output head that it adapts, although training has not changed it.
    """
    files = resolved.tensor_files()
    stored = [key for key in files.shapes if resolved.family.current_name(key) == name]
    # A tied output head is stored only as the embedding.
    stored = stored or [key for key in files.shapes if key.endswith("embed_tokens.weight")]
    shape = tuple(tensor.shape)
    return any(
        files.shapes[key] == shape
        and torch.allclose(files.read(key, shape, ()).to(tensor.dtype), tensor, rtol=0, atol=1e-7)
        for key in stored
    )


def _meta_backend(resolved: ResolvedConfig) -> MetaBackend:
    """Returns a back end whose tensors have no data, on which a model can be sized without its weights."""
    return MetaBackend(resolved.config.card_dtype, 0, resolved.config.tensor_parallel_size, graphs=False)
