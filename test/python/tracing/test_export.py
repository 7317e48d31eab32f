"""dtm.export, and what is refused while tracing. None of this needs a process group."""

import collections
import subprocess

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel

import dtensor_mlir as dtm
from dtensor_mlir._runtime.native import find

pytestmark = pytest.mark.no_gpu

X = torch.randn(3, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.unused = nn.Linear(4, 5), nn.Linear(5, 4), nn.Identity()

    def forward(self, x, mask=None):
        return {"y": self.down(self.up(x).relu()), "x": x}


def export(model, plan=None, args=(X,), mesh=None):
    return dtm.export(model, args, mesh={"tp": 2} if mesh is None else mesh, plan=plan)


def check_with_the_tools(exported, folder):
    exported.save(folder / "graph.mlir")
    command = [find("bin/dtensor-run"), folder / "graph.mlir", "--check"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr


def test_a_model_on_meta_exports_with_its_plan_and_is_left_alone(tmp_path):
    with torch.device("meta"):
        model = nn.ModuleDict({'é "a[0]*\\': Block(), "b": Block()})
    model.forward = lambda x: [block(x) for block in model.values()]
    before = [dict(vars(module)) for module in model.modules()]
    plan = {
        "*.up": ColwiseParallel(),
        "é*.down": dtm.RowwiseParallel(),
        "*.unused": dtm.NoParallel(),
    }
    exported = export(model, plan, (X.to("meta"),))
    assert [vars(module) for module in model.modules()] == before
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    text = str(exported)
    assert 'dtensor.boundary "*.up" parameters {"weight" = [shard(0)], "bias" = [shard(0)]}' in text
    assert 'input_names = ["x"], output_names = ["y", "x"]' in text
    assert f'loc("{__file__}":{Block.forward.__code__.co_firstlineno + 1}:' in text
    assert "unused" not in text
    check_with_the_tools(exported, tmp_path)


def test_a_value_that_leaves_a_module_by_a_side_door_is_an_interior_result(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.embed = Block(), nn.Embedding(9, 4)

        def forward(self, tokens):
            seen = []
            with self.block.up.register_forward_hook(lambda _, args, out: seen.append(out)):
                return self.block(self.embed(tokens))["y"].sum() + seen[0].amax()

    plan = {"block": dtm.NoParallel(), "block.up": ColwiseParallel(use_local_output=False)}
    exported = export(Model(), plan, (torch.tensor([2, 8]),))
    assert "interior = 1" in str(exported)
    assert "dtensor.range = array<i64: 2, 9>" in str(exported)
    check_with_the_tools(exported, tmp_path)


class OwnHooks(ColwiseParallel):
    def _apply(self, module, device_mesh):
        return module


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"dwon": ColwiseParallel()}, "'dwon' matches no module; the nearest names are 'down'"),
        ({"up": "columns"}, "'columns' is not the name of a style.*dtm.Boundary"),
        ({"up": OwnHooks()}, "is not a style.*dtm.Boundary"),
        ({"up": dtm.Boundary({"wieght": Shard(0)})}, "no parameter 'wieght'.*'weight'"),
        ({"up": dtm.Boundary({"bias": Shard(1)})}, r"'bias' cannot be \[shard\(1\)\].*\(5\)"),
        ({"up": dtm.Boundary({"bias": {"dp": Shard(0)}})}, r"\(tp = 2\) has no axis 'dp'"),
        ({"up": dtm.Boundary({"bias": [Shard(0), Replicate()]})}, "one placement for each axis"),
        (dtm.Boundary(inputs=Shard(0)), "take dtm.Leaf"),
        (dtm.Boundary(inputs={"z": dtm.Leaf()}), r"no input 'z'; it takes \(x, mask\)"),
        (dtm.Boundary(outputs={"z": dtm.Leaf()}), r"no output 'z'; it returns \(y, x\)"),
        (dtm.Boundary(outputs=[None] * 3), "returns 2 values, but has settings for 3"),
    ],
)
def test_a_bad_plan_is_an_error_that_names_the_cause(plan, message):
    with pytest.raises(dtm.Error, match=message):
        export(Block(), plan)


@pytest.mark.parametrize("mesh", [{}, {"tp": 0}, {"": 2}, [2]])
def test_a_bad_mesh_is_an_error(mesh):
    with pytest.raises(dtm.Error, match="a mesh"):
        export(Block(), mesh=mesh)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda x: x[x > 0], "depends on a tensor's values"),
        (lambda x: x.nonzero(), "depends on a tensor's values"),
        (lambda x: x.tolist(), "depends on a tensor's values"),
        (lambda x: x.to(torch.float8_e5m2), "float8_e5m2 are not supported"),
        (lambda x: x.unsqueeze_(0), "reshape its caller's tensor"),
        (lambda x: dtm.redistribute(x, Shard(2)), r"cannot be \[shard\(2\)\]: it has 2 dimensions"),
    ],
)
def test_what_cannot_be_traced_is_an_error_at_the_users_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(dtm.Error, match=rf"test_export\.py:{line}:\d+: .*{message}"):
        export(function)


def test_a_tensor_that_escapes_is_an_error_with_its_line():
    model = Block()
    model.history = []
    model.up.register_forward_hook(lambda _, args, out: model.history.append(out))
    with pytest.raises(dtm.Error, match=r"test_export\.py:\d+.*keeps a tensor in a list"):
        export(model)
    assert model.history == []

    def raising(x):
        raise ValueError(x + 1)

    with pytest.raises(ValueError) as error:
        export(raising)
    with pytest.raises(dtm.Error, match="exists only while its model is compiled"):
        error.value.args[0] + 1
    with pytest.raises(dtm.Error, match="changes the deque 'xs'"):
        export(lambda xs: xs.append(xs[0] + 1), args=(collections.deque([X]),))


def test_a_cost_model_goes_with_the_graph(tmp_path):
    def with_costs(**costs):
        mesh = {"dp": 2, "tp": 2}
        return dtm.export(Block(), (X,), mesh=mesh, cost_model=dtm.CostModel(**costs))

    exported = with_costs(latency=0, bandwidth={"tp": 4e11, "dp": 2.5e10}, memory_limit=64)
    assert "bandwidth = [2.500000000e+10, 4.000000000e+11], memory_limit = 64>" in str(exported)
    check_with_the_tools(exported, tmp_path)
    with pytest.raises(dtm.Error, match="not one number for each axis"):
        with_costs(latency={"tp": 1e-6})
    with pytest.raises(dtm.Error, match="a bandwidth cannot be 0"):
        with_costs(bandwidth=[1, 0])


def test_the_joint_graph_exports_and_its_forward_and_backward_compile(tmp_path):
    plan = {"up": ColwiseParallel(), "down": dtm.RowwiseParallel()}
    with torch.no_grad():
        exported = dtm.export(Block(), (X,), mesh={"tp": 2}, plan=plan, backward=True)
    assert str(exported).count("dtensor.gradient_of") == 4
    exported.save(tmp_path / "graph.mlir")
    for entry in ("forward", "backward"):
        options = f"--entry={entry}", "-o", tmp_path / "program.so"
        subprocess.run([find("bin/dtensor-compile"), tmp_path / "graph.mlir", *options], check=True)
    with pytest.raises(dtm.Error, match="no result requires grad"):
        dtm.export(torch.relu, (X,), mesh={"tp": 2}, backward=True)
