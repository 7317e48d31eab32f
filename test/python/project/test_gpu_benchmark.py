"""`make bench-gpu`, small and on the test double. Nothing here looks at a measured time."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

import bench_gpu
from gpu import measure as gpu_measure
from gpu import ops as gpu_ops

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
    titles = [line for line in run.stdout.splitlines() if line.startswith(tuple(bench_gpu.TABLES))]
    assert len(titles) == len(bench_gpu.TABLES) and all("NO GPU FIGURES" in each for each in titles)
    for workload in ("decode/8", "train/8"):
        figures = results[workload]["dtensor-mlir"]
        assert 0 < figures["error"] < 0.03
        assert any(row["name"].startswith("dtensor_mlir::forward") for row in figures["profile"])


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
    with pytest.raises(gpu_measure.WrongResult, match=message):
        gpu_measure.check(
            {"result": torch.ones(2), **gradient}, expected, dict.fromkeys(expected, 0)
        )


@pytest.mark.long
def test_every_workload_runs_under_every_system(tmp_path):
    run, results = bench(tmp_path)
    done = 55 + 2 * len(gpu_ops.OPS)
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
