"""The inputs of causal models, and the configs that the general rules do not fit."""

import torch

from .configs import HEAD, HEADS, ORDINARY_TOKENS, WIDTH

_SLIDING, _INDEXED = "sliding_attention", "indexed_attention"
_ROPE = {"rope_type": "default", "rope_theta": 1e4}

CHANGES = {
    "BambaConfig": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "BltConfig": {"use_cache": False, "encoder_hash_byte_group_size": [3]},
    "BltLocalDecoderConfig": {"hidden_size_global": WIDTH},
    "BltLocalEncoderConfig": {"hidden_size_global": WIDTH},
    "CohereCompassTextConfig": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}}
    },
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DoryConfig": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, "full_attention", _SLIDING],
        "n_input_layers": 1,
        "n_output_layers": 1,
        # It divides its scales by this. The default makes random ones so large that float32's
        # rounding changes the gradients by 5%.
        "initializer_range": 1.0,
    },
    "Dots3NoteTextConfig": {
        "swa_num_attention_heads": HEADS,
        "swa_num_key_value_heads": HEADS,
        "swa_head_dim": HEAD,
        "swa_v_head_dim": HEAD,
        "swa_qk_nope_head_dim": HEAD // 2,
        "swa_q_lora_rank": 8,
        "swa_kv_lora_rank": 8,
    },
    "FalconH1Config": {"mamba_d_head": 2 * WIDTH // HEADS},
    "GPTNeoConfig": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "GraniteMoeHybridConfig": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "Kolibri1_1Config": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _INDEXED, _INDEXED],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "head_dim": 16,
        "index_num_heads": 2,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 1,
        "index_num_sink_tokens": 1,
    },
    "Lfm2Config": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "Lfm2MoeConfig": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "LongcatFlashConfig": {"head_dim": HEAD // 2},
    "Mamba2Config": {"head_dim": 2 * WIDTH // HEADS},
    "MusicgenDecoderConfig": {"num_codebooks": 1},
    "MusicgenMelodyDecoderConfig": {"num_codebooks": 1},
    "Qwen4ExpTextConfig": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "ReformerConfig": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [8, 8],
        "axial_pos_embds_dim": [8, WIDTH - 8],
        "hash_seed": 0,
    },
    "RwkvConfig": {"num_hidden_layers": 2},
    "XmodConfig": {"default_language": "en_XX"},
    "ZambaConfig": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "xLSTMConfig": {"hidden_size": 128, "embedding_dim": 128},
}
# Their own losses need an image, or a label for each codebook.
_WITHOUT_LABELS = "git", "musicgen_decoder", "musicgen_melody_decoder"
# They write to their states in place, which autograd refuses.
_WITHOUT_CACHE = "rwkv", "xlstm"


def inputs(model):
    """The arguments of a training step and of `generate`. In both, one row is padded."""
    tokens = torch.randint(3, ORDINARY_TOKENS, (2, 7))
    options = {}
    if model.config.model_type == "doge":
        # Its `topk` of the keys would tie on a repeated token, and PyTorch leaves ties open.
        tokens, options = 3 + torch.randperm(14).view(2, 7), {"no_repeat_ngram_size": 1}
    mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    step = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    if model.config.model_type in _WITHOUT_LABELS:
        del step["labels"]
    if model.config.model_type in _WITHOUT_CACHE:
        step["use_cache"] = False
    return step, {"input_ids": tokens, "attention_mask": mask.flip(1), **options}
