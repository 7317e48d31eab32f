"""Merges the rows of a report that differ only in their numbers, as in "layers.{0..79}.mlp"."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from .facts import Facts
from .records import Alternative, Collective, Launch, Memory, PlacedTensor

_T = TypeVar("_T")
_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})")
_ROLES = "input", "parameter", "result"


def _ranges(numbers: Iterable[int]) -> str:
    """Formats a set of numbers, as in "7" or "{0..5,7}"."""
    ordered = sorted(set(numbers))
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), _offset)]
    parts = (f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return str(ordered[0]) if len(ordered) == 1 else f"{{{','.join(parts)}}}"


def _offset(entry: tuple[int, int]) -> int:
    return entry[1] - entry[0]


def _merge(texts: Iterable[str]) -> str:
    """Merges texts that differ only in their numbers: "up.0" and "up.1" give "up.{0,1}"."""
    columns = enumerate(zip(*map(_NUMBER.split, texts), strict=True))
    return "".join(_ranges(map(int, each)) if at % 2 else each[0] for at, each in columns)


def _words(text: str) -> tuple[str, ...]:
    """Returns the parts of `text` between its numbers. Texts with equal parts can be merged."""
    return tuple(_NUMBER.split(text)[::2])


def _groups(items: Iterable[_T], key: Callable[[_T], Hashable]) -> Iterable[list[_T]]:
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups.values()


def _brief(reason: str) -> str:
    """Shortens the reason of a bucket, which lists the reasons of all the collectives in it."""
    reasons, mark, count = reason.rpartition(" (a bucket of ")
    return "; ".join(map(_merge, _groups(reasons.split("; "), _words))) + mark + count


class Row(NamedTuple):
    """A collective that occurs `times` times, such as once in each layer."""

    times: int
    collective: Collective
    next_best: Alternative | None

    @property
    def bytes(self) -> int:
        return self.times * self.collective.bytes


def collectives(facts: Facts) -> list[Row]:
    def key(row: Row) -> Hashable:
        _, each, next_best = row
        what = each.phase, each.kind, *each.axes, each.dtype, each.bytes, each.source, next_best
        return what, _words(each.module), _words(each.reason)

    def merged(rows: Sequence[Row]) -> Row:
        module = _merge(row.collective.module for row in rows)
        reason = _merge(row.collective.reason for row in rows)
        first = dataclasses.replace(rows[0].collective, module=module, reason=reason)
        return Row(len(rows), first, rows[0].next_best)

    briefs = (dataclasses.replace(each, reason=_brief(each.reason)) for each in facts.collectives)
    rows = map(Row, itertools.repeat(1), briefs, facts.next_best)
    return list(map(merged, _groups(rows, key)))


class LaunchRow(NamedTuple):
    times: int
    launch: Launch

    @property
    def seconds(self) -> float:
        return self.times * self.launch.seconds


def launches(facts: Facts) -> list[LaunchRow]:
    """Returns one row for each group of like launches, by descending total time."""

    def key(each: Launch) -> Hashable:
        return _words(each.module), dataclasses.replace(each, module="")

    rows = (
        LaunchRow(len(group), dataclasses.replace(group[0], module=_merge(e.module for e in group)))
        for group in _groups(facts.launches, key)
    )
    return sorted(rows, key=lambda row: -row.seconds)


def memory(facts: Facts) -> list[Memory]:
    groups = _groups(facts.memory, lambda m: (_words(m.module), m.phase, *m.parts.values()))
    return [dataclasses.replace(each[0], module=_merge(m.module for m in each)) for each in groups]


def messages(found: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Merges like messages. Each is a source position and a text."""
    groups = _groups(found, lambda each: (each[0], _words(each[1])))
    return [(group[0][0], _merge(text for _, text in group)) for group in groups]


def eager_modules(facts: Facts) -> list[tuple[str, str]]:
    return messages(
        (each.source, f"'{each.module or '(root)'}' runs eagerly\nnote: {each.reason}")
        for each in facts.eager_modules
    )


def fallbacks(facts: Facts) -> list[tuple[str, str]]:
    return messages(
        (source, f"{op} runs through PyTorch" + (f" in '{module}'" if module else ""))
        for op, module, source in facts.fallbacks
    )


@dataclass(frozen=True)
class Node:
    """A node of the module tree, for `times` like modules. Its tensors' `module` is empty."""

    name: str
    tensors: tuple[PlacedTensor, ...]
    children: tuple["Node", ...]
    times: int = 1

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Node"]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)


@dataclass
class _Module:
    tensors: dict[PlacedTensor, None] = field(default_factory=dict)
    children: dict[str, "_Module"] = field(default_factory=dict)

    def folded(self, name: str) -> Node:
        def signature(tensor: PlacedTensor) -> Hashable:
            return _words(tensor.name), dataclasses.replace(tensor, name="")

        tensors = [
            dataclasses.replace(group[0], name=_merge(each.name for each in group))
            for group in _groups(self.tensors, signature)
        ]
        tensors.sort(key=lambda tensor: _ROLES.index(tensor.role))
        below = [child.folded(key) for key, child in self.children.items()]
        if all(_NUMBER.fullmatch(node.name) for node in below):
            below.sort(key=lambda node: int(node.name))
        children = [
            dataclasses.replace(group[0], name=_merge(n.name for n in group), times=len(group))
            for group in _groups(below, lambda n: (_words(n.name), n.tensors, n.children))
        ]
        return Node(name, tuple(tensors), tuple(map(_shortened, children)))


def _shortened(node: Node) -> Node:
    """Joins a node that has no tensors with its only child, as in "layers.{0..79}"."""
    if node.tensors or len(node.children) > 1:
        return node
    (only,) = node.children
    return Node(f"{node.name}.{only.name}", only.tensors, only.children, node.times * only.times)


def tree(facts: Facts) -> Node:
    root = _Module()
    # Parameters come in the order in which the model defines its modules.
    for tensor in sorted(facts.tensors, key=lambda tensor: tensor.role != "parameter"):
        module = root
        for name in tensor.module.split(".") if tensor.module else ():
            module = module.children.setdefault(name, _Module())
        module.tensors[dataclasses.replace(tensor, module="")] = None
    return root.folded("")
