"""What the backend made of some code, found by watching it run."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec

from ..errors import Error
from ..report import Report

_P = ParamSpec("_P")

# For each `explain` that is running, in any thread, since a backward may have its own.
_watchers: list[list[Report]] = []


def record(manifest: dict[str, Any], phase: str, is_new: bool) -> None:
    for seen in _watchers:
        report = Report.of(manifest, int(is_new))
        collectives = [dataclasses.replace(each, phase=phase) for each in report.collectives]
        seen.append(dataclasses.replace(report, collectives=collectives))


def explain(step: Callable[_P, Any], /, *args: _P.args, **kwargs: _P.kwargs) -> Report:
    """Calls `step`, and reports on the backend's programs that ran in it, backwards too.

    `compilations` counts the programs that this call had to compile.
    """
    seen: list[Report] = []
    _watchers.append(seen)
    try:
        step(*args, **kwargs)
    finally:
        _watchers[:] = [each for each in _watchers if each is not seen]
    if not seen:
        raise Error('this call ran nothing from torch.compile(..., backend="dtensor_mlir")')
    return Report(
        [collective for report in seen for collective in report.collectives],
        list(dict.fromkeys(name for report in seen for name in report.fallbacks)),
        [warning for report in seen for warning in report.warnings],
        sum(report.compilations for report in seen),
    )
