"""The ways to run a workload on a mesh. Each gives a function that does one whole step."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import parallelize_module
from workloads import Workload

import dtensor_mlir as dtm

Step = Callable[[], Tensor]


def compiled(workload: Workload, mesh: DeviceMesh) -> Step:
    model, x = workload.build()
    return partial(dtm.parallelize_module(model, mesh, workload.plan()), x)


def eager(workload: Workload, mesh: DeviceMesh) -> Step:
    model, x = workload.build()
    return partial(parallelize_module(model, mesh, workload.plan()), x)


def inductor(workload: Workload, mesh: DeviceMesh) -> Step:
    model, x = workload.build()
    parallelize_module(model, mesh, workload.plan())
    return partial(torch.compile(model, fullgraph=True, dynamic=False), x)


OURS = "dtensor-mlir"
SYSTEMS: dict[str, Callable[[Workload, DeviceMesh], Step]] = {
    OURS: compiled,
    "eager DTensor": eager,
    "torch.compile": inductor,
}
