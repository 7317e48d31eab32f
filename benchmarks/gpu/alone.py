"""Runs the first rank of a mesh in this process, with no other rank and no communication.

Each system runs its real program for that rank. A collective gives the rank its own data in place
of the others': PyTorch's through its fake process group, and ours through native/lone_nccl.cpp.
"""

import ctypes
import json
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the backend "fake".
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import DeviceMesh

import dtensor_mlir_tools
from dtensor_mlir._core import layouts
from dtensor_mlir._ranks import world
from dtensor_mlir._ranks.links import Site
from dtensor_mlir._runtime import extension, internals
from dtensor_mlir._runtime.devices import Device
from dtensor_mlir._runtime.instance import Instance
from dtensor_mlir.options import DISABLE, disabled_by_environment

NCCL = "lib/lone-nccl/libnccl.so.2"
_SEAL_MARK, _SEAL_BYTES = b"dtm-seal", 16


def environment() -> dict[str, str]:
    """Kernels that exchange data through peer memory would wait for the missing ranks."""
    return {DISABLE: ",".join(filter(None, [disabled_by_environment(), "peers"]))}


class _Echo:
    """Takes the place of the runtime's world. All ranks seem to say what this one says."""

    def __init__(self, mesh: DeviceMesh, *_: object) -> None:
        self._size = mesh.size()

    def exchange(self, message: bytes) -> tuple[bytes, ...]:
        return (message,) * self._size

    def __getattr__(self, _name: str) -> Callable[..., None]:
        return lambda *_: None


def _sealed(shared_object: bytes) -> bytes:
    """See Seal.h."""
    checksum = 0xCBF29CE484222325
    for byte in shared_object:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return shared_object + checksum.to_bytes(8, "little") + _SEAL_MARK


def _for_one_rank(binary: bytes, text: bytes) -> bytes:
    """The same code, with its manifest's `text` changed to a mesh of one that holds the shards."""
    manifest = json.loads(text)
    names, shape = (tuple(axis[key] for axis in manifest["mesh"]) for key in ("name", "size"))
    mesh = layouts.Mesh(names, shape)
    for record in manifest["arguments"] + manifest["results"]:
        if layout := tuple(layouts.Place(**place) for place in record["placements"]):
            record["shape"] = layouts.shard_shape(record["shape"], layout, mesh, (0,) * len(shape))
    manifest["mesh"] = [{"name": name, "size": 1} for name in names]
    changed = json.dumps(manifest, separators=(",", ":"), ensure_ascii=False).encode()
    assert len(changed) <= len(text) and not manifest.get("sizes")
    return _sealed(binary[:-_SEAL_BYTES].replace(text, changed.ljust(len(text))))


def _load(
    self: Instance, binary: bytes, device: Device, load: Callable[..., None] = Instance.__init__
) -> None:
    """Python keeps the true manifest, and only the runtime sees the changed one."""
    load(self, binary, device)
    alone = Instance.__new__(Instance)
    load(alone, _for_one_rank(binary, self._program.manifest()), device)
    self._program = alone._program


def _start(
    self: Instance, _world: object, *rest: Any, start: Callable[..., None] = Instance.start
) -> None:
    start(self, None, *rest)


def _find_nccl() -> ctypes.CDLL:
    path = dtensor_mlir_tools.find(NCCL)
    # The runtime looks for each library once.
    with mock.patch.dict(os.environ, DTENSOR_CUDA_LIBRARY_PATH=str(path.parent)):
        extension.find_cuda_function("ncclGroupEnd")
    return ctypes.CDLL(str(path))


def _keep_own_rows(terms: Tensor, _reduction: str, ranks: int, _group: object) -> Tensor:
    return terms.chunk(ranks)[0].clone(memory_format=torch.contiguous_format)


def join(ranks: int, select_cuda: Callable[[], None]) -> None:
    """Makes this process the first of `ranks`. `select_cuda` may choose the test double."""
    dist.init_process_group("fake", store=HashStore(), rank=0, world_size=ranks)
    # In older versions, the fake group leaves this result uninitialized.
    torch.library.impl("_c10d_functional::reduce_scatter_tensor", ("cpu", "cuda"), _keep_own_rows)

    nccl = _find_nccl()
    select_cuda()
    copy = ctypes.c_void_p(extension.find_cuda_function("cudaMemcpyAsync"))
    nccl.loneNcclSetUp(ctypes.c_size_t(ranks), copy)
    os.environ.update(environment())
    mock.patch.object(world, "connect", _Echo).start()
    # With no GPU to look at, the cost model assumes NVLink.
    mock.patch.object(world, "find_site", lambda _: Site("host", gpu=None)).start()
    mock.patch.object(internals, "timeout_seconds", lambda _: 0.0).start()
    mock.patch.multiple(Instance, __init__=_load, start=_start).start()
