"""Times a step of each workload under each system. Run it under torchrun, as `make bench` does."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from systems import OURS, SYSTEMS, through_module
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from workloads import WORKLOADS, Workload

ROUND_SECONDS = 0.25


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def seconds_per_step(step: Callable[[], Any], count: int) -> float:
    """The mean of `count` steps, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


class Times(NamedTuple):
    first_call: float
    # Seconds a step, in each round.
    rounds: list[float]


def measure(
    workload: Workload, mesh: DeviceMesh, systems: list[str], rounds: int
) -> dict[str, Times]:
    """Checks each system's results, and then times them in turns."""
    one_device = through_module(workload, *workload.build())
    assert one_device.results is not None
    expected = one_device.results(one_device.step())
    steps, times = {}, {}
    for name in systems:
        if prepared := SYSTEMS[name](workload, mesh):
            steps[name], times[name] = prepared.step, Times(seconds_per_step(prepared.step, 1), [])
            outcome = prepared.step()
            if prepared.results:
                wrong = f"{name} is wrong: {{}}".format
                torch.testing.assert_close(prepared.results(outcome), expected, msg=wrong)

    counts = {
        name: max(3, round(ROUND_SECONDS / seconds_per_step(step, 3)))
        for name, step in steps.items()
    }
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].rounds.append(seconds_per_step(step, counts[name]))
    return times


def report(workload: Workload, times: dict[str, Times]) -> None:
    for name, (first_call, seconds) in times.items():
        median = statistics.median(seconds)
        spread = f"({min(seconds) * 1e3:.2f} to {max(seconds) * 1e3:.2f})"
        line = f"  {name:15}{median * 1e3:8.2f} ms {spread:19} first call {first_call:5.1f} s"
        ratio = median / statistics.median(times[OURS].rounds)
        if name != OURS:
            line += f"  speed-up {ratio:5.2f}x"
        if target := workload.targets.get(name):
            line += f", target {target}x: {'met' if ratio >= target else 'MISSED'}"
        say(line)


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the workloads")
    parser.add_argument("--rounds", type=int, default=15, help="how often each system is timed")
    rivals = [name for name in SYSTEMS if name != OURS]
    parser.add_argument("--against", nargs="*", choices=rivals, default=rivals, help="the rivals")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    say(
        f"{mesh.size()} ranks of {torch.get_num_threads()} thread(s), f32, "
        f"torch {torch.__version__}; median (and range) of {options.rounds} interleaved rounds"
    )
    with tempfile.TemporaryDirectory() as empty:
        # First calls are cold.
        os.environ.update(DTENSOR_MLIR_CACHE_MB="0", TORCHINDUCTOR_CACHE_DIR=empty)
        for workload in (each for each in WORKLOADS if each.name in options.only):
            say(f"\n{workload.name}: {workload.description}")
            with torch.set_grad_enabled(workload.trains):
                report(workload, measure(workload, mesh, [OURS, *options.against], options.rounds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
