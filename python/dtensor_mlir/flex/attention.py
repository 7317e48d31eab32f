"""What `flex_attention` computes, in ordinary ops that the tracer lowers and differentiates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode

Modifier = Callable[..., Tensor]


class _IndexByTensors(TorchFunctionMode):
    """A modifier's indices look like scalars, whose values `table[index]` would ask for."""

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__:
            table, keys = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(key, Tensor | int) for key in keys):
                return torch.ops.aten.index(
                    table, [torch.as_tensor(key, device=table.device) for key in keys]
                )
        return function(*args, **(kwargs or {}))


def _positions(shape: Sequence[int], device: torch.device) -> list[Tensor]:
    return [torch.arange(size, device=device) for size in shape]


def _at_each_position(modifier: Modifier, positions: Sequence[Tensor], *scores: Tensor) -> Tensor:
    """`modifier(score, batch, head, query, key)`, or the same with no score."""
    for dim in reversed(range(4)):
        indices = (0 if each == dim else None for each in range(4))
        modifier = torch.vmap(modifier, (*(0 for _ in scores), *indices))
    with _IndexByTensors():
        return modifier(*scores, *positions)


def _in_blocks(
    counts: Tensor, columns: Tensor, size: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """Whether each position is in one of the first `counts` blocks that `columns` lists."""
    width = (shape[3] + size[1] - 1) // size[1]
    entries, queries, keys = _positions([columns.shape[-1], *shape[2:]], counts.device)
    listed = (entries < counts.unsqueeze(-1)) & (columns < width)
    hits = counts.new_zeros(*counts.shape, width, dtype=torch.int32)
    hits = hits.scatter_add(-1, torch.where(listed, columns, 0).long(), listed.int())
    rows = (hits > 0).index_select(-2, queries // size[0])
    return rows.index_select(-1, keys // size[1])


def _visible(mask: BlockMask, shape: Sequence[int]) -> Tensor:
    """As in the fused kernels, `mask_mod` decides only in the blocks that are partly masked."""
    # Most masks are the same for all heads, which a first evaluation shows by its strides.
    device = mask.kv_indices.device
    strides = _at_each_position(mask.mask_mod, _positions(shape, device)).stride()
    varying = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    partial = _in_blocks(mask.kv_num_blocks, mask.kv_indices, mask.BLOCK_SIZE, shape)
    visible = partial & _at_each_position(mask.mask_mod, _positions(varying, device))
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return visible
    full = _in_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, mask.BLOCK_SIZE, shape)
    return visible | full


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modifier | None,
    mask: BlockMask | None,
    scale: float,
    with_statistics: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The result, and each row's log-sum-exp and maximum. A row that sees no key gives zeros."""
    kind = query.device.type
    if torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    key, value = (x.expand(query.shape[0], *x.shape[1:]) for x in (key, value))
    shape, group = (*query.shape[:3], key.shape[2]), query.shape[1] // key.shape[1]
    visible = None if mask is None else _visible(mask, shape)
    if score_mod is None and not with_statistics:
        options: dict[str, Any] = {"scale": scale, "enable_gqa": group > 1}
        return F.scaled_dot_product_attention(query, key, value, visible, **options), None, None

    with torch.autocast(kind, enabled=False):
        wide = torch.promote_types(query.dtype, torch.float32)
        key, value = (
            x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value)
        )
        scores = query.to(wide) @ key.to(wide).mT * scale
        if score_mod is not None:
            scores = _at_each_position(score_mod, _positions(shape, query.device), scores).to(wide)
        if visible is not None:
            scores = scores.masked_fill(~visible, -math.inf)
        largest = scores.detach().amax(-1, keepdim=True)
        is_blind = largest == -math.inf
        weights = (scores - largest.masked_fill(is_blind, 0)).exp()
        total = weights.sum(-1, keepdim=True).masked_fill(is_blind, 1)
        result = (weights / total).to(query.dtype) @ value.to(query.dtype)
        return result, (largest + total.log()).squeeze(-1), largest.squeeze(-1)
