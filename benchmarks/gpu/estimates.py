"""A workload's launches and memory at its full size, from weights on `meta`. It needs no GPU."""

import collections
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import dtensor_mlir as dtm
from dtensor_mlir.report import Launch, Report
from gpu import alone
from gpu.workloads import Case, Workload

PARTS = "matmuls", "attention", "collectives", "all else"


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


def _explain_step(workload: Workload) -> Iterator[Report]:
    return explain_calls(workload.build("meta", small=False), workload.trains, workload.ranks)


def list_launches(workload: Workload) -> list[Launch]:
    """The launches of one step on a rank that runs alone, and so without the collectives."""
    with mock.patch.dict(os.environ, alone.environment()):
        launches = [launch for report in _explain_step(workload) for launch in report.launches]
    return [each for each in launches if each.kind != "collective"]


def estimate_together(workload: Workload) -> dict[str, float]:
    """The fields of the `Estimate` of one step on all ranks, and its number of launches."""
    total: dict[str, float] = collections.defaultdict(int)
    for report in _explain_step(workload):
        assert report.estimate is not None
        for name, value in {**asdict(report.estimate), "launches": len(report.launches)}.items():
            total[name] += value
    return total


def extra_bytes(report: Report) -> int:
    """A training step's peak beyond the parameters and the earlier gradients that it drops."""
    parts = report.memory[0].parts
    return report.peak_bytes - 2 * parts["parameters"] - parts["inputs"]


def part_of(launch: Launch) -> str:
    return {"matmul": "matmuls", "attention": "attention"}.get(launch.kind, "all else")
