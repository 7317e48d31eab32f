"""What `make demo` and `make bench` run, and dtensor-run when a process is killed."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from dtensor_mlir._runtime import native
from launching import torchrun

pytestmark = pytest.mark.cpu_only

# Runs for hours: 2^44 sines.
ENDLESS = """
#rows = #dtensor.layout<#dtensor.mesh<tp = 2>, [shard(0)]>
!vector = tensor<4194304xf32>
func.func @forward(%x: !vector {dtensor.layout = #rows}, %y: !vector) -> !vector {
  %sums = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (j)>,
                       affine_map<(i, j) -> (i)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x, %y : !vector, !vector) outs(%x : !vector) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %product = arith.mulf %a, %b : f32
    %sine = math.sin %product : f32
    %next = arith.addf %sum, %sine : f32
    linalg.yield %next : f32
  } -> !vector
  return %sums : !vector
}
"""


@pytest.mark.example
def test_demo():
    output = torchrun("examples/demo.py")
    assert re.findall(r"redistribute .* \"result (\d) of 'gate'", output) == ["0", "1", "2"]
    assert output.count("dtensor.to_local") == 3
    assert len(re.findall(r"^ +1  all_reduce", output, re.MULTILINE)) == 2
    assert "matches the single-device model" in output
    assert "libcublasLt.so.13, libcudart.so.13, libnccl.so.2" in output
    assert len(output.splitlines()) < 50


@pytest.mark.parametrize(
    "rivals",
    [
        pytest.param(("eager DTensor", "XLA", "matmuls alone"), marks=pytest.mark.example),
        pytest.param(("torch.compile", "XLA"), marks=pytest.mark.long),
    ],
)
def test_benchmark_checks_each_system_and_states_each_target(rivals):
    output = torchrun("benchmarks/step.py", "--only=moe", "--rounds=1", "--against", *rivals)
    headers, _, row = (re.split(r" *\| *", line) for line in re.findall(r"\|.*", output)[:3])
    cells = dict(zip(headers, row, strict=True))
    assert re.fullmatch(r"1.25x XLA: (met|MISSED)", cells["Target"])
    assert all(float(cells[system]) > 0 for system in ("dtensor-mlir", *rivals))


@pytest.mark.example
@pytest.mark.parametrize(
    ("script", "size", "tables"), [("generation", "--tokens=3", 3), ("finetuning", "--rows=2", 2)]
)
def test_benchmarks_of_a_pretrained_model_compare_with_transformers(script, size, tables):
    output = torchrun(f"benchmarks/{script}.py", "--layers=1", "--rounds=1", size)
    assert "transformers' TP cannot run" in output and "widened to 12 heads" in output
    assert len(re.findall(r"\| transformers' TP.*\| [\d.]+x ", output)) == tables


@pytest.mark.long
def test_the_benchmark_of_plans_checks_and_estimates_twelve():
    options = "--only=moe-small", "--estimates=train-small", "--rounds=1"
    output = torchrun("benchmarks/plans.py", *options)
    assert re.search(r"moe-small *(\| [\d.]+ *){3}", output)
    assert len(re.findall(r"^\| [A-Z][^|]*(\| [\d.]+ *){2}\|$", output, re.MULTILINE)) == 12


@pytest.mark.long
def test_ablations_show_only_the_switches_that_change_a_program():
    switches = "--disable", "merge-reductions", "chunk"
    workloads = "--only", "moe", "train, sequence"
    output = torchrun("benchmarks/ablations.py", *workloads, "--rounds=1", *switches)
    assert re.search(r"merge-reductions *\| [\d.]+x \[1 to 8\]", output)
    assert re.search(r"chunk *\| *\|", output)


def has_joined(rank):
    with contextlib.suppress(OSError):  # The compiler is a child too, and ends.
        return "dtensor-world" in Path(f"/proc/{rank}/maps").read_text()


@pytest.fixture
def endless_run(tmp_path):
    """dtensor-run, and the process ids of its two ranks, once they have found each other."""
    graph = tmp_path / "endless.mlir"
    graph.write_text(ENDLESS)
    command = [native.find("bin/dtensor-run"), graph]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children")
        while len(ranks := list(filter(has_joined, children.read_text().split()))) < 2:
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.01)
        yield run, [int(rank) for rank in ranks]
        run.kill()
    assert not list(Path("/dev/shm").glob(f"dtensor-run-{run.pid}-*"))


def test_a_rank_that_dies_ends_the_run(endless_run):
    run, ranks = endless_run
    os.kill(ranks[1], signal.SIGKILL)
    # The pipe closes only when the other rank has gone too.
    _, errors = run.communicate(timeout=60)
    assert run.returncode == 1
    assert re.search(r"rank 1 .*died", errors)


def test_the_ranks_end_with_the_run(endless_run):
    run, _ = endless_run
    run.terminate()
    run.communicate(timeout=60)
    assert run.returncode == -signal.SIGTERM


@pytest.mark.example
def test_a_pretrained_model_generates_the_tokens_of_one_device():
    output = torchrun(
        "examples/generate.py", "--check", "--tokens=16", "Why is the sky blue?", "Name a fruit."
    )
    assert output.count("One device gives the same tokens.") == 2
    assert re.findall(r"Compilations so far: (\d+)", output) == ["2", "3"]
