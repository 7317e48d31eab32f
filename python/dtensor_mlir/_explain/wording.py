"""Formats numbers, layouts and names, for both the text and the page of a report."""

import math
import os

from .facts import Facts
from .records import Alternative, PlacedTensor


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value < 999.5 else f"{value:,.0f}"


def size(count: int) -> str:
    units = "B", "KiB", "MiB", "GiB", "TiB"
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{_three_digits(count / 1024**power)} {units[power]}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_three_digits(seconds * scale)} {unit}"


def flops(count: int) -> str:
    units = "", " k", " M", " G", " T", " P"
    power = min((len(str(count)) - 1) // 3, len(units) - 1)
    return _three_digits(count / 1000**power) + units[power]


def launches(facts: Facts) -> str:
    """As in "3 launches, an estimated 30 µs on an H100: matmul 20 µs, kernel 10 µs"."""
    kinds: dict[str, float] = {}
    for each in facts.launches:
        kinds[each.kind] = kinds.get(each.kind, 0) + each.seconds
    parts = (f"{kind} {duration(kinds[kind])}" for kind in sorted(kinds, key=lambda k: -kinds[k]))
    count = plural(len(facts.launches), "launch", "es")
    device = "at the cost model's speeds" if facts.has_given_speeds else "on an H100"
    return f"{count}, an estimated {duration(sum(kinds.values()))} {device}: {', '.join(parts)}"


def overlap(facts: Facts) -> str:
    """As in "25 µs with overlap: 5 µs of the 10 µs of communication is exposed (50%)"."""
    estimate = facts.estimate
    if not estimate or not estimate.communication_seconds:
        return ""
    exposed, total = estimate.exposed_seconds, estimate.communication_seconds
    return (
        f"{duration(estimate.seconds)} with overlap: {duration(exposed)} of the "
        f"{duration(total)} of communication is exposed ({exposed / total:.0%})"
    )


def links(facts: Facts) -> str:
    """As in "links: tp nvlink (22 µs, 370 GB/s)". It is empty for CPU ranks on one host."""
    shown = [each for each in facts.links if each.name != "shared_memory" or not each.is_assumed]
    text = ", ".join(
        f"{each.axis} {each.name} ({duration(each.latency)}, "
        f"{_three_digits(each.bandwidth / 1e9)} GB/s)"
        for each in shown
    )
    if any(each.is_assumed for each in shown):
        text += ", assuming hosts of 8 GPUs on NVLink"
    return f"links: {text}" if shown else ""


def cost(next_best: Alternative) -> str:
    ratio = next_best.seconds / next_best.chosen_seconds if next_best.chosen_seconds > 0 else 1
    return "at the same cost" if abs(ratio - 1) < 0.005 else f"at {_three_digits(ratio)}x the cost"


def estimates(next_best: Alternative) -> str:
    return f"{duration(next_best.seconds)} against {duration(next_best.chosen_seconds)}"


def position(source: str) -> str:
    """Shortens a position such as "/home/me/model.py:41:15" to "model.py:41"."""
    return os.path.basename(source).rpartition(":")[0]


def tensor_type(tensor: PlacedTensor) -> str:
    return f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"


def layout(tensor: PlacedTensor) -> str:
    """As in "shard(0)", or "tp:shard(0)" on a mesh of several axes. Replicated axes are omitted."""
    parts = [
        f"{axis}:{place}" if len(tensor.layout) > 1 else str(place)
        for axis, place in zip(tensor.mesh.names, tensor.layout, strict=True)
        if place.kind != "replicate"
    ]
    return " ".join(parts) or "replicate"


def setting(facts: Facts) -> str:
    """As in "64 GPU ranks (dp = 8, tp = 8), with x.1 = 12"."""
    rank = f"{'/'.join(facts.targets).upper()} rank"
    meshes = (f"{plural(math.prod(mesh.shape), rank)} ({mesh})" for mesh in facts.meshes)
    sizes = ", ".join(f"{name} = {value}" for name, value in facts.sizes.items())
    return " and ".join(meshes) + (f", with {sizes}" if sizes else "")


def peak(facts: Facts) -> str:
    if facts.programs > 1:
        return f"peak memory per rank, in the largest of {facts.programs} programs"
    return "peak memory per rank"
