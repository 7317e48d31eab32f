"""The tensors that a program fills, and how they are wrapped for its caller."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._core import growing, layouts, torch_internals
from .._core.layouts import Layout, Place, Shape
from .._core.local_shards import ShardInfo, remember_shard
from .._ranks.world import World
from .._runtime import internals
from .._runtime.devices import Device
from .._tracing.results import Result
from .._tracing.symbols import Sizes
from ..stateful import StateTensor
from .program import Program

# The dtypes by their names in a manifest, which has no unsigned ones. That does no harm, since this
# is only used for values that are saved for the backward, and Python never reads those.
_DTYPES = {
    **{"bool": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32},
    **{"i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16},
    **{"f32": torch.float32, "f64": torch.float64},
}


# Placements are slow to compare, unless they are the same objects.
_placements = functools.lru_cache(maxsize=256)(layouts.to_placements)


def layout_in(record: dict[str, Any], world: World) -> Layout:
    return tuple(Place(**place) for place in record["placements"]) or world.mesh.replicated()


def _allocator(device: Device, shape: Shape, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    if device.target == "cpu":
        return internals.cpu_allocator(shape, dtype)
    return lambda: device.empty(shape, dtype)


class Output(NamedTuple):
    """This rank's shard of a result, for one set of sizes."""

    shape: Shape
    dtype: torch.dtype
    allocate: Callable[[], torch.Tensor]
    # If there is a spec, the caller gets a DTensor of the class `wrapper`.
    spec: torch_internals.DTensorSpec | None = None
    wrapper: type[DTensor] = DTensor
    # What `local_shards` records, if the caller gets a plain tensor that is a shard.
    shard: ShardInfo | None = None
    # Whether the program runs on a GPU, and the caller gets this on the CPU.
    moves_to_cpu: bool = False
    # How it lies in memory, if it extends an argument.
    rows: growing.Rows | None = None

    def wrap(self, data: torch.Tensor) -> torch.Tensor:
        if self.moves_to_cpu:
            data = data.cpu()
        if self.shard is not None:
            remember_shard(data, self.shard)
        if self.spec is None:
            return data
        return torch_internals.make_dtensor(data, self.spec, self.wrapper)


class ResultSpec(NamedTuple):
    """Everything about a result but its sizes.

    The caller gets it as a DTensor of the class `wrapper`, as a plain tensor that is remembered to
    be a shard, or as a bare plain tensor.
    """

    rank: int
    dtype: torch.dtype
    layout: Layout
    wrapper: type[DTensor] | None = None
    is_shard: bool = False
    moves_to_cpu: bool = False
    grown_dim: int | None = None

    @property
    def is_bare(self) -> bool:
        return not (self.wrapper or self.is_shard or self.moves_to_cpu)

    @staticmethod
    def of(result: Result, record: dict[str, Any], world: World) -> "ResultSpec":
        shape, dtype = result.type
        spec = ResultSpec(len(shape), dtype, layout_in(record, world)).placed(result.is_cpu, world)
        if result.extends and (dim := result.extends.grown_dim) is not None:
            layout = growing.permuted_layout(spec.layout, growing.from_front(range(spec.rank), dim))
            spec = spec._replace(layout=layout, grown_dim=dim)
        is_whole = layouts.is_replicated(spec.layout)
        if result.writes is not None or world.device_mesh is None:
            return spec
        if result.is_state:
            return spec if is_whole else spec._replace(wrapper=StateTensor)
        if record["distributed"]:
            return spec._replace(wrapper=growing.GrowingDTensor if result.extends else DTensor)
        return spec._replace(is_shard=not is_whole)

    @staticmethod
    def saved(record: dict[str, Any], world: World) -> "ResultSpec":
        return ResultSpec(len(record["shape"]), _DTYPES[record["dtype"]], layout_in(record, world))

    def placed(self, is_cpu: bool, world: World) -> "ResultSpec":
        """A copy that sets `moves_to_cpu`, given whether the traced tensor was on the CPU."""
        return self._replace(moves_to_cpu=is_cpu and world.device.where.type != "cpu")

    def output(self, shape: Shape, world: World) -> Output:
        # In a program, a complex tensor has one more dimension, for its two parts.
        whole, mesh = shape[: self.rank], world.device_mesh
        held = layouts.shard_shape(whole, self.layout, world.mesh, world.coordinates)
        allocate = _allocator(world.device, held, self.dtype)
        bare = Output(held, self.dtype, allocate, moves_to_cpu=self.moves_to_cpu)
        if self.grown_dim is not None:
            bare = bare._replace(rows=growing.rows_of(held, self.grown_dim))
        if mesh and self.wrapper:
            placements = _placements(self.layout, world.mesh)
            spec = torch_internals.dtensor_spec(mesh, placements, whole, self.dtype)
            return bare._replace(spec=spec, wrapper=self.wrapper)
        shard = ShardInfo(mesh, self.layout, whole) if mesh and self.is_shard else None
        return bare._replace(shard=shard)


class Extents:
    """A program's current sizes, and the shapes and outputs that follow from them.

    `specs` are those of its results. The program has a tensor that grows with the growing
    dimension first. `moved` gives that dimension for each such tensor, by its index in `shapes`.
    """

    def __init__(
        self,
        program: Program,
        specs: Sequence[ResultSpec],
        world: World,
        moved: Mapping[int, int] = {},
    ) -> None:
        self._program, self._world, self._moved = program, world, moved
        # Equal specs become one object, so that `outputs_of` can compare them by identity.
        distinct = {spec: spec for spec in specs}
        self._specs = [distinct[spec] for spec in specs]
        self.sizes: Sizes | None = None
        # The global shape of each argument and then of each result.
        self.shapes: list[Shape] = []
        self.outputs: list[Output] = []

    def resize(self, sizes: Sizes) -> bool:
        """Gives the program `sizes` for the runs that follow, and says whether they are new."""
        if sizes == self.sizes:
            return False
        self.sizes = None
        self._program.resize(sizes)
        self.shapes = shapes = self._program.shapes(sizes)
        last_shape, last_dim = None, None
        for index, dim in self._moved.items():
            # The layers of a cache follow one another, and are alike.
            if dim != last_dim or shapes[index] != last_shape:
                last_shape, last_dim = shapes[index], dim
                restored = growing.from_front(last_shape, dim)
            shapes[index] = restored
        results = shapes[len(shapes) - len(self._specs) :]
        self.outputs, self.sizes = outputs_of(self._specs, results, self._world), sizes
        return True


def outputs_of(specs: Sequence[ResultSpec], shapes: Sequence[Shape], world: World) -> list[Output]:
    outputs: list[Output] = []
    # A model's layers have equal outputs, often one after the other, and each is made only once.
    distinct: dict[tuple[ResultSpec, Shape], Output] = {}
    last_spec, last_shape = None, None
    for spec, shape in zip(specs, shapes, strict=True):
        if spec is not last_spec or shape != last_shape:
            last_spec, last_shape = key = spec, shape
            output = distinct[key] = distinct.get(key) or spec.output(shape, world)
        outputs.append(output)
    return outputs
