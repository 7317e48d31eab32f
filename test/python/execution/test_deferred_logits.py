"""Logits that are returned beside a chunked loss cost nothing until they are read."""

import copy
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.fsdp import fully_shard

import dtensor_mlir as dtm
import hugging_face
from allocations import allocations
from dtensor_mlir._execution import deferral
from heads import (
    BATCH,
    LENGTH,
    TOLERANCES,
    WORDS,
    LanguageModel,
    assert_same_gradients,
    batch,
    cross_entropy,
    held_bytes,
    holds_all_logits,
    planned_and_reference,
    small_chunks,
)
from random_schedules import disabled
from ranks import mesh_of, on


def with_logits(logits, labels):
    return cross_entropy(logits, labels), logits


def models(**options):
    return planned_and_reference(LanguageModel(with_logits, **options))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, **TOLERANCES)


def is_deferred(tensor):
    return "not computed yet" in repr(tensor)


@pytest.mark.also_on_double
@on("two_ranks")
@small_chunks()
def test_logits_are_right_before_and_after_an_optimizer_step():
    (model, reference), inputs = models(bias=True), batch()
    optimizers = [torch.optim.Adam(m.parameters(), 0.1, fused=True) for m in (model, reference)]
    for reads_first in True, False, False:
        (loss, logits), (expected_loss, expected) = model(*inputs), reference(*inputs)
        assert is_deferred(logits) and logits.shape == expected.shape and logits.requires_grad
        if reads_first:
            assert_close(logits, expected)
        for optimizer, each in zip(optimizers, (loss, expected_loss), strict=True):
            optimizer.zero_grad()
            each.backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
        assert_close(logits, expected)
    assert not holds_all_logits(model)
    assert {each.kind for each in dtm.explain(model).collectives} == {"all_reduce"}


@pytest.mark.long
@pytest.mark.cpu_only
@on("two_ranks")
@small_chunks()
def test_a_trainer_that_drops_the_logits_allocates_nothing_for_them():
    def allocated(model, step):
        for _ in range(2):
            model.zero_grad()
            with allocations() as changes:
                step(model(*inputs)).backward()
        return sum(each for each in changes if each > 0)

    def as_accelerate_does(outputs):
        loss, logits = (each.double() for each in outputs)
        assert is_deferred(logits.detach())
        return loss.float()

    inputs, (plain, _), (model, _) = batch(), planned_and_reference(LanguageModel()), models()
    extra = allocated(model, as_accelerate_does) - allocated(plain, lambda loss: loss)
    # The hidden states, and a checksum of each row of the weight.
    assert extra < BATCH * LENGTH * WORDS * 4 / 20
    loss, logits = model(*inputs)
    pending = loss.grad_fn.recording.pending
    assert isinstance(pending, weakref.ref) and pending()
    del logits
    assert pending() is None


@on("two_ranks")
@small_chunks()
def test_a_gradient_for_the_logits_ends_the_deferring():
    (model, reference), inputs = models(), batch()
    for step in range(3):
        for each in model, reference:
            loss, logits = each(*inputs)
            assert is_deferred(logits) == (each is model and step == 0)
            (loss + logits.square().mean()).backward()
        assert_same_gradients(model, reference)
    assert dtm.explain(model).compilations == 2


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_a_second_forward_repeats_the_dropout_and_writes_no_buffer_again():
    class Noisy(LanguageModel):
        def __init__(self):
            super().__init__(with_logits)
            self.register_buffer("scale", torch.ones(()))

        def forward(self, tokens, labels):
            hidden = nn.functional.dropout(self.embedding(tokens)) * self.scale.clone()
            self.scale += 1
            return with_logits(self.head(hidden), labels)

    found, inputs = [], batch()
    for switches in "", "defer-logits":
        torch.manual_seed(1)
        with disabled(switches):
            model, _ = planned_and_reference(Noisy())
            _, logits = model(*inputs)
        assert is_deferred(logits) == (not switches)
        logits.sin().sum().backward()
        found.append([logits, model.scale, *(p.grad.to_local() for p in model.parameters())])
    assert_close(*found)


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_the_gradient_of_unread_logits_can_be_observed():
    found, inputs = [], batch()
    for model in (pair := models()):
        loss, logits = model(*inputs)
        logits.retain_grad()
        loss.backward()
        found.append(logits.grad)
    assert_close(*found)
    assert_same_gradients(*pair)


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_through_an_alias(logits):
    converted = logits.double()
    logits.detach().mul_(2)
    return logits + converted


