"""Lists the architectures of the installed transformers, and builds each at a tiny size."""

import contextlib
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from . import configs, multimodal, multimodal_configs, text

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# The mapping of speech models repeats some of those above.
KINDS["speech"] = {
    model_type: name
    for model_type, name in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES.items()
    if KINDS["encoder-decoder"].get(model_type) != name
}


def _distinct(classes):
    """One model type for each class. Of several, it is the one that the class is named after."""

    def rank(model_type):
        letters = (re.sub(r"[-_]", "", each).lower() for each in (classes[model_type], model_type))
        return not str.startswith(*letters), model_type

    chosen = {classes[each]: each for each in sorted(classes, key=rank, reverse=True)}
    return sorted(chosen.values())


NAMES = [f"{kind}/{each}" for kind, classes in KINDS.items() for each in _distinct(classes)]

_CAUSAL_RULES = configs.Rules(configs.SIZES, text.CHANGES, {})
_OTHER_RULES = configs.Rules(
    multimodal_configs.SIZES
    | {k: v for k, v in configs.SIZES.items() if k not in multimodal_configs.SIZES},
    text.CHANGES | multimodal_configs.CHANGES,
    multimodal_configs.VALUES,
)
_MAX_DEPTH = 4


def _parts(model):
    """What a model is made of, however often each part is repeated."""
    return {(re.sub(r"\d+", "", path), type(module)) for path, module in model.named_modules()}


def _shallowest_config(model_class, default, rules):
    """The config with the fewest layers that still has every kind of module."""
    found = {}
    for depth in range(1, _MAX_DEPTH + 1):
        with contextlib.suppress(Exception):
            config = configs.shrink(default, rules, depth)
            with torch.device("meta"):
                found[depth] = len(_parts(model_class(config)))
    return configs.shrink(default, rules, max(found, key=found.get, default=_MAX_DEPTH))


def _randomize(model):
    """Default weights are small, zero or one, which would hide a wrong shard or a missing term."""
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_floating_point():
                continue
            if parameter.squeeze().ndim > 1:
                parameter.normal_(std=0.15)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)


def build(name):
    """A model in eval mode, and the arguments of a training step and of `generate`."""
    kind, model_type = name.split("/")
    model_class = getattr(transformers, KINDS[kind][model_type])
    config_class = model_class.config_class
    rules = _CAUSAL_RULES if kind == "causal" else _OTHER_RULES
    changes = rules.changes.get(config_class.__name__, {})
    try:
        default = config_class()
    except Exception:  # Some have no default for a part.
        default = config_class(**changes)
    config = _shallowest_config(model_class, default, rules)
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        size = sum(each.numel() for each in model_class(config).parameters())
    if size > 5_000_000:
        raise ValueError(f"the rules leave it {size:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    _randomize(model)
    return model, *(text if kind == "causal" else multimodal).inputs(model)
