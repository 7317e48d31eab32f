"""A workload's launches and memory at its full size, from weights on `meta`. It needs no GPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import dtensor_mlir as dtm
from dtensor_mlir.report import Launch, Report
from gpu.workloads import Case, Workload

PARTS = "matmuls", "attention", "all else"


class _UsedResults(nn.Module):
    """Drops the results that a step ignores, since an export differentiates all that it gets."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model, self._read = case.model, case.read

    def forward(self, **inputs: Any) -> Tensor:
        return self._read(self.model(**inputs))


def explain_calls(case: Case, trains: bool, ranks: int = 1) -> Iterator[Report]:
    """The report on each call of one step."""
    plan = {f"model.{key}": style for key, style in case.plan().items()}
    for times, inputs in case.calls():
        with torch.set_grad_enabled(trains):
            graph = dtm.export(
                _UsedResults(case), (), inputs, mesh={"tp": ranks}, plan=plan, backward=trains
            )
        yield from [dtm.explain(graph, target="gpu")] * times


def list_launches(workload: Workload, small: bool = False) -> list[Launch]:
    """The launches of one step, on a mesh of one rank."""
    reports = explain_calls(workload.build("meta", small), workload.trains)
    return [launch for report in reports for launch in report.launches]


def extra_bytes(report: Report) -> int:
    """A training step's peak beyond the parameters and the earlier gradients that it drops."""
    parts = report.memory[0].parts
    return report.peak_bytes - 2 * parts["parameters"] - parts["inputs"]


def part_of(launch: Launch) -> str:
    return {"matmul": "matmuls", "attention": "attention"}.get(launch.kind, "all else")
