"""Weights that are computed from other parameters, against the same module on one device."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import dtensor_mlir as dtm
from networks import PLAN, mlp
from ranks import mesh_of, on


def pruned_twice(layer):
    prune.random_unstructured(layer, "weight", 0.3)
    prune.ln_structured(layer, "weight", 1, n=2, dim=0)


def pruned_globally(layer):
    prune.global_unstructured([(layer, "weight")], prune.L1Unstructured, amount=0.4)


unparametrize = functools.partial(parametrize.remove_parametrizations, tensor_name="weight")
unprune = functools.partial(prune.remove, name="weight")
# How each is applied, and how it is removed.
KINDS = {
    "weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "parametrized weight_norm": (parametrizations.weight_norm, unparametrize),
    "parametrized spectral_norm": (parametrizations.spectral_norm, unparametrize),
    "pruning": (pruned_twice, unprune),
    "global pruning": (pruned_globally, unprune),
}


def whole(tensors):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in tensors.items()}


def apply(kind, layers, seed):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for layer in layers:
            KINDS[kind][0](layer)


def train(model):
    x, optimizer = torch.arange(12.0).view(3, 4).cos(), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (y := model(x)).sin().sum().backward()
        optimizer.step()
    return y, whole(model.state_dict())


def twins(kind, is_early, make, plan, layers):
    models = []
    for is_planned in True, False:
        torch.manual_seed(0)
        models.append(model := make())
        if is_planned and not is_early:
            dtm.parallelize_module(model, mesh_of(tp=2), plan)
        # Each rank draws other numbers, and the first rank's count.
        apply(kind, layers(model), seed=is_planned * dist.get_rank())
        if is_planned and is_early:
            dtm.parallelize_module(model, mesh_of(tp=2), plan, strict=True)
    return models


@pytest.mark.parametrize("is_early", [True, False], ids=["before planning", "after planning"])
@pytest.mark.parametrize("kind", KINDS)
@on("two_ranks")
def test_it_trains_sharded_and_can_be_removed(kind, is_early):
    model, reference = twins(kind, is_early, mlp, PLAN, lambda m: m[::2])
    assert_close(train(model), train(reference))
    for layer, placement in (model[0], Shard(0)), (model[2], Shard(1)):
        assert max(layer.parameters(), key=torch.numel).placements == (placement,)
    for layer in *model[::2], *reference[::2]:
        KINDS[kind][1](layer)
    assert [model[0].weight.placements, model[2].weight.placements] == [(Shard(0),), (Shard(1),)]
    assert_close(whole(model.state_dict()), reference.state_dict())


@pytest.mark.parametrize("kind", ["spectral_norm", "pruning"])
@on("two_ranks")
def test_the_hook_of_the_outermost_module_runs_outside_compiled_code(kind):
    style = dtm.ColwiseParallel(output_layouts=Replicate())
    model, reference = twins(kind, True, lambda: nn.Linear(4, 5), style, lambda m: [m])
    assert_close(train(model), train(reference))
