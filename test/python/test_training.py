"""Training steps with PyTorch's own optimizers and clipping."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import on
from spreading import assert_matches
from test_backward import PLAN, Net, assert_same_gradients, kinds, mlp, planned
from test_models import LLAMA_PLAN, SIZES, llama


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


@on("two_ranks")
def test_mixtral_with_sharded_experts_has_every_gradient_of_one_device():
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**SIZES, num_local_experts=3, experts_implementation="batched_mm")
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


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@on("two_ranks")
def test_adamw_with_clipping_follows_one_device(options):
    model, reference = planned(mlp(), PLAN)
    batches, losses = torch.randn(10, 6, 4), {model: [], reference: []}
    for each, history in losses.items():
        optimizer = torch.optim.AdamW(each.parameters(), lr=0.02, **options)
        for x in batches:
            loss = (each(x) - x.flip(1)).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.25)
            optimizer.step()
            optimizer.zero_grad()
            history.append(loss.detach())
    assert_close(losses[model], losses[reference])
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(ours.detach(), theirs.detach())
    assert dtm.explain(model).compilations == 1
