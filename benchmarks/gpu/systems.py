"""The ways to run a workload of gpu_workloads.py on one device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

import dtensor_mlir as dtm
from gpu.workloads import Case, Workload
from systems import OURS, Results

OURS_REPLAYED, EAGER, INDUCTOR, XLA = "ours in a graph", "eager", "torch.compile", "XLA"


class Runner(NamedTuple):
    step: Callable[[], Any]
    # Makes a step, and gives its result and any gradients.
    results: Callable[[], Results]
    # Waits for what a step gave, where waiting for the device is not enough.
    wait: Callable[[Any], object] = lambda _: None
    # For a step whose memory PyTorch's allocator does not give out anew.
    peak_bytes: int | None = None


def _device_of(case: Case) -> torch.device:
    return next(case.model.parameters()).device


def peak_bytes_of(step: Callable[[], Any]) -> int:
    """The peak memory beyond what the step starts with, which includes earlier gradients."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def _generating(case: Case, **options: Any) -> Runner:
    model: Any = case.model
    count, prompt = case.new_tokens, case.inputs["input_ids"]
    options |= {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    generate = functools.partial(model.generate, **case.inputs, **options, pad_token_id=0)

    # Rounding may change which token is best, so the check has all systems repeat the prompt.
    def repeat_prompt(tokens: Tensor, scores: Tensor) -> Tensor:
        chosen = prompt[:, tokens.shape[1] - prompt.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)

    def results() -> Results:
        output = generate(
            logits_processor=[repeat_prompt], output_logits=True, return_dict_in_generate=True
        )
        return {"result": torch.stack(output.logits)}

    return Runner(generate, results)


def _calling(workload: Workload, case: Case, forward: Callable[..., Any]) -> Runner:
    @functools.cache
    def tangent(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        # The mean square of a norm's result would have almost no gradient.
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return values.bfloat16().to(_device_of(case), dtype)

    def step() -> Tensor:
        if workload.trains:
            case.model.zero_grad()
        result = case.read(forward(**case.inputs))
        if workload.trains:
            torch.autograd.backward(
                result, tangent(result.shape, result.dtype) if result.ndim else None
            )
        return result

    def results() -> Results:
        found = {"result": step().detach()}
        found |= {k: p.grad for k, p in case.model.named_parameters() if p.grad is not None}
        return {k: t.full_tensor() if isinstance(t, DTensor) else t for k, t in found.items()}

    return Runner(step, results)


def _replayed(runner: Runner, case: Case) -> Runner:
    """The step as one CUDA graph. Only a real GPU has PyTorch's graphs."""
    if _device_of(case).type != "cuda":
        return runner
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            runner.step()
        peak = peak_bytes_of(runner.step)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = runner.step()

    def results() -> Results:
        result.fill_(torch.nan)
        graph.replay()
        return {"result": result}

    return Runner(graph.replay, results, peak_bytes=peak)


def eager(workload: Workload, case: Case) -> Runner:
    return _generating(case) if case.new_tokens else _calling(workload, case, case.model)


def in_f32(workload: Workload, case: Case) -> Runner:
    """The reference, whose weights have the values of the bf16 ones."""
    model: Any = case.model.float()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # PyTorch's grouped matmul takes only bf16.
    return eager(workload, case)


@functools.cache
def _mesh_of_one(device: str) -> DeviceMesh:
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    return init_device_mesh(device, (1,))


def ours(workload: Workload, case: Case) -> Runner:
    dtm.parallelize_module(case.model, _mesh_of_one(_device_of(case).type), case.plan())
    return eager(workload, case)


def ours_replayed(workload: Workload, case: Case) -> Runner:
    return _replayed(ours(workload, case), case)


def inductor(workload: Workload, case: Case) -> Runner:
    torch.compiler.reset()
    if case.new_tokens:
        # transformers then compiles the step, and replays it.
        return _generating(case, cache_implementation="static")
    # The tuned kernels beat cuBLAS only on a single row.
    is_one_row = "position" in case.inputs and case.inputs["tokens"].numel() == 1
    options: dict[str, Any] = {"options": {"coordinate_descent_tuning": is_one_row}}
    if _device_of(case).type != "cuda":
        options = {"backend": "aot_eager"}  # Inductor would take minutes, for no figure.
    runner = _calling(workload, case, torch.compile(case.model, dynamic=False, **options))
    return _replayed(runner, case) if workload.is_replayed else runner


def xla(workload: Workload, case: Case) -> Runner:
    from gpu import xla as xla_language_model

    return Runner(*xla_language_model.prepare(case))


SYSTEMS: dict[str, Callable[[Workload, Case], Runner]] = {
    OURS: ours,
    EAGER: eager,
    OURS_REPLAYED: ours_replayed,
    INDUCTOR: inductor,
    XLA: xla,
}