def in_inference_mode(logits):
    with torch.inference_mode():
        largest = logits.max()
    return logits * largest.item()


def all_reduced(logits):
    dist.all_reduce(alias := logits.detach())
    return alias


def with_new_data(logits):
    logits.data = logits.data / 2
    return logits


def with_data_of_another_shape(logits):
    logits.data = torch.ones(3, device=logits.device)
    return logits


def as_data_of_another(logits):
    other = torch.empty(0, device=logits.device)
    other.data = logits.data
    return other


def detached_in_inference_mode(logits):
    with torch.inference_mode():
        alias, converted = logits.detach(), logits.double().detach()
        return (alias + converted + logits[0]).tolist()


USES = [
    with_new_data,
    with_data_of_another_shape,
    as_data_of_another,
    lambda x: torch.tensor(detached_in_inference_mode(x)),
    lambda x: x[:, -1].argmax(-1),
    lambda x: torch.cat([x, x]),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    lambda x: torch.from_dlpack(x.detach()),
    lambda x: x.data,
    lambda x: x.div_(2),
    lambda x: x.detach().transpose_(0, 1),
    lambda x: x.to(torch.float64).detach(),
    lambda x: copy.deepcopy(x.detach()),
    lambda x: torch.ones_like(x).copy_(x),
    lambda x: dtm.compile(lambda y: y * 2)(x),
    lambda x: dtm.compile(lambda y: y * x.detach())(torch.ones(())),
    lambda x: torch.compile(lambda y: y * 2, backend="eager")(x),
    saved_and_loaded,
    written_through_an_alias,
    in_inference_mode,
    all_reduced,
]


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_unread_logits_act_as_an_ordinary_tensor():
    (model, reference), inputs = models(), batch()
    for use in USES:
        logits = model(*inputs)[1]
        assert is_deferred(logits)
        actual, expected = use(logits), use(reference(*inputs)[1])
        assert_close(actual, expected)
        assert actual.requires_grad == expected.requires_grad


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_native_code_gets_an_error_in_place_of_a_null_pointer():
    (model, reference), inputs = models(), batch()
    logits = model(*inputs)[1].detach()
    other = torch.empty(0, device=logits.device)
    other.data = logits
    for use in other.sum, lambda: torch.utils.dlpack.to_dlpack(logits):
        with pytest.raises(RuntimeError, match="has no memory yet"):
            use()
    logits.clone()
    assert_close(torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)), reference(*inputs)[1])


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_a_bias_may_change_even_if_its_sum_stays():
    model, inputs = LanguageModel(with_logits, bias=True), batch()
    model.head.bias.data[[0, -1]] = -torch.inf
    model, reference = planned_and_reference(model)
    logits = model(*inputs)[1]
    model.head.bias.data.add_(1)
    assert is_deferred(logits)
    assert_close(logits, reference(*inputs)[1])


@pytest.mark.long
def test_autocast_on_a_gpu_does_not_change_the_checksums():
    with FakeTensorMode():
        argument = deferral._Argument(torch.empty(3, 4, dtype=torch.bfloat16, device="cuda"))
        # Without a GPU, `torch.autocast` would turn itself off.
        torch.set_autocast_enabled("cuda", True)
        try:
            assert argument.data.sum().dtype == torch.float32
            assert argument._read_checksums().shape == argument._checksums.shape
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_logits_keep_the_sizes_of_their_own_call():
    model, reference = models()
    batches = [batch(length) for length in (50, LENGTH, 3, 70)]
    results = [model(*inputs)[1] for inputs in batches]
    assert dtm.explain(model).compilations == 2 and all(map(is_deferred, results))
    for logits, inputs in zip(results, batches, strict=True):
        assert_close(logits, reference(*inputs)[1])


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_local_logits_are_deferred_but_not_those_under_no_grad():
    plan, inputs = {"head": dtm.ColwiseParallel()}, batch()
    model, reference = planned_and_reference(LanguageModel(with_logits), plan)
    expected = reference(*inputs)[1].chunk(2, -1)[dist.get_rank()]
    for has_grad in True, False:
        with torch.set_grad_enabled(has_grad):
            logits = model(*inputs)[1]
        assert is_deferred(logits) == has_grad
        assert_close(logits, expected)


