"""One run of a function under tracing, and the graph that comes of it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._compat import huggingface, pipelines
from .._compat.pytorch import repair_strided_shards
from .._core import layouts, module_internals
from .._core.layouts import Layout, Placements
from .._core.sizes import NotSymbolic
from .._core.torch_internals import OpOverload
from .._ir.types import Inexpressible
from .._lowering import registry
from .._lowering.registry import aten
from .._plans.matching import Rule
from ..errors import error_here
from ..options import Options
from . import op_internals, patches
from .arguments import Distribution
from .calls import Calls, Parameters
from .cells import Root, from_parts, parts
from .context import Ranks, TraceContext, current_context
from .finishing import Finisher, refuse_escapes
from .global_view.local_shapes import LocalShapes
from .inputs import Inputs
from .lifting import Lifter
from .mode_internals import tracing
from .objects import Substitution
from .ops import derivatives, recurrent
from .ops.dispatch import Dispatcher
from .recording.holding import holds_symbol, holds_traced
from .recording.log import redo
from .recording.recorder import Recorder
from .refusals import Culprit, not_compilable, own_refusals
from .restarts import FoundModule
from .results import Capture
from .state import State
from .symbols import History, Size, Symbols
from .tensors import CPU, Traced

# The traces whose `run` is in progress, in any thread.
_running: "dict[TraceContext, Trace]" = {}


# Integrations add to this. Each hook gets a module and its traced result, and gives the new result.
RESULT_HOOKS: list[Callable[[nn.Module, Any], Any]] = []


def current() -> "Trace | None":
    """The trace that this thread is running code for, if any."""
    context = current_context()
    return None if context is None else _running[context]


@contextlib.contextmanager
def _refusing_low_level_errors() -> Iterator[None]:
    """Makes refusals of the errors that come from the IR's builders and from PyTorch's C++."""
    try:
        yield
    except Inexpressible as error:
        raise not_compilable(error.reason) from error
    except RuntimeError as error:
        if type(error) is RuntimeError and op_internals.NO_MEMORY in str(error):
            raise not_compilable(f"native code wants an address, but {error}") from error
        raise


class _UnrecordedDispatcher(Dispatcher):
    """Keeps the recorder out of our lowerings. Only a custom op may run the user's code."""

    recorder: Recorder

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with self.recorder.deaf() if op.namespace == "aten" else contextlib.nullcontext():
            return super().__torch_dispatch__(op, types, args, kwargs)


