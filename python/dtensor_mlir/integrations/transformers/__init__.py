"""Plans, checkpoints, attention masks and sampling for Hugging Face models.

Importing this package registers what it adds to planning and tracing. It does not import
transformers.
"""

from torch import nn

from ..._core.late_imports import when_imported
from ...parallelize import Integration, register_integration
from . import (
    batching_internals,
    examples,
    masks,
    multimodal,
    padding,
    resizing,
    results,  # noqa: F401
    sampling,
    saving,
    windows,  # noqa: F401
)


def _after_planning(module: nn.Module) -> None:
    saving.enable(module)
    masks.enable(module)
    multimodal.enable(module)
    sampling.enable(module)
    when_imported("transformers.modeling_utils", resizing.PATCHES.install)
    when_imported(batching_internals.LIBRARY, batching_internals.PATCHES.install)


register_integration(Integration(_after_planning, padding.specializer, examples.typical_call))
