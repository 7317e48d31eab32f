"""Nothing grows, the bits repeat, and forks and threads do no harm."""

import ctypes
import functools
import gc
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import results_of, tell
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.data import DataLoader
from workload import mesh_of_all, planned, shards_of, train

import dtensor_mlir as dtm
from dtensor_mlir._ranks.world import World


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def usage():
    gc.collect()
    sys._clear_type_cache()  # It holds on to up to 4,096 names.
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # Pages that are free would count as resident.
    describe_heap = libc.mallinfo2
    describe_heap.restype = MallocInfo
    heap, mappings = describe_heap(), Path("/proc/self/maps").read_text().splitlines()
    pages = Path("/proc/self/statm").read_text().split()
    shared = [f for f in Path("/proc/self/fd").iterdir() if "dtensor" in os.path.realpath(f)]
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mapped files": sum("/" in line for line in mappings),
        "shared blocks": sum(file.stat().st_blocks for file in shared),
        "mappings": len(mappings),
        "Python blocks": sys.getallocatedblocks(),
        "heap bytes": heap.in_use + heap.mapped,
        "resident bytes": int(pages[1]) * os.sysconf("SC_PAGESIZE"),
    }


def growth(step, warm_up, count):
    for index in range(warm_up):
        step(index)
    usage()
    before = usage()
    for index in range(warm_up, warm_up + count):
        step(index)
        if index % max(count // 50, 1) == 0:
            tell("this is no hang")
    return {key: value - before[key] for key, value in usage().items()}


def assert_flat(grown, allowed):
    print(grown)
    assert {key: more for key, more in grown.items() if more > allowed.get(key, 0)} == {}


def take_steps(count):
    model, _ = planned()
    batches = [torch.randn(length, 8) for length in (2, 3, 5)]
    return growth(lambda index: train(model, batches[index % 3]), 100, count)


@pytest.mark.parametrize("count", [1_000, pytest.param(100_000, marks=pytest.mark.long)])
def test_steps_leak_nothing(count):
    # The limits do not grow with `count`. Even in 1,000 steps, a leak of one smallest allocation
    # in each step would exceed them.
    allowed = {"mappings": 4, "Python blocks": 500, "heap bytes": 30_000, "resident bytes": 1 << 20}
    for grown in results_of(take_steps, count):
        assert_flat(grown, allowed)


def keep_no_flight_records():
    """PyTorch's flight recorder keeps its last 2,000 collectives, which would look like a leak."""
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"


def make_models(count, kinds):
    mesh = mesh_of_all()

    def make_and_drop(index):
        width = 4 + index % kinds
        train(planned(mesh, width)[0], torch.ones(2, width))
        # Python's own full collections are rare, and its arenas keep their highest size.
        if index % 10 == 9:
            gc.collect()

    return growth(make_and_drop, max(2 * kinds, 4), count)


# With 10 kinds, each model is compiled anew: only the last 16 programs are remembered.
@pytest.mark.parametrize(
    ("count", "kinds"), [(12, 1), pytest.param(200, 10, marks=pytest.mark.long)]
)
def test_models_that_are_dropped_leak_nothing(count, kinds):
    allowed = {
        "mappings": 4,
        "Python blocks": 500,
        "heap bytes": 100_000,
        "resident bytes": 2 << 20,
    }
    for grown in results_of(make_models, count, kinds, first=keep_no_flight_records):
        assert_flat(grown, allowed)


def train_with_jitter():
    """Gives the bits of what is replicated, and those of this rank's shards."""
    layer = nn.Sequential(
        nn.Embedding(11, 24), nn.LayerNorm(24), nn.Linear(24, 50), nn.GELU(), nn.Dropout(0.25)
    ).append(nn.Linear(50, 24))
    plan = {"2": dtm.ColwiseParallel(), "5": dtm.RowwiseParallel()}
    model, losses = dtm.parallelize_module(layer, mesh_of_all(), plan), []
    for _ in range(10):
        time.sleep(random.SystemRandom().random() / 200)
        losses.append(train(model, torch.randint(11, (200,))))
    shards = [shard.numpy().tobytes() for shard in shards_of(model)]
    kinds = [each.placements[0].is_replicate() for each in model.parameters()]
    replicated = [
        shard for shard, is_replicated in zip(shards, kinds, strict=True) if is_replicated
    ]
    return [torch.stack(losses).numpy().tobytes(), *replicated], shards


def test_the_bits_are_the_same_on_every_replica_and_in_every_run():
    # With three ranks, the order of a sum matters.
    first, second = (results_of(train_with_jitter, size=3) for _ in range(2))
    assert first == second
    assert first[0][0] == first[1][0] == first[2][0]


class Batches(torch.utils.data.Dataset):
    """Its workers call compiled code that has no mesh, and drop the model that they inherit."""

    def __init__(self, model):
        self.model, self.prepare = model, dtm.compile(lambda x: x.sin() @ torch.eye(8))
        self.prepare(torch.zeros(2, 8))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        x = torch.full((2, 8), float(index))
        if self.model:
            with pytest.raises(dtm.Error, match="fork"):
                self.model(x)
            self.model = None
            gc.collect()
        return self.prepare(x)


def load_with_workers():
    torch.set_num_threads(2)
    model, reference = planned()
    model(torch.zeros(2, 8))
    loader = DataLoader(Batches(model), None, num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        for index, batch in enumerate(loader):
            assert_close(batch, torch.full((2, 8), float(index)).sin())
            assert_close(model(batch), reference(batch))


def test_forked_workers_do_no_harm():
    results_of(load_with_workers)


def fork_while_a_thread_runs():
    a, stop = torch.ones(256, 256), threading.Event()
    square = dtm.compile(lambda x: x @ x)
    expected = square(a)

    def keep_running():
        while not stop.is_set():
            square(a)

    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(keep_running)
        try:
            for _ in range(5):
                time.sleep(0.01)
                if not (child := os.fork()):
                    signal.alarm(60)
                    os._exit(not torch.equal(square(a), expected))
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        running.result()


def test_a_worker_may_call_code_that_another_thread_was_running_at_the_fork():
    results_of(fork_while_a_thread_runs, size=1)


def call_from_two_threads(num_meshes):
    size, rank = dist.get_world_size(), dist.get_rank()
    meshes = [init_device_mesh("cpu", (size,), mesh_dim_names=(name,)) for name in "ab"]
    models = [planned(meshes[index % num_meshes]) for index in range(2)]
    batches, first_has_begun = torch.randn(2, 30, 3, 8), threading.Event()

    def begin_and_exchange(*arguments, exchange=World._exchange):
        first_has_begun.set()
        return exchange(*arguments)

    def work(index):
        model, reference = models[index]
        # The ranks begin, and so compile, in opposite orders.
        if index != rank:
            first_has_begun.wait()
        for x in batches[index]:
            time.sleep(random.SystemRandom().random() / 1000)
            x.requires_grad_()
            results = [each(x) for each in (model, reference)]
            assert_close(*results)
            assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))
        return dtm.explain(model).compilations

    with (
        mock.patch.object(World, "_exchange", begin_and_exchange),
        ThreadPoolExecutor(2) as threads,
    ):
        assert list(threads.map(work, range(2))) == [1, 1]


