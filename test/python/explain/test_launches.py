"""`report.launches`: what it lists, and how close its estimates are to times from an H100."""

import collections
import os
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cuda_double
import dtensor_mlir as dtm
from dtensor_mlir._core.child import run_compiler
from dtensor_mlir._runtime import native
from gpu import estimates
from gpu.workloads import WORKLOADS
from language_model import LanguageModel, Sizes
from ranks import mesh_of, on

pytestmark = pytest.mark.no_gpu

PLAN = {"0": dtm.ColwiseParallel(), "2": dtm.RowwiseParallel()}


def mlp():
    return nn.Sequential(nn.Linear(64, 256, False), nn.SiLU(), nn.Linear(256, 64, False))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches_of(function, *args, **options):
    graph = dtm.export(function, args, mesh={"tp": 1}, **options)
    return dtm.explain(graph, target="gpu").launches


def test_each_launch_has_its_place_and_work():
    graph = dtm.export(mlp(), torch.empty(32, 64), mesh={"tp": 2}, plan=PLAN, backward=True)
    launches = dtm.explain(graph, target="gpu").launches
    forward = [each for each in launches if each.phase == "forward"]
    assert [(e.kind, e.name, e.module, e.bytes) for e in forward if e.kind != "kernel"] == [
        ("matmul", "matmul", "0", 4 * (32 * 64 + 64 * 128 + 32 * 128)),
        ("matmul", "matmul", "2", 4 * (32 * 128 + 128 * 64 + 32 * 64)),
        # It writes to both ranks' inboxes, and reads from its own.
        ("collective", forward[-1].name, "2", 4 * 2 * 2 * 32 * 64),
    ]
    assert forward[-1].name.startswith("all_reduce_")
    assert sum(each.flops for each in forward) == 2 * 2 * 32 * 64 * 128 + 4 * 32 * 128
    backward = launches[len(forward) :]
    assert {each.phase for each in backward} == {"backward"}
    assert sum(each.flops for each in backward) >= 3 * 2 * 32 * 64 * 128
    # These are upper bounds, since fusing the activation into a matmul would lower them.
    assert len(forward) <= 4 and len(backward) <= 5


def test_a_kernel_is_shown_with_its_name_place_and_work(tmp_path):
    graph = dtm.export(
        nn.Sequential(nn.Identity(), nn.SiLU()), torch.empty(32, 128), mesh={"tp": 1}
    )
    report = dtm.explain(graph, target="gpu")
    assert [(e.kind, e.name, e.module, e.bytes, e.flops) for e in report.launches] == [
        ("kernel", "neg_exp_add_div_f32x4_1", "1", 4 * 2 * 32 * 128, 4 * 32 * 128)
    ]
    text = report.text("launches")
    assert re.match(r"1 launch, an estimated \S+ µs on an H100", text)
    assert re.search(r"forward +1  neg_exp_add_div_f32x4_1 +32 KiB +16.4 k .* 1 ", text)
    report.html(tmp_path / "page.html")
    assert "neg_exp_add_div_f32x4_1" in (tmp_path / "page.html").read_text().replace("<wbr>", "")
    assert dtm.explain(graph).launches == [] and dtm.explain(graph).text("launches") == ""


def test_the_device_code_has_the_same_names():
    def chain(x, weight):
        return (x.softmax(1) @ weight).cumsum(1)

    graph = dtm.export(chain, (meta(64, 512), meta(512, 256)), mesh={"tp": 1})
    launches = dtm.explain(graph, target="gpu").launches
    names = [each.name for each in launches if each.name != "matmul"]
    stems = {re.sub(r"_b?f\d+(x\d)?_\d+$", "", name) for name in names}
    assert stems >= {"rows_max_sub_exp_sum_div", "scan"}
    flags = "--target=gpu", "--chip=sm_90"
    program = run_compiler(native.find("bin/dtensor-compile"), graph.text, flags, lambda: None)
    # Only a cubin has a section for each kernel.
    assert all(f".text.{name}\0".encode() in program for name in names)


