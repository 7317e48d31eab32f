"""Ranks whose processes are set up in ways that the runtime must bear."""

import contextlib
import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from harness import results_of
from torch.testing import assert_close
from workload import planned


def run_as_a_daemon():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.closerange(0, 3)
    (model, reference), x = planned(), torch.ones(8)
    model(x)
    for number in (1, 2):
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.write(number, b"a line of a log")
    assert_close(model(x), reference(x))


def test_a_daemon_with_no_streams_that_ignores_its_children():
    results_of(run_as_a_daemon)


def run_under_a_profiler():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    model, reference = planned()
    for x in torch.randn(10, 8):
        time.sleep(0.01 * dist.get_rank())
        assert_close(model(x), reference(x))
    signal.setitimer(signal.ITIMER_REAL, 0)


def test_a_stream_of_signals_does_no_harm():
    results_of(run_under_a_profiler)


def run_out_of_descriptors():
    (model, reference), x = planned(), torch.ones(8)
    with contextlib.ExitStack() as undo:
        if dist.get_rank() == 1:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with pytest.raises((RuntimeError, OSError), match="Too many open files"):
            model(x)
    assert_close(model(x), reference(x))


def test_a_rank_that_has_no_descriptors_left_fails_all_and_they_can_go_on():
    results_of(run_out_of_descriptors)
