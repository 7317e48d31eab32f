"""Gradients through compiled code, against PyTorch on one device."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import dtensor_mlir as dtm
from dtensor_mlir._core import trees
from networks import PLAN, Net, assert_same_gradients, kinds, mlp, planned
from operator_cases import FAMILIES
from ranks import mesh_of, on
from spreading import assert_matches, shard_of, spread

pytestmark = pytest.mark.gpu_first


def compare(model, reference, x, loss=lambda model, x: model(x).sin().sum(), **tolerances):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for _ in range(2)]
    for each, given in zip((model, reference), inputs, strict=True):
        loss(each, given).backward()
    assert_close(inputs[0].grad, inputs[1].grad, **tolerances)
    assert_same_gradients(model, reference, **tolerances)


@on("two_ranks")
def test_an_mlp_with_a_rowwise_bias_accumulates_over_calls():
    model, reference = planned(mlp(), PLAN)
    for _ in range(2):
        compare(model, reference, torch.randn(2, 3, 4))
    assert kinds(model, "forward") == kinds(model, "backward") == ["all_reduce"]
    assert "backward" in str(dtm.explain(model))

    def twice(model, x):
        first, second = model(x), model(x * 2)
        first.sum().backward(retain_graph=True)
        return (first * second.mul_(2)).sum()

    compare(model, reference, torch.randn(2, 3, 4), twice)
    with torch.no_grad():
        assert not model(torch.randn(2, 3, 4)).requires_grad


@on("two_ranks")
def test_frozen_parameters_get_no_gradient():
    reference = mlp()
    reference[0].requires_grad_(False)
    model, _ = planned(reference, PLAN)
    x = torch.randn(3, 4)
    for each in (model, reference):
        each(x).square().sum().backward()
    assert_same_gradients(model, reference)
    assert kinds(model, "backward") == []


@on("two_ranks")
def test_a_gate_whose_gradients_are_declared_partial():
    style = dtm.NoParallel(input_layout=Shard(1), local_output_grad_placements=[Partial()])
    router = Net(
        lambda m, x: (m.linear(x), *m.linear(x).softmax(-1).topk(2)), linear=nn.Linear(6, 4)
    )
    gate, reference = planned(router, style)
    x = torch.randn(2, 3, 6, requires_grad=True)
    ours = shard_of(x.detach(), mesh_of(tp=2), [Shard(1)]).requires_grad_()
    for each, given, factor in ((gate, ours, dist.get_rank() + 1), (reference, x, 3)):
        logits, weights, _ = each(given)
        ((logits.sin().sum() + weights.square().sum()) * factor).backward()
    assert_same_gradients(gate, reference)
    assert_close(ours.grad, shard_of(x.grad, mesh_of(tp=2), [Shard(1)]))


@on("two_ranks")
def test_to_local_may_declare_its_gradient():
    x = spread(torch.ones(3), mesh_of(tp=2), Replicate()).requires_grad_()
    y = dtm.compile(lambda x: x.to_local(grad_placements=[Partial()]))(x)
    (y.sum() * (dist.get_rank() + 1)).backward()
    assert_matches(x.grad, torch.full((3,), 3.0))


@on("two_ranks")
def test_an_unused_result_costs_nothing_and_gives_no_gradient():
    net = Net(lambda m, x: (m.a(x), m.b(x), x.exp()), a=mlp(), b=mlp())
    plan = {f"{name}.{key}": style for name in "ab" for key, style in PLAN.items()}
    model, reference = planned(net, plan)
    compare(model, reference, torch.randn(3, 4), lambda model, x: model(x)[2].sum())
    assert kinds(model, "backward") == []
    compare(model, reference, torch.randn(3, 4), lambda model, x: model(x)[0].sum())
    assert model.b[0].weight.grad is None
    assert kinds(model, "backward") == ["all_reduce"]
    with pytest.raises(dtm.Error, match=r"(?s)different calls.*results \[0\].*results \[1\]"):
        model(torch.randn(3, 4, requires_grad=True))[dist.get_rank()].sum().backward()


@on("two_ranks")
def test_an_unused_result_adds_nothing_even_where_its_derivative_is_infinite():
    class Pushes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, pushed):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, torch.ones_like(gradient)

    def function(x, kernel, pushed):
        root = dtm.local_map(torch.sqrt, [Shard(0)], ([Shard(0)],))
        unused = x.sqrt().double(), F.conv1d(x[None], kernel), root(x), pushed.sin()
        return Pushes.apply(x * 2, pushed), unused

    leaves = [torch.zeros(shape, requires_grad=True) for shape in (4, (1, 1, 2), 4)]
    dtm.compile(function, mesh=mesh_of(tp=2))(*leaves)[0].sum().backward()
    assert_close([leaf.grad for leaf in leaves], [torch.full((4,), 2.0), None, torch.ones(4)])


@on("two_ranks")
def test_a_tied_head_gets_both_gradients():
    net = nn.Sequential(nn.Embedding(7, 4, padding_idx=1), nn.Linear(4, 7, bias=False))
    net[1].weight = net[0].weight
    plan = {
        "0": dtm.RowwiseParallel(input_layouts=Replicate()),
        "1": dtm.ColwiseParallel(output_layouts=Replicate()),
    }
    compare(*planned(net, plan), torch.tensor([[0, 1, 6], [6, 3, 4]]))


@on("two_ranks")
def test_a_norm_weight_that_sharded_heads_share():
    net = Net(
        lambda m, x: m.out(m.norm(m.heads(x).unflatten(-1, (4, 3))).flatten(-2)),
        heads=nn.Linear(4, 12),
        norm=nn.RMSNorm(3),
        out=nn.Linear(12, 4),
    )
    plan = {"heads": dtm.ColwiseParallel(), "out": dtm.RowwiseParallel()}
    compare(*planned(net, plan), torch.randn(3, 4))


@on("two_ranks")
def test_a_replicated_router_sums_what_sharded_experts_give_it():
    experts = Net(lambda m, x: (x * m.scales).sum(), scales=nn.Parameter(torch.tensor([1.0, 2.0])))
    net = Net(lambda m, x: m.experts(m.router(x)), router=nn.Linear(1, 1), experts=experts)
    model, reference = planned(
        net,
        {
            "experts": dtm.Boundary(
                {"scales": Shard(0)}, outputs=dtm.Leaf(wanted=Replicate(), local=True)
            )
        },
    )
    compare(model, reference, torch.ones(1), lambda model, x: model(x))
    assert model.router.weight.grad.to_local().item() == 3


@on("two_ranks")
def test_dtensors_get_gradients_in_their_layouts_and_give_them_in_any():
    mesh, whole = mesh_of(tp=2), torch.randn(3, 5)
    function = dtm.compile(lambda x: dtm.redistribute(x.sin(), Shard(0)))
    for placement, arriving in ((Shard(1), Partial()), (Partial(), Shard(1))):
        x, tangent = spread(whole, mesh, placement).requires_grad_(), torch.randn(3, 5)
        function(x).backward(spread(tangent, mesh, arriving))
        assert x.grad.placements == (Replicate() if placement.is_partial() else placement,)
        assert_matches(x.grad, whole.cos() * tangent)


@on("two_ranks")
def test_local_results_carry_gradients_between_regions():
    model, reference = planned(mlp(), PLAN)
    compare(model, reference, torch.randn(3, 4), lambda m, x: m[2](m[0](x).tanh()).sin().sum())


@pytest.mark.also_on_double
@on("two_ranks")
def test_writes_to_arguments_are_differentiated():
    def scale(x, factor):
        x[1:].mul_(factor[1:].detach())
        return x.sin()

    whole, factor = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    x = whole * 2
    (scale(x, factor) + x).sum().backward()
    for leaf in (whole.detach(), spread(whole.detach(), mesh_of(tp=2), Shard(1))):
        x = leaf.requires_grad_() * 2
        (dtm.compile(scale)(x, factor) + x).sum().backward()
        assert_matches(leaf.grad, whole.grad)


@pytest.mark.parametrize("checkpointed", [False, True])
@on("two_ranks")
def test_gradients_pass_through_a_local_map(checkpointed):
    def body(x, weight):
        y = F.linear(x, weight).tanh()
        return y, y.sum(0), weight.exp(), y.argmax(1), x * 2

    rows, whole = [Shard(0)], [Replicate()]
    mapped = dtm.local_map(body, (rows, [Partial()], whole, rows, rows), (rows, whole))

    def forward(function):
        def run(m, x):
            y, total, powers, *_ = function(m.first(x).sin(), m.weight)
            return (y * total + powers.sum()).cos()

        def call(m, x):
            return checkpoint(run, m, x, use_reentrant=False) if checkpointed else run(m, x)

        return call

    reference = Net(forward(body), first=nn.Linear(4, 4), weight=nn.Parameter(torch.randn(5, 4)))
    model, _ = planned(reference, dtm.NoParallel(use_local_output=True))
    model.function = forward(mapped)
    compare(model, reference, torch.randn(3, 4))
    assert dtm.explain(model).fallbacks == []


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0] * torch.tensor([1.0, 2, 3, 4, 5])


@on("two_ranks")
def test_a_custom_function_keeps_its_backward():
    net = mlp()
    net[1] = Net(lambda _, x: Reverse.apply(x))
    compare(*planned(net, PLAN), torch.randn(3, 4))


@on("two_ranks")
def test_checkpoints_around_and_inside_a_region():
    model, reference = planned(mlp(), PLAN)
    for reentrant in (False, True):

        def loss(model, x, reentrant=reentrant):
            return checkpoint(model, x, use_reentrant=reentrant).sin().sum()

        compare(model, reference, torch.randn(3, 4), loss)
    net = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=mlp())
    compare(
        *planned(net, {f"inner.{key}": style for key, style in PLAN.items()}), torch.randn(3, 4)
    )


@on("two_ranks")
def test_selective_checkpoints_around_and_inside_a_region():
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    selective = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    compare(*planned(mlp(), PLAN), torch.randn(3, 4), lambda m, x: selective(m, x).sin().sum())
    net = Net(lambda m, x: selective(m.inner, x), inner=mlp())
    plan = {f"inner.{key}": style for key, style in PLAN.items()}
    compare(*planned(net, plan), torch.randn(3, 4))


@on("two_ranks")
def test_a_checkpoint_around_a_region_drops_the_same_values_again():
    net = mlp()
    net[1] = nn.Dropout()
    (model, _), x, gradients = planned(net, PLAN), torch.randn(3, 4, requires_grad=True), []
    for run in (model, functools.partial(checkpoint, model, use_reentrant=False)):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(run(x).sin().sum(), x)
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.also_on_double
@on("two_ranks")
def test_the_backward_drops_what_the_forward_dropped():
    def drop(x):
        x = dtm.redistribute(F.dropout(x, 0.25), Shard(1))
        return checkpoint(F.dropout, x, 0.25, use_reentrant=False).full_tensor()

    x = torch.ones(8, 9, requires_grad=True)
    function = dtm.compile(drop, mesh=mesh_of(tp=2))
    first, second = function(x), function(x)
    assert not torch.equal(first, second)
    for y in (first, second):
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_attention_drops_the_same_weights_in_its_backward():
    q, k, v = (
        torch.randn(4, 5, 3),
        torch.randn(2, 5, 3),
        torch.eye(5).repeat(2, 1, 1).requires_grad_(),
    )
    attend = dtm.compile(F.scaled_dot_product_attention)
    weights = attend(q, k, v, dropout_p=0.5, enable_gqa=True)
    tangent = torch.randn_like(weights)
    weights.backward(tangent)
    assert_close(v.grad, (weights.mT @ tangent).unflatten(0, (2, 2)).sum(1))


@pytest.mark.no_gpu
@on("two_ranks")
def test_autocast():
    def loss(model, x):
        with torch.autocast("cpu"):
            return model(x).float().sum()

    # Four units in the last place of a bfloat16 near 1.
    compare(*planned(mlp(), PLAN), torch.randn(3, 4), loss, rtol=2**-6, atol=2**-6)


def test_the_derivatives_of_ops_that_stay_whole():
    cases = {
        name: (
            function,
            [x.double().requires_grad_() if x.dtype == torch.float32 else x for x in tensors],
        )
        for name, (function, *tensors) in FAMILIES["matmuls"].items()
    }
    inputs = {name: tensors for name, (_, tensors) in cases.items()}
    leaves = [x for x in trees.tensors(inputs) if x.requires_grad]

    def run(inputs):
        return [cases[name][0](*tensors) for name, tensors in inputs.items()]

    def gradients(function):
        loss = sum(y.sin().sum() for y in trees.tensors(function(inputs)))
        return torch.autograd.grad(loss, leaves, allow_unused=True)

    assert_close(gradients(dtm.compile(run)), gradients(run), equal_nan=True)


def test_masked_scatter_gives_gradients_to_the_part_of_the_source_that_it_takes():
    x, source = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (7, 4)])

    def run(x, source):
        masks = x > 0, x[..., :1] > 0, x[..., :1] > 9
        return sum(x.masked_scatter(mask, source).sin().sum() for mask in masks)

    compiled = dtm.compile(run)
    assert_close(*(torch.autograd.grad(each(x, source), (x, source)) for each in (compiled, run)))
    assert dtm.explain(compiled).fallbacks == []
    with pytest.raises(dtm.Error, match="out of range"):
        compiled(x.detach().abs(), source[:5].detach())


def test_a_tensor_from_an_enclosing_scope_gets_its_gradient():
    weight, x = torch.randn(4, 4, requires_grad=True), torch.randn(3, 4)
    dtm.compile(lambda x: (x @ weight).sum() + weight.sum())(x).backward()
    assert_close(weight.grad, x.sum(0)[:, None].expand(4, 4) + 1)


def test_an_argument_that_changed_since_the_forward_is_an_error():
    x = torch.randn(3, requires_grad=True) * 2
    y = dtm.compile(torch.sin)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_double_backward_raises():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(dtm.Error, match="double backward"):
        torch.autograd.grad(dtm.compile(torch.sin)(x).sum(), x, create_graph=True)


def test_forward_mode_and_function_transforms_raise():
    x, sine = torch.randn(3), dtm.compile(torch.sin)
    sine(x)
    with forward_ad.dual_level(), pytest.raises(dtm.Error, match="forward-mode"):
        sine(forward_ad.make_dual(x, x))
    for transform in (torch.func.jacrev, torch.func.vmap):
        with pytest.raises(dtm.Error, match="transforms"):
            transform(sine)(x)


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_anomaly_mode_sees_a_programs_gradients():
    x, root = torch.tensor([4.0], requires_grad=True), dtm.compile(torch.sqrt)
    with torch.autograd.set_detect_anomaly(True):
        assert torch.autograd.grad(root(x), x) == (0.25,)
        with pytest.raises(RuntimeError, match="returned nan"):
            root(-x).backward()


def test_backward_inside_compiled_code_raises():
    with pytest.raises(dtm.Error, match="outside"):
        dtm.compile(lambda x: (x @ x).backward())(torch.randn(3, requires_grad=True))


@on("two_ranks")
def test_what_has_no_backward_still_runs_forward():
    x, kept = torch.randn(4, requires_grad=True), []
    computed = x * 1

    def sharded(body):
        return dtm.local_map(body, [Shard(0)], ([Shard(0)],))

    def hooked(x):
        y = x.sin()
        y.register_hook(kept.append)
        return y

    functions = {
        "runs through PyTorch": sharded(lambda x: x.sin() + 0 * x.sum().item()),
        "encloses": lambda x: sharded(lambda shard: shard.sin() + 0 * x[0])(x),
        "has a history": lambda _: computed.sin(),
        "keeps a gradient|backward changes a list": hooked,
    }
    for message, function in functions.items():
        y = dtm.compile(function, mesh=mesh_of(tp=2))(x)
        assert_matches(y.detach(), x.detach().sin())
        with pytest.raises(dtm.Error, match=message):
            torch.autograd.grad((y.to_local() if isinstance(y, DTensor) else y).sum(), x)
