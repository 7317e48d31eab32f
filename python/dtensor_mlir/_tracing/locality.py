"""What a traced tensor would be under PyTorch's own hooks, where a boundary can return a shard.

With `use_local_output`, the code after a boundary gets a plain tensor that holds one rank's shard.
Traced code gets the whole tensor. These records say in which dimensions the two differ, so that
`global_view` can refuse a reshape whose meaning depends on that.
"""

from typing import NamedTuple

from .._core.layouts import Layout, Mesh
from .._core.splits import Split


class LocalDim(NamedTuple):
    """A dimension of which PyTorch's hooks would give the code only one rank's part.

    Attributes:
        dim: its position in the tensor.
        outer: the size of the factor outside the sharded one, as in a layout. It is 3 for a packed
            QKV projection, and `batch` after `(batch, heads)` is merged into one dimension.
        ranks: the number of shards.
        path: the module whose boundary made the shard.
        factor: the size of the sharded factor before the last reshape, or None if there was none.
        was_read: whether the code has read the dimension's size.
    """

    dim: int
    outer: int
    ranks: int
    path: str
    factor: int | None = None
    was_read: bool = False


class Locality(NamedTuple):
    """The dimensions of a tensor that are local, and those whose size a `Split` has inferred.

    A tensor has one, even an empty one, if any of its sizes may come from a local shard's.
    """

    local: tuple[LocalDim, ...] = ()
    inferred: tuple[tuple[int, Split], ...] = ()

    @staticmethod
    def of_shard(layout: Layout, mesh: Mesh, ndim: int, path: str) -> "Locality | None":
        """For a tensor that leaves a boundary of the module at `path` as a shard in `layout`."""
        found: dict[int, LocalDim] = {}
        for place, ranks in zip(layout, mesh.shape, strict=True):
            if place.kind == "shard" and ranks > 1 and -ndim <= place.dim < ndim:
                dim = place.dim % ndim
                known = found.get(dim, LocalDim(dim, place.outer, 1, path))
                found[dim] = known._replace(ranks=known.ranks * ranks)
        return Locality(tuple(found.values())) if found else None
