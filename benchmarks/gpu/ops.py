"""The sweep of `make bench-gpu`: single ops, each checked and timed beside eager, or estimated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import dtensor_mlir as dtm
from gpu.measure import ESTIMATE, Figures, check, profile_step, relative_errors
from gpu.ranks import Ranks
from gpu.systems import Runner
from systems import Results

# With no GPU, no dimension is longer than this.
SMALL = 12
# Enough calls for a program to be replayed, and the calls in a profile.
WARM_CALLS, PROFILED_CALLS = 12, 5
# An H100's figures for the floor of an estimate.
BYTES_PER_SECOND, FLOPS, LAUNCH_SECONDS = 3.2e12, 790e12, 1.1e-6


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Integers are drawn from 0 up to this.
    limit: int = 0

    def make(self, device: str, small: bool) -> Tensor:
        shape = [min(size, SMALL) if small else size for size in self.shape]
        if self.limit:
            limit = min(self.limit, SMALL) if small else self.limit
            return torch.randint(limit, shape, dtype=self.dtype, device=device)
        return torch.randn(shape, dtype=self.dtype, device=device)


class Op:
    """With `backward`, a step also takes the gradients of the float inputs."""

    def __init__(
        self, function: Callable[..., Any], *inputs: Input, backward: bool = False
    ) -> None:
        self.function, self.inputs, self.backward = function, inputs, backward

    def describe(self) -> str:
        shapes = (" x ".join(map(str, each.shape)) for each in self.inputs)
        return f"{', '.join(shapes)} in {str(self.inputs[0].dtype).removeprefix('torch.')}"

    def make_inputs(self, device: str, small: bool) -> list[Tensor]:
        torch.manual_seed(0)
        tensors = [each.make(device, small) for each in self.inputs]
        return [x.requires_grad_(self.backward and x.is_floating_point()) for x in tensors]


def bf16(*shape: int) -> Input:
    return Input(shape, torch.bfloat16)


def f32(*shape: int) -> Input:
    return Input(shape, torch.float32)


def indices(limit: int, *shape: int) -> Input:
    return Input(shape, torch.int64, limit)


def _top(k: int, x: Tensor) -> Any:
    return x.topk(min(k, x.shape[-1]))


def _permuted(*dims: int) -> Callable[[Tensor], Tensor]:
    return lambda x: x.permute(dims).contiguous()


def _depthwise(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv1d(x, weight, padding=3, groups=x.shape[1])


_conv3x3 = functools.partial(F.conv2d, padding=1)
_IMAGE, _FILTER, _WORDS = bf16(8, 128, 64, 64), bf16(128, 128, 3, 3), 128256

OPS = {
    "softmax": Op(lambda x: x.softmax(1), bf16(32768, 1024)),
    "softmax/long": Op(lambda x: x.softmax(1), bf16(4096, _WORDS)),
    "softmax/one-row": Op(lambda x: x.softmax(1), f32(1, _WORDS)),
    "softmax/columns": Op(lambda x: x.softmax(0), bf16(4096, 4096)),
    "softmax/backward": Op(lambda x: x.softmax(1), bf16(4096, 32000), backward=True),
    "logsumexp/long": Op(lambda x: x.logsumexp(1), bf16(4096, _WORDS)),
    "layer_norm": Op(lambda x, w: F.layer_norm(x, w.shape, w), bf16(8192, 4096), bf16(4096)),
    "group_norm": Op(lambda x: F.group_norm(x, 4), _IMAGE),
    "variance/all": Op(torch.var, f32(4096, 4096)),
    "sum/columns": Op(lambda x: x.sum(0), bf16(8192, 4096)),
    "max/long": Op(lambda x: x.max(1), bf16(4096, 32000)),
    "max/columns": Op(lambda x: x.max(0), bf16(4096, 4096)),
    "argmax/one-row": Op(lambda x: x.argmax(1), f32(1, _WORDS)),
    "topk/routing": Op(functools.partial(_top, 8), f32(4096, 128)),
    "topk/long": Op(functools.partial(_top, 50), bf16(32, _WORDS)),
    "topk/one-row": Op(functools.partial(_top, 50), f32(1, _WORDS)),
    "sort/short": Op(lambda x: x.sort(stable=True), f32(4096, 512)),
    "sort/indices": Op(lambda x: x.sort(stable=True), indices(128, 32768)),
    "sort/long": Op(lambda x: x.sort(stable=True), bf16(32, _WORDS)),
    "cumsum": Op(lambda x: x.cumsum(1), bf16(4096, 4096)),
    "cumsum/one-row": Op(lambda x: x.cumsum(0), f32(_WORDS)),
    "cumsum/columns": Op(lambda x: x.cumsum(0), f32(4096, 4096)),
    "transpose": Op(_permuted(1, 0), f32(8192, 8192)),
    "transpose/odd": Op(_permuted(1, 0), bf16(4097, 4099)),
    "transpose/heads": Op(_permuted(0, 2, 1, 3), bf16(4, 2048, 32, 128)),
    "transpose/channels": Op(_permuted(0, 2, 3, 1), _IMAGE),
    "transpose/add": Op(lambda x, y: (x.T + y).relu(), bf16(4096, 4096), bf16(4096, 4096)),
    "conv3x3": Op(_conv3x3, _IMAGE, _FILTER),
    "conv3x3/backward": Op(_conv3x3, _IMAGE, _FILTER, backward=True),
    "conv/depthwise": Op(_depthwise, bf16(4, 4096, 2048), bf16(4096, 1, 4)),
    "conv/patches": Op(
        lambda x, w: F.conv2d(x, w, stride=w.shape[2:]), bf16(32, 3, 224, 224), bf16(768, 3, 16, 16)
    ),
    "max_pool": Op(lambda x: F.max_pool2d(x, 3, 2, 1), _IMAGE),
    "max_pool/backward": Op(lambda x: F.max_pool2d(x, 3, 2, 1), _IMAGE, backward=True),
    "avg_pool": Op(lambda x: F.avg_pool2d(x, 2), _IMAGE),
    "gather": Op(lambda x, i: x.gather(1, i), bf16(4096, 4096), indices(4096, 4096, 4096)),
    "cat": Op(lambda x, y: torch.cat([x, y], 1), bf16(8192, 4096), bf16(8192, 1024)),
    "pad": Op(lambda x: F.pad(x, (1, 1, 1, 1)), _IMAGE),
    "flip": Op(lambda x: x.flip(1), bf16(4096, 4096)),
}


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


def _step(op: Op, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    results = _as_tuple(function(*inputs))
    if not op.backward:
        return results
    # The result serves as its own gradient, which costs no launch.
    leaves = [x for x in inputs if x.requires_grad]
    return *results, *torch.autograd.grad(results[0], leaves, results[0].detach())


def _results(op: Op, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Results:
    results = [each.detach() for each in _step(op, function, inputs)]
    if getattr(op.function, "func", None) is _top:
        # Eager's `topk` breaks ties in its own way. So compare the elements that the indices name.
        results[1] = inputs[0].gather(-1, results[1])
    # Indices count from 1 here, since a relative error needs a result that is not zero.
    results = [each if each.is_floating_point() else each + 1 for each in results]
    return {f"result {index}": each.float() for index, each in enumerate(results)}


def _measure(op: Op, ranks: Ranks) -> Figures:
    inputs = op.make_inputs(ranks.device_type, small=not ranks.on_gpu)
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    expected, compiled = _results(op, op.function, wide), dtm.compile(op.function)
    eager_errors = relative_errors(_results(op, op.function, inputs), expected)
    error = check(_results(op, compiled, inputs), expected, eager_errors)

    def profile(function: Callable[..., Any]) -> tuple[float, int]:
        def repeat(count: int) -> None:
            for _ in range(count):
                _step(op, function, inputs)

        calls = PROFILED_CALLS if ranks.on_gpu else 1
        repeat(WARM_CALLS if ranks.on_gpu else 0)
        rows = profile_step(Runner(functools.partial(repeat, calls), dict), ranks)
        seconds, launches = (sum(row[key] for row in rows) for key in ("seconds", "launches"))
        return seconds / calls, launches // calls

    seconds, launches = profile(compiled)
    eager = profile(op.function)[0]
    return {"seconds": seconds, "eager_seconds": eager, "launches": launches, "error": error}


def estimate(op: Op) -> Figures:
    """The floor is one launch that moves each tensor once, or does the matmuls at full speed."""
    inputs = op.make_inputs("meta", small=False)
    graph = dtm.export(op.function, tuple(inputs), mesh={"tp": 1}, backward=op.backward)
    launches = dtm.explain(graph, target="gpu").launches
    moved = sum(x.nbytes for x in (*inputs, *_as_tuple(op.function(*inputs))))
    flops = sum(each.flops for each in launches if each.kind == "matmul")
    floor = max(moved * (2 if op.backward else 1) / BYTES_PER_SECOND, flops / FLOPS)
    return {
        "seconds": sum(each.seconds for each in launches),
        "floor_seconds": LAUNCH_SECONDS + floor,
        "launches": len(launches),
        "profile": [{"name": each.name, "seconds": each.seconds} for each in launches],
    }


def measure(name: str, system: str, ranks: Ranks) -> tuple[Figures, bool]:
    """A job for the workers."""
    op = OPS[name]
    figures = estimate(op) if system == ESTIMATE else _measure(op, ranks)
    torch.cuda.empty_cache()
    return figures, True
