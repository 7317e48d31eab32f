"""Changes bytes of stored graphs. The tools must give an error or a valid result for each."""

import argparse
import collections
import os
import random
import resource
import subprocess
import sys
from pathlib import Path

TOOLS = ["dtensor-opt", "--dtensor-spmd"], ["dtensor-compile"]
MOST_SECONDS, MOST_BYTES = 30, 1 << 30


def damage(sample: bytes, chance: random.Random) -> bytes:
    data = bytearray(sample)
    for _ in range(chance.choice((1, 1, 2, 4))):
        at = chance.randrange(len(data))
        # A byte of 0 starts the widest varint.
        data[at] = chance.choice((data[at] ^ 1 << chance.randrange(8), chance.randrange(256), 0))
    return bytes(data)


def judge(command: list[str]) -> tuple[str, str]:
    """The outcome, and what the tool said."""
    environment = os.environ | {"DTENSOR_MLIR_REPRODUCERS": "none"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as tool:
        resource.prlimit(tool.pid, resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
        said = tool.stderr.read().decode(errors="replace")
        _, status, usage = os.wait4(tool.pid, 0)
        tool.returncode = os.waitstatus_to_exitcode(status)
    if usage.ru_maxrss * 1024 > MOST_BYTES:
        return "findings", f"it took {usage.ru_maxrss >> 10} MiB\n{said}"
    if tool.returncode == 0:
        return "accepted", said
    if tool.returncode == 1 and "error: " in said:
        return "stopped" if "MLIR's reader" in said else "refused", said
    return "findings", f"it ended with {tool.returncode}\n{said}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--findings", type=Path, default=Path("findings"))
    options = parser.parse_args()
    options.findings.mkdir(parents=True, exist_ok=True)
    tally: collections.Counter[str] = collections.Counter()
    for case in range(options.first, options.first + options.cases):
        chance = random.Random(f"{options.seed} {case}")
        file = options.findings / f"{case}.input"
        file.write_bytes(damage(chance.choice(options.samples).read_bytes(), chance))
        command = [*chance.choice(TOOLS), str(file), "-o", os.devnull]
        outcome, said = judge(command)
        tally[outcome] += 1
        if outcome == "findings":
            file.with_suffix(".log").write_text(said)
            print(f"{' '.join(command)}: {said.splitlines()[0]}", flush=True)
        else:
            file.unlink()
    counts = (f"{tally[each]} {each}" for each in ("refused", "stopped", "accepted", "findings"))
    print(f"{options.cases} cases: {', '.join(counts)}")
    return int(tally["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
