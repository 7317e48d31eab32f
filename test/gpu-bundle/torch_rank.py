"""One rank of the bundle's checks inside PyTorch, through the package's own call path."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from cases import CASES, DTYPES, Tensors, piece_of
from reporting import FOLDER, Job, Record, serve, verdict

from dtensor_mlir.errors import Error
from dtensor_mlir.execution import devices, native
from dtensor_mlir.execution.instance import Instance

ROUNDS, STEPS = 7, 20


def choose_device(gpu: int) -> devices.Device:
    torch.cuda.set_device(gpu)
    return devices.of(torch.device("cuda"))


def no_fallback(*_: Any) -> None:
    raise Error("the bundle's programs have no fallbacks")


def measure(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    actual, expected = actual.double(), expected.flatten().double()
    errors = (actual - expected).abs() / (expected.abs() + (expected.square().mean().sqrt() or 1))
    return float(errors.square().mean().sqrt()), float(errors.max())


def time_steps(step: Callable[[], object]) -> Record:
    """The median over rounds. The host's time ends when a round's steps are all enqueued."""
    host, total = [], []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        host.append((time.perf_counter() - start) / STEPS)
        torch.cuda.synchronize()
        total.append((time.perf_counter() - start) / STEPS)
    return {"ms": 1e3 * statistics.median(total), "host_ms": 1e3 * statistics.median(host)}


class Run:
    def __init__(self, job: Job, world: ctypes.c_void_p, case: Record, values: Tensors) -> None:
        self.device, self.rank, self.case = choose_device(job.gpu), job.rank, case
        self.instances = []
        for step in case["steps"]:
            with self.device.preparing():
                self.instances.append(
                    Instance((FOLDER / step["program"]).read_bytes(), self.device)
                )
                self.instances[-1].start(world, no_fallback)
        self.given: Tensors = {}
        self.expected: Tensors = {}
        for name, tensor in case["tensors"].items():
            if name in values:
                piece = piece_of(values[name], tensor, case["ranks"], job.rank)
                side = self.given if tensor["is_given"] else self.expected
                side[name] = self.device.empty(piece.shape, piece.dtype).copy_(piece)

    def step(self) -> Tensors:
        """Forward and backward, with new results each time as in training."""
        tensors = dict(self.given)
        for instance, step in zip(self.instances, self.case["steps"], strict=True):
            for name in step["buffers"][len(instance.manifest["arguments"]) :]:
                record = self.case["tensors"][name]
                dtype = DTYPES[record["dtype"]]
                count = record["bytes"][self.rank] // dtype.itemsize
                tensors[name] = self.device.empty([count], dtype)
            addresses = [tensors[name].data_ptr() for name in step["buffers"]]
            instance.run((ctypes.c_void_p * len(addresses))(*addresses))
        return tensors

    def compare(self, tensors: Tensors) -> Record:
        self.instances[0].synchronize()
        errors = {name: measure(tensors[name], value) for name, value in self.expected.items()}
        return verdict(errors, self.case["tolerance"])


def check_on_gpu(run: Run, eager: Callable[[], None]) -> Iterator[Record]:
    assert isinstance(run.device, devices.Gpu)
    yield {"check": "time launched", **time_steps(run.step)}
    run.device.allows_replay = True
    times = time_steps(run.step)
    replays = [native.runtime().dtensorInstanceNumReplays(i.handle) for i in run.instances]
    if 2 * min(replays) < ROUNDS * STEPS:
        times = {"problem": f"only {replays} of {ROUNDS * STEPS} steps were replayed"}
    yield {"check": "time replayed", **times}
    yield {"check": "replay", "replays": replays, **run.compare(run.step())}
    yield {"check": "time eager, unsharded on one GPU", **time_steps(eager)}

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        torch.cuda.set_sync_debug_mode("error")
        tensors = run.step()
        torch.cuda.set_sync_debug_mode("default")
        yield {"check": "side stream, no host sync", **run.compare(tensors)}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensors = run.step()
    graph.replay()
    yield {"check": "torch.cuda.graph", **run.compare(tensors)}


def check(job: Job, world: ctypes.c_void_p, name: str, case: Record) -> Iterator[Record]:
    device = choose_device(job.gpu)
    assert isinstance(device, devices.Gpu)
    device.allows_replay = False
    model, inputs = CASES[name].make(device.where)
    values = CASES[name].evaluate(model, inputs)
    run = Run(job, world, case, values)
    yield {"check": "launch", "torch": torch.__version__, **run.compare(run.step())}

    tangents = [
        values[f"tangent {index}"].to(result.dtype)
        for index, result in enumerate(model(**inputs) if CASES[name].backward else ())
    ]

    def eager() -> None:
        model.zero_grad()
        with torch.set_grad_enabled(bool(tangents)):
            results = model(**inputs)
        if tangents:
            torch.autograd.backward(results, tangents)

    # Ranks that share a GPU have no times worth taking.
    if not job.is_staged:
        yield from check_on_gpu(run, eager)


if __name__ == "__main__":
    serve(check)
