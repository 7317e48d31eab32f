"""Ranks that disagree find out before they exchange data, are told what differs, and can go on.

None of these ends a rank, so each test has several disagreements in a row.
"""

import contextlib
import copy
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import results_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from workload import Mlp, mesh_of_all, planned, train

import dtensor_mlir as dtm
from dtensor_mlir._execution.outputs import Output
from dtensor_mlir._runtime import native


def raises(pattern):
    return pytest.raises(dtm.Error, match=f"(?s){pattern}")


def plan_differently():
    rank, mesh = dist.get_rank(), mesh_of_all()
    columns = {"up": dtm.ColwiseParallel()}
    tied, ordered = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.ModuleDict()
    if rank:
        tied[1].weight = tied[0].weight
    ordered.update({name: nn.Linear(2, 2) for name in ("ab", "ba")[rank]})
    cases = {
        r"'up.weight' is torch.float32 \(16, 8\) on rank 0, but torch.float32 \(8, 4\) on rank 1": (
            Mlp((8, 4)[rank]),
            columns,
        ),
        # These have the same size in bytes, so the broadcast alone would not notice.
        "'up.bias' is torch.float16 .* but torch.bfloat16": (
            Mlp().to((torch.float16, torch.bfloat16)[rank]),
            columns,
        ),
        r"the plan for 'up' is \(.*shard\(0\).* on rank 0, but absent on rank 1": (
            Mlp(),
            {} if rank else columns,
        ),
        "'1.weight' is .* but tied to '0.weight' on rank 1": (tied, {}),
        "in order is 'a.weight' on rank 0, but 'b.weight' on rank 1": (ordered, {}),
        "src_data_rank is 0 on rank 0, but 1 on rank 1": (Mlp(), columns, rank),
        "strict is False on rank 0, but True on rank 1": (Mlp(), columns, 0, rank == 1),
        "rank 1 failed: " * (rank == 0) + ".*'upp' matches no module": (
            Mlp(),
            {("up", "upp")[rank]: dtm.ColwiseParallel()},
        ),
    }
    with mock.patch.object(dist, "broadcast", side_effect=AssertionError("data was sent")):
        for pattern, (model, *arguments) in cases.items():
            with raises(pattern):
                dtm.parallelize_module(model, mesh, *arguments)
            assert not any(isinstance(each, DTensor) for each in model.parameters())

    # Without a broadcast, the ranks are compared in the model's first call.
    model = dtm.parallelize_module(Mlp(), mesh, {} if rank else columns, src_data_rank=None)
    with raises(r"'up.weight' is .* as \[shard\(0\)\].* on rank 0, but .*replicate.* on rank 1"):
        model(torch.ones(8))


def test_models_and_plans_are_compared_before_the_broadcast():
    results_of(plan_differently)


