"""Makes each real tensor that traced code reaches an argument of the graph."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._core import layouts, subclasses, torch_internals
from .._core.floats import VaryingFloat
from .._core.layouts import Shape
from .._core.local_shards import known_shard
from .._ir.graph import TensorType, Value
from ..errors import error_here, user_source
from .arguments import Argument, Captured, Distribution, Input, Origin, Slot
from .assumptions.calls import Tensors
from .assumptions.tensors import Real
from .autograd import non_leaf
from .cells import Root
from .context import TraceContext
from .refusals import not_compilable
from .restarts import FoundGrowth
from .symbols import Symbols
from .tensors import CPU, Geometry, Traced, arrangement_of

_INDEX_TYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


def _values_in(tensor: torch.Tensor) -> range:
    """The range of an index tensor's values, from which `dtensor-run` draws random inputs."""
    if tensor.is_meta or tensor.numel() == 0:
        return range(1)
    return range(int(tensor.min()), min(int(tensor.max()) + 1, 2**63 - 1))


def in_memory(shape: Shape, dtype: torch.dtype) -> TensorType:
    """A tensor's type in a program, where a complex one has a last dimension of size 2."""
    return (
        TensorType((*shape, 2), dtype.to_real()) if dtype.is_complex else TensorType(shape, dtype)
    )


def _finder(origin: Origin) -> Callable[[Tensors], torch.Tensor]:
    """A function from the tensors that a caller passes to the one at `origin`."""
    if isinstance(origin, Input):
        return lambda inputs: inputs[origin.position]
    if isinstance(origin, Slot):
        return lambda _: origin.table.get(origin.key)  # type: ignore[return-value]
    assert isinstance(origin, Captured)
    return lambda _: origin.tensor


