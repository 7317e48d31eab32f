"""torchtitan's own trainer through us, against the same trainer on one device.

These run for the installed release: 0.3 in .venv, and 0.5 under scripts/test-versions.sh.
"""

import contextlib
import copy
import functools
import importlib
import os
import runpy
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import dtensor_mlir as dtm
import ranks
from dtensor_mlir._compat.versions import TORCH, torchtitan_version
from pages import ROOT

pytestmark = [pytest.mark.no_gpu, pytest.mark.cpu_only, pytest.mark.variation]
if TORCH < (2, 12):
    pytestmark.append(pytest.mark.skip("torchtitan cannot be imported with this PyTorch"))

IS_OLD = TORCH < (2, 12) or torchtitan_version() == (0, 3)
only_old = pytest.mark.skipif(not IS_OLD, reason="it is about torchtitan 0.3")
only_new = pytest.mark.skipif(IS_OLD, reason="it is about torchtitan 0.5")


class Job(NamedTuple):
    """A debug recipe, with the last few of its model's six layers."""

    model: str
    layers: int = 1
    dtype: str = "float32"
    attention: str = "flex"


LLAMA, DEEPSEEK = Job("llama3"), Job("deepseek_v3")
TP = {"tensor_parallel_degree": 2}
EP = TP | {"expert_parallel_degree": 2}


def call(name, *args, **kwargs):
    """Only the ranks import the trainer, since that takes seconds."""
    return getattr(importlib.import_module("titan_trainer"), name)(*args, **kwargs)


@pytest.fixture(scope="module")
def pools():
    """By size. The trainer changes the whole process, so no other tests get these ranks."""
    with contextlib.ExitStack() as stack:
        imports = [*ranks.SLOW_IMPORTS, "torchtitan.trainer"]
        stack.enter_context(mock.patch.object(ranks, "SLOW_IMPORTS", imports))
        # Six layers of DeepSeek in bfloat16 take minutes on a busy CPU.
        yield {size: stack.enter_context(ranks.Pool(size, timeout=900)) for size in (1, 2, 4)}


@pytest.fixture(scope="module")
def one_device(pools, tmp_path_factory):
    """Gives a job's initial checkpoint, and its run without us."""

    @functools.cache
    def run(job):
        folder = tmp_path_factory.mktemp("one_device")
        pools[1].run(call, "save_initial_weights", job, folder / "seed")
        start = folder / "seed/checkpoint/step-0"
        return start, pools[1].run(call, "train", job, start, folder)[0]

    return run


@pytest.fixture
def follows(pools, one_device, tmp_path):
    """Checks a run on `size` ranks, and gives the paths of the modules that it compiled."""

    def check(job, size, **options):
        start, expected = one_device(job)
        runs = pools[size].run(call, "train", job, start, tmp_path, **options)
        # The experts and `varlen_attn` always compute in bfloat16, which has 8 bits.
        is_exact = job._replace(layers=1) == LLAMA
        is_bfloat16 = job.dtype == "bfloat16"
        # The first ranks of a pipeline have no loss.
        assert_close(runs[-1].losses, expected.losses, rtol=2**-8 if is_bfloat16 else 1e-5, atol=0)
        for run in runs:
            assert_close(run.norms, expected.norms, rtol=2**-6 if is_bfloat16 else 2e-4, atol=0)
            assert all(each[1:] == ([], []) for each in run.compiled.values())
            # The number of documents changes, and `varlen_attn` takes a tensor of that size.
            assert {each[0] for each in run.compiled.values()} == {1 + (job.attention == "varlen")}
            if is_bfloat16:
                continue  # Rounding sends a few tokens to other experts.
            assert_close(run.biases, expected.biases)
            for name, gradient in run.gradients.items():
                error = (gradient - expected.gradients[name]).norm() / gradient.norm()
                assert error < (2e-4 if is_exact else 2**-7), name
        assert {name for run in runs for name in run.gradients} == set(expected.gradients)
        return sorted({path for run in runs for path in run.compiled})

    return check


def case(name, job, size, options, *marks):
    return pytest.param(job, size, options, id=name, marks=marks)


LONG = pytest.mark.long
WHOLE_SEQUENCES = {"enable_sequence_parallel": False, "recompute": True}
DTENSORS = {"spmd_backend": "partial_dtensor"}
STAGES = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}


@pytest.mark.parametrize(
    ("job", "size", "options"),
    [
        case("llama", LLAMA, 2, TP),
        case("deepseek", DEEPSEEK, 2, EP),
        case("llama-fsdp", LLAMA, 4, TP, LONG),
        case("llama-replicas", LLAMA, 4, TP | {"data_parallel_replicate_degree": 2}, LONG),
        case("llama-stages", LLAMA._replace(layers=2), 4, TP | STAGES, LONG, only_new),
        case("deepseek-fsdp", DEEPSEEK, 4, EP, LONG),
        case("deepseek-recomputed", DEEPSEEK, 2, EP | WHOLE_SEQUENCES, LONG),
        case("deepseek-split-experts", DEEPSEEK, 2, TP, LONG, only_old),
    ],
)
def test_it_follows_one_device(follows, job, size, options):
    assert follows(job, size, **options) == [f"layers.{i}" for i in range(job.layers)]


