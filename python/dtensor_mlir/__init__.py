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
from ._plans.files import load_cost_model, load_plan, save_plan
from ._tracing.symbols import Size
from ._training.clipping import clip_grad_norm_
from ._training.initialization import single_device_rng
from .auto_planning import auto_plan
from .errors import Error, PlanWarning
from .exporting import Exported, export
from .functions import compile, explain, local_map, redistribute
from .integrations import accelerate as _accelerate  # noqa: F401
from .integrations import comm_debug_internals as _comm_debug  # noqa: F401
from .integrations import peft as _peft  # noqa: F401
from .integrations.diffusers_internals import diffusers_plan
from .integrations.torch_export.programs import export_program
from .integrations.torchtitan import configure_torchtitan, parallelize_torchtitan
from .integrations.transformers.loading import from_pretrained, load_pretrained
from .integrations.transformers.plans import transformers_plan
from .options import CostModel
from .parallelize import parallelize_module
from .report import Collective, EagerModule, Estimate, Launch, Report
from .stateful import register_stateful
from .styles import Boundary, Leaf, NoParallel

__all__ = [
    "Boundary",
    "Collective",
    "ColwiseParallel",
    "CostModel",
    "EagerModule",
    "Error",
    "Estimate",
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
    "auto_plan",
    "backend",
    "clip_grad_norm_",
    "compile",
    "configure_torchtitan",
    "diffusers_plan",
    "explain",
    "export",
    "export_program",
    "from_pretrained",
    "load_cost_model",
    "load_plan",
    "load_pretrained",
    "local_map",
    "parallelize_module",
    "parallelize_torchtitan",
    "redistribute",
    "register_stateful",
    "save_plan",
    "single_device_rng",
    "transformers_plan",
]
