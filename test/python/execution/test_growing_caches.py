"""Caches that grow by `cat`: extended where they are, and never so that anyone could tell."""

import contextlib
import copy
import io
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from torch.utils.dlpack import from_dlpack, to_dlpack

import dtensor_mlir as dtm
from allocations import allocations
from dtensor_mlir._core.growing_internals import ignoring_subclasses
from dtensor_mlir._core.torch_internals import local_of
from dtensor_mlir._execution.program import Program
from hugging_face import VOCABULARY, small
from random_schedules import disabled
from ranks import mesh_of, on
from spreading import assert_matches, spread


@dtm.register_stateful
class Cache:
    def __init__(self, keys):
        self.keys = keys


def attend(x, cache):
    cache.keys = torch.cat([cache.keys, x * 2], 2)
    return F.scaled_dot_product_attention(x, cache.keys, cache.keys)


def tokens(count=1):
    return torch.randn(2, 3, count, 8)


def place_of(tensor):
    """Where a cache lies. Looking does not move it."""
    with ignoring_subclasses():
        local = local_of(tensor)
        return local.data_ptr(), local.stride()


def values_of(tensor):
    """A copy of a plain cache. Reading does not move it."""
    with ignoring_subclasses():
        return tensor.clone()


def count_moves(places):
    return sum(before != after for before, after in itertools.pairwise(places))


class Twins:
    """A cache that compiled code extends, beside one that PyTorch does."""

    step = staticmethod(dtm.compile(attend))

    def __init__(self, ours, theirs):
        self.ours, self.theirs = Cache(ours), Cache(theirs)

    @staticmethod
    def started():
        twins = Twins(keys := tokens(6), keys.clone())
        twins.advance()
        return twins

    def advance(self):
        x = tokens()
        assert_close(self.step(x, self.ours), attend(x, self.theirs))
        self.check()

    def check(self):
        assert_close(values_of(self.ours.keys), self.theirs.keys, rtol=0, atol=0)

    def derived(self, function):
        return Twins(function(self.ours.keys), function(self.theirs.keys))


@pytest.fixture(autouse=True)
def _for_this_target(on_double, compiled={}):  # noqa: B006
    Twins.step = staticmethod(compiled.setdefault(on_double, dtm.compile(attend)))


@pytest.mark.also_on_double
def test_a_cache_moves_only_when_its_length_has_doubled():
    twins, places = Twins.started(), []
    for _ in range(50):
        twins.advance()
        places.append(place_of(twins.ours.keys))
    # It has room for 14 rows, then 30, then 62.
    assert count_moves(places) == 2
    assert dtm.explain(Twins.step).compilations == 1


def alias_of(tensor):
    """This calls no `__torch_function__` of `tensor`."""
    alias = torch.empty(0)
    alias.data = tensor
    return alias


