"""A language model that is little more than its head, for the tests of chunked losses."""

import contextlib
import copy
import dataclasses
from unittest import mock

import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.nn import functional as F

import dtensor_mlir as dtm
from dtensor_mlir._runtime import devices
from ranks import mesh_of
from spreading import assert_matches

# Two ranks do not split the vocabulary evenly, nor do chunks the tokens.
WORDS, WIDTH, BATCH, LENGTH = 301, 4, 2, 59
# As Hugging Face plans it.
GATHERED = {"head": dtm.ColwiseParallel(output_layouts=Replicate())}
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


@contextlib.contextmanager
def small_chunks():
    """Makes the compiler chunk heads that it would find too small to be worth it."""
    usual = devices.Device.compile_flags
    with mock.patch.object(
        devices.Device, "compile_flags", lambda device: (*usual(device), "--loss-chunk=16")
    ):
        yield


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


class LanguageModel(nn.Module):
    """Returns `finish(logits, labels, *rest)`."""

    def __init__(self, finish=cross_entropy, bias=False, tied=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias)
        self.finish = finish
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels, *rest):
        return self.finish(self.head(self.embedding(tokens).tanh()), labels, *rest)


def batch(length=LENGTH):
    """Tokens and labels, of which some are ignored."""
    tokens, labels = torch.randint(WORDS, (2, BATCH, length)).unbind()
    return tokens.clone(), labels.masked_fill(torch.rand(labels.shape) < 0.2, -100)


def planned_and_reference(model, plan=GATHERED, **axes):
    reference = copy.deepcopy(model)
    return dtm.parallelize_module(model, mesh_of(**axes or {"tp": 2}), plan), reference


def assert_same_gradients(model, reference, **tolerances):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert_matches(ours.grad, theirs.grad, **tolerances or TOLERANCES)


def held_bytes(report):
    """The most that a program holds besides parameters, inputs and gradients."""
    parts = "results", "saved", "workspace"
    return max(sum(each.parts[part] for part in parts) for each in report.memory)


def holds_all_logits(model):
    """Whether any step of the programs that ran last takes one of two ranks' logits in f32.

    Chunks this small may be alive together, so it looks at a GPU's launches and not at the memory.
    """

    def for_gpu(graph):
        kept = (flag for flag in graph.flags if flag.startswith(("--entry", "--disable", "--loss")))
        return graph._replace(flags=(*kept, "--target=gpu"))

    report = dtm.explain(model)
    launches = dataclasses.replace(report, _graphs=list(map(for_gpu, report._graphs))).launches
    return max(each.bytes for each in launches) >= BATCH * LENGTH * (WORDS // 2) * 4
