"""transformers' `generate_batch` and its manager, against one device."""

import copy
import functools
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
from dtensor_mlir._compat.versions import transformers_version
from dtensor_mlir.integrations.transformers.paged_cache import Group, PagedCache
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on

pytestmark = pytest.mark.skipif(transformers_version() < (5, 27), reason="it needs 5.27")

# The probe of the keys' layout, a step of one token, and all other steps.
COMPILATIONS = 3
MANY_BLOCKS = 2**14


def planned(name="llama", mesh=None, **changes):
    reference = small(name, initializer_range=0.5, **changes)
    model = copy.deepcopy(reference)
    dtm.parallelize_module(model, mesh or mesh_of(tp=2), dtm.transformers_plan(model))
    return model, reference


@functools.cache
def llamas():
    """Several tests share these, and so their programs."""
    return planned()


def prompts(*lengths):
    return [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths]


def configs(generation=None, **batching):
    generation = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1} | (generation or {})
    batching = {"num_blocks": 64, "page_size": 8, "max_batch_tokens": 16} | batching
    return {
        "generation_config": transformers.GenerationConfig(**generation),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**batching),
    }


def tokens_of(model, inputs, generation=None, **batching):
    results = model.generate_batch(inputs, **configs(generation, **batching)).values()
    assert results
    assert [each.error for each in results if each.error] == []
    return [each.generated_tokens for each in results]


def assert_moves_no_cache(report):
    """For a cache of `MANY_BLOCKS`, which is nearly all of a step's inputs."""
    (memory,) = report.memory
    assert memory.parts["inputs"] > 2**22
    assert memory.parts["workspace"] + memory.parts["results"] < memory.parts["inputs"] / 4
    assert max(each.bytes for each in report.collectives) < 2**14


def on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.variation
@on("two_ranks")
def test_any_mix_of_requests_takes_three_compilations():
    model, reference = llamas()
    shared = prompts(17)[0]
    for inputs, options in [
        (prompts(5, 19, 3, 9, 30), {}),
        (prompts(7), {"num_blocks": None, "max_memory_percent": 1e-3}),
        ([shared + each for each in prompts(1, 4, 9)], {"max_requests_per_batch": 2}),
        # The cache is too small for all of these, so some start again.
        (prompts(14, 15, 13), {"num_blocks": 6}),
    ]:
        assert tokens_of(model, inputs, **options) == tokens_of(reference, inputs, **options)
    report = dtm.explain(model)
    assert (report.compilations, report.eager_modules) == (COMPILATIONS, [])


def assert_sharded_and_in_place():
    model, reference = llamas()
    inputs, sizes = prompts(5, 9), []
    for each in model, reference:
        with each.continuous_batching_context_manager(**configs(num_blocks=MANY_BLOCKS)) as manager:
            manager.add_requests(inputs)
            results = [manager.get_result(timeout=200) for _ in inputs]
            cache = manager.batch_processor.cache.cache_tensor
            assert cache.any()
            sizes.append((cache.nbytes, {r.request_id: r.generated_tokens for r in results}))
    (ours, tokens), (whole, expected) = sizes
    assert (2 * ours, tokens) == (whole, expected)
    assert_moves_no_cache(dtm.explain(model))


@pytest.mark.variation
def test_the_cache_is_sharded_and_written_in_place(two_ranks):
    two_ranks.run(assert_sharded_and_in_place)


@pytest.mark.long
def test_the_cache_is_sharded_and_written_in_place_on_the_double(two_doubles):
    two_doubles.run(assert_sharded_and_in_place)


@pytest.mark.variation
@on("two_ranks")
def test_ranks_that_are_seeded_apart_sample_and_fork_as_one_device():
    model, reference = llamas()
    inputs, sampling = prompts(5, 9), {"do_sample": True, "num_return_sequences": 2}
    sampled = []
    for each in model, reference:
        torch.manual_seed(dist.get_rank())
        sampled.append(tokens_of(each, inputs, sampling | {"temperature": 4.0}))
    assert len(set(map(tuple, sampled[0]))) == 4
    assert sampled[0] == on_all_ranks(sampled[1])[0]

    # A manager that is kept is not seeded again.
    for _ in range(2):
        torch.manual_seed(dist.get_rank())
        results = model.generate_batch(inputs, **configs(sampling), persistent_manager=True)
        first, second = on_all_ranks([(r.error, r.generated_tokens) for r in results.values()])
        assert first == second
        assert [error for error, _ in first] == [None] * 4
    model.destroy_cached_continuous_batching_manager()


