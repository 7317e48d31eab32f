"""Ranks that die, stall or are interrupted. The harness checks that nothing is left behind."""

import ctypes
import functools
import multiprocessing.util
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import (
    DEADLINE_SECONDS,
    Job,
    is_asleep,
    processes_in,
    results_of,
    run,
    set_timeout,
    tell,
    wait_for,
)
from torch import nn
from torch.testing import assert_close
from workload import mesh_of_all, planned, shards_of, train

import dtensor_mlir as dtm
from dtensor_mlir._execution.program import Program

NOTICED_WITHIN_SECONDS = 10
TIMEOUT_SECONDS = 1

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


def run_out_of_data():
    sys.exit()


def linger():
    """Delays this process's exit, as a logger does that flushes to a server that is down."""
    multiprocessing.util.Finalize(None, signal.pause, exitpriority=0)
    throw()


def suffer(fault, phase, dropout=0, timeout=None):
    """Rank 1 has the fault in its second step. Rank 0 gives the error that it gets."""
    model = dtm.parallelize_module(Pausing(dropout), mesh_of_all())
    x = torch.randn(2, 8, requires_grad=True)
    train(model, x)
    before = shards_of(model)

    def strike():
        tell(time.monotonic())
        if dist.get_rank() == 1:
            fault()
        elif timeout:
            # The timeout is shortened only here, since earlier a rank that is merely slow could
            # trip it.
            set_timeout(timeout)

    faults[phase] = strike
    faults.pop("between", lambda: None)()
    try:
        train(model, x)
    finally:
        assert_close(shards_of(model), before, rtol=0, atol=0)
        assert all(each.grad is None for each in model.parameters())
        # A buffer is updated in place, at any time in the forward.
        assert model.steps.item() in {"between": [1], "forward": [1, 2], "backward": [2]}[phase]


