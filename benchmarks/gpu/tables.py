"""Prints the benchmark's figures."""

from collections.abc import Callable, Sequence

from tabulate import tabulate

from gpu.estimates import PARTS
from gpu.measure import ESTIMATE, Figures
from gpu.ops import OPS
from gpu.ranks import Ranks
from gpu.systems import ASYNC, INDUCTOR, OURS_REPLAYED
from gpu.workloads import MAX_RANKS, WORKLOADS
from systems import OURS

KERNELS_SHOWN = 8
# The least speed-up over torch.compile, by workload and by whether its rank runs alone.
TARGETS = {("train/8", True): 1.15, ("prefill/8", True): 1.15, ("decode/8", False): 2.0}

# By workload and system. One that has no figures has a "failure", or is "not_run".
Results = dict[str, dict[str, Figures]]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.9995 else f"{seconds * 1e3:.0f}"


def outcome(figures: Figures) -> str:
    if "seconds" in figures:
        note = f"; {figures['note']}" if figures.get("note") else ""
        return f"{_milliseconds(figures['seconds'])} ms{note}"
    return f"FAILED: {figures['failure']}" if "failure" in figures else figures["not_run"]


def _peak(figures: Figures) -> str:
    return "" if figures["peak_bytes"] is None else f"{figures['peak_bytes'] / 2**30:.2f}"


def _seconds_in(part: str, figures: Figures) -> float:
    return float(sum(row["seconds"] for row in figures["profile"] if row["part"] == part))


def _parts(figures: Figures) -> list[str]:
    return [_milliseconds(_seconds_in(part, figures)) for part in PARTS]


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


def print_profiles(results: Results) -> None:
    for workload, by_system in results.items():
        if kernels := by_system.get(OURS, {}).get("profile"):
            rows = [
                [each["name"][:80], each["launches"], _milliseconds(each["seconds"])]
                for each in kernels[:KERNELS_SHOWN]
            ]
            title = f"Our longest kernels in {workload}: {WORKLOADS[workload].description}"
            _print_table(title, ["Kernel", "Launches", "ms"], rows)


def print_measurements(results: Results, systems: Sequence[str], caveat: str) -> None:
    def cell(figures: Figures, show: Callable[[Figures], str]) -> str:
        if "seconds" in figures:
            return show(figures)
        return "FAILED" if "failure" in figures else "not run" if figures else ""

    for title, show in TABLES.items():
        rows = [[k, *(cell(v.get(s, {}), show) for s in systems)] for k, v in results.items()]
        _print_table(title + caveat, ["Workload", *systems], rows)


def print_speedups(results: Results, ranks: Ranks, caveat: str) -> None:
    """Each side counts with the faster of its two systems."""
    rows = []
    for workload, by_system in results.items():
        ours, peer = (
            min(
                (by_system[each] for each in side if "seconds" in by_system.get(each, {})),
                key=lambda figures: figures["seconds"],
                default=None,
            )
            for side in ((OURS, OURS_REPLAYED), (INDUCTOR, ASYNC))
        )
        if not (ours and peer):
            continue
        speedup = f"{peer['seconds'] / ours['seconds']:.2f}"
        if ranks.is_alone:
            # Our stream for collectives may hide the copies that stand for them. PyTorch's cannot.
            least = (peer["seconds"] - _seconds_in("collectives", peer)) / ours["seconds"]
            speedup = f"{least:.2f} to {speedup}"
        has_target = ranks.on_gpu and ranks.size == MAX_RANKS and not ranks.share_gpus
        target = TARGETS.get((workload, ranks.is_alone), "") if has_target else ""
        rows.append([workload, speedup, target])
    if rows:
        _print_table(f"Speed-up over torch.compile{caveat}", ["Workload", "", "target"], rows)


def print_estimates(results: Results) -> None:
    parts = [part for part in PARTS if part != "collectives"]
    alone, together = [], []
    for workload, by_system in results.items():
        if "seconds" not in (figures := by_system.get(ESTIMATE, {})):
            continue
        launches = sum(each["launches"] for each in figures["profile"])
        seconds = [figures["seconds"], *(_seconds_in(part, figures) for part in parts)]
        alone.append([workload, launches, *map(_milliseconds, seconds)])
        if step := figures.get("together"):
            seconds = [step[f"{kind}seconds"] for kind in ("", "communication_", "exposed_")]
            together.append([workload, step["launches"], *map(_milliseconds, seconds)])
    title = "Estimates, not measurements: an H100's milliseconds a step at full size"
    for where, headers, rows in (
        ("on one rank with no collectives", parts, alone),
        (f"on {MAX_RANKS} ranks over NVLink", ["communication", "exposed"], together),
    ):
        if rows:
            _print_table(f"{title}, {where}", ["Workload", "launches", "in all", *headers], rows)


def print_sweep(ops: Results, caveat: str) -> None:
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
                *(name, OPS[name].describe(), done[name]["launches"]),
                *(f"{done[name][key] * 1e6:.1f}" for key in ("seconds", f"{peer}_seconds")),
                f"{ratios[name]:.2f}",
            ]
            for name in sorted(ratios, key=ratios.__getitem__, reverse=True)
        ]
        if rows:
            _print_table(title, ["Op", "Inputs", "launches", "ours", peer, "ratio"], rows)
