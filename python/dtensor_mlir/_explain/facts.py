"""Runs `dtensor-compile --explain` on graphs, and collects its remarks as `Facts`."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._core.child import run_compiler
from .._core.layouts import Layout, Mesh, Place
from .._plans.matching import join
from .._runtime import native
from .records import (
    Alternative,
    Collective,
    EagerModule,
    Estimate,
    Launch,
    Link,
    Memory,
    PlacedTensor,
)

_Args = list[tuple[str, str]]
_MEMORY_PARTS = "Parameters", "Kept", "Inputs", "Results", "Saved", "Gradients", "Workspace"


class Graph(NamedTuple):
    """The text or file of one program's graph, and its flags for `dtensor-compile`."""

    source: str | Path
    flags: tuple[str, ...]
    # The path, in the whole model, of the module that the graph was traced from.
    module: str = ""
    # "forward" or "backward" if the graph does not say which, as with those from torch.compile.
    phase: str = ""
    # The axes of each group that was denied peer memory when the program was started, and why.
    without_peers: frozenset[tuple[tuple[str, ...], str]] = frozenset()

    @property
    def target(self) -> str:
        return "gpu" if "--target=gpu" in self.flags else "cpu"

    def transport(self, axes: Iterable[str], is_in_exchange: bool) -> str:
        """What carries a collective over `axes`."""
        if self.target == "cpu":
            return "host"
        return "peer" if is_in_exchange and tuple(axes) not in dict(self.without_peers) else "nccl"

    def with_both_halves(self) -> "Graph":
        """Drops `--entry`, so that both the forward and the backward are explained."""
        return self._replace(flags=tuple(f for f in self.flags if not f.startswith("--entry=")))


def _parse_layout(text: str) -> Layout:
    def place(kind: str, inside: str) -> Place:
        if kind != "shard":
            return Place(kind, reduction=inside or "sum")
        dim, *options = inside.split(", ")
        given = dict(option.split(" = ") for option in options)
        defaults = ("outer", 1), ("unit", 1), ("order", 0)
        outer, unit, order = (int(given.get(name, default)) for name, default in defaults)
        return Place(kind, int(dim), outer, unit, order)

    return tuple(place(*found) for found in re.findall(r"(\w+)(?:\(([^)]*)\))?", text))


@dataclass
class Facts:
    """What the compiler reported on one or more programs."""

    meshes: list[Mesh] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    programs: int = 0
    # The typical value of each symbolic size. All shapes and bytes are computed for these values.
    sizes: dict[str, int] = field(default_factory=dict)
    tensors: list[PlacedTensor] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    # One entry for each of `collectives`.
    next_best: list[Alternative | None] = field(default_factory=list)
    # How many collectives there would be with every optimization disabled.
    unoptimized: int = 0
    launches: list[Launch] = field(default_factory=list)
    # One for each GPU program, and whether any is for other speeds than an H100's.
    estimates: list[Estimate] = field(default_factory=list)
    has_given_speeds: bool = False
    # Those of the axes that have several ranks.
    links: list[Link] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    # Each is an op's name, its module's path and its source position.
    fallbacks: list[tuple[str, str, str]] = field(default_factory=list)
    eager_modules: list[EagerModule] = field(default_factory=list)
    # Each is a source position and a message.
    warnings: list[tuple[str, str]] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)

    @staticmethod
    def of(graphs: Iterable[Graph]) -> "Facts":
        # The layers of a model often have identical graphs, which are explained only once.
        @functools.cache
        def remarks(source: str | Path, flags: tuple[str, ...]) -> bytes:
            tool = native.find("bin/dtensor-compile")
            return run_compiler(tool, source, ["--explain", *flags], lambda: None)

        facts = Facts()
        for graph in graphs:
            facts._read(graph, remarks(graph.source, graph.flags))
        return facts

    def _read(self, graph: Graph, log: bytes) -> None:
        remarks = list(map(json.loads, log.splitlines()))
        axes = [dict(remark["args"]) for remark in remarks if remark["name"] == "axis"]
        ranks = {axis["Name"]: int(axis["Ranks"]) for axis in axes}
        mesh = Mesh(tuple(ranks), tuple(ranks.values()))
        if mesh not in self.meshes:
            self.meshes.append(mesh)
        if graph.target not in self.targets:
            self.targets.append(graph.target)
        self.programs += 1
        for group, reason in sorted(graph.without_peers):
            message = f"collectives over {', '.join(group)} use NCCL and not peer memory: {reason}"
            if ("", message) not in self.notes:
                self.notes.append(("", message))
        for remark in remarks:
            self._add(graph, mesh, remark["name"], remark["source"], remark["args"])

    def _add(self, graph: Graph, mesh: Mesh, name: str, source: str, args: _Args) -> None:
        said = dict(args)
        module = join(graph.module, said.get("Module", ""))
        phase = graph.phase or said.get("Phase", "")
        match name:
            case "axis":
                figures = float(said["Latency"]), float(said["Bandwidth"])
                link = Link(said["Name"], said["Link"], *figures, said["Assumed"] == "true")
                if said["Ranks"] != "1" and link not in self.links:
                    self.links.append(link)
            case "size":
                self.sizes[said["Name"]] = int(said["Typical"])
            case "layout":
                shape = tuple(map(int, filter(None, said["Shape"].split("x"))))
                details = shape, said["Element"], _parse_layout(said["Layout"]), mesh
                self.tensors.append(PlacedTensor(module, said["Role"], said["Name"], *details))
            case "collective":
                axes = [value for key, value in args if key == "Axis"]
                where = module, source, said["Reason"], phase
                what = said["Kind"], axes, int(said["Bytes"])
                dtype = "bool" if said["Element"] == "i1" else said["Element"]
                transport = graph.transport(axes, said["OverPeers"] == "true")
                self.collectives.append(Collective(*what, *where, dtype, transport))
                self.next_best.append(_alternative(said))
            case "launch":
                work = int(said["Bytes"]), int(said["Flops"]), float(said["Seconds"])
                self.launches.append(
                    Launch(said["Name"], said["Kind"], module, source, phase, *work)
                )
            case "estimate":
                times = (float(said[key]) for key in ("Seconds", "Communication", "Exposed"))
                self.estimates.append(Estimate(*times))
                self.has_given_speeds |= said["GivenSpeeds"] == "true"
            case "unoptimized":
                self.unoptimized += int(said["Collectives"])
            case "memory":
                parts = {part.lower(): int(said[part]) for part in _MEMORY_PARTS}
                self.memory.append(Memory(module, phase, parts))
            case "fallback":
                self.fallbacks.append((said["Op"], module, source))
            case "warning":
                self.warnings.append((source, said["Message"]))
            case "note":
                self.notes.append((source, said["Message"]))

    @property
    def peak_bytes(self) -> int:
        return max((each.bytes for each in self.memory), default=0)

    @property
    def estimate(self) -> Estimate | None:
        """The programs run one after another, so their times add up."""
        columns = zip(*map(astuple, self.estimates), strict=True)
        return Estimate(*map(sum, columns)) if self.estimates else None


def _alternative(said: dict[str, str]) -> Alternative | None:
    if "NextBest" not in said:
        return None
    return Alternative(said["NextBest"], float(said["NextBestSeconds"]), float(said["Seconds"]))
