"""What a steady step of transformers' Llama asks of the host, on the test double for CUDA."""

import collections
import contextlib
import copy
import sys
from unittest import mock

import pytest
import torch

import cuda_double
import dtensor_mlir as dtm
from dtensor_mlir._execution import stages
from dtensor_mlir._runtime import devices
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on

NEVER = (
    *("cudaMalloc", "cudaHostAlloc", "cudaDeviceSynchronize", "cudaStreamBeginCapture"),
    *("cublasLtMatmulAlgoGetHeuristic", "cudnnPlans", "cudnnDenseBiases"),
)
LAUNCHES = "cudaLaunchKernel", "cublasLtMatmul", "cudnnBackendExecute", "ncclAllReduce"


def planned(layers):
    reference = small("llama", num_hidden_layers=layers, intermediate_size=48).bfloat16()
    reference.generation_config.eos_token_id = None
    model = copy.deepcopy(reference)
    return dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model)), reference


@contextlib.contextmanager
def counting():
    """Gives a Counter for each run: of calls into the double, and of callbacks into Python."""
    runs = []
    names = *NEVER, *LAUNCHES, "cudaGraphLaunch"

    def enqueue(device, instance, buffers, stream, workspace, size):
        runs.append(counts := collections.Counter(workspace=workspace))
        here = sys._getframe()

        def profile(frame, event, _):
            # The main thread also runs its hooks while it waits for the other rank.
            if event == "call" and frame.f_back is here:
                counts["python"] += frame.f_code.co_name != "_run_wait_hooks"

        counts.subtract({name: cuda_double.count_calls(name) for name in names})
        sys.setprofile(profile)
        try:
            instance.enqueue(buffers, stream, workspace, size, False, device.allows_replay)
        finally:
            sys.setprofile(None)
        counts.update({name: cuda_double.count_calls(name) for name in names})

    with mock.patch.object(devices.Gpu, "_enqueue", enqueue):
        yield runs


def assert_steady(runs):
    assert {name: sum(run[name] for run in runs) for name in NEVER} == dict.fromkeys(NEVER, 0)
    assert len({run["workspace"] for run in runs}) == 1


def count_launches(run):
    return sum(run[name] for name in (*LAUNCHES, "cudaGraphLaunch"))


@pytest.mark.parametrize("cache", ["static", pytest.param(None, marks=pytest.mark.variation)])
@on("two_doubles")
def test_decoding_replays_its_layers_and_never_enters_python(cache):
    launches = []
    for layers in (1, 3):
        model, ids = planned(layers)[0], torch.randint(VOCABULARY, (2, 5))
        with counting() as runs:
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=14,
                cache_implementation=cache,
            )
        assert_steady(runs[-3:])
        assert not any(run["python"] or run["cudnnDenseBiases"] for run in runs)
        launches.append(count_launches(runs[-1]))
    assert launches[1] <= launches[0]


@pytest.mark.parametrize("has_mask", [pytest.param(False, marks=pytest.mark.variation), True])
@on("two_doubles")
def test_training_enters_python_no_more_than_for_one_layer(has_mask):
    entries = []
    for layers in (1, 3):
        (model, reference), ids = planned(layers), torch.randint(VOCABULARY, (2, 12))
        inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
        inputs |= {"attention_mask": torch.ones_like(ids)} if has_mask else {}
        # As a large model does, the backward goes in stages.
        with counting() as runs, mock.patch.object(stages, "MIN_GPU_BYTES", 1):
            for _ in range(3):
                model.zero_grad()
                (loss := model(**inputs).loss).backward()
        torch.testing.assert_close(loss, reference(**inputs).loss, rtol=2**-7, atol=0)
        assert [run["cudnnBackendExecute"] for run in runs[:2]] == [layers, layers]
        assert not any(run["cudnnDenseBiases"] for run in runs)
        assert not any(run[name] for run in runs[-1:] for name in NEVER)
        entries.append([run["python"] for run in runs[-2:]])
    assert entries == [[0, 4], [0, 4]]


@on("two_doubles")
def test_only_a_padded_batch_takes_a_dense_mask():
    (model, reference), ids = planned(1), torch.randint(VOCABULARY, (2, 12))
    mask = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)}
    with counting() as runs:
        (loss := model(**inputs).loss).backward()
    (expected := reference(**inputs).loss).backward()
    assert [run["cudnnDenseBiases"] for run in runs] == [0, 1]
    torch.testing.assert_close(loss, expected, rtol=2**-7, atol=0)
    ours, theirs = (
        each.model.layers[0].self_attn.v_proj.weight.grad for each in (model, reference)
    )
    assert (ours.full_tensor() - theirs).norm() < 2**-5 * theirs.norm()
