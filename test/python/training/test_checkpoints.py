"""Training that goes on from a distributed checkpoint, against one device that never stopped."""

import copy
import runpy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, parallel
from torch.testing import assert_close

import decoders
import dtensor_mlir as dtm
from decoders import Decoder, batches, train
from launching import ROOT, torchrun
from ranks import Pool, mesh_of, on


def resume(model, load, save, batches, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if load:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        dcp.load(loaded := state(), checkpoint_id=load)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    history = train(model, optimizer, batches, **options)
    if save:
        dcp.save(state(), checkpoint_id=save)
    return history


def ours(ranks):
    return decoders.planned(Decoder(), mesh_of(tp=ranks))


def ours_under_fsdp(_):
    mesh = mesh_of(dp=2, tp=2)
    model = decoders.planned(Decoder(), mesh["tp"])
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh["dp"])
    return model


def eager(ranks):
    """PyTorch's styles have no strided shards, so they shard these weights differently."""
    whole = {"output_layouts": Replicate()}
    plan = {f"layers.*.{name}": parallel.ColwiseParallel(**whole) for name in ("qkv", "up")}
    return parallel.parallelize_module(Decoder(), mesh_of(tp=ranks), plan)


def leg(build, ranks, *arguments):
    return resume(build(ranks), *arguments, clip=dtm.clip_grad_norm_)


def test_checkpoints_move_between_us_and_eager_and_from_two_ranks_to_four(
    two_ranks, four_ranks, tmp_path
):
    legs = [
        (two_ranks, ours),
        (two_ranks, eager),
        (two_ranks, ours),
        (four_ranks, ours),
        (four_ranks, ours_under_fsdp),
        (two_ranks, ours),
    ]
    torch.manual_seed(0)
    data = batches(2 * len(legs))
    expected = resume(Decoder(), None, None, data).split(2)
    for step, (pool, build) in enumerate(legs):
        folders = step and tmp_path / str(step), tmp_path / str(step + 1)
        for actual in pool.run(leg, build, pool.size, *folders, data.split(2)[step]):
            assert_close(actual, expected[step])


@on("four_ranks")
def test_whole_state_dicts_go_in_and_out_of_strided_shards_under_fsdp():
    reference, model = Decoder(), ours_under_fsdp(4)
    theirs, optimizer = (torch.optim.AdamW(each.parameters()) for each in (reference, model))
    train(reference, theirs, batches(1))
    weights, moments = get_state_dict(reference, theirs)
    full = StateDictOptions(full_state_dict=True)
    given = copy.deepcopy({"model_state_dict": weights, "optim_state_dict": moments})
    set_state_dict(model, optimizer, **given, options=full)
    actual = get_state_dict(model, optimizer, options=full)
    assert_close((actual[0], actual[1]["state"]), (weights, moments["state"]), rtol=0, atol=0)
    assert_close(train(model, optimizer, batches(2)), train(reference, theirs, batches(2)))


def language_model_leg(name, is_planned, load, save, steps):
    from hugging_face import small

    model = small(name, use_cache=False, num_hidden_layers=1).train()
    if is_planned:
        dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))
    data = batches(5).repeat(10, 1, 1)[steps]
    history = resume(model, load, save, data, loss=lambda m, x: m(x, labels=x).loss)
    if is_planned:
        assert (dtm.explain(model).compilations, dtm.explain(model).fallbacks) == (1, [])
    return history


@pytest.mark.variation
def test_a_dense_and_an_moe_model_follow_one_device_for_50_steps_across_a_restart(
    two_ranks, tmp_path
):
    restarted = Pool(2)
    try:
        for name in ("llama", "qwen3_moe"):
            folder = tmp_path / name
            expected, _ = two_ranks.run(language_model_leg, name, False, None, None, slice(50))
            before = two_ranks.run(language_model_leg, name, True, None, folder, slice(25))
            after = restarted.run(language_model_leg, name, True, folder, None, slice(25, 50))
            assert expected[-1, 0] < expected[0, 0] / 2
            for runs in zip(before, after, strict=True):
                # Each step's rounding is fed back through the parameters.
                assert_close(torch.cat(runs), expected, rtol=1e-4, atol=0)
    finally:
        restarted.stop()


def example(folder, steps):
    return runpy.run_path(ROOT / "examples/train.py")["train"](mesh_of(tp=2), folder, steps)


@pytest.mark.cpu_only
@pytest.mark.example
def test_the_example_learns_and_goes_on_where_it_stopped(two_ranks, tmp_path):
    output = torchrun("examples/train.py", "--steps=10", f"--checkpoint={tmp_path / 'stopped'}")
    resumed, _ = two_ranks.run(example, tmp_path / "stopped", 20)
    straight, _ = two_ranks.run(example, tmp_path / "straight", 20)
    assert f"step 10: loss {straight[9]:.4f}" in output
    assert resumed == straight[10:]
    assert straight[-1] < straight[0] / 2
