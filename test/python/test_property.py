"""Any plan gives the single-device answer: random models, plans, meshes and shapes.

DTENSOR_MLIR_SEEDS=first:last runs other seeds, or more.
"""

import contextlib
import os
import random
import subprocess

import pytest
import torch

import dtensor_mlir as dtm
from dtensor_mlir.execution import native
from random_models import random_model
from ranks import mesh_of
from spreading import assert_matches, spread

SEEDS = range(*map(int, os.environ.get("DTENSOR_MLIR_SEEDS", "0:16").split(":")))
RANK_MESHES = [{"tp": 2}, {"dp": 2, "tp": 2}, {"tp": 2}, {"tp": 4}]
LARGER_MESHES = [{"tp": 3}, {"dp": 2, "tp": 3}, {"a": 2, "b": 2, "c": 2}, {"dp": 1, "tp": 2}]


@torch.no_grad()
def compare_with_pytorch(seed, axes):
    mesh = mesh_of(**axes)
    model, plan, inputs = random_model(seed, mesh.shape)
    expected = model(*(x for x, _ in inputs))
    dtm.parallelize_module(model, mesh, plan)
    actual = model(*(spread(x, mesh, *placements) for x, placements in inputs))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_matches(ours, theirs, rtol=1e-9, atol=1e-9)
    assert dtm.explain(model).fallbacks == []


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_pytorch(request, seed):
    axes = RANK_MESHES[seed % len(RANK_MESHES)]
    ranks = request.getfixturevalue("two_ranks" if axes == {"tp": 2} else "four_ranks")
    ranks.run(compare_with_pytorch, seed, axes)


def compare_gradients(seed, axes):
    mesh = mesh_of(**axes)

    def differentiate(is_planned):
        model, plan, inputs = random_model(2_000_000 + seed, mesh.shape)
        if is_planned:
            dtm.parallelize_module(model, mesh, plan)
        inputs = [(spread(x, mesh, *p) if is_planned else x).requires_grad_() for x, p in inputs]

        def loss(*inputs):
            total = sum(y.sin().sum() for y in model(*inputs))
            return total.full_tensor() if is_planned else total

        total = (dtm.compile(loss) if is_planned else loss)(*inputs)
        leaves = [*inputs, *model.parameters()]
        if not total.requires_grad:
            return []
        return torch.autograd.grad(total, leaves, allow_unused=True)

    for ours, theirs in zip(differentiate(True), differentiate(False), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_matches(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_gradients_match_pytorch(request, seed):
    axes = RANK_MESHES[seed % len(RANK_MESHES)]
    ranks = request.getfixturevalue("two_ranks" if axes == {"tp": 2} else "four_ranks")
    ranks.run(compare_gradients, seed, axes)


@torch.no_grad()
def compare_at_other_sizes(seed, axes):
    """Each call resizes the dimensions that have one size, wherever the model then still runs."""
    mesh, rng = mesh_of(**axes), random.Random(seed)
    model, plan, inputs = random_model(3_000_000 + seed, mesh.shape)
    calls = [[x for x, _ in inputs]]
    for old in rng.sample(sizes := sorted({n for x in calls[0] for n in x.shape}), len(sizes)):
        for new in (old * 2, old * 6, old + 1, old + 6):
            shapes = [[new if n == old else n for n in x.shape] for x in calls[0]]
            calls.append([torch.randn(shape, dtype=torch.float64) for shape in shapes])
    expected = []
    for call in calls:
        with contextlib.suppress(RuntimeError, IndexError):
            expected.append((call, model(*call)))
    dtm.parallelize_module(model, mesh, plan)
    for call, results in expected[:5]:
        try:
            actual = model(*(spread(x, mesh, *p) for x, (_, p) in zip(call, inputs, strict=True)))
        except dtm.Error as error:
            # A strided shard needs its dimension to be a multiple.
            assert call is not calls[0] and "multiple" in str(error)
            continue
        for ours, theirs in zip(actual, results, strict=True):
            assert_matches(ours, theirs, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_matches_pytorch_at_other_sizes(request, seed):
    axes = RANK_MESHES[seed % len(RANK_MESHES)]
    ranks = request.getfixturevalue("two_ranks" if axes == {"tp": 2} else "four_ranks")
    ranks.run(compare_at_other_sizes, seed, axes)


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_the_unsharded_program_on_larger_meshes(tmp_path, seed):
    axes = LARGER_MESHES[seed % len(LARGER_MESHES)]
    model, plan, inputs = random_model(1_000_000 + seed, tuple(axes.values()))
    graph = tmp_path / "graph.mlir"
    dtm.export(model, [x for x, _ in inputs], mesh=axes, plan=plan).save(graph)
    command = [native.find("bin/dtensor-run"), "--check", graph]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "check passed" in run.stdout
