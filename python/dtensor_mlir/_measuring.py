"""Times collectives, matmuls and memory in compiled programs, for the `measure` command.

Each figure comes from two programs that repeat one op, a few times and many times. The difference
of their times leaves out what any call costs.
"""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Partial, Replicate

from . import functions
from ._ranks.links import NEVER
from ._ranks.world import World
from ._ranks.worlds import world_of
from .errors import Error
from .options import CostModel

MIN_BYTES = 1 << 14
_SMALL_BYTES = 256
# The calls before the timed ones compile the program, and record it as a CUDA graph.
_WARM_UP_CALLS, _TIMED_CALLS = 3, 9
# These make the compiler send a small collective through NCCL, and over peer memory if it can.
_NO_PEERS, _PEERS = CostModel(peer_latency=NEVER), CostModel(latency=1.0)

# Given a count, this returns a call that does an op so many times.
_Repeated = Callable[[int], Callable[[], object]]


@contextlib.contextmanager
def joined(device: str, axes: Mapping[str, int] | None) -> Iterator[World]:
    """The world of the processes that torchrun started, or else of this one alone."""
    is_ours = not dist.is_initialized()
    ranks = int(os.environ.get("WORLD_SIZE", "1")) if is_ours else dist.get_world_size()
    axes = axes or {"tp": ranks}
    if (needed := math.prod(axes.values())) != ranks:
        raise Error(
            f"the mesh has {needed} ranks, but {ranks} started; "
            f"run it as: torchrun --nproc-per-node {needed} -m dtensor_mlir measure ..."
        )
    if device == "cuda":
        local = int(os.environ.get("LOCAL_RANK", "0"))
        if local >= (found := torch.cuda.device_count()):
            raise Error(f"local rank {local} needs a GPU of its own, and PyTorch finds {found}")
        torch.cuda.set_device(local)
    if ranks == 1:
        yield world_of(None, [torch.empty(0, device=device)])
        return
    if is_ours:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield world_of(init_device_mesh(device, tuple(axes.values()), mesh_dim_names=tuple(axes)))
    finally:
        if is_ours:
            dist.destroy_process_group()


def _time(call: Callable[[], object], world: World) -> float:
    """The best of several calls, each of which counts as long as its slowest rank took."""
    times = []
    for _ in range(_WARM_UP_CALLS + _TIMED_CALLS):
        world.gather(None, "the start of a timing")
        start = time.perf_counter()
        call()
        if world.device.where.type == "cuda":
            torch.cuda.synchronize(world.device.where)
        times.append(time.perf_counter() - start)
    slowest = map(max, zip(*world.gather(times[_WARM_UP_CALLS:], "the timings"), strict=True))
    return float(min(slowest))


def _time_each(repeated: _Repeated, many: int, world: World) -> float:
    few, more = _time(repeated(1), world), _time(repeated(many), world)
    # If noise hides the difference, all that is known is an upper bound.
    return (more - few) / (many - 1) if more > few else more / many


def all_reduces(
    mesh: DeviceMesh, axis: int, costs: CostModel, count: int
) -> Callable[[Tensor], Tensor]:
    """Compiles all-reduces that each need the one before, so that none are merged or overlap."""
    whole = [Replicate()] * mesh.ndim
    terms = [Partial() if each == axis else Replicate() for each in range(mesh.ndim)]
    as_terms = functions.local_map(lambda x: x, terms, (whole,), device_mesh=mesh)

    def chain(x: Tensor) -> Tensor:
        for _ in range(count):
            x = functions.redistribute(as_terms(x), whole, mesh)
        return x

    return functions.compile(chain, mesh=mesh, cost_model=costs)


def _time_all_reduce(world: World, axis: int, size: int, costs: CostModel) -> float:
    mesh, x = world.device_mesh, torch.zeros(size // 4, device=world.device.where)
    assert mesh is not None

    def repeated(count: int) -> Callable[[], object]:
        return functools.partial(all_reduces(mesh, axis, costs, count), x)

    return _time_each(repeated, 65 if size == _SMALL_BYTES else 5, world)


def _has_peers(world: World, axis: int) -> bool:
    """Whether a small all-reduce really goes over peer memory, which the runtime may refuse."""
    assert world.device_mesh is not None
    if world.device.target != "gpu":
        return False
    once = all_reduces(world.device_mesh, axis, _PEERS, 1)
    once(torch.zeros(_SMALL_BYTES // 4, device=world.device.where))
    return functions.explain(once).collectives[0].transport == "peer"


def _measure_axes(world: World, size: int) -> dict[str, Any]:
    found: Any = world.costs and world.costs.links
    links, latency, bandwidth, peer_latencies = {}, {}, {}, []
    for axis, (name, ranks) in enumerate(zip(world.mesh.names, world.mesh.shape, strict=True)):
        if ranks == 1:
            continue
        links[name] = found[name] if found else "shared_memory"
        small = _time_all_reduce(world, axis, _SMALL_BYTES, _NO_PEERS)
        large = _time_all_reduce(world, axis, size, _NO_PEERS)
        # This is the "bus bandwidth" of NCCL's own tests.
        sent = 2 * (ranks - 1) / ranks * size
        latency[name] = _rounded(small)
        bandwidth[name] = _rounded(sent / (large - small if large > small else large))
        if _has_peers(world, axis):
            peer_latencies.append(_rounded(_time_all_reduce(world, axis, _SMALL_BYTES, _PEERS)))
    fields: dict[str, Any] = {"links": links, "latency": latency, "bandwidth": bandwidth}
    if links and world.device.target == "gpu":
        fields["peer_latency"] = max(peer_latencies, default=NEVER)
    return {name: value for name, value in fields.items() if value}


def _measure_flops(world: World, dtype: torch.dtype, size: int) -> float:
    # A CPU reaches its best speed on far smaller matrices, and would take minutes on large ones.
    side = min(math.isqrt(size // 4) // 64 * 64, 8192 if world.device.target == "gpu" else 1024)
    # A GPU draws less power on zeros, and so runs faster than it would on real data.
    x = (torch.randn(side, side, device=world.device.where) / math.sqrt(side)).to(dtype)

    def repeated(count: int) -> Callable[[], object]:
        chain = functions.compile(lambda x: functools.reduce(torch.mm, [x] * (count + 1)))
        return functools.partial(chain, x)

    return 2 * side**3 / _time_each(repeated, 4, world)


def _measure_memory(world: World, size: int) -> float:
    width = MIN_BYTES // 4

    def repeated(count: int) -> Callable[[], object]:
        x = torch.ones(count * (size // MIN_BYTES), width, device=world.device.where)
        return functools.partial(functions.compile(lambda x: x.sum(1)), x)

    return size // MIN_BYTES * MIN_BYTES / _time_each(repeated, 4, world)


def _rounded(figure: float) -> float:
    return float(f"{figure:.2g}")


def measure(world: World, size: int | None) -> dict[str, Any]:
    """The fields of a `CostModel`, the same on all ranks. Tensors have about `size` bytes."""
    size = size or (256 if world.device.target == "gpu" else 32) << 20
    with torch.no_grad():
        return _measure_axes(world, size) | {
            "flops": _rounded(_measure_flops(world, torch.bfloat16, size)),
            "f32_flops": _rounded(_measure_flops(world, torch.float32, size)),
            "memory_bandwidth": _rounded(_measure_memory(world, size)),
        }