def use_other_meshes():
    rank, x = dist.get_rank(), torch.randn(3, 8)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    meshes = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",)), grid
    lines = [
        r"rank [012]: cpu \[0, 1, 2, 3\] with the axes \('tp',\), at \S*test_disagreements.py:\d+",
        r"rank 3: cpu \[\[0, 1\], \[2, 3\]\] with the axes \('dp', 'tp'\), at ",
    ]
    with raises("different meshes:\n  " + ".*".join(lines)):
        dtm.redistribute(x, [Shard(0)] * meshes[rank // 3].ndim, meshes[rank // 3])
    for mesh in meshes:
        assert_close(dtm.redistribute(x, [Shard(0)] * mesh.ndim, mesh).full_tensor(), x)


def test_meshes_are_compared():
    results_of(use_other_meshes, size=4)


def install_differently(folder):
    rank, mesh = dist.get_rank(), mesh_of_all()
    with (
        mock.patch.object(torch, "__version__", f"2.14.{rank}"),
        raises("different versions:\n  torch is 2.14.0 on rank 0, but 2.14.1 on rank 1"),
    ):
        planned(mesh)

    tools = {
        "bin/dtensor-compile": "dtensor-compile",
        "lib/libDTensorRuntime.so": "libDTensor.*",
        native.EXTENSION: "the extension module",
    }
    for changed, name in tools.items():
        build = Path(folder, str(rank), Path(changed).name)
        for tool in tools:
            (build / tool).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(native.find(tool), build / tool)
        with open(build / changed, "ab") as file:
            file.write(bytes(rank))
        with (
            mock.patch.dict(os.environ, DTENSOR_MLIR_BUILD=str(build)),
            raises(rf"versions:\n  {name} is build \w+ on rank 0, but build \w+ on rank 1$"),
        ):
            planned(mesh)

    model, reference = planned(mesh)
    with (
        mock.patch.dict(os.environ, DTENSOR_MLIR_DISABLE="anything" * rank),
        raises("DTENSOR_MLIR_DISABLE is '' on rank 0, but 'anything' on rank 1"),
    ):
        model(torch.ones(8))
    assert_close(model(torch.ones(8)), reference(torch.ones(8)))


def test_versions_and_settings_are_compared(tmp_path):
    results_of(install_differently, tmp_path)


def use_another_package(folder):
    from dtensor_mlir._runtime import versions

    package = Path(shutil.copytree(Path(dtm.__file__).parent, folder / str(dist.get_rank())))
    with open(package / "styles.py", "a") as file:
        file.write("# Edited.\n" * dist.get_rank())
    versions.__file__ = str(package / "_runtime" / "versions.py")
    with raises("the package dtensor_mlir is build .* on rank 0, but build .* on rank 1$"):
        planned()


def test_an_edited_package_is_another_version(tmp_path):
    results_of(use_another_package, tmp_path)


def call_differently():
    (model, reference), rank, x = planned(), dist.get_rank(), torch.randn(6, 8)
    with raises(r"'x' is torch.float32 \(2, 8\).* on rank 0, but .*\(3, 8\).* on rank 1"):
        model(x[: 2 + rank])
    with (
        raises("grad mode is enabled on rank 0, but disabled on rank 1"),
        torch.set_grad_enabled(not rank),
    ):
        model(x)

    # Only one rank has a program for its call.
    assert_close(model(x), reference(x))
    with raises(r"'x' is .*\(6, 8\).* on rank 0, but .*\(5, 8\).* on rank 1"):
        model(x[rank:])
    with pytest.raises(RuntimeError, match="dtype" if rank else "rank 1 failed.*dtype"):
        model(x.double() if rank else x)
    with raises("different arguments.*'x'"):
        model(x.to_sparse() if rank else x)

    # Both ranks have a program, but they call it with different sizes.
    assert_close(model(x[:4]), reference(x[:4]))
    with raises(r"the size 'x.0' differs between the ranks: \{0: 2, 1: 3\}"):
        model(x[: 2 + rank])
    assert_close(model(x[:3]), reference(x[:3]))

    def activate(x):
        if rank:
            return x.sin()
        return x.cos()

    line = activate.__code__.co_firstlineno
    lines = rf"\.py:{line + 3}:\d+ on rank 0 and .*\.py:{line + 2}:\d+ on rank 1"
    with raises(f"different graphs, from .*{lines}.*cos.*sin"):
        dtm.compile(activate, mesh=mesh_of_all())(x)


def test_shapes_types_modes_and_graphs_are_compared():
    results_of(call_differently)


class Scaled(Mlp):
    def __init__(self):
        super().__init__()
        self.scale, self.verbose = 1.0, False

    def log(self):
        """Leaves the graph as it is."""

    def forward(self, x):
        if self.verbose:
            self.log()
        return nn.functional.dropout(super().forward(x), 1e-9) * self.scale


def recompile_on_one_rank():
    rank, reference, x = dist.get_rank(), Scaled(), torch.randn(3, 8)
    plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    model = dtm.parallelize_module(copy.deepcopy(reference), mesh_of_all(), plan)
    expected = reference(x)
    model(x)
    model.verbose = rank == 1
    for _ in range(2):
        assert_close(model(x), expected)
    assert dtm.explain(model).compilations == 2

    # Each now picks another program that it has.
    model.verbose = False
    assert_close(model(x), expected)
    assert dtm.explain(model).compilations == 3

    model.scale = 1.0 + rank
    with raises("the ranks compile different graphs"):
        model(x)
    model.scale = 1.0
    assert_close(model(x), expected)
    return torch.rand(4).tolist()


def test_all_compile_again_when_one_rank_must():
    first, second = results_of(recompile_on_one_rank)
    assert first == second, "the generators have drifted apart"


def call_other_programs():
    rank, x = dist.get_rank(), torch.randn(3, 8)
    (first, reference), (second, _) = planned(), planned()
    calls = r"different calls:\n  rank 0: calls Mlp #1, at .*\.py:\d+.*\n  rank 1: calls Mlp #2"
    for _ in range(2):  # Before and after they are compiled.
        with raises(calls):
            (first, second)[rank](x)
        losses = [first(x).sum(), second(x).sum()]

    for _ in range(2):
        with raises("rank 0: runs the backward of Mlp #1.*rank 1: calls Mlp #1"):
            first(x) if rank else losses[0].backward(retain_graph=True)
        with raises("rank 0: runs the backward of Mlp #1.*rank 1: runs the backward of Mlp #2"):
            losses[rank].backward(retain_graph=True)
        assert all(each.grad is None for each in first.parameters())
        for loss, model in zip(losses, (first, second), strict=True):
            torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)

    pair = dtm.compile(lambda x: (first(x), first(x).square()))
    for _ in range(2):
        with raises(r"rank 0: .*for the results \[0\].*rank 1: .*for the results \[1\]"):
            pair(x)[rank].sum().backward()
        for index in range(2):
            pair(x)[index].sum().backward()
    assert_close(first(x), reference(x))


def test_other_models_and_other_backwards_are_told_apart():
    results_of(call_other_programs)


def fail_on_one_rank():
    (model, reference), rank, x = planned(), dist.get_rank(), torch.randn(4, 8)
    # The first rank compiles for both.
    with (
        mock.patch.dict(os.environ, DTENSOR_LINKER="/nowhere" if rank == 0 else ""),
        raises("rank 0 failed: .*" * rank + "DTENSOR_LINKER is '/nowhere'"),
    ):
        model(x)

    # A rank that catches this and goes on must not join the others' earlier step.
    assert_close(model(x), reference(x))
    full = mock.patch.object(Output, "allocate", side_effect=torch.OutOfMemoryError("no room"))
    pattern = "no room" if rank else "rank 1 failed: OutOfMemoryError: no room"
    with pytest.raises(RuntimeError, match=pattern), full if rank else contextlib.nullcontext():
        model(x)
    assert_close(model(2 * x), reference(2 * x))


def test_a_failure_on_one_rank_is_raised_on_all():
    results_of(fail_on_one_rank)


def differ_rightly():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "tp"))
    group, position = mesh.get_coordinate()
    # Another stage, or another batch: the other group has its own model, sizes and steps.
    width = 3 + 2 * group
    model, reference = planned(mesh["tp"], width)
    x = torch.randn(2 + group, width)
    assert_close(model(x), reference(x))
    for _ in range(group):
        train(model, x)

    whole = torch.arange(5.0)
    shards = distribute_tensor(whole, mesh, [Replicate(), Shard(0)])
    assert shards.to_local().shape == (3 - position,)
    assert_close(dtm.compile(lambda x: x * x.sum())(shards).full_tensor(), whole * 10)


def test_other_groups_and_uneven_shards_may_differ():
    results_of(differ_rightly, size=4)
