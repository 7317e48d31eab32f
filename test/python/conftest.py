"""Real ranks, started once for all tests; see ranks.py."""

import pytest

from ranks import Pool


def pool_of(size):
    pool = Pool(size)
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def two_ranks():
    yield from pool_of(2)


@pytest.fixture(scope="session")
def four_ranks():
    yield from pool_of(4)
