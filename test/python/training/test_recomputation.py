"""Activation checkpoints inside compiled code: their gradients, and the memory that they save."""

import copy
import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import dtensor_mlir as dtm
from dtensor_mlir._runtime import devices
from hugging_face import VOCABULARY, small
from networks import Net, assert_same_gradients, planned
from ranks import mesh_of, on

long, variation = pytest.mark.long, pytest.mark.variation
aten = torch.ops.aten
WIDTH, HIDDEN, ROWS = 8, 128, 256
INPUT_BYTES, HIDDEN_SHARD_BYTES = 4 * ROWS * WIDTH, 4 * ROWS * HIDDEN // 2
PLAN = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}

plain = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(plain, context_fn=contexts)


def call(function, *args):
    return function(*args)


class Layer(nn.Module):
    def __init__(self, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Stack(nn.Module):
    """Runs its layers in `inner`, and each group of four in `outer`."""

    def __init__(self, depth, inner=call, outer=call):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.inner, self.outer = inner, outer

    def group(self, first, x):
        for layer in itertools.islice(self.layers, first, first + 4):
            x = self.inner(layer, x)
        return x

    def forward(self, x):
        for first in range(0, len(self.layers), 4):
            x = self.outer(self.group, first, x)
        return x


def step(model, x):
    model(x).sin().mean().backward()


def assert_trains_alike(model, reference, x, run=step):
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for _ in range(2)]
    for each, given in zip((model, reference), inputs, strict=True):
        run(each, given)
    assert_close(inputs[0].grad, inputs[1].grad)
    assert_same_gradients(model, reference)


