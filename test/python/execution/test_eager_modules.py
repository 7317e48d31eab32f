"""Modules whose code cannot be compiled run eagerly, and still give one device's answer."""

import copy
import pickle
import random
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtensor_mlir as dtm
from dtensor_mlir._compiling.tracer import Tracer
from dtensor_mlir._execution.eager.internals import EAGER
from hugging_face import small
from ranks import mesh_of, on
from spreading import assert_matches, shard_of, spread

PAIR = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}


class Block(nn.Module):
    """Two layers of uneven shards, wired by `code(self, ...)`."""

    def __init__(self, code=None, **more):
        super().__init__()
        self.code = code or feed_forward
        self.up, self.down = nn.Linear(4, 7), nn.Linear(7, 4)
        self.gain = nn.Parameter(torch.randn(4))
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.code(self, *args)


def feed_forward(m, x):
    return m.down(m.up(x).tanh()) * m.gain


def read(x):
    """Gives `x` back, after reading a value, which no program can do."""
    x.detach().sum().item()
    return x


def twins(model, plan=PAIR, **options):
    return dtm.parallelize_module(copy.deepcopy(model), mesh_of(tp=2), plan, **options), model


def warns_once(match="run eagerly"):
    class Once(warnings.catch_warnings):
        def __enter__(self):
            self.seen = super().__enter__()
            warnings.simplefilter("always", dtm.PlanWarning)
            return self.seen

        def __exit__(self, kind, *rest):
            super().__exit__(kind, *rest)
            said = [str(w.message) for w in self.seen if w.category is dtm.PlanWarning]
            assert kind or (len(said) == 1 and match in said[0]), said

    return Once(record=True)


def assert_same_state(ours, theirs):
    pairs = zip(*(m.state_dict(keep_vars=True).values() for m in (ours, theirs)), strict=True)
    for got, expected in pairs:
        assert_matches(got.detach(), expected.detach())
        assert (got.grad is None) == (expected.grad is None)
        if got.grad is not None:
            assert_matches(got.grad, expected.grad.to_dense())


def assert_trains_alike(ours, theirs, steps=2):
    for step in range(steps):
        x, seen = torch.randn(3, 4), []
        for model in ours, theirs:
            random.seed(step), np.random.seed(step)
            y = model(given := x.clone().requires_grad_())
            y.square().sum().backward()
            seen.append((y.detach(), given.grad))
        assert_matches(seen[0][0], seen[1][0])
        assert_close(seen[0][1], seen[1][1])
        assert_same_state(ours, theirs)


def on_all_ranks(value):
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, value)
    return seen


def eager_paths(model):
    return [each.module for each in dtm.explain(model).eager_modules]


class Scaled(torch.autograd.Function):
    """Reads its operands' memory, as a foreign kernel does."""

    @staticmethod
    def forward(ctx, x, weight):
        assert not isinstance(weight, DTensor)
        ctx.save_for_backward(x, weight)
        return x @ x.new_tensor(weight.tolist()).T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


def branches(m, x):
    h = read(m.up(x))
    assert not isinstance(h, DTensor) and not isinstance(m.up.weight, DTensor) and h.shape == (3, 7)
    return m.down(h[:, h.sum(0).argsort().tolist()] if h.sum() > 0 else h.relu())


def selects(m, x):
    h = m.up(x)
    return m.down(h) * h[h > 0].mean() + h.gt(0).nonzero().sum()


def catches_the_refusal(m, x):
    try:
        scale = float(x.detach().max())
    except RuntimeError:
        scale = 1.0
    return feed_forward(m, x) * scale


def uses_weights(m, x):
    penalty = sum(each.square().sum() for each in m.parameters())
    return feed_forward(m, read(x)) + x @ m.up.weight.T @ m.down.weight.T + penalty


def passes_a_weight_to_a_function(m, x):
    return m.down(Scaled.apply(x, next(m.up.parameters())))


def writes_weights(m, x):
    weight = m.up.weight
    with torch.no_grad():
        read(weight)[5].add_(1)
        m.gain.mul_(0.5)
    m.down.weight.data[:, 6] *= 2
    return feed_forward(m, x) + (x @ weight.T).sum()


def assigns_data(m, x):
    m.up.weight.data = m.up.weight.data * 0.5
    return feed_forward(m, x) + m.up.weight.sum()


