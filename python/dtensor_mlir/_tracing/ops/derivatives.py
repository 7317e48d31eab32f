"""Derivatives of the composite ops that we keep whole, such as `matmul` and `linear`.

Autograd would differentiate their decompositions, which flatten the batch dimensions. These are
written as einsums, so the backward keeps each dimension and can be sharded along it.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import sizes, trees
from ..._core.torch_internals import OpOverload
from ..._ir.types import compute_type
from ..._lowering import grouped
from ..._lowering.attention import scale_of
from ..._lowering.matmuls import Labels, batch_labels, einsum_labels, matmul_labels
from ..._lowering.registry import aten
from .. import op_internals
from ..refusals import not_compilable
from . import attention
from .draws import Draws

Gradients = Sequence[Tensor | None]


def _contraction(
    gradient: Tensor, result: Labels, operands: Sequence[Tensor], terms: Sequence[Labels]
) -> Gradients:
    """The gradients of an einsum whose operands have the labels `terms`."""
    labels = dict.fromkeys(label for term in terms for label in term)
    letters = dict(zip(labels, string.ascii_letters, strict=False))

    def spell(term: Labels) -> str:
        return "".join(letters[label] for label in term)

    def of(index: int) -> Tensor:
        others = [i for i in range(len(operands)) if i != index]
        given = [spell(result), *(spell(terms[i]) for i in others)]
        # A dimension in which the operand was broadcast is summed in its gradient, and one that
        # only this operand has is broadcast.
        dims = list(zip(spell(terms[index]), operands[index].shape, strict=True))
        kept = "".join(letter for letter, size in dims if size != 1 and letter in "".join(given))
        factors = [gradient, *(operands[i].to(gradient.dtype).conj() for i in others)]
        summed = aten.einsum.default(f"{','.join(given)}->{kept}", factors)
        shape = iter(summed.shape)
        shaped: Tensor = summed.reshape([next(shape) if each in kept else 1 for each, _ in dims])
        return shaped.expand(operands[index].shape)

    return [of(index) if x.requires_grad else None for index, x in enumerate(operands)]


def _matmul(gradient: Tensor, x: Tensor, y: Tensor) -> Gradients:
    *terms, result = matmul_labels(x.ndim, y.ndim)
    return _contraction(gradient, result, [x, y], terms)


def _linear(gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Gradients:
    batch, columns = batch_labels(x.ndim - 1), (["n"] if weight.ndim > 1 else [])
    terms: list[Labels] = [[*batch, "k"], [*columns, "k"]]
    both = _contraction(gradient, [*batch, *columns], [x, weight], terms)
    return both if bias is None else [*both, gradient.sum_to_size(bias.shape)]


def _einsum(gradient: Tensor, equation: str, operands: Sequence[Tensor], **_: Any) -> Gradients:
    terms, result = einsum_labels(equation, [x.ndim for x in operands], gradient.ndim)
    if any(len(set(term)) < len(term) for term in terms):
        return _through(aten.einsum.default.decompose)(gradient, equation, operands)
    return _contraction(gradient, result, operands, terms)


def _grouped_mm(gradient: Tensor, a: Tensor, b: Tensor, offs: Tensor | None = None) -> Gradients:
    """Both gradients are grouped matmuls with the same offsets, whichever dimension is grouped."""
    # The weight's goes first, so that the rows `a` are dead when their gradient is made.
    of_b = grouped.traced_op(a.mT, gradient, offs) if b.requires_grad else None
    of_a = grouped.traced_op(gradient, b.mT, offs) if a.requires_grad else None
    return [of_a, of_b] if offs is None else [of_a, of_b, None]


def _through(definition: Callable[..., Tensor]) -> Callable[..., Gradients]:
    """Makes a derivative that computes the op again by `definition`, and differentiates that."""

    def derivative(gradient: Tensor, *args: Any, **kwargs: Any) -> Gradients:
        leaves = [t.detach().requires_grad_(t.requires_grad) for t in trees.tensors((args, kwargs))]
        args, kwargs = trees.replace((args, kwargs), iter(leaves))
        with torch.enable_grad():
            result = definition(*args, **kwargs)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(result, wanted, gradient.to(result.dtype)))
        return [next(found) if leaf.requires_grad else None for leaf in leaves]

    return derivative


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v = (x.to(compute_type(x.dtype)) for x in (q, k, v))
    group = "g" if enable_gqa and q.shape[-3] != k.shape[-3] else ""
    if group:
        if k.shape[-3] != v.shape[-3]:
            raise not_compilable(
                "attention has no derivative if keys and values differ in their heads"
            )
        q = q.unflatten(-3, (k.shape[-3], -1))
        if mask is not None and mask.ndim > 2:
            mask = mask.unflatten(-3, (1, 1) if mask.shape[-3] == 1 else q.shape[-4:-2])
    scores = torch.einsum(f"...{group}qw,...kw->...{group}qk", q, k)
    scores = scores * scale_of(q.shape[-1], scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1) > 0, -math.inf)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = aten._safe_softmax(scores, -1)
    if dropout_p:
        weights = aten.native_dropout(weights, dropout_p, True)[0]
    mixed = torch.einsum(f"...{group}qk,...kw->...{group}qw", weights, v)
    return mixed.flatten(-4, -3) if group else mixed


_DERIVATIVES: dict[OpOverload, Callable[..., Gradients]] = {
    aten.matmul.default: _matmul,
    aten.linear.default: _linear,
    aten.einsum.default: _einsum,
    grouped.traced_op: _grouped_mm,
    aten.scaled_dot_product_attention.default: _through(_attention),
}


def _gather_backward(gradient: Tensor, x: Tensor, dim: int, index: Tensor, is_sparse: bool) -> Any:
    """Compares with `arange` if each row gave one element, as when a loss picks its labels.

    PyTorch's version scatters into zeros, which cannot be fused or run in chunks.
    """
    picks_one = [1 if at == dim % x.ndim else size for at, size in enumerate(x.shape)]
    if is_sparse or not x.ndim or not sizes.same_shape(index.shape, picks_one):
        return aten.gather_backward.default.decompose(gradient, x, dim, index, is_sparse)
    shape = [-1 if at == dim % x.ndim else 1 for at in range(x.ndim)]
    return torch.where(
        index == torch.arange(x.shape[dim], device=x.device).view(shape), gradient, 0
    )


# Autograd kernels for composite ops that only a backward calls.
KERNELS: dict[OpOverload, Callable[..., Any]] = {aten.gather_backward.default: _gather_backward}


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, draws: Draws, op: OpOverload, call: Callable[..., Any], *operands: Tensor
    ) -> Any:
        ctx.draws, ctx.op, ctx.call, ctx.drawn = draws, op, call, draws.count
        ctx.save_for_backward(*operands)
        args, kwargs = call(iter(operands))
        with op_internals.below_autograd():
            return op(*args, **kwargs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise not_compilable(f"{ctx.op} has no second derivative in compiled code")
        args, kwargs = ctx.call(iter(ctx.saved_tensors))
        with ctx.draws.rewound(ctx.drawn):
            return None, None, None, *_DERIVATIVES[ctx.op](gradient, *args, **kwargs)


def call_whole(draws: Draws, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The autograd kernel that passes a composite op to the dispatch mode undecomposed."""
    if op_internals.is_under_transform():
        raise not_compilable(f"{op} is called under a transform of torch.func")
    if op is aten.scaled_dot_product_attention.default:
        if (output := attention.fuse(*args, **kwargs)) is not None:
            return output
    elif op is aten._grouped_mm.default:
        op, args, kwargs = grouped.traced_op, grouped.operands(*args, **kwargs), {}
    return _Whole.apply(draws, op, trees.template((args, kwargs)), *trees.tensors((args, kwargs)))