@pytest.mark.parametrize("num_meshes", [1, 2])
def test_two_threads_call_two_models_in_any_order(num_meshes):
    results_of(call_from_two_threads, num_meshes)


def call_while_a_thread_traces():
    (model, reference), x = planned(), torch.ones(8)
    model(x)
    both = threading.Barrier(2, timeout=60)

    # Compiled code may have an effect only in a cached function, which is not recorded.
    wait_once = functools.cache(lambda: (both.wait(), both.wait()))

    def pause(x):
        wait_once()
        return x + 1

    with ThreadPoolExecutor(1) as threads:
        traced = threads.submit(dtm.compile(pause), x)
        both.wait()
        assert_close(model(x), reference(x))
        both.wait()
        assert_close(traced.result(), x + 1)
    assert dtm.explain(model).compilations == 1


def test_a_thread_that_traces_does_not_hold_up_another_or_make_it_compile():
    results_of(call_while_a_thread_traces)


def call_other_models_in_threads():
    from dtensor_mlir._ranks import agreement

    agreement._PATIENCE_SECONDS = 0.1
    model = [planned()[0] for _ in range(2)][dist.get_rank()]
    with ThreadPoolExecutor(1) as threads, pytest.raises(dtm.Error, match="different calls"):
        threads.submit(model, torch.ones(8)).result()


def test_threads_do_not_wait_for_ever_for_a_call_that_never_comes():
    results_of(call_other_models_in_threads)
