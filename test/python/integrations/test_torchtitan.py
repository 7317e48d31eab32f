"""The models of torchtitan 0.3, unmodified, spread as their `ShardingConfig`s say."""

import collections
import copy
import functools
from unittest import mock

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

from dtensor_mlir._compat.versions import TORCH, torchtitan_version

if TORCH < (2, 12):
    pytest.skip("torchtitan 0.3 cannot be imported with this PyTorch", allow_module_level=True)
if torchtitan_version() != (0, 3):
    pytest.skip("test_torchtitan_trainer.py has the tests of 0.5", allow_module_level=True)

from torchtitan.distributed import ParallelDims, parallel_dims, utils
from torchtitan.distributed.tensor_parallel import NoParallel
from torchtitan.models import llama3
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.common.moe_sharding import set_moe_sharding_config
from torchtitan.models.llama3.sharding import set_llama3_sharding_config

import dtensor_mlir as dtm
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

WIDTH, VOCABULARY, EXPERTS = 32, 51, 4
INIT = dict.fromkeys(
    ["weight", "w1_EFD", "w2_EDF", "w3_EFD"], functools.partial(nn.init.normal_, std=0.2)
)
# torchtitan's experts always compute in bfloat16, which has 8 bits.
BFLOAT16 = 2**-6


def dims_of(dp_shard=1, tp=2, ep=1, **options):
    dims = ParallelDims(1, dp_shard, 1, tp, 1, ep, dist.get_world_size(), **options)
    with mock.patch.object(parallel_dims, "device_type", "cpu"):
        dims.build_mesh()
    return dims


def built(config):
    model = config.build()
    model.init_states()
    return model


def llama(sequence_parallel):
    rope = ComplexRoPE.Config(dim=8, max_seq_len=16, scaling="llama")
    sizes = {"n_layers": 1, "dim": WIDTH, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 45}
    config = llama3.Llama3Model.Config(
        dim=WIDTH,
        vocab_size=VOCABULARY,
        tok_embeddings=Embedding.Config(num_embeddings=VOCABULARY, embedding_dim=WIDTH),
        norm=RMSNorm.Config(normalized_shape=WIDTH),
        lm_head=Linear.Config(in_features=WIDTH, out_features=VOCABULARY),
        layers=llama3._build_llama3_layers(**sizes, rope=rope, attn_backend="flex"),
    )
    set_llama3_sharding_config(config, enable_sp=sequence_parallel)
    return built(config)


def masked_attention(*qkv, attention_masks, **options):
    """The oracle, since `flex_attention` has no backward on the CPU."""
    heads_first = (x.transpose(1, 2) for x in qkv)
    return F.scaled_dot_product_attention(*heads_first, attention_masks, **options).transpose(1, 2)


def kinds(model):
    return collections.Counter((c.phase, c.kind) for c in dtm.explain(model).collectives)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@on("two_ranks")
def test_llama_3_with_flex_attention_and_a_new_mask_each_step(sequence_parallel):
    reference = llama(sequence_parallel)
    model = dtm.parallelize_torchtitan(copy.deepcopy(reference), dims_of())
    for layer in reference.layers.values():
        layer.attention.inner_attention.forward = masked_attention
    for cut in (3, 5):
        tokens, labels = torch.randint(VOCABULARY, (2, 2, 7))
        positions = torch.stack([torch.arange(7) % cut, torch.arange(7)])
        documents = (positions == 0).cumsum(1)
        visible = (documents[:, None, :, None] == documents[:, None, None]).tril()
        with torch.compiler.set_stance("force_eager"):  # Inductor takes long to make a mask.
            mask = model.get_attention_masks(positions)
        logits = model(tokens, positions, mask)
        assert logits.placements == (Shard(2),)
        both = logits.full_tensor(), reference(tokens, positions, visible)
        actual, expected = (F.cross_entropy(each.mT, labels) for each in both)
        assert_close(actual, expected)
        (actual + expected).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad)
    report = dtm.explain(model)
    assert (report.compilations, report.fallbacks) == (1, [])
    expected = {("forward", "all_reduce"): 3, ("backward", "all_reduce"): 3}
    if sequence_parallel:
        # The backward gathers again what it saved as shards, and buckets the norms' gradients.
        expected = {
            ("forward", "reduce_scatter"): 3,
            ("forward", "all_gather"): 3,
            ("backward", "reduce_scatter"): 3,
            ("backward", "all_gather"): 6,
            ("backward", "all_reduce"): 1,
        }
    assert kinds(model) == expected, str(report)


def moe(expert_parallel, sequence_parallel):
    sizes = {"dim": WIDTH, "num_experts": EXPERTS, "top_k": 2}
    config = config_utils.make_moe_config(
        num_experts=EXPERTS,
        router=config_utils.make_router_config(**sizes, gate_param_init=INIT, route_norm=True),
        routed_experts=config_utils.make_routed_experts_config(
            **sizes, hidden_dim=16, param_init=INIT, comm_backend="standard"
        ),
        shared_experts=config_utils.make_ffn_config(
            dim=WIDTH, hidden_dim=12, w1_param_init=INIT, w2w3_param_init=INIT
        ),
    )
    layout = {"w1_EFD": spmd.S(1), "w2_EDF": spmd.S(2), "w3_EFD": spmd.S(1)}
    set_moe_sharding_config(
        config, enable_ep=expert_parallel, enable_sp=sequence_parallel, expert_param_layout=layout
    )
    return built(config)


