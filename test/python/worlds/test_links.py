"""How a world finds the links of its axes. NVML is a mock here, and no GPU has run this."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import dtensor_mlir as dtm
from cuda_double import DoubleGpu
from dtensor_mlir._core.layouts import Mesh
from dtensor_mlir._ranks import links
from dtensor_mlir._runtime import nvml
from ranks import on

pytestmark = pytest.mark.no_gpu


def bridged_pairs(pcie_peers=True):
    """NVML on a host of four GPUs, where bridges join 0 to 1, and 2 to 3. A fifth is denied."""
    real = pytest.importorskip("cuda.bindings.nvml")

    def by_index(index):
        if index == 4:
            raise PermissionError
        return index

    def status(one, other, capability):
        is_joined = one ^ other == 1 or (pcie_peers and capability != real.GpuP2PCapsIndex.NVLINK)
        return int(real.GpuP2PStatus.OK if is_joined else real.GpuP2PStatus.NOT_SUPPORTED)

    functions = {
        "init_v2": lambda: None,
        "shutdown": lambda: None,
        "device_get_count_v2": lambda: 5,
        "device_get_handle_by_uuid": lambda uuid: int(uuid[-1]),
        "device_get_handle_by_index_v2": by_index,
        "device_get_uuid": "GPU-{}".format,
        "device_get_p2p_status": status,
    }
    # Each name must exist in NVIDIA's own bindings.
    assert all(hasattr(real, name) for name in [*functions, "NvmlError"])
    enums = {"GpuP2PStatus": real.GpuP2PStatus, "GpuP2PCapsIndex": real.GpuP2PCapsIndex}
    fake = SimpleNamespace(NvmlError=PermissionError, **enums, **functions)
    return mock.patch.dict(sys.modules, {"cuda.bindings.nvml": fake})


def costs_of(sites, shape, is_gpu=True, spans_hosts=False):
    return links.costs_between(sites, Mesh(tuple("abc"[: len(shape)]), shape), is_gpu, spans_hosts)


def links_of(*args, **options):
    return list(costs_of(*args, **options).links.values())


def test_each_axis_gets_the_slowest_link_within_its_groups():
    with bridged_pairs():
        gpus = [nvml.find_neighbors(f"GPU-{index}") for index in range(4)]
    sites = [links.Site(host, gpu) for host in ("north", "south") for gpu in gpus]
    assert links_of(sites, (2, 2, 2), spans_hosts=True) == ["network", "pcie", "nvlink"]
    assert links_of(sites[:4], (4,)) == ["pcie"]
    # Only the second group of three straddles the hosts.
    assert links_of(sites[:6], (2, 3), spans_hosts=True) == ["network", "network"]


@pytest.mark.parametrize("pcie_peers", [False, True])
def test_peer_memory_is_counted_on_only_where_the_gpus_have_it(pcie_peers):
    with bridged_pairs(pcie_peers):
        sites = [links.Site("north", nvml.find_neighbors(f"GPU-{index}")) for index in range(4)]
    assert costs_of(sites, (4,)).peer_latency == (None if pcie_peers else links.NEVER)
    assert costs_of(sites[:2], (2,)).peer_latency is None
    refusing = sites[1]._replace(allows_peers=False)
    assert costs_of([sites[0], refusing], (2,)).peer_latency == links.NEVER


def test_gpus_that_nvml_does_not_know_are_taken_to_be_on_nvlink():
    assert nvml.find_neighbors("GPU-none") is None
    assert links_of([links.Site("north", None)] * 2, (2,)) == ["nvlink"]


def test_cpu_ranks_share_memory_only_within_a_host():
    sites = [links.Site(host, None) for host in ("north", "north", "south", "south")]
    assert links_of(sites, (2, 2), False, spans_hosts=True) == ["tcp", "shared_memory"]
    assert links_of(sites[:2], (2,), False, spans_hosts=True) == ["tcp"]


@on("two_doubles")
def test_a_running_model_takes_the_links_that_its_ranks_find_unless_others_are_given():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("apart",))

    def summary(costs):
        compiled = dtm.compile(torch.neg, mesh=mesh, cost_model=costs)
        with bridged_pairs(), mock.patch.object(DoubleGpu, "_uuid", lambda _: uuid):
            compiled(torch.ones(2))
        return dtm.explain(compiled).text("summary")

    uuid = f"GPU-{2 * dist.get_rank()}"
    assert summary(dtm.CostModel(latency=1e-3)).endswith("links: apart pcie (1 ms, 12 GB/s)")
    assert summary(dtm.CostModel(links="network")).endswith("links: apart network (40 µs, 50 GB/s)")