def converts_a_child(m, x):
    m.up = m.up.to(x.dtype)
    for parameter in m.down.parameters():
        parameter.data = parameter.data * 0.5
    return feed_forward(m, x)


def checkpoints(m, x, reentrant=False):
    def inner(x):
        h = m.up(read(x))
        return m.down(h * h.sum(-1, keepdim=True).sin() * m.up.bias)

    return checkpoint(inner, x, use_reentrant=reentrant)


def checkpoints_reentrantly(m, x):
    return checkpoints(m, x, reentrant=True)


def nests_checkpoints(m, x):
    return checkpoint(lambda x: checkpoints(m, checkpoints(m, x)), x, use_reentrant=False)


def hooks_a_gradient(m, x):
    h = m.up(x)
    h.register_hook(lambda g: g * m.up.bias * g.abs().max().item())
    return m.down(h)


def draws_in_python(m, x):
    scale = np.random.rand()
    return x * scale if random.random() < 0.8 else feed_forward(m, x) * scale


def asks_for_layouts(m, x):
    h = dtm.redistribute(m.up(read(x)), Shard(0))
    assert h.placements == (Shard(0),)
    rows = dtm.local_map(lambda part: part * 2, [Shard(0)], ([Shard(0)],))(h)
    return m.down(dtm.compile(torch.sin)(rows.full_tensor()) + m.up.bias.to_local())


def transforms(m, x):
    return torch.func.vmap(torch.func.grad(lambda row: feed_forward(m, row).sum()))(x) + x


@pytest.mark.parametrize(
    "code",
    [
        branches,
        pytest.param(selects, marks=pytest.mark.long),
        catches_the_refusal,
        uses_weights,
        pytest.param(passes_a_weight_to_a_function, marks=pytest.mark.long),
        writes_weights,
        pytest.param(assigns_data, marks=pytest.mark.long),
        pytest.param(converts_a_child, marks=pytest.mark.variation),
        checkpoints,
        checkpoints_reentrantly,
        pytest.param(nests_checkpoints, marks=pytest.mark.long),
        pytest.param(hooks_a_gradient, marks=pytest.mark.long),
        draws_in_python,
        pytest.param(transforms, marks=pytest.mark.long),
    ],
)
@on("two_ranks")
def test_eager_code_trains_as_on_one_device(code):
    with warns_once():
        assert_trains_alike(*twins(Block(code)))


def collects(m, x):
    m.kept.append(h := m.up(x))
    return m.down(sum(each.detach() for each in m.kept) + h)


def seeds(m, x):
    torch.manual_seed(3)
    return feed_forward(m, x) * torch.rand(4)


def counts_in_a_checkpoint(m, x):
    return checkpoint(lambda x: (m.count.add_(1), feed_forward(m, x))[1], x, use_reentrant=False)


def keeps_a_gradient(m, x):
    (h := m.up(x)).register_hook(m.kept.append)
    return m.down(h) + sum(each.sum() for each in m.kept)


def normalizes(m, x):
    return m.down(m.norm(m.up(x)))


def embeds_sparsely(m, x):
    return feed_forward(m, x + m.table(torch.tensor([1, 4, 1])))


class Row(nn.Linear):
    def forward(self):
        return self.weight[0]


def writes_through_a_childs_view(m, x):
    with torch.no_grad():
        read(m.row()).mul_(2)
    return feed_forward(m, x)


@pytest.mark.long
@pytest.mark.parametrize(
    "code",
    [
        collects,
        seeds,
        counts_in_a_checkpoint,
        keeps_a_gradient,
        normalizes,
        embeds_sparsely,
        writes_through_a_childs_view,
    ],
)
@on("two_ranks")
def test_code_with_state_trains_as_on_one_device(code):
    norm, table = nn.BatchNorm1d(7, momentum=None), nn.Embedding(5, 4, sparse=True)
    model = Block(code, kept=[], norm=norm, table=table, row=Row(4, 4))
    model.register_buffer("count", torch.zeros(()))
    plan = {
        "table": dtm.RowwiseParallel(input_layouts=Replicate()),
        "row": dtm.Boundary({"weight": Shard(1)}),
    }
    with warns_once():
        assert_trains_alike(*twins(model, PAIR | plan))


