"""Code that tests a tensor only in order to raise becomes a check in the program.

The `assert` statements are what is tested, so: PYTEST_DONT_REWRITE
"""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtensor_mlir as dtm
from ranks import mesh_of, on

GOOD = torch.tensor([1.0, 2.0, 3.0, 4.0])


class BadBatch(ValueError):
    pass


def every_form(x, name="x"):
    assert x[0] > 0
    assert 0 < x[1] < 9 and x.numel() == 4, f"{name!r} of shape {x.shape} has {x[1]:.2f}"
    if x.isnan().any() or (x == 50).any():
        message = "no 50 in " + name
        raise BadBatch(message)
    with torch.no_grad():
        try:
            if not x[2].item() >= 0:
                raise IndexError
        except KeyError:
            return None
        finally:
            name = "y"
    torch._assert(x[3] != 5, "five")
    torch._check((x[3] != 6).item(), lambda: f"six in {name}")
    torch._check_tensor_all(x != 7, lambda: "seven")
    assert torch.allclose(x, x.round()), "fraction"
    torch.distributions.Normal(0.0, x[3], validate_args=True)
    return x * 2


def test_each_form_of_check_raises_what_eager_pytorch_does():
    compiled = dtm.compile(every_form)
    for position, value, kind, message in [
        (0, -1, AssertionError, "test_checks.py:26.*a check failed"),
        (1, 9, AssertionError, r"'x' of shape torch.Size\(\[4\]\) has \.\.\."),
        (1, -1, AssertionError, "of shape"),
        (3, 50, BadBatch, "no 50 in x"),
        (2, -0.5, IndexError, "test_checks.py"),
        (3, 5, AssertionError, "five"),
        (3, 6, RuntimeError, "six in y"),
        (3, 7, RuntimeError, "seven"),
        (3, 0.5, AssertionError, "fraction"),
        (3, -1, ValueError, "Expected parameter scale"),
    ]:
        bad = GOOD.clone()
        bad[position] = value
        with pytest.raises(kind):
            every_form(bad)
        with pytest.raises(kind, match=message) as caught:
            compiled(bad)
        assert caught.type is kind
        assert_close(compiled(GOOD), GOOD * 2)
    assert dtm.explain(compiled).compilations == 1


def formats_a_message(x):
    torch._assert(x.sum() > 0, f"{x.sum():.1f} is the sum of {x.shape[0]} in {x!r}")
    return x * 2


def test_a_value_or_a_size_in_the_message_of_a_check_needs_no_compilation():
    compiled = dtm.compile(formats_a_message)
    for size in range(2, 5):
        assert_close(compiled(GOOD[:size].clone()), GOOD[:size] * 2)
    with pytest.raises(AssertionError, match=r"\.\.\. is the sum of \.\.\. in \.\.\."):
        compiled(-GOOD)
    assert dtm.explain(compiled).compilations == 2


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 6), nn.Linear(6, 4), nn.BatchNorm1d(4)
        self.table, self.calls = nn.Embedding(5, 4), 0

    def hidden(self, x):
        if (h := self.up(x)).isnan().any():
            raise ValueError("a NaN in the batch")
        return h.tanh()

    def forward(self, x, ids):
        assert ids.max() < 5, "an unknown token"
        y = self.norm(self.down(checkpoint(self.hidden, x + self.table(ids), use_reentrant=False)))
        self.last = y.detach()
        return y


@pytest.mark.also_on_double
@on("two_ranks")
def test_all_ranks_raise_change_nothing_and_go_on():
    ours = copy.deepcopy(theirs := Guarded())
    plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    dtm.parallelize_module(ours, mesh_of(tp=2), plan, strict=True)
    x, ids = torch.randn(10, 4), torch.arange(10) % 5
    for model in ours, theirs:
        for _ in range(2):
            with pytest.raises(ValueError, match="a NaN in the batch"):
                model(x * torch.nan, ids)
            model(x, ids)[:5].square().mean().backward()
            with pytest.raises(AssertionError, match="an unknown token"):
                model(x + 1, ids + 1)
    assert_close(ours.last, theirs.last)
    assert_close(ours.up.weight.grad.full_tensor(), theirs.up.weight.grad)
    for name, expected in theirs.norm.named_buffers():
        assert_close(ours.norm.get_buffer(name), expected)


def positive(x):
    if (x < 0).any():
        raise ValueError("negative")
    return x


def caught_by_a_caller(x):
    try:
        return positive(x)
    except (KeyError, ValueError):
        return -x


def caught_by_any_handler(x):
    try:
        assert x.sum() > 0
    except:  # noqa: E722
        x = -x
    return x


def suppressed(x):
    with torch.no_grad(), contextlib.suppress(ValueError):
        x = positive(x) * 2
    return x


def has_an_effect(x):
    if x.sum() < 0:
        x.zero_()
        raise ValueError
    return x


def follows_a_write(x):
    return positive(x.neg_())


def keeps_the_value(x):
    if (least := x.min().item()) <= 0:
        raise ValueError
    return x / least


def reads_the_text(x):
    torch._assert(f"{x.sum()}".endswith("0"), "round")
    return x


def keeps_the_text(x):
    torch._assert(x.sum() > 0, text := f"{x.sum()}")
    return x * len(text)


@pytest.mark.parametrize(
    "function",
    [
        *(caught_by_a_caller, caught_by_any_handler, suppressed),
        *(has_an_effect, follows_a_write, keeps_the_value, reads_the_text, keeps_the_text),
    ],
)
def test_a_branch_that_does_more_than_raise_is_no_check(function):
    with pytest.raises(dtm.Error, match="tensor's values"):
        dtm.compile(function)(GOOD.clone())
