"""What a user may tell the compiler besides the plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ._core.layouts import Mesh
from ._ir.types import element_type
from .errors import Error

# One number for all mesh axes, or one for each: in the mesh's order, or by name.
PerAxis = float | Sequence[float] | Mapping[str, float]

_LINKS = "nvlink", "pcie", "network", "shared_memory", "tcp"
_REDUCE_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

DISABLE = "DTENSOR_MLIR_DISABLE"


def disabled_by_environment() -> str:
    """The names of the optimizations that are switched off, with commas between them."""
    return os.environ.get(DISABLE, "")


def _per_axis(given: Any, mesh: Mesh, what: str) -> list[Any]:
    """A dict may name the axes of a larger mesh too, and may leave out an axis of one rank."""
    if isinstance(given, Mapping):
        unused = list(given.values())[:1]
        values = [
            each
            for name, ranks in zip(mesh.names, mesh.shape, strict=True)
            for each in ([given[name]] if name in given else unused if ranks == 1 else [])
        ]
    elif isinstance(given, Sequence) and not isinstance(given, str):
        values = list(given)
    else:
        values = [given] * len(mesh.names)
    if len(values) != len(mesh.names):
        one = "link" if what == "links" else "number"
        raise Error(f"the {what} {given!r} is not one {one} for each axis of the mesh ({mesh})")
    return values


def _number(given: object, what: str, may_be_zero: bool) -> str:
    if not isinstance(given, int | float) or not 0 <= given < 1e300 or not (given or may_be_zero):
        raise Error(f"{what} cannot be {given!r}")
    return f"{given:.9e}"


def _link(given: object) -> str:
    if given not in _LINKS:
        raise Error(f"a link is one of {', '.join(_LINKS)}, not {given!r}")
    return f'"{given}"'


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The costs by which the compiler chooses layouts, collectives and their order.

    A cost model changes how fast a program runs, and not what it computes. A field that is `None`
    takes the compiler's default. `links`, `latency` and `bandwidth` are one value for all mesh
    axes, a sequence in the mesh's order, or a dict by axis name. `load_cost_model` reads one that
    `python -m dtensor_mlir measure` has written.

    Attributes:
        links: what joins the ranks, which gives the defaults of `latency` and `bandwidth`:
            "nvlink", "pcie" or "network" for GPUs, and "shared_memory" or "tcp" for CPU ranks. A
            running model finds its own.
        latency: the seconds that it takes to start a collective.
        bandwidth: the bytes per second that a collective transfers.
        peer_latency: the seconds that it takes to start a collective over the peer memory of GPUs.
        memory_limit: the most bytes that an intermediate buffer of a redistribution may take,
            unless its source or its result is larger than that.
        flops: the floating-point operations per second of a matmul.
        f32_flops: the same for inputs of more than 16 bits, if it differs.
        memory_bandwidth: the bytes per second that a rank reads or writes in its own memory.
        overlap: whether a rank can compute while its collectives run.
        schedule_memory: the most bytes that may stay alive for longer because collectives were
            reordered.

    Example::

        >>> costs = dtm.CostModel(links={"dp": "network", "tp": "pcie"}, latency=20e-6)
        >>> model = dtm.parallelize_module(model, mesh, plan, cost_model=costs)
    """

    links: str | Sequence[str] | Mapping[str, str] | None = None
    latency: PerAxis | None = None
    bandwidth: PerAxis | None = None
    peer_latency: float | None = None
    memory_limit: int | None = None
    flops: float | None = None
    f32_flops: float | None = None
    memory_bandwidth: float | None = None
    overlap: bool | None = None
    schedule_memory: int | None = None

    def attribute(self, mesh: Mesh) -> str:
        """Checks the fields, and returns them as the text of a `#dtensor.cost_model` on `mesh`."""
        fields = []
        if self.links is not None:
            fields.append(
                f"links = [{', '.join(map(_link, _per_axis(self.links, mesh, 'links')))}]"
            )
        for what in ("latency", "bandwidth"):
            if (given := getattr(self, what)) is not None:
                each = (
                    _number(n, f"a {what}", what == "latency") for n in _per_axis(given, mesh, what)
                )
                fields.append(f"{what} = [{', '.join(each)}]")
        for what in ("memory_limit", "schedule_memory"):
            if (limit := getattr(self, what)) is not None:
                if not isinstance(limit, int) or not 0 <= limit < 2**63:
                    raise Error(f"a memory limit is a number of bytes, not {limit!r}")
                fields.append(f"{what} = {limit}")
        for what in ("peer_latency", "flops", "f32_flops", "memory_bandwidth"):
            if (given := getattr(self, what)) is not None:
                fields.append(f"{what} = {_number(given, what, what == 'peer_latency')}")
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

    def costs(self, found: CostModel | None) -> CostModel | None:
        """`found` is what the ranks know of their machine. The fields that the user gives win."""
        if not isinstance(self.cost_model, CostModel | None):
            raise Error(f"cost_model takes a dtm.CostModel, not {self.cost_model!r}")
        if not found:
            return self.cost_model
        given = vars(self.cost_model or found)
        return replace(found, **{k: v for k, v in given.items() if v is not None})

    def function_attributes(self, mesh: Mesh, found: CostModel | None = None) -> list[str]:
        attributes, costs = [], self.costs(found)
        if costs is not None:
            attributes.append(f"dtensor.cost_model = {costs.attribute(mesh)}")
        if self.reduce_dtype is not None:
            if not any(self.reduce_dtype is dtype for dtype in _REDUCE_DTYPES):
                choices = ", ".join(map(str, _REDUCE_DTYPES))
                raise Error(f"reduce_dtype takes {choices} or None, not {self.reduce_dtype!r}")
            attributes.append(f"dtensor.reduce_dtype = {element_type(self.reduce_dtype)}")
        return attributes
