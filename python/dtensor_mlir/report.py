"""What the compiler made of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Collective:
    """One collective of each call.

    Attributes:
        kind: "all_reduce", "all_gather", "reduce_scatter", "all_to_all" or "permute".
        axes: the mesh axes of its group.
        bytes: the larger of what a rank sends and what it receives.
        module: the path of the module that it is in.
        source: "file:line:column".
        reason: why the data moves.
        phase: "forward" or "backward".
    """

    kind: str
    axes: list[str]
    bytes: int
    module: str
    source: str
    reason: str
    phase: str


@dataclass(frozen=True)
class Report:
    """Of the last compilation, and of its backward once that has run.

    Attributes:
        collectives: in the order in which they start.
        fallbacks: the names of the ops that run through PyTorch.
        warnings: the compiler's, each after its position.
        compilations: how many there have been.
        tracing_seconds: what all of them spent running Python code to make graphs.
        compiling_seconds: what all of them spent compiling and loading, backwards too.
    """

    collectives: list[Collective]
    fallbacks: list[str]
    warnings: list[str]
    compilations: int
    tracing_seconds: float
    compiling_seconds: float

    @staticmethod
    def of(
        manifest: dict[str, Any], compilations: int, tracing: float, compiling: float
    ) -> "Report":
        names = [field.name for field in fields(Collective)]
        return Report(
            [Collective(*(record[name] for name in names)) for record in manifest["collectives"]],
            list(dict.fromkeys(manifest["fallbacks"])),
            [f"{w['source']}: {w['message']}".removeprefix(": ") for w in manifest["warnings"]],
            compilations,
            tracing,
            compiling,
        )

    @staticmethod
    def joined(reports: Sequence["Report"], compilations: int) -> "Report":
        """Of programs that run one after another."""
        return Report(
            [collective for report in reports for collective in report.collectives],
            list(dict.fromkeys(name for report in reports for name in report.fallbacks)),
            [warning for report in reports for warning in report.warnings],
            compilations,
            sum(report.tracing_seconds for report in reports),
            sum(report.compiling_seconds for report in reports),
        )

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("phase", "collective", "axes", "bytes", "module", "reason")
        ] * bool(self.collectives)
        rows += [
            (c.phase, c.kind, ",".join(c.axes), f"{c.bytes:,}", c.module, c.reason)
            for c in self.collectives
        ]
        if all(c.phase == "forward" for c in self.collectives):
            rows = [row[1:] for row in rows]
        rows = [tuple(map(_printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines = lines or ["no collectives"]
        if self.fallbacks:
            lines.append(f"run through PyTorch: {', '.join(self.fallbacks)}")
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])
