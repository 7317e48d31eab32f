"""Real ranks, started once for all tests (see ranks.py), and the target that a test runs for.

Tests run for the CPU. Those that match double_cases.py also run for the GPU target, on the test
double for CUDA; `--double=all` runs every test there instead.
"""

import functools

import pytest

import cuda_double
import double_cases
from ranks import Pool


def pytest_addoption(parser):
    parser.addoption("--double", choices=["some", "all", "none"], default="some")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    name = f"{metafunc.definition.path.name}::{metafunc.definition.name}"
    choice = metafunc.config.getoption("double")
    if choice == "all" and not double_cases.is_cpu_only(name):
        metafunc.parametrize("on_double", [True], ids=["double"], indirect=True)
    elif choice == "some" and double_cases.is_chosen(name):
        metafunc.parametrize("on_double", [False, True], ids=["cpu", "double"], indirect=True)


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
    return pool_of(2, True)
