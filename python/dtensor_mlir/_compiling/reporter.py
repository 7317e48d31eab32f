"""Keeps the report on one function's compilations, and passes on the compiler's warnings."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

from ..errors import PlanWarning, user_source
from ..report import Report

Manifest = dict[str, Any]


def warn(message: str, source: str = "", shown: dict[Any, Any] | None = None) -> None:
    """Warns at `source`, which is "file:line:column", or by default at the user's call.

    In `shown`, Python's filters remember which warnings they need not show again.
    """
    file, line, _ = source.rsplit(":", 2) if source else user_source()
    warnings.warn_explicit(message, PlanWarning, file, int(line), registry=shown)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start


class Reporter:
    def __init__(self) -> None:
        self.tracing, self.compiling = Stopwatch(), Stopwatch()
        self.report: Report | None = None
        self._compilations = 0

    def _publish(self, manifest: Manifest, new_warnings: list[dict[str, str]]) -> None:
        seconds = self.tracing.seconds, self.compiling.seconds
        self.report = Report.of(manifest, self._compilations, *seconds)
        for warning in new_warnings:
            warn(warning["message"], warning["source"])

    def add_forward(self, manifest: Manifest) -> None:
        self._compilations += 1
        self._publish(manifest, manifest["warnings"])

    def add_backward(self, forward: Manifest, backward: Manifest, seconds: float) -> None:
        self.compiling.seconds += seconds
        new = [warning for warning in backward["warnings"] if warning not in forward["warnings"]]
        both = {key: forward[key] + backward[key] for key in ("collectives", "fallbacks")}
        without_peers = forward["graph"].without_peers | backward["graph"].without_peers
        graph = backward["graph"].with_both_halves()._replace(without_peers=without_peers)
        self._publish({**both, "warnings": forward["warnings"] + new, "graph": graph}, new)