@LONG
def test_experts_that_span_data_parallel_ranks_are_left_to_torchtitan(follows):
    assert follows(DEEPSEEK, 4, **TP, expert_parallel_degree=4) == ["layers.0.attention"]


@LONG
@only_old
def test_with_dtensors_the_embedding_and_the_head_are_compiled_too(follows):
    assert follows(LLAMA, 4, **TP | DTENSORS) == ["layers.0", "lm_head", "norm", "tok_embeddings"]


def from_the_example(name, cache, _):
    # As for a user, blocks that are alike are compiled once.
    os.environ.update(DTENSOR_MLIR_CACHE=str(cache), DTENSOR_MLIR_CACHE_MB="256")
    return runpy.run_path(ROOT / "examples/titan_recipes.py")[name]()


@LONG
@only_new
@pytest.mark.parametrize(("name", "model"), [("llama", "llama3"), ("deepseek", "deepseek_v3")])
def test_the_example_with_all_layers_and_the_recipes_defaults(follows, tmp_path, name, model):
    configure = functools.partial(from_the_example, name, tmp_path / "cache")
    assert len(follows(Job(model, 6, "bfloat16", "varlen"), 2, configure=configure)) == 6


@LONG
def test_its_checkpoints_resume_with_us_and_on_one_device(pools, one_device, tmp_path):
    start, expected = one_device(LLAMA)
    pools[4].run(call, "train", LLAMA, start, tmp_path, **TP)
    for size, options in {2: TP, 1: {}}.items():
        saved, folder = tmp_path / "checkpoint/step-2", tmp_path / str(size)
        for run in pools[size].run(call, "train", LLAMA, saved, folder, **options):
            assert_close(run.losses, expected.losses[2:], rtol=1e-5, atol=0)


def with_own_parallelize_fn(config):
    from torchtitan.distributed.fsdp import apply_fsdp_to_decoder
    from torchtitan.distributed.full_dtensor import resolve_fsdp_mesh

    def parallelize(model, *, parallel_dims, **_):
        dtm.parallelize_torchtitan(model, parallel_dims)
        mesh, axes = resolve_fsdp_mesh(parallel_dims)
        apply_fsdp_to_decoder(model, mesh, torch.float32, torch.float32, False, dp_mesh_dims=axes)
        return model

    config.model_spec.parallelize_fn = parallelize
    return config


@only_old
def test_a_parallelize_fn_may_call_parallelize_torchtitan_under_the_default_backend(follows):
    assert follows(LLAMA, 2, configure=with_own_parallelize_fn, **TP) == ["layers.0"]


def check_refusal(message, start, folder, options):
    with pytest.raises(dtm.Error, match=message):
        call("train", DEEPSEEK, start, folder, **options)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("tp is 1", {}),
        pytest.param("'full_dtensor'", TP | {"spmd_backend": "full_dtensor"}, marks=only_old),
        pytest.param("cannot clip the gradients", EP | DTENSORS, marks=only_old),
    ],
)
def test_what_we_cannot_compile_is_an_error(pools, tmp_path, message, options):
    pools[2].run(check_refusal, message, tmp_path / "step-0", tmp_path, options)


def check_a_whole_model():
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import parallelism_context
    from torchtitan.models.llama3.flavors import build_model_config

    config = build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=32)
    config.layers = config.layers[:1]
    reference = config.build()
    reference.init_states()
    model = dtm.parallelize_torchtitan(copy.deepcopy(reference), ranks.mesh_of(tp=2))
    attention = reference.layers["0"].attention.inner_attention
    attention.forward = functools.partial(call, "plain_attention")
    tokens, positions = torch.randint(2048, (32,)), torch.arange(32) % 13
    metadata = reference._get_attention_metadata(positions)
    with torch.compiler.set_stance("force_eager"):  # An earlier trainer has turned on Inductor.
        logits, expected = (each(tokens, positions, metadata) for each in (model, reference))
    assert logits.placements == (Shard(1),)
    # Its attention is in bfloat16.
    assert (logits.full_tensor() - expected).norm() < 2**-8 * expected.norm()
    (logits.full_tensor().square().sum() + expected.square().sum()).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad.full_tensor() - theirs.grad).norm() < 2**-7 * theirs.grad.norm()
    assert dtm.explain(model).fallbacks == dtm.explain(model).eager_modules == []
    with mock.patch.object(parallelism_context, "device_type", "cpu"):
        context = parallelism_context.ParallelismContext(1, 1, 1, 2, 1, 1, 2, True)
        with context.activate_spmd(), pytest.raises(dtm.Error, match="outside activate_spmd"):
            model(tokens, positions, metadata)


@only_new
def test_a_whole_model_of_the_current_release(pools):
    pools[2].run(check_a_whole_model)
