"""Key/value caches and other stateful arguments, and `generate`."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close
from transformers import StaticCache

import dtensor_mlir as dtm
from dtensor_mlir._core.growing import GrowingTensor
from dtensor_mlir._core.torch_internals import local_of
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on

pytestmark = pytest.mark.gpu_first

# Three key/value heads, so that the cache's shards are uneven.
UNEVEN = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3}


def planned(name="llama", **changes):
    reference = small(name, initializer_range=0.5, **changes)
    reference.generation_config.eos_token_id = None
    model = copy.deepcopy(reference)
    plan = dtm.transformers_plan(model)
    return dtm.parallelize_module(model, mesh_of(tp=2), plan), reference


def prompt(batch, length):
    """Padded on the left, as batched generation needs."""
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(VOCABULARY, (batch, length)), "attention_mask": mask}


def assert_sharded_and_equal(ours, theirs):
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        for tensor, whole in ((layer.keys, expected.keys), (layer.values, expected.values)):
            assert isinstance(tensor, DTensor)
            assert tensor.placements == (Shard(1),)
            assert_close(tensor.full_tensor(), whole, atol=1e-4, rtol=1e-4)


def generate_both(models, inputs, caches=(None, None), **options):
    ours, theirs = (
        model.generate(
            **inputs,
            **{"max_new_tokens": 6} | options,
            **({"past_key_values": cache} if cache else {}),
            return_dict_in_generate=True,
        )
        for model, cache in zip(models, caches, strict=True)
    )
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_sharded_and_equal(ours.past_key_values, theirs.past_key_values)
    return ours, theirs


@pytest.mark.parametrize("cache", [None, pytest.param("static", marks=pytest.mark.variation)])
@on("two_ranks")
def test_generate_keeps_the_cache_sharded_and_stops_compiling(cache):
    models = planned(**UNEVEN)
    generate_both(models, prompt(2, 5), cache_implementation=cache)
    assert dtm.explain(models[0]).compilations == 2
    largest = max(collective.bytes for collective in dtm.explain(models[0]).collectives)
    assert largest <= 2 * (VOCABULARY + 1) * 4
    generate_both(models, prompt(2, 7), cache_implementation=cache)
    compiled = dtm.explain(models[0]).compilations
    generate_both(models, prompt(2, 9), cache_implementation=cache)
    assert dtm.explain(models[0]).compilations == compiled <= 4


@pytest.mark.variation
@on("two_ranks")
def test_a_cache_may_be_reordered_by_beam_search():
    generate_both(planned(**UNEVEN), prompt(2, 4), num_beams=3)


@pytest.mark.variation
@on("two_ranks")
@torch.no_grad()
def test_a_cache_may_be_copied_cropped_selected_and_used_again():
    models, inputs = planned(**UNEVEN), prompt(2, 8)
    caches = [copy.deepcopy(model(**inputs).past_key_values) for model in models]
    for cache in caches:
        cache.crop(-3)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([0, 3]))
    assert_sharded_and_equal(*caches)
    ours, _ = generate_both(models, inputs, caches)
    assert ours.past_key_values is caches[0]


@on("two_ranks")
def test_a_static_cache_may_be_reordered_reset_and_used_again():
    models = planned(num_hidden_layers=1)
    caches = [StaticCache(models[1].config, max_cache_len=12) for _ in models]
    for _ in range(2):
        with torch.inference_mode():
            generate_both(models, prompt(1, 4), caches, num_beams=2)
            for cache in caches:
                cache.reset()
    assert dtm.explain(models[0]).compilations <= 3


def case(name, cache, compilations, mark=pytest.mark.long):
    return pytest.param(name, cache, compilations, marks=mark)


@pytest.mark.parametrize(
    ("name", "cache", "compilations"),
    [
        case("mistral", None, 6, pytest.mark.variation),
        case("mistral", "static", 5),
        *(case(name, None, 6) for name in ("gemma2", "gemma3", "gpt_oss")),
        *(case(name, "static", 7) for name in ("gemma2", "gemma3", "gpt_oss")),
    ],
)
@on("two_ranks")
def test_a_sliding_window_takes_no_program_for_each_length(name, cache, compilations):
    """The window is 8 tokens. Every call decodes past it, from a prompt before, at or past it."""
    models, counts = planned(name), []
    for length in 3, 4, 12, 5, 6, 7, 8, 9, 21:
        generate_both(models, prompt(2, length), cache_implementation=cache, max_new_tokens=9)
        counts.append(dtm.explain(models[0]).compilations)
    assert counts[2] == counts[-1] <= compilations


@pytest.mark.long
@pytest.mark.parametrize("cache", [None, "static"])
@on("two_ranks")
def test_a_window_that_is_never_reached_costs_nothing(cache):
    models = planned("mistral", sliding_window=4096)
    for length in 3, 5, 9, 14:
        ours, _ = generate_both(models, prompt(2, length), cache_implementation=cache)
    assert dtm.explain(models[0]).compilations <= 4
    if cache is None:
        # The cache grows in place, as one with no window does.
        with torch.no_grad():
            step = {"input_ids": ours.sequences[:, -1:], "past_key_values": ours.past_key_values}
            models[0](**step)
        assert type(local_of(ours.past_key_values.layers[0].keys)) is GrowingTensor


@pytest.mark.variation
@on("two_ranks")
def test_gpt2_generates():
    generate_both(planned("gpt2"), prompt(1, 3))


@dtm.register_stateful
class Memory:
    def __init__(self):
        self.rows, self.count = None, 0


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 5), nn.Linear(5, 4)

    def forward(self, x, memory):
        new = self.up(x)
        memory.rows = new if memory.rows is None else torch.cat([memory.rows, new])
        memory.count += x.shape[0]
        return self.down(memory.rows.sum(0) / memory.count), memory


@on("two_ranks")
def test_a_registered_class_is_written_back_and_carries_gradients():
    reference, ours, theirs = Remembers(), Memory(), Memory()
    plan = {"": dtm.NoParallel(use_local_output=True)}
    plan |= {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), plan)
    for _ in range(5):
        x = torch.randn(2, 4)
        (actual, returned), (expected, _) = model(x, ours), reference(x, theirs)
        assert_close(actual, expected)
        assert returned is ours
    assert (ours.count, ours.rows.placements) == (10, (Shard(1),))
    assert dtm.explain(model).compilations == 2
    (actual.sum() + expected.sum()).backward()
    assert_close(model.up.weight.grad.full_tensor(), reference.up.weight.grad)
    with torch.no_grad():
        ours.rows[1].zero_()
        assert not ours.rows.full_tensor()[1].any()
        with pytest.raises(dtm.Error, match="through an index of a dimension that is sharded"):
            ours.rows[:, 1].zero_()


def test_lists_and_dicts_that_the_code_changes_change_in_each_call():
    def step(x, queue, table):
        queue.append(queue.pop(0) + x)
        table["last"] = table.pop("first") * 2
        table["first"] = x
        return queue

    compiled = dtm.compile(step)
    ours, theirs = ([[torch.ones(2), torch.zeros(2)], {"first": torch.ones(2)}] for _ in range(2))
    for _ in range(4):
        x = torch.randn(2)
        assert compiled(x, *ours) is ours[0]
        step(x, *theirs)
        assert_close(ours, theirs)
        assert list(ours[1]) == list(theirs[1])
    assert dtm.explain(compiled).compilations == 2


def test_a_call_that_fails_leaves_its_arguments_as_they_were():
    def fails(items):
        items.append(items[0] + 1)
        return items[0].item()

    items = [first := torch.ones(())]
    with pytest.raises(dtm.Error, match="depends on a tensor's values"):
        dtm.compile(fails)(items)
    assert len(items) == 1
    assert items[0] is first


def test_only_a_class_with_attributes_can_be_stateful():
    with pytest.raises(dtm.Error, match="takes a class"):
        dtm.register_stateful(Memory())
