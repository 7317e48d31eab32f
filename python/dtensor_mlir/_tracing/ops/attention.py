"""Traces scaled_dot_product_attention as one op, so that its backward need not save the scores."""

from typing import Any

import torch
from torch import Tensor

from ..._ir.types import compute_type
from ..._lowering.attention import fused, fused_backward, new_seed, scale_of
from ..refusals import not_compilable


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: object
    ) -> Any:
        *_, dropout_p = options
        seed = new_seed(q) if dropout_p else None
        output, lse = fused(q, k, v, mask, *options, seed)
        ctx.save_for_backward(q, k, v, output, lse, mask, seed)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise not_compilable("attention has no second derivative in compiled code")
        *saved, mask, seed = ctx.saved_tensors
        return *fused_backward(*saved, gradient, mask, *ctx.options, seed), *[None] * 4


def _takes_mask(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    dims = zip(reversed(mask.shape), reversed((*q.shape[:-1], k.shape[-2])), strict=False)
    return (
        mask.dtype in (torch.bool, q.dtype, compute_type(q.dtype))
        and not (mask.requires_grad and torch.is_grad_enabled())
        and mask.ndim <= q.ndim
        and all(size in (1, full) for size, full in dims)
    )


def fuse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Traces the call as `compute.attention`, or returns None if it must be decomposed.

    Invalid calls return None too, so that PyTorch reports them.
    """
    rank = q.ndim
    if (
        not 0 <= dropout_p < 1
        or not ((3 if enable_gqa else 2) <= rank <= 4 and rank == k.ndim == v.ndim)
        or not (q.is_floating_point() and q.dtype == k.dtype == v.dtype)
        or (q.shape[-1], *k.shape[:-1]) != (k.shape[-1], *v.shape[:-1])
        or (mask is not None and (is_causal or not _takes_mask(mask, q, k)))
    ):
        return None
    if rank > 2 and q.shape[-3] != k.shape[-3]:
        enable_gqa = enable_gqa or k.shape[-3] == 1
        if not enable_gqa or k.shape[-3] == 0 or q.shape[-3] % k.shape[-3]:
            return None
    if rank == 4 and q.shape[0] != k.shape[0]:
        return None

    # The op takes [batch, heads, length, width]. These are the dimensions to insert. Of three
    # dimensions the first is the batch, or with grouped queries the heads.
    added = {2: (0, 1), 3: (0,) if enable_gqa else (1,), 4: ()}[rank]

    def with_four_dims(x: Tensor) -> Tensor:
        for dim in (*[0] * (rank - x.ndim), *added):
            x = x.unsqueeze(dim)
        return x

    output: Tensor = _Fused.apply(
        *(None if x is None else with_four_dims(x) for x in (q, k, v, mask)),
        is_causal,
        scale_of(q.shape[-1], scale),
        dropout_p,
    )
    return output.squeeze(added) if added else output
