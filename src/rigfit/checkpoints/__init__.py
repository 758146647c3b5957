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
from rigfit.checkpoints.failures import MissingModel, UnreadableModel
from rigfit.checkpoints.reading import read_checkpoint

__all__ = [
    "Attention",
    "Checkpoint",
    "DraftRole",
    "Experts",
    "LatentAttention",
    "Layer",
    "MissingModel",
    "Projector",
    "Quantization",
    "Recurrent",
    "Shape",
    "Tensor",
    "UnreadableModel",
    "Weights",
    "read_checkpoint",
]
