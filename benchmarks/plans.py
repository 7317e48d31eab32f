"""Times found plans beside hand-written ones, and beside their estimates. Run it under torchrun."""

import argparse
from collections.abc import Mapping

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

import dtensor_mlir as dtm
import timing
from dtensor_mlir.styles import Style
from plan_estimates import estimates
from systems import through_module
from timing import Rounds, Spread
from workloads import OTHER_SIZES, WORKLOADS, Workload

Plans = Mapping[str, Mapping[str, Style]]

_ATTENTION, _MLP = ("query", "key", "value", "output"), ("gate", "up", "down")


def _styles(first: str, last: str, *groups: tuple[str, ...]) -> dict[str, Style]:
    """Gives `last` to the last projection of each group, and `first` to the others."""
    return {
        f"layers.*.{name}": last if name == group[-1] else first
        for group in groups
        for name in group
    }


def _split_tokens(weights: Mapping[str, Style]) -> dict[str, Style]:
    return {
        "layers.*": dtm.Boundary(inputs={"x": dtm.Leaf(wanted=Shard(1))}),
        **weights,
        "": dtm.Boundary(outputs=dtm.Leaf(wanted=Replicate(), local=True)),
    }


def decoder_plans() -> Plans:
    """Good and bad plans for a decoder."""
    gathered, split = "colwise_gather_output", "rowwise_split_input"
    rows = dtm.Boundary({"weight": Shard(0)}, dtm.Leaf(wanted=Shard(1)), dtm.Leaf(wanted=Shard(1)))
    return {
        "Replicated": {},
        "Attention alone": _styles("colwise", "rowwise", _ATTENTION),
        "MLP alone": _styles("colwise", "rowwise", _MLP),
        "Down alone": {"layers.*.down": split},
        "Query, key and value alone": {f"layers.*.{name}": gathered for name in _ATTENTION[:-1]},
        "All by columns": _styles(gathered, gathered, _ATTENTION, _MLP),
        "All by rows": _styles(split, split, _ATTENTION, _MLP),
        "Rows, then columns": _styles(split, gathered, _ATTENTION, _MLP),
        "Tokens split": _split_tokens({}),
        "Tokens split, weights gathered": _split_tokens(
            {f"layers.*.{name}": rows for name in (*_ATTENTION, *_MLP)}
        ),
    }


def usual_plans(workload: Workload, mesh: DeviceMesh) -> Plans:
    model, x = workload.build()
    found = dtm.auto_plan(model, (x,), mesh=mesh, backward=workload.trains)
    return {"Hand-written": workload.plan(), "Found": found}


def measure(workload: Workload, plans: Plans, mesh: DeviceMesh, rounds: int) -> dict[str, Rounds]:
    expected, steps = timing.on_one_device(workload), {}
    for name, plan in plans.items():
        model, x = workload.build()
        prepared = through_module(workload, dtm.parallelize_module(model, mesh, plan), x)
        timing.check(name, prepared, expected)
        steps[name] = prepared.step
    return timing.take_turns(steps, rounds)


def milliseconds(rounds: Rounds) -> str:
    return f"{Spread.of(rounds).median * 1e3:.3g}"


def compare_estimates(workload: Workload, mesh: DeviceMesh, rounds: int) -> None:
    plans = {**usual_plans(workload, mesh), **decoder_plans()}
    times, (model, x) = measure(workload, plans, mesh, rounds), workload.build()
    graphs = [
        dtm.export(model, (x,), mesh=mesh, plan=plan, backward=workload.trains)
        for plan in plans.values()
    ]
    rows = [
        [name, f"{cost.seconds * 1e3:.3g}", milliseconds(times[name])]
        for name, cost in zip(plans, estimates(graphs, target="cpu"), strict=True)
    ]
    rows.sort(key=lambda row: float(row[1]))
    timing.say_table(f"{workload.name}: milliseconds", ["Plan", "Estimated", "Measured"], rows)


def main() -> None:
    known = {each.name: each for each in (*WORKLOADS, *OTHER_SIZES) if not each.is_host_cost}
    decoders = [name for name in known if not name.startswith("moe")]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=known, default=known, help="the workloads")
    add("--estimates", nargs="*", choices=decoders, default=["prefill"], help="with twelve plans")
    add("--rounds", type=timing.positive, default=9, help="each plan's turns")
    options = parser.parse_args()

    with timing.cold_mesh() as mesh:
        rows = []
        for workload in (known[name] for name in options.only):
            with torch.set_grad_enabled(workload.trains):
                times = measure(workload, usual_plans(workload, mesh), mesh, options.rounds)
            ratio = Spread.of_ratio(times["Found"], times["Hand-written"])
            rows.append([workload.name, *map(milliseconds, times.values()), ratio.show(".2f")])
        headers = ["Workload", "Hand-written", "Found", "Ratio"]
        timing.say_table("Milliseconds a step, and the ratio's quartiles", headers, rows)
        for workload in (known[name] for name in options.estimates):
            with torch.set_grad_enabled(workload.trains):
                compare_estimates(workload, mesh, options.rounds)


if __name__ == "__main__":
    main()