class Trace:
    """Assembles the parts of the tracer, and runs a function under them once.

    Args:
        ranks: the mesh that the graph is for, and our position in it.
        options: what the user told the compiler besides the plan.
        exported: whether the graph is for `dtm.export`. Then every module call becomes a region,
            and parameters get their layouts from the graph's plan.
        rules: the plan's rules by module, besides those that `parallelize_module` attached.
        differentiates: whether to trace the backward too, if a result requires grad.
        history: the sizes of earlier calls. A size that differs from them becomes symbolic.
        device: where the program will run.
        check: called before each op. It raises if tracing should stop.
        declared: the sizes that are symbolic whatever their history, by name.
        modules: those that an earlier attempt has raised `FoundModule` for. None if the caller
            does not try again.
        make_lifter: makes the `Lifter`, which decides how real tensors enter the graph.
    """

    def __init__(
        self,
        ranks: Ranks,
        options: Options,
        exported: bool = False,
        rules: Mapping[nn.Module, list[Rule]] = {},
        differentiates: bool = True,
        history: History | None = None,
        device: torch.device = CPU,
        check: Callable[[], None] = lambda: None,
        declared: Mapping[str, Size] = {},
        modules: Sequence[nn.Module] | None = None,
        make_lifter: Callable[[TraceContext, Symbols], Lifter] = Lifter,
    ) -> None:
        self._differentiates, self._modules = differentiates, modules
        self.context = TraceContext(ranks, device, exported, options.has_eager_fallback, self)
        self.symbols = symbols = Symbols(history, declared)
        self.lifter = lifter = make_lifter(self.context, symbols)
        self._recorder = Recorder(self.context)
        self.recording = self._recorder.accesses.recording
        self.dispatcher = dispatcher = _UnrecordedDispatcher(lifter, symbols, check)
        dispatcher.recorder = self._recorder
        self._inputs, self._state = Inputs(lifter, symbols), State(lifter)
        self._calls = Calls(lifter, dispatcher, self._inputs, rules)
        self._local_shapes = LocalShapes(self.context.graph)
        self._finisher = Finisher(lifter, symbols, self._state, dispatcher, self._calls, options)

    def redistribute(
        self, tensor: torch.Tensor, placements: Placements, mesh: DeviceMesh | None
    ) -> Traced:
        """Traces a request for a layout. The result is a copy, as in eager PyTorch."""
        context, graph = self.context, self.context.graph
        if graph.local_map is not None:
            raise error_here("inside a local_map tensors are plain, and cannot be redistributed")
        if mesh is not None:
            context.use_mesh(mesh, "the layout")
        traced = self.lifter.traced(tensor)
        layout = context.layout_for(traced, placements, "the tensor")
        if why := layouts.misfit(layout, traced.shape, traced.dtype):
            raise error_here(f"the tensor cannot be {layouts.spell(layout)}: {why}")
        result: Traced = aten.clone(traced)
        values = [graph.redistribute(part, layout) for part in parts(result.cell.read())]
        result.cell, result.known_layout = Root(graph, from_parts(values)), layout
        result.is_requested, result.locality = True, None
        return result

    def unwrap(
        self, tensor: torch.Tensor, method: str, wanted: Layout, gradient: Placements | None
    ) -> torch.Tensor:
        """Traces `tensor.to_local()` or `tensor.full_tensor()`, as `method` says."""
        return self._calls.unwrap(tensor, method, wanted, gradient)

    def call_module(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Traces `forward` as a call of `module`, with the boundaries that the plan gives it."""
        self._adopt(module)
        self._recorder.accesses.lookup(type(module), "forward")
        self._recorder.calling(forward)
        graph, rules = self.context.graph, self._calls.rules_of(module)
        if graph.local_map is not None:
            return forward(*args, **kwargs)
        with self.context.modules.inside(module), self._local_shapes.inside(module):
            if rules or self.context.exported:
                result = self._calls.call(self._state.paths[module], rules, forward, args, kwargs)
            else:
                result = forward(*args, **kwargs)
        for hook in RESULT_HOOKS:
            result = hook(module, result)
        return result

    def run(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        module: nn.Module | None = None,
        shards: Mapping[int, Distribution] = {},
    ) -> Capture:
        """Traces `function`, which calls `module` if there is one.

        `shards` gives, by position, the inputs that an earlier attempt found to be this rank's
        shard of a larger tensor.
        """
        graph, finished = self.context.graph, False
        accesses = self._recorder.accesses
        substitution = Substitution(functools.partial(self._inputs.stand_in, shards), accesses)
        try:
            with contextlib.ExitStack() as stack:
                self._enter(stack)
                stack.enter_context(_refusing_low_level_errors())
                stack.enter_context(self.lifter.passing_floats())
                stack.enter_context(
                    self.dispatcher.checks.allowed(
                        lambda: self._state.was_assigned() or substitution.was_changed()
                    )
                )
                stack.enter_context(own_refusals(self.context))
                parameters = Parameters(module.forward if module is not None else function)
                args = [substitution(parameters.at(i), value) for i, value in enumerate(args)]
                kwargs = {name: substitution(name, value) for name, value in kwargs.items()}
                if self.symbols:
                    stack.enter_context(patches.SYMBOLIC_SIZES.applied(None))
                accesses.arguments = substitution.opened
                accesses.reach(*substitution.opaque)
                # Programs are looked up by the global hooks, so those need no guard.
                accesses.leave_to_state(module_internals.GLOBAL_HOOKS, restored=())
                stack.enter_context(self._recorder.recording())
                source = graph.source
                with own_refusals(self.context), self._local_shapes.checked():
                    returned = self._run(function, args, kwargs, module)
                graph.source = source
                substitution.refuse_other_changes(source)
                capture = self._finisher.finish(
                    returned, self._inputs.tensors, substitution, self._differentiates
                )
                self._put_off_refusals(capture)
                capture.fit = self._inputs.fit()
            finished = True
        finally:
            # Drop all our references to traced tensors, so that any survivor is held by the user.
            args, kwargs, returned = (), {}, None
            self._inputs.tensors.clear()
            with accesses.ending():
                substitution.restore()
                self._state.restore(everything=not finished)
            accesses.forget()
            self.lifter.stand_ins.clear()
            self.lifter.leaves.clear()
            self.dispatcher.effects.clear()
        self._judge_changes(capture)
        refuse_escapes(self.context, self._state, capture)
        if self.context.exported:
            redo(self.recording.changes)
        return capture

    def _judge_changes(self, capture: Capture) -> None:
        """Refuses the effects that cannot be made just before the program runs."""
        for place, _, new, culprit in self.recording.changes:
            if holds_traced(new):
                raise not_compilable(
                    f"this keeps a tensor in {place.name}, which compiled calls would not update; "
                    "return it, assign it to an attribute of the module, or pass its holder as an "
                    "argument whose class is given to dtm.register_stateful",
                    culprit,
                )
            if holds_symbol(new):
                raise NotSymbolic(f"{culprit.source}: this keeps a size in {place.name}")
        if changes := self.recording.backward_changes:
            place, _, _, culprit = changes[0]
            changes.clear()
            refusal = not_compilable(f"the backward changes {place.name}", culprit)
            if self.context.has_eager_fallback:
                raise refusal
            capture.joint = str(refusal)

    def _put_off_refusals(self, capture: Capture) -> None:
        """With no eager fallback, a refusal in the backward is an error only if that is run."""
        context = self.context
        if context.refusals and context.in_backward and not context.has_eager_fallback:
            capture.joint = str(context.refusals[0])
            context.refusals.clear()

    def _enter(self, stack: contextlib.ExitStack) -> None:
        """Switches this thread and PyTorch to tracing, until `stack` is closed."""
        context, draws = self.context, self.dispatcher.draws
        pipelines.repair()
        repair_strided_shards()
        _running[context] = self
        stack.callback(_running.pop, context)
        stack.enter_context(context.entered())
        whole = {op: functools.partial(derivatives.call_whole, draws, op) for op in registry.WHOLE}
        kernels = huggingface.autograd_kernels() | recurrent.KERNELS | derivatives.KERNELS | whole
        stack.enter_context(tracing(self.dispatcher, kernels))
        listeners = patches.Listeners(
            context, self.lifter, self._state, draws, self.dispatcher.checks
        )
        stack.enter_context(patches.TRACING.applied(listeners))
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._on_call))

    def _on_call(self, module: nn.Module, _: Any) -> None:
        if self.context.is_current():
            self._adopt(module)

    def _adopt(self, root: nn.Module, path: str | None = None) -> None:
        if root not in self._state.paths:
            # The recorder must not see the stand-ins being put in.
            with self._recorder.deaf():
                self._restart_if_changed(root)
                known = len(self._state.paths)
                self._state.adopt(root, path)
                for module in itertools.islice(self._state.paths, known, None):
                    tables = module_internals.module_tables(module)
                    guarded = *tables, *module_internals.hook_options(module)
                    self._recorder.accesses.reach(module)
                    self._recorder.accesses.leave_to_state(guarded, restored=tables[:3])

    def _restart_if_changed(self, root: nn.Module) -> None:
        """`State` must see a module as it was before the call, as in `net.eval(); net(x)`."""
        accesses = self._recorder.accesses
        if self._modules is not None and accesses.is_external(root):
            new = (each for each in root.modules() if each not in self._state.paths)
            if accesses.was_written(
                t for each in new for t in module_internals.module_tables(each)
            ):
                raise FoundModule(root)

    def _run(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        module: nn.Module | None,
    ) -> Any:
        if module is not None:
            self._adopt(module, "")
        elif isinstance(owner := getattr(function, "__self__", None), nn.Module):
            self._adopt(owner)
        for each in self._modules or ():
            self._adopt(each)
        if self.context.exported:
            for each in self._state.paths:
                forward = getattr(each.forward, "uncompiled", each.forward)
                marked = functools.partial(self.call_module, each, forward)
                self._state.stand_in(vars(each), "forward", functools.wraps(forward)(marked))

        self._recorder.calling(function)
        source, had_grad = self.context.graph.source, torch.is_grad_enabled()
        returned = function(*args, **kwargs)
        if torch.is_grad_enabled() != had_grad:
            raise not_compilable("the code leaves grad mode changed; use `with torch.no_grad():`")
        if any(leaf.grad is not None for leaf in self.lifter.leaves.values()):
            reason = "compiled code cannot set a .grad; call backward() outside it"
            raise not_compilable(reason, Culprit(source, None))
        return returned
