"""`dtm.explain` says what the compiler really does, with or without ranks."""

import itertools
import pickle
import subprocess

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

import dtensor_mlir as dtm
from allocations import allocations
from dtensor_mlir._core import layouts
from dtensor_mlir._runtime import native
from explained import EXPERTS, HIDDEN, LAYERS, PLAN, TOKENS, WIDTH, Moe, exported
from random_models import random_model
from random_schedules import disabled, random_costs, random_network
from ranks import mesh_of, on

OPTIMIZATIONS = "merge-reductions,widen-sums,hoist-slices,share-moves,keep-rows-local,bucket,chunk"
# The first of two ranks has 13 of the 25 hidden units.
PARAMETER_BYTES = LAYERS * EXPERTS * (WIDTH + 2 * 13 * WIDTH) * 4


def layouts_in(report):
    return {(t.module, t.role, t.name): layouts.spell(t.layout) for t in report.tensors}


def test_a_report_gives_its_sections_one_by_one():
    report = dtm.explain(exported())
    summary, _, collectives, _ = str(report).split("\n\n")
    assert report.text("collectives", "summary") == f"{collectives}\n\n{summary}"
    with pytest.raises(dtm.Error, match=r"sections summary, modules, .* and no 'bytes'"):
        report.text("bytes")


def test_a_plan_is_explained_with_no_ranks_and_no_weights():
    report = dtm.explain(exported())
    assert [(c.kind, c.module, c.bytes) for c in report.collectives] == [
        ("all_reduce", f"layers.{n}.experts.0.down", TOKENS * WIDTH * 4) for n in range(LAYERS)
    ]
    assert report.unoptimized_collectives == LAYERS * EXPERTS
    for apart in report.next_best:
        assert apart.description == "reduce each term of the last sum"
        assert apart.seconds == pytest.approx(2 * apart.chosen_seconds, rel=1e-3)

    found = layouts_in(report)
    assert found["layers.1.experts.2.up", "parameter", "weight"] == "[shard(0)]"
    assert found["layers.1.experts.2.act", "result", "0"] == "[shard(1)]"
    assert [found["layers.2.gate", "result", name] for name in "012"] == ["[replicate]"] * 3
    (memory,) = report.memory
    assert memory.parts["parameters"] == PARAMETER_BYTES
    assert memory.parts["inputs"] == memory.parts["results"] == TOKENS * WIDTH * 4


def test_the_table_shows_repeated_layers_once():
    lines = [" ".join(line.split()) for line in str(dtm.explain(exported())).splitlines()]
    assert lines[:2] == [
        "2 CPU ranks (tp = 2)",
        "3 collectives (12 before optimization), 1.12 KiB in total",
    ]
    assert lines.count("up replicate shard(0) shard(1)") == 1
    assert "experts.{0..3} replicate replicate" in lines
    (row,) = (line for line in lines if "all_reduce" in line)
    assert row.startswith(
        "3 all_reduce tp host f32 384 B layers.{0..2}.experts.0.down explained.py:"
    )


def test_a_layer_that_differs_is_shown_apart():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(6)))
    plan = {"[01245]": dtm.ColwiseParallel(output_layouts=Replicate())}
    table = str(dtm.explain(dtm.export(model, torch.ones(2, 4), mesh={"tp": 2}, plan=plan)))
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert "{0..2,4,5} replicate shard(0) replicate" in lines
    assert "3 replicate replicate replicate" in lines


def test_a_saved_joint_graph(tmp_path):
    exported(backward=True).save(path := tmp_path / "modèle 1.mlirbc")
    report = dtm.explain(path)
    assert "result 0 of 'layers.{0..2}.experts.{0..3}.down' (a bucket of 4)" in str(report)
    assert {each.phase for each in report.collectives} == {"forward", "backward"}
    forward, backward = report.memory
    assert forward.parts["saved"] > 0 == forward.parts["gradients"]
    assert backward.parts["parameters"] == PARAMETER_BYTES
    assert 2 * PARAMETER_BYTES < backward.bytes == report.peak_bytes


def test_a_chunk_names_the_whole_collective():
    with torch.device("meta"):
        model, x = nn.Linear(8192, 8192, bias=False), torch.empty(8192, 8192)
    plan = dtm.ColwiseParallel(input_layouts=Shard(0))
    graph = dtm.export(
        model, x, mesh={"tp": 2}, plan=plan, cost_model=dtm.CostModel(bandwidth=2e10, flops=1e14)
    )
    report = dtm.explain(graph, target="gpu")
    assert len(report.collectives) > report.unoptimized_collectives == 1
    (whole,) = set(report.next_best)
    assert whole.description.startswith("send it whole") and whole.seconds > whole.chosen_seconds
    assert report.text("collectives").count("all_gather") == 1


def test_symbolic_sizes_are_reckoned_at_their_typical_values():
    report = dtm.explain(exported(symbolic=["x.0"]))
    assert [each.bytes for each in report.collectives] == [TOKENS * WIDTH * 4] * LAYERS
    assert {t.shape for t in report.tensors if t.module.endswith("act")} == {(TOKENS, HIDDEN)}
    assert f"with x.0 = {TOKENS}" in str(report)


def test_warnings_and_fallbacks():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.down(self.up(x).lgamma().tanh() + x).digamma()

    plan = {"down": dtm.RowwiseParallel()}
    report = dtm.explain(dtm.export(Odd(), torch.ones(2, 4), mesh={"tp": 2}, plan=plan))
    assert report.fallbacks == ["aten.lgamma.default", "aten.digamma.default"]
    (warning,) = report.warnings
    assert "test_explain.py" in warning and "is declared shard(1), but it is replicate" in warning
    assert f"warning: {warning}" in str(report)
    assert "aten.lgamma.default runs through PyTorch" in str(report)


