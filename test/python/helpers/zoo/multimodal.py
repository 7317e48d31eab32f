"""The inputs and the special configs of encoder-decoder and vision-language models."""

from . import text

# These come before the rules of configs.py.
SIZES = {}
CHANGES = {}


def inputs(model):
    """The arguments of a training step and of `generate`."""
    return text.inputs(model)
