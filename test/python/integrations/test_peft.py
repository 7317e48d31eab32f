"""PEFT's adapters in a planned model, against the same adapters on one device."""

import copy

import peft
import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from hugging_face import VOCABULARY, small
from networks import kinds
from ranks import mesh_of, on
from spreading import assert_matches

long, variation = pytest.mark.long, pytest.mark.variation
ALL = {"target_modules": "all-linear", "r": 2}
RANDOM = {**ALL, "init_lora_weights": False}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**RANDOM),
    "dora": lambda: peft.LoraConfig(**RANDOM, use_dora=True),
    "pissa": lambda: peft.LoraConfig(**ALL, init_lora_weights="pissa"),
    "embeddings": lambda: peft.LoraConfig(
        **RANDOM | {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
    ),
    "saved_head": lambda: peft.LoraConfig(**RANDOM, modules_to_save=["lm_head"]),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
    "loha": lambda: peft.LoHaConfig(r=2, target_modules=["q_proj", "o_proj"], init_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def tokens():
    return torch.randint(VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(1))


def planned(model):
    return dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))


def adapted(model, kind="lora"):
    torch.manual_seed(1)
    return peft.get_peft_model(model, CONFIGS[kind]()).eval()


def both(kind, order, name="llama"):
    """A planned model with adapters, and the same on one device."""
    reference = small(name)
    model = copy.deepcopy(reference)
    model = adapted(planned(model), kind) if order == "after" else planned(adapted(model, kind))
    return model, adapted(reference, kind)


def assert_same_logits(model, reference):
    with torch.no_grad():
        results = (each(tokens(), output_hidden_states=True) for each in (model, reference))
        assert_close(*((r.logits, r.hidden_states) for r in results), rtol=1e-4, atol=1e-4)


def assert_trains_alike(model, reference):
    losses = [each(input_ids=tokens(), labels=tokens()).loss for each in (model, reference)]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    trained = [p.grad is not None for p in reference.parameters()]
    assert any(trained) and trained == [p.grad is not None for p in model.parameters()]
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert isinstance(ours, DTensor)
        if theirs.grad is not None:
            assert_matches(ours.grad, theirs.grad)


@pytest.mark.parametrize("order", ["after", pytest.param("before", marks=variation)])
@on("two_ranks")
def test_lora_adds_no_collective_to_the_forward(order):
    model, reference = both("lora", order)
    assert_trains_alike(model, reference)
    attention = model.base_model.model.model.layers[0].self_attn
    adapters = [
        getattr(layer, side).default.weight.placements
        for layer in (attention.q_proj, attention.o_proj)
        for side in ("lora_A", "lora_B")
    ]
    assert adapters == [(Replicate(),), (Shard(0),), (Shard(1),), (Replicate(),)]

    bare = planned(small("llama"))
    bare(input_ids=tokens(), labels=tokens())
    assert kinds(model, "forward") == kinds(bare, "forward")
    assert not dtm.explain(model).eager_modules


@long
@pytest.mark.parametrize("order", ["after", "before"])
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "lora"])
@on("two_ranks")
def test_other_adapters_train_as_on_one_device(kind, order):
    assert_trains_alike(*both(kind, order))


@long
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
@on("two_ranks")
def test_lora_follows_packed_transposed_and_tied_weights(name):
    model, reference = both("lora", "after", name)
    assert_trains_alike(model, reference)
    assert_same_logits(model.merge_and_unload(), reference.merge_and_unload())


@variation
@pytest.mark.parametrize("kind", ["lora", pytest.param("dora", marks=long)])
@on("two_ranks")
def test_adapters_are_disabled_merged_and_unloaded(kind):
    model, reference = both(kind, "after")
    assert_same_logits(model, reference)
    with model.disable_adapter(), reference.disable_adapter():
        assert_same_logits(model, reference)
    model.merge_adapter()
    assert_same_logits(model, reference)
    model.unmerge_adapter()
    assert_same_logits(model, reference)
    merged = model.merge_and_unload()
    assert_same_logits(merged, reference)
    assert merged.model.layers[0].mlp.up_proj.weight.placements == (Shard(0),)


@variation
@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=long)])
@on("two_ranks")
def test_a_saved_adapter_loads_on_one_device_and_in_a_planned_model(name, tmp_path):
    base = small(name)
    model, reference = adapted(planned(copy.deepcopy(base))), adapted(copy.deepcopy(base))
    model.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), reference)
    loaded = peft.PeftModel.from_pretrained(planned(base), tmp_path)
    assert_same_logits(loaded, reference)

    # A second adapter joins a model that has run.
    for each in loaded, reference:
        torch.manual_seed(2)
        each.add_adapter("other", CONFIGS["lora"]())
        each.set_adapter("other")
    assert_same_logits(loaded, reference)
