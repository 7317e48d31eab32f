"""Tensor parallelism for PyTorch, compiled with MLIR."""

from . import _compat  # noqa: F401

# isort: split
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)

from . import backend
from .capture.symbols import Size
from .errors import Error, PlanWarning
from .exporting import Exported, export
from .functions import compile, explain, local_map, redistribute
from .huggingface.loading import from_pretrained, load_pretrained
from .huggingface.plans import transformers_plan
from .options import CostModel
from .plan_files import load_plan
from .pt2.programs import export_program
from .regions import parallelize_module
from .report import Collective, Launch, Report
from .stateful import register_stateful
from .styles import Boundary, Leaf, NoParallel
from .titan import parallelize_torchtitan
from .training.clipping import clip_grad_norm_
from .training.initialization import single_device_rng

__all__ = [
    "Boundary",
    "Collective",
    "ColwiseParallel",
    "CostModel",
    "Error",
    "Exported",
    "Launch",
    "Leaf",
    "NoParallel",
    "PlanWarning",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "Report",
    "RowwiseParallel",
    "SequenceParallel",
    "Size",
    "backend",
    "clip_grad_norm_",
    "compile",
    "explain",
    "export",
    "export_program",
    "from_pretrained",
    "load_plan",
    "load_pretrained",
    "local_map",
    "parallelize_module",
    "parallelize_torchtitan",
    "redistribute",
    "register_stateful",
    "single_device_rng",
    "transformers_plan",
]
