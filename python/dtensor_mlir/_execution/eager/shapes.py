"""The check on head counts in eager code, which spans the regions that such code calls.

Eager code may split a region's result into heads, and another region, such as a norm, may confirm
their width. So a region is told its arguments' localities, and replies with what it has found.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._core.layouts import Mesh
from ..._core.splits import Split, Splits
from ..._plans import matching
from ..._plans.matching import Setting
from ..._tracing import calls
from ..._tracing.global_view.local_shapes import ShapeCheck
from ..._tracing.locality import Locality


class Reply(NamedTuple):
    """What the check has found in a region."""

    results: tuple[Locality | None, ...]
    doubtful: tuple[tuple[Split, str], ...]
    confirmed: tuple[Split, ...]

    @staticmethod
    def of(results: Sequence[torch.Tensor], splits: Splits) -> "Reply":
        """Takes the doubts out of `splits`, since the caller may yet confirm them."""
        localities = tuple(_portable(getattr(each, "locality", None), splits) for each in results)
        doubtful = tuple(splits.doubtful.items())
        splits.doubtful.clear()
        return Reply(localities, doubtful, tuple(splits.confirmed))


def _portable(locality: Locality | None, splits: Splits) -> Locality | None:
    """The part of `locality` that holds for any batch size and length, as a program must."""
    if locality is None:
        return None
    local = (each for each in locality.local if each.factor is None or each.outer == 1)
    return Locality(
        tuple(each._replace(was_read=False) for each in local),
        tuple((dim, split) for dim, split in locality.inferred if split not in splits.confirmed),
    )


class EagerShapes(ShapeCheck):
    """The check on one call of the eager module `root`."""

    def __init__(self, mesh: Mesh, root: nn.Module) -> None:
        super().__init__(mesh)
        self._root, self._splits = root, Splits()
        self._localities: WeakIdKeyDictionary = WeakIdKeyDictionary()

    @property
    def splits(self) -> Splits:
        return self._splits

    @property
    def is_idle(self) -> bool:
        return not (self._localities or self._splits.doubtful)

    @functools.cached_property
    def _paths(self) -> dict[nn.Module | None, str]:
        return {module: path for path, module in self._root.named_modules()}

    def locality(self, tensor: torch.Tensor) -> Locality | None:
        locality: Locality | None = self._localities.get(tensor)
        return locality

    def set_locality(self, tensor: torch.Tensor, locality: Locality | None) -> None:
        if locality is None:
            self._localities.pop(tensor, None)
        else:
            self._localities[tensor] = locality

    def _is_watched(self, value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and value.layout == torch.strided and not value.is_nested

    def cross(self, tensor: torch.Tensor, setting: Setting, module: nn.Module | None) -> None:
        """Notes that `tensor` has crossed a boundary of `module`."""
        path = self._paths.get(module, "")
        self.set_locality(tensor, calls.locality_after(setting, self.mesh, tensor.ndim, path))

    def for_region(self, tensor: torch.Tensor) -> Locality | None:
        return _portable(self.locality(tensor), self._splits)

    def accept(
        self,
        reply: Reply,
        region: nn.Module | None,
        arguments: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
    ) -> None:
        for split in reply.confirmed:
            self._splits.confirm(split)
        for split, message in reply.doubtful:
            self._splits.doubt(split, message)
        # The region's own paths start at the region.
        ours = {each.path for t in arguments for each in (self.locality(t) or Locality()).local}
        for result, locality in zip(results, reply.results, strict=False):
            if locality is not None:
                prefix = self._paths.get(region, "")
                local = (
                    d if d.path in ours else d._replace(path=matching.join(prefix, d.path))
                    for d in locality.local
                )
                locality = locality._replace(local=tuple(local))
            self.set_locality(result, locality)