@pytest.mark.variation
@on("two_ranks")
def test_requests_that_reach_the_first_rank_over_time_are_served_by_all():
    model, reference = llamas()
    inputs = prompts(5, 9, 20, 2)
    with torch.inference_mode(), model.continuous_batching_context_manager(**configs()) as manager:
        for number, each in enumerate(inputs if dist.get_rank() == 0 else ()):
            manager.add_request(each, request_id=str(number))
            time.sleep(0.002)
        results = sorted(
            (manager.get_result(timeout=200) for _ in inputs), key=lambda r: r.request_id
        )
    assert [each.generated_tokens for each in results] == tokens_of(reference, inputs)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", {"first_k_dense_replace": 2}),
        ("llama", {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3}),
        ("llama", {"num_key_value_heads": 1}),
    ],
)
@on("two_ranks")
def test_windows_latents_and_uneven_heads(name, changes):
    model, reference = planned(name, **changes)
    inputs = prompts(5, 19, 3, 9)
    assert tokens_of(model, inputs, num_blocks=MANY_BLOCKS) == tokens_of(reference, inputs)
    assert dtm.explain(model).compilations <= COMPILATIONS
    assert_moves_no_cache(dtm.explain(model))


@pytest.mark.long
@on("four_ranks")
def test_data_parallel_replicas_serve_their_own_requests():
    mesh = mesh_of(dp=2, tp=2)
    model, reference = planned(mesh=mesh["tp"], num_hidden_layers=1)
    inputs = [prompts(5, 9), prompts(20, 3, 4)][mesh["dp"].get_local_rank()]
    assert tokens_of(model, inputs) == tokens_of(reference, inputs)


@pytest.mark.long
@on("four_ranks")
def test_there_may_be_more_ranks_than_key_heads():
    model, reference = planned(mesh=mesh_of(tp=4))
    inputs = prompts(5, 9)
    assert tokens_of(model, inputs, num_blocks=MANY_BLOCKS) == tokens_of(reference, inputs)
    assert_moves_no_cache(dtm.explain(model))


def test_groups_whose_tokens_differ_in_size_share_one_pool():
    groups = Group((0,), 4, False, False), Group((1,), 4, False, False)
    places = [torch.tensor([1, 2]), torch.tensor([8, 9])]
    cache = PagedCache(torch.zeros(64, 2, 3), places, places, groups)
    stored = [torch.randn(2, 1, 2, 2, 3), torch.randn(2, 1, 4, 2, 3)]
    for layer, (keys, values) in enumerate(stored):
        assert_close(cache.update(keys, values, layer), (keys, values))
    # Each head of the pool has those of a layer that are on the same rank.
    assert_close(cache.pool[16:18, 1], stored[1][0, 0, 2:, 0])


@on("two_ranks")
def test_what_cannot_be_served_is_refused():
    model, _ = planned()
    model.config._attn_implementation = "flex_attention"
    with pytest.raises(dtm.Error, match="with flex_attention cannot be compiled"):
        model.generate_batch(prompts(3), **configs())
    model = small("llama")
    plan = {"model.embed_tokens": dtm.RowwiseParallel(input_layouts=Shard(0))}
    dtm.parallelize_module(model, mesh_of(tp=2), plan)
    with pytest.raises(dtm.Error, match="serve the same requests"):
        model.generate_batch(prompts(3), **configs())


@on("two_ranks")
def test_cpu_ranks_share_the_memory_of_their_host():
    managers = [each.init_continuous_batching(**configs()) for each in planned()]
    ours, alone = (each.continuous_batching_config.max_memory_percent for each in managers)
    managers[0].destroy()
    assert ours == (alone / 2 if mesh_of(tp=2).device_type == "cpu" else alone)
