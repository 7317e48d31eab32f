"""Things that would be silently wrong if they were not seen, refused or warned of."""

import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on
from spreading import assert_matches, spread

GAIN = 1.0
MLP_PLAN = {"0": dtm.ColwiseParallel(), "2": dtm.RowwiseParallel()}


def amplified(x):
    return x * GAIN


class Configured(nn.Linear):
    shift = 0.0

    def __init__(self):
        super().__init__(4, 4)
        self.config = types.SimpleNamespace(scale=1.0, step=0)
        self.scales, self.masks = [1.0], {"keep": torch.ones(4)}

    def forward(self, x):
        y = amplified(super().forward(x)) + self.shift
        return y * self.config.scale * self.scales[0] * self.masks["keep"]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@torch.no_grad()
def test_a_call_sees_changes_in_whatever_the_code_names(monkeypatch):
    model, x = Configured(), torch.randn(4)
    compiled = dtm.compile(model)
    changes = [
        lambda: None,
        lambda: setattr(model.config, "scale", 2.0),
        lambda: model.scales.insert(0, 3.0),
        lambda: model.masks.update(keep=torch.arange(4.0)),
        lambda: monkeypatch.setattr(Configured, "shift", 5.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 7.0),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert_close(compiled(x), model(x))
        model.config.step += 1
        assert_close(compiled(x), model(x))
        assert dtm.explain(compiled).compilations == count


def test_seeding_inside_compiled_code_is_refused():
    def project(x):
        torch.manual_seed(12345)
        return x + torch.randn(4)

    torch.manual_seed(0)
    with pytest.raises(dtm.Error, match="seeds torch's generator"):
        dtm.compile(project)(torch.ones(4))


@torch.library.custom_op("dtensor_mlir_test::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def test_a_custom_op_that_draws_random_numbers_must_say_so():
    with pytest.raises(dtm.Error, match="nondeterministic_seeded"):
        dtm.compile(lambda x: noisy(x))(torch.ones(4))


@pytest.mark.parametrize("activation", [torch.special.i0, torch.ones_like])
@on("two_ranks")
def test_a_right_plan_passes_strict_whatever_the_activation(activation):
    model, x = nn.Sequential(nn.Linear(4, 6), Apply(activation), nn.Linear(6, 4)), torch.randn(3, 4)
    expected = model(x)
    assert_close(dtm.parallelize_module(model, mesh_of(tp=2), MLP_PLAN, strict=True)(x), expected)


@pytest.mark.parametrize("function", [torch.sum, torch.special.i0])
@on("two_ranks")
def test_a_result_that_eager_would_leave_local_is_whole_with_a_warning(function):
    model, x = nn.Sequential(nn.Linear(4, 6), Apply(function)), torch.randn(3, 4)
    expected = model(x)
    dtm.parallelize_module(model, mesh_of(tp=2), {"0": dtm.ColwiseParallel()})
    with pytest.warns(dtm.PlanWarning, match="do not reduce or gather it again"):
        assert_close(model(x), expected)


@pytest.mark.also_on_double
@on("two_ranks")
def test_a_bad_label_on_one_rank_is_an_error_on_all():
    mesh, loss = mesh_of(tp=2), dtm.compile(F.cross_entropy)
    logits, labels = torch.randn(4, 5), torch.tensor([0, 1, 2, 3])
    with pytest.raises(dtm.Error, match="out of range"):
        loss(spread(logits, mesh, Shard(0)), spread(labels + 2, mesh, Shard(0)))
    result = loss(spread(logits, mesh, Shard(0)), spread(labels, mesh, Shard(0)))
    assert_matches(result, F.cross_entropy(logits, labels))


@pytest.mark.parametrize(("dtype", "kind"), [(torch.uint8, "max"), (torch.complex64, "product")])
@on("two_ranks")
def test_a_reduction_that_collectives_would_get_wrong_is_refused(dtype, kind):
    terms = DTensor.from_local(torch.ones(2, dtype=dtype), mesh_of(tp=2), [Partial(kind)])
    with pytest.raises(dtm.Error, match="reduce it first"):
        dtm.redistribute(terms, [Replicate()])


@on("four_ranks")
def test_a_local_map_may_get_an_empty_shard():
    mesh, a, b = mesh_of(tp=4), torch.randn(3, 5), torch.randn(5, 2)
    product = dtm.local_map(torch.matmul, [Partial()], ([Shard(1)], [Shard(0)]))
    compiled = dtm.compile(lambda a, b: product(a, b).t().relu())
    # The last rank's body reads nothing, but it must still take part in moving `a`.
    result = compiled(spread(a, mesh, Shard(0)), spread(b, mesh, Shard(0)))
    assert_matches(result, (a @ b).t().relu())


@on("two_ranks")
def test_a_shape_error_says_how_the_arguments_were_taken():
    model = dtm.parallelize_module(nn.Linear(10, 8), mesh_of(tp=2), dtm.RowwiseParallel())
    with pytest.raises(dtm.Error, match=r"taken as this rank's shard of \(2, 20\)"):
        model(torch.randn(2, 10))
    scaled = nn.Sequential(Apply(torch.neg), nn.Linear(10, 8))
    dtm.parallelize_module(scaled, mesh_of(tp=2), {"1": dtm.RowwiseParallel()})
    with pytest.raises(dtm.Error, match="unless it goes straight into a boundary"):
        scaled(torch.randn(2, 10).chunk(2, 1)[dist.get_rank()])


def test_a_complex_buffer_may_go_unread():
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    model.register_buffer("angles", torch.ones(4, dtype=torch.complex64))
    assert_close(dtm.compile(model)(x), model(x))
