"""How a world begins and ends beside PyTorch's process group. GPU worlds are on the test double."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import Job, results_of, set_timeout, tell, use_double, wait_for
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import dtensor_mlir as dtm
from dtensor_mlir._ranks.worlds import world_of

is_stalling = False


@torch.library.custom_op("dtensor_mlir_test::stall", mutates_args=())
def stall(x: torch.Tensor) -> torch.Tensor:
    if is_stalling:
        signal.pause()
    return x.clone()


stall.register_fake(torch.empty_like)


class StallsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return stall(gradient)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(StallsInBackward.apply(self.up(self.first(x))))


def planned(mesh):
    plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    return dtm.parallelize_module(Model(), mesh, plan)


def resources():
    """The threads that have no name of their own, as ours, and the worlds' shared memory."""
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    maps = Path("/proc/self/maps").read_text()
    return names.count(Path("/proc/self/comm").read_text()), "memfd:dtensor-world" in maps


def use_after_destroying_the_group(on_double):
    double = use_double() if on_double else None
    mesh, x = init_device_mesh("cpu", (2,)), torch.ones(3, 4)
    threads, _ = resources()
    model = planned(mesh)
    for _ in range(3):
        model(x).sum().backward()
    loss = model(x).sum()
    assert resources()[1]
    dist.destroy_process_group()

    assert wait_for(lambda: resources()[0] <= threads, 5) and not resources()[1]
    if double:
        assert double.count_calls("ncclCommDestroy") == 1
    for use in (lambda: model(x), loss.backward, lambda: dtm.redistribute(x, [Shard(0)], mesh)):
        with pytest.raises(dtm.Error, match=r"process group of this .*mesh has been destroyed"):
            use()


@pytest.mark.parametrize("on_double", [False, True], ids=["cpu", "gpu"])
def test_nothing_outlives_the_process_group(on_double):
    results_of(use_after_destroying_the_group, on_double)


def save_whatever_happens(folder):
    global is_stalling
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    use_double()
    model, x = planned(init_device_mesh("cpu", (2,))), torch.ones(3, 4)
    model(x).sum().backward()
    if dist.get_rank() == 0:
        set_timeout(2)
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    loss = model(x).sum()
    world_of(model.up.weight.device_mesh).follow_timeout()
    is_stalling = dist.get_rank() == 1
    tell("ready")
    try:
        loss.backward()
    finally:
        torch.save(model.first.weight.grad, folder / f"checkpoint{dist.get_rank()}")


def test_a_rank_ends_before_it_can_save_unreduced_gradients(tmp_path):
    with Job(save_whatever_happens, tmp_path) as job:
        job.receive(0), job.receive(1)
        job.outcome(0)
        job.signal(1, signal.SIGKILL)
        assert job.finish()[0].status == -signal.SIGABRT
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
    log = (tmp_path / "log").read_text()
    assert "unfinished collectives: " in log and "rank 0 timed out after 2 s" in log


def test_importing_the_package_has_nccl_order_all_communicators():
    code = "import os, dtensor_mlir; print(os.environ['NCCL_LAUNCH_ORDER_IMPLICIT'])"
    settings = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    assert subprocess.check_output([sys.executable, "-c", code], env=settings, text=True) == "1\n"
