"""The processes that run a workload together, and how each joins the others."""

import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore
from torch.distributed.device_mesh import DeviceMesh

from gpu import alone


class Ranks(NamedTuple):
    # "cuda", "double" or "cpu".
    device: str
    size: int = 1
    # Only the first rank runs, and its collectives are left out.
    is_alone: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def device_type(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def processes(self) -> int:
        return 1 if self.is_alone else self.size

    @property
    def share_gpus(self) -> bool:
        return self.on_gpu and self.processes > torch.cuda.device_count()

    def describe(self) -> str:
        if self.is_alone:
            return f"ONE RANK OF {self.size}, WITH THE COLLECTIVES LEFT OUT of every system"
        if self.share_gpus:
            return f"{self.size} RANKS THAT SHARE GPUS, so only the results count and not the times"
        return f"{self.size} ranks" if self.size > 1 else "one rank"

    def mesh(self) -> DeviceMesh:
        return _mesh(self.device_type, self.size)

    def _select(self, rank: int) -> None:
        if self.on_gpu:
            os.environ["LOCAL_RANK"] = str(ordinal := rank % torch.cuda.device_count())
            torch.cuda.set_device(ordinal)
            return
        torch.set_num_threads(1)
        if self.device == "double":
            sys.path.append(str(Path(__file__).parents[2] / "test/python/helpers"))
            __import__("cuda_double").select(True, rank)

    def join(self, rank: int, store: Path) -> None:
        """Makes this process the given rank. All ranks name the same new file as their `store`."""
        if self.is_alone:
            alone.join(self.size, functools.partial(self._select, rank))
            return
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if self.share_gpus:
            # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
            os.environ.setdefault("DTENSOR_CUDA_PEERS", "shared")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._select(rank)
        backend = "cpu:gloo,cuda:nccl" if self.on_gpu else "gloo"
        shared = FileStore(str(store), self.size)
        dist.init_process_group(backend, store=shared, rank=rank, world_size=self.size)

    def slowest(self, *seconds: float) -> list[float]:
        """Waits for all ranks, and gives the largest of each of their figures."""
        if self.processes == 1:
            return list(seconds)
        figures = torch.tensor(seconds, dtype=torch.float64, device="cpu")
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        return figures.tolist()


@functools.cache
def _mesh(device_type: str, size: int) -> DeviceMesh:
    return DeviceMesh(device_type, torch.arange(size, device="cpu"))
