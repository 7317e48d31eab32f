"""diffusers' transformers under their real pipelines, against one device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on

long, variation = pytest.mark.long, pytest.mark.variation


def autoencoder(library, **more):
    sizes = {"block_out_channels": (4,), "norm_num_groups": 1, "latent_channels": 4}
    return library.AutoencoderKL(**sizes, **more).eval()


def without_text(count):
    suffixes = ["", "_2", "_3"][:count]
    return {
        f"{part}{suffix}": None for part in ("text_encoder", "tokenizer") for suffix in suffixes
    }


def flux(library):
    transformer = library.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=4,
        joint_attention_dim=6,
        pooled_projection_dim=5,
        axes_dims_rope=(2, 2, 4),
    )
    pipeline = library.FluxPipeline(
        transformer=transformer.eval(),
        vae=autoencoder(library, shift_factor=0.1),
        scheduler=library.FlowMatchEulerDiscreteScheduler(),
        **without_text(2),
    )
    prompt = {"prompt_embeds": torch.randn(1, 3, 6), "pooled_prompt_embeds": torch.randn(1, 5)}
    return pipeline, {**prompt, "height": 8, "width": 8}


def stable_diffusion_3(library):
    transformer = library.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=4,
        joint_attention_dim=6,
        caption_projection_dim=32,
        pooled_projection_dim=5,
        pos_embed_max_size=8,
    )
    pipeline = library.StableDiffusion3Pipeline(
        transformer=transformer.eval(),
        vae=autoencoder(library, shift_factor=0.1),
        scheduler=library.FlowMatchEulerDiscreteScheduler(),
        **without_text(3),
    )
    shapes = {"prompt_embeds": (1, 3, 6), "pooled_prompt_embeds": (1, 5)}
    prompts = {sign + k: torch.randn(s) for k, s in shapes.items() for sign in ("", "negative_")}
    return pipeline, prompts


def dit(library):
    transformer = library.DiTTransformer2DModel(
        sample_size=8, out_channels=8, num_layers=1, attention_head_dim=8, num_attention_heads=4
    )
    pipeline = library.DiTPipeline(
        transformer.eval(), autoencoder(library), library.DDPMScheduler()
    )
    return pipeline, {"class_labels": [1, 7]}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(flux, marks=variation),
        pytest.param(stable_diffusion_3, marks=long),
        pytest.param(dit, marks=long),
    ],
)
@on("two_ranks")
def test_a_pipeline_draws_the_image_of_one_device_and_saves_its_model(make, tmp_path):
    import diffusers

    reference, inputs = make(diffusers)
    pipeline = copy.deepcopy(reference)
    model = pipeline.transformer
    dtm.parallelize_module(model, mesh_of(tp=2), dtm.diffusers_plan(model))

    def image_of(each, seed):
        each.set_progress_bar_config(disable=True)
        torch.manual_seed(seed)
        return each(**inputs, num_inference_steps=3, output_type="np").images

    # The ranks are seeded apart, and all draw the first one's noise.
    assert_close(image_of(pipeline, dist.get_rank()), image_of(reference, 0), atol=1e-4, rtol=1e-4)
    report = dtm.explain(model)
    assert (report.compilations, report.eager_modules) == (1, [])
    assert {each.kind for each in report.collectives} == {"all_reduce"}

    pipeline.save_pretrained(tmp_path, max_shard_size="50KB")
    loaded = type(model).from_pretrained(tmp_path / "transformer")
    assert_close(loaded.state_dict(), reference.transformer.state_dict(), atol=0, rtol=0)
    with pytest.raises(dtm.Error, match="already sharded"):
        dtm.diffusers_plan(model)
    with pytest.raises(dtm.Error, match="takes a model such as"):
        dtm.diffusers_plan(pipeline)


def gated_block(library):
    block = library.models.attention.BasicTransformerBlock(32, 4, 8, cross_attention_dim=6)
    return block, {
        "hidden_states": torch.randn(1, 5, 32),
        "encoder_hidden_states": torch.randn(1, 3, 6),
    }


def flux_2(library):
    sizes = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 6}
    model = library.Flux2Transformer2DModel(
        **sizes, attention_head_dim=8, num_attention_heads=4, axes_dims_rope=(2, 2, 2, 2)
    )
    return model, {
        "hidden_states": torch.randn(1, 5, 4),
        "encoder_hidden_states": torch.randn(1, 3, 6),
        "timestep": torch.rand(1),
        "guidance": torch.rand(1),
        "img_ids": torch.rand(5, 4),
        "txt_ids": torch.rand(3, 4),
    }


@long
@pytest.mark.parametrize("make", [gated_block, flux_2])
@on("two_ranks")
@torch.no_grad()
def test_matrices_that_are_packed_together_need_only_all_reduces(make):
    import diffusers.models.attention

    reference, inputs = make(diffusers)
    model = copy.deepcopy(reference.eval())
    dtm.parallelize_module(model, mesh_of(tp=2), dtm.diffusers_plan(model))
    assert_close(model(**inputs)[0], reference(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert {each.kind for each in dtm.explain(model).collectives} == {"all_reduce"}
