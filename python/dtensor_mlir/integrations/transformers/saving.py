"""Makes a planned Hugging Face model's `save_pretrained` work on its DTensors."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ..._core import torch_internals
from ..._core.boxes import boxes_of, shard_shape
from ..._core.layouts import Mesh
from ..._ranks.writers import WRITER, written_by_one_rank
from ...errors import Error
from .masks import is_model


def _gather(tensor: DTensor) -> torch.Tensor | None:
    """Returns the whole tensor on the writing rank, and None on the others."""
    ranks, shard = tensor.device_mesh.mesh, torch_internals.local_of(tensor).detach().contiguous()
    if WRITER not in ranks:
        return None
    rank = dist.get_rank()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if rank == WRITER else None
    for at in Mesh.of(tensor.device_mesh).coordinates():
        sender, shape = int(ranks[at]), shard_shape(tensor, at)
        is_replica = any(c and p.is_replicate() for c, p in zip(at, tensor.placements, strict=True))
        if is_replica or 0 in shape:
            continue
        if whole is not None:
            received = shard if sender == rank else shard.new_empty(shape)
            if sender != rank:
                dist.recv(received.view(-1).view(torch.uint8), sender)
            for in_whole, in_shard in boxes_of(tensor, at):
                whole[in_whole].copy_(received[in_shard])
        elif sender == rank:
            dist.send(shard.view(-1).view(torch.uint8), WRITER)
    return whole


def gather_state(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers a state dict. Tied names share one tensor, so that transformers saves it once."""
    ids = {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)}
    wholes: dict[int | str, torch.Tensor | None] = {}
    result = dict(state)
    for name, tensor in state.items():
        if isinstance(tensor, DTensor):
            if tensor.is_meta:
                raise Error(f"{name!r} is on the meta device, and has no values to save")
            if any(placement.is_partial() for placement in tensor.placements):
                raise Error(f"{name!r} is partial; redistribute it before saving")
            if (key := ids.get(name, name)) not in wholes:
                wholes[key] = _gather(tensor)
            result[name] = wholes[key]
    return result


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> None:
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **kwargs)
    state = call.arguments.get("state_dict")
    state = model.state_dict() if state is None else state
    if not any(isinstance(tensor, DTensor) for tensor in state.values()):
        save(*call.args, **call.kwargs)
        return
    call.arguments["state_dict"] = gather_state(model, state)
    with written_by_one_rank("save_pretrained"):
        if dist.get_rank() == WRITER:
            save(*call.args, **call.kwargs)


def enable(module: nn.Module) -> None:
    """Replaces the `save_pretrained` of each Hugging Face model in `module`."""
    for model in filter(is_model, module.modules()):
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)
