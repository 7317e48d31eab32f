"""Arithmetic on views of one storage: which may overlap, and where one lies within another."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .layouts import Shape


class Strided(NamedTuple):
    """The elements of a storage that a tensor sees."""

    shape: Shape
    strides: Shape
    offset: int

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The stride and the size of each dimension that moves through the storage."""
        pairs = zip(self.strides, self.shape, strict=True)
        return [(stride, size) for stride, size in pairs if stride and size > 1]

    @property
    def num_distinct(self) -> int:
        return 0 if 0 in self.shape else math.prod(size for _, size in self.steps)


def _separate(views: Mapping[int, Strided], period: int) -> list[dict[int, Strided]]:
    """Groups views whose ranges of positions meet, if positions are taken modulo `period`."""
    ranges = []
    for key, view in views.items():
        start = view.offset % period
        last = start + sum(stride % period * (size - 1) for stride, size in view.steps)
        if last >= period:
            return [dict(views)]
        ranges.append((start, last, key))
    groups: list[dict[int, Strided]] = []
    reached = -1
    for start, last, key in sorted(ranges):
        if start > reached:
            groups.append({})
        groups[-1][key], reached = views[key], max(reached, last)
    return groups


def overlapping(views: Mapping[int, Strided]) -> list[list[int]]:
    """Groups the keys of views that may overlap. Views in different groups certainly do not.

    The chunks of a 4x6 matrix along its columns interleave in memory, but are apart modulo 6.
    """
    if len(views) > 1:
        periods = {stride for view in views.values() for stride, _ in view.steps}
        for period in sorted({1 << 63, *periods}, reverse=True):
            if len(groups := _separate(views, period)) > 1:
                return [keys for group in groups for keys in overlapping(group)]
    return [list(views)]


class _Run(NamedTuple):
    """Dimensions of a base that act as one, both in its storage and in actual memory."""

    stride: int
    size: int
    actual_stride: int
    # If the outermost of them is sharded, the view's dimension that is sharded in its place.
    sharded: int | None


def _runs(base: Strided, actual: Shape, sharded: Mapping[int, int]) -> list[_Run] | None:
    """The runs of `base`, outermost first. None if it sees an element twice."""
    runs: list[_Run] = []
    for dim in sorted(range(len(base.shape)), key=base.strides.__getitem__):
        run = _Run(base.strides[dim], base.shape[dim], actual[dim], sharded.get(dim))
        if run.size == 1 or not run.stride:
            if run.sharded is not None:
                return None
            continue
        if runs:
            stride, size, actual_stride, inner_sharded = runs[0]
            if run.stride < stride * size:
                return None
            follows = (run.stride, run.actual_stride) == (stride * size, actual_stride * size)
            if follows and inner_sharded is None:
                run = runs.pop(0)._replace(size=size * run.size, sharded=run.sharded)
        runs.insert(0, run)
    return runs


@functools.lru_cache(maxsize=1024)
def locate(
    view: Strided, base: Strided, actual: Shape, sharded: tuple[tuple[int, int], ...] = ()
) -> tuple[Shape, int] | None:
    """The strides and the relative offset of `view`, in a copy of `base` with the strides `actual`.

    That copy may be one rank's shard. Then `sharded` pairs each sharded dimension of `base` with
    the dimension of `view` that divides the same elements among the ranks.
    Returns None if `view` is not within `base`, or if no strides describe it there.
    """
    runs = _runs(base, actual, dict(sharded))
    if runs is None or view.offset < base.offset:
        return None
    # The offset is handled as one more dimension, along which the view takes a single step.
    steps = [*zip(view.strides, view.shape, strict=True), (view.offset - base.offset, 2)]
    found, last = [], [0] * len(runs)
    for dim, (stride, size) in enumerate(steps):
        left, total = stride * (size > 1), 0
        for at, run in enumerate(runs):
            count, left = divmod(left, run.stride)
            if run.sharded == dim and (count * size != run.size or total or left):
                return None
            last[at] += count * (size - 1)
            total += count * run.actual_stride
        if left:
            return None
        found.append(total if size > 1 else dense(view.shape)[dim])
    if any(reached >= run.size for reached, run in zip(last, runs, strict=True)):
        return None
    return tuple(found[:-1]), found[-1]


def dense(shape: Sequence[int]) -> Shape:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
