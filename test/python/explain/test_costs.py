"""The cost model as users meet it: its fields and files, the report's estimate, and `measure`."""

import json
import re

import pytest
import torch
from torch import nn

import dtensor_mlir as dtm
from dtensor_mlir import _measuring
from dtensor_mlir._cli import main
from launching import torchrun
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

PLAN = {"0": "colwise", "1": "rowwise"}


def exported(tokens, mesh=None, backward=False, **costs):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1024, 4096, False), nn.Linear(4096, 1024, False))
        x = torch.empty(tokens, 1024, requires_grad=backward)
    model = model.append(nn.SiLU())
    options = {"cost_model": dtm.CostModel(**costs) if costs else None, "backward": backward}
    return dtm.export(model, (x,), mesh=mesh or {"tp": 4}, plan=PLAN, **options)


def explained(*args, **options):
    return dtm.explain(exported(*args, **options), target="gpu")


def test_the_report_says_which_links_it_took():
    mesh = {"dp": 4, "tp": 4}
    assert (
        "links: dp network (40 µs, 50 GB/s), tp nvlink (22 µs, 370 GB/s), "
        "assuming hosts of 8 GPUs on NVLink"
    ) in explained(8, mesh).text("summary")
    stated = explained(8, mesh, links={"pp": "network", "dp": "pcie", "tp": "pcie"}, latency=1e-3)
    assert stated.text("summary").endswith("dp pcie (1 ms, 12 GB/s), tp pcie (1 ms, 12 GB/s)")


def test_the_estimate_follows_the_given_speeds():
    costs = {"latency": 1e-3, "bandwidth": 1e9, "f32_flops": 1e12, "memory_bandwidth": 1e9}
    report = explained(256, overlap=False, peer_latency=1.0, **costs)
    seconds = {each.kind: each.seconds for each in report.launches}
    size = 256 * 1024 * 4
    assert seconds["collective"] == pytest.approx(1e-3 + 1.5 * size / 1e9)
    assert seconds["matmul"] == pytest.approx((2 * size + 4 * size) / 1e9, rel=0.01)
    estimate = report.estimate
    assert estimate.seconds == pytest.approx(sum(each.seconds for each in report.launches))
    assert estimate.exposed_seconds == estimate.communication_seconds
    assert "at the cost model's speeds" in report.text("launches")
    assert dtm.explain(exported(256)).estimate is None


def test_communication_beside_a_matmul_is_not_exposed():
    report = explained(4096, backward=True)
    estimate, total = report.estimate, sum(each.seconds for each in report.launches)
    hidden = estimate.communication_seconds - estimate.exposed_seconds
    # The weight's gradient takes longer than the all-reduce of the input's gradient.
    assert hidden >= 0.45 * estimate.communication_seconds > 0
    assert estimate.seconds == pytest.approx(total - hidden, rel=1e-5)
    assert re.search(r"with overlap: .* of communication is exposed \(\d+%\)", str(report))


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({"links": "usb"}, "a link is one of nvlink, .* not 'usb'"),
        ({"links": {"dp": "pcie"}}, "is not one link for each axis"),
        ({"memory_bandwidth": 0}, "memory_bandwidth cannot be 0"),
        ({"peer_latency": float("nan")}, "peer_latency cannot be nan"),
    ],
)
def test_a_bad_field_is_refused(costs, message):
    with pytest.raises(dtm.Error, match=message):
        exported(8, **costs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"latancy": 1}', ":2:1: 'latancy': a cost model has no such field; use links, latency"),
        ('{"bandwidth": {"tp": "50 GB/s"}}', "'bandwidth': 'tp': expected a positive number"),
        ('{"flops": 1, "flops": 2}', "the key 'flops' appears twice"),
        ('{"memory_limit": 0.5}', "expected a whole number of bytes, not 0.5"),
        ("", "invalid JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (path := tmp_path / "costs.json").write_text(text)
    with pytest.raises(dtm.Error, match=f"^{re.escape(str(path))}.*{message}"):
        dtm.load_cost_model(path)


def test_python_and_the_command_line_read_a_file_alike(tmp_path, capsys):
    fields = {"links": "pcie", "latency": {"tp": 1e-4}, "flops": 1e12, "schedule_memory": 1 << 20}
    (path := tmp_path / "costs.json").write_text(json.dumps(fields), encoding="utf-16")
    assert dtm.load_cost_model(path) == dtm.CostModel(**fields)
    exported(64).save(graph := tmp_path / "graph.mlir")
    assert main(["explain", str(graph), "--target=gpu", f"--cost-model={path}"]) == 0
    expected = explained(64, **fields)
    lines = *expected.text("summary").splitlines(), *expected.text("launches").splitlines()[:2]
    assert set(lines) <= set(capsys.readouterr().out.splitlines())


def test_measure_refuses_a_mesh_that_was_not_started(capsys):
    assert main(["measure", "--mesh", "dp=2,tp=2"]) == 1
    assert "torchrun --nproc-per-node 4 -m dtensor_mlir measure" in capsys.readouterr().err


@on("two_ranks")
def test_measure_times_as_many_all_reduces_as_it_counts():
    chain = _measuring.all_reduces(mesh_of(tp=2), 0, dtm.CostModel(), 3)
    with torch.no_grad():
        assert chain(torch.ones(64)).to_local().tolist() == [8.0] * 64
    collectives = dtm.explain(chain).collectives
    assert [(each.kind, each.bytes) for each in collectives] == [("all_reduce", 256)] * 3


def check_measured(path, link):
    costs = dtm.load_cost_model(path)
    assert costs.links == {"tp": link} and (costs.peer_latency is None) == (link != "nvlink")
    assert min(costs.latency["tp"], costs.flops, costs.f32_flops, costs.memory_bandwidth) > 0
    graph = exported(8, {"dp": 1, "tp": 2}, **vars(costs))
    assert f"links: tp {link} (" in dtm.explain(graph).text("summary")


@pytest.mark.long
def test_measure_writes_a_cost_model_under_torchrun(tmp_path):
    (script := tmp_path / "run.py").write_text(
        "import runpy\nrunpy.run_module('dtensor_mlir', run_name='__main__')"
    )
    path = tmp_path / "costs.json"
    torchrun(script, "measure", "--device=cpu", "--bytes=1000000", "-o", path)
    check_measured(path, "shared_memory")


@pytest.mark.long
def test_measure_runs_on_the_double(two_doubles, tmp_path):
    path = tmp_path / "costs.json"
    arguments = ["measure", "--device=cpu", "--mesh=dp=1,tp=2", "--bytes=16384", f"-o={path}"]
    assert two_doubles.run(main, arguments) == [0, 0]
    check_measured(path, "nvlink")