def count_on_double(step):
    names = {
        "kernel": "cudaLaunchKernel",
        "matmul": "cublasLtMatmul",
        "collective": "ncclAllReduce",
    }
    before = {kind: cuda_double.count_calls(name) for kind, name in names.items()}
    step()
    return {kind: cuda_double.count_calls(name) - before[kind] for kind, name in names.items()}


def count_listed(compiled):
    kinds = collections.Counter(each.kind for each in dtm.explain(compiled).launches)
    kinds["kernel"] += kinds.pop("copy", 0)
    return {"matmul": 0, "collective": 0, **kinds}


@pytest.mark.parametrize("transport", ["nccl", pytest.param("peer", marks=pytest.mark.variation)])
@on("two_doubles")
def test_they_are_the_calls_that_a_run_makes(transport):
    model = dtm.parallelize_module(mlp().append(nn.LayerNorm(64)), mesh_of(tp=2), PLAN)

    def step():
        model(torch.randn(32, 64)).sum().backward()

    with mock.patch.dict(os.environ, DTENSOR_MLIR_DISABLE="" if transport == "peer" else "peers"):
        step()  # This one may prove the peer memory.
        counts = count_on_double(step)
    assert {each.transport for each in dtm.explain(model).collectives} == {transport}
    # The runtime adds a kernel that takes the replicas' fingerprints, forward and backward.
    counts["kernel"] -= 2
    assert counts == count_listed(model)
    assert counts["kernel"] and counts["matmul"]
    assert bool(counts["collective"]) == (transport == "nccl")

    # A sort and a sum of long vectors take two launches each.
    compiled = dtm.compile(lambda x: (x.sort().values, x.repeat(40).sum()))
    counts = count_on_double(lambda: compiled(torch.randn(9000)))
    assert counts == count_listed(compiled)


def test_a_decoding_layer_is_five_launches_that_overlap():
    cuda_double.select(True)
    names, counts = ("cudaLaunchKernel", "earlyLaunches", "cublasLtMatmul", "cudnnPlans"), []
    for layers in (1, 2):
        model = LanguageModel(Sizes(64, 96, 4, 2, 16, 24), layers, 40, cached_batch=1).bfloat16()
        before = torch.tensor([cuda_double.count_calls(name) for name in names])
        with torch.no_grad():
            dtm.compile(model)(torch.tensor([[3]]), torch.tensor([35]))
        counts.append(torch.tensor([cuda_double.count_calls(name) for name in names]) - before)
    assert (counts[1] - counts[0]).tolist() == [5, 5, 0, 0]


def linears(x, *weights):
    return [F.linear(x, weight) for weight in weights]


@pytest.mark.parametrize(
    ("widths", "names"),
    [((16, 16), ["matmul_batch"]), ((16, 8, 8), 3 * ["matmul_side_by_side"])],
)
def test_matmuls_that_run_together_are_listed_as_cublas_gets_them(widths, names):
    cuda_double.select(True)
    compiled, weights = dtm.compile(linears), [torch.ones(width, 8) for width in widths]
    counts = count_on_double(lambda: compiled(torch.ones(32, 8), *weights))
    launches = dtm.explain(compiled).launches
    assert [each.name for each in launches] == names and counts["matmul"] == len(names)
    assert sum(each.flops for each in launches) == 2 * 32 * 8 * sum(widths)


@pytest.mark.parametrize(
    ("tokens", "widths", "microseconds"),
    [
        (32, (768,), 8.4),
        (32, (512, 128, 128), 11),
        (32, (3584,), 13.4),
        (32, (1792, 1792), 13.3),
        (4096, (1792, 1792), 186),
    ],
)
def test_matmuls_that_share_an_input_are_estimated_as_they_were_timed(tokens, widths, microseconds):
    listed = launches_of(linears, meta(tokens, 4096), *(meta(width, 4096) for width in widths))
    assert sum(each.seconds for each in listed) * 1e6 == pytest.approx(microseconds, rel=0.15)


