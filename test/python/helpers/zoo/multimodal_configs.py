"""What configs.py needs to shrink the configs of vision and speech models."""

from .configs import HEAD, HEADS, WIDTH

# An image's side and a patch's, in pixels, and its side in patches.
IMAGE, PATCH = 16, 4
SIDE = IMAGE // PATCH
# A sound is a spectrogram or a waveform.
MELS, FRAMES, SAMPLES = 16, 32, 1600
# The token for a part of an image or a sound, where a config has none by default.
PLACEHOLDER = 70

# These come before the rules of configs.py.
SIZES = {
    r"(max_)?(image|img)_size|resolution": IMAGE,
    r"(spatial_)?patch_size": PATCH,
    r"num_mel_bins|input_feat_per_channel|feature_size|(feature_projection_)?input_dim": MELS,
    r"num_position_embeddings|(max_)?num_patches|position_embedding_size": SIDE * SIDE,
    r"pos_emb_(height|width)|posemb_grid_size": SIDE,
    r"max_source_positions": FRAMES // 2,
    r"patch_embed_hidden_size": 3 * PATCH * PATCH,
    r"(output|projection|projector_(in|out)put|vision_output|adapter_(in|out)|codebook)_dim": WIDTH,
    r"(output|base|latent|post_conv_.*)_channels|adapter_input_size": WIDTH,
    r"mlp_dim|(subsampling_)?conv_channels": 48,
    r"num_query_tokens|latent_query_num|resampler_(n|num)_latents|mm_tokens_per_image": 4,
    r"num_filters|num_codebooks|num_quantizers": 4,
    r"codebook_size|num_embeddings": 16,
    r"resampler_depth|num_(global_layers|res_blocks)": 1,
    r"speech_encoder_layers|.*coder_num_hidden_layers": 1,
    r"acoustic_tokenizer_chunk_size": 10**9,
}
# By a pattern for its name, the value of a field that is not just a size.
VALUES = {
    r"vision_feature_layer": -1,
    r"(deepstack_visual|global_attn|fullatt_block)_indexes|intermediate_layers_indices": [0],
    r"insert_layer_id|word_(timestamp|boundary)_layer": 0,
    r"image_grid_pinpoints": [[IMAGE, IMAGE]],
    r"channel_multiplier": [1, 1, 1],
    r"downsample_channels": [WIDTH, WIDTH],
    r"downsampling_ratios": [16, 25],
}

_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_MROPE = _ROPE | {"mrope_section": [1, 1, 2]}
_SQUARE = {"image_size": (IMAGE, IMAGE), "patch_size": (PATCH, PATCH)}
_WINDOW = {"window_size": 2 * PATCH}
_START = {"decoder_start_token_id": 0, "pad_token_id": 0}
_EXPERTS = {
    "num_experts_per_tok": 2,
    "mlp_layer_types": ["dense", "sparse"],
    "num_hidden_layers": 2,
}
_PER_LAYER = [
    "layer_types",
    "mlp_layer_types",
    "indexer_types",
    "no_rope_layers",
    "kv_source_layers",
]
_MOLMO_TOKENS = [
    "image_patch",
    "image_low_res",
    "point_patch",
    "point_subpatch",
    "point_loc",
    "seg_mask",
    "center_patch",
]
# With few heads, an indexer's `relu` gives `topk` ties at zero, which PyTorch leaves open.
_INDEXER = {"index_n_heads": 32}
_LAYER = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
}


def _each(prefixes, changes):
    return {f"{prefix}Config": changes for prefix in prefixes.split()}


