"""`make bench-gpu`, small and on the test double. Nothing here looks at a measured time."""

import json
import math
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

import bench_gpu
import dtensor_mlir as dtm
from decoder import sequence_parallel_plan
from gpu import measure, ops, tables
from gpu.ranks import Ranks
from gpu.workers import Workers

pytestmark = pytest.mark.cpu_only


def bench(folder, *options, **settings):
    command = [sys.executable, bench_gpu.__file__, "--device=double", *options]
    settings = os.environ | settings
    run = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
    return run, json.loads((folder / "bench-gpu.json").read_text())["workloads"]


@pytest.mark.example
def test_with_no_gpu_it_runs_on_the_double_and_says_so(tmp_path):
    run, results = bench(tmp_path, "--only", "decode/8", "train/8", "--systems", "dtensor-mlir")
    assert run.returncode == 0, run.stdout + run.stderr
    titles = [line for line in run.stdout.splitlines() if line.startswith(tuple(tables.TABLES))]
    assert len(titles) == len(tables.TABLES)
    assert all("NO GPU FIGURES" in each and "COLLECTIVES LEFT OUT" in each for each in titles)
    for workload in ("decode/8", "train/8"):
        figures = results[workload]["dtensor-mlir"]
        assert 0 < figures["error"] < 0.03
        assert any(row["name"].startswith("dtensor_mlir::forward") for row in figures["profile"])


@pytest.mark.parametrize(("gpus", "size"), [(1, None), (2, 2), (3, 2), (6, 4), (8, 8), (16, 8)])
def test_it_uses_as_many_gpus_as_divide_the_heads(gpus, size):
    expected = Ranks("cuda", size) if size else Ranks("cuda", 8, is_alone=True)
    assert bench_gpu.choose_ranks("cuda", gpus, asked=None) == expected


def under_one_plan(_name, _system, ranks):
    """Compares our lone rank with PyTorch's, under a plan that fixes the collectives."""

    def step(parallelize):
        torch.manual_seed(0)
        layers = nn.RMSNorm(32), nn.Linear(32, 64, False), nn.Tanh(), nn.Linear(64, 32, False)
        plan = {
            "": sequence_parallel_plan()[""],
            "0": dtm.SequenceParallel(),
            "1": dtm.ColwiseParallel(input_layouts=Shard(1)),
            "3": dtm.RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize(model := nn.Sequential(*layers), ranks.mesh(), plan, src_data_rank=None)
        (y := model(torch.randn(2, 16, 32))).square().sum().backward()
        return model, [y, *(each.grad.full_tensor() for each in model.parameters())]

    model, actual = step(dtm.parallelize_module)
    torch.testing.assert_close(actual, step(parallelize_module)[1], rtol=1e-4, atol=1e-4)
    return {"kinds": {each.kind for each in dtm.explain(model).collectives}}, True


def run_job(job, ranks, seconds=120):
    workers = Workers(ranks, "dtensor-mlir")
    try:
        return workers.measure(job, "", seconds)
    finally:
        workers.kill()


@pytest.mark.example
def test_our_lone_rank_computes_what_it_does_under_a_fake_process_group():
    figures = run_job(under_one_plan, Ranks("double", 8, is_alone=True))
    assert {"all_gather", "reduce_scatter"} <= figures.get("kinds", set()), figures


def raises_on_one_rank(*_):
    if dist.get_rank() == 1:
        raise ValueError("long" * 100_000)
    signal.pause()


def dies_on_one_rank(*_):
    if dist.get_rank() == 1:
        os._exit(3)
    signal.pause()


@pytest.mark.long
@pytest.mark.parametrize(
    ("job", "message"), [(raises_on_one_rank, "ValueError: long"), (dies_on_one_rank, "status 3")]
)
def test_one_rank_that_fails_ends_the_measurement(job, message):
    assert message in run_job(job, Ranks("cpu", 2))["failure"]


@pytest.mark.long
def test_several_ranks_match_the_unsharded_model(tmp_path):
    systems = "dtensor-mlir", "eager", "torch.compile", "torch.compile, async"
    chosen = "--only", "train/8", "prefill/8", "decode/8", "--systems", *systems
    run, results = bench(tmp_path, "--ranks=2", *chosen)
    assert run.returncode == 0 and "12 done" in run.stdout, run.stdout + run.stderr
    # All four in the layer's forward and two in its backward, and the head's two.
    assert results["train/8"]["torch.compile, async"]["note"].startswith("8 collectives")


@pytest.mark.example
def test_the_sweep_checks_each_op_and_lists_the_worst_first(tmp_path):
    names = "argmax/one-row", "topk/long", "conv3x3/backward"
    run, workloads = bench(tmp_path, "--ops", *names)
    assert run.returncode == 0 and "6 done" in run.stdout and not workloads, run.stdout + run.stderr
    measured, estimated = run.stdout.split("worst first")[1:]
    assert "NO GPU FIGURES" in measured
    for table in measured, estimated:
        ratios = [float(line.split("|")[-2]) for line in table.splitlines() if " x " in line]
        assert len(ratios) == len(names) and ratios == sorted(ratios, reverse=True)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        ({"weight": torch.full([4], 1.1)}, "'weight' is off by 10.0%"),
        ({"weight": torch.full([4], math.nan)}, "'weight' is off by nan"),
        ({"weight": torch.ones(1)}, "'weight' has shape"),
        ({}, "it gives no 'weight'"),
    ],
)
def test_a_wrong_gradient_fails_the_check(gradient, message):
    expected = {"result": torch.ones(2), "weight": torch.ones(4)}
    with pytest.raises(measure.WrongResult, match=message):
        measure.check({"result": torch.ones(2), **gradient}, expected, dict.fromkeys(expected, 0))


@pytest.mark.long
def test_every_workload_runs_under_every_system(tmp_path):
    run, results = bench(tmp_path)
    done = 51 + 2 * len(ops.OPS)
    assert run.returncode == 0 and f"{done} done, 0 failed, 0 not run" in run.stdout, run.stdout
    assert len(results) == 11 and "Estimates, not measurements" in run.stdout


@pytest.mark.long
def test_a_failure_does_not_stop_the_rest(tmp_path):
    chosen = "--only", "prefill/8", "--systems", "dtensor-mlir", "eager"
    run, results = bench(tmp_path, *chosen, DTENSOR_LINKER="/nowhere")
    assert run.returncode == 1 and "1 done, 1 failed" in run.stdout
    assert "'/nowhere'" in results["prefill/8"]["dtensor-mlir"]["failure"]


@pytest.mark.long
def test_what_the_budget_cuts_off_is_named(tmp_path):
    run, results = bench(tmp_path, "--seconds=1", "--only", "train", "--systems", "eager", "XLA")
    assert run.returncode == 1 and "0 done, 0 failed, 2 not run" in run.stdout
    assert results["train"]["XLA"] == {"not_run": "the time was up"}