def keeps_weights(m, x):
    if not m.kept:
        m.kept.append(m.up.weight)
        m.alias, m.box.weight = m.up.bias, m.down.weight
    if not m.training:
        return F.linear(x, m.kept[0], m.alias).sum(1)
    return F.linear(F.linear(read(x), m.kept[0], m.alias), m.box.weight)


@on("two_ranks")
def test_a_weight_that_eager_code_keeps_follows_the_optimizer():
    ours, theirs = twins(Block(keeps_weights, kept=[], box=types.SimpleNamespace()))
    with warns_once():
        for _ in range(2):
            assert_trains_alike(ours, theirs, 1)
            for model in ours, theirs:
                torch.optim.SGD(model.parameters(), lr=0.01).step()
    with torch.no_grad():
        assert_matches(ours.eval()(x := torch.randn(3, 4)), theirs.eval()(x))
    assert ours.alias is ours.up.bias and eager_paths(ours) == []


@pytest.mark.parametrize("view", [torch.t, torch.detach])
@on("two_ranks")
def test_a_view_that_eager_code_keeps_is_right_or_an_error(view):
    def forward(m, x, writes=False):
        if not m.kept:
            m.kept.append(view(m.up.weight))
        return read(x) * (m.kept[0].mul_(2) if writes else m.kept[0]).sum()

    (ours, theirs), x = twins(Block(forward, kept=[])), torch.randn(3, 4)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            assert_matches(ours(x), theirs(x))
        with pytest.raises(dtm.Error, match="a write through it does not reach"):
            ours(x, True)
        ours.up.weight.mul_(2)
        with pytest.raises(dtm.Error, match=r"test_eager_modules\.py.*has changed since"):
            ours(x)


def prunes(layer):
    prune.l1_unstructured(layer, "weight", 0.3)


@pytest.mark.parametrize(
    "apply",
    [
        prunes,
        pytest.param(nn.utils.weight_norm, marks=pytest.mark.long),
        pytest.param(nn.utils.spectral_norm, marks=pytest.mark.long),
        pytest.param(parametrizations.weight_norm, marks=pytest.mark.long),
    ],
)
@on("two_ranks")
def test_eager_code_computes_a_reparametrized_weight(apply):
    def make():
        torch.manual_seed(0)
        model = Block(lambda m, x: feed_forward(m, read(x)) + F.linear(x, m.up.weight).sum())
        apply(model.up)
        return model

    with warns_once():
        assert_trains_alike(dtm.parallelize_module(make(), mesh_of(tp=2), PAIR), make())


@on("two_ranks")
def test_a_hook_may_ask_for_the_rank_in_order_to_log():
    (ours, theirs), log = twins(Block()), []
    ours.up.register_forward_hook(lambda *call: None if dist.get_rank() else log.append(call[2]))
    with warns_once("asking for the rank"):
        assert_trains_alike(ours, theirs)
    assert on_all_ranks([each.shape for each in log]) == [[(3, 7)] * 2, []]


@on("two_ranks")
def test_hooks_that_log_run_in_every_call():
    (ours, _), log = twins(Block()), []
    ours.up.register_forward_hook(lambda *_: log.append("forward"))
    ours.down.register_full_backward_hook(lambda _, __, grads: log.append(grads[0].shape))
    with warns_once():
        for _ in range(3):
            ours(torch.ones(3, 4)).sum().backward()
    assert log == ["forward", (3, 4)] * 3


@pytest.mark.long
@on("two_ranks")
def test_layers_that_all_refuse_are_traced_a_fixed_number_of_times():
    def code(m, x):
        return x + feed_forward(m, read(x))

    model = nn.Sequential(*(Block(code) for _ in range(6)))
    ours, _ = twins(model, {f"*.{name}": style for name, style in PAIR.items()})
    run = mock.patch.object(Tracer, "run", autospec=True, side_effect=Tracer.run)
    with warns_once(), run as traces, torch.no_grad():
        ours(torch.ones(3, 4)), ours(torch.ones(3, 4))
    # A layer is traced once, and so are its two children and the gather between them.
    assert traces.call_count <= 6 * 4 + 3 and eager_paths(ours) == list("012345")


