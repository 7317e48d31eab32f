"""Traces `varlen_attn`, on sequences that are packed into one, as attention under a mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _sequence_of(positions: Tensor, starts: Tensor) -> Tensor:
    return (positions.unsqueeze(1) >= starts[1:]).sum(1)


def _visible(
    query: Tensor, key: Tensor, query_starts: Tensor, key_starts: Tensor, window: Sequence[int]
) -> Tensor:
    """Which keys each query sees. A window is aligned with the ends of the two sequences."""
    i, j = (torch.arange(x.shape[0], device=query.device) for x in (query, key))
    sequence = _sequence_of(i, query_starts)
    visible = sequence.unsqueeze(1) == _sequence_of(j, key_starts)
    if key_starts is not query_starts:
        i = i + (key_starts - query_starts)[(sequence + 1).clamp_max(query_starts.shape[0] - 1)]
    left, right = window
    if left >= 0:
        visible = visible & (j >= i.unsqueeze(1) - left)
    if right >= 0:
        visible = visible & (j <= i.unsqueeze(1) + right)
    return visible


def attend(
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    *options: Any,
) -> Any:
    """Replaces the op that `varlen_attn` calls. It gives the output and each row's log-sum-exp."""
    _, _, _, scale, window, *rest = options
    # These are a cache's lengths and its table of pages.
    if any(isinstance(each, Tensor) for each in rest):
        return original(query, key, value, query_starts, key_starts, *options)
    visible = _visible(query, key, query_starts, key_starts, window)
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    group = q.shape[1] // k.shape[1]
    output = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=group > 1)
    # The program computes these scores only if the caller uses their log-sum-exp.
    scores = q.float().unflatten(1, (-1, group)) @ k.float().unsqueeze(2).mT
    scores = scores.flatten(0, 2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    sums = scores.masked_fill(~visible, -math.inf).logsumexp(-1)
    return output.squeeze(0).transpose(0, 1), sums, None
