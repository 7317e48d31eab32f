"""Real ranks, started once for all tests (see ranks.py), and the target that a test runs for.

Tests run for the CPU. Those that match double_cases.py also run for the GPU target, on the test
double for CUDA; `--double=all` runs every test there instead. gpu_suite.py runs them on a GPU.
"""

import collections
import functools
import os

import pytest

import cuda_double
import double_cases
from ranks import DEVICE, Pool, use_gpu

# Tests neither use nor fill the user's cache of programs, and leave no reproducers there.
os.environ["DTENSOR_MLIR_CACHE_MB"] = "0"
os.environ["DTENSOR_MLIR_REPRODUCERS"] = "none"


def pytest_addoption(parser):
    parser.addoption("--double", choices=["some", "all", "none"], default="some")


def pytest_configure():
    # Before the tests' modules are imported, since some make tensors.
    if DEVICE == "cuda":
        use_gpu(0)


def name_of(test):
    return f"{test.path.name}::{test.originalname}"


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    name, choice = name_of(metafunc.definition), metafunc.config.getoption("double")
    if choice == "all" and not double_cases.is_cpu_only(name):
        metafunc.parametrize("on_double", [True], ids=["double"], indirect=True)
    elif choice == "some" and double_cases.is_chosen(name):
        metafunc.parametrize("on_double", [False, True], ids=["cpu", "double"], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    counts = collections.Counter()

    def is_kept(test):
        is_extra = config.getoption("double") == "some" and double_cases.is_chosen(name_of(test))
        if not (is_extra and test.callspec.params["on_double"]):
            return True
        counts[name_of(test)] += 1
        return counts[name_of(test)] <= double_cases.MAX_PARAMETERS

    items[:] = filter(is_kept, items)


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
