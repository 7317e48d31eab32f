"""Runs the Python tests with every tensor and mesh on "cuda", the most telling first.

Other arguments go to pytest, as in `-k attention`. See docs/internals/gpu-testing.md.
"""

import argparse
import collections
import faulthandler
import os
import re
import signal
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
# A first pass takes so many of each test's parameters, and a second pass the rest.
FIRST_PARAMETERS = 3
# For the report on the tests so far, once the time is up.
GRACE_SECONDS = 20

# The markers of the tests that run first, in this order. Unmarked tests come last.
EARLY = "also_on_double", "gpu_first"
LEFT_OUT = "cpu_only", "no_gpu"
# A module that is left out as a whole is not imported, since it may need what the machine lacks.
LEFT_OUT_MODULE = re.compile(rf"^pytestmark = .*\bmark\.({'|'.join(LEFT_OUT)})\b", re.MULTILINE)

# What a GPU machine or the bundle may lack. A test that needs it is skipped, with that reason.
ABSENT = re.compile(
    r"No module named '(transformers|torchtitan|spmd_types|safetensors|accelerate|peft|ml_dtypes)'"
    r"|(bin/dtensor-(opt|run)|lib/libCudaDouble\.so) is missing"
)


class Suite:
    """A plugin for pytest."""

    def __init__(self):
        self.outcomes = collections.Counter()
        self.selected, self.current, self.is_out_of_time = 0, "collecting", False

    def pytest_ignore_collect(self, collection_path):
        if collection_path.match("test_*.py") and LEFT_OUT_MODULE.search(
            collection_path.read_text()
        ):
            return True
        return None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        seen = collections.Counter()

        def place(test):
            seen[test.function] += 1
            is_late = [not test.get_closest_marker(name) for name in EARLY]
            return seen[test.function] > FIRST_PARAMETERS, is_late

        kept = [test for test in items if not any(map(test.get_closest_marker, LEFT_OUT))]
        items[:] = sorted(kept, key=place)
        self.selected = len(items)

    def _skip_if_absent(self, report, path):
        if report.failed and (absent := ABSENT.search(report.longreprtext)):
            report.outcome, report.longrepr = "skipped", (str(path), 0, absent[0])
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = self._skip_if_absent((yield), collector.path)
        self.outcomes["failed"] += report.failed
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = self._skip_if_absent((yield), item.path)
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
        return report

    def pytest_runtest_logstart(self, nodeid):
        self.current = nodeid

    def stop_after(self, seconds):
        def stop(*_):
            self.is_out_of_time = True
            raise KeyboardInterrupt(f"the time is up, in {self.current}")

        signal.signal(signal.SIGALRM, stop)
        signal.alarm(seconds)
        # A call that never returns to Python does not see the signal.
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=os.dup(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=int, help="stop after this long")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    options, others = parser.parse_known_args()
    if options.seconds is not None and options.seconds < 1:
        parser.error("--seconds must be at least 1")

    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"error: these tests need a GPU, and PyTorch {torch.__version__} finds none")
    os.environ.update(DTENSOR_TEST_DEVICE=options.device, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    suite = Suite()
    if options.seconds:
        suite.stop_after(options.seconds)
    flags = ["-v", "-rfEs", "--tb=short", "--continue-on-collection-errors", "--double=none"]
    flags += ["-p", "no:faulthandler", "-p", "no:cacheprovider"]
    status = pytest.main([str(HERE), *flags, *others], plugins=[suite])
    signal.alarm(0)

    where = torch.cuda.get_device_name() if options.device == "cuda" else "NO GPU, as a rehearsal"
    passed, failed = suite.outcomes["passed"], suite.outcomes["failed"]
    print(f"On {where}: {passed} passed and {failed} failed, of {suite.selected} tests")
    return int(failed > 0 or passed == 0) if suite.is_out_of_time else status


if __name__ == "__main__":
    sys.exit(main())
