"""Meshes and layouts in the compiler's terms, and their conversion to and from placements."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..errors import Error
from . import limits, torch_internals
from .torch_internals import StridedShard

# One placement for each mesh axis: alone, in the mesh's order, or by the axes' names.
Placements = Placement | Sequence[Placement] | Mapping[str, Placement]
Shape = tuple[int, ...]

REDUCTIONS = ("sum", "avg", "max", "min", "product")


@dataclass(frozen=True)
class Mesh:
    """The names and sizes of a mesh's axes, with no process group."""

    names: tuple[str, ...]
    shape: Shape

    def __post_init__(self) -> None:
        limits.check_mesh(self.shape)

    @staticmethod
    def of(mesh: DeviceMesh | Mapping[str, int]) -> "Mesh":
        if isinstance(mesh, DeviceMesh):
            names = mesh.mesh_dim_names or [f"axis{axis}" for axis in range(mesh.ndim)]
            return Mesh(tuple(names), tuple(mesh.shape))
        if not isinstance(mesh, Mapping) or not mesh:
            raise Error(f"a mesh is a DeviceMesh or a dict such as {{'tp': 2}}, not {mesh!r}")
        for name, size in mesh.items():
            if not (isinstance(name, str) and name and isinstance(size, int) and size > 0):
                raise Error(f"a mesh axis needs a name and a positive size, not {name!r}: {size!r}")
        return Mesh(tuple(mesh), tuple(mesh.values()))

    def __str__(self) -> str:
        return ", ".join(f"{n} = {size}" for n, size in zip(self.names, self.shape, strict=True))

    def coordinates(self) -> Iterator[Shape]:
        """The position of each rank, in row-major order."""
        return itertools.product(*map(range, self.shape))

    def replicated(self) -> "Layout":
        return (Place(),) * len(self.shape)


class Place(NamedTuple):
    """What one mesh axis does with a tensor; see `#dtensor.placements`."""

    kind: str = "replicate"
    dim: int = 0
    outer: int = 1
    unit: int = 1
    order: int = 0
    reduction: str = "sum"

    def __str__(self) -> str:
        if self.kind != "shard":
            return f"partial({self.reduction})" if self.kind == "partial" else self.kind
        options = [
            f", {name} = {getattr(self, name)}"
            for name in ("outer", "unit", "order")
            if getattr(self, name) != self._field_defaults[name]
        ]
        return f"shard({self.dim}{''.join(options)})"


Layout = tuple[Place, ...]


def spell(layout: Layout) -> str:
    """`layout` in the compiler's syntax, such as "[shard(0), replicate]"."""
    return f"[{', '.join(map(str, layout))}]"


def normalized(layout: Layout, rank: int) -> Layout:
    """`layout` with no negative dimension, for a tensor that it fits."""
    return tuple(place._replace(dim=place.dim % max(rank, 1)) for place in layout)


def reduced(layout: Layout) -> Layout:
    """`layout` once its partial sums are complete."""
    return tuple(Place() if place.kind == "partial" else place for place in layout)


def is_replicated(layout: Layout) -> bool:
    return all(place.kind == "replicate" for place in layout)


def per_axis(placements: Placements, mesh: Mesh) -> tuple[Placement, ...]:
    """`placements` with one entry for each axis of `mesh`."""
    result: tuple[Any, ...]
    if isinstance(placements, Mapping):
        for name in placements:
            if name not in mesh.names:
                raise Error(f"the mesh ({mesh}) has no axis {name!r}")
        result = tuple(placements.get(name, Replicate()) for name in mesh.names)
    elif isinstance(placements, Replicate):
        result = (placements,) * len(mesh.shape)
    else:
        result = tuple(placements) if isinstance(placements, list | tuple) else (placements,)
    for placement in result:
        if not isinstance(placement, Placement):
            raise Error(f"{placement!r} is not a placement such as Shard(0) or Replicate()")
    if len(result) != len(mesh.shape):
        raise Error(
            f"{list(result)} is not one placement for each axis of the mesh ({mesh}); "
            f"give one an axis, or use a submesh such as mesh[{mesh.names[-1]!r}]"
        )
    return result


