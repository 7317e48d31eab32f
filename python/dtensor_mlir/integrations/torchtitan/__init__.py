"""Compiles torchtitan's models, alone or in its trainer.

Importing this package does not import torchtitan.
"""

from .models import parallelize_torchtitan
from .recipes import configure_torchtitan

__all__ = ["configure_torchtitan", "parallelize_torchtitan"]
