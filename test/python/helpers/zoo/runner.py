"""Takes architectures through one pair of ranks, which is replaced after a failure."""

import pytest

from ranks import Pool

from .comparison import examine
from .results import Outcome, Result

TIMEOUT_SECONDS = 900


def _on_ranks(pool, name, finds_plan):
    try:
        results = pool.run(examine, name, True, finds_plan)
    except pytest.fail.Exception as failure:
        return Result(name, Outcome.CRASH, str(failure))
    worst = max(results, key=lambda each: list(Outcome).index(each.outcome))
    if worst.outcome in (Outcome.ERROR, Outcome.CRASH, Outcome.WRONG):
        pool.stop(kill=True)  # The ranks may be out of step.
    return worst


def run(names, finds_plans=False):
    """Yields the `Result` of each architecture."""
    with Pool(2, timeout=TIMEOUT_SECONDS) as pool:
        for name in names:
            yield _on_ranks(pool, name, finds_plans)
