"""A traced tensor answers as the real one would, in each call, or the code is not compilable."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._tracing.refusals import NotCompilable
from ranks import mesh_of, on

X = torch.arange(12.0).view(3, 4)


def tagged(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def in_inference_mode():
    with torch.inference_mode():
        return X.clone()


def facts(x):
    return (
        *(x.__class__.__name__, isinstance(x, nn.Parameter), isinstance(x * 2, nn.Parameter)),
        *(x.is_leaf, x.stride(), x.stride(0), x.storage_offset(), x.is_inference()),
        *(x.is_shared(), getattr(x, "source", "none"), hasattr(x, "cell"), x + 1),
    )


def test_a_shallow_copy_shares_memory_and_a_deep_one_does_not():
    def copies(x):
        shallow, deep = copy.copy(h := x * 2), copy.deepcopy(h)
        h += 1
        return shallow * 1, deep

    assert_close(dtm.compile(copies)(X), copies(X))


def test_each_call_gets_the_answers_of_its_own_argument():
    compiled, trained = dtm.compile(facts), X.clone().requires_grad_()
    for x in [
        *(X, tagged(X.clone(), source="disk"), tagged(X.clone(), source="net", cell=1)),
        *(torch.ones(3, 8)[:, :4], torch.ones(3, 20)[:, :4], torch.ones(4, 4)[1:]),
        *(trained, trained * 1, nn.Parameter(X), in_inference_mode(), X.clone().share_memory_(), X),
    ]:
        *actual, ours = compiled(x)
        *expected, theirs = facts(x)
        assert actual == expected
        assert_close(ours, theirs)


class Scaled(nn.Linear):
    def forward(self, x):
        assert isinstance(self.weight, nn.Parameter) and self.weight.is_leaf
        y = super().forward(x) * getattr(self.weight, "scale", 1.0)
        return y + x.context if x.grad_fn is None else -y


class Tagging(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Scaled(4, 4)

    def forward(self, x):
        x = x * 2
        x.context = x.source = 3.0
        return self.layer(x) * x.source


@on("two_ranks")
def test_attributes_of_parameters_are_guarded_and_those_of_results_cross_boundaries():
    ours = copy.deepcopy(theirs := Tagging())
    plan = {"layer": dtm.ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())}
    dtm.parallelize_module(ours, mesh_of(tp=2), plan, strict=True)
    for scale in None, 2.0, torch.arange(4.0):
        for model in (ours, theirs) if scale is not None else ():
            model.layer.weight.scale = scale
        assert_close(ours(X), theirs(X))


class Branching(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.up, self.down, self.choose = nn.Linear(4, 6), nn.Linear(6, 4), choose

    def forward(self, x, y):
        return self.down(self.up(self.choose(x, y)).relu())


@pytest.mark.parametrize("case", ["addresses", "subclass", "attribute"])
@on("two_ranks")
def test_a_planned_module_that_needs_real_tensors_runs_eagerly(case):
    choose, y = {
        "addresses": (lambda x, y: x if x.data_ptr() == y.data_ptr() else x + y, X * 2),
        "subclass": (lambda x, y: y, X.as_subclass(Doubling)),
        "attribute": (lambda x, y: sets(y, "seen", True), X * 2),
    }[case]
    ours = copy.deepcopy(theirs := Branching(choose))
    plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    dtm.parallelize_module(ours, mesh_of(tp=2), plan)
    with pytest.warns(dtm.PlanWarning, match="eager"):
        actual = ours(X, y)
    assert hasattr(y, "seen") == (case == "attribute")
    assert_close(actual.tolist(), theirs(X, y).tolist(), rtol=1e-5, atol=1e-5)


def swallowed(x):
    try:
        return x * x.data_ptr()
    except RuntimeError:
        return x


def sets(x, name, value):
    setattr(x, name, value)
    return x


@pytest.mark.parametrize(
    "question",
    [
        swallowed,
        lambda x: x.untyped_storage(),
        lambda x: x.is_set_to(x),
        lambda x: torch.from_dlpack(x),
        lambda x: np.asarray(x),
        lambda x: pickle.dumps(x),
        lambda x: f"{x}",
        lambda x: str([x]),
        lambda x: x._version,
        lambda x: x.grad,
        lambda x: x._base,
        lambda x: x[1:].stride(),
        lambda x: vars(x),
        lambda x: x.requires_grad_(False),
        lambda x: sets(x, "grad", None),
        lambda x: sets(x, "seen", True),
        lambda x: sets(x * 2, "source", "here"),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to_sparse(),
        lambda x: torch.func.grad(lambda y: F.linear(y, y).sum())(x),
    ],
)
def test_what_only_the_real_tensor_knows_is_not_compilable(question):
    x = torch.ones(3, 20)[:, :4].requires_grad_()
    x.grad = torch.ones(3, 4)
    with pytest.raises(NotCompilable, match=r"test_answers\.py|numpy"):
        dtm.compile(question)(x)


@pytest.mark.parametrize("address", [torch.Tensor.data_ptr, torch.utils.dlpack.to_dlpack])
def test_native_code_gets_no_address(address):
    with pytest.raises(NotCompilable, match="no memory while it is traced"):
        dtm.compile(lambda x: address(x * 2))(X)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is F.linear and result is not NotImplemented else result


class Overriding(nn.Parameter):
    def t(self):
        return self


class Labelled(nn.Parameter):
    label = "a"


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize(
    "make", [lambda x: x.as_subclass(Doubling), Overriding, torch.Tensor.to_sparse]
)
def test_a_later_call_tells_a_tensor_with_behaviour_from_a_plain_one(make, count):
    compiled, others = dtm.compile(lambda x, others: x + 1), [X + 1 for _ in range(count - 1)]
    for _ in range(4):
        assert_close(compiled(X, others), X + 1)
    with pytest.raises(NotCompilable, match=r"'x' is a .*(behaviour of its own|not a dense one)"):
        compiled(make(X), others)


def test_a_modules_tensor_with_behaviour_counts_only_if_it_is_used():
    model, captured = nn.Linear(4, 4), X.as_subclass(Doubling)
    model.weight, model.unused = Labelled(torch.eye(4)), Overriding(X)
    assert_close((compiled := dtm.compile(model))(X), model(X))
    model.weight = Overriding(torch.eye(4))
    with pytest.raises(NotCompilable, match="'weight' is a Overriding"):
        compiled(X)
    with pytest.raises(NotCompilable, match="Doubling"):
        dtm.compile(lambda x: F.linear(x, captured))(X)


class Shifting(TorchFunctionMode):
    def __init__(self, shift):
        self.shift = shift

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result + self.shift if function is torch.sin else result


def test_a_function_mode_applies_to_the_calls_that_it_encloses():
    compiled = dtm.compile(lambda x: torch.sin(x))
    for shift in 0, 1, 2, 1, 0:
        with Shifting(shift) if shift else torch.enable_grad():
            assert_close(compiled(X), X.sin() + shift)
    assert dtm.explain(compiled).compilations == 3


def test_a_later_trace_follows_the_default_dtype():
    """The inferred types of ops outlive a trace."""
    halve = dtm.compile(lambda x: x / 2)
    assert halve(torch.arange(3)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(halve(torch.arange(3)), torch.arange(3) / 2)
    finally:
        torch.set_default_dtype(torch.float32)
