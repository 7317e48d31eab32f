"""How the ranks of a mesh find each other."""

import torch.distributed as dist

from dtensor_mlir.execution.world import World
from dtensor_mlir.execution.worlds import device_of
from ranks import mesh_of, on


@on("two_ranks")
def test_a_world_uses_no_collective_of_its_process_group():
    """Those of an NCCL group would wait for the stream."""
    mesh = mesh_of(tp=2)
    count_collectives = mesh.get_group()._get_sequence_number_for_group
    before = count_collectives()
    for _ in range(2):
        assert World(mesh, device_of(mesh)).gather(dist.get_rank(), "a test") == [0, 1]
    dist.barrier(mesh.get_group())
    assert count_collectives() == before + 1
