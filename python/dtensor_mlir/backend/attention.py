"""Gives our own attention the calls for which AOTAutograd has already chosen a CPU kernel.

The kernels that it chooses on a GPU are fused ones, and run as fallbacks.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..lowering.attention import fused, fused_backward, scale_of
from ..lowering.registry import aten


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p or (is_causal and attn_mask is not None):
        return NotImplemented
    return fused(q, k, v, attn_mask, is_causal, scale_of(q.shape[-1], scale))


def _backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p or (is_causal and attn_mask is not None):
        return NotImplemented
    options = attn_mask, is_causal, scale_of(q.shape[-1], scale)
    return fused_backward(q, k, v, output, lse, gradient, *options)


# Each gives NotImplemented for a call that is left to PyTorch.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _forward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _backward,
}
