"""`Report`, the result of `dtm.explain`."""

import dataclasses
import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ._explain import table
from ._explain.facts import Facts, Graph
from ._explain.records import (
    Alternative,
    Collective,
    EagerModule,
    Estimate,
    Launch,
    Memory,
    PlacedTensor,
)
from ._plans.matching import join
from .errors import Error

__all__ = ["Collective", "EagerModule", "Estimate", "Launch", "Report"]


def _located(source: str, message: str) -> str:
    return f"{source}: {message}" if source else message


@dataclass(frozen=True)
class Report:
    """What the compiler did with a model: its collectives, layouts, GPU launches and memory.

    `dtm.explain` returns one. It describes the last compilation, and includes the backward once
    that has run. Reading the attributes is free. The first use of a property, `text` or `html` runs
    the compiler's passes again. That involves no other rank, so one rank can do it alone.

    Attributes:
        collectives: the `Collective`s of one call, in the order in which they start.
        fallbacks: the names of the ops that run through PyTorch.
        warnings: the compiler's warnings, each prefixed with its source position.
        compilations: how many times the model has been compiled.
        tracing_seconds: the time that all compilations spent tracing Python code.
        compiling_seconds: the time that they spent compiling and loading programs, including
            backward programs.
        eager_modules: an `EagerModule` for each module whose own code could not be compiled.

    Example::

        >>> model(x)
        >>> report = dtm.explain(model)
        >>> [(each.kind, each.module) for each in report.collectives]
        [('all_reduce', 'down')]
        >>> print(report)
    """

    collectives: list[Collective]
    fallbacks: list[str]
    warnings: list[str]
    compilations: int
    tracing_seconds: float
    compiling_seconds: float
    eager_modules: list[EagerModule] = field(default_factory=list)
    _graphs: Sequence[Graph] = field(default=(), repr=False, compare=False)

    @functools.cached_property
    def _facts(self) -> Facts:
        return dataclasses.replace(Facts.of(self._graphs), eager_modules=self.eager_modules)

    @property
    def next_best(self) -> list[Alternative | None]:
        """For each of `collectives`, the best rejected choice, or None if there was none."""
        return self._facts.next_best

    @property
    def unoptimized_collectives(self) -> int:
        """How many collectives there would be with every optimization disabled."""
        return self._facts.unoptimized

    @property
    def tensors(self) -> list[PlacedTensor]:
        """The modules' inputs, parameters and results, with their layouts."""
        return self._facts.tensors

    @property
    def launches(self) -> list[Launch]:
        """The GPU launches of one call whose buffers are aligned, in order. Empty for a CPU."""
        return self._facts.launches

    @property
    def estimate(self) -> Estimate | None:
        """The time of one call on a GPU, and how much communication is exposed. None for a CPU."""
        return self._facts.estimate

    @property
    def memory(self) -> list[Memory]:
        """The peak memory per rank of each forward and backward program."""
        return self._facts.memory

    @property
    def peak_bytes(self) -> int:
        """The highest peak in `memory`, in bytes."""
        return self._facts.peak_bytes

    def text(self, *sections: str) -> str:
        """Formats the report as plain text.

        Args:
            *sections: any of "summary", "modules", "collectives", "launches", "memory" and
                "messages". Default: all of them, as `str(report)` gives.

        Returns:
            The sections in the order given, without those that are empty.

        Example::

            >>> print(report.text("summary", "collectives"))
        """
        return table.render(self._facts, sections)

    def __str__(self) -> str:
        return self.text()

    def html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as a self-contained HTML page, with a picture of each sharded layout.

        Args:
            path: the file to write.

        Example::

            >>> report.html("plan.html")
        """
        from ._explain import page  # Imported late, as nothing else needs Jinja.

        text = page.render(self._facts)
        try:
            Path(path).write_text(text, encoding="utf-8")
        except OSError as error:
            raise Error(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None

    @staticmethod
    def of(
        manifest: dict[str, Any], compilations: int, tracing: float, compiling: float
    ) -> "Report":
        """Returns the report on the compiled program that has `manifest`."""
        names = [field.name for field in fields(Collective) if field.name != "transport"]

        def collective(record: dict[str, Any]) -> Collective:
            transport = manifest["graph"].transport(record["axes"], "peer_limit" in record)
            return Collective(**{name: record[name] for name in names}, transport=transport)

        return Report(
            list(map(collective, manifest["collectives"])),
            list(dict.fromkeys(manifest["fallbacks"])),
            [_located(each["source"], each["message"]) for each in manifest["warnings"]],
            compilations,
            tracing,
            compiling,
            [],
            [manifest["graph"]],
        )

    @staticmethod
    def of_graph(source: str | Path, target: str, disabled: str) -> "Report":
        """Returns the report on a graph's text or file. No code is generated for it."""
        if target not in ("cpu", "gpu"):
            raise Error(f"the target is 'cpu' or 'gpu', not {target!r}")
        flags = [f"--target={target}"]
        if disabled:
            flags.append(f"--disable={disabled}")
        graph = Graph(source, tuple(flags))
        start = time.perf_counter()
        facts = Facts.of([graph])
        fallbacks = list(dict.fromkeys(op for op, _, _ in facts.fallbacks))
        warnings = [_located(*each) for each in facts.warnings]
        seconds = time.perf_counter() - start
        report = Report(facts.collectives, fallbacks, warnings, 0, 0.0, seconds, [], [graph])
        vars(report)["_facts"] = facts
        return report

    @staticmethod
    def joined(
        reports: Sequence["Report"], compilations: int, eager: Sequence[EagerModule] = ()
    ) -> "Report":
        """Combines the reports on programs that run one after another, amid `eager` code."""
        return Report(
            [collective for report in reports for collective in report.collectives],
            list(dict.fromkeys(name for report in reports for name in report.fallbacks)),
            [warning for report in reports for warning in report.warnings],
            compilations,
            sum(report.tracing_seconds for report in reports),
            sum(report.compiling_seconds for report in reports),
            [*eager, *(each for report in reports for each in report.eager_modules)],
            [graph for report in reports for graph in report._graphs],
        )

    def below(self, path: str) -> "Report":
        """Returns this report with `path` prefixed to the path of each module."""
        collectives = [
            dataclasses.replace(each, module=join(path, each.module)) for each in self.collectives
        ]
        eager = [
            dataclasses.replace(each, module=join(path, each.module)) for each in self.eager_modules
        ]
        graphs = [each._replace(module=join(path, each.module)) for each in self._graphs]
        return dataclasses.replace(
            self, collectives=collectives, eager_modules=eager, _graphs=graphs
        )

    def in_phase(self, phase: str) -> "Report":
        """Returns this report with everything in `phase`, which is "forward" or "backward"."""
        collectives = [dataclasses.replace(each, phase=phase) for each in self.collectives]
        graphs = [each._replace(phase=phase) for each in self._graphs]
        return dataclasses.replace(self, collectives=collectives, _graphs=graphs)
