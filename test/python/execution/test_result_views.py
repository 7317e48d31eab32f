"""Results that share memory with an argument, a module's tensor or each other."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._core import strides
from networks import Net, planned
from ranks import mesh_of, on
from spreading import assert_matches, spread


def many_views(x):
    h = (x * 2).t()
    parts = (x + 1).chunk(2, 1)
    window = x.exp()
    return (
        *(x, x[1], x.t(), x[:, 1::2], x[None].expand(2, -1, -1), x.diagonal(), x[-1, -1]),
        *(x.detach(), x.reshape(-1), x.clone(), x.contiguous(), x.unfold(1, 2, 1)),
        *(h, h, h[1:], h.t(), h.clone(), *parts, window[:, 1:], window[1:, 2:]),
    )


def sharing(tensors):
    """For each tensor, how all the others change when one of its elements is written to."""
    seen = []
    for tensor in tensors:
        tensor[(-1,) * tensor.ndim] += 1
        seen.append([each.clone() for each in tensors])
    return seen


@pytest.mark.also_on_double
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_results_share_memory_just_where_they_do_on_one_device(mode):
    function = dtm.compile(many_views)
    makers = [lambda n: torch.arange(4.0 * n).view(n, 4) / 8] * 3
    for rows, make in [*enumerate(makers, 5), (3, lambda n: torch.ones(n, 9)[:, 2:6])]:
        with mode():
            x, y = make(rows), make(rows)
            ours, theirs = function(x), many_views(y)
            assert ours[0] is x and ours[12] is ours[13]
            assert {type(each) for each in ours} == {torch.Tensor}
            assert_close(sharing([x, *ours]), sharing([y, *theirs]))


@on("two_ranks")
def test_views_of_buffers_and_parameters():
    def function(m, x):
        return m.linear(x + m.state[0]), m.state[0], m.state, m.linear.weight, m.linear.weight[:, 1]

    net = Net(function, linear=nn.Linear(4, 6), state=nn.Buffer(torch.ones(2, 4)))
    model, reference = planned(net, {"linear": dtm.ColwiseParallel(output_layouts=Replicate())})
    x, seen = torch.randn(3, 4), []
    for each in (model, reference):
        with torch.no_grad():
            _, row, state, weight, column = each(x)
            assert state is each.state and weight is each.linear.weight
            row.mul_(2), state.add_(1), column.mul_(3), weight.add_(1)
            seen.append((each(x)[0], row, column.clone()))
    for ours, theirs in zip(*seen, strict=True):
        assert_matches(ours, theirs)


@on("two_ranks")
def test_views_of_shards_stay_views():
    def views(x):
        h = x * 2
        return x.mT, x[1], x.flatten(1), x.unflatten(1, (2, 2)), x[..., 1:], h, h[:, :, 0]

    whole = torch.randn(2, 4, 3)
    x = spread(whole, mesh_of(tp=2), Shard(1)).clone()
    ours, theirs = [x, *dtm.compile(views)(x)], [whole, *views(whole)]
    for target, twin in zip(ours, theirs, strict=True):
        assert type(target) is DTensor and target.stride() == twin.stride()
        target.mul_(2), twin.mul_(2)
        for each, expected in zip(ours, theirs, strict=True):
            assert_matches(each, expected)
    assert ours[1]._version == x._version


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@on("two_ranks")
def test_a_view_that_must_be_gathered_refuses_writes(mode):
    row = dtm.compile(lambda x: x[1])
    local = dtm.compile(lambda x: x.full_tensor())
    double, total = dtm.compile(lambda x: x.mul_(2)), dtm.compile(torch.sum)
    whole = torch.randn(4, 3)
    with mode():
        x = spread(whole, mesh_of(tp=2), Shard(0)).clone()
        for view, expected in ((row, whole[1]), (local, whole)):
            assert_matches(copy.deepcopy(view(x)), expected)
            assert_matches(total(view(x)), expected.sum())
            view(x).clone().zero_()
            for write in (torch.Tensor.zero_, lambda y: y[:2].add_(1), double):
                with pytest.raises(dtm.Error, match=r"shares memory with 'x'.*does not reach"):
                    write(view(x))
        y = row(x)
        x.add_(1)
        for read in (torch.sum, total):
            with pytest.raises(dtm.Error, match="its base has been written to"):
                read(y)


def test_overlapping_results_with_no_common_base_refuse_writes():
    first, second = dtm.compile(lambda x: ((h := x * 2)[:-1], h[1:]))(torch.arange(4.0))
    assert second.tolist() == [2, 4, 6]
    first.zero_()
    with pytest.raises(dtm.Error, match="its base has been written to"):
        second.tolist()


def test_views_keep_their_gradients():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    def views(x, written):
        h = x.sin()
        return x, x[0], Reverse.apply(x), h[:, 0], h, h.detach(), written.mul_(3)[1]

    seen = []
    for function in (dtm.compile(views), views):
        x = torch.arange(6.0).view(2, 3).requires_grad_()
        results = function(x, x * 2)
        results[4].retain_grad()
        sum(each.square().sum() * weight for weight, each in enumerate(results)).backward()
        seen.append((x.grad, results[4].grad, [each.requires_grad for each in results]))
    assert_close(*seen)
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        dtm.compile(views)(x, x * 2)[2].mul_(2)


@on("two_ranks")
def test_gradients_follow_a_write_to_a_view_or_its_base():
    def function(m, x):
        hidden = m.linear(x).sin()
        return hidden, hidden[:, 0], hidden[:, 1:].sum(), x[1:]

    plan = {"linear": dtm.ColwiseParallel(output_layouts=Replicate())}
    models = planned(Net(function, linear=nn.Linear(4, 6)), plan)
    for written in 0, 1, 3:
        seen = []
        for model in models:
            x = torch.arange(12.0).view(3, 4).requires_grad_()
            results = model(given := x * 2)
            if written == 3:  # The backward reads `given`, so only the write itself is allowed.
                results[3].mul_(3)
                (gradient,) = torch.autograd.grad(given.sum(), x)
            else:
                results[written].mul_(3)
                (gradient,) = torch.autograd.grad(sum(each.square().sum() for each in results), x)
            seen.append((results, gradient))
        assert_close(*seen)


def test_arithmetic_on_strides_agrees_with_the_elements_themselves():
    def random_view(tensor):
        for _ in range(rng.randrange(3)):
            dim = rng.randrange(tensor.ndim)
            start, step = rng.randrange(tensor.shape[dim]), rng.choice([1, 1, 2])
            part = slice(start, rng.randint(start + 1, tensor.shape[dim]), step)
            tensor = tensor.transpose(0, dim)[part]
            tensor = tensor.flatten(0, 1)[None] if tensor.is_contiguous() else tensor
        return tensor

    def strided(tensor):
        return strides.Strided(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    rng, numbers, found, apart = random.Random(0), torch.arange(72).view(3, 4, 6), 0, 0
    for _ in range(1000):
        base, view = random_view(numbers), random_view(numbers)
        held = base.clone(memory_format=torch.contiguous_format)
        if located := strides.locate(strided(view), strided(base), held.stride()):
            assert torch.equal(held.as_strided(view.shape, *located), view)
            found += 1
        if len(strides.overlapping(dict(enumerate(map(strided, (base, view)))))) == 2:
            assert set(base.flatten().tolist()).isdisjoint(view.flatten().tolist())
            apart += 1
    assert min(found, apart) > 100
    heads = itertools.chain(*(each.chunk(2, -1) for each in numbers.unbind(1)))
    assert len(strides.overlapping(dict(enumerate(map(strided, heads))))) == 8
