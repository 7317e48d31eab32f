"""Real ranks, started once for all tests (see ranks.py), and the target that a test runs for.

Tests run for the CPU. Those marked `also_on_double` also run for the GPU target, on the test double
for CUDA; `--double=all` runs every test there instead. gpu_suite.py runs them on a GPU.
pyproject.toml describes the markers.
"""

import collections
import functools
import gc
import os

import pytest

import cuda_double
from ranks import DEVICE, Pool, use_gpu

# Tests neither use nor fill the user's cache of programs, and leave no reproducers there.
os.environ["DTENSOR_MLIR_CACHE_MB"] = "0"
os.environ["DTENSOR_MLIR_REPRODUCERS"] = "none"

# How many of an `also_on_double` test's parameters run on the double, which is slow, and how many
# of those are no `variation`.
MAX_PARAMETERS_ON_DOUBLE, QUICK_PARAMETERS_ON_DOUBLE = 7, 3


def pytest_addoption(parser):
    parser.addoption("--double", choices=["some", "all", "none"], default="some")


def pytest_configure():
    # Before the tests' modules are imported, since some make tensors.
    if DEVICE == "cuda":
        use_gpu(0)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    marked, choice = metafunc.definition.get_closest_marker, metafunc.config.getoption("double")
    if choice == "all" and not marked("cpu_only"):
        metafunc.parametrize("on_double", [True], ids=["double"], indirect=True)
    elif choice == "some" and marked("also_on_double"):
        metafunc.parametrize("on_double", [False, True], ids=["cpu", "double"], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("double") != "some":
        return
    counts = collections.Counter()

    def is_kept(test):
        if not (test.get_closest_marker("also_on_double") and test.callspec.params["on_double"]):
            return True
        counts[test.function] += 1
        if counts[test.function] > QUICK_PARAMETERS_ON_DOUBLE:
            test.add_marker("variation")
        return counts[test.function] <= MAX_PARAMETERS_ON_DOUBLE

    items[:] = filter(is_kept, items)


def pytest_collection_finish():
    # As on the ranks, the garbage collector need not visit what the imports made.
    gc.freeze()


@pytest.fixture(autouse=True)
def on_double(request):
    cuda_double.select(chosen := getattr(request, "param", False))
    yield chosen
    cuda_double.select(False)


@pytest.fixture(scope="session")
def pool_of():
    pools = []

    @functools.cache
    def get(size, on_double):
        pools.append(Pool(size, on_double))
        return pools[-1]

    yield get
    for pool in pools:
        pool.stop()


@pytest.fixture
def two_ranks(pool_of, on_double):
    return pool_of(2, on_double)


@pytest.fixture
def four_ranks(pool_of, on_double):
    return pool_of(4, on_double)


@pytest.fixture
def two_doubles(pool_of):
    """Two ranks that always use the GPU target."""
    if DEVICE == "cuda":
        pytest.skip("it is about the test double")
    return pool_of(2, True)
