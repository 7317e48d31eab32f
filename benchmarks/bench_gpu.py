"""Checks and times each workload on the GPUs, beside eager PyTorch, torch.compile and XLA.

The workloads named "/8" are split over all GPUs, up to 8. With one GPU, they run as one rank of 8,
with the collectives left out of every system. The others, and a sweep of single ops, use one GPU.
With no GPU all of them run small on the test double, which shows only that they work, and
estimates are printed for the full sizes. See docs/internals/gpu-testing.md.
"""

import argparse
import importlib.util
import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import dtensor_mlir_tools
from gpu import alone, measure, ops, tables
from gpu.measure import ESTIMATE, Figures
from gpu.ranks import Ranks
from gpu.systems import ASYNC, OURS_REPLAYED, SYSTEMS, XLA
from gpu.workers import MAX_SECONDS_EACH, Job, Workers
from gpu.workloads import MAX_RANKS, WORKLOADS
from systems import OURS
from timing import positive

# The numbers of ranks that divide the model's heads.
RANKS = [size for size in range(2, MAX_RANKS + 1) if MAX_RANKS % size == 0]


class Group(NamedTuple):
    """Workloads or ops that run on the same ranks. `results` has their names as its keys."""

    job: Job
    ranks: Ranks
    results: tables.Results

    def applies(self, system: str, name: str) -> bool:
        if self.job is ops.measure:
            return system in (OURS, ESTIMATE)  # An op is timed beside eager anyway.
        if system == XLA:
            return WORKLOADS[name].has_xla
        if system == ASYNC:
            return self.ranks.processes > 1
        return system != OURS_REPLAYED or WORKLOADS[name].is_replayed

    def choose(self, systems: Sequence[str]) -> list[str]:
        return [each for each in systems if any(self.applies(each, name) for name in self.results)]

    def run(self, system: str, deadline: float) -> Iterator[tuple[str, Figures]]:
        workers = Workers(Ranks(self.ranks.device) if system == ESTIMATE else self.ranks, system)
        try:
            for name in (each for each in self.results if self.applies(system, each)):
                seconds = min(deadline - time.monotonic(), MAX_SECONDS_EACH)
                if system == XLA and not importlib.util.find_spec("jax"):
                    yield name, {"not_run": "JAX is not installed"}
                elif seconds <= 0:
                    yield name, {"not_run": "the time was up"}
                else:
                    yield name, workers.measure(self.job, name, seconds)
            workers.stop()
        finally:
            workers.kill()


def choose_ranks(device: str, gpus: int, asked: int | None) -> Ranks:
    """The ranks of the sharded workloads."""
    if size := asked or max((each for each in RANKS if each <= gpus), default=None):
        return Ranks(device, size)
    # A lone rank needs a stand-in for NCCL, which programs for the CPU do not call.
    return Ranks(device, 2) if device == "cpu" else Ranks(device, MAX_RANKS, is_alone=True)


def _parse_options() -> tuple[argparse.Namespace, list[Group]]:
    systems = [*SYSTEMS, ESTIMATE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="workloads, and no ops")
    parser.add_argument("--ops", nargs="*", choices=ops.OPS, metavar="OP", help="all, if none")
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems, help="in order")
    parser.add_argument("--ranks", type=int, choices=RANKS, help="run so many, with collectives")
    parser.add_argument("--seconds", type=positive, help="stop after this long")
    parser.add_argument("--json", type=Path, default=Path("bench-gpu.json"), help="all figures")
    parser.add_argument("--device", choices=["cuda", "double", "cpu"])
    options = parser.parse_args()
    if options.only is None and options.ops is None:
        options.only, options.ops = [*WORKLOADS], []
    names = options.only or []
    op_names = [] if options.ops is None else options.ops or [*ops.OPS]

    device = options.device or ("cuda" if torch.cuda.is_available() else "double")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    ranks, one = choose_ranks(device, gpus, options.ranks), Ranks(device)
    for is_needed, file in (
        (device == "double", "lib/libCudaDouble.so"),
        (ranks.is_alone, alone.NCCL),
    ):
        try:
            if is_needed:
                dtensor_mlir_tools.find(file)
        except FileNotFoundError as error:
            parser.error(f"{error}. With no GPU, you can also try --device=cpu")

    groups = [
        Group(measure.measure, ranks, {k: {} for k in names if WORKLOADS[k].ranks > 1}),
        Group(measure.measure, one, {k: {} for k in names if WORKLOADS[k].ranks == 1}),
        Group(ops.measure, one, {name: {} for name in op_names}),
    ]
    if not any(group.choose(options.systems) for group in groups):
        parser.error("none of these systems runs any of these workloads")
    return options, groups


def main() -> int:
    options, groups = _parse_options()
    sharded, whole, sweep = groups
    deadline = time.monotonic() + (options.seconds or math.inf)
    on_gpu = whole.ranks.on_gpu
    stand_in = "the test double" if whole.ranks.device == "double" else "the CPU"
    machine = torch.cuda.get_device_name() if on_gpu else f"NO GPU FIGURES: small, on {stand_in}"

    def save() -> None:
        record = {
            "machine": machine,
            "torch": torch.__version__,
            "sharded workloads ran on": sharded.ranks.describe(),
            "workloads": sharded.results | whole.results,
            "ops": sweep.results,
        }
        try:
            options.json.write_text(json.dumps(record, indent=1))
        except OSError as error:
            sys.exit(f"error: cannot write {options.json}: {error.strerror}")

    save()
    print(f"{machine}; bf16, torch {torch.__version__}", flush=True)
    # Going system by system, a time limit drops the slow compilers and not the last workloads.
    for group in (each for each in groups if each.results):
        print(f"\nOn {group.ranks.describe()}:", flush=True)
        for system in group.choose(options.systems):
            for name, figures in group.run(system, deadline):
                group.results[name][system] = figures
                save()
                size = "" if on_gpu or system == ESTIMATE else " (small, with no GPU)"
                print(f"{name}, {system}{size}: {tables.outcome(figures)}", flush=True)

    caveat = "" if on_gpu else f" ({machine})"
    for group in sharded, whole:
        if on_gpu:
            tables.print_profiles(group.results)
        if systems := [each for each in group.choose(options.systems) if each != ESTIMATE]:
            where = f", on {group.ranks.describe()}{caveat}"
            tables.print_measurements(group.results, systems, where)
            tables.print_speedups(group.results, group.ranks, where)
    tables.print_estimates(sharded.results | whole.results)
    tables.print_sweep(sweep.results, caveat)
    every = [each for group in groups for row in group.results.values() for each in row.values()]
    done, failed, left = (sum(k in f for f in every) for k in ("seconds", "failure", "not_run"))
    print(f"\n{done} done, {failed} failed, {left} not run; all figures are in {options.json}")
    return 1 if failed or not done else 0


if __name__ == "__main__":
    sys.exit(main())
