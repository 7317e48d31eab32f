"""Times a step of each workload under each system. Run it under torchrun, as `make bench` does."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from systems import OURS, SYSTEMS, Step
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from workloads import WORKLOADS, Workload

ROUND_SECONDS = 0.25


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def seconds_per_step(step: Step, count: int) -> float:
    """The mean of `count` steps, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(workload: Workload, mesh: DeviceMesh, rounds: int) -> dict[str, list[float]]:
    """Checks each system's result, then gives its seconds a step in each round."""
    model, x = workload.build()
    expected = model(x)
    steps = {name: prepare(workload, mesh) for name, prepare in SYSTEMS.items()}
    for name, step in steps.items():
        torch.testing.assert_close(step(), expected, msg=f"{name} is wrong: {{}}".format)

    counts = {
        name: max(3, round(ROUND_SECONDS / seconds_per_step(step, 5)))
        for name, step in steps.items()
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(seconds_per_step(step, counts[name]))
    return times


def report(workload: Workload, times: dict[str, list[float]]) -> None:
    for name, seconds in times.items():
        median = statistics.median(seconds)
        spread = f"({min(seconds) * 1e3:.2f} to {max(seconds) * 1e3:.2f})"
        line = f"  {name:14}{median * 1e3:8.2f} ms {spread:20}"
        ratio = median / statistics.median(times[OURS])
        if name != OURS:
            line += f"speed-up {ratio:5.2f}x"
        if target := workload.targets.get(name):
            line += f", target {target}x: {'met' if ratio >= target else 'MISSED'}"
        say(line.rstrip())


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the workloads")
    parser.add_argument("--rounds", type=int, default=15, help="how often each system is timed")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    say(
        f"{mesh.size()} ranks of {torch.get_num_threads()} thread(s), f32, "
        f"torch {torch.__version__}; median (and range) of {options.rounds} interleaved rounds"
    )
    for workload in WORKLOADS:
        if workload.name in options.only:
            say(f"\n{workload.name}: {workload.description}")
            with torch.no_grad():
                report(workload, measure(workload, mesh, options.rounds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
