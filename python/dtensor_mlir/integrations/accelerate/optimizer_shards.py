"""Keeps an optimizer's DTensors in a folder of shards, beside the file with the rest of its state.

A trainer has one rank write the optimizer with `torch.save`, which would lose the other ranks'
shards. The folder is a `torch.distributed.checkpoint`, so it loads on any mesh.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor

from ...errors import Error

Folder = str | os.PathLike[str]


def _innermost(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _place(checkpoint: Folder, number: int) -> Path:
    return Path(checkpoint, f"optimizer_shards_{number}")


@contextlib.contextmanager
def saving(optimizer: Any, checkpoint: Folder, number: int = 0) -> Iterator[None]:
    """Saves the DTensors. Inside this context, the optimizer's `state_dict` leaves them out."""
    optimizer = _innermost(optimizer)
    state = optimizer.state_dict()
    shards = {
        f"{index}.{name}": value
        for index, entries in state["state"].items()
        for name, value in entries.items()
        if isinstance(value, DTensor)
    }
    if not shards:
        yield
        return
    save(shards, checkpoint_id=_place(checkpoint, number))
    state["state"] = {
        index: {name: value for name, value in entries.items() if f"{index}.{name}" not in shards}
        for index, entries in state["state"].items()
    }
    state["dtensor_mlir_shards"] = list(shards)
    with optimizer.register_state_dict_post_hook(lambda *_: state):
        yield


def _complete(optimizer: Any, state: dict[str, Any], place: Path) -> None:
    if not (keys := state.get("dtensor_mlir_shards")):
        return
    if not (place / ".metadata").exists():
        raise Error(f"the optimizer's shards are missing from {str(place)!r}")
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    stored = FileSystemReader(place).read_metadata().state_dict_metadata
    shards = {}
    for key in keys:
        index, _, name = key.partition(".")
        described = stored[key]
        parameter = parameters[int(index)] if int(index) < len(parameters) else None
        if not isinstance(described, TensorStorageMetadata) or parameter is None:
            raise Error(f"the optimizer has no parameter for {key!r} in {str(place)!r}")
        dtype = described.properties.dtype
        if described.size == parameter.shape:
            shards[key] = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        else:
            shards[key] = parameter.new_empty(described.size, dtype=dtype)
        state["state"][int(index)][name] = shards[key]
    load(shards, checkpoint_id=place)


@contextlib.contextmanager
def loading(optimizer: Any, checkpoint: Folder, number: int = 0) -> Iterator[None]:
    """Inside this context, the optimizer's `load_state_dict` adds what `saving` left out."""
    place = _place(checkpoint, number)
    register = _innermost(optimizer).register_load_state_dict_pre_hook
    with register(lambda optimizer, state: _complete(optimizer, state, place)):
        yield