@pytest.mark.long
@pytest.mark.parametrize("target", [patch.target for patch in EAGER.entries])
@on("two_ranks")
def test_each_patch_is_needed(target):
    def unwraps(m, x):
        with torch.no_grad():
            bias = getattr(list(m.up.parameters())[1], target.rpartition(".")[2])
            bias = bias(placements=[Shard(0)]) if target.endswith("redistribute") else bias()
        assert type(bias) is torch.Tensor and bias.shape == (7,)
        return feed_forward(m, x)

    def wraps(m, x):
        with pytest.raises(dtm.Error, match="from_local"):
            DTensor.from_local(x, mesh_of(tp=2), [Shard(0)])
        return feed_forward(m, x)

    def asks_for_the_size(m, x):
        with pytest.raises(dtm.Error, match="number of ranks"):
            size = getattr(mesh if "DeviceMesh" in target else group, target.rpartition(".")[2])
            callable(size) and size()
        return feed_forward(m, x)

    mesh, group = mesh_of(tp=2), dist.group.WORLD

    def check():
        ours, _ = twins(Block(lambda m, x: code(m, read(x))))
        with warns_once():
            ours(torch.ones(3, 4, requires_grad=True)).sum().backward()

    code = {
        "Module.__getattr__": branches,
        "Function.apply": passes_a_weight_to_a_function,
        "BackwardCFunction.__init__": checkpoints_reentrantly,
        "_CheckpointFrame.__init__": checkpoints,
        "DTensor.data": converts_a_child,
        "DTensor.from_local": wraps,
        "ProcessGroup.size": asks_for_the_size,
        "DeviceMesh.size": asks_for_the_size,
        "DeviceMesh.shape": asks_for_the_size,
    }.get(target.partition(":")[2], unwraps)
    check()
    others = [patch for patch in EAGER.entries if patch.target != target]
    with (
        mock.patch.object(EAGER, "entries", others),
        pytest.raises((Exception, pytest.fail.Exception)),
    ):
        check()


@pytest.mark.long
@on("two_ranks")
def test_eager_code_may_ask_for_layouts():
    ours, theirs = twins(Block(asks_for_layouts))
    theirs.code = lambda m, x: m.down((m.up(x) * 2).sin() + m.up.bias)
    with warns_once():
        assert_trains_alike(ours, theirs)


@on("two_ranks")
def test_only_the_culprit_and_its_ancestors_are_eager(tmp_path):
    class Gate(nn.Module):
        def forward(self, x):
            return x * x.max().item()

    gated = lambda m, x: m.gate(feed_forward(m, x))  # noqa: E731
    model = nn.Sequential(Block(), Block(gated, gate=Gate()), Block(gated, gate=Gate()))
    ours, theirs = twins(model, {f"*.{name}": style for name, style in PAIR.items()})
    with warns_once("this Gate and the modules above it") as seen:
        assert_trains_alike(ours, theirs)
    line = Gate.forward.__code__.co_firstlineno + 1
    assert (seen[0].filename, seen[0].lineno) == (__file__, line)
    report = dtm.explain(ours)
    assert eager_paths(ours) == ["1.gate", "2.gate"]
    assert report.eager_modules[0].source.startswith(f"{__file__}:{line}:")
    assert "values" in report.eager_modules[0].reason
    forward = [(c.kind, c.module) for c in report.collectives if c.phase == "forward"]
    assert forward[:3] == [("all_reduce", "0.down"), ("all_gather", "1"), ("all_reduce", "1.down")]
    assert report.compilations == 1
    report.html(page := tmp_path / f"{dist.get_rank()}.html")
    assert ".gate' runs eagerly" in str(report) and "2 eager modules" in page.read_text()


@on("two_ranks")
def test_it_is_an_error_where_nothing_may_run_eagerly():
    model, x = Block(selects), torch.ones(3, 4)
    for call in (
        twins(model, strict=True)[0],
        dtm.compile(twins(model)[0]),
        lambda x: dtm.export(model, (x,), mesh={"tp": 2}),
    ):
        with pytest.raises(dtm.Error, match=r"test_eager_modules.py:\d+.*values"):
            call(x)


