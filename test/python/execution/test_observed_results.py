"""Hooks, `retain_grad` and `autograd.grad` on results that other results are computed from."""

import itertools
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtensor_mlir as dtm
from dtensor_mlir._execution.backward import Backward
from networks import LLAMA_PLAN, Net, assert_same_gradients, kinds, llama, planned
from ranks import mesh_of, on
from spreading import assert_matches, shard_of, spread

PAIR = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}


def pair(function, **members):
    net = Net(function, up=nn.Linear(4, 6), down=nn.Linear(6, 4), norm=nn.LayerNorm(4), **members)
    return planned(net, PAIR)


def block(m, x):
    h = m.norm(x)
    return m.down(m.up(h).tanh()) + x, h


def hooked(y, h, m):
    seen = []
    h.register_hook(seen.append)
    (y.square().sum() + h.sin().sum()).backward()
    return seen


def changed(y, h, m):
    h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    y.square().sum().backward()


def retained_twice(y, h, m):
    h.retain_grad()
    y.square().sum().backward(retain_graph=True)
    y.sum().backward()
    return h.grad


def on_its_node(y, h, m):
    seen = []
    h.grad_fn.register_prehook(seen.extend)
    y.square().sum().backward()
    return seen


def after_its_node(y, h, m):
    seen = []
    h.grad_fn.register_hook(lambda _, arrived: seen.extend(arrived))
    y.square().sum().backward()
    return seen


def asked_for(y, h, m):
    (gradient,) = torch.autograd.grad(y.square().sum(), h)
    h.backward(gradient)  # The part before `h` has not been freed.
    return gradient


def asked_for_with_a_parameter(y, h, m):
    edge = torch.autograd.graph.get_gradient_edge(h)
    return torch.autograd.grad(y, [edge, m.norm.weight], torch.ones_like(y))[0]


def among_the_inputs(y, h, m):
    y.square().sum().backward(inputs=[h, m.norm.bias])
    return h.grad


def written_first(y, h, m):
    h.data.add_(0)
    scaled = h.clone().mul_(2)
    scaled.retain_grad()
    h.retain_grad()
    (y.sum() + scaled.square().sum()).backward()
    return h.grad, scaled.grad


@on("two_ranks")
def test_each_way_of_observing_sees_the_whole_gradient():
    model, reference = pair(block)
    for observe in (
        *(hooked, changed, retained_twice, on_its_node, after_its_node, asked_for),
        *(asked_for_with_a_parameter, among_the_inputs, written_first),
    ):
        x, seen = torch.randn(3, 4), []
        for each in (model, reference):
            each.zero_grad()
            given = x.clone().requires_grad_()
            seen.append((observe(*each(given), each), given.grad))
        assert_close(*seen, msg=lambda text, observe=observe: f"{observe.__name__}: {text}")
        assert_same_gradients(model, reference)


@pytest.mark.long
@pytest.mark.also_on_double
@on("two_ranks")
def test_a_hook_outlives_its_tensor_and_follows_changing_sizes():
    model, reference = pair(block)
    for rows in (3, 5, 6):
        x = torch.randn(rows, 4)
        for each in (model, reference):
            y, h = each(x)
            h.register_hook(lambda gradient: -3 * gradient)
            del h
            y.square().sum().backward()
        assert_same_gradients(model, reference)


def test_a_chain_with_skips_runs_each_derivative_once():
    def chain(x):
        u = x * 2
        u.register_hook(lambda gradient: gradient.clamp(-1, 1))  # This is not linear.
        a = u.sin()
        b = (a + u).cos()
        c = b * a
        return c.exp() + u, c, a, b, x.cos()

    seen = []
    for function in (dtm.compile(chain), chain):
        x, log = torch.arange(4.0, requires_grad=True), []
        y, c, a, b, apart = function(x)
        for name, each in {"a": a, "c": c, "apart": apart}.items():
            each.register_hook(lambda g, name=name, log=log: log.append((name, g)) or g.square())
        (y.sum() + b.square().sum()).backward()
        seen.append((dict(log), x.grad))
        assert [name for name, _ in log] == ["c", "a"]
    assert_close(*seen)


def test_the_backward_is_not_cut_unless_a_gradient_flows_into_an_observer(monkeypatch):
    def head(x):
        logits = x.sin()
        return logits.square().sum(), logits

    monkeypatch.delattr(Backward, "cut")
    x, function = torch.randn(4, requires_grad=True), dtm.compile(head)
    loss, logits = function(x)
    logits.register_hook(print).remove()
    loss.retain_grad()
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(head(x)[0], x))
    loss, logits = function(x)
    logits.retain_grad()
    logits.sum().backward()
    assert_close((logits.grad, x.grad), (torch.ones(4), x.cos()))


@pytest.mark.long
@on("two_ranks")
def test_the_hooks_of_fsdp_do_not_cut_the_backward():
    mesh = mesh_of(dp=2, tp=1)
    net = Net(block, up=nn.Linear(4, 6), down=nn.Linear(6, 4), norm=nn.LayerNorm(4))
    model = fully_shard(dtm.parallelize_module(net, mesh["tp"], PAIR), mesh=mesh["dp"])
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Backward, "cut")
        model(torch.randn(3, 4))[0].sum().backward()
    assert model.norm.weight.grad is not None


@on("two_ranks")
def test_stored_shards_and_retain_grad_inside_forward():
    def stores(m, x):
        m.activation = m.up(x)
        m.activation.retain_grad()
        return m.down(m.activation.tanh())

    model, reference = pair(stores)
    inputs = [torch.ones(3, 4, requires_grad=True) for _ in range(2)]
    for each, x in zip((model, reference), inputs, strict=True):
        each(x).square().sum().backward()
    expected = shard_of(reference.activation.grad, mesh_of(tp=2), [Shard(1)])
    assert_close((model.activation.grad, inputs[0].grad), (expected, inputs[1].grad))
    assert_same_gradients(model, reference)


