"""Code that was adapted to each rank's shapes gets an error, and code for one device gets none."""

import copy
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import get_world_size
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from ranks import mesh_of, on

PLAN = {"q": dtm.ColwiseParallel(), "out": dtm.RowwiseParallel()}
# With a divided count, each of these is valid on one rank's shard and on the whole tensor.
DOUBTFUL = {
    "inferred width": lambda m, q: q.view(*q.shape[:2], m.config.heads, -1),
    "computed width": lambda m, q: q.reshape(2, 3, m.config.heads, q.shape[-1] // m.config.heads),
    "a Size": lambda m, q: q.view(q.shape[:2] + torch.Size([m.config.heads, -1])),
    "unflatten": lambda m, q: q.unflatten(-1, (m.config.heads, -1)),
    "keywords": lambda m, q: torch.unflatten(q, sizes=(m.config.heads, -1), dim=2),
    "after other ops": lambda m, q: (q.mT.contiguous() * 2).mT.reshape(2, 3, m.config.heads, -1),
    "after a chunk": lambda m, q: (
        torch.cat([q, q], 1).chunk(2, 1)[0].view(2, 3, m.config.heads, -1)
    ),
    "from rows": lambda m, q: q.flatten(0, 1).view(2, 3, m.config.heads, -1),
}
# The reshape's line, and the ways out.
MESSAGE = r"(?s)^\S*test_local_shapes.py:\d+.*{}.*-1 for the count.*local_map"
UNCONFIRMED = MESSAGE.format("nothing confirms")


class Attention(nn.Module):
    def __init__(self, split=DOUBTFUL["inferred width"], heads=4, **attributes):
        super().__init__()
        self.split, self.config = split, types.SimpleNamespace(heads=heads)
        self.q, self.out = nn.Linear(16, 32), nn.Linear(32, 16)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        q = self.split(self, self.q(x)).transpose(1, 2)
        return self.out(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).reshape(2, 3, -1))


def export(model, ranks=2, plan=PLAN):
    return dtm.export(model, (torch.ones(2, 3, 16),), mesh={"tp": ranks}, plan=plan)


@pytest.mark.parametrize("split", DOUBTFUL)
def test_a_split_by_a_count_needs_its_width_confirmed(split):
    export(Attention(DOUBTFUL[split], head_dim=8))
    for heads, attributes in [(4, {}), (2, {}), (2, {"head_dim": 8})]:
        with pytest.raises(dtm.Error, match=UNCONFIRMED):
            export(Attention(DOUBTFUL[split], heads, **attributes))


def test_the_message_has_both_readings_and_its_remedies_work():
    with pytest.raises(dtm.Error, match=r"\(2, 3, 2, 16\).*size 16.*'q'.*2 shards.*infer 8\."):
        export(Attention(heads=2, window=16))
    export(Attention(lambda _, q: q.view(2, 3, -1, 8)))
    export(Attention(), plan=PLAN | {"q": dtm.ColwiseParallel(use_local_output=False)})


@pytest.mark.parametrize(
    "split, heads",
    [
        (DOUBTFUL["inferred width"], 1),
        (lambda m, q: q.view(2, -1, m.config.heads, 8), 2),
        (lambda m, q: q.view(2, 3, m.config.heads, -1, 4).flatten(2, 3), 2),
        (lambda m, q: q.view(2, 3, -1, 8).transpose(1, 2).reshape(2, m.config.heads, 3, -1), 2),
    ],
    ids=["down to one", "inferred length", "inferred group", "second reshape"],
)
def test_other_sizes_that_a_divided_count_would_change(split, heads):
    with pytest.raises(dtm.Error, match=UNCONFIRMED):
        export(Attention(split, heads, head_dim=8))