@pytest.mark.parametrize("name", ["collective", "from_local", "rank"])
@on("two_ranks")
def test_eager_code_cannot_depend_on_the_rank(name):
    fault, message = {
        "collective": (dist.all_reduce, "a collective"),
        "from_local": (lambda x: DTensor.from_local(x, mesh_of(tp=2), [Shard(0)]), "from_local"),
        "rank": (lambda x: x[-1].add_(dist.get_rank()), "different values"),
    }[name]
    ours, _ = twins(Block(lambda m, x: (fault(y := read(feed_forward(m, x))), y)[1]))
    with warns_once(), pytest.raises(dtm.Error, match=message):
        ours(torch.ones(3, 4))


@on("two_ranks")
def test_results_of_eager_code_may_differ_by_rounding():
    def code(m, x):
        return feed_forward(m, read(x)) * (1 + 2**-23 * dist.get_rank()), x[:0], x.sum()

    ours, theirs = twins(Block(code))
    with warns_once():
        assert_close(ours(x := torch.randn(3, 4)), theirs(x))


def describe(tensor):
    return type(tensor), getattr(tensor, "placements", None)


@on("two_ranks")
def test_results_have_the_layouts_of_compiled_ones():
    def code(m, x, rows):
        h = m.up(m.look(x))
        return h, h.relu().T, h[1:] * 2, m.down(h), rows, rows.cos() + 1, m.norm(rows), x

    mesh, x, rows = mesh_of(tp=2), torch.randn(3, 4), torch.randn(5, 4)
    plan = PAIR | {"norm": dtm.SequenceParallel(sequence_dim=0)}
    model = Block(code, look=read, norm=nn.LayerNorm(4))
    (eager, _), (compiled, _) = twins(model, plan), twins(model, plan)
    compiled.look, seen = torch.clone, []
    with warns_once():
        for each in eager, compiled:
            given = spread(rows, mesh, Shard(0)).requires_grad_()
            results = each(x, given)
            assert results[4] is given and results[7] is x
            local = [t.to_local() if isinstance(t, DTensor) else t for t in results]
            sum(t.square().sum() for t in local).backward()
            grads = [t.grad.to_local() for t in (given, each.up.weight, each.norm.weight)]
            seen.append((list(map(describe, results)), local, grads))
    assert seen[0][0] == seen[1][0]
    assert_close(seen[0][1:], seen[1][1:])


class Reading(nn.Linear):
    def forward(self, x):
        assert x.shape[-1] == self.in_features
        return F.linear(read(x), self.weight, self.bias)


@on("two_ranks")
def test_an_eager_leaf_keeps_its_boundaries():
    mesh, x = mesh_of(tp=2), torch.randn(3, 7)
    rowwise, theirs = twins(Reading(7, 5), dtm.RowwiseParallel(output_layouts=Shard(0)))
    part = shard_of(x, mesh, [Shard(1)]).requires_grad_()
    with warns_once():
        y = rowwise(part)
    (expected := theirs(x.requires_grad_())).square().sum().backward()
    y.square().sum().backward()
    assert_close(y, shard_of(expected.detach(), mesh, [Shard(0)]))
    assert_close(part.grad, shard_of(x.grad, mesh, [Shard(1)]))
    assert_same_state(rowwise, theirs)


@pytest.mark.long
@on("two_ranks")
def test_a_shard_that_eager_code_took_for_the_whole_is_an_error():
    ours, _ = twins(Block(lambda m, x: m.down(read(x))))
    with warns_once(), pytest.raises(dtm.Error, match="pass a DTensor"):
        ours(torch.ones(3, 4))


@pytest.mark.long
@on("two_ranks")
def test_a_declared_gradient_layout_holds_only_for_the_outermost_caller():
    leaf = dtm.Leaf(wanted=Replicate(), local=True, gradient=Partial())
    plan = {"up": dtm.Boundary(outputs=leaf)}
    ours, theirs = twins(Block(lambda m, x: (m.up(read(x)), m.up(x).sum())), plan)
    x = torch.randn(3, 4)
    with warns_once():
        sum(each.sum() for each in ours(x)).backward()
    term, total = theirs(x)
    (2 * term.sum() + total).backward()
    assert_same_state(ours, theirs)


@on("two_ranks")
def test_hooks_on_a_sharded_child_see_whole_tensors():
    def normalize(layer, _):
        layer.scale = layer.weight.norm(dim=1) / read(layer.weight).abs().max()

    model = Block()
    model.up.register_forward_pre_hook(normalize)
    model.up.register_forward_hook(lambda layer, _, y: y * layer.scale)
    with warns_once():
        assert_trains_alike(*twins(model))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@on("two_ranks")
