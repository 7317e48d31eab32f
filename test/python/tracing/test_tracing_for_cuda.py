"""Tracing tensors that say they are on "cuda". They hold no data, so no GPU is involved."""

import re
from unittest import mock

import pytest
import torch

import dtensor_mlir as dtm
from dtensor_mlir._core import subclasses, torch_internals
from dtensor_mlir._execution.feed import draw_seed
from dtensor_mlir._tracing.ops import recurrent
from hugging_face import small
from ranks import Pool


def on(device, tensor):
    return torch_internals.make_wrapper(
        Dataless, tensor.shape, tensor.stride(), 0, tensor.dtype, torch.device(device)
    )


class Dataless(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("tracing must not compute")


# It stands for a plain tensor on a GPU.
subclasses._PLAIN.add(Dataless)


def trace_on_both():
    torch._C._ensureCUDADeviceGuardSet()
    with torch.device("meta"):
        model = small("llama")
    plan = dtm.transformers_plan(model)

    def graph(device):
        kwargs = {"inputs_embeds": on(device, torch.empty(2, 5, 32))}
        torch.set_autocast_dtype(device[:4], torch.bfloat16)
        torch.set_autocast_enabled(device[:4], True)
        text = str(dtm.export(model, (), kwargs, mesh={"tp": 2}, plan=plan))
        torch.set_autocast_enabled(device[:4], False)
        return re.findall(r"(?:linalg|compute|dtensor)\.\w+", text), text.count("xbf16>")

    with mock.patch("torch.cuda._lazy_init"), torch.no_grad():
        assert graph("cuda:0") == graph("cpu")
        for cell in (torch.nn.LSTMCell(4, 4, False, "meta"), torch.nn.GRUCell(4, 4, device="meta")):
            x = on("cuda:0", torch.empty(2, 4))
            assert "fallback" not in str(dtm.export(cell, (x,), mesh={"tp": 2}))
        x = on("cuda:0", torch.empty(2))
        with pytest.raises(dtm.Error, match="runs on cuda:0, and cannot make a tensor on cuda:1"):
            dtm.export(lambda x: x.to("cuda:1"), (x,), mesh={"tp": 2})
        with pytest.raises(dtm.Error, match="runs on cpu, and cannot make a tensor on cuda:0"):
            dtm.export(lambda: torch.tensor(1.0, device="cuda:0"), (), mesh={"tp": 2})


def test_a_model_on_cuda_gives_the_graph_that_it_does_on_the_cpu():
    # PyTorch is told that there is a device, which other tests must not see.
    process = Pool(1)
    process.run(trace_on_both)
    process.stop()


def test_seeds_follow_the_seed_and_the_offset_of_a_gpus_generator():
    def seeds(initial):
        """From a stand-in for a generator on "cuda", which cannot be made without one."""
        generator = mock.Mock(device=torch.device("cuda"), offset=0)
        generator.initial_seed, generator.get_offset = lambda: initial, lambda: generator.offset
        generator.set_offset = lambda offset: setattr(generator, "offset", offset)
        return [draw_seed(generator) for _ in range(3)]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 6


def test_the_cells_that_a_gpu_fuses_are_those_of_the_cpu():
    x, hidden, old = torch.randn(3, 2, 4)
    for cell, state, fused in (
        (torch.nn.LSTMCell(4, 4), (hidden, old), lambda *a: recurrent.lstm(*a)[:2]),
        (torch.nn.GRUCell(4, 4), hidden, lambda *a: recurrent.gru(*a)[0]),
    ):
        gates = x @ cell.weight_ih.T, hidden @ cell.weight_hh.T
        kept = hidden if state is hidden else old
        torch.testing.assert_close(fused(*gates, kept, cell.bias_ih, cell.bias_hh), cell(x, state))
