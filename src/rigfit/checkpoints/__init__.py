"""Models on disk and on the hub, known from their headers alone.

This package knows nothing of engines.
"""

from rigfit.checkpoints.checkpoint import (
    Attention,
    Checkpoint,
    DraftRole,
    Experts,
    LatentAttention,
    Layer,
    Projector,
    Quantization,
    Recurrent,
    Shape,
    Tensor,
    Weights,
)

__all__ = [
    "Attention",
    "Checkpoint",
    "DraftRole",
    "Experts",
    "LatentAttention",
    "Layer",
    "Projector",
    "Quantization",
    "Recurrent",
    "Shape",
    "Tensor",
    "Weights",
]
