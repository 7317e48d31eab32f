"""`parallelize_module`, and the `forward` that it leaves on a model's modules."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from ._compat.pytorch import repair_strided_shards
from ._core import torch_internals, trees
from ._core.layouts import Mesh
from ._execution.compiled import Compiled
from ._execution.eager import origins
from ._execution.eager.global_view import GlobalView, call_region, whole_results
from ._execution.eager.internals import this_thread
from ._execution.eager.local_view import LocalView
from ._execution.eager.view import View, paused
from ._execution.verdicts import Verdict
from ._plans import matching
from ._ranks import parameters
from ._ranks.planning import planning_together
from ._ranks.worlds import device_of
from ._runtime.internals import is_transforming
from ._searching.graphs import Entries, Goal
from ._searching.models import Search
from ._searching.rehearsal import Example
from ._tracing.lifting import Lifter
from ._tracing.refusals import not_compilable
from ._tracing.trace import current
from .errors import Error
from .options import CostModel, Options
from .report import Report

_M = TypeVar("_M", bound=nn.Module)


class Specializer(Protocol):
    """Gives calls whose arguments have special values, such as a mask of ones, their own program.

    Programs are chosen by their arguments' types and constants, and not by the values of tensors.
    So a specializer looks at the values before each call, and adds a keyword argument as a mark.
    """

    def mark(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns `kwargs`, with the mark if the values are special. Called before each call."""

    def assume(self, lifter: Lifter, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Removes the mark from `kwargs`, and tells the trace what it means. Called in tracing."""


class Integration(NamedTuple):
    """What support for another library adds to `parallelize_module`.

    Attributes:
        after_planning: called with each module that `parallelize_module` is about to return.
        specializer: given a module and its `forward`, makes a specializer if the module needs one.
        example: a typical training call of a model, if the library knows one.
    """

    after_planning: Callable[[nn.Module], None]
    specializer: Callable[[nn.Module, Callable[..., Any]], Specializer | None] = lambda *_: None
    example: Callable[[nn.Module], Example | None] = lambda _: None


_integrations: list[Integration] = []


def register_integration(integration: Integration) -> None:
    _integrations.append(integration)


class Region:
    """Replaces a planned module's `forward`. The outermost one called compiles all below it."""

    _specializers: Sequence[Specializer] = ()
    # Whether the next call is the example for which a plan is found.
    awaits_plan = False

    def __init__(self, module: nn.Module, mesh: DeviceMesh, options: Options) -> None:
        self.module, self.mesh, self.options = module, mesh, options
        own = vars(module).get("forward")
        self._own: Callable[..., Any] | None = own._own if isinstance(own, Region) else own
        self.compiled: Compiled | None = None
        self._local: LocalView | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "compiled": None, "_local": None, "_specializers": ()}
        state.pop("_global", None)
        return state

    @functools.cached_property
    def _global(self) -> GlobalView:
        return GlobalView(self.module, self.mesh, self.options, region_of)

    @property
    def uncompiled(self) -> Callable[..., Any]:
        return self._own or types.MethodType(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.uncompiled)

    @property
    def report(self) -> Report | None:
        """What was compiled. For an eager module, the joined reports of all regions below it."""
        culprits = []
        if self._local is not None:
            crossings = self._local.crossings
        elif self.compiled and self.compiled.is_eager:
            crossings, culprits = self._global.crossings, list(filter(None, [self._global.culprit]))
        else:
            return self.compiled.report if self.compiled else None
        reports = [*crossings.reports(), *_reports_below(self.module)]
        compilations = max((each.compilations for each in reports), default=0)
        return Report.joined(reports, compilations, culprits)

    def _has_local_view(self) -> bool:
        """A module that contains an FSDP unit, or a module on another mesh, is not compiled."""
        return any(
            isinstance(below, FSDPModule) or ((r := region_of(below)) and r.mesh != self.mesh)
            for below in self.module.modules()
            if below is not self.module
        )

    def _marked(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        for specializer in self._specializers:
            kwargs = specializer.mark(args, kwargs)
        return kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if trace := current():
            trace.context.use_mesh(self.mesh, f"a {type(self.module).__name__}")
            if is_transforming():
                raise not_compilable("a planned module is called under a transform of torch.func")
            for specializer in self._specializers:
                specializer.assume(trace.lifter, args, kwargs)
            if origins.FROM_EAGER_CODE in kwargs:
                call = functools.partial(trace.call_module, self.module, self.uncompiled)
                return origins.trace_from_eager_code(trace, call, args, kwargs)
            return trace.call_module(self.module, self.uncompiled, *args, **kwargs)
        if (view := this_thread.view) is not None:
            with paused():
                return self._call_in_view(view, args, kwargs)
        if self.awaits_plan:
            return self._plan_and_call(args, kwargs)
        result = self._call(args, kwargs)
        if type(result) is Verdict:
            return self._global.call_outermost(result, self.uncompiled, args, kwargs)
        return result

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method that computes with the module's parameters, as an eager module would."""
        if current() or this_thread.view is not None or self._has_local_view():
            return method(*args, **kwargs)
        return self._global.call_method(method, args, kwargs)

    def _plan_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        example, trains = Example(args, kwargs), torch.is_grad_enabled()
        forward = vars(self.module)["forward"]
        # Shards that were made in inference mode could not be trained later.
        with torch.inference_mode(False):
            plan = _find_plan(self.module, example, self.mesh, self.options, trains)
            parallelize_module(self.module, self.mesh, plan, src_data_rank=None)
        # The new region would replace what a library has wrapped this one in.
        vars(self).update(vars(region_of(self.module)), awaits_plan=False, _own=self._own)
        vars(self).pop("_global", None)
        vars(self.module)["forward"] = forward
        return self(*args, **kwargs)

    def _call_in_view(self, view: View, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call from an eager module."""
        if self.mesh != view.session.mesh or self._local:
            return whole_results(view, self(*args, **kwargs), trees.tensors((args, kwargs)))
        # Programs cannot run under `torch.func`, which the caller has been blamed for.
        if is_transforming():
            return self._global.call(view, None, self.uncompiled, args, kwargs)
        result = call_region(view, self._call, args, kwargs, self.module)
        if type(result) is Verdict:
            return self._global.call(view, result.refusal, self.uncompiled, args, kwargs)
        self._global.note_gradient_claims(view, result)
        return result

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the call's result, or the `Verdict` that it must run in the global view."""
        if self._local is None:
            if self.compiled is None and not self._has_local_view():
                options = self.options._replace(has_eager_fallback=not self.options.strict)
                self.compiled = Compiled(self, self.module, self.mesh, options)
                made = (each.specializer(self.module, self.uncompiled) for each in _integrations)
                self._specializers = [each for each in made if each is not None]
            if self.compiled is not None:
                try:
                    # If the arguments are shards, the ranks could see different values in them.
                    if self._specializers and not self.compiled.takes_shards:
                        return self.compiled.call(args, self._marked(args, kwargs))
                    return self.compiled.call(args, kwargs)
                except Error:
                    # A submodule may have been put on another mesh since the first call. Tracing
                    # then fails, and the module runs eagerly from here on.
                    if not self._has_local_view():
                        raise
            self.compiled, self._local = None, LocalView(self.module, self.mesh, self.options)
        kwargs.pop(origins.FROM_EAGER_CODE, None)
        return self._local(self.uncompiled, args, kwargs)


def _make_region(module: nn.Module, mesh: DeviceMesh, options: Options) -> None:
    vars(module)["forward"] = Region(module, mesh, options)
    vars(module)["__reduce_ex__"] = functools.partial(_reduce, module)


def _reduce(module: nn.Module, protocol: int) -> Any:
    """Gives a copy of `module` its own region. That of `copy.copy` would run the original."""
    reduced = type(module).__reduce_ex__(module, protocol)
    region = region_of(module)
    if len(reduced) < 3 or not isinstance(state := reduced[2], dict):
        return reduced
    state = {key: value for key, value in state.items() if key != "__reduce_ex__"}
    # A `forward` that was set on the instance stays bound to the original, as it does in PyTorch.
    if region is None or region._own is not None:
        return *reduced[:2], state, *reduced[3:]
    state.pop("forward", None)
    return _rebuild, (*reduced[:2], region.mesh, region.options), state, *reduced[3:]


def _rebuild(make: Any, args: Sequence[Any], mesh: DeviceMesh, options: Options) -> Any:
    _make_region(module := make(*args), mesh, options)
    return module


def remove_region(module: nn.Module) -> None:
    """Lets `module` run as ordinary Python around the regions below it."""
    if region := region_of(module):
        del vars(module)["forward"], vars(module)["__reduce_ex__"]
        if region._own is not None:
            vars(module)["forward"] = region._own


def region_of(module: nn.Module) -> Region | None:
    # A library may have wrapped it, as Accelerate does for mixed precision.
    forward = vars(module).get("forward")
    if forward is not None and not isinstance(forward, Region):
        forward = inspect.unwrap(forward, stop=lambda each: isinstance(each, Region))
    return forward if isinstance(forward, Region) else None


def outermost_regions(module: nn.Module) -> Iterator[Region]:
    """The region of `module`, or else the first ones below it."""
    if region := region_of(module):
        yield region
    else:
        for child in module.children():
            yield from outermost_regions(child)


def report_on(module: nn.Module) -> Report | None:
    """What was compiled for `module`, or for the planned modules that it wraps."""
    if region := region_of(module):
        return region.report
    reports = list(_reports_below(module))
    compilations = max((each.compilations for each in reports), default=0)
    return Report.joined(reports, compilations) if reports else None


def _reports_below(module: nn.Module, path: str = "") -> Iterator[Report]:
    """The reports of the outermost regions below `module` that have been called."""
    for name, child in module.named_children():
        region = region_of(child)
        if region and (report := region.report):
            yield report.below(matching.join(path, name))
        else:
            yield from _reports_below(child, matching.join(path, name))


def _modules_on(
    module: nn.Module, mesh: DeviceMesh, planned: set[nn.Module]
) -> Iterator[nn.Module]:
    """`module` and its submodules, except those that stay on the other mesh of an earlier call."""
    yield module
    for child in module.children():
        region = region_of(child)
        if region is None or region.mesh == mesh or not planned.isdisjoint(child.modules()):
            yield from _modules_on(child, mesh, planned)


def _find_plan(
    module: nn.Module, example: Example, mesh: DeviceMesh, options: Options, trains: bool
) -> Entries:
    device = device_of(mesh)
    goal = Goal(device.target, device.usable_bytes() or 0, settles=True)
    return Search(mesh, goal, trains, options, remove_region).run(module, example)


def _plan_by_example(module: nn.Module, mesh: DeviceMesh, options: Options) -> Entries | None:
    """The plan for a library's example, or None if only a call can tell what the model takes."""
    for integration in _integrations:
        if example := integration.example(module):
            # The model may need more than the example gives it.
            with contextlib.suppress(Exception):
                return _find_plan(module, example, mesh, options, trains=True)
    return None


def parallelize_module(
    module: _M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: matching.Plan = None,
    src_data_rank: int | None = 0,
    strict: bool = False,
    cost_model: CostModel | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> _M:
    """Shards a module over a mesh according to a plan, in place.

    The parameters become DTensors at once, and the module is compiled at its first call. It
    computes what it computed on one device, whatever the plan. Every rank of the mesh must call
    this function with the same model and plan.

    A module whose own code cannot be compiled, as when it branches on a tensor's values, runs
    eagerly on whole tensors, with a warning. The rest of the model is still compiled.

    Each DTensor takes the place of its parameter in all modules and optimizers, and has the
    parameter's hooks, attributes and gradient. If this function raises, nothing has changed.

    Args:
        module: a model that is written for one device.
        device_mesh: the mesh. By default it is that of the enclosing `with mesh:`.
        parallelize_plan: a style for `module` itself, or a dict of styles by submodule path. A
            path may have wildcards, as in "layers.*.up". With "auto", the compiler finds the plan,
            as `auto_plan` does. It plans a Hugging Face language model at once, for a typical
            training step, and any other model at its first call.
        src_data_rank: the position, along each mesh axis, of the rank whose parameters and
            buffers all ranks start from. With None, each rank shards its own.
        strict: makes a wrongly declared layout or code that cannot be compiled an error, and
            makes a GPU call wait for its checks.
        cost_model: the cost of communication on this mesh, which guides the compiler.
        reduce_dtype: the narrowest type in which ranks send the terms of a sum. By default that
            is the tensor's own type, except that terms which could overflow float16 go in float32.

    Returns:
        `module` itself.

    Raises:
        Error: if there is no mesh, the plan does not fit the model, the ranks disagree, or an
            optimizer already has state that cannot be sharded.

    Example:
        >>> mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
        >>> plan = {"up": dtm.ColwiseParallel(), "down": dtm.RowwiseParallel()}
        >>> model = dtm.parallelize_module(MLP(), mesh, plan)
        >>> model(x).sum().backward()
    """
    mesh = device_mesh or torch_internals.current_mesh()
    if mesh is None:
        raise Error("parallelize_module needs a mesh")
    device_of(mesh)
    repair_strided_shards()
    options = Options(strict, cost_model, reduce_dtype)
    awaits_plan = False
    if isinstance(parallelize_plan, str) and parallelize_plan == "auto":
        parallelize_plan = _plan_by_example(module, mesh, options)
        awaits_plan = parallelize_plan is None
        if awaits_plan and mesh.size() < torch.distributed.get_world_size():
            raise Error(
                "'auto' would plan this model at its first call, so its replicas outside the mesh "
                "could get other plans; call dtm.auto_plan with one example on all ranks"
            )
    with planning_together(module, mesh, src_data_rank, strict) as compare:
        # All checks come first, so that an error leaves the model as it was.
        options.function_attributes(Mesh.of(mesh))
        rules = list(matching.resolve(module, parallelize_plan, Mesh.of(mesh)))
        planned = {each for each, _ in rules}
        modules = list(dict.fromkeys(_modules_on(module, mesh, planned)))
        for submodule in modules:
            region = region_of(submodule)
            if region and region.mesh != mesh and matching.rules_of(submodule):
                raise Error(
                    f"a {type(submodule).__name__} is planned on another mesh "
                    f"({Mesh.of(region.mesh)}); to use several axes at once, give one plan of "
                    "dtm.Boundary on the whole mesh"
                )
        placer = parameters.Placer(module, rules, modules, mesh, src_data_rank)
        compare(rules)
    for tied in placer.place():
        # A module outside `module`, such as a tied head, now has a DTensor too. As a region it
        # still takes and gives plain tensors.
        if region_of(tied) is None:
            _make_region(tied, mesh, options)
    for each, rule in rules:
        matching.attach(each, rule)
    for submodule in modules:
        region = region_of(submodule)
        holds_plan = any(matching.rules_of(below) for below in submodule.modules())
        if submodule is module or holds_plan or next(submodule.parameters(), None) is not None:
            earlier = region.options if region and region.mesh == mesh else Options()
            _make_region(submodule, mesh, options.over(earlier))
    if awaits_plan:
        vars(module)["forward"].awaits_plan = True
    for integration in _integrations:
        integration.after_planning(module)
    return module
