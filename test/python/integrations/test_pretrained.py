"""Hugging Face checkpoints: loading shard by shard, and saving what transformers reads."""

import copy
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._core import layouts, torch_internals, trees
from dtensor_mlir.integrations.transformers.deferred import Deferred, reader
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on

CausalLM = transformers.AutoModelForCausalLM


def saved(model, folder, edit=None, **options):
    """`edit` changes the tensors of the file."""
    model.save_pretrained(folder, **options)  # Only the first rank writes.
    if edit and dist.get_rank() == 0:
        tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
        edit(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    dist.barrier()
    return folder


def assert_holds_shards_of(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        mesh = ours.device_mesh
        where = layouts.of_dtensor(ours), layouts.Mesh.of(mesh), mesh.get_coordinate()
        expected = layouts.shard_of(theirs.detach(), *where)
        assert_close(ours.to_local(), expected, rtol=0, atol=0, msg=name)
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "deepseek_v3", "gpt2", "bert"])
@on("two_ranks")
def test_a_checkpoint_in_several_files_makes_the_round_trip(name, tmp_path):
    reference = small(name)
    kind, folder = type(reference), saved(reference, tmp_path / "in", max_shard_size="10KB")
    model = dtm.from_pretrained(kind, folder, mesh_of(tp=2))
    assert_holds_shards_of(model, reference)
    assert not model.training and model.get_input_embeddings().weight.placements == (Shard(0),)

    model.save_pretrained(tmp_path / "out", max_shard_size="10KB")
    assert_close(kind.from_pretrained(tmp_path / "out").state_dict(), reference.state_dict())
    files = (tmp_path / side / "model.safetensors.index.json" for side in ("in", "out"))
    before, after = (json.loads(file.read_text())["weight_map"] for file in files)
    assert before.keys() == after.keys() and len(set(after.values())) > 1


@on("two_ranks")
def test_a_loaded_model_runs(tmp_path):
    reference, tokens = small("qwen3"), torch.randint(VOCABULARY, (2, 5))
    reference.generation_config.max_new_tokens = 3
    model = dtm.from_pretrained(CausalLM, saved(reference, tmp_path), mesh_of(tp=2))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.max_new_tokens == 3
    with torch.no_grad():
        assert_close(model(tokens).logits, reference(tokens).logits)


