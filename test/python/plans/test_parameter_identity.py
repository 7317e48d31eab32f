"""Modules and optimizers that held a parameter hold its DTensor after planning."""

import collections
import copy
import functools
import gc
import io
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._ranks import parameters
from networks import PLAN, Net, assert_same_gradients, mlp
from ranks import mesh_of, on


def normed():
    return nn.Sequential(*mlp(), nn.LayerNorm(4))


def twins(make=normed):
    reference = make()
    return copy.deepcopy(reference), reference


def plan(model, entries=PLAN, **options):
    return dtm.parallelize_module(model, mesh_of(tp=2), entries, **options)


def backward(model):
    model(torch.arange(12.0).view(3, 4).cos()).sin().sum().backward()


def assert_same_values(model, reference):
    assert_close([each.full_tensor() for each in model.parameters()], [*reference.parameters()])


@on("two_ranks")
def test_modules_get_the_dtensor_in_their_attributes_and_containers():
    model, outside = normed(), nn.Linear(4, 5)
    outside.weight, model[0].weight.no_decay = model[0].weight, True
    model.listed, model.nested = [model[0].weight], (1, {"a": (model[0].weight,)})
    outside.keyed = collections.OrderedDict([("first", 0), (model[0].weight, 1), ("last", 2)])
    plan(model)
    weight = model[0].weight
    found = outside.weight, model.listed[0], model.nested[1]["a"][0], list(outside.keyed)[1]
    assert [each is weight for each in found] == [True] * 4
    assert (weight.placements, weight.no_decay, outside.keyed[weight]) == ((Shard(0),), True, 1)


@on("two_ranks")
def test_parameters_that_only_modules_hold_are_freed_without_a_search():
    model = normed()
    model[3].bias = model[3].weight
    old = [StorageWeakRef(each.untyped_storage()) for each in model[0].parameters()]
    with mock.patch.object(gc, "get_objects") as search:
        plan(model)
    search.assert_not_called()
    assert all(each.expired() for each in old)


@on("two_ranks")
def test_any_other_holder_acts_on_the_dtensor():
    model, reference = twins()
    listed, scale, loss = [*model.parameters()], model[0].weight.mul, (model[2].bias + 1).sum()
    with mock.patch.object(gc, "get_objects", wraps=gc.get_objects) as search:
        plan(model)
    search.assert_called_once()
    for each, held in (model, listed), (reference, reference.parameters()):
        backward(each)
        torch.optim.Adam(held, 0.1).step()
    assert_same_values(model, reference)
    assert_close(scale(2).full_tensor(), reference[0].weight * 2)
    with pytest.raises(dtm.Error, match="ParameterFromBeforePlanning"):
        dtm.compile(torch.neg)(listed[0])
    listed[0].requires_grad, listed[0].note = False, "frozen"
    assert (model[0].weight.requires_grad, model[0].weight.note) == (False, "frozen")
    assert listed[0].placements == copy.deepcopy(listed)[0].placements == (Shard(0),)
    assert nn.ParameterList(listed)[0] is model[0].weight
    with pytest.raises(dtm.Error, match=r"identity.py.*'2.bias' as it was before"):
        loss.backward()


@pytest.mark.parametrize("table", [dict, weakref.WeakKeyDictionary])
@on("two_ranks")
def test_dicts_and_sets_that_are_keyed_by_the_old_parameters_find_the_new(table):
    model = normed()
    names = table({each: name for name, each in model.named_parameters()})
    no_decay = {model[0].bias}
    plan(model).double()
    assert all(names[each] == name for name, each in model.named_parameters())
    assert [each in no_decay for each in model[0].parameters()] == [False, True]
    assert no_decay <= set(model.parameters())
    torch.save(model[0].bias, file := io.BytesIO())
    copies = (
        copy.deepcopy(model)[0].bias,
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    )
    assert not no_decay.intersection(copies)


@on("two_ranks")
def test_a_parameter_that_the_forward_holds_in_a_closure():
    def make():
        gain = nn.Parameter(torch.linspace(1, 2, 4))
        return Net(lambda m, x: m.inner(x) * gain, inner=mlp(), gain=gain)

    model, reference = make(), make()
    model.load_state_dict(reference.state_dict())
    plan(model, {f"inner.{key}": style for key, style in PLAN.items()})
    backward(model), backward(reference)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@on("two_ranks")
def test_a_sparse_buffer_gets_the_source_ranks_entries(layout):
    model, dense = normed(), torch.eye(3) + dist.get_rank()
    model.register_buffer("graph", held := dense.to_sparse(layout=layout))
    plan(model)
    assert model.graph is held and held.layout == layout
    assert_close(held.to_dense(), torch.eye(3))