class Lifter:
    """Declares the graph's arguments, and gives the traced tensor for any tensor.

    Attributes:
        arguments: all that have been declared, in order, whether or not the code reads them.
        stand_ins: the traced tensor that the code sees for each argument.
        leaves: the leaf tensor that autograd sees for each argument that requires grad.
        assumptions: what the code has learned of the real tensors and floats.
        num_inputs: how many tensors the caller passes.
    """

    def __init__(self, context: TraceContext, symbols: Symbols) -> None:
        self.context, self._symbols = context, symbols
        self.arguments: list[Argument] = []
        self.stand_ins: dict[Argument, Traced] = {}
        self.leaves: dict[Argument, Traced] = {}
        self._known: dict[tuple[int, bool], tuple[torch.Tensor, Argument]] = {}
        self.assumptions, self.num_inputs = symbols.assumptions, 0
        self._reals: list[Real] = []
        self._scalars: dict[int, Argument] = {}

    def declare(self, name: str, origin: Origin, distribution: Distribution) -> Argument:
        """Adds an argument to the graph."""
        graph = self.context.graph
        value = graph.value(*in_memory(*distribution.geometry.type), graph.body)
        outer, graph.block, graph.local_map = (graph.block, graph.local_map), graph.body, None
        cell = Root(graph, self.context.unpack(value, distribution.geometry.dtype))
        graph.block, graph.local_map = outer
        self.arguments.append(Argument(name, origin, distribution, value, cell))
        return self.arguments[-1]

    def _distribution(self, tensor: torch.Tensor, name: str) -> Distribution:
        dense = Geometry.dense(tensor.shape, tensor.dtype)
        if isinstance(tensor, DTensor):
            self.context.use_mesh(tensor.device_mesh, repr(name))
            return Distribution(dense, layouts.of_dtensor(tensor), is_dtensor=True)
        if shard := known_shard(tensor):
            self.context.use_mesh(shard.mesh, f"{name!r}, a shard from an earlier call,")
            return Distribution(Geometry.dense(shard.shape, tensor.dtype), shard.layout)
        geometry = Geometry.arranged(dense.shape, arrangement_of(tensor), tensor.dtype)
        layout = None if self.context.exported else self.context.mesh.replicated()
        return Distribution(geometry, layout)

    def _varying(self, tensor: torch.Tensor, name: str, given: Distribution) -> Distribution:
        """`given` with a symbol in place of each size that has changed between calls."""
        (shape, _, _, dtype), layout, _ = given
        # A strided shard needs a size that is a multiple of its blocks, so that size stays fixed.
        fixed = {p.dim for p in layout or () if p.outer * p.unit > 1}
        shape = tuple(
            size if dim in fixed else self._symbols.size(f"{name}.{dim}", size)
            for dim, size in enumerate(shape)
        )
        is_dense = given.geometry == Geometry.dense(given.geometry.shape, dtype)
        order = None if is_dense else arrangement_of(tensor)
        return given._replace(geometry=Geometry.arranged(shape, order, dtype))

    def obstacle(self, tensor: torch.Tensor) -> str:
        """What `tensor` is, if it cannot be an argument of the graph."""
        if self.context.exported and torch_internals.is_fake(tensor):
            return ""
        with self.context.paused():
            return subclasses.obstacle(tensor)

    def require_plain(self, tensor: torch.Tensor, name: str) -> None:
        if obstacle := self.obstacle(tensor):
            raise not_compilable(f"{name!r} is {obstacle}; compiled code takes plain tensors")

    def lift(
        self, tensor: torch.Tensor, name: str, origin: Origin, given: Distribution | None = None
    ) -> tuple[Traced, Argument]:
        """The stand-in and the argument for a real tensor. They are made on its first use."""
        # An input that is also a parameter gets two arguments, since the next call's input may be
        # another tensor.
        key = id(tensor), isinstance(origin, Input)
        if key not in self._known:
            self.require_plain(tensor, name)
            with self.context.paused():
                given = given or self._distribution(tensor, name)
                if isinstance(origin, Input):
                    given = self._varying(tensor, name, given)
                elif isinstance(origin, Slot) and not isinstance(tensor, nn.Parameter):
                    given = self._varying(tensor, f"self.{name}", given)
                argument = self.declare(name, origin, given)
                argument.is_cpu = tensor.is_cpu
                device = CPU if tensor.is_cpu else None
                traced = Traced(self.context, given.geometry, argument.cell, device)
                if tensor.requires_grad:
                    self.leaves[argument], traced.requires_grad = traced, True
                    traced = traced if tensor.is_leaf else non_leaf(traced)
                traced.known_layout = argument.distribution.layout
                real = Real(tensor, name, _finder(origin), self.context, self.assumptions)
                self._reals.append(real)
                traced.stands_for, argument.cell.real = real, weakref.ref(real)
                traced.real_type = subclasses.single_device_type(type(tensor))
                if traced.real_type is torch.Tensor and isinstance(tensor, nn.Parameter):
                    traced.real_type = nn.Parameter
                if self.context.exported and tensor.dtype in _INDEX_TYPES:
                    argument.valid = _values_in(torch_internals.local_of(tensor))
            self._known[key], self.stand_ins[argument] = (tensor, argument), traced
        _, argument = self._known[key]
        return self.stand_ins[argument], argument

    def traced(self, tensor: torch.Tensor) -> Traced:
        """`tensor` itself if it is traced, and otherwise the stand-in for it."""
        if not isinstance(tensor, Traced):
            return self.lift(tensor, f"tensor at {user_source()}", Captured(tensor))[0]
        if tensor.context is not self.context:
            raise error_here(f"the tensor from {tensor.source} is left from an earlier compilation")
        return tensor

    def literal(self, tensor: torch.Tensor, device: torch.device = CPU) -> Traced:
        """Traces `torch.tensor(...)`, whose values are in the CPU tensor `tensor`."""
        context = self.context
        if tensor.numel() == 1 and not tensor.is_complex():
            value = context.builder.full(tensor.shape, tensor.item(), tensor.dtype)
            cell = Root(context.graph, value, tensor)
        elif tensor.numel() == 0 and not tensor.is_complex():
            cell = Root(context.graph, context.builder.empty(tensor.shape, tensor.dtype))
        else:
            with context.paused():
                kept = tensor.to(context.device)
            cell = Root(context.graph, self.traced(kept).cell.read())
        return Traced(context, Geometry.of(tensor), cell, device)

    def packed(self, tensor: torch.Tensor) -> Value:
        """The current value of `tensor`, in the form in which a program would return it."""
        traced = self.traced(tensor)
        original = traced if traced.same_as is None else traced.same_as
        for name, (_, culprit) in original.attributes.items():
            raise not_compilable(
                f"the code sets .{name} on a tensor that it returns or keeps, which a compiled "
                "call would not do; return the value beside the tensor",
                culprit,
            )
        return self.context.pack(traced.cell.read())

    def float_attribute(self, name: str, slot: Slot, value: float) -> VaryingFloat | None:
        """The stand-in for the float in a module's `slot`, if that has changed between calls."""
        if not self._symbols.has_varied(f"self.{name}", value):
            return None
        self.assumptions.attributes.append(slot)
        return self._symbols.varying(f"self.{name}", value)  # type: ignore[no-any-return]

    def expect_float(self, name: str, value: float) -> None:
        """Restarts the trace, so that the attribute `name` varies, if the code has changed it."""
        if history := self._symbols.history_for_varying(f"self.{name}", value):
            raise FoundGrowth(history)

    def scalar_argument(self, number: VaryingFloat) -> Value | None:
        """The 0-d tensor that holds `number`. In a local_map it is None, as ranks may differ."""
        if self.context.graph.local_map is not None:
            return None
        if number.step not in self._scalars:
            origin = Input(self.num_inputs + len(self._scalars))
            scalar = Distribution(Geometry.dense((), torch.float64), self.context.mesh.replicated())
            name = self._symbols.floats.get(number.step, f"float at {user_source()}")
            self._scalars[number.step] = self.declare(name, origin, scalar)
            self.assumptions.scalars.append(number.step)
        self._scalars[number.step].cell.was_read = True
        return self._scalars[number.step].value

    def fix_floats(self) -> NoReturn:
        raise FoundGrowth(self._symbols.floats_as_they_are())

    @contextlib.contextmanager
    def passing_floats(self) -> Iterator[None]:
        """Encloses a trace. If that fails while floats vary, it starts again with them fixed."""
        self.assumptions.tape.consumer = self
        try:
            yield
        except Exception:
            if self._symbols.floats:
                self.fix_floats()
            raise
        finally:
            self.assumptions.tape.consumer = None

    def state_tensor(
        self, tensor: torch.Tensor, name: str, slot: Slot, is_parameter: bool
    ) -> Traced:
        """The stand-in for the tensor in a module's `slot`."""
        if isinstance(tensor, Traced):
            return tensor
        traced, argument = self.lift(tensor, name, slot)
        if is_parameter:
            argument.paths.append(name)
        return traced

    def reachable(self) -> list[tuple[Argument, torch.Tensor]]:
        """The real tensors that the code may have used directly, as through a closure."""
        return [(a, tensor) for (_, is_input), (tensor, a) in self._known.items() if not is_input]