@on("two_ranks")
def test_dropout_and_overwritten_state_are_as_in_the_forward():
    def noisy(x, scale):
        h = x * 1
        y = F.dropout(h, 0.5) * scale.clone()
        scale.add_(1)
        return y, h

    x = spread(torch.ones(4, 6), mesh_of(tp=2), Shard(1)).requires_grad_()
    scale = torch.tensor(3.0)
    y, h = dtm.compile(noisy)(x, scale)
    (gradient,) = torch.autograd.grad(y, h, torch.ones_like(y))
    assert_matches(gradient, y.full_tensor().detach())
    assert scale == 4


def test_a_checkpoint_around_an_observed_call():
    def pair_of(x):
        return (h := x.sin()).exp(), h

    seen = []
    for function in (dtm.compile(pair_of), pair_of):
        x = torch.arange(3.0, requires_grad=True)
        seen.append((hooked(*checkpoint(function, x, use_reentrant=False), None), x.grad))
    assert_close(*seen)


@pytest.mark.long
def test_the_first_backward_is_linear_in_the_number_of_results():
    def lines_run(count):
        chain = dtm.compile(lambda x: [x := x.sin() for _ in range(count)])
        loss, lines = sum(chain(torch.ones((), requires_grad=True))), itertools.count()

        def count_line(frame, *_):
            # How often the compiler is polled depends on the clock.
            is_counted = re.search("dtensor_mlir/_(execution|tracing|ir)", frame.f_code.co_filename)
            return count_line if is_counted and next(lines) >= 0 else None

        outer = sys.gettrace()
        sys.settrace(count_line)
        try:
            loss.backward()
        finally:
            sys.settrace(outer)
        return next(lines)

    assert lines_run(300) < 11 * lines_run(30)


@pytest.mark.parametrize("is_observed", [False, True])
def test_a_backward_that_is_split_as_zero_bubble_schedules_do(is_observed):
    def both(x, weight):
        return (h := x * weight).sin(), h

    x, weight = (torch.randn(3, requires_grad=True) for _ in range(2))
    tangents = list(torch.randn(2, 3))
    expected = torch.autograd.grad(both(x, weight), (x, weight), tangents)
    outputs = list(dtm.compile(both)(x, weight))
    if is_observed:
        outputs[1].register_hook(lambda _: None)
    _, groups = pipelining.stage.stage_backward_input(outputs, tangents, [x], iter([weight]))
    pipelining.stage.stage_backward_weight(iter([weight]), groups)
    assert_close((x.grad, weight.grad), expected)


def test_an_argument_that_the_call_wrote_to():
    def scale(x):
        return x.mul_(3).sin()

    seen = []
    for function in (dtm.compile(scale), scale):
        leaf = torch.arange(3.0, requires_grad=True)
        y = function(x := leaf * 1)
        x.retain_grad()
        y.sum().backward()
        seen.append((x.grad, leaf.grad))
    assert_close(*seen)


@on("two_ranks")
def test_a_gradient_that_is_declared_partial_is_counted_once():
    def gate(x):
        h = x.sin()
        local = dtm.redistribute(h, Replicate()).to_local(grad_placements=[Partial()])
        return (local * 5).sum(), local

    x = spread(torch.zeros(3), mesh_of(tp=2), Replicate()).requires_grad_()
    loss, h = dtm.compile(gate)(x)
    h.retain_grad()
    (loss + h.sum() * (dist.get_rank() + 1)).backward()
    assert_matches(x.grad, torch.full((3,), 8.0))


@on("two_ranks")
def test_what_cannot_be_observed_is_an_error():
    def hooks_too(x):
        (h := x.sin()).register_hook(lambda gradient: gradient * 2)
        return h.cos(), h

    y, h = dtm.compile(hooks_too)(torch.randn(3, requires_grad=True))
    with pytest.raises(dtm.Error, match="registers a hook on it too"):
        torch.autograd.grad(y.sum(), h)

    chain = dtm.compile(lambda x: [x := x.sin() for _ in range(3)])
    first, second, third = chain(torch.randn(3, requires_grad=True))
    second.register_hook(lambda _: first.register_hook(print) and None)
    with pytest.raises(dtm.Error, match="after the backward had reached"):
        third.sum().backward()

    model, reference = pair(block)
    x = torch.randn(3, 4)
    for _ in range(2):  # Before and after the programs are compiled.
        y, h = model(x)
        if dist.get_rank() == 0:
            h.retain_grad()
        with pytest.raises(dtm.Error, match=r"ranks? 0: .*the observed results \['1'\]"):
            y.sum().backward()
        assert_close(*(hooked(*each(x), each) for each in (model, reference)))


@pytest.mark.long
@on("two_ranks")
def test_llamas_hidden_states_and_logits():
    model, reference = llama(LLAMA_PLAN)
    tokens, seen = torch.tensor([[3, 9, 27, 5]]), []
    for each in (model, reference):
        each(tokens, labels=tokens, output_hidden_states=True, use_cache=True).loss.backward()
        out = each(tokens, labels=tokens, output_hidden_states=True, use_cache=True)
        for tensor in (observed := [*out.hidden_states, out.logits]):
            tensor.retain_grad()
        out.loss.backward()
        seen.append([tensor.grad for tensor in observed])
    assert_close(*seen)
    assert_same_gradients(model, reference)
    assert kinds(model, "backward") == ["all_reduce"] * 4
