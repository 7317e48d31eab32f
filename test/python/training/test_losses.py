"""A head and its loss run in chunks of tokens, or are left alone. Either way they are right."""

import functools

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dtensor_mlir as dtm
from gpu import estimates
from gpu.workloads import WORKLOADS, Case
from heads import (
    BATCH,
    GATHERED,
    LENGTH,
    TOLERANCES,
    WORDS,
    LanguageModel,
    assert_same_gradients,
    batch,
    cross_entropy,
    holds_all_logits,
    planned_and_reference,
    small_chunks,
)
from ranks import on
from spreading import assert_matches

long = functools.partial(pytest.param, marks=pytest.mark.long)


def loss_with(**options):
    return functools.partial(cross_entropy, **options)


def class_weights(logits, labels, **options):
    weight = torch.linspace(0.5, 2, WORDS, device=logits.device)
    return cross_entropy(logits, labels, weight=weight, **options)


def shifted(logits, labels):
    return cross_entropy(logits[:, :-1].contiguous(), labels[:, 1:])


def everything(logits, labels):
    capped = torch.tanh(logits / 3) * 3
    return class_weights(capped[:, :-1], labels[:, 1:], label_smoothing=0.1)


def by_hand(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()


# The arguments of `LanguageModel`.
CHUNKED = {
    "everything": {"finish": everything, "bias": True, "tied": True},
    "no reduction": {"finish": loss_with(reduction="none")},
    "mean": {},
    "sum": {"finish": loss_with(reduction="sum")},
    "ignore_index": {"finish": lambda x, y: cross_entropy(x, y.clamp(min=7), ignore_index=7)},
    "label smoothing": {"finish": loss_with(label_smoothing=0.2)},
    "class weights": {"finish": class_weights},
    "soft cap": {"finish": lambda x, y: cross_entropy(torch.tanh(x / 2) * 2, y)},
    "temperature": {"finish": lambda x, y: cross_entropy(x * 0.3 + 1, y)},
    "bias": {"bias": True},
    "tied": {"tied": True},
    "shifted logits": {"finish": shifted},
    "shifted labels": {
        "finish": lambda x, y: cross_entropy(x, F.pad(y, (0, 1), value=-100)[:, 1:])
    },
    "classes second": {"finish": lambda x, y: F.cross_entropy(x.transpose(1, 2), y)},
    "by hand": {"finish": by_hand},
    "z-loss": {"finish": lambda x, y: cross_entropy(x, y) + 0.1 * x.logsumexp(-1).square().mean()},
    "perplexity": {"finish": lambda x, y: cross_entropy(x, y).exp()},
}
# These need the logits of several tokens at once.
LEFT_ALONE = {
    "centered": {"finish": lambda x, y: cross_entropy(x - x.mean((0, 1)), y)},
    "scanned": {"finish": lambda x, y: cross_entropy(x.cumsum(1) / 8, y)},
    "flipped": {"finish": lambda x, y: cross_entropy(x + x.flip(1), y)},
    "by position": {
        "finish": lambda x, y: cross_entropy(x[:, 1:] + x[:, :-1], y[:, 1:]),
    },
}


def compare_step(model, reference, *inputs, **tolerances):
    actual, expected = model(*inputs), reference(*inputs)
    assert_matches(actual, expected.detach(), **tolerances or TOLERANCES)
    # As a loss scale, or as the weights of tokens.
    tangent = torch.rand_like(expected) + 2
    (actual.full_tensor() if isinstance(actual, DTensor) else actual).backward(tangent)
    expected.backward(tangent)
    assert_same_gradients(model, reference, **tolerances)


@pytest.mark.also_on_double
@pytest.mark.parametrize(
    "name", [n if n == "everything" else long(n) for n in CHUNKED | LEFT_ALONE]
)
@on("two_ranks")
@small_chunks()
def test_a_loss_matches_one_device(name):
    model, reference = planned_and_reference(LanguageModel(**(CHUNKED | LEFT_ALONE)[name]))
    compare_step(model, reference, *batch())
    assert holds_all_logits(model) == (name in LEFT_ALONE)


class Checkpointed(LanguageModel):
    def forward(self, *inputs):
        return checkpoint(super().forward, *inputs, use_reentrant=False)


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_a_loss_inside_a_checkpoint_is_chunked_too():
    model, reference = planned_and_reference(Checkpointed(bias=True))
    compare_step(model, reference, *batch())
    assert not holds_all_logits(model)


@on("two_ranks")
@small_chunks()
def test_ignored_labels_have_no_gradient_even_if_the_loss_is_divided_by_zero():
    model, reference = planned_and_reference(LanguageModel(**CHUNKED["sum"]))
    *inputs, labels = batch()
    for each in model, reference:
        (each(*inputs, torch.full_like(labels, -100)) / 0).backward()
    assert_same_gradients(model, reference)
    assert not holds_all_logits(model)
    (model(*inputs, labels) / 0).backward()
    assert not any(p.grad.full_tensor().isfinite().all() for p in model.parameters())


@pytest.mark.long
@pytest.mark.also_on_double
@pytest.mark.parametrize("finish", [cross_entropy, shifted])
@on("two_ranks")
@small_chunks()
def test_symbolic_lengths_may_leave_chunks_empty(finish):
    model, reference = planned_and_reference(LanguageModel(finish))
    for length in 50, LENGTH, 3, 64, 131:
        compare_step(model, reference, *batch(length))
    assert dtm.explain(model).compilations == 2
    assert not holds_all_logits(model)


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_a_divisor_and_a_backward_that_runs_twice():
    def finish(logits, labels, num_items_in_batch):
        return cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    models, inputs = planned_and_reference(LanguageModel(finish)), batch()
    for count in torch.tensor(77), torch.tensor(5):
        for model in models:
            loss = model(*inputs, count)
            (loss * 1024).backward(retain_graph=True)
            loss.backward()
        assert_same_gradients(*models, rtol=1e-4, atol=1e-2)
    assert not holds_all_logits(models[0])


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_no_grad_frozen_heads_and_labels_that_are_all_ignored():
    (model, reference), (tokens, labels) = planned_and_reference(LanguageModel()), batch()
    with torch.no_grad():
        assert_matches(model(tokens, labels), reference(tokens, labels), **TOLERANCES)
    assert not holds_all_logits(model)
    compare_step(model, reference, tokens, torch.full_like(labels, -100), equal_nan=True)
    for each in model, reference:
        each.zero_grad()
        each.head.requires_grad_(False)
    compare_step(model, reference, tokens, labels)
    assert not holds_all_logits(model)


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_a_label_outside_the_vocabulary_is_an_error():
    (model, _), (tokens, labels) = planned_and_reference(LanguageModel()), batch()
    labels[1, -1] = WORDS
    with pytest.raises(dtm.Error, match="out of"):
        model(tokens, labels)


@pytest.mark.long
@pytest.mark.also_on_double
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@on("two_ranks")
@small_chunks()
def test_narrow_types_are_about_as_close_as_eager(dtype):
    model, eager = planned_and_reference(LanguageModel().to(dtype))
    exact, inputs = LanguageModel(), batch()
    exact.load_state_dict(eager.state_dict())
    for each in model, eager, exact:
        (each(*inputs) * 1000).backward()
    for ours, theirs, right in zip(*(m.parameters() for m in (model, eager, exact)), strict=True):
        errors = [(grad - right.grad).norm() for grad in (ours.grad.full_tensor(), theirs.grad)]
        assert errors[0] <= 2 * errors[1]
    assert not holds_all_logits(model)


PLANS = {
    "replicated": {},
    "local logits": {"head": dtm.ColwiseParallel()},
    "by width": {"head": dtm.RowwiseParallel(input_layouts=Replicate())},
    "by sequence": {
        "embedding": dtm.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "head": dtm.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    },
    "logits as a DTensor": {"head": dtm.ColwiseParallel(use_local_output=False)},
    "logits by sequence": {
        "head": dtm.ColwiseParallel(output_layouts=Shard(1), use_local_output=False)
    },
}


@pytest.mark.long
@pytest.mark.parametrize("finish", [cross_entropy, everything])
@pytest.mark.parametrize("plan", PLANS)
@on("two_ranks")
@small_chunks()
def test_any_plan_gives_the_same_loss(plan, finish):
    compare_step(*planned_and_reference(LanguageModel(finish), PLANS[plan]), *batch())


@pytest.mark.long
@pytest.mark.parametrize("finish", [cross_entropy, everything])
@pytest.mark.parametrize("dim", [0, 1])
@on("four_ranks")
@small_chunks()
def test_tokens_and_words_may_both_be_sharded(dim, finish):
    boundary = dtm.Boundary(
        parameters={"weight": (Replicate(), Shard(0))},
        inputs=dtm.Leaf(wanted=(Shard(dim), Replicate())),
    )
    models = planned_and_reference(LanguageModel(finish), {"head": boundary}, dp=2, tp=2)
    compare_step(*models, *batch())


def test_logits_are_not_gathered_and_a_small_head_is_left_alone():
    def collectives(words, length):
        with torch.device("meta"):
            model, tokens = LanguageModel(), torch.empty(BATCH, length, dtype=torch.int64)
            model.head = nn.Linear(model.head.in_features, words, bias=False)
        inputs = tokens, tokens.clone()
        graph = dtm.export(model, inputs, mesh={"tp": 2}, plan=GATHERED, backward=True)
        return [each.kind for each in dtm.explain(graph).collectives]

    assert "all_gather" in collectives(WORDS, LENGTH)
    assert set(collectives(50_001, 512)) == {"all_reduce"}


_DECODER = {
    **{"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 1},
    **{"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 128},
}
ARCHITECTURES = {
    "LlamaForCausalLM": {**_DECODER, "vocab_size": 100_003},
    "Qwen3ForCausalLM": {**_DECODER, "vocab_size": 151_936, "tie_word_embeddings": True},
    "Gemma2ForCausalLM": {**_DECODER, "vocab_size": 256_000},
    "GPT2LMHeadModel": {"n_layer": 1, "n_positions": 2048},
}


@pytest.mark.no_gpu
@pytest.mark.parametrize("ranks", [1, long(4)])
@pytest.mark.parametrize("kind", [n if "Gemma" in n else long(n) for n in ARCHITECTURES])
def test_a_model_never_has_room_for_its_logits(kind, ranks):
    model_class = getattr(transformers, kind)
    config = model_class.config_class(**ARCHITECTURES[kind], use_cache=False)
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.bfloat16)
        tokens = torch.empty(7, 1900, dtype=torch.int64)

    def peak(case):
        (report,) = estimates.explain_calls(case, trains=True, ranks=ranks)
        return estimates.extra_bytes(report)

    # The layers' own activations do not count.
    layers = peak(Case(model.base_model, {"input_ids": tokens}, "last_hidden_state"))
    step = peak(Case(model, {"input_ids": tokens, "labels": tokens}, "loss"))
    logits = tokens.numel() * config.vocab_size // ranks * torch.bfloat16.itemsize
    assert step - layers < logits / 2


@pytest.mark.long
@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("name", "gibibytes"),
    [("train", 2.0), ("train/8", 2.7), ("hf-train", 7.5 / 2), ("moe-train", 0.25)],
)
def test_a_step_peaks_below_what_torch_compile_took_on_an_h100(name, gibibytes):
    workload = WORKLOADS[name]
    case = workload.build("meta", small=False)
    (report,) = estimates.explain_calls(case, trains=True, ranks=workload.ranks)
    assert estimates.extra_bytes(report) <= gibibytes * 2**30
    # The logits of 4,096 tokens and 128,256 words.
    assert report.memory[0].parts["workspace"] < 4096 * 128_256 * torch.bfloat16.itemsize
