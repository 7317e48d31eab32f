"""Renders a report as plain text."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..errors import Error
from . import folding, wording
from .facts import Facts
from .records import PlacedTensor
from .wording import printable

# The text shows only the slowest launches. The page and `Report.launches` have all of them.
_MAX_LAUNCH_ROWS = 20
# Modules share a row only while their names fit in this many columns.
_MAX_SHARED_WIDTH = 48


def _width(text: str) -> int:
    """The columns that `text` takes in a terminal."""
    visible = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in visible)


def _aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Pads the cells into columns. Those whose indices are in `right` are aligned to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def pad(column: int, cell: str) -> str:
        padding = " " * (widths[column] - _width(cell))
        return padding + cell if column in right else cell + padding

    return ["  ".join(pad(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def _layouts_of(tensors: Sequence[PlacedTensor], role: str) -> str:
    """The layout that all tensors in `role` share, or else each unreplicated one by name."""
    layouts = [(each.name, wording.layout(each)) for each in tensors if each.role == role]
    if len(distinct := {layout for _, layout in layouts}) < 2:
        return "".join(distinct)
    return "; ".join(f"{name} {layout}" for name, layout in layouts if layout != "replicate")


def _modules(facts: Facts) -> list[str]:
    rows = [["module", "inputs", "parameters", "results"]]
    previous = None
    for depth, node in folding.tree(facts).walk():
        layouts = [_layouts_of(node.tensors, role) for role in ("input", "parameter", "result")]
        # Adjacent leaves with equal layouts share a row, as in "q_proj, k_proj, v_proj".
        leaf = None if node.children else (depth, layouts)
        shared = f"{rows[-1][0]}, {node.name}"
        if leaf and leaf == previous and _width(shared) <= _MAX_SHARED_WIDTH:
            rows[-1][0] = shared
        else:
            rows.append(["  " * depth + node.name if depth else "(root)", *layouts])
        previous = leaf
    return _aligned(rows)


def _collectives(facts: Facts) -> Iterator[str]:
    rows = folding.collectives(facts)
    if not rows:
        return
    cells = [["phase", "times", "collective", "axes", "via", "dtype", "bytes", "module", "source"]]
    for times, each, _ in rows:
        where = each.module or "(root)", wording.position(each.source)
        what = each.kind, ",".join(each.axes), each.transport, each.dtype, wording.size(each.bytes)
        cells.append([each.phase, str(times), *what, *where])
    if all(row.collective.phase == "forward" for row in rows):
        head, *lines = _aligned([row[1:] for row in cells], right=(0, 5))
    else:
        head, *lines = _aligned(cells, right=(1, 6))
    yield head
    indent = " " * (head.index("collective") + 2)
    for line, (_, each, next_best) in zip(lines, rows, strict=True):
        yield line
        if each.reason:
            yield printable(f"{indent}cause: {each.reason}")
        if next_best:
            yield printable(
                f"{indent}next best: {next_best.description}, {wording.cost(next_best)}"
            )


def _launches(facts: Facts) -> Iterator[str]:
    rows = folding.launches(facts)
    if not rows:
        return
    yield from filter(None, (wording.launches(facts), wording.overlap(facts)))
    cells = [["phase", "times", "launch", "bytes", "flops", "total", "module", "source"]]
    for row in rows[:_MAX_LAUNCH_ROWS]:
        each = row.launch
        work = wording.size(each.bytes), wording.flops(each.flops), wording.duration(row.seconds)
        where = each.module or "(root)", wording.position(each.source)
        cells.append([each.phase, str(row.times), each.name, *work, *where])
    yield from _aligned(cells, right=(1, 3, 4, 5))
    if rest := rows[_MAX_LAUNCH_ROWS:]:
        times, seconds = sum(row.times for row in rest), sum(row.seconds for row in rest)
        yield f"and {times:,} more, {wording.duration(seconds)} in total"


def _memory(facts: Facts) -> list[str]:
    peaks = folding.memory(facts)
    parts = [part for part in peaks[0].parts if any(each.parts[part] for each in peaks)]
    rows = [["memory per rank", "peak", *parts]]
    for each in peaks:
        sizes = map(wording.size, [each.bytes, *(each.parts[part] for part in parts)])
        rows.append([f"{each.module} {each.phase}".lstrip(), *sizes])
    return _aligned(rows, right=range(1, len(rows[0])))


def _messages(facts: Facts) -> Iterator[str]:
    for kind, found in [
        ("eager", folding.eager_modules(facts)),
        ("warning", folding.messages(facts.warnings)),
        ("fallback", folding.fallbacks(facts)),
        ("note", folding.messages(facts.notes)),
    ]:
        for source, message in found:
            first, *notes = message.split("\nnote: ")
            yield printable(": ".join(filter(None, (kind, source, first))))
            yield from (f"  note: {printable(note)}" for note in notes)


def _summary(facts: Facts) -> list[str]:
    total = wording.size(sum(each.bytes for each in facts.collectives))
    lines = [
        printable(wording.setting(facts)),
        f"{wording.plural(len(facts.collectives), 'collective')} "
        f"({facts.unoptimized:,} before optimization), {total} in total",
        f"{wording.size(facts.peak_bytes)} {wording.peak(facts)}",
    ]
    if links := wording.links(facts):
        lines.append(printable(links))
    if count := len(facts.eager_modules):
        lines.append(f"{wording.plural(count, 'eager module')}, whose own ops are not counted")
    return lines


_SECTIONS: dict[str, Callable[[Facts], Iterable[str]]] = {
    "summary": _summary,
    "modules": _modules,
    "collectives": _collectives,
    "launches": _launches,
    "memory": _memory,
    "messages": _messages,
}


def render(facts: Facts, sections: Sequence[str]) -> str:
    for name in sections:
        if name not in _SECTIONS:
            raise Error(f"a report has the sections {', '.join(_SECTIONS)}, and no {name!r}")
    if not facts.programs:
        return "\n".join(["nothing has been compiled", *_messages(facts)])
    texts = ("\n".join(_SECTIONS[name](facts)) for name in sections or _SECTIONS)
    return "\n\n".join(filter(None, texts))
