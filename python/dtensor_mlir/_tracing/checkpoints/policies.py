"""Asks a selective checkpoint's policy about the ops that it would see on one device.

The tracer keeps `linear`, `matmul`, `einsum` and attention whole. A policy never sees those in
eager PyTorch, and so names `mm`, `bmm` or an attention kernel instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from ..._core import sizes, torch_internals, trees
from ..._core.torch_internals import OpOverload
from ..._lowering import attention, grouped
from ..._lowering.registry import aten
from .. import op_internals
from ..context import TraceContext
from ..tensors import Geometry

Policy = Callable[..., Any]
_Call = tuple[OpOverload, Sequence[Any], dict[str, Any]]

_CONTRACTIONS = aten.linear.default, aten.matmul.default, aten.einsum.default
_MATMULS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot
_ATTENTION_KERNELS = {
    "cpu": ["flash_attention_for_cpu"],
    "cuda": ["flash_attention", "efficient_attention", "cudnn_attention"],
}
_SAVING = True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE


class _MatmulLog(torch_internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in _MATMULS:
            self.calls.append((op, args, kwargs or {}))
        elif op_internals.is_composite(op):
            with self:
                return op.decompose(*args, **(kwargs or {}))
        return op(*args, **(kwargs or {}))


def _example(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides, _, dtype = Geometry.of(tensor)
    numbers = ([sizes.example(n) for n in each] for each in (shape, strides))
    return torch.empty_strided(*numbers, dtype=dtype, device="meta")


def _on_one_device(context: TraceContext, call: _Call) -> list[_Call]:
    """The calls that would compute the result of `call` in eager PyTorch."""
    op, args, kwargs = call
    if op in _CONTRACTIONS:
        with context.paused():
            args, kwargs = trees.replace((args, kwargs), map(_example, trees.tensors(call[1:])))
            with _MatmulLog() as log:
                op.decompose(*args, **kwargs)
        return list(log.calls)
    if op in (attention.fused, aten.scaled_dot_product_attention.default):
        names = (f"_scaled_dot_product_{each}" for each in _ATTENTION_KERNELS[context.device.type])
        return [(getattr(aten, name).default, args[:3], {}) for name in names]
    if op is grouped.traced_op:
        return [(op_internals.GROUPED_MATMUL, args, kwargs)]
    # An alias is a module's boundary.
    return [] if op in (aten.alias.default, attention.new_seed) else [call]


def translated(context: TraceContext, policy: Policy) -> Policy:
    """`policy` for traced ops. It saves a result if `policy` saves any op that stands for it."""

    def ask(ctx: Any, op: OpOverload, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        calls = _on_one_device(context, (op, args, kwargs))
        # A policy may count the ops, so it is asked about all.
        answers = [policy(ctx, each, *given, **named) for each, given, named in calls]
        saves = any(answer is each for answer in answers for each in _SAVING)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return ask
