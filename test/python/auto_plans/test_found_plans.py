"""What `dtm.auto_plan` and the `plan` command return. Nothing here runs a model."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from full_size_models import MODELS, build, own_plan
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import dtensor_mlir as dtm
from command_line import command, empty_folder  # noqa: F401
from plan_estimates import estimates

pytestmark = [pytest.mark.no_gpu, pytest.mark.cpu_only]

WHOLE = dtm.Boundary(outputs=dtm.Leaf(wanted=Replicate(), local=True))
MESH = {"tp": 4}


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(4096, hidden), nn.Linear(hidden, 4096)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def blocks(*hidden):
    with torch.device("meta"):
        return nn.Sequential(*map(Block, hidden))


def tokens(count):
    return (torch.empty(count, 4096, device="meta"),)


def cost_of(model, args, plan, **options):
    return estimates([dtm.export(model, args, mesh=MESH, plan=plan, **options)])[0]


def test_few_tokens_get_megatrons_plan_in_its_usual_names():
    plan = dtm.auto_plan(blocks(*[16384] * 12), tokens(8), mesh=MESH)
    assert plan == {"*.up": "colwise", "*.down": "rowwise", "": WHOLE}


def test_many_tokens_are_split_instead_of_the_weights():
    model, args = blocks(4096, 4096), tokens(1 << 17)
    graph = dtm.export(model, args, mesh=MESH, plan=dtm.auto_plan(model, args, mesh=MESH))
    assert [(c.kind, c.module) for c in dtm.explain(graph).collectives] == [("all_gather", "")]


def test_layers_that_differ_get_ranges_of_numbers():
    plan = dtm.auto_plan(blocks(4, 4, *[16384] * 11), tokens(8), mesh=MESH)
    assert list(plan) == ["[2-9].up", "1[0-2].up", "[2-9].down", "1[0-2].down", ""]


def test_layers_may_be_called_again_in_another_order():
    class ThereAndBack(nn.Sequential):
        def forward(self, x):
            x = super().forward(x)[:4]
            for layer in reversed(self):
                x = layer(x)
            return x

    plan = dtm.auto_plan(ThereAndBack(*blocks(16384, 16384)), tokens(8), mesh=MESH)
    assert plan == {"*.up": "colwise", "*.down": "rowwise", "": WHOLE}


def test_a_model_with_no_backward_is_planned_for_its_forward():
    model = blocks(16384).requires_grad_(False)
    assert dtm.auto_plan(model, tokens(8), mesh=MESH, backward=True)["0.down"] == "rowwise"


def test_every_repeated_layer_counts():
    plan = {"*.up": "colwise", "*.down": "rowwise"}
    one, two, nine = (
        cost_of(
            blocks(*[512] * n), (torch.empty(64, 4096, requires_grad=True),), plan, backward=True
        )
        for n in (1, 2, 9)
    )
    assert nine.seconds == pytest.approx(one.seconds + 8 * (two.seconds - one.seconds), rel=1e-4)
    assert nine.bytes == one.bytes + 8 * (two.bytes - one.bytes)


def test_the_users_entries_are_kept_and_the_rest_fits_them():
    given = {"1.up": "replicate", "2.down": dtm.RowwiseParallel()}
    plan = dtm.auto_plan(blocks(16384, 16384, 16384), tokens(8), mesh=MESH, plan=given)
    assert list(plan.items())[:2] == list(given.items())
    assert plan["0.up"] == plan["2.up"] == "colwise"
    assert len(plan) == 6


def test_the_least_memory_in_the_error_is_a_limit_that_works():
    model, args = blocks(4096, 4096, 4096), tokens(1 << 14)
    options = {"mesh": MESH, "backward": True}
    with pytest.raises(dtm.Error, match=r"^no plan fits in 1000 bytes") as error:
        dtm.auto_plan(model, args, memory_limit=1000, **options)
    least = int(re.search(r"would do is (\d+) bytes", str(error.value))[1])
    with pytest.raises(dtm.Error, match=f"would do is {least} bytes"):
        dtm.auto_plan(model, args, memory_limit=least - 1, **options)
    tight, free = (
        cost_of(
            model, args, dtm.auto_plan(model, args, memory_limit=limit, **options), backward=True
        )
        for limit in (least, None)
    )
    assert tight.bytes == least < free.bytes
    assert free.seconds < tight.seconds


def test_a_slow_link_is_not_worth_crossing():
    costs = dtm.CostModel(links={"dp": "network", "tp": "nvlink"}, latency={"dp": 1, "tp": 1e-6})
    plan = dtm.auto_plan(blocks(16384), tokens(8), mesh={"dp": 2, "tp": 4}, cost_model=costs)
    assert plan["0.up"].parameters["weight"] == {"tp": Shard(0)}
    assert plan["0.down"].parameters["weight"] == {"tp": Shard(1)}


def test_a_fused_projection_is_split_by_its_parts():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.down = nn.Linear(4096, 32768), nn.Linear(16384, 4096)

        def forward(self, x):
            gate, up = self.both(x).chunk(2, -1)
            return self.down(gate.sigmoid() * up)

    with torch.device("meta"):
        plan = dtm.auto_plan(Gated(), tokens(8), mesh=MESH)
    assert plan == {"both": "packed_colwise", "down": "rowwise", "": WHOLE}


def test_a_part_that_users_may_call_returns_no_local_shard():
    with torch.device("meta"):
        encoder = nn.Sequential(nn.Linear(4096, 16384), nn.ReLU())
        model = nn.Sequential()
        model.add_module("encoder", encoder)
        model.add_module("head", nn.Linear(16384, 4096))
    plan = dtm.auto_plan(model, tokens(8), mesh=MESH)
    assert plan["encoder.0"] == dtm.Boundary({"bias": Shard(0), "weight": Shard(0)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": 0}, "a positive number of bytes, not 0"),
        ({"memory_limit": "1GB"}, "a positive number of bytes, not '1GB'"),
        ({"target": "tpu"}, "'cpu' or 'gpu', not 'tpu'"),
        ({"plan": {"0.upp": "colwise"}}, "'0.upp' matches no module"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(dtm.Error, match=message):
        dtm.auto_plan(blocks(8), tokens(8), mesh=MESH, **options)


def test_a_saved_plan_loads_as_it_was():
    leaf = dtm.Leaf(declared=[Shard(1), Partial("max")], wanted={"tp": Shard(-1)}, local=True)
    plan = {'a"é.*': "colwise", "b": dtm.Boundary({"w": Shard(0)}, [leaf, None], {"x": leaf})}
    dtm.save_plan(plan, "plan.json")
    assert dtm.load_plan("plan.json") == plan
    with pytest.raises(dtm.Error, match="cannot hold a ColwiseParallel"):
        dtm.save_plan({"a": dtm.ColwiseParallel()}, "plan.json")
    assert dtm.load_plan("plan.json") == plan


@pytest.mark.variation
def test_the_command_plans_from_a_config_alone(capsys):
    transformers.LlamaConfig(num_hidden_layers=3, dtype="bfloat16").save_pretrained("llama")
    given = {"lm_head": "colwise_gather_output"}
    assert command("plan llama --mesh tp=4 --length 4 -o found.json", given) == 0
    plan = json.loads(Path("found.json").read_text())
    assert plan["lm_head"] == "colwise_gather_output"
    assert plan["model.layers.*.self_attn.o_proj"] == "rowwise"
    assert plan["model.layers.*.mlp.down_proj"] == "rowwise"
    assert command("explain llama --mesh tp=4 --length 4 --target gpu", plan) == 0
    assert "\n7 collectives" in capsys.readouterr().out
    assert command("plan llama --mesh tp=4 --memory-limit 0.1GiB -o none.json") == 1
    assert "no plan fits in 107374182 bytes" in capsys.readouterr().err
    assert not Path("none.json").exists()


@pytest.mark.long
@pytest.mark.parametrize("mesh", [{"tp": 2}, {"tp": 3}, {"tp": 8}, {"dp": 4, "tp": 8}], ids=str)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_plan_is_no_slower_than_the_models_own(name, trains, mesh):
    """The judge is the whole compiler's estimate, and not the search's."""
    model, inputs = build(name, trains, layers=8)
    found = dtm.auto_plan(model, (), inputs, mesh=mesh, backward=trains)

    def seconds(plan):
        with torch.set_grad_enabled(trains):
            graph = dtm.export(model, (), inputs, mesh=mesh, plan=plan, backward=trains)
        return dtm.explain(graph, target="gpu").estimate.seconds

    assert len(found) <= 40
    assert seconds(found) <= seconds(own_plan(model, trains))
