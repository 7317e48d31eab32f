"""Calls a module whose own code cannot be compiled, and the regions that such code calls."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..._compiling.reporter import warn
from ..._core import torch_internals, trees
from ..._core.view_copies import ViewCopy
from ..._explain.records import EagerModule
from ..._guards.operands import Operands
from ..._plans import matching
from ..._ranks import generators
from ..._ranks.worlds import world_of
from ..._tracing import calls
from ...options import Options
from ...stateful import StateTensor
from ..verdicts import Refusal, Verdict
from . import internals, kept, origins
from .crossings import Crossings
from .origins import FROM_EAGER_CODE, GIVEN, Origin
from .shapes import Reply
from .view import Session, View
from .wholes import Spread

Args = Sequence[Any]
Kwargs = dict[str, Any]

# Integrations add to this. Each hook gets an eager module, and the name and the origin of one of
# its results. It says whether that result is to be whole.
WHOLE_RESULTS: list[Callable[[nn.Module, str, Origin], bool]] = []

# By this, Python's default filter shows a warning once, though each layer is planned on its own.
_shown: dict[Any, Any] = {}


def call_region(
    view: View,
    call: Callable[[Args, Kwargs], Any],
    args: Args,
    kwargs: Kwargs,
    module: nn.Module | None = None,
) -> Any:
    """Makes a compiled call for eager code, and gives its results whole. The view is paused."""
    view.wholes.write_back()
    given = list(map(view.renewed, trees.tensors((args, kwargs))))
    kept.old_views(given, view.session.identity)
    # A list may hold a local shard that only the view knows to be one.
    known = (view.wholes.of_source(each) for each in given)
    wholes = [w.tensor if w and w.spread.is_local else t for t, w in zip(given, known, strict=True)]
    args, kwargs = trees.replace((args, kwargs), iter(wholes))
    replies: list[Reply] = []
    result = call(args, {**kwargs, FROM_EAGER_CODE: (view.mark(wholes), replies)})
    if type(result) is Verdict:
        return result
    view.wholes.refresh()
    result = whole_results(view, result, given)
    for reply in replies:
        view.shapes.accept(reply, module, wholes, trees.tensors(result))
    return result


def _is_shared(result: torch.Tensor) -> bool:
    """Whether a write to `result` must reach a tensor that something else holds."""
    if isinstance(result, nn.Parameter | StateTensor | ViewCopy):
        return True
    return any(internals.base_of(t) is not t for t in (result, torch_internals.local_of(result)))


def whole_results(view: View, result: Any, given: Iterable[torch.Tensor]) -> Any:
    """Replaces the DTensors and shards in `result`, which a call on `given` has returned."""
    arguments = set(map(id, given))
    distinct = {id(each): each for each in trees.tensors(result)}
    wholes = {
        key: view.whole(each) if key in arguments or _is_shared(each) else view.gathered(each)
        for key, each in distinct.items()
    }
    return trees.replace(result, (wholes[id(each)] for each in trees.tensors(result)))


class GlobalView:
    """Runs a module's `forward` eagerly, on whole tensors.

    Attributes:
        culprit: why the module last ran eagerly, unless only a module below it was the cause.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        options: Options,
        is_region: Callable[[nn.Module], object],
    ) -> None:
        self._module, self._mesh, self._is_region = module, mesh, is_region
        self.crossings = Crossings(options)
        self.culprit: EagerModule | None = None
        self._warned: set[object] = set()

    def call_outermost(
        self, verdict: Verdict, forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """Makes a call from outside the view, which takes and gives tensors as a compiled one."""
        with self._new_view() as view:
            for position, tensor in enumerate(Operands(args, kwargs).tensors):
                if layout := verdict.shards.get(position):
                    view.whole(tensor, Spread(self._mesh, layout, is_local=True))
                elif not Spread.of(tensor):
                    view.origins[tensor] = GIVEN
            self._require_equal("{}", calls.Parameters(forward).tensors(args, kwargs), view)
            # These are gathered here, so that they outlive the call and `_deliver` knows them.
            origins.in_tuples((*args, *kwargs.values()), view.whole)
            with view.shapes.checked():
                result = self.call(view, verdict.refusal, forward, args, kwargs)
            self._require_equal("result {}", calls.named_outputs(result), view)
            return self._deliver(view, result, trees.tensors((args, kwargs)))

    def call_method(self, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Calls a method other than `forward` from outside the view. Its results are whole."""
        with self._new_view() as view:
            with view.shapes.checked(), view.running(self.crossings):
                result = method(*args, **kwargs)
            kept.restore(self._module, view.wholes.parameters())
            return result

    @contextlib.contextmanager
    def _new_view(self) -> Iterator[View]:
        world = world_of(self._mesh)
        session = Session(self._mesh, world, self._module, self._warned)
        with contextlib.ExitStack() as stack:
            if world.size > 1:
                streams = generators.default_streams(world)
                state = stack.enter_context(generators.borrowed(streams, world, "eager code"))
                session.later_draws = generators.SeededStreams(streams, state + world.num_exchanges)
            view = stack.enter_context(View(session, self.crossings))
            stack.callback(view.wholes.keep_oldest, 0)
            yield view

    def _require_equal(
        self, kind: str, named: Iterable[tuple[str, torch.Tensor]], view: View
    ) -> None:
        """Each rank runs the eager code alone, so nothing else would notice that they differ."""
        plain = {
            kind.format(name): tensor
            for name, tensor in named
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided
            if tensor.is_cpu or tensor.device == view.session.world.device.where
            if not (tensor.is_nested or view.wholes.of_source(tensor) or Spread.of(tensor))
        }
        if view.session.world.size > 1:
            self.crossings.require_equal(self._mesh, plain)

    def _deliver(self, view: View, result: Any, given: Sequence[torch.Tensor]) -> Any:
        """Gives the results the types and the layouts of their origins."""
        sources = {id(w.tensor): w for t in given if (w := view.wholes.of_source(t))}
        placed: dict[int, torch.Tensor] = {}
        for tensor in trees.tensors(result):
            origin: Origin | None = view.origins.get(tensor)
            if origin is None or id(tensor) in placed:
                continue
            known = sources.get(id(tensor))
            if known and known.spread[1:] == (origin.layout, origin.is_local):
                placed[id(tensor)] = known.source
            elif not origin.is_whole or origin.gradient:
                (placed[id(tensor)],) = self.crossings.cross(self._mesh, [tensor], [origin.setting])
        return trees.replace(result, (placed.get(id(t), t) for t in trees.tensors(result)))

    def call(
        self,
        view: View,
        refusal: Refusal | None,
        forward: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Makes a call within `view`, which is paused."""
        view.eager_calls += 1
        calls_before, wholes_before = view.eager_calls, len(view.wholes)
        self.culprit = None
        if refusal and self._is_own(refusal.module):
            self._blame(view, refusal)
        outer, view.crossings = view.crossings, self.crossings
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, view, "crossings", outer)
            stack.callback(view.wholes.keep_oldest, wholes_before)
            stack.callback(lambda: kept.restore(self._module, view.wholes.parameters()))
            args = origins.in_tuples(tuple(args), view.whole)
            kwargs = {name: origins.in_tuples(value, view.whole) for name, value in kwargs.items()}
            with contextlib.ExitStack() as inputs:
                self._cross_inputs(view, forward, args, kwargs, inputs)
                with view.shapes.inside(self._module), view.running(self.crossings):
                    result = forward(*args, **kwargs)
                result = self._cross_outputs(
                    view, result, set(map(id, trees.tensors((args, kwargs))))
                )
        # A trace of each module on the way down should have found the same fault.
        if refusal and self.culprit is None and view.eager_calls == calls_before:
            self._blame(view, refusal)
        return result

    def _is_own(self, path: str | None) -> bool:
        """Whether the module at `path` runs as a part of ours, with no region in between."""
        module = self._module
        for name in path.split(".") if path else ():
            if self._is_region(module := module.get_submodule(name)):
                return False
        return path is not None

    def _blame(self, view: View, refusal: Refusal) -> None:
        path, source, reason = refusal
        self.culprit = EagerModule(path or "", str(source), reason)
        # Without a module, the source may be only the line that calls ours.
        keys = {source, reason} if path is None else {source}
        if keys.isdisjoint(view.session.warned):
            view.session.warned |= keys
            kind = type(self._module.get_submodule(path or "")).__name__
            warn(
                f"{reason}\nnote: so this {kind} and the modules above it run eagerly, which gives "
                "the same result. Each rank repeats their own ops on whole tensors, which it "
                "gathers, and their other children are compiled one by one. Pass strict=True to "
                "make this an error",
                str(source),
                _shown,
            )

    def _cross_inputs(
        self,
        view: View,
        forward: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        undo: contextlib.ExitStack,
    ) -> None:
        """Gives the inputs the origins that the module's rules ask for, until `undo` is closed."""
        for rule in (each for each in matching.rules_of(self._module) if any(each.inputs)):
            for tensor, setting in calls.input_settings(self._module, rule, forward, args, kwargs):
                if setting:
                    before = view.origins.get(tensor)
                    undo.callback(view.origins.__setitem__, tensor, before)
                    view.origins[tensor] = origins.after_boundary(setting, tensor, before)
                    undo.callback(view.shapes.set_locality, tensor, view.shapes.locality(tensor))
                    view.shapes.cross(tensor, setting, self._module)

    def _cross_outputs(self, view: View, result: Any, inputs: set[int]) -> Any:
        """Gives the results the origins that the module's rules and the integrations ask for."""
        named = calls.named_outputs(result)
        found = [view.origins.get(tensor) for _, tensor in named]
        last_settings = {}
        for rule in (each for each in matching.rules_of(self._module) if any(each.outputs)):
            for at, (tensor, setting) in enumerate(
                calls.output_settings(self._module, rule, result)
            ):
                if setting:
                    found[at] = origins.after_boundary(setting, tensor, found[at])
                    last_settings[at] = setting
        crossed, seen = [], set(inputs)
        for at, ((name, tensor), origin) in enumerate(zip(named, found, strict=True)):
            if origin and any(hook(self._module, name, origin) for hook in WHOLE_RESULTS):
                origin = None
            # A tensor has one origin, so one that is known elsewhere too needs an alias.
            is_changed = origin != view.origins.get(tensor)
            if is_changed and id(tensor) in seen:
                tensor = tensor.view_as(tensor)
            seen.add(id(tensor))
            view.origins[tensor] = origin
            if at in last_settings:
                view.shapes.cross(tensor, last_settings[at], self._module)
            crossed.append(tensor)
        return trees.replace(result, iter(crossed))

    def note_gradient_claims(self, view: View, result: Any) -> None:
        """Keeps what the rules declare of the gradients of a compiled call's results.

        That holds if the outermost call returns one of them.
        """
        for rule in matching.rules_of(self._module):
            if any(
                each and each.gradient for each in (rule.outputs.every, *rule.outputs.each.values())
            ):
                for tensor, setting in calls.output_settings(self._module, rule, result):
                    if setting and setting.gradient:
                        view.origins[tensor] = origins.after_boundary(setting, tensor, None)
