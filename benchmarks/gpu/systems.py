"""The ways to run a workload."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import _symmetric_memory as symmetric_memory
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

import dtensor_mlir as dtm
from gpu import plans
from gpu.ranks import Ranks
from gpu.workloads import Case, Workload
from systems import OURS, Results

OURS_REPLAYED, EAGER, XLA = "ours in a graph", "eager", "XLA"
INDUCTOR, ASYNC = "torch.compile", "torch.compile, async"


class Runner(NamedTuple):
    step: Callable[[], Any]
    # Makes a step, and gives its result and any gradients.
    results: Callable[[], Results]
    # Waits for what a step gave, where waiting for the device is not enough.
    wait: Callable[[Any], object] = lambda _: None
    # For a step whose memory PyTorch's allocator does not give out anew.
    peak_bytes: int | None = None
    # What a reader of its figures should know.
    note: str = ""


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


def _calling(
    workload: Workload,
    case: Case,
    forward: Callable[..., Any],
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> Runner:
    @functools.cache
    def tangent(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        # The mean square of a norm's result would have almost no gradient.
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return values.bfloat16().to(_device_of(case), dtype)

    def step() -> Tensor:
        if workload.trains:
            case.model.zero_grad()
        with context():
            result = case.read(forward(**case.inputs))
            if workload.trains:
                torch.autograd.backward(
                    result, tangent(result.shape, result.dtype) if result.ndim else None
                )
        return result.wait() if isinstance(result, AsyncCollectiveTensor) else result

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
    # The watchdog of PyTorch's NCCL may query an event meanwhile.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        result = runner.step()

    def results() -> Results:
        result.fill_(torch.nan)
        graph.replay()
        return {"result": result}

    return Runner(graph.replay, results, peak_bytes=peak, note=runner.note)


def _plainly(workload: Workload, case: Case) -> Runner:
    return _generating(case) if case.new_tokens else _calling(workload, case, case.model)


def _with_dtensors(
    workload: Workload, case: Case, ranks: Ranks, forward: Callable[..., Any]
) -> Runner:
    if ranks.size == 1:
        return _calling(workload, case, forward)
    has_loss, has_caches = "labels" in case.inputs, "position" in case.inputs
    plans.parallelize_with_pytorch(case.model, ranks.mesh(), has_loss, has_caches)
    return _calling(workload, case, forward, loss_parallel if has_loss else contextlib.nullcontext)


def eager(workload: Workload, case: Case, ranks: Ranks) -> Runner:
    if case.new_tokens:
        return _generating(case)
    return _with_dtensors(workload, case, ranks, case.model)


class _RepeatingKeys(TorchFunctionMode):
    """In f32, PyTorch's attention with grouped heads keeps all its scores, which would not fit."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.pop("enable_gqa", False):
            query, *shared = args[:3]
            repeats = query.shape[1] // shared[0].shape[1]
            args = query, *(each.repeat_interleave(repeats, 1) for each in shared), *args[3:]
        return func(*args, **kwargs)


def in_f32(workload: Workload, case: Case, ranks: Ranks) -> Results:
    """The reference's results. Its weights have the values of the bf16 ones."""
    model: Any = case.model.float()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # PyTorch's grouped matmul takes only bf16.
    runner = eager(workload, case, ranks)
    with _RepeatingKeys() if case.is_sharded else contextlib.nullcontext():
        return runner.results()


def ours(workload: Workload, case: Case, ranks: Ranks) -> Runner:
    dtm.parallelize_module(case.model, ranks.mesh(), case.plan(), src_data_rank=None)
    return _plainly(workload, case)


def ours_replayed(workload: Workload, case: Case, ranks: Ranks) -> Runner:
    return _replayed(ours(workload, case, ranks), case)


def _compiled(workload: Workload, case: Case, ranks: Ranks, has_inductor: bool) -> Runner:
    torch.compiler.reset()
    # The tuned kernels beat cuBLAS only on a single row.
    is_one_row = "position" in case.inputs and case.inputs["tokens"].numel() == 1
    options: dict[str, Any] = {"options": {"coordinate_descent_tuning": is_one_row}}
    if not has_inductor:
        options = {"backend": "aot_eager"}
    compiled = torch.compile(case.model, dynamic=False, **options)
    return _with_dtensors(workload, case, ranks, compiled)


def inductor(workload: Workload, case: Case, ranks: Ranks) -> Runner:
    if case.new_tokens:
        torch.compiler.reset()
        # transformers then compiles the step, and replays it.
        return _generating(case, cache_implementation="static")
    # With no GPU, Inductor would take minutes, for no figure.
    runner = _compiled(workload, case, ranks, has_inductor=ranks.on_gpu)
    return _replayed(runner, case) if workload.is_replayed else runner


@functools.cache
def _use_symmetric_memory(ranks: Ranks) -> None:
    """Turns on asynchronous tensor parallelism as torchtitan does, for the rest of the process."""
    config: Any = importlib.import_module("torch._inductor.config")
    config._micro_pipeline_tp = True
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        symmetric_memory.enable_symm_mem_for_group(ranks.mesh().get_group().group_name)
    if not ranks.on_gpu:
        # A rehearsal runs the fused ops as plain collectives and matmuls.
        for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
            plainly = getattr(symmetric_memory, f"_{name}_fallback")
            torch.library.impl(f"symm_mem::{name}", "cpu", plainly)
        return
    # Decoding has no such ops. This gives it an all-reduce of one kernel instead.
    config._collective.auto_select = True
    config._collective.one_shot_all_reduce_threshold_bytes = 256 << 10


def asynchronous(workload: Workload, case: Case, ranks: Ranks) -> Runner:
    _use_symmetric_memory(ranks)
    runner = _compiled(workload, case, ranks, has_inductor=ranks.on_gpu or not workload.is_replayed)
    runner.step()
    # Inductor says nothing if it finds no pattern to fuse.
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        runner.step()
    names = (event.name for event in trace.events() or ())
    fused = sum(name.startswith(("symm_mem::fused", "symm_mem::one_shot")) for name in names)
    runner = runner._replace(note=f"{fused} collectives a step use symmetric memory")
    return _replayed(runner, case) if workload.is_replayed else runner


def xla(workload: Workload, case: Case, ranks: Ranks) -> Runner:
    from gpu.xla import prepare

    return Runner(*prepare(case))


SYSTEMS: dict[str, Callable[[Workload, Case, Ranks], Runner]] = {
    OURS: ours,
    OURS_REPLAYED: ours_replayed,
    EAGER: eager,
    INDUCTOR: inductor,
    ASYNC: asynchronous,
    XLA: xla,
}