def _place(placement: Placement, rank: int | None) -> Place:
    if isinstance(placement, Shard | StridedShard):
        if rank is not None and -rank <= placement.dim < 0:
            return Place("shard", placement.dim + rank)
        return Place("shard", placement.dim)
    if type(placement) is Partial and placement.reduce_op in REDUCTIONS:
        return Place("partial", reduction=placement.reduce_op)
    if isinstance(placement, Replicate):
        return Place()
    raise Error(f"the placement {placement!r} is not supported")


def splitting_axes(layout: Layout, dim: int) -> list[int]:
    """The mesh axes that split `dim`, in the order in which they do."""
    axes = [axis for axis, p in enumerate(layout) if p.kind == "shard" and p.dim == dim]
    return sorted(axes, key=lambda axis: layout[axis].order)


def _split_factor(axis: int, order: Sequence[int], mesh: Mesh) -> int:
    """The `split_factor` of `axis` in a `_StridedShard`, if the axes split in `order`.

    PyTorch always splits in the mesh's order. It expresses another order by striding over the later
    axes that should have split first.
    """
    return math.prod(mesh.shape[other] for other in order[: order.index(axis)] if other > axis)


def _ordered(layout: list[Place], order: Sequence[int], outer: int) -> None:
    """Sets the entries of `layout` for the axes in `order` to split in that order."""
    for position, axis in enumerate(order):
        in_mesh_order = list(order) == sorted(order)
        layout[axis] = layout[axis]._replace(outer=outer, order=0 if in_mesh_order else position)


def from_placements(placements: Placements, mesh: Mesh, rank: int | None = None) -> Layout:
    """The layout for `placements`. Negative dimensions are wrapped only if `rank` is given."""
    given = per_axis(placements, mesh)
    places = [_place(placement, rank) for placement in given]
    layout = [
        place if size > 1 else Place() for place, size in zip(places, mesh.shape, strict=True)
    ]
    factors = [int(p.split_factor) if isinstance(p, StridedShard) else 1 for p in given]
    for dim in {place.dim for place in layout if place.kind == "shard"}:
        axes = splitting_axes(tuple(layout), dim)
        outer = factors[axes[-1]]
        for order in itertools.permutations(axes):
            if all(factors[axis] == outer * _split_factor(axis, order, mesh) for axis in axes):
                _ordered(layout, order, outer)
                break
        else:
            raise Error(f"the split factors of {list(given)} fit no order of the axes ({mesh})")
    return tuple(layout)


def of_dtensor(tensor: DTensor) -> Layout:
    layout = list(from_placements(tensor.placements, Mesh.of(tensor.device_mesh), tensor.ndim))
    for order in torch_internals.shard_orders(tensor):
        _ordered(layout, [axis for axis in order if layout[axis].kind == "shard"], 1)
    if any(p.kind == "partial" and not _can_reduce(tensor.dtype, p.reduction) for p in layout):
        raise Error(f"a tensor of {tensor.dtype} cannot be {spell(tuple(layout))}; reduce it first")
    return tuple(layout)


def to_placements(layout: Layout, mesh: Mesh) -> tuple[Placement, ...]:
    def convert(axis: int, place: Place) -> Placement:
        if place.kind != "shard":
            return Partial(place.reduction) if place.kind == "partial" else Replicate()
        if place.unit != 1:
            raise Error(f"no DTensor has the layout {spell(layout)}; redistribute the result")
        factor = place.outer * _split_factor(axis, splitting_axes(layout, place.dim), mesh)
        return Shard(place.dim) if factor == 1 else StridedShard(place.dim, split_factor=factor)

    return tuple(convert(axis, place) for axis, place in enumerate(layout))


def _can_reduce(dtype: torch.dtype, reduction: str) -> bool:
    """Whether collectives can reduce `dtype`. They treat integers as signed, complex as 2 reals."""
    if reduction == "avg":
        return dtype.is_floating_point
    if dtype.is_complex:
        return reduction == "sum"
    return reduction in ("sum", "product") or dtype.is_signed or dtype == torch.bool


