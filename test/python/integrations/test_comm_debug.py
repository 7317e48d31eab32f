"""PyTorch's `CommDebugMode` counts the collectives of compiled programs."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing import assert_close

import dtensor_mlir as dtm
from hugging_face import VOCABULARY, small
from ranks import mesh_of, on

OPS = torch.ops.c10d_functional
PLAN = {"*.0": dtm.ColwiseParallel(), "*.2": dtm.RowwiseParallel()}


def blocks():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)) for _ in range(2))
    )


def counted(step):
    with CommDebugMode() as mode:
        step()
    return mode


@pytest.mark.also_on_double
@on("two_ranks")
def test_the_counts_are_those_of_eager_tensor_parallelism():
    theirs, x = blocks(), torch.randn(3, 4, requires_grad=True)
    ours = dtm.parallelize_module(copy.deepcopy(theirs), mesh_of(tp=2), PLAN)
    parallelize_module(theirs, mesh_of(tp=2), PLAN)
    expected = counted(lambda: theirs(x).sum().backward())
    for _ in range(2):
        mode = counted(lambda: ours(x).sum().backward())
        assert mode.get_comm_counts() == expected.get_comm_counts() == {OPS.all_reduce: 4}
    assert mode.get_sharding_info() == expected.get_sharding_info()
    counts = mode.comm_module_counts
    assert counts["Sequential.1.2"] == {"forward": {OPS.all_reduce: 1}, "backward": {}}
    assert counts["Sequential.1.0"] == {"forward": {}, "backward": {OPS.all_reduce: 1}}
    assert counts["Global"] == expected.comm_module_counts["Global"]
    assert dtm.explain(ours).compilations == 1


@pytest.mark.variation
@pytest.mark.filterwarnings("ignore:For backward hooks")
@on("two_ranks")
def test_counting_changes_no_program_of_a_language_model(tmp_path):
    model, tokens = small("llama", num_hidden_layers=1), torch.randint(VOCABULARY, (1, 4))
    dtm.parallelize_module(model, mesh_of(tp=2), dtm.transformers_plan(model))
    model(tokens, labels=tokens).loss.backward()
    mode = counted(lambda: model(tokens, labels=tokens).loss.backward())
    report = dtm.explain(model)
    assert report.compilations == 1
    assert mode.get_total_counts() == len(report.collectives)
    expected = collections.Counter((each.module, each.phase) for each in report.collectives)
    for (module, phase), count in expected.items():
        assert sum(mode.comm_module_counts[f"LlamaForCausalLM.{module}"][phase].values()) == count
    assert "layers.0.mlp.down_proj" in mode.generate_comm_debug_tracing_table(3)
    mode.generate_json_dump(tmp_path / f"{mesh_of(tp=2).get_rank()}.json")


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = blocks()

    def forward(self, x):
        return self.blocks(x if x.sum() > 0 else -x)


@pytest.mark.variation
@on("two_ranks")
def test_regions_below_an_eager_module_and_functions_count_too():
    reference, x = Branches(), torch.randn(3, 4)
    plan = {f"blocks.{key}": style for key, style in PLAN.items()}
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), plan)
    with pytest.warns(dtm.PlanWarning), CommDebugMode() as mode:
        for _ in range(3):
            (y := model(x)).sum().backward()
    assert_close(y, reference(x))
    assert mode.comm_module_counts["Branches.blocks.0.2"]["forward"] == {OPS.all_reduce: 3}
    assert mode.comm_module_counts["Branches.blocks.1.0"]["backward"] == {OPS.all_reduce: 3}
    assert dtm.explain(model).compilations == 1

    rows = distribute_tensor(torch.randn(4, 4), mesh_of(tp=2), [Shard(0)])
    mode = counted(lambda: dtm.redistribute(rows, placements=[Shard(1)]))
    assert mode.get_comm_counts() == {OPS.all_to_all_single: 1}
