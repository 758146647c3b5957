"""Compute buffers: the tensors that are alive at once while one micro-batch runs through a device's layers.

The terms follow the graphs in src/llama-graph.cpp, and `benchmarks/llamacpp_memory.py` checks their sum.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from rigfit.checkpoints import Attention, LatentAttention, Layer, Shape
from rigfit.engines.llamacpp.cache import Cells, convolved_width, kv_bytes
from rigfit.engines.llamacpp.settings import Settings
from rigfit.engines.llamacpp.weights import Layout
from rigfit.memory import GIB, RAM

_F32 = 4
_RESIDUALS = 6  # hidden-size vectors per token that outlive a block's widest step
_CHUNK_BYTES = GIB  # Vulkan cuts a buffer into pieces of this size, so a larger tensor shares its memory with none


@dataclass(frozen=True, slots=True)
class Compute:
    size_bytes: int
    logits_bytes: int = 0  # the part of it that is there only to hold every token's logits
    unseen_bytes: int = 0  # further memory that some back ends take, and that the engine's estimate leaves out


def compute_buffers(shape: Shape, settings: Settings, cells: Cells, layout: Layout) -> Mapping[str, Compute]:
    kinds = set(shape.layers)
    tokens = cells.ubatch
    residual = _RESIDUALS * shape.hidden_size * _F32 * tokens
    widest = max((_widest_step(shape, layer) for layer in kinds), default=0) * _F32 * tokens + residual
    spans = {cells.kept(layer.attention) for layer in kinds if layer.attention} or {tokens * shape.encoder}
    mask = sum(spans) * tokens * _F32
    logits = 0 if shape.encoder else shape.vocabulary * _F32 * tokens
    kv_of_a_layer = max((kv_bytes(layer, cells, settings.kv_types) for layer in kinds), default=0)

    if settings.flash_attention:  # it reads the mask in 16 bits, cast on the device of the first layer
        later = widest + mask // 2
        first = max(widest + min(mask, widest // 2), mask + residual) + mask // 2
    else:
        later = first = widest + mask + max(spans) * tokens * shape.heads * _F32

    buffers = {}
    helper = layout.gpus[0] if layout.gpus and settings.gpu_reads_prompts else None
    for place in (*layout.gpus, RAM):
        reads_for_host = place == helper and layout.largest_host_tensor_bytes > 0
        has_layers = place in layout.places[:-1] or place in layout.proportions
        size = (first if place == layout.places[0] else later) if has_layers or reads_for_host else 0
        if place == RAM:
            size = max(size, mask + residual)
        elif reads_for_host:
            size += layout.largest_host_tensor_bytes
        if place != RAM and has_layers and not settings.kv_on_gpu:
            size += kv_of_a_layer
        with_logits = size
        if place == layout.places[-1]:
            with_logits = size + logits if logits > _CHUNK_BYTES else max(size, logits + residual)
        unseen = 0
        if place != RAM and has_layers and settings.kv_types != ("f16", "f16"):
            # CUDA's flash attention widens one layer's quantized cache to 16 bits (ggml-cuda/fattn-common.cuh).
            unseen += max((kv_bytes(layer, cells, ("f16", "f16")) for layer in kinds), default=0)
        if place == helper and layout.places[-1] == RAM:
            unseen += logits + shape.vocabulary * shape.hidden_size  # it computes a head that it does not hold
        buffers[place] = Compute(with_logits, with_logits - size, unseen)
    return buffers


def _widest_step(shape: Shape, layer: Layer) -> int:
    """Values per token."""
    steps = [3 * shape.feed_forward_size]  # gate, up and their product
    if experts := shape.experts:
        steps.append(experts.used * max(2 * shape.hidden_size, 3 * experts.width + shape.hidden_size))
    match layer.attention:
        case Attention(key_dim=key_dim, value_dim=value_dim):
            steps.append(shape.heads * 2 * (key_dim + value_dim))
        case LatentAttention(rank=rank, rope_dim=rope_dim):
            steps.append(shape.heads * 3 * (rank + rope_dim) * 7 // 8)
    if layer.recurrent:
        steps.append(5 * convolved_width(layer.recurrent))
    return max(steps)
