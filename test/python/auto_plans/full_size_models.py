"""Well-known models at their real sizes on `meta`, each with a typical call."""

import torch
import transformers
from torch import nn

import dtensor_mlir as dtm


def _llama(width, hidden, layers):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
    )
    return transformers.LlamaForCausalLM, config, _text(4, 2048)


def _tokens(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def _text(batch, length):
    return {"input_ids": _tokens(batch, length), "labels": _tokens(batch, length)}


def _gpt2():
    return transformers.GPT2LMHeadModel, transformers.GPT2Config(), _text(8, 1024)


def _t5():
    config = transformers.T5Config(
        d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0
    )
    return (
        transformers.T5ForConditionalGeneration,
        config,
        _text(8, 512) | {"labels": _tokens(8, 128)},
    )


def _whisper():
    sizes = {"layers": 32, "attention_heads": 20, "ffn_dim": 5120}
    config = transformers.WhisperConfig(
        d_model=1280,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )
    inputs = {
        "input_features": torch.empty(4, 80, 3000, dtype=torch.bfloat16, device="meta"),
        "labels": _tokens(4, 128),
    }
    return transformers.WhisperForConditionalGeneration, config, inputs


def _vit():
    inputs = {
        "pixel_values": torch.empty(64, 3, 224, 224, dtype=torch.bfloat16, device="meta"),
        "labels": _tokens(64),
    }
    return transformers.ViTForImageClassification, transformers.ViTConfig(num_labels=1000), inputs


def _qwen3_moe():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    return transformers.Qwen3MoeForCausalLM, config, _text(2, 2048)


MODELS = {
    "Llama-3-8B": lambda: _llama(4096, 14336, 32),
    "Llama-3-70B": lambda: _llama(8192, 28672, 80),
    "GPT-2": _gpt2,
    "T5-large": _t5,
    "Whisper-large": _whisper,
    "ViT-base": _vit,
    "Qwen3-30B-A3B": _qwen3_moe,
}
_DEPTHS = "num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs).loss


def build(name, trains, layers=None):
    """The model and its keyword arguments. To train, it returns only its loss."""
    kind, config, inputs = MODELS[name]()
    for depth in _DEPTHS if layers else ():
        if hasattr(config, depth):
            setattr(config, depth, layers)
    with torch.device("meta"):
        model = kind._from_config(config, dtype=torch.bfloat16).eval()
    if hasattr(config, "use_cache"):
        inputs["use_cache"] = False
    if trains:
        return Loss(model), inputs
    labels = inputs.pop("labels")
    return model, inputs | ({"decoder_input_ids": labels} if config.is_encoder_decoder else {})


def own_plan(model, trains):
    """The hand-written plan of what `build` returns. It is empty if there is none."""
    try:
        plan = dtm.transformers_plan(model.model if trains else model)
    except dtm.Error:
        return {}
    return {"model." * trains + key: style for key, style in plan.items()}
