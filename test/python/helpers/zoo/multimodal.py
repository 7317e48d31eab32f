"""The inputs of encoder-decoder, vision-language and speech models.

They follow from the names of `forward`'s arguments. Models differ in how they lay out an image and
in how many tokens stand for it, so each layout and count is tried until the model takes one.
"""

import copy
import inspect
import re

import torch
from transformers import (
    EncoderDecoderConfig,
    SpeechEncoderDecoderConfig,
    VisionEncoderDecoderConfig,
)

from . import text
from .configs import VOCABULARY, WIDTH
from .multimodal_configs import FRAMES, IMAGE, MELS, PATCH, PLACEHOLDER, SAMPLES, SIDE

BATCH, PATCHES = 2, SIDE * SIDE

# For each argument that may hold an image or a sound, the shapes that models give it.
_IMAGES = [
    (BATCH, 3, IMAGE, IMAGE),
    *((BATCH * PATCHES, frames * 3 * PATCH * PATCH) for frames in (2, 1)),
    *((BATCH, *tiles, 3, IMAGE, IMAGE) for tiles in ([1], [2], [1, 1])),
    *((BATCH * PATCHES, *frames, PATCH, PATCH) for frames in ([3], [1, 3])),
    (BATCH * PATCHES, 2 * PATCH, 2 * PATCH, 3),
    (BATCH * SIDE, 2, PATCH, PATCH, 3),
    (BATCH, PATCHES, 3 * PATCH * PATCH),
    (BATCH, 1, PATCHES, 3 * PATCH * PATCH),
    (1, 3, PATCH, BATCH * PATCHES * PATCH),
]
_SHAPES = {
    "pixel_values_images": _IMAGES,
    "pixel_values": _IMAGES,
    "flattened_patches": [(BATCH, PATCHES, 2 + 3 * PATCH * PATCH)],
    "input_values": [(BATCH, SAMPLES), (BATCH, 1, SAMPLES)],
    "input_features": [
        (BATCH, MELS, FRAMES),
        (BATCH, FRAMES, MELS),
        (BATCH, FRAMES, WIDTH),
        (BATCH, MELS, 100),
    ],
}
_PAIRS = EncoderDecoderConfig, SpeechEncoderDecoderConfig, VisionEncoderDecoderConfig
# These do not derive the decoder's input from the labels.
_WITHOUT_SHIFT = "fsmt", "pp_formulanet", "dia"
_POSITIONS = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
# The likeliest come first. DeepSeek-OCR 2 has 145 tokens for an image of any size.
_COUNTS = sorted([*range(1, 50), 145], key=lambda count: count not in (SIDE, PATCHES))
_WRONG_COUNT = re.compile(r"(?s).*(tokens?\b.*(match|features)|source >= number|placeholder).*")


def _rows(*values):
    return torch.tensor([values] * BATCH)


# What the models that steer a robot take in place of labels.
_STEPS = torch.arange(BATCH * 4 * 32).view(BATCH, 4, 32)
_ACTIONS = {
    "actions": _STEPS.sin(),
    "noise": _STEPS.cos(),
    "timestep": torch.tensor([0.3, 0.6]),
    "pixel_attention_mask": _rows(True),
    "labels": None,
}
# By `model_type`, the arguments that the rules get wrong. None leaves one out.
_SPECIAL = {
    **{each: {"image_sizes": None} for each in ("llava", "internvl", "qianfan_ocr")},
    "lfm2_vl": {"pixel_attention_mask": _rows(*[1] * PATCHES)},
    **{each: {"input_features_mask": None} for each in ("granite_speech", "granite_speech_plus")},
    "molmo3": {
        "image_token_pooling": torch.arange(4 * 9).remainder(PATCHES).view(4, 9).repeat(BATCH, 1),
        "image_position_ids": torch.nn.functional.pad(_POSITIONS, (1, 0)).repeat(BATCH, 1, 1),
    },
    "cohere_asr_v2": {"decoder_input_ids": _rows(5, 6, 7, 8, 9, 10)},
    "pi0": _ACTIONS | {"state": _ACTIONS["noise"][:, 0]},
    "pi05": _ACTIONS,
    "evolla": {"protein_input_ids": _rows(5, 6, 7), "protein_attention_mask": _rows(1, 1, 1)},
    # These would draw noise and a canvas, and compiled code has another random stream.
    "diffusion_gemma": {"decoder_input_ids": _rows(5, 6, 7, 8, 9, 10), "labels": None},
    "vibevoice": {"sample": False},
    "granite_docling": {"pixel_attention_mask": _rows(True)},
}


def _beside_an_image(pixels):
    """The arguments that describe an image, of which a model takes a few."""
    return {
        "image_sizes": _rows(IMAGE, IMAGE),
        "image_grid_thw": _rows(1, SIDE, SIDE),
        "image_grid_hw": _rows(SIDE, SIDE),
        "spatial_shapes": _rows(SIDE, SIDE),
        "target_sizes": _rows(SIDE, SIDE),
        "image_merge_sizes": torch.full((BATCH,), 2),
        "image_position_ids": _POSITIONS.repeat(BATCH, 1, 1),
        "qformer_input_ids": _rows(5, 6, 7),
        "high_res_pixel_values": pixels.flip(-1),
        "aspect_ratio_ids": _rows(1),
        "aspect_ratio_mask": _rows([1]),
        "image_grids": _rows(2, 2, 0, 0),
        "image_num_crops": torch.ones(BATCH, dtype=torch.long),
        "image_token_pooling": torch.arange(PATCHES).view(-1, 4).repeat(BATCH, 1),
    }


