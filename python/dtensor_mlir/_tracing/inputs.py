"""The tensors and numbers that the caller passes, and the layouts that boundaries declare."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from .._core import layouts, sizes
from .._core.layouts import Layout
from .._core.local_shards import known_shard
from ..errors import error_here
from .arguments import Argument, Distribution, Input, Slot
from .lifting import Lifter
from .restarts import FoundShard
from .symbols import Fit, Symbols
from .tensors import Traced


class Inputs:
    """Makes the stand-ins for a call's arguments, and keeps them in the caller's order."""

    def __init__(self, lifter: Lifter, symbols: Symbols) -> None:
        self._lifter, self._symbols = lifter, symbols
        self.tensors: list[Traced] = []
        self._sizes: list[int] = []
        self._numbers: list[int] = []
        # By position: the plain tensors, whose layout is unknown, and the first layout that a
        # boundary declared for each, with a description of that boundary.
        self._plain: dict[int, Argument] = {}
        self._declared: dict[int, tuple[Layout, str]] = {}

    def stand_in(
        self, shards: Mapping[int, Distribution], name: str, value: torch.Tensor | float
    ) -> Traced | float:
        """What the code sees in place of the argument `value`. A number may become symbolic."""
        if isinstance(value, float):
            return self._symbols.float_argument(name, value)
        if isinstance(value, int):
            self._numbers.append(self._symbols.size(name, value))
            return self._numbers[-1]
        position = len(self.tensors)
        origin = Input(position)
        traced, argument = self._lifter.lift(value, name, origin, shards.get(position))
        has_layout = isinstance(value, DTensor) or known_shard(value)
        if argument.origin == origin and not has_layout:
            traced.straight_from, self._plain[position] = position, argument
        self.tensors.append(traced)
        self._lifter.num_inputs += 1
        self._sizes += argument.distribution.geometry.shape
        return traced

    def declare_layout(self, tensor: Traced, declared: Layout, what: str) -> None:
        """Handles a boundary that declares the layout of `tensor`.

        If `tensor` is a plain argument of the call, the declaration says that the caller passed
        this rank's shard. The trace then restarts with the whole tensor's shape.
        """
        position = tensor.straight_from
        if position is None or tensor.cell.root.writes or self._lifter.context.exported:
            return
        if layouts.misfit(declared, tensor.ndim, tensor.dtype):
            return
        layout = layouts.normalized(declared, tensor.ndim)
        argument = self._plain[position]
        first, by = self._declared.setdefault(position, (layout, what))
        if first != layout:
            raise error_here(
                f"the argument {argument.name!r} is declared {layouts.spell(first)} as {by}, "
                f"but {layouts.spell(layout)} as {what}; pass a DTensor, or declare one layout"
            )
        if layout != argument.distribution.layout:
            raise FoundShard(position, layout, f"the argument {argument.name!r}, as {what},")

    def fit(self) -> Fit | None:
        """Which later calls the trace is valid for, or None if it has no symbolic size."""
        extents, slots = [*self._sizes, *self._numbers], []
        for argument in self._lifter.arguments:
            shape = argument.distribution.geometry.shape
            if isinstance(argument.origin, Slot) and any(map(sizes.is_symbolic, shape)):
                slots.append(argument.origin)
                extents += shape
        return self._symbols.fit(extents, slots)