def misfit(layout: Layout, shape: Sequence[int] | int, dtype: torch.dtype) -> str | None:
    """Why a tensor of this shape, or of this many dimensions, cannot have `layout`."""
    rank = shape if isinstance(shape, int) else len(shape)
    for place in layout:
        if place.kind == "partial" and not _can_reduce(dtype, place.reduction):
            return f"its elements are {dtype}"
        if place.kind != "shard":
            continue
        if not -rank <= place.dim < rank:
            sizes = "" if isinstance(shape, int) else f" ({'x'.join(map(str, shape))})"
            noun = "dimension" if rank == 1 else "dimensions"
            return f"it has {rank} {noun}{sizes}"
        if not isinstance(shape, int) and shape[place.dim] % (place.outer * place.unit):
            return f"{shape[place.dim]} is not a multiple of {place.outer * place.unit}"
    return None


def blocks_of(layout: Layout, dim: int, size: int, mesh: Mesh, at: Shape) -> tuple[Shape, range]:
    """Returns dimension `dim` factored as (outer, blocks, unit), and the blocks of rank `at`."""
    axes = splitting_axes(layout, dim)
    outer, unit = (layout[axes[0]].outer, layout[axes[0]].unit) if axes else (1, 1)
    blocks = held = range(size // (outer * unit))
    for axis in axes:
        chunk = -(-len(held) // mesh.shape[axis])
        held = held[chunk * at[axis] : chunk * (at[axis] + 1)]
    return (outer, len(blocks), unit), held


def shard_shape(shape: Sequence[int], layout: Layout, mesh: Mesh, at: Shape) -> Shape:
    result = list(shape)
    for dim in {place.dim for place in layout if place.kind == "shard"}:
        (outer, _, unit), held = blocks_of(layout, dim, shape[dim], mesh, at)
        result[dim] = outer * len(held) * unit
    return tuple(result)


def local_sizes(shape: Sequence[int], layout: Layout, mesh: Mesh) -> list[int | None]:
    """For each dimension, the size that all shards have, or None if they differ."""
    # The first rank has the largest shard, and the last the smallest.
    ends = (0,) * len(mesh.shape), tuple(size - 1 for size in mesh.shape)
    first, last = (shard_shape(shape, layout, mesh, at) for at in ends)
    return [a if a == b else None for a, b in zip(first, last, strict=True)]


def shard_of(whole: torch.Tensor, layout: Layout, mesh: Mesh, at: Shape) -> torch.Tensor:
    """A copy of what the rank `at` holds of `whole`."""
    for dim, size in enumerate(whole.shape):
        factors, held = blocks_of(layout, dim, size, mesh, at)
        blocks = whole.unflatten(dim, factors).narrow(dim + 1, held.start, len(held))
        whole = blocks.flatten(dim, dim + 2)
    shard = whole.clone(memory_format=torch.contiguous_format)
    for place, position in zip(layout, at, strict=True):
        if place.kind == "partial" and position and place.reduction in ("sum", "product"):
            shard.fill_(1 if place.reduction == "product" else 0)
    return shard


def global_shape(shards: Sequence[Shape], layout: Layout, mesh: Mesh, what: str) -> Shape:
    """The shape of the tensor whose shards, in rank order, have the shapes `shards`."""
    held = dict(zip(mesh.coordinates(), shards, strict=True))
    if len(set(map(len, shards))) == 1:
        shape = tuple(
            sum(
                shard[dim]
                for at, shard in held.items()
                if all(axis in splitting_axes(layout, dim) for axis, c in enumerate(at) if c)
            )
            for dim in range(len(shards[0]))
        )
        if all(shard_shape(shape, layout, mesh, at) == shard for at, shard in held.items()):
            return shape
    raise Error(
        f"{what} is {spell(layout)}, but the ranks' shapes {list(shards)} "
        "are not the shards that torch.chunk gives of any tensor"
    )
