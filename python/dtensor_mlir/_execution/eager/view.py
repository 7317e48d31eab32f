"""The global view for eager code: whatever it reaches, it computes with whole plain tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import layouts, torch_internals, trees
from ..._core.growing import METADATA
from ..._core.layouts import Placements
from ..._core.local_shards import known_shard
from ..._plans.matching import Setting
from ..._ranks import generators
from ..._ranks.world import World
from ..._tracing.ops import schemas
from ...errors import error_here
from . import internals, kept, origins
from .crossings import Crossings
from .internals import Function, this_thread
from .origins import Mark, Origin
from .shapes import EagerShapes
from .wholes import Spread, Wholes, gather

_T: Any = torch.Tensor
# These are about a parameter itself, and not about the whole tensor that stands for it.
_OF_THE_SOURCE = {
    *(getattr(_T, name).__get__ for name in ("grad", "is_leaf", "grad_fn", "requires_grad")),
    *(_T.requires_grad.__set__, _T.requires_grad_, _T.data.__set__, _T.register_hook),
    *(_T.register_post_accumulate_grad_hook, torch.autograd.grad, torch.autograd.backward),
}
# After these, the code can write to a tensor without changing its version.
_EXPOSING = {_T.data.__get__, _T.data_ptr, _T.numpy, _T.untyped_storage, _T.__dlpack__}


@functools.lru_cache(maxsize=4096)
def _is_collective(function: Any) -> bool:
    if isinstance(function, torch_internals.OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    if isinstance(function, torch_internals.OpOverload):
        return schemas.is_collective(function)
    return getattr(function, "__module__", None) == torch.distributed.all_reduce.__module__


@dataclass
class Session:
    """What one outermost call of an eager module shares with its backward.

    Attributes:
        root: the outermost module.
        warned: what the outermost module has warned of, in this call or an earlier one.
        later_draws: the random numbers for code that autograd runs. None on a single rank.
        marks: the mark of each call of a region. A checkpoint's recomputation repeats them, and so
            runs the programs that the forward ran.
        identity: stands for the call where nothing may keep the session alive.
    """

    mesh: DeviceMesh
    world: World
    root: nn.Module
    warned: set[object]
    later_draws: generators.SeededStreams | None = None
    marks: list[Mark] = field(default_factory=list)
    identity: object = field(default_factory=object)


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or (view := this_thread.view) is None:
            return func(*args, **kwargs)
        this_thread.view = None
        try:
            return view.call_function(func, args, kwargs)
        finally:
            this_thread.view = view


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leaves the view, so that the enclosed code sees DTensors and shards as they are."""
    with internals.without_view(), internals.without_mode(_Mode):
        yield