HOLDERS = {
    "itself": lambda keys: keys,
    "detached": torch.Tensor.detach,
    "cropped": lambda keys: keys[:, :, :-2],
    "reordered": lambda keys: keys.index_select(0, torch.tensor([1, 0])),
    "copied": copy.deepcopy,
    "pickled": lambda keys: pickle.loads(pickle.dumps(keys)),
    "assigned to data": alias_of,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_two_continuations_of_one_prefix_stay_apart(holder, mode):
    with mode():
        first = Twins.started()
        second = first.derived(HOLDERS[holder])
        for twins, other in [(first, second), (second, first)] * 2:
            twins.advance()
            for keys in twins.ours.keys, twins.theirs.keys:
                keys.add_(1)
            other.check()


WRITES = {
    "view": lambda keys: keys.view(-1)[::3].mul_(2),
    "reshape": lambda keys: keys.reshape(2, 3, -1).mul_(2),
    "flatten": lambda keys: keys.flatten(2).mul_(2),
    "contiguous": lambda keys: keys.contiguous().mul_(2),
    "of a slice": lambda keys: keys[1].flatten(1).mul_(2),
    "of a result": lambda keys: keys.copy_((keys * 2).view(2, 3, -1).view_as(keys)),
    "out": lambda keys: torch.index_select(keys * 2, 0, torch.tensor([1, 0]), out=keys),
    "as_subclass": lambda keys: keys.as_subclass(torch.Tensor).reshape(-1).mul_(2),
    "numpy": lambda keys: keys.numpy().reshape(-1).fill(3),
    "compiled": dtm.compile(lambda keys: keys.view(-1).mul_(2).sum()),
    "torch.compile": torch.compile(
        lambda keys: keys.view(-1).mul_(2).sum(), backend="eager", fullgraph=True
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outside_code_finds_a_contiguous_tensor(write, mode):
    with mode():
        twins = Twins.started()
        if write == "torch.compile":  # Its program stops growing in place, so it gets its own.
            twins.step = dtm.compile(attend)
        for _ in range(2):
            twins.advance()
            WRITES[write](keys := twins.ours.keys), WRITES[write](twins.theirs.keys)
            assert twins.ours.keys is keys
            assert (type(keys), keys.stride()) == (torch.Tensor, twins.theirs.keys.stride())
            twins.check()


def test_torch_compile_does_not_compile_again_for_each_step():
    graphs, twins = [], Twins(keys := tokens(6), keys.clone())
    twins.step = dtm.compile(attend)
    total = torch.compile(
        lambda keys: keys.view(-1).sum(),
        backend=lambda graph, _: graphs.append(graph) or graph,
        dynamic=True,
    )
    for _ in range(6):
        twins.advance()
        assert_close(total(twins.ours.keys), twins.theirs.keys.sum())
    assert len(graphs) <= 2


@pytest.mark.parametrize("keeps_old", [False, True])
def test_another_thread_may_read_a_cache_during_a_call(keeps_old):
    twins, seen, run = Twins.started(), [], Program.run
    for _ in range(2):
        twins.advance()
    expected = twins.theirs.keys

    def read():
        keys = twins.ours.keys
        assert_close(keys.view(-1), expected.view(-1))
        seen.append(keys if keeps_old else None)

    def read_and_run(program, buffers):
        with ThreadPoolExecutor() as pool:
            pool.submit(read).result()
        run(program, buffers)

    with mock.patch.object(Program, "run", read_and_run):
        twins.advance()
    assert len(seen) == 1
    twins.advance()


@on("two_ranks")
def test_torch_load_reads_a_saved_sharded_cache():
    mesh, compiled, theirs = mesh_of(tp=2), dtm.compile(attend), Cache(tokens(6))
    ours = SimpleNamespace(keys=spread(theirs.keys, mesh, Shard(1)))
    for x in tokens(2).split(1, 2):
        compiled(spread(x, mesh, Shard(1)), ours), attend(x, theirs)
    torch.save(ours.keys, file := io.BytesIO())
    assert_matches(torch.load(io.BytesIO(file.getvalue())), theirs.keys)


def test_asking_for_the_shape_or_reordering_leaves_a_cache_where_it_is():
    twins = Twins.started()
    before = place_of(twins.ours.keys)
    for ask in (
        lambda t: (t.shape, t.size(2), t.ndim, t.numel(), len(t), t.dtype, t.device, t.is_cuda),
        lambda t: t.index_select(0, torch.tensor([1, 0])).view(-1).tolist(),
    ):
        assert ask(twins.ours.keys) == ask(twins.theirs.keys)
        twins.advance()
        assert place_of(twins.ours.keys) == before


def test_a_cache_that_compiled_code_reaches_by_name():
    twins = Twins.started()
    ours, theirs = twins.ours.keys, twins.theirs.keys
    assert_close(dtm.compile(lambda: ours.view(6, -1) * 2)(), theirs.view(6, -1) * 2)
    twins.advance()


@pytest.mark.parametrize("make", [torch.Tensor, lambda keys: torch.empty(0).set_(keys)])
def test_an_alias_that_calls_no_torch_function_is_contiguous(make):
    twins = Twins.started()
    for keys in twins.ours.keys, twins.theirs.keys:
        make(keys).reshape(-1).add_(1)
    twins.advance()


@pytest.mark.parametrize("make", [alias_of, lambda keys: from_dlpack(to_dlpack(keys))])
def test_an_alias_that_was_made_unseen_stays_one(make):
    twins = Twins.started()
    alias = make(twins.ours.keys)
    twins.ours.keys.reshape(-1).add_(1)
    assert_close(alias, twins.theirs.keys + 1)


def test_an_unseen_alias_that_cannot_follow_its_cache_is_an_error():
    twins = Twins.started()
    part = alias_of(twins.ours.keys)[0]
    with pytest.raises(dtm.Error, match="still uses its memory"):
        twins.ours.keys.reshape(-1)
    del part
    assert_close(twins.ours.keys, twins.theirs.keys)


def test_a_returned_view_of_a_cache_stays_one():
    def step(x, cache):
        attend(x, cache)
        return cache.keys[:, :, -1]

    twins, compiled = Twins.started(), dtm.compile(step)
    for _ in range(2):
        x = tokens()
        compiled(x, twins.ours).zero_(), step(x, twins.theirs).zero_()
        twins.check()


CHANGES = {
    "reset": lambda cache: setattr(cache, "keys", cache.keys.new_ones(2, 3, 4, 8)),
    "cropped": lambda cache: setattr(cache, "keys", cache.keys[:, :, :-2]),
    "reordered": lambda cache: setattr(cache, "keys", cache.keys.flip(0)),
    "resized": lambda cache: cache.keys.resize_(2, 3, 5, 8),
    "data swapped": lambda cache: setattr(cache.keys, "data", cache.keys.data.sin()),
    "data cropped": lambda cache: setattr(cache.keys, "data", cache.keys.data[:, :, 1:]),
    "data wider": lambda cache: setattr(cache.keys, "data", cache.keys.data.double()),
    "transposed": lambda cache: setattr(cache, "keys", cache.keys.mT.contiguous().mT),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "context",
    [pytest.param(contextlib.nullcontext, marks=pytest.mark.variation), ignoring_subclasses],
)
def test_one_layer_of_many_changes_between_steady_calls(change, context):
    def step(x, layers):
        for layer in layers:
            layer.keys = torch.cat([layer.keys, x.to(layer.keys.dtype)], 2)
        return [layer.keys.sum(2) for layer in layers]

    compiled, ours = dtm.compile(step), [Cache(tokens(8)) for _ in range(5)]
    theirs = copy.deepcopy(ours)
    for index in range(7):
        if index == 4:
            # With `__torch_function__` off, the cache is changed as it lies in memory.
            with context():
                CHANGES[change](ours[3])
            theirs[3].keys = values_of(ours[3].keys)
        x = tokens()
        assert_close(compiled(x, ours), step(x, theirs))
    assert_close([each.keys for each in ours], [each.keys for each in theirs], rtol=0, atol=0)


def test_a_cache_grows_in_place_beside_one_that_is_written():
    def step(x, cache, total):
        return attend(x, cache) + total.add_(x)

    twins, compiled, places = Twins.started(), dtm.compile(step), []
    totals = torch.zeros(2, 2, 3, 1, 8)
    for x in tokens(4).split(1, 2):
        assert_close(compiled(x, twins.ours, totals[0]), step(x, twins.theirs, totals[1]))
        places.append(place_of(twins.ours.keys))
    assert count_moves(places) == 0


def test_a_cropped_cache_leaves_the_longer_one_as_it_was():
    longer = Twins.started()
    longer.derived(HOLDERS["cropped"]).advance()
    longer.check()


def test_an_old_value_that_autograd_has_saved_stays_as_it_was():
    twins, weight = Twins.started(), torch.ones((), requires_grad=True)
    loss, expected = (twins.ours.keys * weight).sum(), twins.theirs.keys.sum()
    twins.advance()
    twins.ours.keys.zero_()
    assert_close(torch.autograd.grad(loss, weight)[0], expected)


def test_a_cache_from_inference_mode_can_go_on_outside_it():
    with torch.inference_mode():
        twins = Twins.started()
    twins.advance()
    assert not twins.ours.keys.is_inference()


def test_two_caches_that_share_a_prefix_in_one_call():
    def step(x, first, second):
        return attend(x, first) + attend(-x, second)

    first = Twins.started()
    second, x = first.derived(torch.Tensor.detach), tokens()
    actual = dtm.compile(step)(x, first.ours, second.ours)
    assert_close(actual, step(x, first.theirs, second.theirs))
    first.check()
    second.check()


def test_a_call_that_fails_leaves_the_cache_as_it_was():
    def step(table, index, cache):
        return attend(table.index_select(2, index), cache)

    twins = Twins.started()
    with pytest.raises(dtm.Error, match="out of range"):
        dtm.compile(step)(tokens(2), torch.tensor([5]), twins.ours)
    twins.check()
    twins.advance()


def test_a_cache_is_copied_if_in_place_is_disabled():
    twins = Twins.started()
    twins.step, before = dtm.compile(attend), place_of(twins.ours.keys)
    with disabled("in-place"):
        twins.advance()
        twins.advance()
    assert place_of(twins.ours.keys) != before
    assert twins.ours.keys.is_contiguous()


def in_a_list(x, caches):
    old, count = caches[0]
    caches[0] = torch.cat([old, x, -x], -1), count + 2
    return caches[0][0].view(-1).sum() + old.amax()


def written_afterwards(x, caches):
    caches[0] = torch.cat([caches[0][0], x], -1).mul_(0.5), 0
    return x + 1


@pytest.mark.parametrize(("step", "grows"), [(in_a_list, True), (written_afterwards, False)])
def test_a_list_whose_last_dimension_grows(step, grows):
    compiled, places = dtm.compile(step), []
    ours, theirs = ([(torch.ones(3, 16), 16)] for _ in range(2))
    for _ in range(4):
        x = torch.randn(3, 2)
        assert_close(compiled(x, ours), step(x, theirs))
        assert_close((values_of(ours[0][0]), ours[0][1]), theirs[0])
        places.append(place_of(ours[0][0]))
    assert count_moves(places) == (0 if grows else 3)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 5), nn.Linear(5, 4)
        self.rows = None

    def forward(self, x):
        new = self.up(x)
        self.rows = new if self.rows is None else torch.cat([self.rows, new], 1)
        return self.down(self.rows.mean(1))


@on("two_ranks")
@torch.no_grad()
def test_a_module_may_keep_its_own_sharded_cache():
    reference, places = Remembers(), []
    plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), plan)
    for length in 8, 1, 1, 1, 1, 1:
        x = torch.randn(2, length, 4)
        assert_close(model(x), reference(x))
        places.append(place_of(model.rows))
    assert count_moves(places[1:]) == 0
    for each in model, reference:
        each.rows.reshape(-1).mul_(2)
    assert_close(model(x), reference(x))
    assert dtm.explain(model).compilations == 2