class WithTable(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("table", torch.randint(9, (3, 2)))


@on("two_ranks")
def test_a_buffer_that_is_a_matrix_is_loaded_whole(tmp_path):
    reference = WithTable(small("llama").config)
    model = dtm.from_pretrained(WithTable, saved(reference, tmp_path), mesh_of(tp=2))
    assert_holds_shards_of(model, reference)


class Allocations(torch_internals.TorchDispatchMode):
    """The sizes of the new tensors with data that ops make."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in [] if op.is_view else trees.tensors(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.sizes.append(tensor.numel())
        return result


@pytest.mark.parametrize("experts", ["whole", "packed", "cut across the packing"])
@on("two_ranks")
def test_no_weight_is_ever_whole_though_it_is_stacked_and_cast(experts, tmp_path):
    reference = small("mixtral", num_local_experts=4, intermediate_size=64)
    plan, key = dtm.transformers_plan(reference), "model.layers.*.mlp.experts"
    if experts != "whole":
        plan[f"{key}.gate_up_proj"] = "packed_colwise" if experts == "packed" else "colwise"
        plan[f"{key}.down_proj"] = "rowwise"
    folder = saved(reference, tmp_path)
    # A mode sees only its own thread.
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), Allocations() as allocations:
        model = dtm.from_pretrained(CausalLM, folder, mesh_of(tp=2), plan, dtype=torch.bfloat16)
    largest = reference.model.layers[0].mlp.experts.gate_up_proj.numel()
    assert max(allocations.sizes) == largest // 2
    assert_holds_shards_of(model, CausalLM.from_pretrained(folder, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: torch.stack([x, y], 1).transpose(0, 2).contiguous(),
        lambda x, y: torch.cat([x, y, x], -1).bfloat16(),
        lambda x, y: x.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
        lambda x, y: torch.cat([x, y]).chunk(2, 1)[1],
        lambda x, y: x.bfloat16() * y,
    ],
)
def test_a_part_of_a_conversion_is_that_part_of_its_result(convert):
    stored = torch.randn(2, 4, 6).unbind()
    deferred, expected = convert(*(Deferred(x, reader(x)) for x in stored)), convert(*stored)
    assert (deferred.shape, deferred.dtype) == (expected.shape, expected.dtype)
    box = tuple(slice(1, size - (size > 2)) for size in expected.shape)
    assert_close(deferred.read(box).to(expected.dtype), expected[box], rtol=0, atol=0)


@on("four_ranks")
def test_a_model_on_meta_is_planned_and_fully_sharded_before_it_loads(tmp_path):
    reference, mesh = small("gpt2"), mesh_of(dp=2, tp=2)
    for block in reference.transformer.h:  # The plan and FSDP both cut this packed vector.
        torch.nn.init.normal_(block.attn.c_attn.bias)
    with torch.device("meta"):
        model = type(reference)(reference.config)
    dtm.parallelize_module(model, mesh["tp"], dtm.transformers_plan(model))
    for unit in (*model.transformer.h, model):
        fully_shard(unit, mesh=mesh["dp"])
    dtm.load_pretrained(model, saved(reference, tmp_path / "in"))
    with torch.no_grad():
        tokens = torch.randint(VOCABULARY, (2, 5))
        assert_close(model.eval()(tokens).logits, reference(tokens).logits)
    model.reshard()
    model.save_pretrained(tmp_path / "out")
    assert_close(CausalLM.from_pretrained(tmp_path / "out").state_dict(), reference.state_dict())


EXPERT = "model.layers.0.block_sparse_moe.experts.2"


@pytest.mark.parametrize(
    "dropped, added, message",
    [
        (["model.norm.weight"], {}, r"(?s)'model.norm.weight' is missing.*allow_missing"),
        ([], {"lm_head.weight": (52, 32)}, r"'lm_head.weight' is \(52, 32\) there, but \(51, 32\)"),
        ([f"{EXPERT}.w2.weight"], {}, r"down_proj' is \(2, 32, 12\) there, but \(3, 32, 12\)"),
        ([f"{EXPERT}.w1.weight"], {}, r"gate_up_proj' cannot be assembled"),
    ],
)
@on("two_ranks")
def test_a_checkpoint_that_does_not_fit_is_an_error(dropped, added, message, tmp_path):
    def edit(tensors):
        tensors.update({key: torch.zeros(shape) for key, shape in added.items()})
        for key in dropped:
            del tensors[key]

    with pytest.raises(dtm.Error, match=message):
        dtm.from_pretrained(CausalLM, saved(small("mixtral"), tmp_path, edit), mesh_of(tp=2))


@on("two_ranks")
def test_a_new_head_is_the_same_on_all_ranks(tmp_path):
    folder, kind = saved(small("llama"), tmp_path), transformers.AutoModelForSequenceClassification
    torch.manual_seed(dist.get_rank())
    model = dtm.from_pretrained(kind, folder, mesh_of(tp=2), allow_missing=True)
    ours = model.score.weight.to_local().detach()
    both = [torch.empty_like(ours) for _ in range(2)]
    dist.all_gather(both, ours)
    assert model.score.weight.placements == (Replicate(),)
    assert torch.equal(*both) and 0.01 < ours.std() < 0.04


@on("two_ranks")
def test_both_copies_of_a_tied_weight_must_agree(tmp_path):
    reference, mesh = small("qwen3"), mesh_of(tp=2)
    head = reference.lm_head.weight.detach().clone()
    same = saved(reference, tmp_path / "a", lambda t: t.update({"lm_head.weight": head}))
    model = dtm.from_pretrained(CausalLM, same, mesh)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    other = saved(reference, tmp_path / "b", lambda t: t.update({"lm_head.weight": head + 1}))
    with pytest.raises(dtm.Error, match="tied in the model, but not in the checkpoint"):
        dtm.load_pretrained(model, other)


@on("two_ranks")
def test_misuse_is_an_error_on_every_rank(tmp_path):
    model, mesh = small("llama"), mesh_of(tp=2)
    with pytest.raises(dtm.Error, match="tp_plan= cannot be given"):
        dtm.from_pretrained(CausalLM, tmp_path, mesh, tp_plan="auto")
    with pytest.raises(dtm.Error, match="not a class of transformers"):
        dtm.from_pretrained("gpt2", mesh)
    model = copy.deepcopy(dtm.parallelize_module(model, mesh, dtm.transformers_plan(model)))
    (tmp_path / "file").touch()
    with pytest.raises(dtm.Error if dist.get_rank() else OSError, match="Not a directory"):
        model.save_pretrained(tmp_path / "file" / "below")


@pytest.mark.variation
@pytest.mark.parametrize("name", ["llama", "qwen3"], ids=["untied", "tied"])
@on("two_ranks")
def test_a_planned_model_takes_new_tokens(name):
    reference = small(name, num_hidden_layers=1)
    model = copy.deepcopy(reference)
    dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))
    tokens = torch.tensor([[1, 2, VOCABULARY - 1]])
    model(tokens)
    # The first rank draws the new rows.
    for each, seed in (reference, 0), (model, dist.get_rank()):
        torch.manual_seed(seed)
        each.resize_token_embeddings(VOCABULARY + 6, mean_resizing=False)
    assert_holds_shards_of(model, reference)
    assert model.lm_head.weight.placements == (Shard(0),)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (name == "qwen3")
    assert_close(model(tokens + 6).logits, reference(tokens + 6).logits)
