"""Planned models under PyTorch's other kinds of parallelism, and under torch.compile."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import decoders
import dtensor_mlir as dtm
from decoders import Decoder, assert_same_parameters, batches, next_token_loss, train
from networks import PLAN, Net, assert_same_gradients, mlp
from ranks import DEVICE, mesh_of, on
from spreading import assert_matches

pytestmark = pytest.mark.gpu_first


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def assert_trains_on_its_share_like(model, reference, mesh, clip=nn.utils.clip_grad_norm_, **close):
    """Each data-parallel rank gets half of each batch."""
    data = batches(3)
    actual = train(model, adamw(model), data.chunk(2, 1)[mesh.get_local_rank("dp")], clip=clip)
    dist.all_reduce(actual, dist.ReduceOp.AVG, mesh.get_group("dp"))
    assert_close(actual, train(reference, adamw(reference), data), **close)


@pytest.mark.parametrize(
    "variant",
    [
        "resharded",
        "checkpointed",
        "bf16",
        pytest.param("kept", marks=pytest.mark.variation),
        pytest.param("replicated", marks=pytest.mark.variation),
    ],
)
@on("four_ranks")
def test_fsdp_on_the_blocks_and_the_root(variant):
    mesh, reference = mesh_of(dp=2, tp=2), Decoder(layers=2)
    model = decoders.planned(reference, mesh["tp"])
    shard, options, close = fully_shard, {"reshard_after_forward": variant != "kept"}, {}
    if variant == "checkpointed":
        model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
    elif variant == "bf16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        close = {"rtol": 2**-6, "atol": 0}
    elif variant == "replicated":
        shard, options = replicate, {}
    for unit in (*model.layers, model):
        shard(unit, mesh=mesh["dp"], **options)
    assert_trains_on_its_share_like(model, reference, mesh, **close)
    report = dtm.explain(model)
    assert (report.compilations, report.fallbacks) == (1, [])
    assert {tuple(c.axes) for c in report.collectives} == {("tp",)}
    last = [c.phase for c in report.collectives if c.module.startswith("layers.1")]
    assert last == ["forward"] * 2 + ["backward"] * 2


@on("four_ranks")
def test_fsdp_with_sequence_parallelism_between_the_blocks():
    mesh, reference = mesh_of(dp=2, tp=2), Decoder(layers=2)
    rows = {"output_layouts": Shard(1)}
    root = {
        "embedding": dtm.RowwiseParallel(input_layouts=Replicate(), **rows),
        "layers.*.norm": dtm.SequenceParallel(),
        "layers.*.out": dtm.RowwiseParallel(**rows),
        "layers.*.down": dtm.RowwiseParallel(**rows),
        "norm": dtm.SequenceParallel(),
        "head": dtm.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        **{f"layers.*.{name}": decoders.BLOCK_PLAN[name] for name in ("qkv", "up")},
    }
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh["tp"], root)
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh["dp"])
    assert_trains_on_its_share_like(model, reference, mesh)
    assert dtm.explain(model).compilations == 1


@on("four_ranks")
def test_eager_code_above_fsdp_units_keeps_its_style_and_its_own_parameters():
    def forward(m, x):
        return m.block(x + m.shift) @ m.tied.weight, x.mean()

    mesh = mesh_of(dp=2, tp=2)
    reference = Net(forward, block=mlp(), shift=nn.Parameter(torch.randn(4)), tied=nn.Linear(4, 4))
    del reference.tied.bias
    style = dtm.PrepareModuleInputOutput(
        input_layouts=Shard(0),
        desired_input_layouts=Replicate(),
        use_local_input=True,
        output_layouts=(Replicate(), None),
        desired_output_layouts=(Shard(0), None),
    )
    plan = {"": style, **{f"block.{key}": style for key, style in PLAN.items()}}
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh["tp"], plan)
    x, rank = torch.randn(3, 4), mesh.get_local_rank("tp")
    expected, mean = reference(x)
    expected.sin().sum().backward()
    # It is compiled as a whole before it has FSDP units.
    for units in ((), (model.block, model)):
        for unit in units:
            fully_shard(unit, mesh=mesh["dp"])
        model.zero_grad()
        actual = model(x.chunk(2)[rank])
        assert_close(actual, (expected.chunk(2)[rank], mean))
        actual[0].sin().sum().backward()
        assert_same_gradients(model, reference)


@on("four_ranks")
def test_ddp():
    mesh, reference = mesh_of(dp=2, tp=2), nn.Sequential(mlp(), nn.LayerNorm(4))
    plan = {f"0.{key}": style for key, style in PLAN.items()}
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh["tp"], plan)
    wrapped = DistributedDataParallel(model, device_mesh=mesh["dp"])
    data = torch.randn(3, 4, 4)

    def steps(model, data):
        outputs, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.5)
        for x in data:
            outputs.append(model(x))
            outputs[-1].sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(outputs).detach()

    rank = mesh.get_local_rank("dp")
    assert_close(steps(wrapped, data.chunk(2, 1)[rank]), steps(reference, data).chunk(2, 1)[rank])
    assert dtm.explain(model).compilations == 1


@on("two_ranks")
def test_hugging_face_models_under_fsdp_with_their_default_cache_or_their_checkpointing():
    from hugging_face import small

    def loss(model, tokens):
        return model(tokens, labels=tokens).loss

    mesh = mesh_of(dp=1, tp=2)
    for checkpointing in (False, True):
        reference = small("qwen3").train()
        model = copy.deepcopy(reference)
        dtm.parallelize_module(model, mesh["tp"], dtm.transformers_plan(model))
        if checkpointing:
            model.gradient_checkpointing_enable()
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh["dp"])
        assert_close(*(train(each, adamw(each), batches(3), loss) for each in (model, reference)))
        assert dtm.explain(model).compilations == 1


@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleInterleavedZeroBubble"])
@on("four_ranks")
def test_a_pipeline_whose_stages_have_identities_for_what_they_lack(schedule):
    mesh, reference, tokens = mesh_of(pp=2, tp=2), Decoder(layers=2), batches(1)[0]
    index, group, part = mesh.get_local_rank("pp"), mesh.get_group("pp"), copy.deepcopy(reference)
    for name in ("embedding",) if index else ("norm", "head"):
        setattr(part, name, nn.Identity())
    del part.layers[1 - index]
    model = decoders.planned(part, mesh["tp"], norm=dtm.NoParallel(use_local_output=True))
    stage = pipelining.PipelineStage(model, index, 2, torch.device(DEVICE), group=group)
    stages = stage if schedule == "Schedule1F1B" else [stage]
    pipeline, losses = getattr(pipelining, schedule)(stages, 2, loss_fn=next_token_loss), []
    pipeline.step(*[tokens] * (index == 0), target=tokens, losses=losses)
    expected = next_token_loss(reference(tokens), tokens)
    expected.backward()
    if index:
        assert_close(torch.stack(losses).mean(), expected)
    norm = dtm.clip_grad_norm_(model.parameters(), 0.25, stages=group)
    assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.25))
    for name, parameter in model.named_parameters():
        whole = reference.get_parameter(name.replace("layers.0", f"layers.{index}"))
        assert_matches(parameter.grad, whole.grad)


def test_a_backward_that_is_split_as_zero_bubble_schedules_do_follows_each_result():
    def both(x, weight):
        return (x @ weight).sin(), (x * weight).cos()

    x, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    tangents = list(torch.randn(2, 3, 3))
    expected = torch.autograd.grad(both(x, weight), (x, weight), tangents)
    outputs = list(dtm.compile(both)(x, weight))
    _, groups = pipelining.stage.stage_backward_input(outputs, tangents, [x], iter([weight]))
    pipelining.stage.stage_backward_weight(iter([weight]), groups)
    assert_close((x.grad, weight.grad), expected)


@on("four_ranks")
def test_a_stage_that_takes_shards_for_replicas_is_an_error():
    mesh = mesh_of(pp=2, tp=2)
    index = mesh.get_local_rank("pp")
    style = dtm.NoParallel(use_local_output=True) if index else dtm.ColwiseParallel()
    model = dtm.parallelize_module(nn.Linear(4, 8), mesh["tp"], style)
    stage = pipelining.PipelineStage(model, index, 2, DEVICE, group=mesh.get_group("pp"))
    with torch.no_grad(), pytest.raises(RuntimeError) if index else nullcontext() as raised:
        pipelining.ScheduleGPipe(stage, 1).step(*[torch.randn(2, 4)] * (index == 0))
    assert not index or "hold different values" in str(raised.value.__cause__)


@pytest.mark.parametrize("compiled", ["the step", "the model", "each block"])
@on("two_ranks")
def test_training_under_torch_compile(compiled):
    def loss(model, tokens):
        return next_token_loss(model(tokens), tokens)

    torch.compiler.reset()
    reference, step = Decoder(), loss
    model = decoders.planned(reference, mesh_of(tp=2))
    if compiled == "the step":
        step = torch.compile(loss, backend="aot_eager")
    elif compiled == "the model":
        model.compile(backend="aot_eager")
    else:
        model.layers[0] = torch.compile(model.layers[0], backend="aot_eager", fullgraph=True)
    actual = train(model, adamw(model), batches(3), step)
    assert_close(actual, train(reference, adamw(reference), batches(3)))
    assert dtm.explain(model).compilations == 1


@on("two_ranks")
def test_a_mesh_of_one_rank_is_the_dense_model():
    torch.manual_seed(dist.get_rank())
    reference = Decoder()
    model = decoders.planned(reference, mesh_of(dp=2, tp=1)["tp"])
    actual, expected = (train(each, adamw(each), batches(3)) for each in (model, reference))
    assert_close(actual, expected)
    assert_same_parameters(model, reference)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert dtm.explain(model).collectives == []
