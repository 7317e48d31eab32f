"""What a finished trace gives: the graph's text, and how a call's tensors relate to it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .._core.layouts import Layout
from .._core.strides import Strided
from .._ir.graph import TensorType
from .arguments import Argument, Input, Slot
from .assumptions.calls import Assumptions
from .lineage import Lineage
from .objects import Step
from .ops.fallbacks import Fallback
from .recording.log import Read
from .state import Table
from .symbols import Fit, Sizes


class Result(NamedTuple):
    """One result of the graph."""

    type: TensorType
    requires_grad: bool = False
    # If the code wrote to an argument in place and this is its new value, that argument's index.
    writes: int | None = None
    # Whether a stateful object keeps it.
    is_state: bool = False
    # Whether the caller gets it on the CPU, wherever the program runs.
    is_cpu: bool = False
    # The argument that this result appends to, if any. Both have the growing dimension first.
    extends: Argument | None = None
    name: str = ""
    # Whether the code called `retain_grad()` on it.
    retains_grad: bool = False


class Alias(NamedTuple):
    """One of several tensors that share a storage on one device."""

    # The argument that it is, or its index among the results.
    place: int | Argument
    # Equal for those that are the very same tensor.
    tensor: int
    # Equal for those whose gradients are summed in one tensor, in one layout. Otherwise None.
    autograd_base: int | None
    dtype: torch.dtype
    elements: Callable[[Sizes], Strided]


class Code(NamedTuple):
    text: str
    # The text without the bodies of local_maps, which is the part that all ranks must agree on.
    outline: str


class Derivative(NamedTuple):
    # Prints the joint graph, given the indices of the results that receive no gradient, and of
    # those at which the backward is cut, each with the layout of its gradient. With None for
    # the latter, it prints the graph that the call runs.
    render: Callable[[Collection[int], Mapping[int, Layout] | None], Code]
    # The indices of the arguments that get gradients, in the order of those results.
    arguments: list[int]
    lineage: dict[int, Lineage]


@dataclass
class Capture:
    """One traced call: its graph, and what is needed to run it in place of the Python code."""

    code: Code
    arguments: list[Argument]
    results: list[Result]
    # The first step builds the returned value, the next ones a value for each slot in `assigned`,
    # and the rest update the caller's containers. They read the tensors in `leaves`, each of which
    # is a result's index or one of the caller's tensors.
    steps: list[Step]
    leaves: list[int | Input]
    assigned: list[Slot]
    fallbacks: list[Fallback]
    # For the guards: `State.snapshots` and `State.names_read`.
    snapshots: list[tuple[Table, Table]]
    names_read: dict[int, set[str]]
    assumptions: Assumptions
    # The capture of the forward and backward together, which has a `derivative`; or else the reason
    # why there is no backward.
    joint: "Capture | str" = "grad mode was off, or no result requires grad"
    derivative: Derivative | None = None
    # The Python state that the backward reads, which must stay as the forward leaves it.
    backward_reads: Sequence[Read] = ()
    # If the graph has symbolic sizes, which other calls it is valid for.
    fit: Fit | None = None
    # The groups of tensors that share a storage. If one is an argument, that comes first.
    aliases: list[list[Alias]] = field(default_factory=list)
