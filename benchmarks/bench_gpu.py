"""Checks and times each workload on one GPU, beside eager PyTorch, torch.compile and XLA.

It then sweeps single ops beside eager. With no GPU it runs all of them small on the test double,
which shows only that they work, and prints estimates for the full sizes.
See docs/internals/gpu-testing.md.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

import torch
from tabulate import tabulate

import dtensor_mlir_tools
from gpu import measure as gpu_measure
from gpu import ops as gpu_ops
from gpu.estimates import PARTS
from gpu.measure import ESTIMATE, Figures
from gpu.systems import OURS_REPLAYED, SYSTEMS, XLA
from gpu.workloads import WORKLOADS
from systems import OURS
from timing import positive

# One measurement that hangs leaves most of an eight-minute budget to the others.
MAX_SECONDS_EACH = 180
EXIT_SECONDS = 3
KERNELS_SHOWN = 8

# By workload and system. One that has no figures has a "failure", or is "not_run".
Results = dict[str, dict[str, Figures]]
# Takes a name, a system and a device. It gives figures, and whether its process can go on.
Job = Callable[[str, str, str], tuple[Figures, bool]]


class Worker:
    """A process for measurements. A new one takes over after a failure, which may end CUDA."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._executor: ProcessPoolExecutor | None = None

    def measure(self, job_of: Job, name: str, system: str, seconds: float) -> Figures:
        if not self._executor:
            context = multiprocessing.get_context("spawn")
            self._executor = ProcessPoolExecutor(
                1, context, gpu_measure.start_worker, (self._device,)
            )
        job = self._executor.submit(job_of, name, system, self._device)
        try:
            figures, is_reusable = job.result(seconds)
        except TimeoutError:
            key = "failure" if seconds >= MAX_SECONDS_EACH else "not_run"
            self.kill()
            return {key: f"it was stopped after {seconds:.0f} s"}
        except Exception as error:
            print(error.__cause__ or error, file=sys.stderr)  # This prints the worker's traceback.
            self.kill()
            return {"failure": f"{type(error).__name__}: {error}"}
        if not is_reusable:
            self.stop()
        return figures

    def stop(self) -> None:
        """Lets the process end by itself, which takes a moment unless a library hangs at exit."""
        children = multiprocessing.active_children()
        if self._executor:
            self._executor.shutdown(wait=False)
        wait([child.sentinel for child in children], EXIT_SECONDS if children else 0)
        self.kill()

    def kill(self) -> None:
        for child in multiprocessing.active_children():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid or 0, signal.SIGKILL)
            child.kill()
        if self._executor:
            self._executor.shutdown()
        self._executor = None


def _applies(system: str, workload: str) -> bool:
    if system == XLA:
        return WORKLOADS[workload].has_xla
    return system != OURS_REPLAYED or WORKLOADS[workload].is_replayed


def _measure_all(
    workloads: Sequence[str], systems: Sequence[str], device: str, deadline: float
) -> Iterator[tuple[str, str, Figures]]:
    """Goes system by system, so a time limit drops the slow compilers, not the last workloads."""
    worker = Worker(device)
    for system in systems:
        try:
            for workload in (each for each in workloads if _applies(system, each)):
                left = deadline - time.monotonic()
                if system == XLA and not importlib.util.find_spec("jax"):
                    yield workload, system, {"not_run": "JAX is not installed"}
                elif left <= 0:
                    yield workload, system, {"not_run": "the time was up"}
                else:
                    seconds = min(left, MAX_SECONDS_EACH)
                    yield (
                        workload,
                        system,
                        worker.measure(gpu_measure.measure, workload, system, seconds),
                    )
            worker.stop()
        finally:
            worker.kill()


def _sweep(
    names: Sequence[str], systems: Sequence[str], device: str, deadline: float
) -> Iterator[tuple[str, str, Figures]]:
    worker = Worker(device)
    try:
        for system, name in itertools.product(systems, names):
            if (seconds := min(deadline - time.monotonic(), MAX_SECONDS_EACH)) <= 0:
                yield name, system, {"not_run": "the time was up"}
            else:
                yield name, system, worker.measure(gpu_ops.measure, name, system, seconds)
        worker.stop()
    finally:
        worker.kill()


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.9995 else f"{seconds * 1e3:.0f}"


def _outcome(figures: Figures) -> str:
    if "seconds" in figures:
        return f"{_milliseconds(figures['seconds'])} ms"
    return f"FAILED: {figures['failure']}" if "failure" in figures else figures["not_run"]


def _peak(figures: Figures) -> str:
    return "" if figures["peak_bytes"] is None else f"{figures['peak_bytes'] / 2**30:.2f}"


def _parts(figures: Figures) -> list[str]:
    rows = figures["profile"]
    return [_milliseconds(sum(r["seconds"] for r in rows if r["part"] == part)) for part in PARTS]


TABLES: dict[str, Callable[[Figures], str]] = {
    "Milliseconds a step": lambda f: _milliseconds(f["seconds"]),
    "Milliseconds until the call returns to the host": lambda f: _milliseconds(f["host_seconds"]),
    f"Milliseconds in the profile: {', '.join(PARTS)}": lambda f: ", ".join(_parts(f)),
    "GiB of a step's peak, above what it starts with": _peak,
    "Seconds for the first call, with empty caches": lambda f: f"{f['first_call_seconds']:.1f}",
    "The largest relative error, against eager in f32": lambda f: f"{f['error']:.1%}",
}


def _print_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', disable_numparse=True)}")


