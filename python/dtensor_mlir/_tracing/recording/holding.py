"""Looks for what exists only while tracing inside the objects that traced code has made."""

from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core import sizes
from ..tensors import Traced


def _holds(value: Any, is_sought: Callable[[Any], bool], depth: int = 4) -> bool:
    """Whether `value` is what is sought, or contains that within `depth` levels."""
    if is_sought(value):
        return True
    if not depth or isinstance(value, torch.Tensor | torch.nn.Module | type | ModuleType):
        return False
    children: Any = value if isinstance(value, tuple | list | set | frozenset | deque) else ()
    if isinstance(value, slice):
        children = value.start, value.stop, value.step
    elif isinstance(value, dict) or hasattr(value, "__dict__"):
        children = (value if isinstance(value, dict) else vars(value)).values()
    return any(_holds(child, is_sought, depth - 1) for child in children)


def holds_symbol(value: Any) -> bool:
    return _holds(value, sizes.is_symbolic)


def holds_traced(value: Any) -> bool:
    return _holds(value, lambda each: issubclass(type(each), Traced))
