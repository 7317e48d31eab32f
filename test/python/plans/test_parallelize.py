"""What a caller sees of a planned model: its parameters, its state and its region's edge."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from boundaries import kinds, planned, shard_of
from ranks import mesh_of, on

PLAN = {"0": dtm.ColwiseParallel(), "2": dtm.RowwiseParallel()}


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 4), nn.LayerNorm(4))


@on("two_ranks")
def test_parameters_and_buffers_start_from_the_source_rank():
    def build(seed):
        torch.manual_seed(seed)
        model = mlp()
        model.register_buffer("noise", torch.randn(3))
        model[0].bias.requires_grad_(False)
        return model

    model = dtm.parallelize_module(build(dist.get_rank()), mesh_of(tp=2), PLAN, src_data_rank=1)
    placements = [parameter.placements for parameter in model.parameters()]
    assert placements == [(Shard(0),), (Shard(0),), (Shard(1),), *[(Replicate(),)] * 3]
    for actual, expected in zip(model.parameters(), build(1).parameters(), strict=True):
        assert isinstance(actual, nn.Parameter)
        assert actual.requires_grad == expected.requires_grad
        assert_close(actual.full_tensor(), expected)
    assert_close(model.noise, build(1).noise)


@pytest.mark.parametrize("first", ["parent", "child"])
@on("two_ranks")
def test_plans_merge_in_any_order_and_ties_survive(first):
    model = nn.Sequential(mlp(), nn.Linear(4, 5))
    model[1].weight = model[0][0].weight
    reference = copy.deepcopy(model)
    steps = [(model, {"0.2": PLAN["2"]}), (model[0], {"0": PLAN["0"]})]
    steps.append((model[1], dtm.ColwiseParallel(output_layouts=Replicate())))
    for module, plan in steps if first == "parent" else reversed(steps):
        dtm.parallelize_module(module, mesh_of(tp=2), plan)
    assert model[1].weight is model[0][0].weight
    assert [model[0][i].weight.placements for i in (0, 2)] == [(Shard(0),), (Shard(1),)]
    x = torch.randn(3, 4)
    assert_close(model(x), reference(x))
    assert kinds(model) == ["all_reduce", "all_gather"]


@on("two_ranks")
def test_submodules_can_be_called_one_by_one():
    model, reference = planned(mlp(), PLAN)
    x = actual = torch.randn(3, 4)
    for layer in model:
        actual = layer(actual)
    assert_close(actual, reference(x))
    assert (kinds(model[0]), kinds(model[2])) == ([], ["all_reduce"])
    assert list(inspect.signature(model[0].forward).parameters) == ["input"]


@on("two_ranks")
def test_a_local_result_that_is_passed_back_brings_its_layout():
    leaves_partial = dtm.RowwiseParallel(output_layouts=Partial())
    model, reference = planned(mlp(), {**PLAN, "2": leaves_partial})
    x = torch.randn(3, 4)
    terms = model[2](model[0](x))
    expected = reference[3](reference[2](reference[0](x)))
    assert_close(model[3](terms), expected)
    with torch.no_grad():
        terms = model[2](model[0](x))
        dist.all_reduce(terms)
        assert_close(model[3](terms), expected)


@on("two_ranks")
def test_parameters_are_read_anew_without_compiling_again():
    model, reference = planned(mlp(), PLAN)
    x = torch.randn(3, 4)
    model(x)
    for each in (model, reference):
        each[0].weight.data.mul_(2)
        each[2].weight = nn.Parameter(each[2].weight.detach() * 3)
        each.load_state_dict({"3.bias": each[3].bias.detach() + 1}, strict=False)
    assert_close(model(x), reference(x))
    assert dtm.explain(model).compilations == 1
    assert_close(model.double()(x.double()), reference.double()(x.double()))
    assert_close(copy.deepcopy(model)(x.double()), reference(x.double()))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.factor = nn.Linear(4, 4), 2

    def forward(self, x, shift=0.0):
        return self.linear(x) * self.factor + shift + self.training


@on("two_ranks")
def test_a_call_sees_changed_modes_arguments_attributes_and_hooks():
    model, reference = planned(
        Scaled(), {"linear": dtm.ColwiseParallel(output_layouts=Replicate())}
    )
    x = torch.randn(3, 4)
    changes = [
        lambda m: None,
        lambda m: m.eval(),
        lambda m: setattr(m, "factor", 5),
        lambda m: m.linear.register_forward_hook(lambda _, args, out: -out),
        lambda m: setattr(m, "linear", nn.Tanh()),
    ]
    for count, change in enumerate(changes, 1):
        change(model), change(reference)
        assert_close([model(x), model(x)], [reference(x)] * 2)
        assert dtm.explain(model).compilations == count
    assert_close(model(x, shift=1.0), reference(x, shift=1.0))
    assert_close(model(x[:2]), reference(x[:2]))


@pytest.mark.no_gpu
@on("two_ranks")
def test_autocast_and_inference_mode():
    model, reference = planned(nn.Linear(4, 6), dtm.ColwiseParallel(output_layouts=Replicate()))
    x = torch.randn(3, 4)
    with torch.inference_mode():
        assert_close(model(x + 0), reference(x))
    with torch.autocast("cpu"):
        assert_close(model(x), reference(x))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.register_buffer("total", torch.zeros(6))
        self.loss = None

    def forward(self, x):
        y = self.norm(self.linear(x.mul_(2)))
        self.total = self.total + y[0].detach()
        self.loss = y.square().mean()
        return x


@on("two_ranks")
def test_written_inputs_buffers_and_attributes_are_written_back_each_call():
    plan = {"linear": dtm.ColwiseParallel(output_layouts=Replicate())}
    model, reference = planned(Stateful(), plan)
    for _ in range(3):
        x = torch.randn(4, 5).T
        y = x.clone()
        with torch.no_grad():
            assert model(x) is x
            reference(y)
        assert_close(x, y)
        assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
        assert_close(model.loss, reference.loss)
    assert dtm.explain(model).compilations == 1


@on("two_ranks")
def test_ranks_that_disagree_all_raise_and_can_go_on():
    model, reference = planned(mlp(), PLAN)
    rank, x = dist.get_rank(), torch.randn(3, 4)
    with pytest.raises(dtm.Error, match=r"'input'.*ranks 0 and 1 hold different values"):
        model(x + rank)
    with pytest.raises(dtm.Error, match=r"'input' is .*\(2, 4\).* rank 0, but .*\(3, 4\)"):
        model(x[: 2 + rank])
    with pytest.raises(RuntimeError, match="rank 1 failed.*dtype" if rank == 0 else "dtype"):
        model(x.double() if rank else x)
    with pytest.raises(dtm.Error, match=r"shapes \[\(3, 2\), \(3, 3\)\] are not the "):
        model[2](x[:, : 2 + rank])
    assert_close(model(x), reference(x))


@on("two_ranks")
def test_strict_compares_replicas_in_every_call():
    model, _ = planned(mlp(), PLAN, strict=True)
    x = torch.randn(3, 4)
    model(x)
    with pytest.raises(dtm.Error, match="different values"):
        model(x + dist.get_rank())


@on("two_ranks")
def test_a_shard_is_one_in_all_its_uses_and_has_one_declaration():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.LayerNorm(4), nn.Linear(4, 4)

        def forward(self, x):
            return x.mean(1, keepdim=True) * x + self.a(x) + self.b(x)

    x = torch.randn(2, 5, 4)
    model, reference = planned(Two(), {"a": dtm.SequenceParallel(use_local_output=True)})
    assert_close(model(shard_of(x, 1)), shard_of(reference(x), 1))
    model, _ = planned(Two(), {"a": dtm.SequenceParallel(), "b": dtm.ColwiseParallel()})
    with pytest.raises(dtm.Error, match=r"'x' is declared \[shard\(1\)\].*but \[replicate\]"):
        model(shard_of(x, 1))


@on("two_ranks")
def test_an_unfinished_collective_is_waited_for():
    model, reference = planned(mlp(), PLAN)
    x = torch.randn(4, 4)
    sharded = DTensor.from_local(shard_of(x, 0), mesh_of(tp=2), [Shard(0)])
    for _ in range(2):
        pending = sharded.redistribute(placements=[Replicate()], async_op=True)
        assert_close(model(pending.to_local()), reference(x))
        assert_close(model(sharded), reference(x))


@on("four_ranks")
def test_code_above_a_module_on_another_mesh_runs_eagerly():
    mesh = mesh_of(dp=2, tp=2)
    model = nn.Sequential(mlp(), nn.Tanh(), mlp())
    reference, x = copy.deepcopy(model), torch.randn(3, 4)
    dtm.parallelize_module(model[2], mesh["dp"], PLAN)
    dtm.parallelize_module(model, mesh["tp"], {f"0.{key}": style for key, style in PLAN.items()})
    assert_close(model(x), reference(x))
    assert [dtm.explain(model[i]).collectives[0].axes for i in (0, 2)] == [["tp"], ["dp"]]


@on("two_ranks")
def test_a_shard_that_is_kept_in_an_attribute_comes_back_as_one():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.state = nn.Linear(4, 5), torch.zeros(5)

        def forward(self, x):
            self.state = (self.state + self.linear(x)).tanh().detach()
            return self.state

    model, reference = planned(Recurrent(), {"linear": dtm.ColwiseParallel()})
    for x in torch.randn(3, 4):
        assert_close(model(x), shard_of(reference(x), 0))


@on("two_ranks")
def test_a_counter_in_forward_stays_right_and_gets_a_warning():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * min(self.calls, 2)

    model, reference = planned(Counting(4, 4), None)
    x = torch.randn(4)
    with pytest.warns(dtm.PlanWarning, match="changes .calls. in every call"):
        assert_close([model(x) for _ in range(9)], [reference(x) for _ in range(9)])


@on("two_ranks")
def test_a_cuda_mesh_needs_a_gpu():
    mesh = DeviceMesh("cuda", [0, 1], _init_backend=False)
    with pytest.raises(dtm.Error, match="the mesh is on 'cuda', but PyTorch finds no GPU"):
        dtm.parallelize_module(mlp(), mesh, PLAN)


@on("two_ranks")
def test_an_outer_torch_compile_calls_the_region_as_it_is():
    model, reference = planned(mlp(), PLAN)
    x = torch.randn(3, 4)
    assert_close(torch.compile(lambda x: model(x + 1), backend="eager")(x), reference(x + 1))
