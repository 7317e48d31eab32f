"""torch-mlir's own output, with layouts added to its signature, against PyTorch."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dtensor_mlir._runtime import native
from torch_mlir_cases import MODELS, SAMPLES

pytestmark = pytest.mark.no_gpu

R, S0, S1 = "replicate", "shard(0)", "shard(1)"


def tool(name, *arguments):
    result = subprocess.run(
        [native.find(f"bin/{name}"), *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def write_graph(name, mesh, layouts):
    """`layouts` has the placements of each argument, and then of each result."""
    before, signature, after = re.split(r"(@main.*)", (SAMPLES / f"{name}.mlir").read_text())
    signature = re.sub(r"-> (tensor<\S*>)", r"-> (\1)", signature)
    attributes = (f"{{dtensor.layout = #dtensor.layout<<{mesh}>, [{each}]>}}" for each in layouts)
    signature = re.sub(r"tensor<.*?>", lambda type: f"{type[0]} {next(attributes)}", signature)
    with open("graph.mlir", "w") as file:
        file.write(before + signature + after)


def run(arguments, *flags, program="graph.mlir"):
    save_file({str(index): each for index, each in enumerate(arguments)}, "in.safetensors")
    tool("dtensor-run", program, "--input=in.safetensors", "--output=out.safetensors", *flags)
    return load_file("out.safetensors")


def assert_matches(model, arguments, results, **tolerances):
    expected = {str(index): each for index, each in enumerate(model(*arguments))}
    torch.testing.assert_close(results, expected, **tolerances)


def collectives():
    per_rank = tool("dtensor-opt", "graph.mlir", "--dtensor-spmd")
    return re.findall(r"collective\.(all_\w+|reduce_scatter|permute)", per_rank)


@pytest.mark.parametrize(
    "name, mesh, layouts",
    [
        ("gate", "tp = 2", [R, S0, S1, R, R, S1]),
        ("gate", "dp = 2, tp = 2", [f"{S0}, {S1}", f"{R}, {S1}", *[f"{S0}, {R}"] * 4]),
        ("classifier", "dp = 2", [S0, S0, R, S0]),
        ("classifier", "tp = 3", ["shard(2)", R, R, R]),
    ],
)
def test_a_graph_gives_pytorchs_results(name, mesh, layouts):
    write_graph(name, mesh, layouts)
    model = MODELS[name]()
    arguments = model.example()
    assert_matches(model, arguments, run(arguments))


@pytest.mark.variation
def test_a_plan_shards_a_constant_by_the_name_of_its_resource():
    Path("plan.json").write_text('{"torch_tensor_4_12_torch.float32": "rowwise"}')
    planning = "--dtensor-apply-plan=mesh=tp=2 plan=plan.json"
    tool("dtensor-opt", SAMPLES / "classifier.mlir", planning, "-o", "graph.mlir")
    assert "tensor<4x6xf32> {dtensor.constant" in tool(
        "dtensor-opt", "graph.mlir", "--dtensor-spmd"
    )
    model = MODELS["classifier"]()
    arguments = model.example()
    assert_matches(model, arguments, run(arguments))


def test_halves_are_summed_once():
    write_graph("halves", "tp = 2", [R, S0, S0, S1, R])
    assert collectives() == ["all_reduce"]
    model = MODELS["halves"]()
    arguments = model.example()
    assert_matches(model, arguments, run(arguments), atol=2e-2, rtol=2e-2)


def test_a_decoder_keeps_its_heads_apart_at_any_length():
    write_graph("decoder", "tp = 2", [R, R, S0, S1, R])
    assert collectives() == ["all_reduce"]
    tool("dtensor-compile", "graph.mlir", "-o", "decoder.so")
    model = MODELS["decoder"]()
    for tokens in (1, 7):
        arguments = model.example(tokens)
        assert_matches(model, arguments, run(arguments, program="decoder.so"))


def test_an_index_out_of_range_is_torch_mlirs_own_error():
    write_graph("decoder", "tp = 2", [R, S0, R, R, R])
    ids, *weights = MODELS["decoder"]().example()
    with pytest.raises(AssertionError, match="index must be smaller than dim size"):
        run([ids + 11, *weights])


def test_the_seed_of_a_dropout_is_passed_in_and_out():
    write_graph("dropout", "tp = 2", [S0, S0])
    x = torch.ones(9, 16)
    first = run([x, torch.tensor(0)], "--check")
    second = run([x, first["global_seed"]])
    assert set(first["0"].unique().tolist()) == {0, 2}
    assert not torch.equal(first["0"], second["0"])


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_a_graph_compiles_for_a_gpu(name):
    tool("dtensor-compile", SAMPLES / f"{name}.mlir", "--target=gpu", "--chip=sm_90", "-o", "a.so")
