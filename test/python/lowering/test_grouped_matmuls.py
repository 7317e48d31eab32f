"""aten._grouped_mm against a loop over its groups, with gradients, on one rank and sharded."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from mixtures import looped
from ranks import mesh_of, on

pytestmark = pytest.mark.gpu_first

grouped_mm = torch.nn.functional.grouped_mm


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def small_integers(*shape, dtype=torch.float32):
    """Their products and sums are exact, even in bfloat16."""
    return torch.randint(-2, 3, shape).to(dtype).requires_grad_()


def in_every_form(multiply, x, y, w, offs):
    return [
        multiply(x, w, offs=offs),
        multiply(y, w.mT, offs=offs).mT,
        multiply(x.T, y, offs=offs),
        multiply(x.T, y, offs=offs).mT,
        multiply(w, y.T, offs=offs),
        multiply(w, w.mT),
        multiply(x[:, ::2], w[:, ::2, 1:], offs=offs),
    ]


def assert_same_with_gradients(actual, expected, leaves):
    assert_close(actual, expected, rtol=0, atol=0)
    tangents = [torch.randint_like(each, -1, 2) for each in expected]
    gradients = (torch.autograd.grad(side, leaves, tangents) for side in (actual, expected))
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.also_on_double
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_form_with_groups_that_are_empty_uneven_or_end_early(dtype):
    leaves = [small_integers(*shape, dtype=dtype) for shape in ((9, 4), (9, 5), (3, 4, 5))]
    compiled = dtm.compile(lambda *operands: in_every_form(grouped_mm, *operands))
    for ends in [(3, 6, 9), (1, 8, 9), (0, 0, 9), (2, 2, 7), (0, 0, 0)]:
        operands = *leaves, offsets(*ends)
        assert_same_with_gradients(compiled(*operands), in_every_form(looped, *operands), leaves)
    report = dtm.explain(compiled)
    assert (report.fallbacks, report.compilations) == ([], 1)


def test_the_number_of_rows_becomes_symbolic():
    compiled = dtm.compile(lambda *operands: in_every_form(grouped_mm, *operands)[:4])
    for ends in [(3, 6, 9), (1, 1, 7), (2, 2, 2), (1, 399, 400)]:
        leaves = [small_integers(*shape) for shape in ((ends[-1], 4), (ends[-1], 5), (3, 4, 5))]
        operands = *leaves, offsets(*ends)
        expected = in_every_form(looped, *operands)[:4]
        assert_same_with_gradients(compiled(*operands), expected, leaves)
    assert dtm.explain(compiled).compilations == 2


def random_offsets(groups, rows):
    """Uneven groups, some of them empty, and maybe rows after the last."""
    return torch.randint(rows + 1, (groups,)).sort().values.int()


@pytest.mark.also_on_double
@pytest.mark.parametrize(
    ("groups", "rows", "depth", "columns", "dtype"),
    [
        (3, 37, 264, 18, torch.bfloat16),
        pytest.param(70, 5, 40, 16, torch.float16, marks=pytest.mark.long),
        pytest.param(40, 40, 13, 35, torch.bfloat16, marks=pytest.mark.long),
    ],
)
def test_a_few_rows_read_only_the_weights_of_their_groups(groups, rows, depth, columns, dtype):
    def both_layouts(multiply, x, w, transposed, offs):
        return multiply(x, w, offs=offs), multiply(x, transposed.mT, offs=offs)

    compiled = dtm.compile(lambda *operands: both_layouts(grouped_mm, *operands))
    x = torch.randint(-2, 3, (rows, depth)).to(dtype)
    in_one = [offsets(*[0] * at, *[rows] * (groups - at)) for at in (0, groups - 1, groups)]
    for offs in *in_one, random_offsets(groups, rows), random_offsets(groups, rows - 2):
        w = torch.randint(-1, 2, (groups, depth, columns)).to(dtype)
        w[offs.diff(prepend=offsets(0)) == 0] = torch.nan
        operands = x, w, w.mT.contiguous(), offs
        assert_close(compiled(*operands), both_layouts(looped, *operands), rtol=0, atol=0)
    # The library's launches have no type in their name.
    assert all(each.name != "grouped_matmul" for each in dtm.explain(compiled).launches)
    for last in rows + 1, -1:
        with pytest.raises(dtm.Error, match=r"test_grouped_matmuls\.py:\d+.*offsets"):
            compiled(*operands[:3], offsets(*offs[:-1], last))


@pytest.mark.long
@pytest.mark.also_on_double
def test_a_symbolic_number_of_rows_chooses_between_our_kernel_and_the_library():
    compiled = dtm.compile(lambda x, w, offs: grouped_mm(x, w.mT, offs=offs))
    w = small_integers(4, 24, 16, dtype=torch.bfloat16).detach()
    for rows in 9, 7, 2, 48, 49, 300:
        x, offs = torch.randint(-2, 3, (rows, 16)).bfloat16(), random_offsets(4, rows)
        assert_close(compiled(x, w, offs), looped(x, w.mT, offs), rtol=0, atol=0)
    assert dtm.explain(compiled).compilations == 2


def test_the_loop_is_what_pytorch_computes():
    x, y, w, offs = torch.randn(8, 4), torch.randn(8, 12), torch.randn(3, 4, 12), offsets(1, 1, 8)
    for a, b in [(x, w), (x.T, y), (w, y.T)]:
        assert_close(looped(a, b, offs), grouped_mm(a, b, offs=offs))


@pytest.mark.also_on_double
def test_bad_offsets_are_an_error_at_the_users_line():
    x, w = torch.randn(6, 4), torch.randn(3, 4, 4)
    for multiply, right in [
        (lambda x, w, o: grouped_mm(x, w, offs=o), w),
        (lambda x, y, o: grouped_mm(x.T, y, offs=o), x),
    ]:
        compiled = dtm.compile(multiply)
        for ends in [(4, 2, 6), (-1, 2, 6), (2, 4, 7), (2**31 - 1, 0, -(2**31))]:
            with pytest.raises(dtm.Error, match=r"test_grouped_matmuls\.py:\d+.*offsets"):
                compiled(x, right, offsets(*ends))
        assert_close(compiled(x, right, offsets(2, 4, 6)), multiply(x, right, offsets(2, 4, 6)))


@pytest.mark.parametrize(
    ("right", "offs", "why"),
    [
        (torch.ones(3, 5, 4), offsets(1, 2, 3), "as many columns"),
        (torch.ones(2, 4, 4), offsets(1, 2, 3), "a matrix for each group"),
        (torch.ones(3, 4, 4), None, "needs offsets"),
        (torch.ones(3, 4, 4), torch.tensor([1, 2, 3]), "int32"),
        (torch.ones(3, 4, 4).double(), offsets(1, 2, 3), "one floating-point type"),
    ],
)
def test_operands_that_do_not_fit_are_refused(right, offs, why):
    with pytest.raises(dtm.Error, match=why):
        dtm.compile(grouped_mm)(torch.ones(6, 4), right, offs=offs)


def experts(multiply, x, up, down, offs):
    return multiply(multiply(x, up.mT, offs=offs).relu(), down.mT, offs=offs)


@pytest.mark.also_on_double
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.long)]
)
@pytest.mark.parametrize(
    ("count", "up", "down"),
    [(3, Shard(1), Shard(2)), (3, Shard(0), Shard(0)), (1, Shard(0), Shard(0))],
    ids=["columns and terms", "uneven experts", "a rank with no expert"],
)
@on("two_ranks")
def test_sharded_weights_and_their_gradients_never_move(count, up, down, dtype):
    torch.manual_seed(0)
    shapes = (9, 4), (count, 5, 4), (count, 4, 5)
    wholes = [small_integers(*shape, dtype=dtype) for shape in shapes]
    offs, placements = offsets(2, 3, 8)[-count:], [Replicate(), up, down]
    leaves = [
        dtm.redistribute(whole.detach(), placement, mesh_of(tp=2)).requires_grad_()
        for whole, placement in zip(wholes, placements, strict=True)
    ]
    compiled = dtm.compile(lambda *operands: experts(grouped_mm, *operands).full_tensor())
    actual, expected = compiled(*leaves, offs), experts(looped, *wholes, offs)
    assert_close(actual, expected)
    for result in (actual, expected):
        result.backward(expected.detach())
    assert [leaf.grad.placements for leaf in leaves] == [(each,) for each in placements]
    assert_close([leaf.grad.full_tensor() for leaf in leaves], [whole.grad for whole in wholes])
    assert [(c.kind, c.phase) for c in dtm.explain(compiled).collectives] == [
        ("all_reduce", phase) for phase in ("forward", "backward")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_experts_of_transformers_have_no_fallback(dtype):
    from transformers.integrations.moe import _grouped_mm

    leaves = small_integers(9, 8, dtype=dtype), small_integers(3, 8, 8, dtype=dtype)
    compiled, offs = dtm.compile(_grouped_mm), offsets(2, 2, 9)
    assert_same_with_gradients([compiled(*leaves, offs)], [_grouped_mm(*leaves, offs)], leaves)
    assert dtm.explain(compiled).fallbacks == []
