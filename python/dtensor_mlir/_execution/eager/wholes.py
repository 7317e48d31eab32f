"""The whole plain tensors that eager code sees in place of DTensors and local shards."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..._core import layouts, torch_internals
from ..._core.layouts import Layout, Mesh
from ..._core.local_shards import known_shard
from ..._core.view_internals import version_of
from ..._plans.matching import Setting
from ..._ranks.worlds import world_of
from ..result_nodes import Overwrite
from . import internals
from .crossings import Crossings


class Spread(NamedTuple):
    """How a DTensor or a local shard lies on the ranks."""

    mesh: DeviceMesh
    layout: Layout
    is_local: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Spread | None":
        if isinstance(tensor, DTensor):
            return Spread(tensor.device_mesh, layouts.of_dtensor(tensor), False)
        shard = known_shard(tensor)
        return None if shard is None else Spread(shard.mesh, shard.layout, True)


class _Gather(torch.autograd.Function):
    """All ranks get the same gradient for the whole, so each only takes its shard of that."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, spread: Spread, crossings: Crossings) -> Any:
        ctx.spread, ctx.device = spread, source.device
        ctx.set_materialize_grads(False)
        return _values(source, spread, crossings)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        mesh, layout, is_local = ctx.spread
        axes, layout = Mesh.of(mesh), layouts.reduced(layout)
        shard = layouts.shard_of(gradient.to_dense(), layout, axes, tuple(mesh.get_coordinate()))
        if not is_local:
            placements = layouts.to_placements(layout, axes)
            whole = torch.empty(gradient.shape, device="meta")
            shard = DTensor.from_local(
                shard, mesh, placements, shape=whole.shape, stride=whole.stride()
            )
        return shard, None, None


def _values(source: torch.Tensor, spread: Spread, crossings: Crossings) -> torch.Tensor:
    """All the values of `source`. If it is replicated, they are in its own memory."""
    mesh, layout, is_local = spread
    if layouts.is_replicated(layout):
        return torch_internals.local_of(source).data
    setting = Setting(layout if is_local else None, Mesh.of(mesh).replicated(), local=True)
    return crossings.cross(mesh, [source], [setting])[0]


def gather(source: torch.Tensor, spread: Spread, crossings: Crossings) -> torch.Tensor:
    """The whole of `source`, which has a gradient and a version whatever the caller's modes."""
    with internals.outside_transforms(), torch.inference_mode(False), torch.enable_grad():
        whole: torch.Tensor = _Gather.apply(source, spread, crossings)
        return whole


def _history(source: torch.Tensor) -> Any:
    """A view from `no_grad` mode that has been written to would refuse to give its own node."""
    return internals.base_of(source).grad_fn


@dataclass
class Whole:
    """A whole tensor that stands for `source`, with what both were when they last agreed."""

    tensor: torch.Tensor
    source: torch.Tensor
    spread: Spread
    crossings: Crossings
    # Whether the code can write to `tensor` without changing its version, as through `.data`.
    is_exposed: bool = False

    def __post_init__(self) -> None:
        self._settle()

    def _settle(self) -> None:
        self._version, self._node = version_of(self.tensor), self.tensor.grad_fn
        self._source_version, self._source_node = version_of(self.source), _history(self.source)

    @property
    def _is_copy(self) -> bool:
        return not layouts.is_replicated(self.spread.layout)

    def write_back(self) -> None:
        """Repeats on `source` what the code has written to the whole tensor."""
        is_written = version_of(self.tensor) != self._version
        if not (is_written or self.is_exposed):
            return
        (mesh, layout, is_local), source = self.spread, self.source
        if self.tensor.grad_fn is not self._node and not (source.is_leaf and source.requires_grad):
            with torch.enable_grad():
                setting = Setting(wanted=layout, local=is_local)
                Overwrite.apply(source, *self.crossings.cross(mesh, [self.tensor], [setting]))
        else:
            if self._is_copy:
                with torch.no_grad():
                    torch_internals.local_of(source).data.copy_(self._shard())
            if is_written and not source.is_inference():
                torch.autograd.graph.increment_version(source)
        self._settle()

    def _shard(self) -> torch.Tensor:
        mesh, layout, _ = self.spread
        world = world_of(mesh)
        return layouts.shard_of(self.tensor, layout, world.mesh, world.coordinates)

    def refresh(self) -> None:
        """Repeats on the whole tensor what a compiled call has written to `source`."""
        source = self.source
        if version_of(source) == self._source_version and not source.is_inference():
            return
        if _history(source) is not self._source_node:
            self.tensor.copy_(gather(source, self.spread, self.crossings))
        elif self._is_copy:
            with torch.no_grad():
                self.tensor.copy_(_values(source, self.spread, self.crossings))
        self._settle()


class Wholes:
    """The whole tensors of the eager modules that are running, oldest first."""

    def __init__(self) -> None:
        self._by_source: dict[int, Whole] = {}
        self._by_tensor: dict[int, Whole] = {}

    def __len__(self) -> int:
        return len(self._by_tensor)

    def of_source(self, source: torch.Tensor) -> Whole | None:
        return self._by_source.get(id(source))

    def of_tensor(self, tensor: torch.Tensor) -> Whole | None:
        return self._by_tensor.get(id(tensor))

    def add(self, source: torch.Tensor, spread: Spread, crossings: Crossings) -> Whole:
        whole = Whole(gather(source, spread, crossings), source, spread, crossings)
        # These make it a `Parameter`, and are what the user has stored on one.
        if isinstance(source, torch.nn.Parameter):
            vars(whole.tensor).update(vars(source))
        self._by_source[id(source)] = self._by_tensor[id(whole.tensor)] = whole
        return whole

    def parameters(self) -> dict[int, torch.Tensor]:
        """The parameters among the sources, by the `id` of their whole tensors."""
        wholes = self._by_tensor.items()
        return {key: w.source for key, w in wholes if isinstance(w.source, torch.nn.Parameter)}

    def forget_source(self, source: torch.Tensor) -> None:
        """Makes the next use of `source` gather it again."""
        self._by_source.pop(id(source), None)

    def write_back(self) -> None:
        for whole in self._by_source.values():
            whole.write_back()

    def refresh(self) -> None:
        for whole in self._by_source.values():
            whole.refresh()

    def keep_oldest(self, count: int) -> None:
        """Frees the others, so that a model's weights are not all gathered at once."""
        while len(self._by_tensor) > count:
            _, whole = self._by_tensor.popitem()
            if self.of_source(whole.source) is whole:
                self.forget_source(whole.source)
                whole.write_back()
