"""Tensor parallelism for PyTorch, compiled with MLIR."""

from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)

from .errors import Error, PlanWarning
from .exporting import Exported, export
from .styles import Boundary, Leaf, NoParallel

__all__ = [
    "Boundary",
    "ColwiseParallel",
    "Error",
    "Exported",
    "Leaf",
    "NoParallel",
    "PlanWarning",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "export",
]
