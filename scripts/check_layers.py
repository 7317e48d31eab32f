"""Checks that the C++ sources include only from lower layers, and form no cycle.

A header and the source of the same name count as one component. grimp does the checking, as it does
for the Python package under import-linter.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import grimp

ROOT = Path(__file__).resolve().parent.parent
HEADERS, SOURCES = Path("include/dtensor"), Path("lib")
TRANSFORMS = "Dialect/DTensor/Transforms"

# For each folder, its layers from the highest down. Those on one line may not include each other.
LAYERS = {
    "": [
        "InitAll",
        "Pipelines",
        "Explain Conversion",
        "Dialect/DTensor/Import Dialect/DTensor/Transforms Dialect/Collective/Transforms"
        " Dialect/Compute/Transforms Dialect/Flow/Transforms Dialect/Kernel/Transforms",
        "Dialect/Utils",
        "Analysis",
        "Dialect/Collective/IR Dialect/Compute/IR Dialect/Flow/IR Dialect/Kernel/IR"
        " Dialect/Program/IR",
        "Dialect/DTensor/IR",
        "Sharding",
        "Support",
    ],
    TRANSFORMS: ["Partition AutoPlan", "Optimize Autodiff", "Propagation", "Plan Rules", "Graph"],
    "Conversion": ["CPU GPU", "Outline", "Program", "Codegen"],
    "Runtime": ["Runtime", "CPU CUDA", "Core", "Transport", "Support"],
}
# The compiler and the runtime share only the C headers and these header-only helpers.
SHARED = "CInterface", "Support"


def component_of(file: Path) -> str:
    if file.is_relative_to(HEADERS / "Runtime"):
        return f"CInterface/{file.stem}"
    return str(
        file.relative_to(HEADERS if file.is_relative_to(HEADERS) else SOURCES).with_suffix("")
    )


def includes(root: Path) -> Iterator[tuple[str, str]]:
    """Each component, with each of our own that it includes."""
    for path in sorted([*(root / HEADERS).rglob("*"), *(root / SOURCES).rglob("*")]):
        if path.suffix not in (".h", ".cpp", ".cu", ".cuh"):
            continue
        file = path.relative_to(root)
        for name in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE):
            for folder in (*file.parents, HEADERS.parent, SOURCES / "Runtime"):
                if (included := (root / folder / name).resolve()).is_file():
                    yield component_of(file), component_of(included.relative_to(root))
                    break


def dotted(*folders: str) -> str:
    return ".".join(["dtensor", *(name for folder in folders for name in Path(folder).parts)])


def violations(root: Path) -> Iterator[str]:
    edges = {edge for edge in includes(root) if edge[0] != edge[1]}
    graph, order = grimp.ImportGraph(), graphlib.TopologicalSorter[str]()
    for includer, included in sorted(edges):
        for component in (includer, included):
            for each in (component, *map(str, Path(component).parents)):
                graph.add_module(dotted(each))
        graph.add_import(importer=dotted(includer), imported=dotted(included))
        order.add(includer, included)
        sides = {each.startswith(("Runtime/", "Bindings/")) for each in (includer, included)}
        if len(sides) == 2 and Path(included).parts[0] not in SHARED:
            yield f"{includer} includes {included}, but the runtime and the compiler are apart"

    for folder, lines in LAYERS.items():
        layers = [[dotted(folder, name) for name in line.split()] for line in lines]
        for absent in sorted({name for layer in layers for name in layer} - graph.modules):
            yield f"the layer {absent} does not exist"
        for wrong in graph.find_illegal_dependencies_for_layers([grimp.Layer(*x) for x in layers]):
            for route in wrong.routes:
                chain = (
                    ", ".join(sorted(route.heads)),
                    *route.middle,
                    ", ".join(sorted(route.tails)),
                )
                yield f"{wrong.importer} may not include {wrong.imported}: {' -> '.join(chain)}"
    try:
        order.prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {' -> '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    sys.exit("\n".join(f"error: {each}" for each in violations(ROOT)) or None)
