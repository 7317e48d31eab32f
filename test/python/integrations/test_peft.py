"""PEFT's adapters in a planned model, against the same adapters on one device."""

import copy
import math
from typing import NamedTuple

import peft
import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from hugging_face import VOCABULARY, Loss, small
from networks import kinds
from ranks import mesh_of, on
from spreading import assert_matches

long, variation = pytest.mark.long, pytest.mark.variation
ALL = {"target_modules": "all-linear", "r": 2}
RANDOM = {**ALL, "init_lora_weights": False}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**RANDOM),
    "dropout": lambda: peft.LoraConfig(**RANDOM, lora_dropout=0.25),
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
def test_lora_adds_no_collective(order):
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
    bare(input_ids=tokens(), labels=tokens()).loss.backward()
    for phase in "forward", "backward":
        assert kinds(model, phase) == kinds(bare, phase)
    assert not dtm.explain(model).eager_modules


@variation
@pytest.mark.also_on_double
@on("two_ranks")
def test_f32_adapters_with_dropout_in_a_bf16_model_do_not_depend_on_the_plan():
    """Dropout draws the same mask under any plan, so the reference is a replicated model."""
    base, results = small("llama", num_hidden_layers=1).bfloat16(), []
    for plan in dtm.transformers_plan(base), None:
        model = adapted(copy.deepcopy(base), "dropout").train()
        inner = model.get_base_model()
        dtm.parallelize_module(inner, mesh_of(tp=2), plan)
        torch.manual_seed(2)
        ids = tokens().to(inner.device)
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        trained = [p.grad.full_tensor().flatten() for p in model.parameters() if p.requires_grad]
        results.append((loss, torch.cat(trained)))
    (loss, gradients), (expected_loss, expected) = results
    assert_close(loss, expected_loss, rtol=2**-7, atol=0)
    assert (gradients - expected).norm() < expected.norm() * 2**-5


@variation
@on("two_ranks")
def test_an_infinite_weight_of_a_row_wise_adapter_is_an_error_and_not_nan():
    model = adapted(small("llama", num_hidden_layers=1))
    model.base_model.model.model.layers[0].mlp.down_proj.lora_B.default.weight.data[0, 0] = math.inf
    with pytest.raises(Exception, match="a weight of a low-rank matmul is infinite"):
        planned(model)(tokens()).logits.tolist()


@on("two_ranks")
def test_adding_an_adapter_writes_no_weight():
    model = planned(small("llama"))
    weights = list(model.parameters())
    versions = [each._version for each in weights]
    adapted(model)
    assert [each._version for each in weights] == versions


class Export(NamedTuple):
    is_large: bool
    dtype: torch.dtype = torch.bfloat16
    has_f32_adapters: bool = True
    dropout: float = 0.1
    symbolic: tuple[str, ...] = ()


def explained(case, has_adapters):
    """Two layers of Llama 3 8B on 8 ranks, or of a tiny model on 2, on the CPU and on the GPU."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    ranks, length, rank = (8, 8192, 16) if case.is_large else (2, 14, 2)
    with torch.device("meta"):
        model = small("llama", **sizes if case.is_large else {}).to(case.dtype)
        ids = torch.zeros(1, length, dtype=torch.int64)
        config = peft.LoraConfig(**ALL | {"r": rank, "lora_dropout": case.dropout})
        if has_adapters:
            model = peft.get_peft_model(model, config)
    model = model if case.has_f32_adapters else model.to(case.dtype)
    plan = {f"model.{key}": style for key, style in dtm.transformers_plan(model).items()}
    options = {"plan": plan, "backward": True, "symbolic": case.symbolic}
    graph = dtm.export(Loss(model).train(), (ids,), mesh={"tp": ranks}, **options)
    return [dtm.explain(graph, target=target) for target in ("cpu", "gpu")]


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Export(is_large=True), marks=variation),
        pytest.param(Export(is_large=False), marks=variation),
        pytest.param(Export(is_large=True, has_f32_adapters=False, dropout=0), marks=long),
        pytest.param(Export(is_large=True, dtype=torch.float32, dropout=0), marks=long),
        pytest.param(Export(is_large=True, symbolic=("ids.1",)), marks=long),
    ],
    ids=str,
)
def test_exported_adapters_take_no_more_collectives_than_training_all_weights(case, monkeypatch):
    # Otherwise each chunk of a collective would count.
    monkeypatch.setenv("DTENSOR_MLIR_DISABLE", "chunk")

    def count(report, phase):
        return sum(each.phase == phase for each in report.collectives)

    for ours, bare in zip(explained(case, True), explained(case, False), strict=True):
        assert 0 < count(ours, "forward") <= count(bare, "forward")
        assert 0 < count(ours, "backward") <= count(bare, "backward")
        if case.is_large:
            last = [each for each in ours.collectives if each.phase == "backward"]
            assert [each.kind for each in last].count("all_reduce") == 1
            # A rank saves no whole copy of an adapter's input, though it saves dropout's masks.
            masks = 2 * (5 * 4096 + (4096 + 14336) // 8) * 8192 * bool(case.dropout)
            assert ours.memory[0].parts["saved"] < 1.1 * bare.memory[0].parts["saved"] + masks


@long
@pytest.mark.parametrize("order", ["after", "before"])
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind not in ("lora", "dropout")])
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
