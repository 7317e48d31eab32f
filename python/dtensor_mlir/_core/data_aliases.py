"""Notices writes through a replicated DTensor's `.data`, which do not change its own version.

A storage counts as written to when such an alias of it is made, when the alias's own version has
changed, and when the alias dies.
"""

import itertools
import weakref
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from . import torch_internals
from .view_internals import version_of

# Replicas of up to this size are compared in every call, so writes to them need no tracking.
SMALL_BYTES = 16 << 10
# The attribute of a storage that holds the time of the last such write.
_WRITTEN_AT = "_dtensor_mlir_written_at"


@dataclass(slots=True)
class _Alias:
    tensor: weakref.ref[torch.Tensor]
    storage: weakref.ref[torch.UntypedStorage]
    version: int


_alive: dict[int, _Alias] = {}
_clock = itertools.count(1)
_latest = 0


def _mark(storage: torch.UntypedStorage | None) -> None:
    global _latest
    if storage is not None:
        setattr(storage, _WRITTEN_AT, time := next(_clock))
        _latest = time


def _follow(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    key = id(tensor)
    reference = weakref.ref(tensor, lambda _: _mark(_alive.pop(key).storage()))
    _alive[key] = _Alias(reference, weakref.ref(storage), version_of(tensor))


def note(alias: torch.Tensor) -> None:
    """Called with the value of a DTensor's `.data`."""
    if torch.compiler.is_compiling() or not isinstance(alias, DTensor):
        return
    if not any(placement.is_replicate() for placement in alias.placements):
        return
    local = torch_internals.local_of(alias)
    if type(local) is torch.Tensor and local.layout == torch.strided and local.nbytes > SMALL_BYTES:
        _mark(storage := local.untyped_storage())
        _follow(alias, storage)
        _follow(local, storage)


def latest_write() -> int:
    """The time of the last write to any storage. Call this before `written_at`."""
    for alias in list(_alive.values()) if _alive else ():
        if (tensor := alias.tensor()) is not None and version_of(tensor) != alias.version:
            alias.version = version_of(tensor)
            _mark(alias.storage())
    return _latest


def written_at(storage: torch.UntypedStorage) -> int:
    return getattr(storage, _WRITTEN_AT, 0)
