"""Models that take images, and those with a line that reads a tensor's values."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import dtensor_mlir as dtm
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on
from zoo.architectures import build
from zoo.comparison import examine
from zoo.results import Outcome


def planned(reference):
    model = copy.deepcopy(reference)
    return dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))


@pytest.mark.variation
@on("two_ranks")
def test_llava_loads_and_compiles_whole(tmp_path):
    reference, step, prompt = build("vision-language/llava")
    reference.save_pretrained(tmp_path)
    torch.distributed.barrier()
    kind = transformers.AutoModelForImageTextToText
    model = dtm.from_pretrained(kind, tmp_path, mesh_of(tp=2), strict=True)
    assert model.model.language_model.layers[0].mlp.up_proj.weight.placements[0].is_shard(0)
    actual, expected = model(**step).loss, reference(**step).loss
    assert_close(actual, expected)
    (actual + expected).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(None if ours.grad is None else ours.grad.full_tensor(), theirs.grad)
    report = dtm.explain(model)
    assert report.eager_modules == report.fallbacks == []

    step["input_ids"][0, 3] = 5
    with pytest.raises(ValueError, match="Image features and image tokens do not match"):
        model(**step)
    assert_close(*(each.generate(**prompt, max_new_tokens=2) for each in (model, reference)))


@pytest.mark.variation
@on("two_ranks")
def test_qwen2_5_vl_runs_only_its_vision_code_eagerly():
    result = examine("vision-language/qwen2_5_vl")
    assert result.outcome is Outcome.EAGER and not result.no_generation, result.traceback
    assert result.plan == "own"
    assert set(result.eager_modules) == {"model.visual", "model.visual.blocks.0.attn"}


@pytest.mark.variation
@on("two_ranks")
def test_dynamic_rope_runs_only_its_rotary_embedding_eagerly():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 4, "initializer_range": 0.2}
    reference = small("llama", rope_parameters=rope, **sizes)
    model, tokens = planned(reference), torch.randint(VOCABULARY, (1, 7))
    with pytest.warns(dtm.PlanWarning, match="LlamaRotaryEmbedding"):
        # The frequencies change for the long row, and go back for the short one.
        for row in tokens[:, :3], tokens, tokens[:, :3]:
            actual, expected = (each(row, labels=row) for each in (model, reference))
            assert_close(actual.logits, expected.logits)
        (actual.loss + expected.loss).backward()
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        actual, expected = (each.generate(row, **options) for each in (model, reference))
    assert_close(actual.logits, expected.logits)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad)
    assert [each.module for each in dtm.explain(model).eager_modules] == ["model.rotary_emb"]


@pytest.mark.variation
@on("two_ranks")
def test_image_features_may_use_a_parameter_outside_forward():
    reference, step, _ = build("vision-language/llava_next")
    model, image = planned(reference), (step["pixel_values"], step["image_sizes"])
    actual, expected = (
        torch.cat(each.get_image_features(*image).pooler_output) for each in (model, reference)
    )
    assert_close(actual, expected)
    (actual.sum() + expected.sum()).backward()
    assert_close(model.model.image_newline.grad.full_tensor(), reference.model.image_newline.grad)


class Preparing(transformers.LlamaForCausalLM):
    def _prepare_encoder_kwargs_for_generation(self, x):
        return x * self.model.norm.weight

    _sample = _prepare_encoder_kwargs_for_generation


@on("two_ranks")
def test_a_models_own_parts_of_generate_see_plain_tensors():
    model, x = planned(Preparing(small("llama").config)), torch.randn(32)
    assert_close(model._prepare_encoder_kwargs_for_generation(x), x)
    assert_close(model._sample(x), x)
