#!/usr/bin/env python3
"""Checks the bundle's programs on this machine's GPUs, and writes results.json.

It needs a driver, the libraries of CUDA 13 and NCCL 2.28, and Python 3.11. With a torch it also
times programs against eager PyTorch. Ranks are child processes, so a crash or a hang fails one
case and the others still run.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from reporting import FOLDER, Job, Record, load_cases

# How long a case may go without reporting. Importing torch from a cold disk is slow.
PATIENCE_SECONDS = 75
# How long the other ranks get to say what they saw, once one has failed.
GRACE_SECONDS = 2
NCCL, STAGED, SHARED = "NCCL", "staged through the host", "NCCL on a shared GPU (experimental)"


class Batch(NamedTuple):
    """Cases that the same processes run in turn."""

    is_experiment: bool
    in_torch: bool
    ranks: int
    transport: str


def library_path(first: list[Path]) -> dict[str, str]:
    """The user's choice, or else NVIDIA's wheels if this Python has them."""
    folders = [*map(str, first)]
    if chosen := os.environ.get("DTENSOR_CUDA_LIBRARY_PATH"):
        folders.append(chosen)
    elif wheels := importlib.util.find_spec("nvidia"):
        roots = wheels.submodule_search_locations or []
        paths = (Path(root, part, "lib") for root in roots for part in ("cu13", "nccl"))
        folders += [str(path) for path in paths if path.is_dir()]
    return {"DTENSOR_CUDA_LIBRARY_PATH": ":".join(folders)}


def why_no_torch() -> str | None:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "this Python has no torch"
    if not importlib.util.find_spec("numpy"):
        return "this Python has no numpy, which torch needs to borrow device memory"
    is_new = tuple(map(int, version.split(".")[:2])) >= (2, 11)
    return None if is_new else f"torch {version} is older than 2.11"


def describe_endings(codes: list[int | None], reports: list[Path]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, (code, report) in enumerate(zip(codes, reports, strict=True)):
        log = Path(f"{report}.log").read_text(errors="replace")[-3000:]
        how = "were stopped" if code is None else f"ended with status {code}"
        ranks.setdefault(f"{how}:\n{log}", []).append(rank)
    return "\n".join(f"ranks {which} {ending}" for ending, which in ranks.items())


class Checker:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.deadline = options, time.monotonic() + 60 * options.minutes
        self.results: Record = {"python": sys.version, "machine": None, "checks": []}

    def add(self, record: Record) -> None:
        """`record` has a "problem" if it failed, or says why it was "skipped"."""
        self.results["checks"].append(record)
        self.options.output.write_text(json.dumps(self.results, indent=1))
        word = "FAILED" if "problem" in record else "skipped" if "skipped" in record else "ok"
        details = (
            f"{key} {value:.3g}" if isinstance(value, float | int) else str(value)
            for key, value in record.items()
        )
        print(f"{word:8}", ", ".join(details), flush=True)

    def describe_machine(self) -> int:
        """Gives the number of GPUs."""
        command = [sys.executable, "-S", str(FOLDER / "plain_rank.py"), "--describe"]
        try:
            found = subprocess.run(
                command,
                env=os.environ | library_path([]),
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
                check=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            self.add({"check": "find a GPU", "problem": str(error.stderr or error).strip()})
            return 0
        self.results["machine"] = json.loads(found.stdout.splitlines()[-1])
        print(self.results["machine"], flush=True)
        return len(self.results["machine"]["gpus"])

    def start(self, batch: Batch, job: Job) -> "subprocess.Popen[bytes]":
        environment = {"NCCL_DEBUG": "WARN", **os.environ}
        environment |= library_path([FOLDER / "lib/staged"] * job.is_staged)
        if batch.transport == SHARED:
            environment |= {"NCCL_HOSTID": f"rank{job.rank}", "NCCL_SOCKET_IFNAME": "lo"}
        plain = ["-S", str(FOLDER / "plain_rank.py")]
        script = [str(self.options.torch_rank)] if batch.in_torch else plain
        with open(f"{job.report}.log", "w") as log:
            command = [sys.executable, "-X", "faulthandler", *script, json.dumps(job._asdict())]
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def wait(self, processes: "list[subprocess.Popen[bytes]]", reports: list[Path]) -> None:
        written, limit = -1, 0.0
        while None in (codes := [process.poll() for process in processes]):
            now = time.monotonic()
            if any(codes):
                limit = min(limit, now + GRACE_SECONDS)
            elif written != (written := sum(report.stat().st_size for report in reports)):
                limit = now + PATIENCE_SECONDS
            if now > min(limit, self.deadline):
                break
            time.sleep(0.02)

    def run(self, batch: Batch, names: list[str], gpus: int, folder: str) -> list[str]:
        """Gives the cases that a failure has kept from running."""
        world_id, is_staged = uuid.uuid4().hex, batch.transport == STAGED
        reports = [Path(folder, f"{world_id}-{rank}") for rank in range(batch.ranks)]
        processes = []
        try:
            for rank, report in enumerate(reports):
                report.touch()
                job = Job(world_id, rank, rank % gpus, is_staged, names, str(report))
                processes.append(self.start(batch, job))
            self.wait(processes, reports)
            codes = [process.poll() for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.wait()

        # A rank may have been stopped in mid-line.
        lines = [list(map(json.loads, each.read_text().split("\n")[:-1])) for each in reports]
        for index, name in enumerate(names):
            records = [[r for r in of_rank if r["case"] == name] for of_rank in lines]
            common = {"case": name, "transport": batch.transport}
            for same in zip(*records, strict=False):
                problems = [
                    f"rank {i}: {r['problem']}" for i, r in enumerate(same) if "problem" in r
                ]
                if "check" in same[0]:
                    self.add(
                        common | same[0] | ({"problem": "\n".join(problems)} if problems else {})
                    )
            if not all(each and "is_done" in each[-1] for each in records):
                self.add(common | {"check": "finish", "problem": describe_endings(codes, reports)})
                return names[index + 1 :]
        return []

    def plan(self, cases: dict[str, Record], gpus: int) -> dict[Batch, list[str]]:
        batches: dict[Batch, list[str]] = {}
        for name, case in cases.items():
            ranks, in_torch = case["ranks"], case["in_torch"]
            if in_torch and (reason := why_no_torch()):
                self.add({"case": name, "skipped": reason})
                continue
            batch = Batch(False, in_torch, ranks, NCCL if ranks <= gpus else STAGED)
            batches.setdefault(batch, []).append(name)
            if (ranks, gpus, in_torch) == (2, 1, False):
                batches.setdefault(Batch(True, False, 2, SHARED), []).append(name)
        return dict(sorted(batches.items()))

    def check(self, cases: dict[str, Record]) -> int:
        gpus = self.describe_machine()
        for batch, names in self.plan(cases, gpus).items() if gpus else ():
            while names and time.monotonic() < self.deadline:
                with tempfile.TemporaryDirectory() as folder:
                    names = self.run(batch, names, gpus, folder)
                if batch.is_experiment:
                    names = []
            for name in names:
                self.add({"case": name, "transport": batch.transport, "problem": "out of time"})
        counted = [r for r in self.results["checks"] if r.get("transport") != SHARED]
        failed = sum("problem" in record for record in counted)
        passed = sum("problem" not in record and "skipped" not in record for record in counted)
        self.results |= {"passed": passed, "failed": failed}
        self.options.output.write_text(json.dumps(self.results, indent=1))
        print(f"{passed} passed and {failed} failed; see {self.options.output}")
        return int(failed > 0 or passed == 0)


def main() -> int:
    cases = load_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases), metavar="NAME")
    parser.add_argument("--output", type=Path, default=Path("results.json"))
    parser.add_argument("--minutes", type=float, default=9, help="when to stop (default: 9)")
    parser.add_argument(
        "--torch-rank", default=FOLDER / "torch_rank.py", help="a script that wraps torch_rank.py"
    )
    options = parser.parse_args()
    return Checker(options).check({name: cases[name] for name in options.cases})


if __name__ == "__main__":
    sys.exit(main())
