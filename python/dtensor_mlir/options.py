"""What a user may tell the compiler besides the plan."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ._core.layouts import Mesh
from ._ir.types import element_type
from .errors import Error

# One number for all mesh axes, or one for each: in the mesh's order, or by name.
PerAxis = float | Sequence[float] | Mapping[str, float]

_REDUCE_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

DISABLE = "DTENSOR_MLIR_DISABLE"


def disabled_by_environment() -> str:
    """The names of the optimizations that are switched off, with commas between them."""
    return os.environ.get(DISABLE, "")


def _per_axis(given: PerAxis, mesh: Mesh, what: str) -> list[float]:
    if isinstance(given, Mapping):
        numbers = [given[name] for name in mesh.names] if set(given) == set(mesh.names) else []
    else:
        numbers = list(given) if isinstance(given, Sequence) else [given] * len(mesh.names)
    if len(numbers) != len(mesh.names):
        raise Error(f"the {what} {given!r} is not one number for each axis of the mesh ({mesh})")
    for number in numbers:
        valid = isinstance(number, int | float) and 0 <= number < math.inf
        if not valid or (number == 0 and what == "bandwidth"):
            raise Error(f"a {what} cannot be {number!r}")
    return numbers


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The costs by which the compiler chooses layouts, collectives and their order.

    A cost model changes how fast a program runs, and not what it computes. A field that is `None`
    takes the compiler's default. `latency` and `bandwidth` are one number for all mesh axes, a
    sequence in the mesh's order, or a dict by axis name.

    Attributes:
        latency: the seconds that it takes to start a collective.
        bandwidth: the bytes per second that a collective transfers.
        memory_limit: the most bytes that an intermediate buffer of a redistribution may take,
            unless its source or its result is larger than that.
        flops: the floating-point operations per second of a matmul.
        overlap: whether a rank can compute while its collectives run.
        schedule_memory: the most bytes that may stay alive for longer because collectives were
            reordered.

    Example::

        >>> costs = dtm.CostModel(latency=20e-6, bandwidth={"dp": 25e9, "tp": 370e9})
        >>> model = dtm.parallelize_module(model, mesh, plan, cost_model=costs)
    """

    latency: PerAxis | None = None
    bandwidth: PerAxis | None = None
    memory_limit: int | None = None
    flops: float | None = None
    overlap: bool | None = None
    schedule_memory: int | None = None

    def attribute(self, mesh: Mesh) -> str:
        """Checks the fields, and returns them as the text of a `#dtensor.cost_model` on `mesh`."""
        fields = [
            f"{what} = [{', '.join(f'{number:.9e}' for number in _per_axis(given, mesh, what))}]"
            for what, given in (("latency", self.latency), ("bandwidth", self.bandwidth))
            if given is not None
        ]
        for what in ("memory_limit", "schedule_memory"):
            if (limit := getattr(self, what)) is not None:
                if not isinstance(limit, int) or not 0 <= limit < 2**63:
                    raise Error(f"a memory limit is a number of bytes, not {limit!r}")
                fields.append(f"{what} = {limit}")
        if self.flops is not None:
            if not isinstance(self.flops, int | float) or not 0 < self.flops < math.inf:
                raise Error(f"flops cannot be {self.flops!r}")
            fields.append(f"flops = {self.flops:.9e}")
        if self.overlap is not None:
            if not isinstance(self.overlap, bool):
                raise Error(f"overlap is True or False, not {self.overlap!r}")
            fields.append(f"overlap = {str(self.overlap).lower()}")
        return f"#dtensor.cost_model<{', '.join(fields)}>"


class Options(NamedTuple):
    """The keyword arguments that `parallelize_module`, `compile` and `export` share."""

    strict: bool = False
    cost_model: CostModel | None = None
    reduce_dtype: torch.dtype | None = None
    # Whether code that cannot be compiled runs eagerly. Only a planned module's can.
    has_eager_fallback: bool = False

    def over(self, earlier: "Options") -> "Options":
        """Returns these options, with each one that is not set taken from `earlier`."""
        return Options._make(ours or theirs for ours, theirs in zip(self, earlier, strict=True))

    def function_attributes(self, mesh: Mesh) -> list[str]:
        attributes = []
        if self.cost_model is not None:
            if not isinstance(self.cost_model, CostModel):
                raise Error(f"cost_model takes a dtm.CostModel, not {self.cost_model!r}")
            attributes.append(f"dtensor.cost_model = {self.cost_model.attribute(mesh)}")
        if self.reduce_dtype is not None:
            if not any(self.reduce_dtype is dtype for dtype in _REDUCE_DTYPES):
                choices = ", ".join(map(str, _REDUCE_DTYPES))
                raise Error(f"reduce_dtype takes {choices} or None, not {self.reduce_dtype!r}")
            attributes.append(f"dtensor.reduce_dtype = {element_type(self.reduce_dtype)}")
        return attributes
