"""Makes Accelerate, and the trainers that are built on it, see a planned model as tensor-parallel.

Importing this package does not import either library.
"""

from torch import nn

from ..._core.late_imports import when_imported
from ...parallelize import Integration, register_integration
from . import accelerator, trainer


def _after_planning(_: nn.Module) -> None:
    when_imported("accelerate", accelerator.PATCHES.install)
    when_imported("transformers.trainer", trainer.PATCHES.install)


register_integration(Integration(_after_planning))
