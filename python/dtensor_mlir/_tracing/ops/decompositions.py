"""Ops that are traced as other ops, mostly through PyTorch's own decompositions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._lowering.registry import aten
from ...errors import error_here
from .. import op_internals

_BEYOND_CORE = (
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
    *("_batch_norm_with_update", "_batch_norm_no_update", "_fused_rms_norm"),
    *("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional"),
    *("_adaptive_avg_pool2d", "reflection_pad1d", "reflection_pad2d", "replication_pad1d"),
    *("replication_pad2d", "upsample_nearest1d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("upsample_bicubic2d", "_upsample_nearest_exact2d", "im2col", "pixel_shuffle"),
    *("pixel_unshuffle", "nll_loss_forward", "nll_loss2d_forward", "log_sigmoid_forward"),
    *("native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"),
    *("_fused_rms_norm_backward", "embedding_dense_backward"),
)
# The value of a loss's `reduction` argument that means "mean".
_MEAN = 1


# PyTorch decomposes the next few ops to `as_strided`, which the compiler cannot shard.
def _split_with_sizes(x: torch.Tensor, sizes: Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    if sum(sizes) != x.shape[dim] or min(sizes, default=0) < 0:
        raise RuntimeError(f"cannot split {x.shape[dim]} elements into parts of {list(sizes)}")
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [aten.slice.Tensor(x, dim, start, end) for start, end in ends]


def _split(x: torch.Tensor, size: int, dim: int = 0) -> list[torch.Tensor]:
    count = (x.shape[dim] + size - 1) // size if x.shape[dim] else 1
    return [aten.slice.Tensor(x, dim, part * size, (part + 1) * size) for part in range(count)]


def _unbind(x: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
    return [x.select(dim, row) for row in range(x.shape[dim])]


def _roll(x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> torch.Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = torch.cat([aten.slice.Tensor(x, dim, cut), aten.slice.Tensor(x, dim, 0, cut)], dim)
    return x


def _nll_loss_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """Compares with `arange`. PyTorch's version scatters into zeros, which cannot be fused."""
    dim = min(x.ndim - 1, 1)
    target = target.reshape((*x.shape[:dim], *x.shape[dim + 1 :])).long()
    scale = -(gradient / total_weight if reduction == _MEAN else gradient)
    if weight is not None:
        scale = scale * weight.take(torch.where(target == ignore_index, 0, target))
    scale = torch.where(target == ignore_index, 0, scale)
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    return torch.where(target.unsqueeze(dim) == classes, scale.unsqueeze(dim), 0)


def _index_fill(
    define: Callable[..., torch.Tensor], x: torch.Tensor, dim: int, index: torch.Tensor, value: Any
) -> torch.Tensor:
    """Wraps negative indices, which the `index_copy` in the decomposition `define` refuses."""
    size = x.shape[dim] if x.ndim else 1
    return define(x, dim, torch.where(index < 0, index + size, index), value)


def _masked_rows(
    mask: torch.Tensor, shape: Sequence[int], source: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Views a `masked_scatter` as one of rows, which are single elements unless `mask` is uniform.

    Returns the mask of the rows, the position of each selected one in the source, and their width.
    """
    mask = mask.expand(shape)
    is_uniform = mask.ndim and source and mask.stride(-1) == 0 and source[-1] == shape[-1] != 0
    rows, width = (mask[..., 0], shape[-1]) if is_uniform else (mask, 1)
    return rows.reshape(-1), rows.reshape(-1).cumsum(0) - 1, width


def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    """A gather, whose check of its indices fails if the source has too few elements."""
    if source.numel() == 0:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    rows, positions, width = _masked_rows(mask, x.shape, source.shape)
    taken = source.reshape(-1, width).index_select(0, torch.where(rows, positions, 0))
    return torch.where(mask, taken.view(x.shape), x)


def _masked_scatter_backward(
    gradient: torch.Tensor, mask: torch.Tensor, source: Sequence[int]
) -> torch.Tensor:
    """PyTorch's version has `masked_select`, whose shape depends on values."""
    rows, positions, width = _masked_rows(mask, gradient.shape, source)
    summed = gradient.new_zeros(source).view(-1, width)
    if summed.numel() != 0:
        terms = torch.where(rows.unsqueeze(1), gradient.reshape(-1, width), 0)
        summed = summed.index_add(0, torch.where(rows, positions, 0), terms)
    return summed.view(source)


def bincount(x: torch.Tensor, weights: torch.Tensor | None, bins: int) -> torch.Tensor:
    """`bincount(x, weights, minlength=bins)`, with a check at run time that all `x < bins`.

    A larger value would make the result longer, and shapes cannot depend on values.
    """
    if x.ndim != 1 or x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise error_here("bincount takes a vector of integers")
    if weights is not None and weights.shape != x.shape:
        raise error_here("bincount takes one weight for each value")
    x = x.long()
    message = "in compiled code, the values of bincount must be from 0 to minlength - 1"
    aten._assert_async.msg(((x >= 0) & (x < bins)).all(), message)
    hits = torch.arange(bins, device=x.device).unsqueeze(1) == x
    if weights is None:
        return hits.sum(1)
    return torch.where(
        hits, weights if weights.dtype == torch.float32 else weights.double(), 0
    ).sum(1)


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    """The decomposition of each op that has one."""
    theirs = op_internals.decompositions([getattr(aten, name) for name in _BEYOND_CORE])
    # The decompositions of these ops give other results than their kernels do.
    del theirs[aten._scaled_dot_product_flash_attention_for_cpu.default]
    theirs = {op: define for op, define in theirs.items() if op.overloadpacket != aten.linspace}
    fills = aten.index_fill.int_Scalar, aten.index_fill.int_Tensor
    return {
        **theirs,
        **{op: functools.partial(_index_fill, theirs[op]) for op in fills},
        aten.split_with_sizes.default: _split_with_sizes,
        aten.split.Tensor: _split,
        aten.unbind.int: _unbind,
        aten.roll.default: _roll,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten.masked_scatter.default: _masked_scatter,
        aten.masked_scatter_backward.default: _masked_scatter_backward,
        aten._is_all_true.default: torch.all,
        aten._is_any_true.default: torch.any,
        aten.take.default: lambda x, index: x.reshape(-1)[index],
    }
