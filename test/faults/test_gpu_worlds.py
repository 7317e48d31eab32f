"""How a world begins and ends beside PyTorch's process group. GPU worlds are on the test double."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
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

# What this rank does in the middle of a backward, before its all-reduce.
fault = None


@torch.library.custom_op("dtensor_mlir_test::stall", mutates_args=())
def stall(x: torch.Tensor) -> torch.Tensor:
    if fault:
        fault()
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


def planned(mesh, **options):
    plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    return dtm.parallelize_module(Model(), mesh, plan, **options)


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


def start_on(transport):
    """Returns a model that has taken a step on the double, with all collectives on `transport`."""
    # One rank's setting decides for all.
    if transport == "nccl" and dist.get_rank() == 1:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    double = use_double()
    # With this field the compiler counts on peer memory, so it is the runtime that falls back.
    model = planned(init_device_mesh("cpu", (2,)), cost_model=dtm.CostModel(peer_latency=3e-6))
    model(torch.ones(3, 4)).sum().backward()
    report = dtm.explain(model)
    assert [each.transport for each in report.collectives] == [transport] * 3
    why = "use NCCL and not peer memory: on rank 1, NCCL_P2P_DISABLE is 1"
    assert (why in report.text("messages")) == (transport == "nccl")
    # Over peer memory, only the world's proof has called NCCL.
    assert double.count_calls("ncclAllReduce") == (1 if transport == "peer" else 2)
    return model


def die():
    time.sleep(1)  # By then, the other rank's kernel is waiting.
    os.kill(os.getpid(), signal.SIGKILL)


def save_whatever_happens(folder, transport, rank_one_fault):
    global fault
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    model = start_on(transport)
    if dist.get_rank() == 0:
        if rank_one_fault is signal.pause:
            set_timeout(2)
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    loss = model(torch.ones(3, 4)).sum()
    world_of(model.up.weight.device_mesh).follow_timeout()
    fault = rank_one_fault if dist.get_rank() == 1 else None
    tell("ready")
    try:
        loss.backward()
    finally:
        torch.save(model.first.weight.grad, folder / f"checkpoint{dist.get_rank()}")


@pytest.mark.parametrize(
    ("transport", "rank_one_fault", "cause"),
    [
        ("nccl", signal.pause, "rank 0 timed out after 2 s"),
        ("peer", signal.pause, "rank 0 timed out after 2 s"),
        ("peer", die, r"rank 1 \(process \d+\) died"),
    ],
    ids=["nccl-stall", "peer-stall", "peer-death"],
)
def test_a_rank_ends_before_it_can_save_unreduced_gradients(
    tmp_path, transport, rank_one_fault, cause
):
    with Job(save_whatever_happens, tmp_path, transport, rank_one_fault) as job:
        job.receive(0), job.receive(1)
        job.outcome(0)
        if rank_one_fault is not die:
            job.signal(1, signal.SIGKILL)
        assert job.finish()[0].status == -signal.SIGABRT
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
    log = (tmp_path / "log").read_text()
    assert re.search(f"unfinished collectives: .*{cause}", log), log
    wait = r"test_gpu_worlds.py:\d+:\d+: all_reduce was waiting for rank 1 over peer memory"
    assert bool(re.search(wait, log)) == (transport == "peer"), log


def raise_an_error():
    raise ValueError("no such luck")


def disagree_and_go_on():
    global fault
    model, x = start_on("peer"), torch.ones(3, 4)
    result, gradient = model(x).detach(), model.first.weight.grad.clone()
    loss = model(x).sum()
    with pytest.raises(dtm.Error, match="different calls"):
        loss.backward() if dist.get_rank() == 0 else model(x)
    fault = raise_an_error
    with pytest.raises(dtm.Error, match="no such luck"):
        model(x).sum().backward()

    fault = None
    model.zero_grad()
    after = model(x)
    after.sum().backward()
    assert torch.equal(after, result) and torch.equal(model.first.weight.grad, gradient)
    assert use_double().count_calls("ncclAllReduce") == 1


def test_peer_memory_stays_in_step_after_a_disagreement_and_a_shared_failure():
    results_of(disagree_and_go_on)


def test_importing_the_package_has_nccl_order_all_communicators():
    code = "import os, dtensor_mlir; print(os.environ['NCCL_LAUNCH_ORDER_IMPLICIT'])"
    settings = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    assert subprocess.check_output([sys.executable, "-c", code], env=settings, text=True) == "1\n"
