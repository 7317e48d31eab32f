"""Takes a call's arguments apart, to find the call's program and to feed it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .._core import torch_internals, trees
from .._core.floats import is_float_type
from .._runtime import extension


def _open(value: Any) -> tuple[Hashable, Sequence[Any] | None, bool]:
    """Describes a value whose type has the role `OTHER`, which the extension leaves to Python.

    Returns a key for the value itself, its children or None if it is no container, and whether
    code may store into it.
    """
    kind: Any = type(value)
    if is_float_type(kind):
        return kind, None, False
    if isinstance(table := trees.table_of(value), list):
        return (kind, len(table)), table, True
    if table is not None:
        return (kind, tuple(table)), list(table.values()), True
    if (node := trees.split(value)) is None:
        return (trees.fingerprint(value),), None, False
    return (kind, tuple(node.keys), node.context), node.children, False


def _function_modes() -> Hashable:
    """A key for the active modes, which are traced along with the code that they intercept."""
    modes = torch_internals.function_modes()
    return trees.fingerprint([(type(mode), _settings_of(mode)) for mode in modes], depth=6)


def _settings_of(mode: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(mode).items() if name != "prev_mode"}


class Operands:
    """Everything in a call's arguments, in the order of `_tracing.objects.Substitution`.

    Attributes:
        tensors: every tensor, including those in stateful objects such as caches.
        distinct: `tensors` without repeats.
        numbers: every integer. Integers may become symbolic sizes, so they are not in `structure`.
        objects: every list, dict or object that the code may store into.
        opaque: every other object that is not a container, such as a function or a float. A
            float may vary, so `structure` has only its type.
        structure: a key for all the rest: types, lengths, names and constants, and which tensors
            or objects occur twice. It includes the active `TorchFunctionMode`s.
    """

    __slots__ = "distinct", "numbers", "objects", "opaque", "structure", "tensors"
    tensors: list[torch.Tensor]

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        found = extension.flatten((*args, *kwargs.values()), trees.role_of, _open)
        structure, self.tensors, self.distinct, self.numbers, self.objects, self.opaque = found
        self.structure: Hashable = tuple(kwargs), structure
        if torch_internals.has_function_modes():
            self.structure = self.structure, _function_modes()

    @property
    def floats(self) -> list[float]:
        return [each for each in self.opaque if is_float_type(type(each))]

    def release(self) -> None:
        """Drops the references to the arguments, so that state which the call replaced is freed."""
        for held in self.tensors, self.distinct, self.objects, self.opaque:
            held.clear()
