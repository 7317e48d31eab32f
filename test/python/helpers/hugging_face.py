"""Hugging Face models at small configs, with sizes that two ranks do not always split evenly."""

import transformers
from torch import nn

VOCABULARY = 51
_DENSE = {
    "hidden_size": 32,
    "intermediate_size": 45,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_EXPERTS = {**_DENSE, "num_hidden_layers": 1, "num_experts_per_tok": 2}
_HALF_SLIDING = {
    "num_hidden_layers": 2,
    "head_dim": 8,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}

MODELS = {
    "llama": ("LlamaForCausalLM", _DENSE),
    "qwen3": ("Qwen3ForCausalLM", {**_DENSE, "head_dim": 8, "tie_word_embeddings": True}),
    "gemma": ("GemmaForCausalLM", {**_DENSE, "head_dim": 8}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {**_EXPERTS, "head_dim": 8, "num_experts": 4, "moe_intermediate_size": 12},
    ),
    "mixtral": (
        "MixtralForCausalLM",
        {**_EXPERTS, "intermediate_size": 12, "num_local_experts": 3},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {
            **_EXPERTS,
            "num_hidden_layers": 2,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "n_routed_experts": 8,
            "n_group": 2,
            "topk_group": 1,
            "moe_intermediate_size": 12,
            "q_lora_rank": 12,
            "kv_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 6,
            "v_head_dim": 6,
        },
    ),
    "mistral": ("MistralForCausalLM", {**_DENSE, "num_hidden_layers": 1, "sliding_window": 8}),
    "gemma2": ("Gemma2ForCausalLM", {**_DENSE, **_HALF_SLIDING, "attn_implementation": "eager"}),
    "gemma3": ("Gemma3ForCausalLM", {**_DENSE, **_HALF_SLIDING}),
    "gpt_oss": (
        "GptOssForCausalLM",
        {**_EXPERTS, **_HALF_SLIDING, "intermediate_size": 12, "num_local_experts": 2},
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 16,
            "vocab_size": VOCABULARY,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
    ),
    "bert": ("BertForMaskedLM", {**_DENSE, "max_position_embeddings": 16}),
}


def small(name, **changes):
    """In eval mode, as `from_pretrained` gives it."""
    kind, sizes = MODELS[name]
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**{**sizes, **changes})).eval()


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss
