"""Turns a model's parameters into DTensors, keeping those that are tied together."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from . import layouts, torch_internals
from .errors import Error
from .layouts import Layout, Mesh
from .plans import Rule


@dataclass
class _Shared:
    """One parameter, through all the calls of `parallelize_module` that reach it."""

    holders: list[tuple["weakref.ref[nn.Module]", str]] = field(default_factory=list)
    # Whether a plan has named it. If not, it is replicated until one does.
    is_placed: bool = False
    latest: "weakref.ref[torch.Tensor] | None" = None


# Has each version of a parameter, since modules that no call has reached keep the first.
_shared = WeakIdKeyDictionary()


def _from_source(tensor: torch.Tensor, mesh: DeviceMesh, source: int | None) -> torch.Tensor:
    """The value that the rank at `source` along every axis has."""
    position = mesh.get_coordinate()
    if source is None or position is None or tensor.is_meta or tensor.numel() == 0:
        return tensor
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    for axis in range(mesh.ndim):
        if mesh.size(axis) > 1:
            sender = int(mesh.mesh[(*position[:axis], source, *position[axis + 1 :])])
            dist.broadcast(tensor.view(-1).view(torch.uint8), sender, mesh.get_group(axis))
    return tensor


def _distribute(whole: torch.Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    axes, position = Mesh.of(mesh), mesh.get_coordinate()
    layout = layouts.normalized(layout, whole.ndim)
    piece = whole.new_empty(0)
    if position is not None:
        piece = layouts.piece_of(whole, layout, axes, tuple(position))
    placements = layouts.to_placements(layout, axes)
    spec = torch_internals.dtensor_spec(mesh, placements, whole.shape, whole.dtype)
    return torch_internals.make_dtensor(piece, spec)


def _wanted(rules: Sequence[tuple[nn.Module, Rule]]) -> dict[int, Layout]:
    """By the parameters' ids. A name goes before "*", and otherwise the first entry wins.

    Any choice gives the same results, since the compiler moves what is not where it is needed.
    """
    named: dict[int, Layout] = {}
    others: dict[int, Layout] = {}
    for module, rule in rules:
        # Replicated is the default anyway, and so stays open to a later plan.
        rest = rule.parameters.get("*")
        rest = None if rest is None or layouts.is_replicated(rest) else rest
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if name in rule.parameters:
                named.setdefault(id(parameter), rule.parameters[name])
            elif rest and not layouts.misfit(rest, parameter.shape, parameter.dtype):
                others.setdefault(id(parameter), rest)
    return others | named


def _place(
    parameter: torch.Tensor,
    shared: _Shared,
    layout: Layout | None,
    mesh: DeviceMesh,
    source: int | None,
) -> torch.Tensor:
    if not isinstance(parameter, DTensor):
        whole = _from_source(parameter.detach(), mesh, source)
    elif shared.is_placed or (layout is None and parameter.device_mesh == mesh):
        return parameter
    else:
        whole = torch_internals.local_of(parameter).detach()
    shared.is_placed = layout is not None
    placed = _distribute(whole, layout or Mesh.of(mesh).replicated(), mesh)
    return nn.Parameter(placed, parameter.requires_grad)


def distribute(
    rules: Sequence[tuple[nn.Module, Rule]],
    modules: Sequence[nn.Module],
    mesh: DeviceMesh,
    source: int | None,
) -> None:
    """Places the parameters of `modules`, and gives their buffers the source rank's values."""
    if source is not None and not all(0 <= source < size for size in mesh.shape if size > 1):
        raise Error(f"src_data_rank={source} is not a position in the mesh ({Mesh.of(mesh)})")
    wanted = _wanted(rules)
    found = [
        (module, name, parameter)
        for module in modules
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    for module, name, parameter in found:
        if isinstance(parameter, nn.UninitializedParameter):
            raise Error(f"{name!r} of a {type(module).__name__} is lazy; run the model once first")
        shared = _shared.setdefault(parameter, _Shared(is_placed=isinstance(parameter, DTensor)))
        if (weakref.ref(module), name) not in shared.holders:
            shared.holders.append((weakref.ref(module), name))
    for _, _, parameter in found:
        shared = _shared[parameter]
        latest = shared.latest and shared.latest()
        placed = _place(
            parameter if latest is None else latest, shared, wanted.get(id(parameter)), mesh, source
        )
        _shared[placed], shared.latest = shared, weakref.ref(placed)
        for reference, name in shared.holders:
            holder = reference()
            if holder is not None and _shared.get(getattr(holder, name, placed)) is shared:
                setattr(holder, name, placed)
    for module in modules:
        for buffer in module.buffers(recurse=False):
            if not isinstance(buffer, DTensor):
                buffer.detach().copy_(_from_source(buffer.detach(), mesh, source))