CHANGES = {
    **_each("T5 LongT5 SwitchTransformers Udop Pop2Piano", _START),
    **_each("CohereAsr Moonshine", _START),
    "MoonshineStreamingConfig": _START | {"num_key_value_heads": HEADS},
    **_each("Blip2 InstructBlip", {"image_token_index": PLACEHOLDER}),
    **_each("MiniCPMOcr MiniCPMV4_6 MiniCPMV4_7", {"image_token_id": PLACEHOLDER}),
    "InstructBlipVideoConfig": {"video_token_index": PLACEHOLDER},
    "Qwen2AudioConfig": {"ignore_index": -100},
    "VoxtralConfig": {"audio_token_id": PLACEHOLDER},
    **_each(
        "Qwen2VLText Qwen2_5_VLText Qwen2_5OmniText PaddleOCRText Glm4vText GlmOcrText "
        "Cosmos3EdgeText",
        {"rope_parameters": _MROPE},
    ),
    "Glm4vMoeTextConfig": {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}},
    "HYV4VLTextConfig": {"rope_parameters": _MROPE, "qk_rope_head_dim": HEAD} | _INDEXER,
    "HunYuanVLTextConfig": {"rope_parameters": _MROPE, "head_dim": HEAD},
    "CohereCompassTextConfig": {"rope_parameters": {"full_attention": _MROPE}},
    "Ernie4_5_VLMoeTextConfig": {"rope_parameters": _MROPE, "moe_intermediate_size": [16, 8]},
    **_each("Qwen2_5_VLVision Qwen2_5OmniVisionEncoder Exaone4_5_Vision Ovis2_5Vision", _WINDOW),
    **_each("InternVLVision QianfanOCRVision", _SQUARE),
    "Molmo2Config": {"image_patch_id": PLACEHOLDER},
    "Molmo3Config": {f"{name}_id": PLACEHOLDER + at for at, name in enumerate(_MOLMO_TOKENS)},
    **_each("Molmo2Vision Molmo3Vision", {"image_size": [IMAGE, IMAGE]}),
    **_each("Molmo2Adapter Molmo3Adapter", {"vision_feature_layer": [0]}),
    **_each("MuseGlimmer MuseSpark", {"out_hidden_size": 4 * WIDTH}),
    "MuseSparkAudioConfig": {"hidden_sizes": (8, 8, 8, 8), "depths": (1, 1, 1, 1)},
    "AriaConfig": {"projector_patch_to_query_dict": {SIDE * SIDE: 4}},
    "ChameleonConfig": {
        "vocabulary_map": {"<image>": PLACEHOLDER}
        | {f"IMGIMG{'ABCDEFGHIJ'[i // 10]}{'ABCDEFGHIJ'[i % 10]}Z": 80 + i for i in range(16)}
    },
    "Emu3Config": {
        "vocabulary_map": {"<image>": PLACEHOLDER, "<|extra_200|>": PLACEHOLDER + 1}
        | {f"<|visual token {i:06}|>": 80 + i for i in range(16)}
    },
    "DeepseekOcr2TextConfig": _EXPERTS,
    "DiffusionGemmaTextConfig": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "Florence2VisionConfig": {
        "depths": (1,),
        "patch_size": (7,),
        "patch_stride": (PATCH,),
        "patch_padding": (3,),
        "patch_prenorm": (False,),
        "embed_dim": (WIDTH,),
        "num_heads": (HEADS,),
        "num_groups": (HEADS,),
    },
    "Gemma4VisionConfig": {"pooling_kernel_size": 2},
    "Gemma4Config": {
        "vision_config": _LAYER
        | {"num_key_value_heads": HEADS, "head_dim": HEAD, "patch_size": PATCH}
        | {"pooling_kernel_size": 2, "position_embedding_size": SIDE}
    },
    "Gemma4UnifiedConfig": {
        "vision_config": {"patch_size": PATCH, "pooling_kernel_size": 1, "mm_posemb_size": SIDE}
        | {"mm_embed_dim": WIDTH, "output_proj_dims": WIDTH}
    },
    "Glm5NextTextConfig": {"index_kpool": 2} | _INDEXER,
    "Granite4VisionConfig": {
        "vision_config": _LAYER | {"hidden_size": 64, "image_size": IMAGE, "patch_size": PATCH},
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 0, 0, 0],
    },
    "InklingVisionConfig": {"num_hidden_layers": 2},
    "JanusVQVAEConfig": {"image_token_embed_dim": WIDTH},
    "Llama4VisionConfig": {"intermediate_size": 4 * WIDTH},
    "MistralLarge4TextConfig": dict.fromkeys(_PER_LAYER) | {"num_hidden_layers": 2},
    "MllamaVisionConfig": {
        "vision_output_dim": 2 * WIDTH,
        "max_num_tiles": 1,
        "supported_aspect_ratios": [[1, 1]],
    },
    "NemotronH_Omni_Reasoning_V3_Config": {"image_token_id": PLACEHOLDER},
    "RadioConfig": {"video_temporal_patch_size": 2},
    **_each("Qwen2_5OmniThinker Qwen3OmniMoeThinker", {"vision_start_token_id": PLACEHOLDER}),
    **_each("GraniteSpeech GraniteSpeechPlus", {"window_size": 15}),
    "Apertus1p5Config": {"image_token_offset": 80, "audio_token_offset": 96},
    "Qwen4ExpTextConfig": {
        "indexer_n_heads": _INDEXER["index_n_heads"],
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "Step3p7TextConfig": {"sliding_window": 4},
    "GlmAsrEncoderConfig": {"intermediate_size": 4 * WIDTH},
    "VoxtralEncoderConfig": {"intermediate_size": 4 * WIDTH},
    "Qwen3ASREncoderConfig": {"n_window": 50},
    "FunAsrNanoAdaptorConfig": {"intermediate_size": WIDTH // 4},
    "FunAsrNanoEncoderConfig": {"num_stacked_frames": 1, "num_timestamp_prediction_layers": 1},
    "Nemotron3DiarizationConfig": {"chunk_length": 500},
    "MimiConfig": {"upsample_groups": WIDTH},
    **_each("VibeVoiceAcousticTokenizer VibeVoiceAcousticTokenizerEncoder", {"depths": [1, 1, 1]}),
    "DiaConfig": {"delay_pattern": [0]},
    "DiaDecoderConfig": {"num_channels": 1},
}