@pytest.mark.parametrize("style", [dtm.NoParallel, dtm.ColwiseParallel])
@on("two_ranks")
def test_a_tied_module_outside_the_plan_still_runs_and_trains(style):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    model, reference = twins(make)
    options = {"output_layouts": Replicate()} if style is dtm.ColwiseParallel else {}
    plan(model[0], style(use_local_output=True, **options))
    backward(model), backward(reference)
    assert model[2].weight is model[0].weight
    assert_close(model[0].weight.grad.full_tensor(), reference[0].weight.grad)
    assert_close(model[2].bias.grad, reference[2].bias.grad)


@on("two_ranks")
def test_a_set_on_a_module_and_an_expanded_buffer():
    model = normed()
    model.no_decay = {model[0].bias}
    model.register_buffer("positions", torch.arange(4).expand(2, -1))
    plan(model)
    assert model[0].bias in model.no_decay
    assert model.positions.tolist() == [[0, 1, 2, 3]] * 2


@on("two_ranks")
def test_an_optimizer_loads_the_state_of_one_device():
    model, reference = twins()
    theirs = torch.optim.Adam(reference.parameters())
    backward(reference), theirs.step(), theirs.zero_grad()
    model.load_state_dict(reference.state_dict())
    ours = torch.optim.Adam(plan(model).parameters())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    backward(model), ours.step(), backward(reference), theirs.step()
    assert_same_values(model, reference)


@on("four_ranks")
def test_a_model_on_two_meshes_of_one_shape_loads_its_own_state():
    mesh, model = mesh_of(dp=2, tp=2), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for layer, axis in zip(model, ("tp", "dp"), strict=True):
        dtm.parallelize_module(layer, mesh[axis], dtm.ColwiseParallel())
    torch.save(model.state_dict(), file := io.BytesIO())
    for state in model.state_dict(), torch.load(io.BytesIO(file.getvalue())):
        assert not model.load_state_dict(state).missing_keys


OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "foreach": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "nadam": torch.optim.NAdam,
}


@pytest.mark.parametrize(("kind", "steps"), [("adamw", 0), *((kind, 2) for kind in OPTIMIZERS)])
@on("two_ranks")
def test_an_earlier_optimizer_goes_on_with_its_state_and_the_gradients(kind, steps):
    model, reference = twins()
    for each in model, reference:
        optimizer = OPTIMIZERS[kind](each.parameters())
        for step in range(steps + 2):
            if step == steps and each is model:
                # The first plan leaves a layer out, so that the second places it again.
                plan(plan(model, {"0": PLAN["0"]}), {"2": PLAN["2"]})
            backward(each)  # The gradients add up.
            optimizer.step()
    assert_same_values(model, reference)
    assert_same_gradients(model, reference)


@on("two_ranks")
def test_hooks_and_attributes_outlast_planning_and_conversions():
    model, reference = twins()
    mask, seen = torch.rand(5, 4) > 0.5, []
    for each in model, reference:
        each[0].weight.register_hook(lambda grad: grad * mask)
        each[0].bias.register_hook(lambda grad: torch.arange(5.0))
        each[3].bias.register_hook(torch.zeros_like)
        each[2].weight.register_post_accumulate_grad_hook(seen.append)
        removed = each[2].weight.register_hook(torch.neg)
        each[2].weight.group = "slow"
        if each is model:
            plan(model)
        backward(each)
        removed.remove()
        each.double().float()
        backward(each)
    assert_same_gradients(model, reference)
    assert [id(each) for each in seen] == [id(m[2].weight) for m in (model,) * 2 + (reference,) * 2]
    assert model[2].weight.group == copy.deepcopy(model)[2].weight.group == "slow"


@on("two_ranks")
def test_a_model_on_meta_keeps_its_optimizer_hooks_and_lists():
    def make():
        net = Net(
            lambda m, x: m.inner(x) * m.listed[0], inner=mlp(), gain=nn.Parameter(torch.rand(4))
        )
        net.listed = [net.gain]
        net.inner[0].bias.register_hook(lambda grad: grad * 3)
        return net, torch.optim.SGD(net.parameters(), 0.1)

    with torch.device("meta"):
        model, optimizer = make()
    reference, theirs = make()
    plan(model, {f"inner.{key}": style for key, style in PLAN.items()})
    model.to_empty(device=mesh_of(tp=2).device_type).load_state_dict(reference.state_dict())
    for _ in range(2):
        backward(model), backward(reference), optimizer.step(), theirs.step()
    assert_same_values(model, reference)


