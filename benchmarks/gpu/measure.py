"""Checks and measures one workload under one system, in gpu.py's worker process."""

import functools
import gc
import os
import re
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from gpu import estimates as gpu_estimates
from gpu import systems as gpu_systems
from gpu.systems import SYSTEMS, Runner
from gpu.workloads import WORKLOADS
from systems import Results
from timing import ROUND_SECONDS, Spread

ESTIMATE = "estimate"
ROUNDS, HOST_SAMPLES = 5, 15
# A result may be this far from the f32 model's, beyond twice as far as eager bf16 is. One token
# that rounding sends to another expert costs half of that.
SLACK = 0.03

Figures = dict[str, Any]


class WrongResult(Exception):
    pass


def relative_errors(actual: Results, expected: Results) -> dict[str, float]:
    """For each tensor, the norm of its error over its own."""
    if missing := [name for name in expected if name not in actual]:
        raise WrongResult(f"it gives no {missing[0]!r}")
    errors = {}
    for name, wanted in expected.items():
        if actual[name].shape != wanted.shape:
            raise WrongResult(f"{name!r} has shape {actual[name].shape}, not {wanted.shape}")
        errors[name] = ((actual[name].float() - wanted).norm() / wanted.norm()).item()
    return errors


def check(actual: Results, expected: Results, eager_errors: dict[str, float]) -> float:
    """Gives the largest relative error."""
    errors = relative_errors(actual, expected)
    for name, error in errors.items():
        if not error <= 2 * eager_errors[name] + SLACK:  # This comparison also fails for NaN.
            raise WrongResult(f"{name!r} is off by {error:.1%}, and eager {eager_errors[name]:.1%}")
    return max(errors.values())


def _time(runner: Runner, steps: int, on_gpu: bool) -> tuple[float, float]:
    """Gives the seconds per step until the host is free, and until the device is done."""
    start = time.perf_counter()
    for _ in range(steps):
        outcome = runner.step()
    enqueued = time.perf_counter()
    runner.wait(outcome)
    if on_gpu:
        torch.cuda.synchronize()
    return (enqueued - start) / steps, (time.perf_counter() - start) / steps


def _part_of(kernel: str) -> str:
    if re.search("flash|fmha|sdpa|attention|attn", kernel, re.IGNORECASE):
        return "attention"
    is_matmul = re.search("gemm|gemv|nvjet|cutlass|cublas|splitk", kernel, re.IGNORECASE)
    return "matmuls" if is_matmul else "all else"


def _summarize(launches: Iterable[tuple[str, str, float]]) -> list[Figures]:
    """Adds up the launches of one name, each given with its part and its seconds."""
    rows: dict[str, Figures] = {}
    for name, part, seconds in launches:
        row = rows.setdefault(name, {"name": name, "part": part, "launches": 0, "seconds": 0.0})
        row["launches"] += 1
        row["seconds"] += seconds
    return sorted(rows.values(), key=lambda row: -row["seconds"])


def profile_step(runner: Runner, on_gpu: bool) -> list[Figures]:
    """The kernels of a step, or with no GPU the host's ops."""
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        _time(runner, 1, on_gpu)
    wanted = "CUDA" if on_gpu else "CPU"
    return _summarize(
        (event.name, _part_of(event.name), event.time_range.elapsed_us() / 1e6)
        for event in trace.events() or ()
        if event.device_type.name == wanted and not event.is_user_annotation
    )


def _measure(name: str, system: str, on_gpu: bool) -> Figures:
    workload = WORKLOADS[name]
    build = functools.partial(workload.build, "cuda" if on_gpu else "cpu", small=not on_gpu)
    torch.set_grad_enabled(workload.trains)
    expected = gpu_systems.in_f32(workload, build()).results()
    eager_errors = relative_errors(gpu_systems.eager(workload, build()).results(), expected)
    case = build()  # With caches that nothing has written to.
    gc.collect()
    torch.cuda.empty_cache()

    start = time.perf_counter()
    runner = SYSTEMS[system](workload, case)
    _time(runner, 1, on_gpu)
    first_call = time.perf_counter() - start
    # Later calls may take another path than the first, such as a replay.
    _, once = min(_time(runner, 1, on_gpu) for _ in range(3 if on_gpu else 1))
    error = check(runner.results(), expected, eager_errors)
    del expected

    steps = max(round(ROUND_SECONDS / once), 1) if on_gpu else 1
    times = Spread.of([_time(runner, steps, on_gpu)[1] for _ in range(ROUNDS if on_gpu else 1)])
    # One step at a time, so that a full queue does not hold the host back.
    host = [_time(runner, 1, on_gpu)[0] for _ in range(min(steps * ROUNDS, HOST_SAMPLES))]
    peak = runner.peak_bytes
    if peak is None and on_gpu:
        peak = gpu_systems.peak_bytes_of(runner.step)
    return {
        "seconds": times.median,
        "quartiles": [times.low, times.high],
        "host_seconds": statistics.median(host),
        "first_call_seconds": first_call,
        "peak_bytes": peak,
        "error": error,
        "profile": profile_step(runner, on_gpu),
    }


def _estimate(name: str) -> Figures:
    launches = gpu_estimates.list_launches(WORKLOADS[name])
    rows = _summarize((each.name, gpu_estimates.part_of(each), each.seconds) for each in launches)
    return {"seconds": sum(each.seconds for each in launches), "profile": rows}


def start_worker(device: str) -> None:
    # So that gpu.py can end the compilers that this process starts, with it.
    os.setpgid(0, 0)
    if device != "cuda":
        torch.set_num_threads(1)
    if device == "double":
        sys.path.append(str(Path(__file__).parents[1] / "test/python/helpers"))
        __import__("cuda_double").select(True)


def measure(name: str, system: str, device: str) -> tuple[Figures, bool]:
    """Gives the figures, and whether enough GPU memory is free again for this process to go on."""
    figures = _estimate(name) if system == ESTIMATE else _measure(name, system, device == "cuda")
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return figures, torch.cuda.memory_reserved() < 4 << 30
