"""Where `dtm.explain` says that the first calls' time went."""

import time

import torch

import dtensor_mlir as dtm
from dtensor_mlir._compiling.tracer import Tracer


def test_tracing_and_compiling_are_summed_apart(monkeypatch):
    pause, run = 0.05, Tracer.run
    monkeypatch.setattr(Tracer, "run", lambda tracer: (time.sleep(pause), run(tracer))[1])
    compiled, x = dtm.compile(lambda x: x.sin()), torch.ones(3, requires_grad=True)
    start, y = time.perf_counter(), compiled(x)
    elapsed, first = time.perf_counter() - start, dtm.explain(compiled)
    assert (
        pause <= first.tracing_seconds < first.tracing_seconds + first.compiling_seconds < elapsed
    )

    compiled(x)
    assert dtm.explain(compiled) == first

    y.sum().backward()
    with_backward = dtm.explain(compiled)
    assert with_backward.tracing_seconds == first.tracing_seconds
    assert with_backward.compiling_seconds > first.compiling_seconds

    compiled(x.detach())
    second = dtm.explain(compiled)
    assert second.tracing_seconds >= first.tracing_seconds + pause
    assert second.compiling_seconds > with_backward.compiling_seconds
