"""The copies of weights that are kept between calls must follow every change of the weights."""

import copy
import ctypes
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._core import write_barrier_internals as barrier
from dtensor_mlir._execution import kept_weights
from dtensor_mlir._runtime import devices, replays
from ranks import mesh_of, on
from spreading import assert_matches, shard_of

WIDTH, HEAD = 12, 4
PLAN = {"*.q": "colwise", "*.k": "colwise", "*.v": "colwise", "*.out": "rowwise"}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim = HEAD
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Pair:
    """A model with 3 heads on 2 ranks, and the same on one device."""

    def __init__(self, mesh=None, plan=PLAN):
        self.reference = nn.Sequential(Attention(), Attention())
        self.model = dtm.parallelize_module(
            copy.deepcopy(self.reference), mesh or mesh_of(tp=2), plan
        )
        self.x = torch.randn(1, 3, WIDTH)

    def check(self):
        """Compares a call with one device's. Returns how often the copies were made."""
        with torch.no_grad():
            # A collective on the parameter itself would count as a write.
            whole = {name: p.clone().full_tensor() for name, p in self.model.named_parameters()}
            self.reference.load_state_dict(whole)
            refresh = kept_weights.KeptWeights._refresh
            with mock.patch.object(
                kept_weights.KeptWeights, "_refresh", autospec=True, side_effect=refresh
            ) as spy:
                assert_matches(self.model(self.x), self.reference(self.x))
        return spy.call_count

    def settle(self):
        self.check()
        assert (self.check(), self.check()) == (0, 0)

    def kinds(self):
        return {each.kind for each in dtm.explain(self.model).collectives}


def local(parameter):
    return parameter._local_tensor


def step(model, **options):
    model[0].q.weight.grad = torch.ones_like(model[0].q.weight)
    torch.optim.AdamW([model[0].q.weight], lr=0.5, **options).step()


def swap_layers(model):
    model[0].q.weight, model[1].q.weight = model[1].q.weight, model[0].q.weight


def swap_data(model):
    first, second = local(model[0].q.weight), local(model[1].q.weight)
    first.data, second.data = second.data, first.data


WRITES = {
    "in place": lambda m: m[0].q.weight.mul_(2),
    "through .data": lambda m: m[0].k.weight.data.mul_(2),
    "through the local .data": lambda m: local(m[1].v.bias).data.add_(1),
    "on one rank": lambda m: dist.get_rank() and local(m[1].out.weight).data.mul_(2),
    "by a collective": lambda m: dist.all_reduce(local(m[0].v.weight)),
    "by a fused optimizer": lambda m: step(m, fused=True),
    "by a state dict": lambda m: m.load_state_dict({k: v / 2 for k, v in m.state_dict().items()}),
    "by compiled code": lambda m: dtm.compile(lambda w: w.mul_(2))(m[0].v.weight),
    "by a new parameter": lambda m: setattr(m[0].k, "weight", nn.Parameter(m[0].k.weight * 2)),
    "by swapping parameters": swap_layers,
    "by swapping their data": swap_data,
    "through its storage": lambda m: local(m[0].q.weight).untyped_storage().fill_(0),
}


@pytest.mark.also_on_double
@on("two_ranks")
def test_a_call_after_any_write_sees_the_new_weights():
    pair = Pair()
    pair.settle()
    assert pair.kinds() == {"all_reduce"}
    for name, write in WRITES.items():
        with torch.no_grad():
            write(pair.model)
        assert (pair.check(), pair.check()) == (1, 0), name
    assert dtm.explain(pair.model).compilations == 1


@on("two_ranks")
def test_the_report_has_the_copies_and_the_parameters_keep_their_layouts():
    pair = Pair()
    pair.settle()
    report = dtm.explain(pair.model)
    # The first rank has 2 of the 3 heads, in four weights and three biases of each layer.
    assert report.memory[0].parts["kept"] == 2 * (4 * WIDTH + 3) * 2 * HEAD * 4
    assert "weight (kept copy) shard(0, unit = 4)" in report.text("modules")
    for ours, theirs in zip(pair.model.parameters(), pair.reference.parameters(), strict=True):
        assert_close(local(ours), shard_of(theirs, ours.device_mesh, ours.placements))


@pytest.mark.cpu_only
@pytest.mark.parametrize("share", ["numpy", pytest.param("dlpack", marks=pytest.mark.long)])
@on("two_ranks")
def test_weights_that_another_library_can_write_are_not_trusted(share):
    import numpy

    pair = Pair()
    pair.settle()
    data = local(pair.model[0].q.weight)
    array = data.numpy() if share == "numpy" else numpy.from_dlpack(data)
    for _ in range(kept_weights._PATIENCE):
        array += 0.25
        assert pair.check() == 1
    array += 0.25
    assert pair.check() == 0
    assert "all_to_all" in pair.kinds()


