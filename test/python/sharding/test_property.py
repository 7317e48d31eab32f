"""Any plan gives the single-device answer: random models, plans, meshes, shapes and switches.

DTENSOR_MLIR_SEEDS=first:last runs other seeds, or more.
"""

import copy
import functools
import os
import random
import re
import subprocess

import pytest
import torch

import dtensor_mlir as dtm
from dtensor_mlir._runtime import native
from explained import is_skinny
from random_models import random_model
from random_schedules import Experts, disabled, random_costs, random_network, random_switches
from ranks import mesh_of
from spreading import assert_matches, spread

DEFAULT_SEEDS = range(16)
SEEDS = DEFAULT_SEEDS
if "DTENSOR_MLIR_SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["DTENSOR_MLIR_SEEDS"].split(":")))
RANK_MESHES = [{"tp": 2}, {"dp": 2, "tp": 2}, {"tp": 2}, {"tp": 4}]
LARGER_MESHES = [{"tp": 3}, {"dp": 2, "tp": 3}, {"a": 2, "b": 2, "c": 2}, {"dp": 1, "tp": 2}]


def network_cases(seeds):
    """Seeds, each with a `reduce_dtype`. Every third network is in bf16, and runs with two."""
    seeds = seeds[: (len(seeds) + 3) // 4]
    return [(seed, None) for seed in seeds] + [(s, torch.float32) for s in seeds if s % 3 == 2]


def costs_for(seed):
    """Half of the seeds keep the target's own."""
    return random_costs(seed) if seed // 4 % 2 else None


def compare_with_switches(compare, seed, axes):
    with disabled(random_switches(seed)):
        compare(seed, axes)


def run_on_ranks(request, compare, seed):
    axes = RANK_MESHES[seed % len(RANK_MESHES)]
    ranks = request.getfixturevalue("two_ranks" if axes == {"tp": 2} else "four_ranks")
    ranks.run(compare_with_switches, compare, seed, axes)


@torch.no_grad()
def compare_with_pytorch(seed, axes):
    mesh = mesh_of(**axes)
    model, plan, inputs = random_model(seed, mesh.shape)
    expected = model(*(x for x, _ in inputs))
    dtm.parallelize_module(model, mesh, plan, cost_model=costs_for(seed))
    actual = model(*(spread(x, mesh, *placements) for x, placements in inputs))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_matches(ours, theirs, rtol=1e-9, atol=1e-9)
    assert dtm.explain(model).fallbacks == []


@pytest.mark.also_on_double
@pytest.mark.parametrize("seed", SEEDS)
def test_matches_pytorch(request, seed):
    run_on_ranks(request, compare_with_pytorch, seed)


def compare_gradients(seed, axes):
    mesh = mesh_of(**axes)

    def differentiate(is_planned):
        model, plan, inputs = random_model(2_000_000 + seed, mesh.shape)
        if is_planned:
            dtm.parallelize_module(model, mesh, plan, cost_model=costs_for(seed))
        inputs = [(spread(x, mesh, *p) if is_planned else x).requires_grad_() for x, p in inputs]

        def loss(*inputs):
            total = sum(y.sin().sum() for y in model(*inputs))
            return total.full_tensor() if is_planned else total

        total = (dtm.compile(loss, cost_model=costs_for(seed)) if is_planned else loss)(*inputs)
        leaves = [*inputs, *model.parameters()]
        if not total.requires_grad:
            return []
        return torch.autograd.grad(total, leaves, allow_unused=True)

    for ours, theirs in zip(differentiate(True), differentiate(False), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_matches(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.also_on_double
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_gradients_match_pytorch(request, seed):
    run_on_ranks(request, compare_gradients, seed)


# How PyTorch says that a size does not fit the model's parameters or the shapes in its code.
MISFIT = re.compile("must match|cannot be multiplied|invalid for input")


def resized_calls(model, inputs, rng):
    """Arguments in which all dimensions of one size have another, and the model's results."""
    sizes = sorted({n for x in inputs for n in x.shape})
    for old in rng.sample(sizes, len(sizes)):
        for new in (old * 2, old * 6, old + 1, old + 6):
            shapes = [[new if n == old else n for n in x.shape] for x in inputs]
            call = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
            try:
                yield call, model(*call)
            except RuntimeError as error:
                if not MISFIT.search(str(error)):
                    raise


def is_refused_for_its_strides(error):
    """A strided shard needs its dimension to be a multiple of the number of blocks."""
    return "multiple" in str(error)


@torch.no_grad()
def compare_at_other_sizes(seed, axes):
    """Some models run at one size only, so this draws models until one was compared at another."""
    mesh, rng = mesh_of(**axes), random.Random(seed)
    for attempt in range(1, 21):
        model, plan, inputs = random_model(3_000_000 * attempt + seed, mesh.shape)
        first = [x for x, _ in inputs]
        if not (resized := list(resized_calls(model, first, rng))[:4]):
            continue
        expected = [(first, model(*first)), *resized]
        dtm.parallelize_module(model, mesh, plan, cost_model=costs_for(seed))
        compared = 0
        for call, results in expected:
            spread_call = (spread(x, mesh, *p) for x, (_, p) in zip(call, inputs, strict=True))
            try:
                actual = model(*spread_call)
            except dtm.Error as error:
                if call is first or not is_refused_for_its_strides(error):
                    raise
                continue
            for ours, theirs in zip(actual, results, strict=True):
                assert_matches(ours, theirs, rtol=1e-9, atol=1e-9)
            compared += call is not first
        if compared:
            return
    pytest.fail("no model was compared at another size")


@pytest.mark.also_on_double
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_matches_pytorch_at_other_sizes(request, seed):
    run_on_ranks(request, compare_at_other_sizes, seed)


def export_for_larger_mesh(seed):
    axes = LARGER_MESHES[seed % len(LARGER_MESHES)]
    model, plan, inputs = random_model(1_000_000 + seed, tuple(axes.values()))
    arguments = [x for x, _ in inputs]
    return dtm.export(model, arguments, mesh=axes, plan=plan, cost_model=costs_for(seed))


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", SEEDS)
def test_matches_the_unsharded_program_on_larger_meshes(tmp_path, seed):
    graph = tmp_path / "graph.mlir"
    export_for_larger_mesh(seed).save(graph)
    command = [
        native.find("bin/dtensor-run"),
        "--check",
        f"--disable={random_switches(seed)}",
        graph,
    ]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "check passed" in run.stdout


def compare_network(seed, axes, reduce_dtype=None, few_tokens=False):
    mesh = mesh_of(**axes)
    model, plan, x = random_network(seed, mesh.shape, few_tokens)
    reference, tangent = copy.deepcopy(model).double(), torch.randn_like(x)
    for module in reference.modules():
        if isinstance(module, Experts):
            module.is_reference = True
    options = {"cost_model": random_costs(seed), "reduce_dtype": reduce_dtype}
    copies = copy.deepcopy(model), [x]
    dtm.parallelize_module(model, mesh, plan, **options)

    def differentiate(model, x):
        y = model(x)
        return y, *torch.autograd.grad(y, [x, *model.parameters()], tangent.to(y.dtype))

    expected = differentiate(reference, x.double())
    # A dozen roundings to 8 bits lie between the ends of the network.
    error = 1e-9 if x.dtype == torch.float64 else 12 * 2**-8
    for ours, theirs in zip(differentiate(model, x), expected, strict=True):
        assert_matches(
            ours.double(), theirs.detach(), rtol=0, atol=error * theirs.abs().max().item()
        )
    if few_tokens and "skinny-matmuls" not in random_switches(seed).split(","):
        graph = dtm.export(*copies, mesh=axes, plan=plan, **options)
        assert any(map(is_skinny, dtm.explain(graph, target="gpu").launches))


@pytest.mark.also_on_double
@pytest.mark.parametrize(("seed", "reduce_dtype"), network_cases(SEEDS), ids=str)
def test_scheduled_networks_match_pytorch(request, seed, reduce_dtype):
    run_on_ranks(request, functools.partial(compare_network, reduce_dtype=reduce_dtype), seed)


@pytest.mark.long
@pytest.mark.also_on_double
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_networks_of_few_tokens_match_pytorch(request, seed):
    run_on_ranks(request, functools.partial(compare_network, few_tokens=True), seed)


def default_cases():
    """Graphs that the tests above run, each with the switches that they run it with."""
    for seed, reduce_dtype in network_cases(DEFAULT_SEEDS):
        axes = RANK_MESHES[seed % len(RANK_MESHES)]
        options = {"cost_model": random_costs(seed), "reduce_dtype": reduce_dtype}
        model, plan, x = random_network(seed, tuple(axes.values()))
        graph = dtm.export(model, [x], mesh=axes, plan=plan, backward=True, **options)
        yield str(graph), random_switches(seed)
    for seed in DEFAULT_SEEDS:
        yield str(export_for_larger_mesh(seed)), random_switches(seed)


def test_the_default_seeds_give_each_optimization_of_collectives_something_to_do():
    def per_rank(graph, switches):
        command = [native.find("bin/dtensor-opt"), f"--dtensor-spmd=disable={switches}"]
        return subprocess.run(
            command, input=graph, capture_output=True, text=True, check=True
        ).stdout

    idle = {"merge-reductions", "widen-sums", "hoist-slices", "share-moves", "keep-rows-local"}
    idle |= {"sequence-parallel", "bucket", "overlap", "chunk"}
    for graph, switches in default_cases():
        tested = per_rank(graph, switches)
        idle = {name for name in idle if per_rank(graph, f"{switches},{name}") == tested}
        if not idle:
            break
    assert not idle
