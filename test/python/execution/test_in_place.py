"""Buffers and caches that a step writes: always right, and in their own memory where it is safe."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import dtensor_mlir as dtm
from allocations import allocations
from ranks import mesh_of, on
from spreading import assert_matches, spread


def by_index(cache, at, rows):
    return cache.index_copy_(1, at, rows).sum(1)


def by_assignment(cache, at, rows):
    cache[:, at] = rows
    return cache.sum(1)


def by_slice(cache, at, rows):
    cache[:, 3:5] = rows * 2
    return cache.sum(1)


def by_layer(cache, at, rows):
    return sum(cache[i].index_copy_(0, at, rows[i]).sum(0) for i in range(len(cache)))


def pointwise(cache, at, rows):
    return cache.mul_(0.5).add_(rows[:, :1])[:, 0] * 1


def reading_the_old_value_later(cache, at, rows):
    old = cache.clone()
    return (cache.index_copy_(1, at, rows) - old).sum(1)


def shifting(cache, at, rows):
    cache.copy_(torch.cat([cache[:, 2:], rows], 1))
    return cache[:, 0] * 1


def reversing(cache, at, rows):
    return cache.copy_(cache.flip(1))[:, 0] * 1


IN_PLACE = [by_index, by_assignment, by_slice, by_layer, pointwise]
COPIED = [reading_the_old_value_later, shifting, reversing]


@pytest.mark.parametrize("step", IN_PLACE + COPIED, ids=lambda step: step.__name__)
def test_a_cache_is_updated_as_pytorch_would(step, on_double):
    compiled, expected = dtm.compile(step), torch.randn(2, 256, 8)
    cache = expected.clone()
    for first in (0, 7):
        at, rows, version = torch.tensor([first, 200]), torch.randn(2, 2, 8), cache._version
        with allocations() as changes:
            result = compiled(cache, at, rows)
        torch.testing.assert_close(result, step(expected, at, rows), atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(cache, expected)
        assert cache._version > version
    # The double allocates its workspace in each call.
    if step in IN_PLACE and not on_double:
        assert max(changes) < cache.nbytes


def test_a_cache_with_gaps_is_updated_too():
    whole, at, rows = torch.randn(2, 6, 16), torch.tensor([1, 4]), torch.randn(2, 2, 8)
    expected = whole.clone()
    result = dtm.compile(by_index)(whole[..., ::2], at, rows)
    torch.testing.assert_close(result, by_index(expected[..., ::2], at, rows))
    torch.testing.assert_close(whole, expected)


@on("two_ranks")
def test_an_uneven_sharded_cache_keeps_its_memory():
    mesh, at = mesh_of(tp=2), torch.tensor([1, 4])
    whole, rows = torch.randn(3, 6, 8), torch.randn(3, 2, 8)
    cache = spread(whole.clone(), mesh, Shard(0))
    address = cache.to_local().data_ptr()
    result = dtm.compile(by_index)(cache, at, spread(rows, mesh, Shard(0)))
    assert_matches(result, by_index(whole, at, rows))
    assert_matches(cache, whole)
    assert cache.to_local().data_ptr() == address


class Averaging(nn.Module):
    """Its backward needs the value that its buffer had before the call."""

    def __init__(self):
        super().__init__()
        self.weight, self.mean = nn.Parameter(torch.randn(8)), nn.Buffer(torch.randn(8))

    def forward(self, x):
        y = x * self.weight * self.mean.clone()
        self.mean.lerp_(x.detach(), 0.5)
        return y


def test_a_backward_sees_the_old_value_of_a_buffer():
    reference, xs = Averaging(), torch.randn(2, 8)
    model = copy.deepcopy(reference)
    for forward in reference, dtm.compile(lambda x: model(x)):
        sum(forward(x).square().sum() for x in xs).backward()
    torch.testing.assert_close(model.weight.grad, reference.weight.grad)
    torch.testing.assert_close(model.mean, reference.mean)


def test_a_step_that_fails_leaves_a_parameter_as_it_was():
    weight = nn.Parameter(torch.randn(4, 8))
    before = weight.detach().clone()

    @dtm.compile
    def step(weight, at):
        weight.index_add_(0, at, torch.ones(2, 8))

    with torch.no_grad():
        with pytest.raises(dtm.Error, match="out of range"):
            step(weight, torch.tensor([1, 9]))
        torch.testing.assert_close(weight, before)
        step(weight, torch.tensor([1, 2]))
    torch.testing.assert_close(weight[1:3], before[1:3] + 1)


class Totals(nn.Module):
    """Two buffers that are updated where they are, one that is copied back, and one only read."""

    def __init__(self):
        super().__init__()
        for index, name in enumerate(["first", "second", "flipped", "scale"]):
            self.register_buffer(name, torch.arange(16.0).view(4, 4) + index)

    def forward(self, x):
        self.flipped.copy_(self.flipped.flip(0) + 1)
        return self.first.add_(x).sum() + self.second.add_(x * self.scale).sum()


def settled():
    """A compiled model and its reference, after enough calls that the buffers stay bound."""
    model, reference = Totals(), Totals()
    step = dtm.compile(model)

    def advance():
        # Sums of small integers are exact in any order, which matters once a buffer is f64.
        x = torch.randint(-9, 10, (4, 4)).float()
        torch.testing.assert_close(step(x), reference(x))
        torch.testing.assert_close(model.state_dict(), reference.state_dict())

    for _ in range(4):
        advance()
    return model, reference, step, advance


CHANGES = {
    "replaced": lambda m: setattr(m, "first", m.first * 2),
    "moved": lambda m: m.first.set_(m.first * 2),
    "swapped": lambda m: m._buffers.update(first=m.second, second=m.first),
    "transposed": lambda m: m.first.t_(),
    "negated": lambda m: setattr(m, "first", torch._neg_view(m.first)),
    "longer": lambda m: setattr(m, "first", m.first.repeat(2, 1, 1)),
    "wider": lambda m: setattr(m, "first", m.first.double()),
    "copied one moved": lambda m: setattr(m, "flipped", m.flipped * 2),
    "read one moved": lambda m: setattr(m, "scale", m.scale * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_buffers_that_stay_bound_may_change_between_calls(change):
    model, reference, _, advance = settled()
    for each in model, reference:
        CHANGES[change](each)
    for _ in range(3):
        advance()


@pytest.mark.parametrize("name", ["first", "flipped"])
def test_overlaps_are_found_in_later_calls_too(name):
    model, _, step, advance = settled()
    with pytest.raises(dtm.Error, match="shares memory"):
        step(getattr(model, name)[:])
    advance()
    advance()
    model.scale.set_(getattr(model, name))
    with pytest.raises(dtm.Error, match="shares memory"):
        step(torch.ones(4, 4))


LAYER_CHANGES = {
    "reset": lambda caches: caches[3].zero_(),
    "replaced": lambda caches: caches.__setitem__(3, caches[3] * 2),
    "reordered": list.reverse,
    "dropped": list.pop,
    "cropped": lambda caches: caches.__setitem__(3, caches[3][:, :4]),
    "resized": lambda caches: caches[3].resize_(2, 5, 4),
    "data swapped": lambda caches: setattr(caches[3], "data", caches[3] * 2),
    "data wider": lambda caches: setattr(caches[3], "data", caches[3].double()),
    "with gaps": lambda caches: setattr(caches[3], "data", caches[3].repeat(1, 1, 2)[..., ::2]),
    "tied": lambda caches: caches.__setitem__(3, caches[1]),
}


def each_layer(caches, at, rows):
    return [by_index(cache, at, rows.to(cache.dtype)) for cache in caches]


@pytest.mark.parametrize("change", LAYER_CHANGES)
def test_a_cache_that_is_passed_again_may_have_changed(change):
    compiled, ours = dtm.compile(each_layer), [torch.randn(2, 6, 4) for _ in range(5)]
    theirs = copy.deepcopy(ours)
    for index in range(7):
        if index == 4:
            LAYER_CHANGES[change](ours), LAYER_CHANGES[change](theirs)
        at, rows = torch.tensor([index % 4]), torch.randn(2, 1, 4)
        torch.testing.assert_close(compiled(ours, at, rows), each_layer(theirs, at, rows))
        torch.testing.assert_close(ours, theirs)


def test_a_later_call_counts_as_a_write_and_keeps_no_cache_alive():
    step, cache = dtm.compile(by_index), torch.zeros(2, 6, 4)
    # A trace leaves its arguments to the garbage collector.
    step(cache.clone(), torch.tensor([1]), torch.ones(2, 1, 4))
    for _ in range(4):
        before = cache._version
        step(cache, torch.tensor([1]), torch.ones(2, 1, 4))
        assert cache._version > before
    alive = weakref.ref(cache)
    del cache
    assert alive() is None