@pytest.mark.parametrize("when", ["one plan", "two plans", "only one planned", "tied afterwards"])
@on("two_ranks")
def test_parameters_with_the_same_memory_go_on_sharing_it(when):
    model, reference = twins(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    if when == "tied afterwards":
        plan(model)
    for each in model, reference:
        each[2].weight.data = each[0].weight.data
    if when == "one plan":
        plan(model)
    elif when != "tied afterwards":
        plan(model[0], dtm.ColwiseParallel(output_layouts=Replicate()))
    if when == "two plans":
        plan(model[2], dtm.RowwiseParallel(input_layouts=Replicate()))
    for each in model, reference:
        backward(each)
        torch.optim.SGD(each.parameters(), 0.1).step()
    for layer in 0, 2:
        assert_close(model[layer].weight.full_tensor(), reference[layer].weight)


@on("two_ranks")
def test_a_hooked_parameter_that_the_forward_takes_from_a_list():
    def make():
        gain = nn.Parameter(torch.linspace(1, 2, 4))
        return Net(
            lambda m, x: m.inner(x) * m.listed[0] + m.gain, inner=mlp(), gain=gain, listed=[gain]
        )

    model, reference = twins(make)
    for each in model, reference:
        each.gain.register_hook(torch.square)
    plan(model, {f"inner.{key}": style for key, style in PLAN.items()}, strict=True)
    for each in model, reference, model, reference:
        backward(each)
    assert_same_gradients(model, reference)


@on("two_ranks")
def test_an_idle_program_lets_go_of_a_parameter_that_is_replaced():
    model = plan(mlp())
    for replace in (
        lambda: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
        lambda: setattr(model[0].weight, "data", model[0].weight.data * 2),
        model.double,
    ):
        for _ in range(8):  # Enough for the guards to take a snapshot.
            backward(model)
        old = StorageWeakRef(model[0].weight.to_local().untyped_storage())
        replace()
        gc.collect()
        assert old.expired()


def with_factored_state(model):
    optimizer = torch.optim.Adafactor(model.parameters())
    backward(model)
    optimizer.step()
    return optimizer


def with_state_on_one_rank(model):
    return torch.optim.Adagrad(model.parameters()) if dist.get_rank() else None


def with_a_transposed_tie(model):
    model[2].weight = nn.Parameter(model[0].weight.detach().T)


def with_a_hooked_node(model):
    node = torch.autograd.graph.get_gradient_edge(model[2].bias).node
    node.register_hook(print)
    return node


def out_of_memory_at_the_last_parameter(model):
    distribute, count = parameters._distribute, iter(range(len([*model.parameters()]), 0, -1))

    def failing(*args):
        if next(count) == 1:
            raise torch.OutOfMemoryError("no memory")
        return distribute(*args)

    mock.patch.object(parameters, "_distribute", failing).start()


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (with_factored_state, "Adafactor already has the state 'row_var' for '0.weight'"),
        (with_state_on_one_rank, "ranks differ in which parameters have gradients or optimizer"),
        (with_a_transposed_tie, "'0.weight' and '2.weight' are different views"),
        (with_a_hooked_node, "autograd node of '2.bias' has hooks"),
        (out_of_memory_at_the_last_parameter, "no memory"),
    ],
)
@on("two_ranks")
def test_a_failure_leaves_the_model_as_it_was(prepare, message):
    torch.manual_seed(dist.get_rank())
    model = normed()
    model.register_buffer("noise", torch.randn(3))
    kept = prepare(model)
    before, ids = copy.deepcopy(model.state_dict()), [*map(id, model.parameters())]
    try:
        with pytest.raises(RuntimeError, match=message):
            plan(model)
    finally:
        mock.patch.stopall()
    assert [*map(id, model.parameters())] == ids
    assert not any(isinstance(each, DTensor) for each in model.parameters())
    assert not any("forward" in vars(each) for each in model.modules())
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    del kept


@on("two_ranks")
def test_a_copy_of_a_planned_model_is_independent_and_can_be_planned_further():
    model, reference = twins()
    other = plan(copy.deepcopy(plan(model, {"0": PLAN["0"]})), {"2": PLAN["2"]})
    assert [each[2].weight.placements for each in (model, other)] == [(Replicate(),), (Shard(1),)]
    backward(other), backward(reference)
    assert_same_gradients(other, reference)
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("built", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("planned", [torch.no_grad, torch.inference_mode])
@on("two_ranks")
def test_frozen_parameters_in_and_out_of_inference_mode(built, planned):
    with built():
        model, reference = twins(lambda: normed().requires_grad_(False))
    model.held, x = list(model.parameters()), torch.randn(3, 4)
    with planned():
        plan(plan(model, {"0": PLAN["0"]}), {"2": PLAN["2"]})
        assert_close(model(x), reference(x))
    assert model.held[0] is model[0].weight
