"""Training steps with PyTorch's own optimizers and clipping."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

import decoders
import dtensor_mlir as dtm
from decoders import Decoder, assert_same_parameters, batches, train
from networks import LLAMA_PLAN, PLAN, SIZES, Net, assert_same_gradients, kinds, llama, mlp, planned
from ranks import DEVICE, mesh_of, on
from spreading import assert_matches

pytestmark = pytest.mark.gpu_first


@pytest.mark.also_on_double
@on("two_ranks")
def test_llama_has_the_loss_and_every_gradient_of_one_device():
    model, reference = llama(LLAMA_PLAN)
    tokens = torch.randint(51, (2, 7))
    actual, expected = (each.train()(tokens, labels=tokens).loss for each in (model, reference))
    assert_close(actual, expected)
    actual.backward()
    expected.backward()
    assert_same_gradients(model, reference)
    assert dtm.explain(model).fallbacks == []
    assert kinds(model, "forward") == kinds(model, "backward") == ["all_reduce"] * 4


@pytest.mark.also_on_double
@pytest.mark.parametrize(
    "implementation", ["grouped_mm", pytest.param("batched_mm", marks=pytest.mark.variation)]
)
@on("two_ranks")
def test_mixtral_with_sharded_experts_has_every_gradient_of_one_device(implementation):
    from transformers import MixtralConfig, MixtralForCausalLM

    # PyTorch's own grouped matmul needs rows of a multiple of 16 bytes.
    sizes = {**SIZES, "intermediate_size": 44} if implementation == "grouped_mm" else SIZES
    config = MixtralConfig(**sizes, num_local_experts=3, experts_implementation=implementation)
    whole = dtm.Leaf(wanted=Replicate(), local=True)
    plan = {"model.layers.*.mlp.experts": dtm.Boundary({"*": Shard(0)}, outputs=whole)}
    model, reference = planned(MixtralForCausalLM(config), plan)
    tokens = torch.randint(51, (2, 7))
    for each in (model, reference):
        each(tokens, labels=tokens, output_router_logits=True).loss.backward()
    assert_same_gradients(model, reference)
    assert dtm.explain(model).fallbacks == []


@on("two_ranks")
def test_clipping_sees_sharded_and_replicated_gradients():
    a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1))
    net = Net(lambda m, x: (m.a * x).sum() + 4 * m.b.sum(), a=a, b=b)
    whole = dtm.Leaf(wanted=Replicate(), local=True)
    model, _ = planned(net, dtm.Boundary({"a": Shard(0)}, outputs=whole))
    model(torch.tensor([3.0, 0.0])).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor() == 5
    assert_matches(model.a.grad, torch.tensor([0.6, 0.0]))
    assert_matches(model.b.grad, torch.tensor([0.8]))


@on("two_ranks")
def test_adamw_with_clipping_follows_one_device_on_strided_and_uneven_shards():
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        reference = Decoder()
        model = decoders.planned(reference, mesh_of(tp=2))
        actual, expected = (
            train(each, torch.optim.AdamW(each.parameters(), **options), batches(5))
            for each in (model, reference)
        )
        assert_close(actual, expected)
        assert_same_parameters(model, reference)
        assert dtm.explain(model).compilations == 1


@on("four_ranks")
def test_clipping_with_experts_on_a_mesh_of_their_own():
    experts = Net(lambda m, x: torch.einsum("bi,eio->bo", x, m.weights).tanh())
    experts.weights = nn.Parameter(torch.randn(3, 4, 4))
    reference = nn.Sequential(mlp(), experts)
    model, whole = copy.deepcopy(reference), dtm.Leaf(wanted=Replicate(), local=True)
    # Three experts leave the last rank an empty shard.
    dtm.parallelize_module(model[1], mesh_of(ep=4), dtm.Boundary({"*": Shard(0)}, outputs=whole))
    dtm.parallelize_module(model[0], mesh_of(dp=2, tp=2)["tp"], PLAN)
    x = torch.randn(3, 4)
    for order in (2, 1, math.inf):
        for each in (model, reference):
            each.zero_grad()
            each(x).square().sum().backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1, order)
        assert expected > 0.1
        assert_close(dtm.clip_grad_norm_(model.parameters(), 0.1, order), expected)
        assert_same_gradients(model, reference)
    model[1].weights.grad.to_local().fill_(math.nan if dist.get_rank() == 1 else 0)
    with pytest.raises(dtm.Error, match="is nan"):
        dtm.clip_grad_norm_(model.parameters(), 1, math.inf, error_if_nonfinite=True)
    with pytest.raises(dtm.Error, match="must be positive"):
        dtm.clip_grad_norm_(model.parameters(), 1, 0)


@pytest.mark.parametrize("where", ["eager", "compiled", "compiled under loss_parallel"])
@on("two_ranks")
def test_a_loss_over_sharded_logits_never_gathers_them(where):
    reference = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 101))
    model, _ = planned(reference, {"1": decoders.SHARDED_HEAD["head"]})
    x, labels = torch.randn(2, 3, 4), torch.tensor([[0, 100, -100], [50, 51, 7]])

    def loss(model, x, labels):
        return F.cross_entropy(model(x).flatten(0, 1), labels.flatten())

    step = loss if where == "eager" else dtm.compile(loss)
    with CommDebugMode() as eager, contextlib.ExitStack() as stack:
        if where != "compiled":
            stack.enter_context(loss_parallel())
        actual = step(model, x, labels)
        actual.backward()
    expected = loss(reference, x, labels)
    expected.backward()
    assert_matches(actual.detach(), expected.detach())
    assert_same_gradients(model, reference)
    assert {str(op) for op in eager.get_comm_counts() if "functional" in str(op)} == {
        "c10d_functional.all_reduce"
    }
    collectives = dtm.explain(model if where == "eager" else step).collectives
    assert {c.kind for c in collectives} == {"all_reduce"}
    assert max(c.bytes for c in collectives) == x.nbytes


@on("two_ranks")
def test_a_model_built_on_meta_is_initialized_or_loaded_afterwards():
    reference, tokens = Decoder(), batches(1)[0]
    reference.head.weight = reference.embedding.weight
    with torch.device("meta"):
        empty = Decoder()
    empty.head.weight = empty.embedding.weight
    model = decoders.planned(empty, mesh_of(tp=2))
    with pytest.raises(dtm.Error, match="meta"):
        model(tokens)
    model.to_empty(device=DEVICE)
    assert model.head.weight is model.embedding.weight

    full = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, reference.state_dict(), options=full)
    assert_same_parameters(model, reference)
    assert_close(model(tokens), reference(tokens))

    for each in (model, reference):
        torch.manual_seed(1)
        with dtm.single_device_rng() if each is model else contextlib.nullcontext():
            each.apply(lambda module: getattr(module, "reset_parameters", list)())
            nn.init.trunc_normal_(each.layers[0].up.weight, a=-1, b=1)
            each.embedding.weight.data[7].zero_()
            nn.init.uniform_(each.layers[0].qkv.weight.detach()[5:20][:, 3])
            for gain, part in enumerate(each.layers[0].out.weight.data.chunk(3, 1)):
                nn.init.normal_(part, gain)
    assert_close(get_model_state_dict(model, options=full), reference.state_dict(), rtol=0, atol=0)
    with dtm.single_device_rng(), pytest.raises(dtm.Error, match="reads a sharded tensor"):
        torch.bernoulli(model.head.weight.detach())
    assert_close(model(tokens), reference(tokens))
    assert dtm.explain(model).compilations == 1


@on("two_ranks")
def test_a_state_dict_has_one_devices_keys_and_loads_into_a_model_on_meta():
    reference, mesh, tokens = Decoder(), mesh_of(tp=2), batches(1)[0]
    state = decoders.planned(reference, mesh).state_dict()
    assert_close({key: value.full_tensor() for key, value in state.items()}, reference.state_dict())
    with torch.device("meta"):
        empty = Decoder()
    assigned, broadcast = (decoders.planned(empty, mesh) for _ in range(2))
    assigned.load_state_dict(state, assign=True)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    whole = reference.state_dict() if dist.get_rank() == 0 else {}
    set_model_state_dict(broadcast, whole, options=options)
    for model in (assigned, broadcast):
        assert_same_parameters(model, reference)
        assert_close(model(tokens), reference(tokens))


@on("two_ranks")
def test_dropout_keeps_replicas_equal_while_ranks_have_their_own_seeds():
    reference = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), mlp(), nn.LayerNorm(4))
    reference[2][1] = nn.Dropout()
    plan, x = {f"2.{key}": style for key, style in PLAN.items()}, torch.randn(6, 4)
    model, _ = planned(reference, plan)
    # With no plan it is the dense model, on our own stream of random numbers.
    dense, _ = planned(reference, None)
    for each in (model, dense):
        torch.manual_seed(dist.get_rank())
        each(x).sin().sum().backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        assert_matches(ours.grad, theirs.grad.to_local())
    replicas = [None, None]
    dist.all_gather_object(replicas, model[0].weight.grad.to_local())
    assert torch.equal(*replicas) and replicas[0].any()
