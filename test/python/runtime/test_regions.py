"""Memory beside the workspace, on the test double: freed in a backward, or registered with NCCL."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import cuda_double
import dtensor_mlir as dtm
from allocations import allocations
from dtensor_mlir._execution import stages
from dtensor_mlir._runtime import devices
from dtensor_mlir._runtime.instance import Instance
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

# 64 rows are the smallest collective that gets registered memory.
WIDTH = 1024


@pytest.mark.parametrize("on_double", [True], ids=["double"], indirect=True)
def test_a_backward_frees_its_early_region_before_the_last_gradient(on_double, monkeypatch):
    # The compiler splits the workspace because it may be large. Here it counts as large already.
    monkeypatch.setattr(devices, "MAX_KEPT_WORKSPACE", 0)
    monkeypatch.setattr(stages, "MIN_GPU_BYTES", 1)
    reference = nn.Sequential(
        nn.Linear(4096, 16), nn.Tanh(), nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 8)
    )
    model = copy.deepcopy(reference)
    compiled = dtm.compile(lambda x: model(x).square().sum())
    compiled(torch.zeros(2, 3, 4096))
    released, releasable_regions = [], Instance.releasable_regions

    def measure_peak(x, frees):
        def find_regions(program):
            released.extend((regions := releasable_regions(program)).values())
            return regions if frees else {}

        monkeypatch.setattr(Instance, "releasable_regions", find_regions)
        model.zero_grad(), reference.zero_grad()
        loss = compiled(x)
        with allocations() as changes:
            loss.backward()
        reference(x).square().sum().backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)
        return max(itertools.accumulate(changes))

    # New sizes make the backward look for its regions again. These two need equal buffers.
    whole = measure_peak(torch.randn(4, 5, 4096), frees=False)
    split = measure_peak(torch.randn(5, 4, 4096), frees=True)
    assert whole - split == released[-1] > 0


@contextlib.contextmanager
def symmetric_calls():
    """Gives a list that, after the block, has the counts of those in place and of the others."""
    names = "symmetricInPlace", "symmetricOutOfPlace"
    before = [cuda_double.count_calls(name) for name in names]
    yield (counts := [])
    counts += (cuda_double.count_calls(name) - old for name, old in zip(names, before, strict=True))


def run_between_ops(source, target, *rows):
    """Gives the symmetric calls of each run of a collective whose buffers are both temporaries."""
    mesh = mesh_of(tp=2)
    produce = dtm.local_map(lambda x: x * (dist.get_rank() + 2), [source], ([Replicate()],))
    compiled = dtm.compile(lambda x: dtm.redistribute(produce(x), [target]).sin(), mesh=mesh)
    for count in rows:
        x = torch.arange(count * WIDTH).view(count, WIDTH) % 251 / 64
        with symmetric_calls() as counts:
            result = compiled(x)
        result = result.full_tensor() if hasattr(result, "full_tensor") else result
        expected = torch.cat([2 * x, 3 * x]) if source.is_shard() else 5 * x
        torch.testing.assert_close(result, expected.sin())
        yield counts


COLLECTIVES = {
    "all_reduce": (Partial(), Replicate()),
    "reduce_scatter": (Partial(), Shard(0)),
    "all_gather": (Shard(0), Replicate()),
}


@pytest.mark.parametrize("kind", COLLECTIVES)
@on("two_doubles")
def test_a_large_collective_works_in_place_on_registered_memory(kind):
    assert list(run_between_ops(*COLLECTIVES[kind], 256)) == [[1, 0]]


@pytest.mark.parametrize("kind", [pytest.param(k, marks=pytest.mark.long) for k in COLLECTIVES])
@on("two_doubles")
def test_registered_memory_follows_a_symbolic_length(kind):
    before = cuda_double.count_calls("ncclMemAlloc")
    counts = list(run_between_ops(*COLLECTIVES[kind], 2, 4, 200, 1100, 202))
    # Peer memory takes 4 rows, and the region outgrows any earlier block at 1100.
    assert [sum(each) for each in counts] == [0, 0, 1, 1, 1]
    assert cuda_double.count_calls("ncclMemAlloc") > before


@pytest.mark.parametrize("keepers", [1, pytest.param(2, marks=pytest.mark.long)])
@on("two_doubles")
def test_ranks_use_registered_memory_only_if_their_offsets_agree(keepers):
    """The first `keepers` ranks keep the first sum beside the second, and any other does not."""
    mesh, whole = mesh_of(tp=2), [Replicate()]
    to_terms = dtm.local_map(torch.cos, [Partial()], (whole,))

    @dtm.local_map(out_placements=[Shard(0)], in_placements=(whole, whole))
    def combine(first, second):
        return first - second if dist.get_rank() < keepers else -second

    def step(x):
        first = dtm.redistribute(to_terms(x), whole)
        return combine(first, dtm.redistribute(to_terms(x + first.amax(0)), whole))

    x = torch.arange(256 * WIDTH).view(256, WIDTH) % 251 / 64
    with symmetric_calls() as counts:
        result = dtm.compile(step, mesh=mesh)(x).full_tensor()
    first = 2 * x.cos()
    second = 2 * (x + first.amax(0)).cos()
    shards = [first - second if rank < keepers else -second for rank in range(2)]
    torch.testing.assert_close(result, torch.cat(shards))
    assert counts == [2 if keepers == 2 else 0, 0]