def counted_peak(model, x):
    """The most bytes that PyTorch's allocator holds at once for a step.

    They include a GPU program's workspace. That of a CPU program belongs to the runtime.
    """
    model.zero_grad()
    x = x.detach().requires_grad_()
    with (
        mock.patch.object(devices, "MAX_KEPT_WORKSPACE", 0),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        step(model, x)
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return max(itertools.accumulate(changes))


def peaks(reference):
    """The peak of a step by the report, and as counted."""
    model, x = planned(reference, PLAN)[0], torch.randn(ROWS, WIDTH, requires_grad=True)
    assert_trains_alike(model, reference, x)
    report = dtm.explain(model)
    assert not report.eager_modules
    parts = report.memory[-1].parts
    reported = report.peak_bytes - parts["parameters"] - parts["inputs"]
    return torch.tensor([reported, counted_peak(model, x)])


@pytest.mark.no_gpu
@pytest.mark.also_on_double
@pytest.mark.parametrize(
    "kind, few, many",
    [
        pytest.param(plain, 2, 6, id="plain", marks=variation),
        pytest.param(reentrant, 4, 12, id="reentrant", marks=long),
    ],
)
@on("two_ranks")
def test_each_further_layer_adds_only_its_input_and_its_gradients_to_the_peak(kind, few, many):
    shallow, deep = (peaks(Stack(depth, kind)) for depth in (few, many))
    # A layer's gradients are about half as large as its input, and its activations eight times.
    assert (deep - shallow <= (many - few) * 2 * INPUT_BYTES).all()
    assert deep[0] < 0.6 * exported(Stack(many)).peak_bytes


@long
@pytest.mark.parametrize("outer", [plain, reentrant], ids=["in_plain", "in_reentrant"])
@pytest.mark.parametrize("inner", [plain, reentrant], ids=["plain", "reentrant"])
@on("two_ranks")
def test_nested_checkpoints_give_the_gradients_of_one_device(inner, outer):
    x = torch.randn(3, WIDTH, requires_grad=True)
    model, reference = planned(Stack(2, inner, outer), PLAN)
    assert_trains_alike(model, reference, x)
    assert not dtm.explain(model).eager_modules


def exported(model, *shape, plan=PLAN, target="cpu"):
    dtype = next((each.dtype for each in model.parameters()), None)
    x = torch.ones(*shape or (ROWS, WIDTH), dtype=dtype, requires_grad=True)
    graph = dtm.export(model, (x,), mesh={"tp": 2}, plan=plan, backward=True)
    return dtm.explain(graph, target=target)


def saved_bytes(*args, **options):
    return exported(*args, **options).memory[0].parts["saved"]


def wrapped(kind):
    model = Stack(3)
    model.layers = nn.ModuleList(checkpoint_wrapper(each, kind) for each in model.layers)
    return model


@pytest.mark.parametrize("kind", [plain, reentrant], ids=["plain", "reentrant"])
def test_an_exported_graph_saves_only_the_inputs_of_its_checkpoints(kind):
    # The first layer's input is an argument.
    assert saved_bytes(Stack(3, kind)) == 2 * INPUT_BYTES


@variation
@pytest.mark.filterwarnings("ignore:Please specify CheckpointImpl.NO_REENTRANT")
@pytest.mark.parametrize("kind", CheckpointImpl)
def test_so_it_does_under_checkpoint_wrapper(kind):
    plan = {key.replace("*", "*.*"): style for key, style in PLAN.items()}
    assert saved_bytes(wrapped(kind), plan=plan) == 2 * INPUT_BYTES


@variation
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kind, target", [(plain, "cpu"), (reentrant, "gpu")], ids=["cpu", "gpu"])
def test_a_nested_checkpoint_holds_one_layer_of_its_group(kind, target):
    nested, grouped = (exported(Stack(4, each, kind), target=target) for each in (kind, call))
    assert grouped.peak_bytes - nested.peak_bytes > 3 * HIDDEN_SHARD_BYTES


def attends_to_a_memory(m, x):
    memory = x.sin()
    for layer in m.layers:
        x = plain(lambda x, memory, layer=layer: layer(x) * layer(memory).tanh(), x, memory)
    return x


def repeats_a_layer(m, x):
    for _ in m.layers:
        x = reentrant(m.layers[0], x)
    return x


@long
@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("code", [attends_to_a_memory, repeats_a_layer])
def test_the_gradient_of_what_all_layers_share_is_summed_as_they_go(code, target):
    def workspace(depth):
        with torch.device("meta"):
            net = Net(code, layers=nn.ModuleList(Layer(1024, 2048) for _ in range(depth)))
            report = exported(net.bfloat16(), 4, 1024, 1024, target=target)
        return report.memory[-1].parts["workspace"]

    assert workspace(9) < 1.1 * workspace(3)


@variation
def test_a_selective_policy_is_asked_about_the_ops_of_one_device():
    def saves_up(_, op, *args):
        return op is aten.addmm.default and args[2].shape == (WIDTH, HIDDEN)

    assert saved_bytes(Stack(3, selective(saves_up))) == 2 * INPUT_BYTES + 3 * HIDDEN_SHARD_BYTES


@variation
def test_a_selective_policy_saves_attention_by_the_name_of_its_kernel():
    def count(*ops):
        def attend(x):
            return F.scaled_dot_product_attention(x, x, x).sin()

        net = Net(lambda _, x: selective(list(ops))(attend, x))
        return saved_bytes(net, 1, 2, 16, 8, plan={})

    assert count() == 0
    assert count(aten._scaled_dot_product_flash_attention_for_cpu.default) == 4 * 2 * 16 * (8 + 1)


@variation
def test_a_wrong_declaration_warns_once():
    plan = {"layers.*.down": dtm.RowwiseParallel()}
    assert len(exported(Stack(1, reentrant), plan=plan).warnings) == 1


@variation
def test_the_recomputation_follows_the_plan_and_is_reported_in_its_modules():
    plan = {"layers.*.up": dtm.ColwiseParallel(output_layouts=Shard(0))}

    def moves(model):
        found = exported(model, plan=plan).collectives
        return [(c.phase, c.module) for c in found if "result 0 of" in c.reason]

    assert moves(Stack(1)) == [("forward", "layers.0.up")]
    assert moves(Stack(1, plain)) == [("forward", "layers.0.up"), ("backward", "layers.0.up")]


DROPPING = {
    "reentrant": reentrant,
    "plain": plain,
    "nested": functools.partial(reentrant, plain),
    "saved_masks": selective([aten.bernoulli_.float, aten.native_dropout.default]),
    "saved_attention": selective([aten._scaled_dot_product_flash_attention_for_cpu.default]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=variation if n == "reentrant" else long) for n in DROPPING]
)
@on("two_ranks")
def test_dropout_keeps_its_masks(name):
    def drop(x):
        x = F.dropout(dtm.redistribute(x, Shard(1)), 0.25)
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.25), 0.25).sin()

    x, gradients = torch.randn(1, 2, 6, 8, requires_grad=True), []
    for each in call, DROPPING[name]:
        function = dtm.compile(lambda x, run=each: run(drop, x).full_tensor(), mesh=mesh_of(tp=2))
        torch.manual_seed(1)
        gradients += torch.autograd.grad(function(x).sum(), x)
    assert_close(*gradients)


def writes_to_the_result(m, x):
    return reentrant(m.layers[0].down, m.layers[0].up(x)).mul_(2)


def shares_weights(m, x):
    return reentrant(m.layers[0], reentrant(m.layers[0], m.layers[0](x)))


def encloses_a_tensor(m, x):
    scale = m.layers[1](x) + 1
    return reentrant(lambda x: m.layers[0](x) * scale, x)


def has_no_input_with_a_gradient(m, x):
    return m.layers[1](reentrant(m.layers[0], x.detach()))


def makes_its_own_leaf(m, x):
    """As transformers does with the output of a frozen embedding."""
    with torch.no_grad():
        x = m.layers[1].down(m.layers[1].up(x))
    x.requires_grad_()
    return reentrant(m.layers[0], x)


