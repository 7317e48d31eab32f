"""The arguments of the traced graph, and where each call finds the tensor for each."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._core import growing
from .._core.layouts import Layout
from .._ir.graph import Graph, Value
from .._ir.symbolic import Prologue
from .._ir.types import commas, quote
from .cells import Root
from .tensors import Geometry


class Input(NamedTuple):
    """The origin of an argument that the caller passes: its position among the call's tensors."""

    position: int


class Slot(NamedTuple):
    """The origin of a module's parameter, buffer or attribute: its dict and its key."""

    table: dict[str, Any]
    key: str


class Captured(NamedTuple):
    """The origin of any other tensor, such as one in a global variable or a closure."""

    tensor: torch.Tensor


class Seed(NamedTuple):
    """The origin of a random seed, which each call draws from `generator` or the default one."""

    generator: torch.Generator | None


Origin = Input | Slot | Captured | Seed


class Distribution(NamedTuple):
    """An argument's global geometry and its layout. A `layout` of None is left to the plan."""

    geometry: Geometry
    layout: Layout | None
    is_dtensor: bool = False


def moved_name(name: str, grown_dim: int | None) -> str:
    """The graph's name for a tensor that it takes or returns with `grown_dim` moved first."""
    return f"{name}.movedim({grown_dim}, 0)" if grown_dim else name


@dataclass(eq=False)
class Argument:
    """One argument of the graph: `value` is its SSA value, and `cell` its current contents."""

    name: str
    origin: Origin
    distribution: Distribution
    value: Value
    cell: Root
    # The paths of a parameter, of which a tied one has several. Empty for any other tensor.
    paths: list[str] = field(default_factory=list)
    # In an exported graph, the range of values that the example of an index tensor had.
    valid: range | None = None
    # If the call appends to the tensor, the dimension that grows. `value` has that one first.
    grown_dim: int | None = None
    # Whether the caller's tensor is on the CPU. Its gradient must then be returned on the CPU too.
    is_cpu: bool = False
    # Whether a result or a gradient may depend on its values, as none does in `zeros_like(x)`.
    is_used: bool = True

    def attributes(self, graph: Graph, prologue: Prologue | None) -> list[str]:
        """The argument's MLIR attributes."""
        _, layout, is_dtensor = self.distribution
        if layout is not None and self.grown_dim:
            order = growing.to_front(range(self.value.rank), self.grown_dim)
            layout = growing.permuted_layout(layout, order)
        result = [f"dtensor.name = {quote(moved_name(self.name, self.grown_dim))}"]
        if self.paths:
            result = [f"dtensor.parameter = [{commas(map(quote, self.paths))}]"]
        if layout is not None:
            result.append(f"dtensor.layout = {graph.layout(layout)}")
        if is_dtensor and not self.paths:
            result.append("dtensor.distributed")
        if self.valid is not None:
            result.append(f"dtensor.range = array<i64: {self.valid.start}, {self.valid.stop}>")
        if prologue:
            result += prologue.shape_attributes(self.value.shape)
        return result
