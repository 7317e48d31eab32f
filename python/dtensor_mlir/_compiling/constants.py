"""Embeds in an exported graph the tensors that a checkpoint of its model would lack."""

import re

import torch
from torch import nn

from .._ir.types import tensor_type
from .._tracing.arguments import Argument, Captured, Distribution, Origin, Slot
from .._tracing.cells import Root
from .._tracing.context import TraceContext
from .._tracing.lifting import Lifter, in_memory
from .._tracing.symbols import Symbols
from ..errors import Error


def _dense(tensor: torch.Tensor) -> str:
    """The tensor's elements in the syntax of MLIR's `dense<...>` attribute."""
    if tensor.numel() == 0:
        return ""
    if tensor.dtype == torch.bool:  # MLIR's versions pack an i1 into hex differently.
        return str(tensor.tolist()).lower()
    # `contiguous()` is not enough: it keeps the negative bit, and any stride of a single element.
    data = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return f'"0x{bytes(data.tolist()).hex().upper()}"'


class ConstantLifter(Lifter):
    """Makes a constant of each tensor that has values and is not in `root.state_dict()`."""

    def __init__(self, context: TraceContext, symbols: Symbols, root: nn.Module | None) -> None:
        super().__init__(context, symbols)
        stored = {} if root is None else root.state_dict(keep_vars=True)
        self._stored = set(map(id, stored.values()))
        self._constants: list[Argument] = []

    def _constant_at(self, origin: Origin) -> torch.Tensor | None:
        if not isinstance(origin, Slot | Captured):
            return None
        tensor = origin.table[origin.key] if isinstance(origin, Slot) else origin.tensor
        is_plain = type(tensor) is torch.Tensor and not (tensor.is_meta or tensor.requires_grad)
        return tensor if is_plain and id(tensor) not in self._stored else None

    def declare(self, name: str, origin: Origin, distribution: Distribution) -> Argument:
        is_fixed = all(isinstance(size, int) for size in distribution.geometry.shape)
        if not is_fixed or (tensor := self._constant_at(origin)) is None:
            return super().declare(name, origin, distribution)
        graph, kind = self.context.graph, in_memory(tuple(tensor.shape), tensor.dtype)
        outer, graph.block, graph.local_map = (graph.block, graph.local_map), graph.body, None
        # An alias writes the elements once, even if each layer has its own copy of a table.
        elements = graph.alias("dense", f"dense<{_dense(tensor)}> : {tensor_type(*kind)}")
        value = graph.emit(f'"arith.constant"() <{{value = {elements}}}> : () ->', *kind)
        cell = Root(graph, self.context.unpack(value, tensor.dtype))
        graph.block, graph.local_map = outer
        self._constants.append(Argument(name, origin, distribution, value, cell))
        return self._constants[-1]

    def refuse_writes(self, text: str) -> None:
        """Raises if the graph `text` reads a constant that the model then changes.

        A buffer that each call overwrites before reading it, as LongRoPE does `inv_freq`, carries
        nothing from one call to the next.
        """
        for constant in self._constants:
            if constant.cell.writes and re.search(rf"{constant.value}\b(?! = )", text):
                raise Error(f"the model writes to {constant.name!r}, so it cannot be a constant")
