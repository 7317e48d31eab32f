"""Saves a planned Hugging Face model, with no rank holding more than a tensor or two of it whole.

The first rank runs the library's own `save_pretrained`, on `Deferred` tensors. When it needs one's
values for a file, it asks the other ranks for their shards. They answer until it has finished.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..._core import torch_internals
from ..._core.boxes import Box, boxes_of, shard_shape
from ..._core.layouts import Mesh
from ..._ranks.writers import WRITER, from_writer, written_by_one_rank
from ...errors import Error
from .deferred import Deferred
from .internals import SAVING
from .masks import is_model
from .weight_files import staged

State = Mapping[str, Any]


def _gather(tensor: DTensor, what: str) -> torch.Tensor | None:
    """Returns the whole tensor on the writing rank, and None on the others. All ranks call this."""
    ranks, shard = tensor.device_mesh.mesh, torch_internals.local_of(tensor).detach().contiguous()
    rank, whole = dist.get_rank(), None
    parts = [
        (int(ranks[at]), at, shape)
        for at in (Mesh.of(tensor.device_mesh).coordinates() if WRITER in ranks else ())
        if 0 not in (shape := torch.Size(shard_shape(tensor, at)))
        and not any(c and p.is_replicate() for c, p in zip(at, tensor.placements, strict=True))
    ]
    if rank == WRITER:
        if WRITER not in ranks:
            raise Error(f"rank {WRITER} writes the model, but is not in the mesh of a weight")
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        inbox = shard.new_empty(max((s.numel() for r, _, s in parts if r != rank), default=0))
    # A rank that has run out of memory says so here, before another waits for it.
    from_writer(None, what)
    for sender, at, shape in parts:
        if whole is not None:
            received = shard if sender == rank else inbox[: shape.numel()].view(shape)
            if sender != rank:
                dist.recv(received.view(-1).view(torch.uint8), sender)
            for in_whole, in_shard in boxes_of(tensor, at):
                whole[in_whole].copy_(received[in_shard])
        elif sender == rank:
            dist.send(shard.view(-1).view(torch.uint8), WRITER)
    return whole


def _converted(model: nn.Module, state: State, convert: Callable[[str], Any]) -> dict[str, Any]:
    """`state` with `convert(name)` for each DTensor. Tied names share it, and are saved once."""
    ids = {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)}
    made: dict[int | str, Any] = {}
    result = dict(state)
    for name, tensor in state.items():
        if isinstance(tensor, DTensor):
            if tensor.is_meta:
                raise Error(f"{name!r} is on the meta device, and has no values to save")
            if any(placement.is_partial() for placement in tensor.placements):
                raise Error(f"{name!r} is partial; redistribute it before saving")
            if (key := ids.get(name, name)) not in made:
                made[key] = convert(name)
            result[name] = made[key]
    return result


def gather_state(model: nn.Module, state: State) -> dict[str, Any]:
    """A state dict whose DTensors are whole on the writing rank, and None on the others."""
    with written_by_one_rank(what := "gathering the model"):
        return _converted(model, state, lambda name: _gather(state[name], what))


class _Requests:
    """The writer's access to the values of a state dict.

    It keeps the last tensor, which may be saved as many, such as one for each expert.
    """

    def __init__(self, state: State, what: str) -> None:
        self._state, self._what = state, what
        self._last: dict[str, Any] = {}

    def deferred(self, name: str) -> Deferred:
        return Deferred(self._state[name], functools.partial(self._read, name))

    def _read(self, name: str, box: Box) -> Any:
        if name not in self._last:
            self._last.clear()
            from_writer(name, self._what)
            self._last[name] = _gather(self._state[name], self._what)
        return self._last[name][box]


def save_state(
    model: nn.Module,
    state: State,
    folder: str | os.PathLike[str],
    write: Callable[[str, dict[str, Any]], object],
    what: str,
) -> None:
    """Has the writing rank call `write(folder, state)`, with lazy tensors in place of DTensors.

    All ranks call this. If any fails, all raise, and `folder` keeps the files that it had.
    """
    with written_by_one_rank(what):
        if dist.get_rank() == WRITER:
            lazy = _converted(model, state, _Requests(state, what).deferred)
            with staged(folder) as stage, SAVING.applied(None):
                write(stage, lazy)
            from_writer(None, what)
        else:
            while (name := from_writer(None, what)) is not None:
                _gather(state[name], what)


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> None:
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **kwargs)
    state = call.arguments.get("state_dict")
    state = model.state_dict() if state is None else state
    if not any(isinstance(tensor, DTensor) for tensor in state.values()):
        save(*call.args, **call.kwargs)
        return

    def write(folder: str, lazy: dict[str, Any]) -> None:
        call.arguments.update(save_directory=folder, state_dict=lazy)
        save(*call.args, **call.kwargs)

    save_state(model, state, call.arguments["save_directory"], write, "save_pretrained")


def enable(module: nn.Module) -> None:
    """Replaces the `save_pretrained` of each Hugging Face model in `module`."""
    for model in filter(is_model, module.modules()):
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)