def test_a_write_to_an_argument_reaches_its_shards(mode):
    ours, theirs = twins(Block(lambda m, x: feed_forward(m, read(x).mul_(m.gain))))
    leaf = torch.randn(3, 4, requires_grad=True)
    sharded = spread(leaf.detach(), mesh_of(tp=2), Shard(1)).requires_grad_()
    with mode(), warns_once():
        ours(given := sharded * 1), theirs(whole := leaf * 1)
        assert_matches(given.detach(), whole.detach())
    if mode is torch.enable_grad:
        given.to_local().square().sum().backward(), whole.square().sum().backward()
        assert_matches(sharded.grad, leaf.grad)
        assert_same_state(ours, theirs)


@on("two_ranks")
def test_a_hook_on_one_rank_makes_all_eager_while_it_is_there():
    (ours, theirs), log = twins(Block()), []
    assert_trains_alike(ours, theirs, 1)
    for warning in warns_once(), warnings.catch_warnings():
        log.clear()
        if dist.get_rank() == 0:
            hook = ours.up.register_forward_hook(
                lambda _, __, y: log.append(y.size(1) + 0 * y.sum().item())
            )
        with warning:
            assert_trains_alike(ours, theirs, 3)
        assert on_all_ranks(log) == [[7] * 3, []] and eager_paths(ours) == [""]
        if dist.get_rank() == 0:
            hook.remove()
        assert_trains_alike(ours, theirs)
        assert eager_paths(ours) == []


@on("two_ranks")
def test_a_hook_that_reads_a_sharded_weight_must_be_on_all_ranks():
    (ours, theirs), log, x = twins(Block()), [], torch.ones(3, 4)

    def hook(layer, *_):
        log.append(layer.weight.norm().item())

    if dist.get_rank() == 0:
        ours.up.register_forward_hook(hook)
    with warns_once(), pytest.raises(dtm.Error, match="different calls") as raised:
        ours(x)
    assert dist.get_rank() or "on every rank" in raised.value.__notes__[0]
    if dist.get_rank() == 1:
        ours.up.register_forward_hook(hook)
    assert_close(ours(x), theirs(x))
    assert log == [pytest.approx(theirs.up.weight.norm().item())]


@on("two_ranks")
def test_a_region_below_eager_code_warns_of_a_wrongly_declared_layout():
    model = Block(lambda m, x: m.inner(read(x)), inner=Block())
    plan = {"inner.up": PAIR["up"], "inner.down": dtm.ColwiseParallel(output_layouts=Replicate())}
    with pytest.warns(dtm.PlanWarning) as seen:
        assert_trains_alike(*twins(model, plan), 1)
    assert ["is declared" in str(each.message) for each in seen] == [False, True]


@pytest.mark.long
@on("two_ranks")
def test_a_verdict_holds_for_its_own_state_and_is_not_traced_again():
    def code(m, x):
        if torch.compiler.is_compiling() and len(x) == 9:
            raise AssertionError("traced again")
        return feed_forward(m, read(x) if m.training and len(x) > 1 else x)

    ours, theirs = twins(Block(code))
    with warns_once(), torch.no_grad():
        for training, rows in [(True, 3), (False, 3), (True, 4), (True, 9), (True, 1), (True, 3)]:
            x = torch.randn(rows, 4)
            assert_close(ours.train(training)(x), theirs(x))
            assert bool(eager_paths(ours)) == (training and rows > 1)


@pytest.mark.long
@on("two_ranks")
def test_a_module_whose_guards_keep_failing_turns_eager():
    ours, theirs = twins(Block(lambda m, x: feed_forward(m, x) * len(m.name), name=""))
    x = torch.randn(3, 4)
    with warns_once("compiled again and again"), torch.no_grad():
        for step in range(9):
            ours.name = theirs.name = "x" * step
            assert_close(ours(x), theirs(x))
    assert eager_paths(ours) == [""]


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient)