def _print_profiles(results: Results) -> None:
    for workload, by_system in results.items():
        if kernels := by_system.get(OURS, {}).get("profile"):
            rows = [
                [each["name"][:80], each["launches"], _milliseconds(each["seconds"])]
                for each in kernels[:KERNELS_SHOWN]
            ]
            title = f"Our longest kernels in {workload}: {WORKLOADS[workload].description}"
            _print_table(title, ["Kernel", "Launches", "ms"], rows)


def _print_measurements(results: Results, systems: Sequence[str], caveat: str) -> None:
    def cell(figures: Figures, show: Callable[[Figures], str]) -> str:
        if "seconds" in figures:
            return show(figures)
        return "FAILED" if "failure" in figures else "not run" if figures else ""

    for title, show in TABLES.items():
        rows = [[k, *(cell(v.get(s, {}), show) for s in systems)] for k, v in results.items()]
        _print_table(title + caveat, ["Workload", *systems], rows)


def _print_estimates(results: Results) -> None:
    rows = []
    for workload, by_system in results.items():
        if "seconds" in (figures := by_system.get(ESTIMATE, {})):
            launches = sum(each["launches"] for each in figures["profile"])
            rows.append([workload, launches, _milliseconds(figures["seconds"]), *_parts(figures)])
    if rows:
        title = "Estimates, not measurements: an H100's milliseconds a step at full size"
        _print_table(title, ["Workload", "launches", "in all", *PARTS], rows)


def _print_sweep(ops: Results, caveat: str) -> None:
    for system, title, peer in (
        (OURS, f"Microseconds on the device for single ops, worst first{caveat}", "eager"),
        (ESTIMATE, "Estimates, not measurements: an H100's microseconds, worst first", "floor"),
    ):
        done = {
            name: each[system] for name, each in ops.items() if "seconds" in each.get(system, {})
        }
        ratios = {name: each["seconds"] / each[f"{peer}_seconds"] for name, each in done.items()}
        rows = [
            [
                *(name, gpu_ops.OPS[name].describe(), done[name]["launches"]),
                *(f"{done[name][key] * 1e6:.1f}" for key in ("seconds", f"{peer}_seconds")),
                f"{ratios[name]:.2f}",
            ]
            for name in sorted(ratios, key=ratios.__getitem__, reverse=True)
        ]
        if rows:
            _print_table(title, ["Op", "Inputs", "launches", "ours", peer, "ratio"], rows)


def _parse_options() -> argparse.Namespace:
    systems = [*SYSTEMS, ESTIMATE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="workloads, and no ops")
    parser.add_argument("--ops", nargs="*", choices=gpu_ops.OPS, metavar="OP", help="all, if none")
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems, help="in order")
    parser.add_argument("--seconds", type=positive, help="stop after this long")
    parser.add_argument("--json", type=Path, default=Path("bench-gpu.json"), help="all figures")
    parser.add_argument("--device", choices=["cuda", "double", "cpu"])
    options = parser.parse_args()
    if options.only is None and options.ops is None:
        options.only, options.ops = [*WORKLOADS], []
    options.only = options.only or []
    options.ops = [] if options.ops is None else options.ops or [*gpu_ops.OPS]
    # An op is timed beside eager, so only these two apply.
    options.op_systems = [each for each in options.systems if each in (OURS, ESTIMATE)]
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "double")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if options.device == "double":
        try:
            dtensor_mlir_tools.find("lib/libCudaDouble.so")
        except FileNotFoundError:
            parser.error("there is no GPU, and the test double is not built; try --device=cpu")
    runs = any(_applies(system, each) for system in options.systems for each in options.only)
    if not runs and not (options.ops and options.op_systems):
        parser.error("none of these systems runs any of these workloads")
    return options


def main() -> int:
    options = _parse_options()
    deadline = time.monotonic() + (options.seconds or math.inf)
    on_gpu = options.device == "cuda"
    stand_in = "the test double" if options.device == "double" else "the CPU"
    machine = torch.cuda.get_device_name() if on_gpu else f"NO GPU FIGURES: small, on {stand_in}"
    results: Results = {workload: {} for workload in options.only}
    ops: Results = {name: {} for name in options.ops}

    def save() -> None:
        record = {"machine": machine, "torch": torch.__version__, "workloads": results, "ops": ops}
        try:
            options.json.write_text(json.dumps(record, indent=1))
        except OSError as error:
            sys.exit(f"error: cannot write {options.json}: {error.strerror}")

    save()
    print(f"{machine}; bf16, one rank, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ.update(DTENSOR_MLIR_CACHE_MB="0", TORCHINDUCTOR_CACHE_DIR=empty)
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", KINETO_LOG_LEVEL="6")
        for table, measured in (
            (results, _measure_all(options.only, options.systems, options.device, deadline)),
            (ops, _sweep(options.ops, options.op_systems, options.device, deadline)),
        ):
            for name, system, figures in measured:
                table[name][system] = figures
                save()
                size = "" if on_gpu or system == ESTIMATE else " (small, with no GPU)"
                print(f"{name}, {system}{size}: {_outcome(figures)}", flush=True)

    if on_gpu:
        _print_profiles(results)
    caveat = "" if on_gpu else f" ({machine})"
    if results and (systems := [each for each in options.systems if each != ESTIMATE]):
        _print_measurements(results, systems, caveat)
    _print_estimates(results)
    _print_sweep(ops, caveat)
    every = [each for table in (results, ops) for row in table.values() for each in row.values()]
    done, failed, left = (sum(k in f for f in every) for k in ("seconds", "failure", "not_run"))
    print(f"\n{done} done, {failed} failed, {left} not run; all figures are in {options.json}")
    return 1 if failed or not done else 0


if __name__ == "__main__":
    sys.exit(main())
