"""Keeps the token that fills a sliding window from getting a program of its own.

A cache layer gives the offset of its first key as `max(length - window + 1, 0)`. That is 0 for any
length below the window, but on a symbolic length `max` is a branch at the last of those. `generate`
sizes a static cache so that every call ends there.
"""

from collections.abc import Callable
from typing import Any

from ..._core.patching import wrapping
from ..._tracing.patches import SYMBOLIC_SIZES


def _dynamic_sizes(original: Callable[..., Any], layer: Any, query_length: int) -> Any:
    if layer.cumulative_length >= layer.sliding_window:
        return original(layer, query_length)
    return layer.cumulative_length + query_length, 0


def _static_sizes(original: Callable[..., Any], layer: Any, query_length: int) -> Any:
    if layer.cumulative_length_int + query_length > layer.max_cache_len:
        return original(layer, query_length)
    return layer.max_cache_len, 0


for _kind, _wrapper in ("Dynamic", _dynamic_sizes), ("Static", _static_sizes):
    SYMBOLIC_SIZES.add(
        f"transformers.cache_utils:{_kind}SlidingWindowLayer.get_mask_sizes",
        replace=wrapping(_wrapper),
        reason="It branches on whether this token fills the window, with one result either way.",
        optional=True,
    )
