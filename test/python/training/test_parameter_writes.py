"""Code that changes a planned model's parameters by hand, against the same code on one device."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._core.torch_internals import StridedShard
from networks import PLAN, assert_same_gradients, mlp, planned
from ranks import mesh_of, on

WRITES = """
w.data = w.data * 2
w.data *= 3
w.data = torch.randn(w.shape)
old = w.data; w.data = w.data + 1; w.data = old
w.data[1] = 7
w.data[1:3, 1:] = torch.randn(2, w.shape[1] - 1)
w.data[:, 2] += 1
w.data[2] *= 2
w.data[0] = w.data[3]
w.data[[0, 3]] = 0.5
w.data[w.data > 1] = -1
w.data[torch.tensor([1, 2]), 3] = torch.tensor([4.0, 5.0])
w.data[3].zero_()
w.data[1:][1][2:].add_(3)
w.data.T[1].fill_(2)
nn.init.constant_(w[2], 9)
nn.init.constant_(w[:, 1], 8)
torch.narrow(w.data, 1, 1, 2).neg_()
torch.select(w.data, 0, 1).neg_()
torch.add(w.data[0], 1, out=w.data[1])
torch._foreach_mul_(w.data.chunk(2), 2.0)
row = w.data[0]; w.data.add_(1); row.mul_(2); assert_close(whole(row), whole(w)[0])
row = w.data[0]; w.data.add_(1); assert_close(whole(row), whole(w)[0])
row = w.data[0]; w.data[0, 1] = 5; w.data[1] = row[1:2].expand(w.shape[1]) + row
rows = w.data[0].expand(2, -1); w.data.neg_(); assert_close(whole(rows * 1)[1], whole(w)[0])
with torch.no_grad(): w[3] = 1
copy.deepcopy(w.data[0]).zero_()
w.data[0].clone().zero_()
""".strip().splitlines()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_writes(ours, theirs, writes):
    for write in writes:
        for parameter in ours, theirs:
            torch.manual_seed(1)
            exec(write, {**globals(), "w": parameter, "nn": nn})
        assert_close(whole(ours), theirs, msg=lambda text, write=write: f"{write}: {text}")


@on("two_ranks")
def test_assignments_and_writes_through_an_index_reach_the_shards():
    model, reference = planned(nn.Sequential(*mlp(), nn.Linear(4, 4)), PLAN)
    x = torch.randn(3, 4)
    for layer in 0, 2, 3:
        for _ in range(3):  # From here on, calls take the fast path.
            assert_close(model(x), reference(x))
        placements = model[layer].weight.placements
        assert_same_writes(model[layer].weight, reference[layer].weight, WRITES)
        assert model[layer].weight.placements == placements
    assert_close(model(x), reference(x))
    assert dtm.explain(model).compilations == 1


@on("two_ranks")
def test_a_view_is_gathered_again_only_after_a_write():
    model, reference = planned(mlp(), PLAN)
    rows = [each[0].weight.detach()[3] for each in (model, reference)]
    with mock.patch.object(dist, "all_reduce") as gather:
        assert_close(whole(rows[0] * 2), rows[1] * 2)
    gather.assert_not_called()
    for each in model, reference:
        each(torch.ones(3, 4)).sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_close(whole(dtm.compile(torch.neg)(rows[0])), -rows[1])
    assert_close(rows[0].to_local(), rows[1])
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            row = (tensor := model[0].weight * 1)[3]
            assert_close(whole(row), rows[1])
            tensor.to_local().add_(1)
            with pytest.raises(dtm.Error, match=r"writes.py.*take the view again"):
                row.sum()


@on("two_ranks")
def test_data_of_another_dtype_or_shape():
    model, reference = planned(mlp().bfloat16(), PLAN)
    x, wider = torch.randn(3, 4), [torch.randn(shape) for shape in [(7, 4), (7,), (4, 7)]]
    model(x.bfloat16())
    for each in model, reference:
        for parameter in each.parameters():
            parameter.data = parameter.data.float()
        each(x).sum().backward()
    assert_same_gradients(model, reference)
    for each in model, reference:
        for parameter, data in zip(each.parameters(), wider, strict=False):
            parameter.data = data
    assert_close(model(x), reference(x))
    with pytest.raises(dtm.Error, match=r"writes.py.*shape of this rank's shard"):
        model[0].weight.data = model[0].weight.to_local()
    with pytest.raises(dtm.Error, match=r"cannot be \[shard\(1\)\]: it has 1 dimension"):
        model[2].weight.data = torch.ones(3)


@on("two_ranks")
def test_the_gradient_of_a_row_and_a_write_that_a_backward_would_miss():
    model, reference = planned(mlp(), PLAN)
    for each in model, reference:
        whole(each[0].weight[1:3][0].square().sum()).backward()
    assert_close(whole(model[0].weight.grad), reference[0].weight.grad)
    loss = model(torch.randn(3, 4, requires_grad=True)).sum()
    with torch.no_grad():
        model[0].weight[[1]] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on("two_ranks")
def test_torch_compile_still_traces_indexing_of_dtensors():
    def function(weight):
        return weight[1] + weight.data[2]

    model, reference = planned(mlp(), PLAN)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_close(whole(compiled(model[0].weight)), function(reference[0].weight))


@pytest.mark.parametrize(("parts", "rows"), [(2, 8), (3, 12), (3, 6), (1, 7)])
@on("four_ranks")
def test_a_strided_parameter_under_fsdp(parts, rows):
    mesh, reference = mesh_of(dp=2, tp=2), nn.Linear(4, rows)
    placement = StridedShard(0, split_factor=parts) if parts > 1 else Shard(0)
    model = copy.deepcopy(reference)
    dtm.parallelize_module(model, mesh["tp"], dtm.Boundary(parameters={"*": placement}))
    writes = ["w.data *= 2", "w.data[3] = 1", "w.data[1:5].mul_(2)", "w.data.T[1][2].neg_()"]
    assert_same_writes(model.weight, reference.weight, writes)
    fully_shard(model, mesh=mesh["dp"])
    ours, theirs = model.weight, reference.weight
    assert_close([whole(each) for each in model.parameters()], [*reference.parameters()])
    assert_close(whole((ours * 2).T), (theirs * 2).T)
    assert_close(whole(ours.redistribute(placements=[Shard(1), Shard(0)])), theirs)
    replica = ours.redistribute(placements=[Replicate()] * 2)
    assert_close(replica.redistribute(placements=ours.placements).to_local(), ours.to_local())
    scale = torch.randn(rows, 4)
    for parameter in ours, theirs:
        (whole(parameter) * scale).sum().backward()
    assert_close(whole(ours.grad), theirs.grad)
    assert_same_writes(ours, theirs, writes)
    with pytest.raises(dtm.Error, match=r"FSDP .* use `.data.copy_"):
        ours.data = ours.data * 2


def saved_by(rank, state):
    torch.save(state, file := io.BytesIO())
    files = [None] * dist.get_world_size()
    dist.all_gather_object(files, file.getvalue())
    return torch.load(io.BytesIO(files[rank]), weights_only=False)


@on("two_ranks")
def test_a_state_dict_loads_if_it_is_whole_or_this_ranks_and_otherwise_all_ranks_raise():
    model, reference = planned(mlp(), PLAN)
    x, optimizer = torch.randn(3, 4), torch.optim.Adagrad(model.parameters())
    other, _ = planned(mlp(), PLAN)
    for target, source in (model, other), (optimizer, optimizer):
        with pytest.raises(dtm.Error, match=r"writes.py.*the shard of another rank.*full_tensor"):
            target.load_state_dict(saved_by(0, source.state_dict()))
    assert_close(model(x), reference(x))
    optimizer.load_state_dict(saved_by(dist.get_rank(), optimizer.state_dict()))
    other.load_state_dict(saved_by(dist.get_rank(), model.state_dict()))
    assert_close(other(x), reference(x))
    model.load_state_dict(saved_by(0, {"2.bias": model[2].bias.detach()}), strict=False)
    for assign in False, True:
        reference = mlp()
        model.load_state_dict(reference.state_dict(), assign=assign)
        assert model[0].weight.placements == (Shard(0),)
        assert_close(model(x), reference(x))
