"""A pool of ranks that outlives each test, since importing torch takes seconds.

@on("two_ranks")                 # every rank runs the body
def test_something():
    mesh = mesh_of(tp=2)

def test_other(four_ranks):      # or runs a top-level function, and gives its result
    results = four_ranks.run(function, argument)
"""

import datetime
import functools
import gc
import inspect
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import cuda_double
import dtensor_mlir as dtm

# Where tests make their tensors and meshes; gpu_suite.py sets it.
DEVICE = os.environ.get("DTENSOR_TEST_DEVICE", "cpu")
# A GPU machine's time is short, and a test that hangs should not take it all.
TIMEOUT_SECONDS = 240 if DEVICE == "cpu" else 90
# How long the other ranks get to finish once one has failed.
GRACE_SECONDS = 10
SLOW_IMPORTS = [
    "torch.distributed.tensor.parallel",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "torchtitan.models.llama3",
    "dtensor_mlir",
    "pytest",
]


def mesh_of(**sizes):
    """On a rank: the mesh of all ranks with these axes, as in `mesh_of(dp=2, tp=2)`."""
    return _mesh(tuple(sizes), tuple(sizes.values()))


@functools.cache
def _mesh(names, shape):
    return init_device_mesh(DEVICE, shape, mesh_dim_names=names)


def use_gpu(index):
    """Makes it the device of every new tensor."""
    torch.cuda.set_device(index)
    torch.set_default_device("cuda")
    # Eager convolutions are the oracle, and would round to TF32.
    torch.backends.cudnn.allow_tf32 = False


def _on_cpu(function):
    def call(*args, **kwargs):
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return call


def _join_on_gpu(rank, size, store, timeout):
    gpus = torch.cuda.device_count()
    os.environ.update(LOCAL_RANK=str(rank % gpus), GLOO_SOCKET_IFNAME="lo")
    if gpus < size:
        # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ.setdefault("DTENSOR_CUDA_PEERS", "shared")
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("cpu:gloo,cuda:nccl", store, timeout, size, rank)
    use_gpu(rank % gpus)
    # Tests exchange Python objects through Gloo.
    dist.all_gather_object = _on_cpu(dist.all_gather_object)


def _serve(rank, size, store, connection, on_double):
    # Planning and tracing may search all live objects, of which the imports made half a million.
    gc.freeze()
    cuda_double.select(on_double, rank)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    if DEVICE == "cuda":
        _join_on_gpu(rank, size, f"file://{store}", timeout)
    else:
        dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while job := connection.recv_bytes():
        try:
            function, args, kwargs = pickle.loads(job)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.simplefilter("error", dtm.PlanWarning)
                reply = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:  # pytest's own failures are not Exceptions.
            reply = pickle.dumps((traceback.format_exc(), None))
        connection.send_bytes(reply)
    dist.destroy_process_group()


class Pool:
    def __init__(self, size, on_double=False, timeout=TIMEOUT_SECONDS):
        self.size, self._on_double, self._timeout = size, on_double, timeout
        self._ranks = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _start(self):
        # Ranks fork from a server that has done the slow imports and nothing else. An import
        # may start CUDA, which does not survive a fork.
        context = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
        context.set_forkserver_preload(SLOW_IMPORTS)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = rank, self.size, f"{self._folder.name}/store", theirs, self._on_double
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def stop(self, kill=False):
        for process, connection in self._ranks:
            if kill:
                process.kill()
            else:
                connection.send_bytes(b"")
        for process, connection in self._ranks:
            process.join()
            connection.close()
        if self._ranks:
            self._folder.cleanup()
        self._ranks = []

    def run(self, function, *args, **kwargs):
        """Calls `function` on every rank, after `manual_seed(0)`, and gives each one's result.

        A `dtm.PlanWarning` that the function does not expect fails the test.
        """
        if not self._ranks:
            self._start()
        try:
            return self._run(function, args, kwargs)
        except KeyboardInterrupt:
            self.stop(kill=True)  # They are in the middle of a test.
            raise

    def _run(self, function, args, kwargs):
        pending = {connection: rank for rank, (_, connection) in enumerate(self._ranks)}
        for connection in pending:
            connection.send_bytes(pickle.dumps((function, args, kwargs)))
        results, failures = [None] * self.size, {}
        deadline = time.monotonic() + self._timeout
        while pending and (ready := wait(pending, max(deadline - time.monotonic(), 0))):
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    failure, results[rank] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    self._ranks[rank][0].join()
                    failure = f"died with status {self._ranks[rank][0].exitcode}"
                if failure:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        failures.update(dict.fromkeys(pending.values(), "did not finish"))
        if failures:
            # The ranks may be out of step, so the next test gets new ones.
            self.stop(kill=True)
            ranks = {
                text: [r for r in failures if failures[r] == text] for text in failures.values()
            }
            pytest.fail("\n".join(f"ranks {r}: {text}" for text, r in ranks.items()), pytrace=False)
        return results


def on(fixture):
    """Makes a test of a function that every rank runs: `@on("two_ranks")`."""

    def decorate(function):
        @functools.wraps(function)
        def test(request, **parameters):
            request.getfixturevalue(fixture).run(_call, test, parameters)

        signature = inspect.signature(function)
        request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = signature.replace(parameters=[request, *signature.parameters.values()])
        return test

    return decorate


def _call(test, parameters):
    test.__wrapped__(**parameters)