@pytest.mark.parametrize("placement", [Replicate(), Shard(2)], ids=str)
@on("two_ranks")
def test_a_cache_takes_the_layout_of_its_new_rows(placement):
    mesh, compiled, theirs = mesh_of(tp=2), dtm.compile(attend), Cache(tokens(6))
    ours = Cache(spread(theirs.keys, mesh, placement))
    for _ in range(4):
        x = tokens()
        assert_matches(compiled(spread(x, mesh, Shard(1)), ours), attend(x, theirs))
        assert_matches(ours.keys, theirs.keys)
        # Only one rank keeps the old value, so only that one copies.
        _kept = ours.keys if mesh.get_rank() == 0 else None
    assert ours.keys.placements == (Shard(1),)
    assert_close(ours.keys.reshape(2, 3, -1).full_tensor(), theirs.keys.view(2, 3, -1))


SHARDED_WRITES = {
    "view": lambda keys: keys.view(2, 3, -1).mul_(2),
    "reshape": WRITES["reshape"],
    "contiguous": WRITES["contiguous"],
    "local": lambda keys: (keys.to_local() if isinstance(keys, DTensor) else keys).view(-1).mul_(2),
}


@pytest.mark.parametrize("write", SHARDED_WRITES)
@pytest.mark.parametrize("holder", ["stateful", "namespace"])
@on("two_ranks")
def test_outside_code_finds_a_sharded_cache_contiguous(write, holder):
    mesh, compiled, theirs = mesh_of(tp=2), dtm.compile(attend), Cache(tokens(6))
    keys = spread(theirs.keys, mesh, Shard(1))
    ours = Cache(keys) if holder == "stateful" else SimpleNamespace(keys=keys)
    for _ in range(2):
        places = []
        for x in tokens(3).split(1, 2):
            assert_matches(compiled(spread(x, mesh, Shard(1)), ours), attend(x, theirs))
            places.append(place_of(ours.keys))
        assert count_moves(places[1:]) == 0
        SHARDED_WRITES[write](ours.keys), SHARDED_WRITES[write](theirs.keys)
        assert_matches(ours.keys, theirs.keys)
        assert ours.keys.is_contiguous()
        assert ours.keys.to_local().is_contiguous()


