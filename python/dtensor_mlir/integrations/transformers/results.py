"""Makes a model's per-head results whole, such as those of `output_attentions=True`.

A plan says nothing about them. They come from a column-wise projection's local output, so each rank
would get a plain tensor with only its own heads.
"""

from typing import Any

import torch
from torch import nn

from ..._core import trees
from ..._execution.eager.global_view import WHOLE_RESULTS
from ..._execution.eager.origins import Origin
from ..._tracing.tensors import Traced
from ..._tracing.trace import RESULT_HOOKS
from .masks import is_model


def _is_per_head(name: str, has_heads: bool) -> bool:
    # With `return_dict=False` the results have no names. A shard that was never reshaped into heads
    # is one that the plan asks for, such as logits that are sharded by vocabulary.
    return has_heads or name.partition(".")[0].endswith("attentions")


def _whole(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Traced) or tensor.locality is None:
        return tensor
    has_heads = any(local.factor is not None for local in tensor.locality.local)
    return tensor.full_tensor() if _is_per_head(name, has_heads) else tensor


def _with_all_heads(module: nn.Module, result: Any) -> Any:
    if not is_model(module):
        return result
    return trees.replace(result, (_whole(*leaf) for leaf in trees.named_tensors(result)))


def _stays_whole(module: nn.Module, name: str, origin: Origin) -> bool:
    return is_model(module) and _is_per_head(name, origin.is_local and origin.is_reshaped)


RESULT_HOOKS.append(_with_all_heads)
WHOLE_RESULTS.append(_stays_whole)
