"""Makes results share memory where they do on one device.

A program writes each result to memory of its own. A result that is really an argument, or another
result, is replaced by that very tensor. One that is a view of it is replaced by a view, if each
rank's shard of the result lies in its shard of the base. Otherwise it stays a copy, which refuses
the writes that would show the difference; see _core/view_copies.py.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._core import layouts, strides, torch_internals, view_copies, view_internals
from .._core.growing import make_all_ordinary
from .._core.growing_internals import ignoring_subclasses
from .._core.layouts import Layout, Mesh, Shape
from .._core.strides import Strided
from .._tracing.arguments import Argument
from .._tracing.results import Alias, Capture
from .._tracing.symbols import Sizes
from .bound_arguments import Inputs, find
from .outputs import Output, ResultSpec


def _is_like(spec: ResultSpec, argument: Argument) -> bool:
    """Whether a result has the layout and the type of `argument`."""
    _, layout, is_dtensor = argument.distribution
    return spec.layout == layout and bool(spec.wrapper) == is_dtensor


def _sharded_dims(
    layout: Layout, shape: Shape, base_layout: Layout, base_shape: Shape, mesh: Mesh
) -> tuple[tuple[int, int], ...] | None:
    """Pairs the base's sharded dimensions with the view's. None if they are split differently."""
    pairs = set()
    for ours, theirs in zip(layout, base_layout, strict=True):
        if ours.kind == theirs.kind == "shard":
            pairs.add((theirs.dim, ours.dim))
            if shape[ours.dim] != base_shape[theirs.dim] or ours.unit != theirs.unit:
                # Dimensions of different sizes are split at the same places if both split evenly.
                if layouts.local_sizes(shape, layout, mesh)[ours.dim] is None:
                    return None
                if layouts.local_sizes(base_shape, base_layout, mesh)[theirs.dim] is None:
                    return None
            ours = ours._replace(dim=theirs.dim, unit=theirs.unit)
        if ours != theirs:
            return None
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({dim for _, dim in pairs})
    return tuple(pairs) if is_one_to_one else None


class _View(NamedTuple):
    """A result that is a view of `base`, which is an argument or the index of another result."""

    elements: Strided
    base: int | Argument
    base_elements: Strided
    # Whether its gradient may be added to that of `base`.
    is_differentiable_view: bool


def _views_in(group: Sequence[Alias], sizes: Sizes) -> Iterator[tuple[int, _View]]:
    """Gives each result of `group` a base: the argument, or the largest that it may overlap."""
    seen = {at: alias.elements(sizes) for at, alias in enumerate(group)}
    filled = {at: each for at, each in seen.items() if each.num_distinct}
    has_argument = isinstance(group[0].place, Argument)
    # Strides count elements, so they can be compared only among dtypes of one size.
    may_be_apart = not has_argument and len({alias.dtype.itemsize for alias in group}) == 1
    for members in strides.overlapping(filled) if may_be_apart else [list(filled)]:
        largest = min(members, default=0, key=lambda at: (-seen[at].num_distinct, at))
        base = 0 if has_argument else largest
        for at in members:
            if at != base and isinstance(index := group[at].place, int):
                ours, theirs = group[at].autograd_base, group[base].autograd_base
                is_joined = ours is not None and ours == theirs
                yield index, _View(seen[at], group[base].place, seen[base], is_joined)


class Aliases:
    """The results of one program that share a storage on one device.

    Attributes:
        same: for each result that is the very same tensor as an argument or an earlier result,
            that argument or that result's index.
    """

    def __init__(self, capture: Capture, specs: Sequence[ResultSpec], mesh: Mesh) -> None:
        self.results, self.specs, self.mesh = capture.results, specs, mesh
        self.same: dict[int, int | Argument] = {}
        groups = map(self._without_repeats, capture.aliases)
        self._groups = [group for group in groups if len(group) > 1]
        # The latest sizes, and the views for them.
        self._latest: tuple[Sizes | None, dict[int, _View]] = None, {}

    @property
    def has_views(self) -> bool:
        return bool(self._groups)

    def _without_repeats(self, group: Sequence[Alias]) -> list[Alias]:
        kept: list[Alias] = []
        earlier: dict[int, list[int | Argument]] = {}
        for alias in group:
            place, twins = alias.place, earlier.setdefault(alias.tensor, [])
            if isinstance(place, int):
                spec = self.specs[place]
                for twin in twins:
                    if self.specs[twin] == spec if isinstance(twin, int) else _is_like(spec, twin):
                        self.same[place] = twin
                if place in self.same:
                    continue
            twins.append(place)
            kept.append(alias)
        return kept

    def views(
        self,
        sizes: Sizes,
        outputs: Sequence[Output],
        results: dict[int, torch.Tensor],
        inputs: Inputs,
    ) -> "Views | None":
        """The views among the `results` of one call, if there are any."""
        latest, found = self._latest
        if sizes != latest:
            found = dict(each for group in self._groups for each in _views_in(group, sizes))
            self._latest = sizes, found
        return Views(self, dict(found), outputs, results, inputs) if found else None


@dataclass(slots=True)
class Views:
    """Replaces the results of one call that are views, each after any write to its base."""

    aliases: Aliases
    pending: dict[int, _View]
    outputs: Sequence[Output]
    results: dict[int, torch.Tensor]
    inputs: Inputs
    # The results that do not share their base's memory, or whose base does not.
    copies: dict[int, view_copies.Origin] = field(default_factory=dict)
    # The views that get a node in autograd's graph, and that may be written to all the same.
    writable: list[int] = field(default_factory=list)

    def finish(self) -> None:
        for index in list(self.pending):
            self.share(index)
        for index in self.writable:
            view_internals.allow_writes(self.results[index])
        for index, origin in self.copies.items():
            view_copies.mark(self.results[index], origin)

    def share(self, index: int) -> None:
        """Replaces the result `index`, if it is a view."""
        if (view := self.pending.pop(index, None)) is None:
            return
        known = self.aliases.results
        if isinstance(place := view.base, int):
            base, layout = self.results[place], self.aliases.specs[place].layout
            name = f"the result {known[place].name!r}"
        else:
            base, layout = find(place, self.inputs), place.distribution.layout or ()
            name = repr(place.name)
        make_all_ordinary(base)
        with ignoring_subclasses():
            origin = view_copies.origins.get(id(base), (None,))[0]
            if (result := self._view(index, view, base, layout)) is None:
                result = self.results[index]
                relation = f"the result {known[index].name!r} shares memory with {name}"
                origin = origin or view_copies.Origin(relation, base)
        self.results[index] = result
        if origin:
            self.copies[index] = origin
        elif view.is_differentiable_view and type(result) is type(base) is torch.Tensor:
            self.writable.append(index)

    def _view(
        self, index: int, view: _View, base: torch.Tensor, base_layout: Layout
    ) -> torch.Tensor | None:
        """The result as a view of `base`. None if this rank's shards do not allow that."""
        (elements, _, base_elements, _), output = view, self.outputs[index]
        layout, local = self.aliases.specs[index].layout, torch_internals.local_of(base)
        # The strides of a complex view do not say whether it is conjugated.
        if output.dtype != local.dtype or output.dtype.is_complex:
            return None
        dims = _sharded_dims(
            layout, elements.shape, base_layout, base_elements.shape, self.aliases.mesh
        )
        found = (
            None if dims is None else strides.locate(elements, base_elements, local.stride(), dims)
        )
        if found is None:
            return None
        steps, offset = found
        if output.shard and output.shard.is_partial and steps != strides.dense(output.shape):
            return None  # `remember_shard` needs such a tensor to be contiguous.
        if output.spec:
            is_dense = local is base and bool(dims)
            outer = strides.dense(base_elements.shape) if is_dense else base.stride()
            if (whole := strides.locate(elements, base_elements, outer)) is None:
                return None
            output = output._replace(spec=view_internals.with_strides(output.spec, whole[0]))
        is_differentiable = self.aliases.results[index].requires_grad
        is_plain = not (output.spec or isinstance(base, DTensor))
        # Autograd can follow a write through an ordinary view. If the program gives the view's
        # gradient, `finish` allows that. If a DTensor is involved, autograd refuses the write.
        is_tracked = is_plain and not is_differentiable and torch.is_grad_enabled()
        with torch.inference_mode(base.is_inference()), torch.set_grad_enabled(is_tracked):
            if base.requires_grad and not is_differentiable:
                base = base.detach()
            source = base if is_plain else local.detach()
            data = source.as_strided(output.shape, steps, int(local.storage_offset()) + offset)
            if not is_plain:
                data = data.detach() if output.spec else view_internals.as_view(data.detach(), base)
            result = output._replace(moves_to_cpu=False).wrap(data)
            return view_internals.as_view(result, base) if output.spec else result