@on("two_ranks")
def test_unseeded_ranks_draw_the_same_numbers():
    def code(m, x):
        def noisy(x):
            return F.dropout(read(x), 0.5) * torch.rand(4, generator=own)

        dropped = checkpoint(lambda x: F.dropout(read(x), 0.5).square(), x, use_reentrant=False)
        scale = random.random() + np.random.rand()
        return dropped, Noisy.apply(feed_forward(m, noisy(x))) * scale

    rank, own = dist.get_rank(), torch.Generator(torch.get_default_device())
    ours, _ = twins(Block(code))
    torch.manual_seed(rank), random.seed(rank), np.random.seed(rank), own.manual_seed(rank)
    seen = []
    with warns_once():
        for _ in range(2):
            dropped, y = ours(x := torch.ones(8, 4, requires_grad=True))
            assert_close(torch.autograd.grad(dropped.sum(), x)[0], 2 * dropped)
            y.sum().backward()
            seen.append([y.tolist(), x.grad.tolist()])
    first, second = on_all_ranks(seen)
    assert first == second and seen[0] != seen[1]
    assert len(set(on_all_ranks(random.random()))) == 2


@pytest.mark.long
@on("two_ranks")
def test_eager_blocks_under_fsdp_and_an_outer_checkpoint():
    mesh, theirs = mesh_of(dp=1, tp=2), nn.Sequential(Block(uses_weights), Block(uses_weights))
    ours = copy.deepcopy(theirs)
    dtm.parallelize_module(ours, mesh["tp"], {f"*.{name}": each for name, each in PAIR.items()})
    for block in ours:
        fully_shard(block, mesh=mesh["dp"])
    x = torch.randn(3, 4)
    with pytest.warns(dtm.PlanWarning, match="run eagerly"):
        checkpoint(ours, x, use_reentrant=False).sum().backward()
    theirs(x).sum().backward()
    assert eager_paths(ours) == ["0", "1"]
    for got, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got.grad.full_tensor(), expected.grad, rtol=1e-4, atol=1e-3)


@on("two_ranks")
def test_a_copy_of_a_planned_module_runs_as_itself():
    ours, theirs = twins(Block())
    x = torch.randn(3, 4)
    ours(x)
    for duplicate in lambda m: copy.copy(copy.copy(m)), copy.deepcopy, _unpickled:
        other = duplicate(ours)
        other.code = lambda m, x: -feed_forward(m, x)
        assert_close((other(x), ours(x)), (-theirs(x), theirs(x)))


def _unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.long
@on("two_ranks")
def test_llama_with_dynamic_rope_generates_with_compiled_layers():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    theirs = small("llama", rope_parameters=rope, max_position_embeddings=6).eval()
    ours, _ = twins(theirs, dtm.transformers_plan(theirs))
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    tokens = torch.tensor([[3, 9, 27, 5]])
    with warns_once():
        got = ours.generate(tokens, **options)
    assert_close(got.logits, theirs.generate(tokens, **options).logits)
    assert eager_paths(ours) == ["model.rotary_emb"]
    assert isinstance(got.past_key_values.layers[1].keys, DTensor)


@pytest.mark.long
@on("two_ranks")
def test_llama_with_eager_attention_reads_a_sharded_cache():
    theirs = small("llama", attn_implementation="eager").eval()
    ours, _ = twins(theirs, dtm.transformers_plan(theirs))
    tokens, seen = torch.tensor([[3, 9, 27, 5]]), []
    with torch.no_grad(), warns_once():
        for model in ours, theirs:
            cache = model(tokens).past_key_values
            for layer in model.model.layers:
                layer.self_attn.q_proj.register_forward_hook(lambda _, __, y: read(y))
            out = model(tokens[:, :2], past_key_values=cache, output_attentions=True)
            seen.append((out.logits, out.attentions, cache.layers[1].keys))
    assert_close(*seen)


@pytest.mark.long
@on("two_ranks")
def test_llava_keeps_its_language_model_compiled():
    text = small("llama").config
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_id=50)
    theirs = transformers.LlavaForConditionalGeneration(config).eval()
    ours, _ = twins(theirs, dtm.transformers_plan(theirs))
    given = {
        "input_ids": torch.tensor([[3, *[50] * 4, 9]]),
        "pixel_values": torch.randn(1, 3, 8, 8),
    }
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dtm.PlanWarning)
        got = ours.generate(**given, **options)
    assert_close(got.logits, theirs.generate(**given, **options).logits)
    assert eager_paths(ours.model.language_model) == []
