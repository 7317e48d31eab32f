"""The CPU and GPUs: how to allocate a program's tensors on each, and how to run it there."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import TypeAlias

import torch

from .._compat.versions import require_cuda
from ..errors import Error
from . import device_waits, extension, replays
from .nvml import Neighbors, find_neighbors

Buffers: TypeAlias = "ctypes.Array[ctypes.c_void_p]"

# A workspace up to this size is kept for the next run, since a CUDA graph can be replayed only with
# the same workspace address. A step that needs more keeps the GPU busy for longer than the host
# takes to launch it, so it gains nothing from replay. The compiler's `maxKeptWorkspaceBytes` is the
# same limit.
MAX_KEPT_WORKSPACE = 256 << 20
# The same limit as the compiler's `maxSkinnyTokens`.
MAX_SKINNY_TOKENS = 16


class Device:
    """The CPU. It is also the base class of `Gpu`."""

    # The value of dtensor-compile's --target. `where` is the device as PyTorch names it.
    target = "cpu"

    def __init__(self, where: torch.device) -> None:
        self.where = where

    def compile_flags(self) -> tuple[str, ...]:
        return (f"--target={self.target}",)

    def has_skinny_matmuls(self) -> bool:
        """Whether matmuls of up to `MAX_SKINNY_TOKENS` tokens get kernels of their own."""
        return False

    def neighbors(self) -> Neighbors | None:
        return None

    def usable_bytes(self) -> int | None:
        """The memory that a plan may count on, if this rank has memory of its own."""
        return None

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def is_capturing(self) -> bool:
        """Whether the caller is capturing the current stream into a CUDA graph."""
        return False

    def epoch(self) -> Hashable:
        """Changes if the device may have written memory unseen, or may reorder earlier work."""
        return None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        # `size` is a keyword, since PyTorch first tries a positional argument as an int, which is
        # slow.
        return torch.empty(size=shape, dtype=dtype, device=self.where)

    def seed(self, value: int) -> torch.Tensor:
        """Makes the tensor argument that seeds a program's random numbers."""
        return torch.full((), value, dtype=torch.int64, device=self.where)

    def borrow(self, address: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A program's dense buffer, as a tensor that does not own it."""
        if 0 in shape:
            return self.empty(shape, dtype)
        return self._bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def _bytes_at(self, address: int, count: int) -> torch.Tensor:
        return torch.frombuffer((ctypes.c_byte * count).from_address(address), dtype=torch.uint8)

    def preparing(self) -> contextlib.AbstractContextManager[object]:
        """The context in which to create an instance."""
        return contextlib.nullcontext()

    def keeps_workspace(self, instance: "extension.Instance") -> bool:
        """Whether the whole workspace for the current sizes stays allocated between runs."""
        return True

    def run(self, instance: "extension.Instance", buffers: Buffers) -> None:
        """Runs the program once. The work is ordered like that of PyTorch's own ops."""
        instance.run(buffers)

    def synchronize(self, instance: "extension.Instance") -> None:
        """Waits for the runs so far, and raises if one failed. All ranks call this together."""


class Gpu(Device):
    target = "gpu"

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        # Replay needs NCCL_GRAPH_REGISTER=0. Otherwise NCCL ties a CUDA graph to the physical pages
        # behind its buffers, and PyTorch's allocator may later map other pages at the same
        # addresses.
        self.allows_replay = (
            os.environ.get("DTENSOR_CUDA_GRAPHS") != "0"
            and os.environ.setdefault("NCCL_GRAPH_REGISTER", "0") == "0"
        )
        if self.allows_replay:
            device_waits.keep_apart_from_recording()
        # The kept workspace of each stream. A run removes the one that it uses, since a fallback or
        # another thread may start a second run meanwhile.
        self._workspaces: dict[int, torch.Tensor] = {}

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.where

    def usable_bytes(self) -> int | None:
        # The rest is for CUDA's context, NCCL's buffers and the allocator's gaps.
        return int(0.9 * torch.cuda.get_device_properties(self.where).total_memory)

    def _capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.where)

    def _uuid(self) -> str:
        return f"GPU-{torch.cuda.get_device_properties(self.where).uuid}"

    def neighbors(self) -> Neighbors | None:
        return find_neighbors(self._uuid())

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self.where).cuda_stream)

    def _is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def is_capturing(self) -> bool:
        return self._is_capturing()

    def epoch(self) -> Hashable:
        return self._stream(), replays.count()

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[None]:
        with torch.cuda.device(self.where):
            # `torch.cuda.device` may defer its cudaSetDevice, but the runtime asks CUDA directly.
            torch.cuda.set_device(self.where)
            yield

    def _bytes_at(self, address: int, count: int) -> torch.Tensor:
        interface = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self.where)

    def compile_flags(self) -> tuple[str, ...]:
        major, minor = self._capability()
        return (*super().compile_flags(), f"--chip=sm_{major}{minor}")

    def has_skinny_matmuls(self) -> bool:
        return self._capability() >= (8, 0)

    def seed(self, value: int) -> torch.Tensor:
        if self._is_capturing():
            raise Error(
                "compiled code that draws random numbers cannot be captured in a CUDA graph, "
                "whose replays would all draw the same"
            )
        return super().seed(value)

    def preparing(self) -> contextlib.AbstractContextManager[object]:
        if self._is_capturing():
            raise Error(
                "this call needs a new program, which cannot be loaded while a CUDA graph is "
                "captured; make the same call, and its backward, once before capturing"
            )
        return self._made_current()

    def keeps_workspace(self, instance: "extension.Instance") -> bool:
        return instance.workspace_bytes(self._stream()) <= MAX_KEPT_WORKSPACE

    def run(self, instance: "extension.Instance", buffers: Buffers) -> None:
        stream = self._stream()
        size = instance.workspace_bytes(stream)
        # While the caller captures a CUDA graph, the workspace must come from that graph's memory
        # pool, so a kept one will not do.
        is_kept = size <= MAX_KEPT_WORKSPACE and not self._is_capturing()
        workspace = self._workspaces.pop(stream, None) if is_kept else None
        is_new = workspace is None or workspace.numel() < size
        if workspace is None or is_new:
            # The workspace may be freed before the run ends: the allocator reuses it only for later
            # work on the same stream. A kept workspace has room to spare, for sizes that grow.
            spare = size // 8 if is_kept else 0
            workspace = self.empty((max(size + spare, 0),), torch.uint8)
        try:
            self._enqueue(instance, buffers, stream, workspace.data_ptr(), size)
            # The run that registers memory with NCCL needs room in case that fails. Later ones
            # do not, so that room is not kept.
            if is_kept and is_new and instance.workspace_bytes(stream) < size:
                is_kept = False
        finally:
            if is_kept:
                self._workspaces[stream] = workspace

    def _enqueue(
        self,
        instance: "extension.Instance",
        buffers: Buffers,
        stream: int,
        workspace: int,
        size: int,
    ) -> None:
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        instance.enqueue(buffers, stream, workspace, size, allows_tf32, self.allows_replay)

    def synchronize(self, instance: "extension.Instance") -> None:
        instance.synchronize(self._stream())


_KINDS = {"cpu": Device, "cuda": Gpu}


@functools.cache
def _device(kind: type[Device], where: torch.device) -> Device:
    return kind(where)


def of(where: torch.device) -> Device:
    """Returns the `Device` for `where`. A mesh's "cuda", which has no index, is the current GPU."""
    if where.type not in _KINDS:
        raise Error(f"compiled code runs on 'cpu' or 'cuda', not on {where.type!r}")
    if where.type == "cuda":
        require_cuda()
    if where.type == "cuda" and where.index is None:
        if not torch.cuda.is_available():
            raise Error("the mesh is on 'cuda', but PyTorch finds no GPU")
        where = torch.device("cuda", torch.cuda.current_device())
    return _device(_KINDS[where.type], where)