def test_symbolic_sizes_count_at_their_typical_values():
    def listed(length):
        return launches_of(lambda x: x.sort().values, meta(2, length), symbolic=["x.1"])

    # A long sort merges its runs, a longer one goes to CUB, and the host loops over huge rows.
    assert [len(listed(length)) for length in (100, 10_000, 100_000, 5_000_000)] == [1, 2, 3, 6]
    # Only a multiple of the vector's length takes the fast kernel.
    for length, name in (4096, "exp_bf16x8_1"), (4097, "exp_bf16_0"):
        (only,) = launches_of(
            lambda x, y: (x + y).exp(),
            meta(3, length),
            meta(length),
            symbolic={"x.1": (n := dtm.Size("n")), "y.0": n},
        )
        assert (only.name, only.bytes) == (f"add_{name}", 2 * 7 * length)


def test_a_write_to_a_cache_does_not_count_all_of_it():
    def write(cache, position, new):
        cache.index_copy_(1, position, new)

    listed = launches_of(write, meta(8, 4096, 64), meta(1, dtype=torch.int64), meta(8, 1, 64))
    assert any(each.name.startswith("scatter_bf16") for each in listed)
    assert sum(each.bytes for each in listed) < 32 * 8 * 64


def attention(masked=False):
    query, key = meta(1, 32, 2048, 128).requires_grad_(), meta(1, 8, 2048, 128).requires_grad_()

    def attend(query, key, value, *mask):
        causal = not mask
        return F.scaled_dot_product_attention(
            query, key, value, *mask, is_causal=causal, enable_gqa=True
        )

    mask = [meta(1, 1, 2048, 2048)] if masked else []
    listed = launches_of(attend, query, key, key.detach().requires_grad_(), *mask, backward=True)
    return [each for each in listed if each.kind == "attention"]


def test_attention_counts_only_the_keys_in_its_window():
    distance = torch.arange(20)[:, None] + 25 - torch.arange(40)

    def attend(query, key):
        distance = torch.arange(20, device=key.device)[:, None] + 25
        distance = distance - torch.arange(40, device=key.device)
        return F.scaled_dot_product_attention(query, key, key, (distance >= 0) & (distance < 30))

    (launch,) = launches_of(attend, meta(1, 1, 20, 8), meta(1, 1, 40, 8))
    assert launch.flops == 4 * 8 * ((distance >= 0) & (distance < 30)).sum()


def experts():
    args = meta(32768, 2048), meta(128, 2048, 1536).requires_grad_(), meta(128, dtype=torch.int32)
    listed = launches_of(torch._grouped_mm, *args, backward=True)
    return [each for each in listed if each.kind == "matmul"]


@pytest.mark.parametrize(
    ("listed", "microseconds"),
    [
        (attention, [81, 283]),
        (lambda: attention(masked=True), [200, 648]),
        (experts, [422, 642]),
    ],
    ids=["causal", "masked", "experts"],
)
def test_libraries_are_estimated_as_cudnn_and_cutlass_were_timed(listed, microseconds):
    assert [each.seconds * 1e6 for each in listed()] == pytest.approx(microseconds, rel=0.05)


def test_a_training_step_of_llama_has_the_flops_that_its_sizes_imply():
    launches = estimates.list_launches(WORKLOADS["train"])
    layer, head = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 4096 * 128256
    matmuls = sum(each.flops for each in launches if each.kind == "matmul")
    assert matmuls == 6 * 4096 * (4 * layer + head)
    attention = sum(each.flops for each in launches if each.kind == "attention")
    assert attention == 4 * 32 * (4096 * 4097 // 2) * 128 * 14