def test_bad_input_is_an_error(tmp_path):
    (tmp_path / "junk.mlir").write_text("not a graph")
    (tmp_path / "empty.mlir").touch()
    for path, message in [("junk", "junk.mlir:1:1"), ("no", "no.mlir"), ("empty", "function")]:
        with pytest.raises(dtm.Error, match=message):
            dtm.explain(tmp_path / f"{path}.mlir")
    graph = exported()
    with pytest.raises(dtm.Error, match="'cpu' or 'gpu', not 'tpu'"):
        dtm.explain(graph, target="tpu")
    with pytest.raises(dtm.Error, match=r"cannot write .*missing"):
        dtm.explain(graph).html(tmp_path / "missing" / "page.html")


@pytest.mark.cpu_only
@on("two_ranks")
def test_a_running_model_does_what_its_export_says():
    mesh, model, x = mesh_of(tp=2), Moe(), torch.randn(TOKENS, WIDTH)
    y = dtm.parallelize_module(model, mesh, PLAN)(x)
    forward = dtm.explain(model)
    torch.autograd.grad(y, list(model.parameters()), x)
    with allocations() as changes:
        torch.autograd.grad(model(x), list(model.parameters()), x)
    # A report needs no other rank, and outlives its model.
    if mesh.get_local_rank() == 0:
        both = pickle.loads(pickle.dumps(dtm.explain(model)))
        planned = dtm.explain(exported(backward=True))
        assert len(forward.next_best) == len(forward.collectives) == LAYERS
        assert [each.phase for each in forward.memory] == ["forward"]
        assert forward.memory[0].parts["saved"] == both.memory[0].parts["saved"] > 0
        assert both._facts.collectives == both.collectives
        assert both.next_best == planned.next_best
        assert both.memory == planned.memory
        assert layouts_in(both).items() <= layouts_in(planned).items()
        assert ("layers.0.experts.0.up", "result", "0") in layouts_in(both)
        # The peak is what the step allocated, plus the incoming gradient.
        peak = sum(both.memory[1].parts[part] for part in ("results", "saved", "gradients"))
        assert peak == max(itertools.accumulate(changes)) + x.nbytes


@pytest.mark.long
@on("four_ranks")
def test_the_regions_under_fsdp_are_one_report():
    mesh = mesh_of(dp=2, tp=2)
    model = dtm.parallelize_module(Moe(), mesh["tp"], PLAN)
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh["dp"])
    model(torch.randn(TOKENS, WIDTH, requires_grad=True)).sum().backward()
    report = dtm.explain(model)
    assert report._facts.collectives == report.collectives
    assert "in the largest of 3 programs" in str(report)
    assert "layers.{0..2} backward" in str(report)


def random_graph(seed):
    axes = [{"tp": 2}, {"dp": 2, "tp": 3}][seed // 2 % 2]
    if seed % 2:
        model, plan, inputs = random_model(seed, tuple(axes.values()))
        return dtm.export(model, [x for x, _ in inputs], mesh=axes, plan=plan)
    model, plan, x = random_network(seed, tuple(axes.values()))
    costs = random_costs(seed)
    return dtm.export(model, [x], mesh=axes, plan=plan, cost_model=costs, backward=True)


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 40))]
)
def test_asking_changes_no_decision(seed):
    graph = random_graph(seed)

    def program(*pipelines):
        command = [native.find("bin/dtensor-opt"), *pipelines]
        text = subprocess.run(command, input=str(graph), capture_output=True, text=True, check=True)
        return [line for line in text.stdout.splitlines() if "func.func" not in line]

    assert program("--dtensor-explain") == program("--dtensor-spmd", "--dtensor-to-buffers")
    report = dtm.explain(graph)
    with disabled(OPTIMIZATIONS):
        assert report.unoptimized_collectives == len(dtm.explain(graph).collectives)
    for each in filter(None, report.next_best):
        assert each.seconds > 0.999 * each.chosen_seconds or ", which " in each.description


def test_adjacent_modules_with_equal_layouts_share_a_row():
    class Projections(nn.ModuleDict):
        def forward(self, x):
            return self["out"](self["gate"](x) * self["up"](x))

    model = Projections({name: nn.Linear(4, 4) for name in ("gate", "up", "out")})
    plan = {"gate": "colwise", "up": "colwise", "out": "rowwise"}
    report = dtm.explain(dtm.export(model, (torch.ones(2, 4),), mesh={"tp": 2}, plan=plan))
    names = [line.strip().split("  ")[0] for line in report.text("modules").splitlines()]
    assert names == ["module", "(root)", "gate, up", "out"]


@pytest.mark.long
def test_llama_70b_on_64_ranks():
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.zeros(1, 4096, dtype=torch.int64)
    plan = dtm.transformers_plan(model)
    with torch.no_grad():
        graph = dtm.export(model, tokens, {"use_cache": False}, mesh={"tp": 64}, plan=plan)
    report = dtm.explain(graph, target="gpu")
    assert len(str(report).splitlines()) < 80
    assert "model.layers.{0..79}.mlp.down_proj" in str(report)
    whole = sum(parameter.nbytes for parameter in model.parameters())
    assert whole / 64 < report.memory[0].parts["parameters"] < whole / 16