def assert_close_in_bfloat16(actual, expected):
    assert_close(actual, expected, rtol=0, atol=BFLOAT16 * float(expected.detach().abs().max()))


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@on("two_ranks")
def test_the_moe_layer_compiles_whole(expert_parallel, sequence_parallel):
    reference = moe(expert_parallel, sequence_parallel)
    dims = dims_of(ep=2 if expert_parallel else 1)
    model = dtm.parallelize_torchtitan(copy.deepcopy(reference), dims)
    experts = model.routed_experts.inner_experts
    assert experts.w1_EFD.placements == (Shard(0 if expert_parallel else 1),)
    x = torch.randn(2, 6, WIDTH, requires_grad=True)
    layout = Shard(1) if sequence_parallel else Replicate()
    spread = dtm.redistribute(x.detach(), layout, dims.get_mesh("tp")).requires_grad_()
    result = model(spread)
    assert result.placements == (layout,)
    actual, expected = result.full_tensor(), reference(x)
    assert_close_in_bfloat16(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    for ours, theirs in zip(
        (spread, *model.parameters()), (x, *reference.parameters()), strict=True
    ):
        assert_close_in_bfloat16(ours.grad.full_tensor(), theirs.grad)
    assert_close(model.tokens_per_expert_E, reference.tokens_per_expert_E)
    assert dtm.explain(model).fallbacks == []


@on("four_ranks")
def test_the_all_to_all_dispatcher_runs_eagerly_between_regions():
    reference, dims = moe(True, True), dims_of(dp_shard=2, ep=4, spmd_backend="partial_dtensor")
    batches, replica = torch.randn(2, 2, 6, WIDTH), dims.get_mesh("fsdp")
    with mock.patch.object(utils, "_spmd_backend", "partial_dtensor"):
        model = dtm.parallelize_torchtitan(copy.deepcopy(reference), dims)
        x = dtm.redistribute(batches[replica.get_local_rank()], Shard(1), dims.get_mesh("tp"))
        actual = model(x).full_tensor()
        actual.square().sum().backward()
    expected = reference(batches.flatten(0, 1)).view_as(batches)
    expected.square().sum().backward()
    assert_close_in_bfloat16(actual, expected[replica.get_local_rank()])
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = ours.grad.full_tensor().clone()
        if ours.device_mesh.size() == 2:  # FSDP would do this.
            dist.all_reduce(gradient, group=replica.get_group())
        assert_close_in_bfloat16(gradient, theirs.grad)
    assert model.routed_experts.inner_experts.w1_EFD.to_local().shape[0] == 1
    assert dtm.explain(model.router).fallbacks == dtm.explain(model.shared_experts).fallbacks == []
    counts = model.tokens_per_expert_E.full_tensor()
    dist.all_reduce(counts, group=replica.get_group())
    assert_close(counts, reference.tokens_per_expert_E)


@pytest.mark.parametrize("local", [False, True])
@on("two_ranks")
def test_its_no_parallel_takes_the_routers_three_outputs(local):
    reference, x = moe(False, False).router, torch.randn(2, 6, WIDTH)
    style = NoParallel(input_layout=Shard(1), use_local_output=local)
    router = dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), style)
    results = router(x.chunk(2, 1)[dist.get_rank()])
    assert [isinstance(result, DTensor) for result in results] == [not local] * 3
    scores, experts, _ = (result if local else result.to_local() for result in results)
    expected = reference(x)
    # Its top-k is not sorted.
    assert_close(
        *(torch.zeros(2, 6, EXPERTS).scatter(2, e, s) for s, e in ((scores, experts), expected[:2]))
    )
    (scores.square().sum() + expected[0].square().sum()).backward()
    assert_close(router.gate.weight.grad.to_local(), reference.gate.weight.grad)


@on("two_ranks")
def test_what_cannot_be_parallelized_is_an_error():
    with pytest.raises(dtm.Error, match="a Linear has no ShardingConfig"):
        dtm.parallelize_torchtitan(nn.Linear(2, 2), mesh_of(tp=2))
    model = moe(True, True)
    with pytest.raises(dtm.Error, match="tp is 1"):
        dtm.parallelize_torchtitan(model, dims_of(dp_shard=2, tp=1))
    with pytest.raises(dtm.Error, match="already parallelized"):
        dtm.parallelize_torchtitan(dtm.parallelize_torchtitan(model, mesh_of(tp=2)), mesh_of(tp=2))
    model = moe(True, True)
    model.router.gate._sharding_config.state_shardings.clear()
    with pytest.raises(dtm.Error, match=r"'router\.gate' does not place its parameter 'weight'"):
        dtm.parallelize_torchtitan(model, mesh_of(tp=2))
    with pytest.raises(
        dtm.Error, match=r"give a Trainer\.Config that has a model_spec, not a dict"
    ):
        dtm.configure_torchtitan({})


@pytest.mark.parametrize("version", ["0.2.2", "0.4.0", "0.6.0", "0.0.0+unknown"])
def test_a_release_that_we_do_not_know_is_an_error(version):
    with mock.patch("torchtitan.__version__", version):
        for use in (
            dtm.configure_torchtitan,
            lambda model: dtm.parallelize_torchtitan(model, None),
        ):
            with pytest.raises(
                dtm.Error, match=rf"knows torchtitan 0.3 and 0.5, but this is {version[:5]}"
            ):
                use(nn.Linear(2, 2))