def _beside_a_sound(features):
    mask = torch.ones(BATCH, max(features.shape), dtype=torch.long)
    return dict.fromkeys(["input_features_mask", "feature_attention_mask", "padding_mask"], mask)


def _placeholder(config, modality):
    """The token that stands for a part of an image or a sound in a prompt, if the model has one."""
    if config.model_type.startswith("kosmos"):
        return PLACEHOLDER  # Any token will do, since a mask says where the image goes.
    config = getattr(config, "vlm_config", config)
    names = f"{modality}_token_id", f"{modality}_patch_id", "video_token_id"
    return next((getattr(config, n) for n in names if getattr(config, n, None) is not None), None)


def _with_placeholders(arguments, token, count):
    """Puts them in the middle of each row, which is not padded."""
    fillers = {"input_ids": token, "attention_mask": 1, "labels": -100}
    return {
        name: torch.cat([rows[:, :3], rows.new_full((BATCH, count), fillers[name]), rows[:, 3:]], 1)
        for name, rows in arguments.items()
    }


def _beside_a_prompt(tokens, placeholder):
    marks = (tokens == placeholder).long()
    return {
        **{f"{prefix}token_type_ids": marks for prefix in ("", "mm_", "moe_mm_")},
        "image_embeds_position_mask": marks,
        "image_attention_mask": torch.ones(*tokens.shape, 1, dtype=torch.bool),
        "cross_attention_mask": torch.ones(*tokens.shape, 1, 1, dtype=torch.long),
        "bbox": (tokens.unsqueeze(-1) + torch.arange(4)) / VOCABULARY / 2,
    }


def _text_inputs(model, has_prompt):
    step, prompt = text.inputs(model)
    if model.config.is_encoder_decoder:
        # The encoder's rows are padded on the right, and are longer than the decoder's.
        prompt["attention_mask"], step["labels"] = step["attention_mask"], step["labels"][:, 1:]
        step["labels"] = step["labels"].contiguous()
        if model.config.model_type in _WITHOUT_SHIFT:
            step["decoder_input_ids"] = step["input_ids"][:, :-1]
    return (step, prompt) if has_prompt else ({"labels": step["labels"]}, {})


def _arguments_of(model):
    # DiffusionGemma passes its images on in `**kwargs`.
    owner = model.model.encoder if model.config.model_type == "diffusion_gemma" else model
    return inspect.signature(owner.forward).parameters


def _attempt(model, name, media, count):
    """The inputs with `media` as the argument `name`. Raises if the model does not take them."""
    taken, is_sound = _arguments_of(model), name.startswith("input_")
    placeholder = _placeholder(model.config, "audio" if is_sound else "image")
    described = {name: media} | (_beside_a_sound if is_sound else _beside_an_image)(media)
    both = []
    has_prompt = "input_ids" in taken and not (is_sound and model.config.is_encoder_decoder)
    for arguments in _text_inputs(model, has_prompt):
        if has_prompt and placeholder is not None:
            arguments = _with_placeholders(arguments, placeholder, count)
            if (config := model.config).model_type == "ovis2_5":
                ends = torch.tensor([config.image_start_token_id, config.image_end_token_id])
                arguments["input_ids"][:, [2, 3 + count]] = ends
        if has_prompt:
            described |= _beside_a_prompt(arguments["input_ids"], placeholder or -1)
        arguments |= {key: value for key, value in described.items() if key in taken}
        arguments |= _SPECIAL.get(model.config.model_type, {})
        both.append({key: value for key, value in arguments.items() if value is not None})
    step, changed = both[0], torch.cat([media[..., :2], -media[..., 2:]], -1)
    with torch.no_grad():
        ours, other = (model(**step | {name: each}).logits for each in (media, changed))
    if torch.equal(ours, other):
        raise ValueError(f"{name} does not reach the logits")
    return both


def inputs(model):
    """The arguments of a training step and of `generate`."""
    taken = _arguments_of(model)
    # These have no default for the tokens that start and pad the decoder's input.
    if isinstance(model.config, _PAIRS):
        model.config.update({"decoder_start_token_id": 0, "pad_token_id": 0})
        model.generation_config.decoder_start_token_id = 0
    name = next((each for each in _SHAPES if each in taken), None)
    if name is None:
        special = _SPECIAL.get(model.config.model_type, {})
        return [each | special for each in _text_inputs(model, has_prompt=True)]
    # The test must make the model's first call, in which some set themselves up.
    probe, errors = copy.deepcopy(model), []
    for shape in _SHAPES[name]:
        media = torch.randn(shape)
        if name == "flattened_patches":  # Each starts with its row and its column.
            media[..., :2] = _POSITIONS + 1
        for count in _COUNTS:
            try:
                return _attempt(probe, name, media, count)
            except Exception as error:
                last = error
            if not _WRONG_COUNT.fullmatch(str(last)):
                break
        errors.append(last)
    raise ExceptionGroup(f"the model takes no layout of {name}", errors)