@pytest.mark.parametrize(
    ("fault", "phase", "cause"),
    [
        (die, "between", r"rank 1 \(process \d+\) died"),
        (die, "forward", r"rank 1 \(process \d+\) died"),
        (die, "backward", r"rank 1 \(process \d+\) died"),
        (throw, "forward", "rank 1 failed: .*ValueError: bad batch"),
        (throw, "backward", "rank 1 failed: .*ValueError: bad batch"),
        (linger, "between", "rank 1 failed: it is exiting after ValueError: bad batch"),
        (run_out_of_data, "between", r"rank 1 \(process \d+\) died or exited"),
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
        assert job.finish()[0].status == 1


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


def die_in_the_broadcast():
    if dist.get_rank() == 1:
        mock.patch.object(dist, "broadcast", lambda *_: die()).start()
    planned()


def test_a_rank_that_dies_while_parameters_are_broadcast_is_named():
    survivor, _ = run(die_in_the_broadcast)
    assert re.match(r"Error: rank 1 \(process \d+\) died", survivor.error), survivor.traceback


def trace_for_ever():
    # Compiled code may have an effect only in a cached function, which is not recorded.
    announce = functools.cache(tell)

    def endless(x):
        announce("tracing")
        while True:
            x = x + 1

    dtm.compile(endless, mesh=mesh_of_all())(torch.ones(2))


def test_a_rank_that_is_tracing_notices_a_death():
    with Job(trace_for_ever) as job:
        job.receive(0)
        job.signal(1, signal.SIGKILL)
        survivor, _ = job.finish()
    assert re.match(r"Error: .*rank 1 \(process \d+\) died", survivor.error), survivor.traceback


@pytest.mark.parametrize(
    ("phase", "dropout", "module"),
    [("between", 0, "first.down"), ("between", 0.5, "first.down"), ("forward", 0, "second.down")],
)
def test_a_stall_trips_the_timeout_and_is_located(phase, dropout, module):
    with Job(suffer, signal.pause, phase, dropout, TIMEOUT_SECONDS) as job:
        job.receive(1)
        error = job.outcome(0).error
        assert re.match(r"Error: .*workload.py:\d+.*(all_reduce|AllReduce)", error), error
        assert f"timed out after {TIMEOUT_SECONDS} s waiting for rank 1" in error
        assert f"(in '{module}')" in error
        job.signal(1, signal.SIGKILL)
        job.finish()


def be_suspended():
    (model, reference), x = planned(), torch.ones(8)
    model(x)
    set_timeout(5)
    tell("compiled")
    if dist.get_rank() == 1:
        signal.raise_signal(signal.SIGSTOP)
    assert_close(model(x), reference(x))


@pytest.mark.long
def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on():
    with Job(be_suspended) as job:
        job.receive(0)
        assert wait_for(lambda: is_asleep(job.pids[0]))
        job.signal(0, signal.SIGSTOP)
        time.sleep(6)
        job.signal(0, signal.SIGCONT)
        assert wait_for(lambda: is_asleep(job.pids[0]))  # It has then looked at its clock.
        job.signal(1, signal.SIGCONT)
        assert [outcome.status for outcome in job.finish()] == [0, 0]


@pytest.mark.parametrize("phase", ["between", "forward"])
def test_ctrl_c_stops_a_waiting_rank(phase):
    with Job(suffer, signal.pause, phase) as job:
        job.receive(0), job.receive(1)
        assert wait_for(lambda: is_asleep(job.pids[0]))
        job.signal(0, signal.SIGINT)
        assert job.outcome(0).error.startswith("KeyboardInterrupt")
        job.signal(1, signal.SIGKILL)
        job.finish()


def leave_from_a_signal_handler():
    """As a job does that is told to stop while it waits for a late rank."""

    def stop(*_):
        dist.destroy_process_group()
        raise TimeoutError("preempted")

    model, x = dtm.parallelize_module(Pausing(0), mesh_of_all()), torch.randn(2, 8)
    with torch.no_grad():
        model(x), model(x)
        if dist.get_rank() == 0:
            signal.signal(signal.SIGALRM, stop)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            time.sleep(2)
        model(x)


def test_a_signal_handler_may_destroy_the_process_group_during_a_call():
    stopped, other = run(leave_from_a_signal_handler)
    assert stopped.error.startswith("TimeoutError: preempted"), stopped
    assert re.match("Error: .*rank 0", other.error), other.traceback


def run_into_ctrl_c(program, buffers, run=Program.run):
    """The observer of collectives is raise(SIGINT), so the signal comes while no Python runs."""
    send = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT.value)
    program._program.set_observer(send)
    run(program, buffers)


def be_interrupted_in_native_code(phase):
    model = dtm.parallelize_module(Pausing(0), mesh_of_all())
    x = torch.randn(2, 8, requires_grad=True)
    train(model, x)
    loss = model(x).sum()
    if dist.get_rank() == 1:
        mock.patch.object(Program, "run", run_into_ctrl_c).start()
    model(x) if phase == "forward" else loss.backward()
    model(x)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_ctrl_c_in_native_code_is_raised_by_the_next_callback(phase):
    other, interrupted = run(be_interrupted_in_native_code, phase)
    assert interrupted.error.startswith("KeyboardInterrupt"), interrupted
    assert re.match("Error: .*rank 1 failed: .*[iI]nterrupt", other.error), other.traceback


def go_on_after_ctrl_c():
    (model, _), x = planned(), torch.ones(8)
    model(x)
    if dist.get_rank() == 0:
        # The interrupt comes within the call, but before the program runs.
        interrupt = mock.patch.object(Program, "run", lambda *_: signal.raise_signal(signal.SIGINT))
        with interrupt, pytest.raises(KeyboardInterrupt):
            model(x)
    with pytest.raises(dtm.Error, match="it was interrupted by KeyboardInterrupt"):
        model(x)


def test_a_rank_that_catches_ctrl_c_does_not_join_an_earlier_step():
    results_of(go_on_after_ctrl_c)


# A linker that runs for as long as its parent does. Tests wait for its `.started` file, since a
# linker that started after its parent's death would not notice it.
ENDLESS_LINKER = """#!/bin/sh
: >"$0.started"
while [ "$(cut -d' ' -f4 /proc/$$/stat)" = $PPID ]; do sleep 0.1; done
"""


@pytest.fixture
def linker(tmp_path):
    (path := tmp_path / "endless").write_text(ENDLESS_LINKER)
    path.chmod(0o700)
    return path


def compile_with(linker):
    os.environ["DTENSOR_LINKER"] = str(linker)
    model, _ = planned()
    with torch.no_grad():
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
def test_the_compiler_ends_with_the_job(rank, number, errors, linker):
    with Job(compile_with, linker) as job:
        assert wait_for(linker.with_suffix(".started").exists)
        job.signal(rank, number)
        sent = time.monotonic()
        for outcome, error in zip(job.finish(), errors, strict=True):
            assert re.match(error, outcome.error), outcome.traceback
            assert (outcome.ended or sent) - sent < NOTICED_WITHIN_SECONDS


def test_a_compiler_that_is_killed_is_named_on_all_ranks(linker):
    with Job(compile_with, linker) as job:
        assert wait_for(linker.with_suffix(".started").exists)
        names = processes_in(job.pids)
        os.kill(next(pid for pid in names if names[pid] == "dtensor-compile"), signal.SIGKILL)
        for outcome in job.finish():
            assert re.match("Error: .*dtensor-compile was ended by signal 9", outcome.error)