@pytest.mark.parametrize(
    "split",
    [
        lambda m, q: q.view(*q.shape[:2], m.config.heads, 8),
        lambda m, q: q.view(q.size(0), -1, m.config.heads, 8),
        lambda m, q: q.view(*q.shape[:2], q.shape[-1] // 8, 8),
        lambda m, q: q.view(2, 3, 2, -1, 8).flatten(2, 3),
        lambda m, q: q.view(-1, 8).view(2, 3, -1, 8),
        lambda m, q: q.view(2, 3, -1, 8).flatten(2).view(2, 3, m.config.heads, -1),
        lambda m, q: q.view(2, 3, -1, 8).view(2, 3, m.config.heads, 2, -1).flatten(3),
        lambda m, q: torch.cat([q, q], -1).view(2, 3, 2, -1)[:, :, 0].reshape(2, 3, -1, 8),
    ],
)
def test_splits_with_one_meaning_need_nothing(split):
    export(Attention(split))


def test_only_what_would_be_a_shard_is_in_doubt():
    export(Attention(), ranks=1)
    export(Attention(), plan={"q": "colwise_gather_output"})
    export(Attention(), plan={"q": dtm.RowwiseParallel()})
    export(Attention(), plan={"q": dtm.ColwiseParallel(output_layouts=Shard(1))})


def rotated(m, q):
    pairs = torch.view_as_complex(q.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * m.angles.view(1, 1, 1, pairs.shape[-1])).flatten(3)


@pytest.mark.parametrize(
    "use", [lambda m, q: q * m.table[:3, None], lambda m, q: m.norm(q), rotated]
)
def test_a_table_or_a_weight_confirms_the_width(use):
    def split(m, q):
        keys, values = (q.view(2, 3, m.config.heads, -1) for _ in range(2))
        return use(m, keys) + values

    angles = torch.ones(4, dtype=torch.complex64)
    parts = {"table": torch.ones(5, 8), "norm": nn.RMSNorm(8), "angles": angles}
    export(Attention(split, **parts))
    with pytest.raises(dtm.Error, match=UNCONFIRMED + ".*A later op failed"):
        export(Attention(split, heads=2, **parts))


@pytest.mark.parametrize(
    "use",
    [
        lambda m, q: q * torch.arange(q.shape[-1]).cos(),
        lambda m, q: q * m.table[: q.shape[-1]],
        lambda m, q: q * m.table.view(4, 16)[0, : q.shape[-1]],
        lambda m, q: q * m.q.weight.new_ones(q.shape[-1]),
        lambda m, q: q + q.sum(0),
    ],
)
def test_a_size_that_follows_the_split_does_not_confirm_it(use):
    model = Attention(lambda m, q: use(m, q.view(2, 3, 2, -1)), table=torch.ones(64))
    with pytest.raises(dtm.Error, match=UNCONFIRMED):
        export(model)


def computed_beside_a_window(m, q):
    q = q * m.window
    batch, length, width = q.shape
    width //= m.config.heads
    return q.view(batch, length, m.config.heads, width).clamp(max=16)


def stated_in_a_variable(m, q):
    shape = (*q.shape[:2], m.config.heads, m.width)
    return q.view(shape)


@pytest.mark.parametrize("split", [DOUBTFUL["computed width"], computed_beside_a_window])
def test_a_number_that_the_reshape_does_not_use_does_not_confirm_a_computed_width(split):
    with pytest.raises(dtm.Error, match=UNCONFIRMED):
        export(Attention(split, heads=2, window=16))


def test_a_width_may_reach_the_reshape_through_a_variable():
    export(Attention(stated_in_a_variable, width=8))


def test_a_closure_states_a_width_unless_the_call_has_computed_it():
    def split_into(width):
        return lambda m, q: q.view(*q.shape[:2], m.config.heads, width)

    def computes(m, q):
        width = q.shape[-1] // m.config.heads
        return next(q.view(2, 3, m.config.heads, width) for _ in range(1))

    export(Attention(split_into(8)))
    with pytest.raises(dtm.Error, match=UNCONFIRMED):
        export(Attention(computes, heads=2))


def test_a_reshape_to_one_ranks_share_is_explained():
    def split(m, q):
        return q.view(2, 3, m.config.heads, 8)

    with pytest.raises(dtm.Error, match=MESSAGE.format("one rank's share")):
        export(Attention(split, heads=2))
    with pytest.raises(RuntimeError, match="invalid for input") as raised:
        export(Attention(split, heads=3))
    assert "rank's" not in str(raised.value)


@on("two_ranks")
def test_a_count_that_is_divided_in_a_config_after_the_first_call():
    model, x = Attention(head_dim=8), torch.randn(2, 3, 16)
    expected = model(x)
    dtm.parallelize_module(model, mesh_of(tp=2), PLAN)
    assert_close(model(x), expected)
    model.config.heads //= 2
    with pytest.raises(dtm.Error, match=UNCONFIRMED):
        model(x)
    # A count that the code does not split by is harmless.
    model.split = lambda _, q: q.view(2, 3, -1, 8)
    assert_close(model(x), expected)


@on("four_ranks")
def test_asking_for_the_number_of_ranks():
    mesh, x = mesh_of(dp=2, tp=2), torch.randn(2, 3, 16)
    tp, dp, group = mesh["tp"], mesh["dp"], mesh.get_group("tp")
    reference = Attention()
    model = dtm.parallelize_module(copy.deepcopy(reference), tp, PLAN)
    for size in (
        lambda: tp.size(),
        lambda: tp.shape[0],
        lambda: mesh.size(1),
        lambda: group.size(),
        lambda: dist.get_world_size(group),
        lambda: get_world_size() // 2,
    ):
        model.split = lambda m, q, size=size: q.view(2, 3, m.config.heads // size(), -1)
        with pytest.raises(dtm.Error, match=MESSAGE.format("asks for the number of ranks")):
            model(x)

    def own_heads(q):
        return q.view(2, 3, 4 // tp.size(), -1)

    # A local_map may ask, and so may any code about ranks that are not the mesh's.
    split = dtm.local_map(own_heads, [Shard(2)], ([Shard(2)],))
    model.split = lambda _, q: split(q) * dp.size() / mesh.size(0)
    assert_close(model(x), reference(x))


def test_stock_models_that_split_by_their_head_count_raise_no_alarm():
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 64, "vocab_size": 11, "use_cache": False}
    tokens = torch.ones(2, 4, dtype=torch.long)
    for name in ("falcon", "gpt_neox", "bloom"):
        config = transformers.AutoConfig.for_model(name, **sizes)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config).eval()
        linear = [path for path, each in model.named_modules() if isinstance(each, nn.Linear)]
        plan = dict.fromkeys(linear, dtm.ColwiseParallel())
        for ranks in (2, 3):
            assert "shard(0)" in str(dtm.export(model, (tokens,), mesh={"tp": ranks}, plan=plan))
    # A script's own division is still seen in them.
    model.h[0].self_attention.num_heads //= 2
    with pytest.raises(dtm.Error, match=r"modeling_bloom.py:\d+.*one rank's share"):
        dtm.export(model, (tokens,), mesh={"tp": 2}, plan=plan)