def lets_a_tensor_escape(m, x):
    def run(x):
        escaped.append(m.layers[0](x))
        return m.layers[1](escaped[0].detach() + x), x.argmax()

    escaped = []
    return reentrant(run, x)[0] * escaped[0]


def is_sequential(m, x):
    return checkpoint_sequential(list(m.layers), 2, x, use_reentrant=True)


def checks_values(m, x):
    def run(x):
        torch._check(x.isfinite().all().item())
        torch._assert_async(x.isfinite().all())
        return m.layers[0](x)

    return reentrant(reentrant, run, x)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(writes_to_the_result, marks=long),
        pytest.param(shares_weights, marks=long),
        pytest.param(encloses_a_tensor, marks=long),
        pytest.param(has_no_input_with_a_gradient, marks=long),
        makes_its_own_leaf,
        pytest.param(lets_a_tensor_escape, marks=long),
        pytest.param(is_sequential, marks=long),
        pytest.param(checks_values, marks=long),
    ],
)
@on("two_ranks")
def test_a_reentrant_checkpoint_gives_the_gradients_of_one_device(code):
    model, reference = planned(Net(code, layers=Stack(2).layers), PLAN)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        assert_trains_alike(model, reference, torch.randn(3, WIDTH, requires_grad=True))
    assert not dtm.explain(model).eager_modules


@long
@pytest.mark.parametrize("kind", [plain, reentrant], ids=["plain", "reentrant"])
@on("two_ranks")
def test_the_weights_are_cast_again_under_autocast(kind):
    def run(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = model(x)
        y.sum().backward()

    reference, x = Stack(2, kind), torch.randn(3, WIDTH, requires_grad=True)
    model, _ = planned(reference, PLAN)
    run(model, x), run(reference, x)
    assert_same_gradients(model, reference, rtol=0.05, atol=0.05)
    assert not dtm.explain(model).eager_modules


@long
@on("two_ranks")
def test_a_reentrant_checkpoint_that_encloses_a_result_runs_eagerly():
    def code(m, x):
        scale = x + 1
        return reentrant(lambda x: m.layers[0](x) * scale, x), scale

    def run(model, x):
        y, scale = model(x)
        scale.register_hook(lambda gradient: gradient * 2)
        y.sum().backward()

    model, reference = planned(Net(code, layers=Stack(1).layers), PLAN)
    with pytest.warns(match="encloses a tensor that depends on a result"):
        assert_trains_alike(model, reference, torch.randn(3, WIDTH, requires_grad=True), run)


@long
@pytest.mark.parametrize("effect", ["buffer", "hook"])
@pytest.mark.parametrize("kind", [plain, reentrant], ids=["plain", "reentrant"])
@on("two_ranks")
def test_effects_happen_again_in_the_backward_as_on_one_device(kind, effect):
    norm = nn.BatchNorm1d(WIDTH) if effect == "buffer" else nn.Identity()
    net = Net(lambda m, x: kind(lambda x: m.layers[0](m.norm(x)), x), layers=Stack(1).layers)
    net.norm, net.calls = norm, []
    model, reference = planned(net, PLAN)
    for each in (model, reference) if effect == "hook" else ():
        each.norm.register_forward_hook(lambda *_, calls=each.calls: calls.append(1))
    with pytest.warns(match="the backward changes"):
        for _ in range(2):
            assert_trains_alike(model, reference, torch.randn(3, WIDTH, requires_grad=True))
    assert model.calls == reference.calls
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert_close(ours, theirs)
    assert [each.module for each in dtm.explain(model).eager_modules] == [""]


@pytest.mark.parametrize(
    "name, use_reentrant",
    [
        pytest.param("llama", False, marks=long),
        pytest.param("lora", True, marks=variation),
        pytest.param("gpt2", True, marks=long),
        pytest.param("qwen3_moe", False, marks=long),
    ],
)
@on("two_ranks")
def test_transformers_checkpointing_compiles_whole_and_saves_little(name, use_reentrant):
    def run(model, tokens):
        model(tokens, labels=tokens).loss.backward()

    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    reference = small(name.replace("lora", "llama"), use_cache=False, **no_dropout).train()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        reference.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    if name == "lora":
        import peft

        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        reference = peft.get_peft_model(reference, lora)
    model = copy.deepcopy(reference)
    dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))
    # A second length makes the sizes symbolic.
    for length in (5, 7) if name == "gpt2" else (5,):
        assert_trains_alike(model, reference, torch.randint(VOCABULARY, (2, length)), run)
    report = dtm.explain(model)
    assert not report.eager_modules
    # The loss saves its logits. Without checkpoints, the layers save far more than that again.
    parts = report.memory[0].parts
    assert parts["saved"] < 4 * parts["results"]
