"""The records that a `Report` lists."""

from dataclasses import dataclass

from .._core.layouts import Layout, Mesh, Shape


@dataclass(frozen=True)
class Collective:
    """A collective that each call of a compiled model runs. `Report.collectives` lists them.

    Attributes:
        kind: "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "permute".
        axes: the names of the mesh axes that it communicates over.
        bytes: the larger of the bytes that a rank sends and the bytes that it receives.
        module: the path of the module that it belongs to.
        source: the position of the model's code that causes it, as "file:line:column".
        reason: why it is needed, in words.
        phase: "forward" or "backward".
        dtype: the type of the elements that are sent, such as "bf16", "f32" or "bool".
        transport: "peer" if GPU kernels do it over each other's memory, "nccl" if NCCL does, and
            "host" between CPU ranks.

    Example::

        >>> report = dtm.explain(model)
        >>> sum(each.bytes for each in report.collectives if "tp" in each.axes)
    """

    kind: str
    axes: list[str]
    bytes: int
    module: str
    source: str
    reason: str
    phase: str
    dtype: str
    transport: str


@dataclass(frozen=True)
class EagerModule:
    """A module whose own code cannot be compiled. `Report.eager_modules` lists them.

    It runs as ordinary Python in every call, and so do the modules above it.

    Attributes:
        module: its path.
        source: the position of the code that cannot be compiled, as "file:line:column".
        reason: why it cannot, in words.

    Example::

        >>> for each in dtm.explain(model).eager_modules:
        ...     print(each.module, each.source, each.reason)
    """

    module: str
    source: str
    reason: str


@dataclass(frozen=True)
class Launch:
    """A kernel launch or a library call that a GPU program makes. `Report.launches` lists them.

    Attributes:
        name: the name of the generated kernel, as a profile shows it, or of the library operation.
        kind: "kernel", "matmul", "attention", "copy" or "collective".
        module: the path of the module that it belongs to.
        source: the position of the model's code that it comes from, as "file:line:column".
        phase: "forward" or "backward".
        bytes: the bytes that it reads and writes.
        flops: the number of its floating-point operations.
        seconds: an estimate of its time, not a measurement. It is for an H100, unless the cost
            model gives other speeds.

    Example::

        >>> report = dtm.explain(graph, target="gpu")
        >>> slowest = max(report.launches, key=lambda launch: launch.seconds)
    """

    name: str
    kind: str
    module: str
    source: str
    phase: str
    bytes: int
    flops: int
    seconds: float


@dataclass(frozen=True)
class Estimate:
    """The estimated time of one call on a GPU, which `Report.estimate` gives.

    It comes from a simulation of the launches on the compute stream and the collective stream. It
    leaves out the host's time, and is not a measurement.

    Attributes:
        seconds: the time from the first launch to the end of the last.
        communication_seconds: the time of all collectives, those over peer memory included.
        exposed_seconds: the part of that time in which the GPU computes nothing.

    Example::

        >>> estimate = dtm.explain(graph, target="gpu").estimate
        >>> estimate.exposed_seconds / estimate.seconds
    """

    seconds: float
    communication_seconds: float
    exposed_seconds: float


@dataclass(frozen=True)
class Link:
    """What joins the ranks of a mesh axis, and the figures that the cost model took for it."""

    axis: str
    name: str
    latency: float
    bandwidth: float
    is_assumed: bool


@dataclass(frozen=True)
class Alternative:
    """The best choice that the compiler rejected in favor of a collective.

    Both times are the cost model's estimates. They cover everything that the choice affects, which
    may include computation.

    Attributes:
        description: the rejected choice, in words.
        seconds: the time with the rejected choice.
        chosen_seconds: the time with the choice that was made.
    """

    description: str
    seconds: float
    chosen_seconds: float


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor of a module, with the layout that the compiler gave it.

    Attributes:
        module: the path of the module.
        role: "input", "parameter" or "result".
        name: the tensor's name or position in that role.
        shape: its global shape.
        dtype: the type of its elements, such as "bf16".
        layout: its placement on each axis of `mesh`.
        mesh: the names and sizes of the mesh's axes.
    """

    module: str
    role: str
    name: str
    shape: Shape
    dtype: str
    layout: Layout
    mesh: Mesh


@dataclass(frozen=True)
class Memory:
    """The peak memory of one program, on the rank with the largest shards.

    Attributes:
        module: the path of the module that the program was compiled from.
        phase: "forward" or "backward".
        parts: the bytes of "parameters", "inputs", "results", "saved", "gradients" and "workspace",
            and of the copies of parameters that are "kept" in other layouts.
    """

    module: str
    phase: str
    parts: dict[str, int]

    @property
    def bytes(self) -> int:
        """The sum of `parts`."""
        return sum(self.parts.values())
