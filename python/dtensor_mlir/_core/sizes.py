"""Sizes that may be symbolic.

As in PyTorch, a `torch.SymInt` goes wherever an `int` is annotated. Comparing one adds a guard
to the compilation, and `int()` or `range()` fixes its value. These functions do neither.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from ..errors import Error
from . import torch_internals
from .floats import VaryingFloat, is_varying

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, VaryingFloat)


class NotSymbolic(Error):
    """The code can be compiled only for sizes that are known."""


def is_symbolic(number: Any) -> bool:
    return type(number) in SYMBOLIC


def key(size: int) -> Hashable:
    """A hashable value that is equal for two sizes if they are the same number or expression."""
    if is_varying(size):
        return float, size.step
    return torch_internals.expression_of(size) if is_symbolic(size) else size


def same(first: int, second: int) -> bool:
    """Whether two sizes are known to be equal. If not, they may still be equal in some calls."""
    return bool(key(first) == key(second))


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def example(size: int) -> int:
    """The value that `size` has in the call that is being traced."""
    return torch_internals.example_of(size) if is_symbolic(size) else size


def broadcast(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """The shape that `shapes`, which PyTorch has checked, broadcast to."""
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
    return tuple(result)
