"""The compiler's estimates of plans, by which it searches."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from dtensor_mlir._runtime.native import find


class Cost(NamedTuple):
    seconds: float
    bytes: int


def estimates(graphs: Sequence[object], *passes: str, target: str = "gpu") -> list[Cost]:
    """The cost of each graph's plan after `passes`, all from one process."""
    command = [str(find("bin/dtensor-opt")), "--split-input-file", "--mlir-disable-threading"]
    command += [f"--dtensor-set-costs=gpu={int(target == 'gpu')}", *passes]
    command += ["--dtensor-estimate-plan", "--mlir-print-op-on-diagnostic=false", "-o", os.devnull]
    text = "\n// -----\n".join(map(str, graphs))
    run = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    found = re.findall(r"remark: an estimated (\S+) s a step, and (\d+) bytes", run.stderr)
    if run.returncode or len(found) != len(graphs):
        raise RuntimeError(run.stderr[-2000:])
    return [Cost(float(seconds), int(size)) for seconds, size in found]
