"""The processes of a mesh, and how they keep in step outside compiled programs."""

import contextlib
import ctypes
import math
import pickle
import struct
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import Error, PlanWarning
from ..layouts import Mesh, Shape
from . import devices, native
from .connection import connect


class _FailedElsewhere(Error):
    """All ranks know of this failure already."""


def device_of(mesh: DeviceMesh) -> devices.Device:
    if not isinstance(mesh, DeviceMesh):
        raise Error(f"the mesh must be a DeviceMesh, not {type(mesh).__name__}")
    return devices.of(torch.device(mesh.device_type))


class World:
    """Without a mesh, this process alone."""

    def __init__(self, device_mesh: DeviceMesh | None, device: devices.Device) -> None:
        self.device_mesh, self.device = device_mesh, device
        self.mesh = Mesh.of(device_mesh) if device_mesh else Mesh(("rank",), (1,))
        position = device_mesh.get_coordinate() if device_mesh else (0,)
        if position is None:
            raise Error(f"rank {dist.get_rank()} calls code whose mesh it is not in: {device_mesh}")
        self.coordinates: Shape = tuple(position)
        self.size = math.prod(self.mesh.shape)
        self.rank = list(self.mesh.coordinates()).index(self.coordinates)
        # What torch.distributed calls each rank, for messages.
        self.names: list[int] = device_mesh.mesh.flatten().tolist() if device_mesh else [0]
        self.handle = ctypes.c_void_p()
        # Ranks must see a world's calls in one order.
        self.lock = threading.RLock()
        if device_mesh and any(
            (device_mesh.mesh.diff(dim=a) < 0).any() for a in range(device_mesh.ndim)
        ):
            warnings.warn(
                f"the ranks {device_mesh.mesh.tolist()} are not in ascending order. Pieces follow "
                "the mesh, but PyTorch's own collectives, as in full_tensor(), follow the sorted "
                "ranks; on this mesh, move tensors with dtm.redistribute",
                PlanWarning,
                stacklevel=1,
            )
        if device_mesh and self.size > 1:
            self.handle = connect(device_mesh, self.rank)

    def gather_bytes(self, data: bytes) -> bytes:
        """All ranks' `data`, which has one length, in row-major order."""
        if self.size == 1:
            return data
        result = ctypes.create_string_buffer(len(data) * self.size)
        with self.lock:
            native.check(
                native.runtime().dtensorWorldAllGather(self.handle, data, result, len(data))
            )
        return result.raw

    def _exchange(self, message: tuple[str | None, Any]) -> list[tuple[str | None, Any]]:
        data = pickle.dumps(message)
        lengths = self.gather_bytes(struct.pack("q", len(data)))
        length = max(struct.unpack(f"{self.size}q", lengths))
        joined = self.gather_bytes(data.ljust(length))
        return [pickle.loads(joined[at : at + length]) for at in range(0, len(joined), length)]

    def gather(self, value: Any, topic: str) -> list[Any]:
        """Each rank's `value`, in row-major order. Raises if a rank failed in `together`."""
        try:
            messages = self._exchange((topic, value))
        except Error as error:
            raise _FailedElsewhere(*error.args) from None
        for name, (theirs, content) in zip(self.names, messages, strict=True):
            if theirs is None:
                raise _FailedElsewhere(f"rank {name} failed: {content}")
        for name, (theirs, _) in zip(self.names, messages, strict=True):
            if theirs != topic:
                raise _FailedElsewhere(
                    f"the ranks run different code: this one is at {topic}, rank {name} at {theirs}"
                )
        return [content for _, content in messages]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All ranks get through this block, or all raise."""
        with self.lock:
            try:
                yield
                self.gather(None, "the end of a step")
            except _FailedElsewhere as error:
                raise Error(*error.args) from None
            except Exception as error:
                with contextlib.suppress(Error):
                    self._exchange((None, f"{type(error).__name__}: {error}"))
                raise


_worlds: dict[tuple[DeviceMesh | None, devices.Device], World] = {}


def world_of(mesh: DeviceMesh | None, tensors: Iterable[torch.Tensor] = ()) -> World:
    """The first call for a mesh is collective. A world lasts as long as the process.

    Without a mesh, the device is that of the first of `tensors` that is on a GPU.
    """
    where = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    key = mesh, devices.of(where) if mesh is None else device_of(mesh)
    if key not in _worlds:
        _worlds[key] = World(*key)
    return _worlds[key]
