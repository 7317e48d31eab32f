"""The inputs of causal models, and the configs that the general rules do not fit."""

import torch

from .configs import ORDINARY_TOKENS

CHANGES = {}


def inputs(model):
    """The arguments of a training step and of `generate`. In both, one row is padded."""
    tokens = torch.randint(3, ORDINARY_TOKENS, (2, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    step = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return step, {"input_ids": tokens, "attention_mask": mask.flip(1)}
