"""Which modules a plan's keys match."""

import pytest

from dtensor_mlir._plans.paths import PathIndex

pytestmark = pytest.mark.no_gpu

PATHS = ["", "b", "b.1", "a", "a.1", "a.1.up", "b.10", "a*", "c.deep.up"]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("", [""]),
        ("*", ["b", "a", "a*"]),
        ("a[*]", ["a*"]),
        ("?.1*", ["b.1", "a.1", "b.10"]),
        ("*.*.up", ["a.1.up", "c.deep.up"]),
        ("c.deep", []),
        ("a.", []),
    ],
)
def test_a_key_matches_whole_paths_in_their_order(pattern, found):
    assert PathIndex(PATHS).matching(pattern) == found
