"""Finds what joins the ranks along each axis of a mesh, which gives the cost model its defaults.

Nothing is timed here, so the same machines always give the same links and the same programs.
"""

import itertools
import os
import socket
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._core.layouts import Mesh
from .._runtime.devices import Device
from .._runtime.nvml import Neighbors
from ..options import CostModel

_SLOWEST_FIRST = "network", "tcp", "pcie", "nvlink", "shared_memory"
# With this `peer_latency`, no collective is faster over peer memory.
NEVER = 1e9


class Site(NamedTuple):
    """Where one rank is. `gpu` is None on a CPU, and for a GPU that NVML cannot describe."""

    host: str
    gpu: Neighbors | None
    allows_peers: bool = True


def find_site(device: Device) -> Site:
    # The runtime falls back to NCCL under each of these.
    refusals = {
        "DTENSOR_CUDA_PEERS": ["0"],
        "NCCL_P2P_DISABLE": ["1"],
        "NCCL_P2P_LEVEL": ["LOC", "0"],
    }
    allows_peers = all(os.environ.get(name) not in values for name, values in refusals.items())
    return Site(socket.gethostname(), device.neighbors(), allows_peers)


def _groups(sites: Sequence[Site], mesh: Mesh, axis: int) -> Iterable[list[Site]]:
    groups: dict[tuple[int, ...], list[Site]] = {}
    for site, at in zip(sites, mesh.coordinates(), strict=True):
        groups.setdefault((*at[:axis], *at[axis + 1 :]), []).append(site)
    return groups.values()


def _gpu_pairs(group: Sequence[Site]) -> Iterable[tuple[Neighbors, Neighbors]]:
    return itertools.permutations([site.gpu for site in group if site.gpu], 2)


def _link_within(group: Sequence[Site], is_gpu: bool) -> str:
    if len({site.host for site in group}) > 1:
        return "network" if is_gpu else "tcp"
    if not is_gpu:
        return "shared_memory"
    return "nvlink" if all(b.uuid in a.on_nvlink for a, b in _gpu_pairs(group)) else "pcie"


def costs_between(sites: Sequence[Site], mesh: Mesh, is_gpu: bool, spans_hosts: bool) -> CostModel:
    """Gives each axis the slowest link within any of its groups. `sites` is in row-major order.

    `spans_hosts` is whether the runtime found ranks that share no memory.
    """
    if spans_hosts and len({site.host for site in sites}) == 1:
        # Containers may have one name, and then nothing tells which of them are together.
        sites = [site._replace(host=str(rank)) for rank, site in enumerate(sites)]
    links: dict[str, str] = {}
    pairs: list[tuple[Neighbors, Neighbors]] = []
    for axis, name in enumerate(mesh.names):
        groups = _groups(sites, mesh, axis)
        links[name] = min((_link_within(each, is_gpu) for each in groups), key=_SLOWEST_FIRST.index)
        if links[name] == "pcie":
            pairs.extend(pair for each in groups for pair in _gpu_pairs(each))
    # The model has one setting for all axes. Peers that it does not count on cost only time.
    has_peers = all(b.uuid in a.writable for a, b in pairs) and all(s.allows_peers for s in sites)
    return CostModel(links=links, peer_latency=NEVER if is_gpu and not has_peers else None)
