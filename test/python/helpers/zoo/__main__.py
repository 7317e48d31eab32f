"""Runs the architectures that have no result in a folder yet."""

import argparse
import fnmatch
from pathlib import Path

from . import table
from .architectures import NAMES
from .comparison import examine
from .results import Outcome, Result
from .runner import run


def main():
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds a file for each result")
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'causal/qwen*'")
    parser.add_argument(
        "--again", nargs="+", default=[], choices=list(Outcome), help="outcomes to run again"
    )
    parser.add_argument("--one-device", action="store_true", help="only check configs and inputs")
    parser.add_argument("--auto", action="store_true", help="let the compiler find each plan")
    parser.add_argument("--write-docs", action="store_true", help="only write the docs' table")
    options = parser.parse_args()
    if options.write_docs:
        table.write([Result.load(options.folder, name) or Result(name) for name in NAMES])
        return

    def is_due(name):
        earlier = Result.load(options.folder, name)
        if earlier is None or earlier.outcome in options.again:
            return True
        return earlier.outcome is Outcome.RUNS and not options.one_device

    chosen = (name for each in options.patterns for name in fnmatch.filter(NAMES, each))
    names = filter(is_due, dict.fromkeys(chosen))
    alone = (examine(name, False) for name in names)
    for result in alone if options.one_device else run(names, options.auto):
        result.save(options.folder)
        print(result, flush=True)


if __name__ == "__main__":
    main()
