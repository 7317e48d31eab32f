"""Each call and each backward checks that the ranks hold equal replicas."""

import contextlib
import copy
import multiprocessing
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import cuda_double
import dtensor_mlir as dtm
from dtensor_mlir._core import data_aliases
from dtensor_mlir._execution.replicas import ArgumentReplicas
from dtensor_mlir._ranks.worlds import world_of
from dtensor_mlir._runtime import devices
from ranks import mesh_of, on

# A tensor of this many floats is large enough to be skipped while it seems unchanged.
LARGE = 1 << 15


class Scaled(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)
        self.gain = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return self.down(self.up(x).relu()) * self.gain[:6]


def planned(width=6):
    reference, plan = Scaled(width), {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
    return dtm.parallelize_module(copy.deepcopy(reference), mesh_of(tp=2), plan), reference


def compiled(function):
    return dtm.compile(function, mesh=mesh_of(tp=2))


def is_gpu():
    return world_of(mesh_of(tp=2)).device.target == "gpu"


@contextlib.contextmanager
def differ(name, advice="", ranks="0 and 1", mesh=None):
    """Expects the error, which a GPU may report after the call."""
    message = rf"{name} must be replicated, but ranks {ranks} hold different values.*{advice}"
    with pytest.raises(dtm.Error, match=message) as raised:
        yield raised
        world_of(mesh or mesh_of(tp=2)).confirm_replicas()


def on_second_rank(other, usual):
    return other if dist.get_rank() == 1 else usual


@pytest.mark.also_on_double
@on("two_ranks")
def test_a_batch_that_differs_is_an_error_in_any_call_and_the_ranks_can_go_on():
    (model, reference), x = planned(), torch.randn(5, 6)
    with torch.no_grad():
        for _ in range(12):  # By then a GPU replays the call.
            model(x)
        for other in x + 1, x[[1, 0, 2, 3, 4]], x.roll(1, 1):
            with differ(r"test_replicas.py:\d+.* 'x'", "DistributedSampler.*seed"):
                model(on_second_rank(other, x))
            assert_close(model(x), reference(x))


@pytest.mark.also_on_double
@on("two_ranks")
def test_one_integer_and_one_masked_position_count():
    add = compiled(lambda tokens, keep, mask: (tokens + 1, ~keep, mask * 1))
    lowest = torch.finfo(torch.float32).min
    same = torch.arange(9001), torch.ones(9001, dtype=torch.bool), torch.full((9001,), lowest)
    same[2][:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    add(*same)
    for at, name in enumerate(("'tokens'", "'keep'", "'mask'")):
        for index in 0, 4444, 9000:
            arguments = [each.clone() for each in same]
            arguments[at][index] = on_second_rank(at == 0, same[at][index])
            with differ(name):
                add(*arguments)


@pytest.mark.also_on_double
@on("two_ranks")
def test_rounding_is_no_difference_at_any_scale():
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    negate = compiled(lambda *values: [-each for each in values])
    for scales in (1, 1, 1, 1), (1e-2, 1e-30, 1e-30, 1e-100), (1e3, 1e30, 1e30, 1e100):
        pairs = zip(dtypes, scales, strict=True)
        values = [(torch.randn(999, dtype=torch.float64) * s).to(dtype) for dtype, s in pairs]
        negate(*(on_second_rank(each.nextafter(2 * each), each) for each in values))
        for at, each in enumerate(values):
            with differ(rf"'values.*{at}.*'"):
                negate(*values[:at], on_second_rank(each * 1.25, each), *values[at + 1 :])


@on("two_ranks")
def test_only_a_gpu_allows_for_f32_that_was_computed_in_bf16():
    negate, x = compiled(lambda x: -x), torch.randn(1 << 20)
    negate(x)
    with contextlib.nullcontext() if is_gpu() else differ("'x'"):
        negate(x + (torch.arange(len(x)) == 777_777) * dist.get_rank())
    with contextlib.nullcontext() if is_gpu() else differ("'x'"):
        negate(on_second_rank(x.bfloat16().float(), x))


@on("four_ranks")
def test_a_tensor_is_compared_along_the_axes_that_replicate_it():
    mesh = mesh_of(dp=2, tp=2)
    double = dtm.compile(lambda x: x * 2)

    def call(shard):
        return double(DTensor.from_local(shard, mesh, [Shard(0), Replicate()])).to_local()

    shard = torch.randn(2, 3) + mesh.get_local_rank("dp")
    assert_close(call(shard), shard * 2)
    with differ("'x'", ranks="2 and 3", mesh=mesh):
        call(shard + (dist.get_rank() == 3))


@pytest.mark.also_on_double
@on("two_ranks")
def test_labels_that_differ_are_an_error_in_the_backward():
    (model, reference), x = planned(), torch.randn(5, 6)
    labels = torch.arange(5)
    loss = F.cross_entropy(model(x), on_second_rank(labels.flip(0), labels))
    with pytest.raises(dtm.Error, match=r"gradient of result 0 must be replicated.*same labels"):
        loss.backward()
    model.zero_grad()
    for each in model, reference:
        F.cross_entropy(each(x), labels).backward()
    assert_close(local(model.gain.grad), reference.gain.grad)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def stamps_seen():
    """Collects, for each run of a forward, how many tensors this rank said it need not compare."""
    seen, stamp = [], ArgumentReplicas.stamp

    def spy(self, inputs):
        stamp(self, inputs)
        seen.append(sum(map(bool, self._stamps)))

    with mock.patch.object(ArgumentReplicas, "stamp", spy):
        yield seen


@pytest.mark.also_on_double
@on("two_ranks")
def test_a_parameter_is_compared_when_any_rank_has_written_to_it():
    (model, reference), x = planned(LARGE), torch.randn(5, 6)
    with torch.no_grad():
        with stamps_seen() as seen:
            model(x), model(x)
        assert seen == [0, 1]
        # Only one rank writes, and changes nothing.
        if dist.get_rank():
            local(model.gain).mul_(1)
        assert_close(model(x), reference(x))
        if dist.get_rank():
            local(model.gain).neg_()
        for _ in range(2):
            with differ("'gain'", "load and update it alike"):
                model(x)
        local(model.gain).copy_(reference.gain)
        assert_close(model(x), reference(x))
        model.gain.add_(dist.get_rank())
        with differ("'gain'"):
            model(x)


@on("two_ranks")
def test_a_write_that_leaves_no_trace_is_found_at_once_if_small_and_soon_otherwise():
    x = torch.randn(5, 6)
    for width, calls in (6, 1), (LARGE, 8):
        model, _ = planned(width)
        with torch.no_grad():
            model(x)
            local(model.gain).data.add_(dist.get_rank())
            with differ("'gain'"):
                for _ in range(calls):
                    model(x)


@pytest.mark.also_on_double
@on("two_ranks")
def test_a_tensor_whose_values_are_not_used_may_differ():
    class Filling(nn.Module):
        def forward(self, x, out, like, tag):
            return out.copy_(x * 2) + torch.ones_like(like), tag

    model = dtm.parallelize_module(Filling(), mesh_of(tp=2), {})
    x, junk = torch.randn(3), torch.full((3, 3), 1.0 * dist.get_rank()).unbind()
    total, tag = model(x, *junk)
    assert_close((total, junk[0]), (x * 2 + 1, x * 2))
    assert tag is junk[2]
    with differ("'x'"):
        model(x + dist.get_rank(), *junk)


@on("two_ranks")
def test_a_tensor_that_only_the_backward_uses_is_compared():
    class Weighted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights):
            ctx.save_for_backward(weights)
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    @compiled
    def function(x, weights):
        h = x.sin()
        hidden = Weighted.apply(h, weights)
        return h, hidden, hidden.sum()

    with differ("'weights'"):
        function(torch.ones(3, requires_grad=True), torch.ones(3) + dist.get_rank())


@pytest.mark.cpu_only
@on("two_ranks")
def test_a_batch_that_is_refilled_without_a_trace_is_compared_though_the_call_writes_to_it():
    def whole(batch):
        return batch.div_(2).sum()

    def masked(batch):
        batch[batch > 1] = 0
        return batch.sum()

    def part(batch):
        batch[0] = 0
        return batch.sum()

    for function in whole, masked, part:
        call, batch = compiled(function), torch.ones(LARGE)
        alias = batch.numpy() if function is part else batch.data
        call(batch), call(batch)
        alias[5] = dist.get_rank() * -1e3
        with differ("'batch'"):
            call(batch)


@on("two_ranks")
def test_caches_in_one_storage_are_skipped():
    @compiled
    def step(x, keys, values):
        keys[0], values[0] = x, x
        return keys.sum() + values.sum()

    caches = torch.zeros(2, 64, 1024).unbind()
    with torch.no_grad(), stamps_seen() as seen:
        for _ in range(3):
            step(torch.ones(1024), *caches)
        assert seen == [0, 2, 2]
        caches[1][3] += dist.get_rank()
        with differ("'values'", "torch.zeros"):
            step(torch.ones(1024), *caches)


@pytest.mark.also_on_double
@on("two_ranks")
def test_a_write_through_a_parameters_data_is_found_in_the_next_call():
    (model, reference), x = planned(1 << 21), torch.randn(5, 6)

    def write_and_undo(get):
        model(x)
        if dist.get_rank():
            get().neg_()
        with differ("'gain'"):
            model(x)
        local(model.gain).copy_(reference.gain)

    with torch.no_grad():
        write_and_undo(lambda: model.gain.data)
        kept = model.gain.data
        write_and_undo(lambda: kept)
        kept = kept.to_local()
        write_and_undo(lambda: kept)
        with stamps_seen() as seen:
            model(x), model(x)
        assert seen == [0, 1]
        kept = None
    assert not data_aliases._alive


@on("two_ranks")
def test_a_new_buffer_is_not_taken_for_the_one_that_it_replaces():
    class Shifted(nn.Module):
        def forward(self, x):
            return x + self.shift

    model, x, memory = Shifted(), torch.ones(1), torch.ones(LARGE).cpu().numpy()
    model.register_buffer("shift", torch.as_tensor(memory))
    dtm.parallelize_module(model, mesh_of(tp=2), {})
    model(x)
    model.shift = None
    memory += dist.get_rank()
    model.shift = torch.as_tensor(memory)
    with differ("'shift'"):
        model(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on("two_ranks")
def test_a_result_is_skipped_only_if_all_ranks_pass_the_same_one_unchanged(mode):
    double = compiled(lambda x: x * 2)
    with mode():
        first, second = double(torch.randn(LARGE)), double(torch.randn(LARGE))
        with stamps_seen() as seen:
            assert_close(double(first), first * 2)
        assert seen == [mode is torch.no_grad]
        assert_close(double(on_second_rank(first.clone(), first)), first * 2)
        with differ("'x'"):
            double(on_second_rank(second, first))
        third = double(first)
        third += dist.get_rank()
        with differ("'x'"):
            double(third)


@on("two_ranks")
def test_caches_are_skipped_until_other_code_writes_to_them():
    @compiled
    def step(x, static, state):
        static[:1] += x
        state["grown"] = torch.cat([state["grown"], x])
        return static.sum() + state["grown"].sum()

    static, state = torch.zeros(64, 512), {"grown": torch.zeros(64, 512)}
    with torch.no_grad(), stamps_seen() as seen:
        for _ in range(6):
            step(torch.randn(1, 512), static, state)
        assert seen[-2:] == [2, 2]
        static[5] += dist.get_rank()
        with differ("'static'"):
            step(torch.ones(1, 512), static, state)
        static.zero_()
        step(torch.ones(1, 512), static, state)
        state["grown"][5] += dist.get_rank()
        with differ("'state.*grown.*'"):
            step(torch.ones(1, 512), static, state)


@contextlib.contextmanager
def device_behind():
    """On the double, makes the fingerprints seem unfinished to a call that does not wait."""

    def enqueue(device, instance, buffers, stream, workspace, size):
        with cuda_double.device_memory([(workspace, size)]):
            try:
                devices.Gpu._enqueue(device, instance, buffers, stream, workspace, size)
            finally:
                cuda_double.call("cudaStreamSynchronize", None)

    cuda_double.call("cudaDoubleDelayQueries", dist.get_rank())
    with mock.patch.object(cuda_double.DoubleGpu, "_enqueue", enqueue):
        yield
    cuda_double.call("cudaDoubleDelayQueries", 0)


@on("two_doubles")
def test_a_gpu_call_does_not_wait_and_the_error_comes_before_the_weights_change():
    (model, _), x = planned(), torch.randn(5, 6)
    model(x).sum().backward()
    with device_behind():
        waits = cuda_double.count_calls("cudaEventSynchronize")
        loss = model(x + dist.get_rank()).sum()
        assert cuda_double.count_calls("cudaEventSynchronize") == waits
        with pytest.raises(dtm.Error, match=r"'x' must .* in a call that has already run"):
            loss.backward()
        model(x).sum().backward()
        model(x + dist.get_rank())
    with pytest.raises(dtm.Error, match=r"'x' must .* in a call that has already run"):
        model(x)


@on("two_doubles")
def test_training_on_a_gpu_may_carry_a_parameters_replicas_apart_but_not_at_a_jump():
    (model, _), x = planned(), torch.randn(5, 6)
    with torch.no_grad():
        local(model.down.bias).zero_()
    model(x).sum().backward()
    # An overflow on one rank is no difference either.
    model(x).backward(torch.full((5, 6), on_second_rank(torch.inf, 6e4)))
    with torch.no_grad():
        for _ in range(30):
            local(model.down.bias).add_(on_second_rank(1e-3, -1e-3))
            model(x)
        local(model.down.bias).add_(dist.get_rank())
        with differ("'down.bias'"):
            model(x)


@on("two_doubles")
def test_more_tensors_than_one_launch_takes():
    total = compiled(lambda *values: sum(values))
    values = list(torch.randn(100, 3))
    total(*values)
    with differ("'values.*98.*'"):
        total(*values[:98], values[98] + dist.get_rank(), values[99])


def _last_call_is_wrong(rank, folder, destroys):
    sys.stderr = (folder / f"{rank}.log").open("w")
    cuda_double.select(True, rank)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    negate = compiled(lambda x: -x)
    negate(torch.ones(3))
    with device_behind():
        negate(torch.ones(3) + rank)
    if destroys:
        dist.destroy_process_group()


@pytest.mark.cpu_only
@pytest.mark.parametrize("destroys", [False, True])
def test_a_gpu_job_whose_last_call_was_wrong_fails_at_its_end(destroys, tmp_path):
    context = multiprocessing.get_context("forkserver")
    ranks = [
        context.Process(target=_last_call_is_wrong, args=(rank, tmp_path, destroys))
        for rank in range(2)
    ]
    for each in ranks:
        each.start()
    for rank, each in enumerate(ranks):
        each.join()
        assert each.exitcode == 1
        assert "a result was wrong" in (tmp_path / f"{rank}.log").read_text()