@pytest.mark.cpu_only
@on("two_ranks")
def test_a_write_through_a_saved_address_is_an_error_on_all_ranks():
    pair = Pair()
    address = local(pair.model[1].k.weight).data_ptr()
    pair.settle()
    if dist.get_rank() == 1:
        ctypes.memset(address, 0, 8)
    with (
        mock.patch.object(kept_weights, "_AUDIT_PERIOD", 1),
        pytest.raises(dtm.Error, match=r"'1\.k\.weight' was written through an address"),
    ):
        pair.check()
    pair.check()


@pytest.mark.long
def test_cuda_graphs_of_the_caller_cannot_leave_a_copy_stale(two_doubles):
    two_doubles.run(use_cuda_graphs)


def use_cuda_graphs():
    """The double has no `torch.cuda.graph`, so this stands in for a replay and for a capture."""
    pair = Pair()
    address = local(pair.model[0].q.weight).data_ptr()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda _: ctypes.memset(address, 0, 16)):
        replays._start_counting.cache_clear()
        pair.settle()
        torch.cuda.CUDAGraph.replay(None)
        assert (pair.check(), pair.check()) == (1, 0)
    with mock.patch.object(devices.Gpu, "is_capturing", return_value=True):
        assert pair.check() == pair.check() == 1
    assert (pair.check(), pair.check()) == (1, 0)


@pytest.mark.long
@on("two_ranks")
def test_programs_share_the_copies_and_training_between_calls_is_seen():
    pair = Pair()
    pair.settle()
    first = len(kept_weights._copies)
    pair.x = torch.randn(2, 5, WIDTH)
    pair.settle()
    assert len(kept_weights._copies) <= first
    optimizer = torch.optim.SGD(pair.model.parameters(), lr=0.01)
    for _ in range(2):
        pair.model(pair.x).square().mean().backward()
        optimizer.step()
        assert (pair.check(), pair.check()) == (1, 0)


@pytest.mark.variation
@on("two_ranks")
def test_training_frees_the_copies_of_its_weights_and_those_that_are_stale():
    def copies_of(pair):
        pair.settle()
        tables = {id(each._parameters) for each in pair.model.modules()}
        return [
            weakref.ref(c.data) for c in kept_weights._allocated if id(c.origin.table) in tables
        ]

    def alive_after_a_forward():
        student.model(student.x)
        return [sum(copy() is not None for copy in each) for each in copies]

    student, teacher = Pair(), Pair()
    copies = [copies_of(student), copies_of(teacher)]
    assert list(map(len, copies)) == [14, 14]
    assert alive_after_a_forward() == [0, 14]
    local(teacher.model[0].q.weight).data.mul_(2)
    assert alive_after_a_forward() == [0, 13]
    assert [each.check() for each in (student, student, teacher, teacher)] == [1, 0, 1, 0]


@pytest.mark.long
@on("four_ranks")
def test_fsdp_keeps_no_copies():
    mesh = mesh_of(dp=2, tp=2)
    pair = Pair(mesh["tp"])
    fully_shard(pair.model, mesh=mesh["dp"])
    with torch.no_grad():
        assert_close(pair.model(pair.x), pair.reference(pair.x))
    assert dtm.explain(pair.model).memory[0].parts["kept"] == 0


@pytest.mark.long
@on("four_ranks")
def test_replicas_of_a_kept_weight_are_still_compared():
    mesh = mesh_of(dp=2, tp=2)
    rows, columns = (
        dtm.Boundary({"*": {"tp": Shard(0)}}),
        dtm.Boundary({"weight": {"tp": Shard(1)}}),
    )
    pair = Pair(mesh, {"*.[qkv]": rows, "*.out": columns})
    pair.settle()
    assert pair.kinds() == {"all_reduce"}
    with torch.no_grad():
        local(pair.model[0].q.weight).add_(mesh["dp"].get_local_rank())
        with pytest.raises(dtm.Error, match=r"0\.q\.weight"):
            pair.model(pair.x)


@pytest.mark.cpu_only
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
def test_multi_tensor_ops_ask_for_what_they_write_before_they_run(options):
    """CUDA's own kernels do not. The CPU's do, so the test looks in between."""
    barrier.watch_multi_tensor_ops()
    weights = [nn.Parameter(torch.ones(4)) for _ in range(2)]
    optimizers = (torch.optim.AdamW([w], **o) for w, o in zip(weights, (options, {}), strict=True))
    armed, redispatch = [], torch._ops.OpOverload.redispatch

    def spy(op, keys, written, *args, **kwargs):
        armed.extend(barrier.is_armed(each) for each in written if each is weights[0])
        return redispatch(op, keys, written, *args, **kwargs)

    for weight, optimizer in zip(weights, optimizers, strict=True):
        weight.grad = torch.arange(4.0)
        torch._lazy_clone(weight.detach())
        assert barrier.is_armed(weight)
        with mock.patch.object(torch._ops.OpOverload, "redispatch", spy):
            optimizer.step()
    assert armed and not any(armed)
    assert_close(*weights)
