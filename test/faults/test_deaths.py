"""Ranks that die, stall or are interrupted. The harness checks that nothing is left behind."""

import multiprocessing.util
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import DEADLINE_SECONDS, Job, processes_in, set_timeout, tell, wait_for
from torch import nn
from torch.testing import assert_close
from workload import mesh_of_all, pieces_of, planned, train

import dtensor_mlir as dtm
from dtensor_mlir.execution import world

NOTICED_WITHIN_SECONDS = 10
TIMEOUT_SECONDS = 3

# What the op below does in the next forward, and in the next backward.
faults = {}


@torch.library.custom_op("faults::pause", mutates_args=())
def pause(x: torch.Tensor, phase: str) -> torch.Tensor:
    """It runs through PyTorch, so a fault can strike in the middle of a program."""
    faults.pop(phase, lambda: None)()
    return x.clone()


pause.register_fake(lambda x, phase: torch.empty_like(x))
pause.register_autograd(lambda _, gradient: (pause(gradient, "backward"), None))


class Pausing(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.first, self.second = planned()[0], planned()[0]
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        return self.second(pause(self.first(self.dropout(x)), "forward"))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def throw():
    raise ValueError("bad batch")


def linger():
    """As a logger does that flushes to a server which does not answer."""
    multiprocessing.util.Finalize(None, signal.pause, exitpriority=0)
    throw()


def suffer(fault, phase, dropout=0):
    """Rank 1 has the fault in its second step. Rank 0 gives the error that it gets."""
    model = dtm.parallelize_module(Pausing(dropout), mesh_of_all())
    x = torch.randn(2, 8, requires_grad=True)
    train(model, x)
    if fault is None:
        return
    before = pieces_of(model)
    if dist.get_rank() == 1:

        def strike():
            tell(time.monotonic())
            fault()

        faults[phase] = strike
        faults.pop("between", lambda: None)()
    else:
        tell("waiting")
    try:
        train(model, x)
    finally:
        assert_close(pieces_of(model), before, rtol=0, atol=0)
        assert all(each.grad is None for each in model.parameters())
        assert model.steps == 1 + (phase == "backward")


@pytest.mark.parametrize(
    ("fault", "phase", "cause"),
    [
        (die, "between", r"rank 1 \(process \d+\) died"),
        (die, "forward", r"rank 1 \(process \d+\) died"),
        (die, "backward", r"rank 1 \(process \d+\) died"),
        (throw, "forward", "rank 1"),
        (linger, "between", "rank 1"),
    ],
)
def test_a_rank_that_dies_is_noticed(fault, phase, cause):
    with Job(suffer, fault, phase) as job:
        struck = job.receive(1)
        survivor = job.outcome(0)
        assert re.match(f"Error: .*{cause}", survivor.error), survivor.traceback
        assert survivor.ended - struck < NOTICED_WITHIN_SECONDS
        if fault is linger:
            assert job.pids[1] in processes_in(job.pids)
            job.signal(1, signal.SIGKILL)
        assert all(outcome.status for outcome in job.finish())


SCRIPT = """
    import atexit, os, signal, sys, torch, torch.distributed as dist
    from workload import planned

    child = os.fork()
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(not child))
    model, _ = planned()
    if not child:
        atexit.register(signal.pause)
        raise ValueError("bad batch")
    try:
        model(torch.ones(8))
    finally:
        print("lingers:", os.waitpid(child, os.WNOHANG) == (0, 0))
        os.kill(child, signal.SIGKILL)
"""


def test_a_script_that_sits_in_its_exit_handlers_is_noticed(tmp_path):
    ended = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(SCRIPT), tmp_path / "store"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert (ended.returncode, ended.stdout) == (1, "lingers: True\n")
    assert "rank 1 failed: it is exiting after ValueError: bad batch" in ended.stderr


def stall(phase, dropout, cache):
    # Compiling could outlast the timeout, so an earlier world fills the cache.
    os.environ.update(DTENSOR_MLIR_CACHE=str(cache), DTENSOR_MLIR_CACHE_MB="8")
    for fault in (None, signal.pause):
        suffer(fault, phase, dropout)
        world._worlds.clear()
        set_timeout(TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("phase", "dropout", "module"),
    [("between", 0, "first.down"), ("between", 0.5, "first.down"), ("forward", 0, "second.down")],
)
def test_a_stall_trips_the_timeout_and_is_located(phase, dropout, module, tmp_path):
    with Job(stall, phase, dropout, tmp_path / "cache") as job:
        job.receive(1)
        error = job.outcome(0).error
        assert re.match(r"Error: .*workload.py:\d+.*(all_reduce|AllReduce)", error), error
        assert f"timed out after {TIMEOUT_SECONDS} s waiting for rank 1" in error
        assert f"(in '{module}')" in error
        job.signal(1, signal.SIGKILL)
        job.finish()


@pytest.mark.parametrize("phase", ["between", "forward"])
def test_ctrl_c_stops_a_waiting_rank(phase):
    with Job(suffer, signal.pause, phase) as job:
        job.receive(0), job.receive(1)
        waits = Path(f"/proc/{job.pids[0]}/wchan")
        wait_for(lambda: "futex" in waits.read_text(), 1)
        job.signal(0, signal.SIGINT)
        assert job.outcome(0).error.startswith("KeyboardInterrupt")
        job.signal(1, signal.SIGKILL)
        job.finish()


ENDLESS_LINKER = """#!/bin/sh
while [ "$(cut -d' ' -f4 /proc/$$/stat)" = $PPID ]; do sleep 0.1; done
"""


def compile_with(linker):
    os.environ["DTENSOR_LINKER"] = str(linker)
    model, _ = planned()
    model(torch.ones(8))


@pytest.mark.parametrize(
    ("rank", "number", "errors"),
    [
        (0, signal.SIGKILL, ["", "Error: .*rank 0 .*died"]),
        (1, signal.SIGKILL, ["Error: .*rank 1 .*died", ""]),
        (0, signal.SIGINT, ["KeyboardInterrupt", "Error: .*rank 0"]),
        (1, signal.SIGINT, ["Error: .*rank 1", "KeyboardInterrupt"]),
    ],
)
def test_the_compiler_ends_with_the_job(rank, number, errors, tmp_path):
    linker = tmp_path / "endless"
    linker.write_text(ENDLESS_LINKER)
    linker.chmod(0o700)
    with Job(compile_with, linker) as job:
        assert wait_for(lambda: "endless" in processes_in(job.pids).values())
        job.signal(rank, number)
        sent = time.monotonic()
        for outcome, error in zip(job.finish(), errors, strict=True):
            assert re.match(error, outcome.error), outcome.traceback
            assert (outcome.ended or sent) - sent < NOTICED_WITHIN_SECONDS
