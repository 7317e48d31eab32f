"""Which modules a plan's keys match, and how the work grows with the plan."""

import pytest
import torch
from torch import nn

import dtensor_mlir as dtm
from dtensor_mlir._plans import matching, paths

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
    assert paths.PathIndex(PATHS).matching(pattern) == found


def test_a_key_is_compared_only_with_the_names_below_its_prefix(monkeypatch):
    compared, compare = [], paths.fnmatchcase
    for module in matching, paths:
        monkeypatch.setattr(module, "fnmatchcase", lambda *p: compared.append(p) or compare(*p))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(30)))
    plan = {f"{layer}.*": dtm.ColwiseParallel() for layer in range(30)}
    graph = dtm.export(model, (torch.ones(1, 2),), mesh={"tp": 2}, plan=plan)
    assert graph.text.count("dtensor.boundary") == 30
    assert len(compared) == 2 * 30