@on("two_ranks")
@small_chunks()
def test_a_weight_that_changes_with_no_backward_is_an_error():
    (model, _), inputs = models(), batch()
    for write in lambda w: w.mul_(2), lambda w: w.data.mul_(2), lambda w: w.data[3].zero_():
        logits = model(*inputs)[1]
        with torch.no_grad():
            write(model.head.weight)
        with pytest.raises(dtm.Error, match=r"'head.weight' has changed since the call"):
            logits.sum()


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_logits_under_autocast_are_deferred():
    (model, reference), inputs = models(bias=True), batch()
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        (loss, logits), (expected_loss, expected) = model(*inputs), reference(*inputs)
    loss.backward()
    expected_loss.backward()
    # The gradients are sums of terms that were rounded to bf16.
    assert_same_gradients(model, reference, rtol=2**-6, atol=2**-12)
    assert is_deferred(logits) and not holds_all_logits(model)
    torch.testing.assert_close(logits, expected)


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_an_eager_parent_can_read_the_logits():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = LanguageModel(with_logits)

        def forward(self, tokens, labels):
            loss, logits = self.inner(tokens, labels)
            return (loss + logits.square().mean() if loss > 0 else loss), logits

    plan, inputs = {"inner.head": "colwise_gather_output"}, batch()
    model, reference = planned_and_reference(Parent(), plan)
    with pytest.warns(dtm.PlanWarning, match="eager"):
        actual = model(*inputs)
    assert_close(actual, expected := reference(*inputs))
    actual[0].backward()
    expected[0].backward()
    assert_same_gradients(model, reference)


@pytest.mark.long
@on("two_ranks")
@small_chunks()
def test_one_rank_cannot_read_the_logits_alone():
    (model, _), inputs = models(), batch()
    loss, logits = model(*inputs)
    reads = dist.get_rank() == 0
    with pytest.raises(dtm.Error, match="the deferred result") as caught:
        logits.sum() if reads else loss.backward()
    assert ("all ranks must read it" in str(caught.value)) == reads


@pytest.mark.long
@pytest.mark.parametrize("reshards", [None, True])
@on("four_ranks")
@small_chunks()
def test_logits_outlive_the_parameters_that_fsdp_frees(reshards):
    mesh, model, inputs = mesh_of(dp=2, tp=2), LanguageModel(with_logits), batch()
    expected = model(*inputs)[1]
    dtm.parallelize_module(model, mesh["tp"], {"head": "colwise_gather_output"})
    fully_shard(model, mesh=mesh["dp"], reshard_after_forward=reshards)
    for reads_first in False, True:
        loss, logits = model(*inputs)
        if not reads_first:
            loss.backward()
        assert is_deferred(logits)
        assert_close(logits, expected)


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
@on("two_ranks")
def test_a_hugging_face_model_with_a_large_head(name):
    words, tokens = 33_001, torch.randint(33_001, (64, 16))
    model = hugging_face.small(name, vocab_size=words, use_cache=False)
    model, reference = planned_and_reference(model, dtm.transformers_plan(model))
    actual, expected = (
        each(tokens, labels=tokens, num_items_in_batch=torch.tensor(900))
        for each in (model, reference)
    )
    assert_close(actual.loss, expected.loss)
    actual.loss.backward()
    expected.loss.backward()
    assert_same_gradients(model, reference)
    assert held_bytes(dtm.explain(model)) < tokens.numel() * words // 2 * 4
    assert is_deferred(actual.logits)
    assert_close(actual.logits, expected.logits)
