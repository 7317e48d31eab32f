"""Checks and measures one workload under one system, on one rank."""

import gc
import re
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from gpu import estimates, systems
from gpu.ranks import Ranks
from gpu.systems import OURS_REPLAYED, SYSTEMS, Runner
from gpu.workloads import WORKLOADS, Case, Workload
from systems import OURS, Results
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


def _time(runner: Runner, steps: int, ranks: Ranks) -> list[float]:
    """Gives the seconds per step until the host is free, and until the device is done."""
    ranks.slowest(0)
    start = time.perf_counter()
    for _ in range(steps):
        outcome = runner.step()
    enqueued = time.perf_counter()
    runner.wait(outcome)
    if ranks.on_gpu:
        torch.cuda.synchronize()
    return ranks.slowest((enqueued - start) / steps, (time.perf_counter() - start) / steps)


def _part_of(kernel: str, ranks: Ranks) -> str:
    patterns = {
        # Inductor's kernels are named after the ops around them too.
        "all else": "^triton_",
        "collectives": "memcpy" if ranks.is_alone else "nccl|one_shot|barrier|ptop",
        "attention": "flash|fmha|sdpa|attention|attn",
        "matmuls": "gemm|gemv|nvjet|cutlass|cublas|splitk|matmul",
    }
    found = (part for part, pattern in patterns.items() if re.search(pattern, kernel.lower()))
    return next(found, "all else")


def _summarize(launches: Iterable[tuple[str, str, float]]) -> list[Figures]:
    """Adds up the launches of one name, each given with its part and its seconds."""
    rows: dict[str, Figures] = {}
    for name, part, seconds in launches:
        row = rows.setdefault(name, {"name": name, "part": part, "launches": 0, "seconds": 0.0})
        row["launches"] += 1
        row["seconds"] += seconds
    return sorted(rows.values(), key=lambda row: -row["seconds"])


def profile_step(runner: Runner, ranks: Ranks) -> list[Figures]:
    """The kernels of a step, or with no GPU the host's ops."""
    activity = ProfilerActivity.CUDA if ranks.on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        _time(runner, 1, ranks)
    return _summarize(
        (event.name, _part_of(event.name, ranks), event.time_range.elapsed_us() / 1e6)
        for event in trace.events() or ()
        if event.device_type.name == activity.name and not event.is_user_annotation
    )


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _checker(
    workload: Workload, build: Callable[[], Case], ranks: Ranks
) -> Callable[[Runner], float]:
    """Runs eager PyTorch on `ranks`, and gives a function that checks a runner against it."""
    expected = systems.in_f32(workload, build(), ranks)
    _free_memory()
    eager_errors = relative_errors(systems.eager(workload, build(), ranks).results(), expected)
    return lambda runner: check(runner.results(), expected, eager_errors)


def _checker_of_ours_alone(workload: Workload, ranks: Ranks) -> Callable[[Runner], float]:
    """What a lone rank computes depends on which collectives the compiler has chosen.

    So the check is of a whole model that has the sizes of the rank's weights.
    """

    def build() -> Case:
        return workload.build(ranks.device_type, not ranks.on_gpu, share=ranks.size)

    one = Ranks(ranks.device)
    error = _checker(workload, build, one)(systems.ours(workload, build(), one))

    def check_finite(runner: Runner) -> float:
        for name, tensor in runner.results().items():
            if not (tensor.isfinite().all() and tensor.any()):
                raise WrongResult(f"{name!r} is all zeros, or is not finite")
        return error

    return check_finite


def _measure(workload: Workload, system: str, ranks: Ranks) -> Figures:
    def build() -> Case:
        case = workload.build(ranks.device_type, small=not ranks.on_gpu)
        if ranks.is_alone:
            # The other ranks' words would become rows of zeros, which a GPU multiplies faster.
            words = len(case.model.get_parameter("head.weight")) // ranks.size
            case.inputs |= {k: case.inputs[k] % words for k in case.inputs.keys() - {"position"}}
        return case

    torch.set_grad_enabled(workload.trains)
    if ranks.is_alone and system in (OURS, OURS_REPLAYED):
        check_results = _checker_of_ours_alone(workload, ranks)
    else:
        check_results = _checker(workload, build, ranks if ranks.is_alone else Ranks(ranks.device))
    _free_memory()
    case = build()  # With caches that nothing has written to.
    _free_memory()

    ranks.slowest(0)
    start = time.perf_counter()
    runner = SYSTEMS[system](workload, case, ranks)
    _time(runner, 1, ranks)
    first_call = time.perf_counter() - start
    # Later calls may take another path than the first, such as a replay.
    once = min(_time(runner, 1, ranks)[1] for _ in range(3 if ranks.on_gpu else 1))
    error = check_results(runner)
    del check_results

    steps = max(round(ROUND_SECONDS / once), 1) if ranks.on_gpu else 1
    times = Spread.of(
        [_time(runner, steps, ranks)[1] for _ in range(ROUNDS if ranks.on_gpu else 1)]
    )
    # One step at a time, so that a full queue does not hold the host back.
    host = [_time(runner, 1, ranks)[0] for _ in range(min(steps * ROUNDS, HOST_SAMPLES))]
    peak = runner.peak_bytes
    if peak is None and ranks.on_gpu:
        peak = systems.peak_bytes_of(runner.step)
    return {
        "seconds": times.median,
        "quartiles": [times.low, times.high],
        "host_seconds": statistics.median(host),
        "first_call_seconds": first_call,
        "peak_bytes": peak,
        "error": error,
        "note": runner.note,
        "profile": profile_step(runner, ranks),
    }


def _estimate(workload: Workload) -> Figures:
    launches = estimates.list_launches(workload)
    rows = _summarize((each.name, estimates.part_of(each), each.seconds) for each in launches)
    figures: Figures = {"seconds": sum(each.seconds for each in launches), "profile": rows}
    if workload.ranks > 1:
        figures["together"] = estimates.estimate_together(workload)
    return figures


def measure(name: str, system: str, ranks: Ranks) -> tuple[Figures, bool]:
    """Gives the figures, and whether enough GPU memory is free again for this process to go on."""
    workload = WORKLOADS[name]
    figures = _estimate(workload) if system == ESTIMATE else _measure(workload, system, ranks)
    torch.compiler.reset()
    _free_memory()
    return figures, torch.cuda.memory_reserved() < 4 << 30
