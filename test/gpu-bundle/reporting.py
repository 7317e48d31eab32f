"""What check.py's two kinds of rank share: their job, their reports and the measure of error."""

import ctypes
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dtensor_mlir.execution import native

FOLDER = Path(__file__).resolve().parent
os.environ["DTENSOR_MLIR_BUILD"] = str(FOLDER)
# How many times the tolerance one element may be off.
OUTLIER = 10

Record = dict[str, Any]


def load_cases() -> dict[str, Record]:
    cases: dict[str, Record] = json.loads((FOLDER / "cases.json").read_text())
    return cases


class Job(NamedTuple):
    world_id: str
    rank: int
    gpu: int
    # Whether collectives go through the host, and cannot be captured.
    is_staged: bool
    cases: list[str]
    report: str


def verdict(errors: dict[str, tuple[float, float]], tolerance: float) -> Record:
    """Each tensor has the root mean square and the largest of |error| / (|expected| + rms)."""
    wrong = [
        f"'{name}' is off by {mean:.2g}, and up to {worst:.2g}"
        for name, (mean, worst) in errors.items()
        if not (mean <= tolerance and worst <= OUTLIER * tolerance)
    ]
    if wrong:
        return {"problem": f"{'; '.join(wrong)}; the tolerance is {tolerance}"}
    return {"error": max(mean for mean, _ in errors.values())}


def serve(check: Callable[[Job, ctypes.c_void_p, str, Record], Iterator[Record]]) -> None:
    """Reports each check of each case. An exception ends the rank, which may be out of step."""
    job, cases = Job(**json.loads(sys.argv[1])), load_cases()
    world = ctypes.c_void_p()
    with open(job.report, "a", buffering=1) as report:
        for name in job.cases:
            try:
                if not world:
                    place = job.world_id.encode(), cases[name]["ranks"], job.rank
                    native.check(native.runtime().dtensorWorldCreate(*place, 60, world))
                for record in check(job, world, name, cases[name]):
                    print(json.dumps({"case": name, **record}), file=report)
            except Exception:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
            print(json.dumps({"case": name, "is_done": True}), file=report)
    # Tearing down cannot change a result, and might take what time is left.
    os._exit(0)