class View:
    """The state of eager code in one thread: of a forward, or of a part of its backward.

    Attributes:
        crossings: those of the innermost eager module that is running.
        eager_calls: how many calls of eager modules have begun.
    """

    def __init__(self, session: Session, crossings: Crossings, next_mark: int | None = 0) -> None:
        self.session, self.crossings, self._next_mark = session, crossings, next_mark
        self.wholes = Wholes()
        self.origins: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.shapes = EagerShapes(session.world.mesh, session.root)
        self.eager_calls = 0
        self._exits = contextlib.ExitStack()
        self._generators: set[torch.Generator] = set()

    def __enter__(self) -> "View":
        self._exits.enter_context(internals.installed)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @contextlib.contextmanager
    def running(self, crossings: Crossings) -> Iterator[None]:
        """The enclosed code is eager code, whose redistributions go through `crossings`."""
        outer, self.crossings = self.crossings, crossings
        view, this_thread.view = this_thread.view, self
        try:
            with _Mode():
                yield
        finally:
            this_thread.view, self.crossings = view, outer

    def resuming(self, function: Function, repeats: bool = False) -> Function:
        """Wraps `function`, which autograd calls later, so that it runs in the view.

        With `repeats`, it is a recomputation of the code that runs next.
        """
        session, crossings, start = self.session, self.crossings, self._next_mark
        if repeats and start is None:
            # These calls are not among the session's, so they begin a record of their own.
            self.session = session = replace(session, marks=[])
            self._next_mark = start = 0

        def resumed(*args: Any, **kwargs: Any) -> Any:
            draws = session.later_draws
            with (
                paused(),
                draws.in_use() if draws else contextlib.nullcontext(),
                View(session, crossings, start if repeats else None) as view,
            ):
                try:
                    with view.running(crossings):
                        return function(*args, **kwargs)
                finally:
                    view.wholes.keep_oldest(0)

        return resumed

    # Whole tensors.

    def whole(self, tensor: torch.Tensor, spread: Spread | None = None) -> torch.Tensor:
        """The plain tensor with all the values of `tensor`. Writes to it reach `tensor`."""
        tensor = self.renewed(tensor)
        if known := self.wholes.of_source(tensor):
            return known.tensor
        if not (spread or isinstance(tensor, DTensor) or known_shard(tensor)):
            return tensor
        with paused():
            spread = spread or Spread.of(tensor)
            assert spread is not None
            whole = self.wholes.add(tensor, spread, self.crossings).tensor
            if isinstance(tensor, nn.Parameter):
                is_copy = not layouts.is_replicated(spread.layout)
                kept.remember(whole, tensor, self.session.identity, is_copy)
            # Compiled code takes a replicated parameter for a plain tensor.
            if not (isinstance(tensor, nn.Parameter) and layouts.is_replicated(spread.layout)):
                self._note(whole, spread)
        return whole

    def renewed(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, or its parameter if it is a whole that the code kept from an earlier call."""
        return kept.renewed(tensor, self.session.identity)

    def gathered(self, result: torch.Tensor) -> torch.Tensor:
        """As `whole`, for a region's result, which nothing else holds."""
        if (spread := Spread.of(result)) is None:
            return result
        whole = gather(result, spread, self.crossings)
        self._note(whole, spread)
        return whole

    def _note(self, whole: torch.Tensor, spread: Spread) -> None:
        if spread.mesh == self.session.mesh:
            self.origins[whole] = Origin(spread.layout, spread.is_local)

    def mark(self, tensors: Sequence[torch.Tensor]) -> Mark:
        """Tells a region the origins of the tensors that it is called with."""
        marks, at = self.session.marks, self._next_mark
        if at is not None:
            self._next_mark = at + 1
            if at < len(marks):
                return marks[at]
        described = (
            (i, self._origin_for_region(t), self.shapes.for_region(t))
            for i, t in enumerate(tensors)
        )
        mark = frozenset(each for each in described if each[1:] != (None, None))
        if at is not None:
            marks.append(mark)
        return mark

    def _origin_for_region(self, tensor: torch.Tensor) -> Origin | None:
        origin = self.origins.get(tensor)
        if origin == origins.GIVEN or (origin and not origin.is_whole):
            return Origin(layouts.reduced(origin.layout), origin.is_local)
        return None

    # What eager code calls.

    def call_function(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        # A DTensor answers these as its whole would, with no communication.
        if function in METADATA and function not in _OF_THE_SOURCE and isinstance(args[0], DTensor):
            return function(*args, **kwargs)
        if _is_collective(function):
            raise error_here(internals.about_ranks(f"a collective ({function.__name__})"))
        tensors = list(map(self.renewed, trees.tensors((args, kwargs))))
        if function in _OF_THE_SOURCE:
            return self._call_on_sources(function, tensors, args, kwargs)
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._borrow(generator)
        wholes = [self.whole(each) if self._is_spread(each) else each for each in tensors]
        args, kwargs = trees.replace((args, kwargs), iter(wholes))
        if function in _EXPOSING and (known := self.wholes.of_tensor(internals.base_of(args[0]))):
            known.is_exposed = True
        old_views = kept.old_views(wholes, self.session.identity)
        results = function(*args, **kwargs)
        kept.refuse_writes(old_views)
        if self.origins:
            self._follow(getattr(function, "__name__", ""), wholes, results)
        if not self.shapes.is_idle:
            # The frame above ours is the mode's.
            self.shapes.observe(function, args, kwargs, results, sys._getframe(2))
        return results

    def _is_spread(self, tensor: torch.Tensor) -> bool:
        return bool(self.wholes.of_source(tensor) or Spread.of(tensor))

    def _follow(self, name: str, tensors: Sequence[torch.Tensor], results: Any) -> None:
        operands = [(each, self.origins.get(each)) for each in tensors]
        if isinstance(results, torch.Tensor | tuple) and any(origin for _, origin in operands):
            for result in trees.tensors(results):
                is_kept = any(result is each and origin for each, origin in operands)
                if not is_kept and (origin := origins.after_function(name, operands, result)):
                    self.origins[result] = origin

    def _source(self, tensor: torch.Tensor) -> torch.Tensor:
        known = self.wholes.of_tensor(tensor)
        return known.source if known and known.source.is_leaf else tensor

    def assign_data(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        with paused():
            value, target = self.whole(value), self._source(tensor)
            if known := self.wholes.of_source(target):
                # A `module.to(...)` with nothing to convert must leave the programs valid.
                if value is known.tensor:
                    return
                known.tensor.data = value
                self.wholes.forget_source(target)
            target.data = value

    def _call_on_sources(
        self,
        function: Callable[..., Any],
        tensors: Sequence[torch.Tensor],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        source = self._source
        if function == _T.register_hook:
            tensor, hook = tensors[0], args[1]
            if isinstance(source(tensor), DTensor):
                return function(source(tensor), self._hook_on_whole(hook))
            return function(tensor, self.resuming(hook))
        if function == _T.data.__set__:
            return self.assign_data(tensors[0], args[1])
        args, kwargs = trees.replace((args, kwargs), map(source, tensors))
        results = function(*args, **kwargs)
        if function in (_T.requires_grad.__set__, _T.requires_grad_):
            self.wholes.write_back()
            self.wholes.forget_source(args[0])
        return trees.replace(results, map(self.whole, trees.tensors(results)))

    def _hook_on_whole(self, hook: Function) -> Function:
        """A hook for the gradient of a DTensor, given one for that of its whole."""
        crossings = self.crossings

        def on_whole(gradient: DTensor) -> torch.Tensor | None:
            whole = this_thread.view.whole(gradient)
            if (new := hook(whole)) is None:
                return None
            with paused():
                setting = Origin(layouts.of_dtensor(gradient), is_local=False).setting
                return crossings.cross(gradient.device_mesh, [new], [setting])[0]

        return self.resuming(on_whole)

    def _borrow(self, generator: torch.Generator) -> None:
        """As in compiled code, a generator that the model owns follows the first rank's."""
        if generator not in self._generators:
            self._generators.add(generator)
            streams, world = {"own": generators.Stream.of(generator)}, self.session.world
            self._exits.enter_context(generators.borrowed(streams, world, "a random op"))

    def redistribute(self, tensor: torch.Tensor, placements: Placements) -> torch.Tensor:
        """`dtm.redistribute` in eager code, where a layout changes no value."""
        result = self.whole(tensor).clone()
        layout = layouts.from_placements(placements, self.session.world.mesh, result.ndim)
        if why := layouts.misfit(layout, result.shape, result.dtype):
            raise error_here(f"the tensor cannot be {layouts.spell(layout)}: {why}")
        self.origins[result] = Origin(layout, is_local=False)
        self.shapes.set_locality(result, None)
        return result

    def call_method(self, name: str, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of DTensor, or reads a property, as compiled code would."""
        mesh, whole = self.session.world.mesh, self.whole(tensor)
        layout = (self.origins.get(whole) or origins.GIVEN).layout or mesh.replicated()
        if name == "device_mesh":
            return self.session.mesh
        if name == "placements":
            return layouts.to_placements(layout, mesh)
        if name == "redistribute":
            placements = args[1] if len(args) > 1 else kwargs["placements"]
            return self.redistribute(
                whole.to(kwargs.get("forward_dtype") or whole.dtype), placements
            )
        claimed = kwargs.get("grad_placements")
        gradient = layouts.from_placements(claimed, mesh, whole.ndim) if claimed else None
        result = whole.view_as(whole)
        layout = layout if name == "to_local" else mesh.replicated()
        self.origins[result] = Origin(layout, True, gradient)
        self.shapes.cross(result, Setting(wanted=layout, local=True), None)
        return result
