"""Exports a Hugging Face model from its config alone, with no weights and no remote code."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from ..._plans.matching import Plan
from ..._tracing.symbols import Size
from ...errors import Error
from ...exporting import Exported, export
from .examples import token_arguments
from .plans import transformers_plan


def _class_for(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if kind := getattr(transformers, name, None):
            return kind
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise Error(f"transformers has no model for a {type(config).__name__}")


def _compute_buffers(model: Any) -> None:
    """Initializes the non-persistent buffers, such as `inv_freq`, as `from_pretrained` would."""
    blanks = []
    for path, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        blank = torch.zeros_like(buffer, device="cpu")
        setattr(module := model.get_submodule(owner), name, blank)
        blanks.append((module, name, buffer, blank, blank._version))
    model.initialize_weights()
    for module, name, buffer, blank, version in blanks:
        # The model did not initialize this buffer, so it goes back to `meta` and becomes an
        # argument.
        if getattr(module, name) is blank and blank._version == version:
            setattr(module, name, buffer)


def _model_on_meta(name: str, dtype: torch.dtype | None) -> Any:
    try:
        import transformers
    except ImportError:
        raise Error(f"to read {name!r} as a Hugging Face model, install transformers") from None
    try:
        stated, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if "auto_map" in stated and stated.get("model_type") not in transformers.CONFIG_MAPPING:
            raise Error(
                "it needs code of its own, which is never run here; if you trust that code, build "
                "the model in Python and give it to dtm.export"
            )
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise Error("it is quantized; use the config of one with float weights")
        config.dtype = dtype or config.dtype or torch.float32
        # Otherwise transformers would download and run any kernel that the config names.
        config._attn_implementation = config._experts_implementation = None
        with torch.device("meta"):
            model = _class_for(transformers, config)._from_config(config, dtype=config.dtype)
        _compute_buffers(model)
        return model.eval()
    except Exception as error:  # A bad field surfaces as whatever the model's constructor raises.
        raise Error(f"cannot build a Hugging Face model from {name!r}: {error}") from error


def _adapted_on_meta(name: str, dtype: torch.dtype | None) -> Any:
    """The model `name`. If that is one of PEFT's adapters, its base model with the adapter."""
    try:
        from transformers.utils.peft_utils import find_adapter_config_file

        is_adapter = not os.path.isfile(name) and find_adapter_config_file(name) is not None
    except (ImportError, OSError, ValueError):  # Reading it as a model gives the clearer error.
        is_adapter = False
    if not is_adapter:
        return _model_on_meta(name, dtype)
    try:
        import peft

        config = peft.PeftConfig.from_pretrained(name)
        config.inference_mode = False
        is_beside_base = os.path.isfile(os.path.join(name, "config.json"))
        if not (base := name if is_beside_base else config.base_model_name_or_path):
            raise Error("it names no base model")
        model = _model_on_meta(base, dtype)
        with torch.device("meta"):
            return peft.get_peft_model(model, config).eval()
    except Exception as error:
        raise Error(f"cannot build a model with the adapter {name!r}: {error}") from error


def export_config(
    name: str,
    *,
    plan: Plan = None,
    batch: int = 1,
    length: int = 128,
    dtype: torch.dtype | None = None,
    symbolic: Sequence[str] = (),
    **options: Any,
) -> Exported:
    """Exports one call on `batch` rows of `length` tokens, with no cache.

    `symbolic` may name "batch" and "length".
    """
    model = _adapted_on_meta(name, dtype)
    if model.main_input_name != "input_ids":
        raise Error(
            f"a {type(model).__name__} takes {model.main_input_name!r}, not tokens; build it in "
            "Python and give it to dtm.export with example inputs"
        )
    text = model.config.get_text_config()
    # Learned position embeddings limit the length, but rotary ones do not.
    has_table = not getattr(text, "rope_parameters", None)
    longest = getattr(text, "max_position_embeddings", None) if has_table else None
    if longest and length > longest:
        raise Error(f"the model has {longest} positions, which is less than the length {length}")

    # The graph records the range of the example's tokens, from which `dtensor-run` draws its
    # inputs.
    tokens = torch.zeros(batch, length, dtype=torch.int64)
    tokens[-1, -1] = text.vocab_size - 1
    sizes = Size("batch"), Size("length", most=longest)
    kwargs = token_arguments(model, tokens)
    return export(
        model,
        kwargs=kwargs,
        plan=transformers_plan(model) if plan is None else plan,
        symbolic={
            f"{each}.{dim}": size
            for each, value in kwargs.items()
            if isinstance(value, torch.Tensor)
            for dim, size in enumerate(sizes)
            if size.name in symbolic
        },
        constants=True,
        **options,
    )
