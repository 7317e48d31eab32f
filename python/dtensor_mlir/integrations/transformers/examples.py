"""The call for which a Hugging Face model is planned, when the user has given no example."""

from typing import Any

import torch

from ..._searching.rehearsal import Example
from .masks import is_model

# With this few tokens, training pays for sharded weights, and those are also best for decoding.
_TOKENS = 1024


def token_arguments(model: Any, tokens: torch.Tensor) -> dict[str, Any]:
    """The keyword arguments of a call on `tokens` with no cache."""
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    has_cache = hasattr(model.config.get_text_config(), "use_cache")
    return {name: tokens.clone() for name in names} | ({"use_cache": False} if has_cache else {})


def typical_call(model: Any) -> Example | None:
    if not is_model(model) or model.main_input_name != "input_ids":
        return None
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # Some models keep the first positions for padding.
    length = min(_TOKENS, positions // 2) if positions > 1 else _TOKENS
    tokens = torch.zeros(1, length, dtype=torch.int64, device=model.device)
    return Example((), token_arguments(model, tokens))