@pytest.mark.also_on_double
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.variation), 2])
@on("two_ranks")
@torch.no_grad()
def test_a_decoding_step_neither_copies_nor_allocates_for_the_cache(ranks):
    reference = small("llama", num_attention_heads=8, num_key_value_heads=4, head_dim=16)
    model, mesh = copy.deepcopy(reference), mesh_of(dp=2 // ranks, tp=ranks)["tp"]
    dtm.parallelize_module(model, mesh, dtm.transformers_plan(model))
    ids, caches, places = torch.randint(VOCABULARY, (2, 260)), [None, None], []
    for step in ids.split([256, 1, 1, 1, 1], 1):
        expected = reference(step, past_key_values=caches[1])
        with allocations() as changes:
            actual = model(step, past_key_values=caches[0])
        assert_close(actual.logits, expected.logits)
        caches = actual.past_key_values, expected.past_key_values
        places.append([place_of(t) for each in caches[0].layers for t in (each.keys, each.values)])
    assert count_moves(places[1:]) == 0
    report, one_cache = dtm.explain(model), caches[1].layers[0].keys.nbytes // ranks
    assert report.compilations == 2
    (memory,) = report.memory
    assert memory.parts["results"] + memory.parts["workspace"] < one_cache
    # A GPU allocates its workspace in each call, with room for the libraries.
    if "GPU" not in report.text("summary"):
        assert max(changes) < one_cache


READERS = {
    "attention": lambda q, k: F.scaled_dot_product_attention(q, k, k),
    "matmul": lambda q, k: q @ k.mT,
    "grouped": lambda q, k: (torch.stack([q, -q], 2) * k[:, :, None]).sum(-1),
    "flattened": lambda q, k: torch.bmm(q.flatten(0, 1), k.view(6, -1, 8).mT),
    "window": lambda q, k: F.scaled_dot_product_attention(q, k[:, :, -9:], k[:, :, -9:]),
    "one_head": lambda q, k: q[:, 1] @ k[:, 1].mT,
}


@pytest.mark.parametrize("reader", READERS)
def test_views_of_a_cache_are_read_in_place(reader):
    def step(x, cache):
        cache.keys = torch.cat([cache.keys, x], 2)
        return READERS[reader](x, cache.keys)

    compiled, ours = dtm.compile(step), Cache(tokens(200))
    theirs = copy.deepcopy(ours)
    for x in tokens(3).split(1, 2):
        assert_close(compiled(x, ours), step(x, theirs))
    (memory,) = dtm.explain(compiled).memory
    assert memory.parts["workspace"] < theirs.keys.nbytes / 2
