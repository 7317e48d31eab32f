"""Turns each op that traced code runs into IR: by its lowering, by other ops, or as a fallback."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._core import floats, sizes, torch_internals, trees
from ..._core.torch_internals import OpOverload
from ..._ir.graph import TensorType, Value
from ..._ir.types import Inexpressible, quote
from ..._lowering import complex_numbers, factories, indexing, registry, views
from ..._lowering.registry import Context, Lowered, Unsupported, aten
from ...errors import error_here
from .. import op_internals
from ..arguments import Argument, Distribution, Seed
from ..cells import Root, View, from_parts, parts
from ..lifting import Lifter, in_memory
from ..refusals import NotCompilable, not_compilable, own_refusals
from ..symbols import Symbols
from ..tensors import CPU, Geometry, Traced, needs_values, placement_in_memory
from . import decompositions, fallbacks, schemas
from .checks import CONDITIONS, Checks
from .draws import Draws
from .inference import Inference, Inferred
from .origins import Origins

Args = Sequence[Any]
Kwargs = dict[str, Any]

_TYPES = {
    torch.SymInt: torch.int64,
    torch.SymBool: torch.bool,
    **dict.fromkeys((torch.SymFloat, floats.VaryingFloat), torch.float64),
}


def _writes_at_indices(op: OpOverload, args: Args) -> bool:
    """Whether an in-place op is given the positions to write to, and not a mask of all."""
    is_masked = any(each.dtype == torch.bool for each in trees.tensors(args[1:2]))
    return not is_masked and op.name().startswith(("aten::index_", "aten::scatter"))


class Dispatcher(torch_internals.TorchDispatchMode):
    """The dispatch mode that receives every op of the traced code.

    `check` is called before each op, and raises if tracing should stop, as when a rank has died.

    Attributes:
        draws: numbers the random ops.
        checks: the code's checks of tensors' values.
        origins: knows the line of each autograd node.
        fallbacks: the ops that the program will run through PyTorch, indexed by their ids.
        effects: the name of each op that runs only for its side effect, and a placeholder result.
    """

    def __init__(self, lifter: Lifter, symbols: Symbols, check: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws = Draws()
        self.fallbacks: list[fallbacks.Fallback] = []
        self.effects: list[tuple[str, Traced]] = []
        self.checks = Checks(lifter, self.effects)
        self._lifter, self._symbols, self._check = lifter, symbols, check
        self._context, self.graph = lifter.context, lifter.context.graph
        self._infer = Inference(symbols, self._context.device)
        self.origins = Origins(self.graph)
        self._seeds: dict[torch.Generator | None, Argument] = {}
        self._decomposing = False
        self._alias: View | None = None

    def alias(self, tensor: Traced, value: Lowered) -> Traced:
        """Makes a view of `tensor`, which autograd sees as one too, whose SSA value is `value`."""
        # If a view's base was written, reading `grad_fn` replays the view's op. That must happen
        # now, before `_alias` intercepts the next op.
        _ = tensor.grad_fn
        self._alias = View(tensor.cell, value)
        try:
            with torch.enable_grad():
                result: Traced = aten.alias(tensor)
            result.same_as = tensor if tensor.same_as is None else tensor.same_as
            return result
        finally:
            self._alias = None

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        try:
            return self._dispatch(op, args, kwargs or {})
        except Inexpressible as error:
            raise not_compilable(error.reason) from None

    def _dispatch(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if self._alias is not None:
            return Traced(self._context, Geometry.of(args[0]), self._alias, args[0].device)
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if schemas.is_collective(op):
            raise (not_compilable if self.graph.local_map else error_here)(
                f"a hand-written collective ({op}) has no meaning in code that is traced for one "
                "device; use dtm.redistribute, or put it in a dtm.local_map"
            )
        if self._symbols.floats:
            args, kwargs = fallbacks.with_numbers((args, kwargs), floats.unwrapped)
        if op_internals.is_composite(op) and op not in registry.WHOLE:
            with self:
                return op.decompose(*args, **kwargs)
        # Inside a local_map, bincount may run through PyTorch instead, with no limit on its values.
        if op is aten.bincount.default and len(args) == 3 and self.graph.local_map is None:
            with self:
                return decompositions.bincount(*args)
        self._check()
        self.origins.locate(self._context.in_backward)
        if op is aten.lift_fresh.default and not isinstance(args[0], Traced):
            return self._lifter.literal(args[0])

        written = schemas.written(op, args, kwargs)
        args, kwargs = trees.replace(
            (args, kwargs), map(self._lifter.traced, trees.tensors((args, kwargs)))
        )
        if not written:
            return self._run(op, args, kwargs)
        result = self._run_writing(op, args, kwargs)
        # An in-place op returns the very tensor that it was given, which may be a real one.
        given = {id(self._lifter.traced(tensor)): tensor for tensor in written}
        return trees.replace(
            result, (given.get(id(tensor), tensor) for tensor in trees.tensors(result))
        )

    def _seed(self, generator: torch.Generator | None) -> tuple[Value, int]:
        """The argument that holds each call's seed for `generator`, and a number for this op."""
        if generator not in self._seeds:
            scalar = Distribution(Geometry.dense((), torch.int64), self.graph.mesh.replicated())
            self._seeds[generator] = self._lifter.declare("seed", Seed(generator), scalar)
        return parts(self._seeds[generator].cell.read())[0], self.draws.next()

    def emit_fallback(
        self, name: str, run: Callable[..., Any], operands: list[Lowered], types: list[TensorType]
    ) -> list[Lowered]:
        """Emits a `compute.fallback`, at which the program calls `run` on real tensors."""
        given = [
            TensorType(first.shape, first.dtype.to_complex() if rest else first.dtype)
            for first, *rest in map(parts, operands)
        ]
        op = f"fallback {quote(name)} id {len(self.fallbacks)}"
        self.fallbacks.append(fallbacks.Fallback(name, self.graph.source, run, given, types))
        context, outputs = self._context, [in_memory(*each) for each in types]
        values = context.builder.compute(op, list(map(context.pack, operands)), outputs)
        return [
            context.unpack(value, dtype) for value, (_, dtype) in zip(values, types, strict=True)
        ]

    def _builder(self, results: Sequence[TensorType]) -> Context:
        return Context(self.graph, results, self._seed)

    def _attempt(self, emit: Callable[[], Any]) -> Any:
        """Returns `emit()`. If that is unsupported, erases its ops and returns NotImplemented."""
        ops, mark = self.graph.block.ops, len(self.graph.block.ops)
        try:
            result = emit()
        except Unsupported:
            result = NotImplemented
        if result is NotImplemented:
            del ops[mark:]
        return result

    def _lower(
        self, op: OpOverload, call: Any, operands: list[Lowered], types: list[TensorType]
    ) -> list[Lowered] | None:
        """Applies the lowering of `op`, or returns None if it has none for these arguments."""
        is_complex = any(len(parts(operand)) > 1 for operand in operands)
        lowering = registry.find(op, is_complex or any(dtype.is_complex for _, dtype in types))
        if lowering is None:
            return None
        args, kwargs = call(iter(operands))
        result = self._attempt(lambda: lowering(self._builder(types), *args, **kwargs))
        if result is NotImplemented:
            return None
        values = result if isinstance(result, list) else [result]
        for value, (shape, dtype) in zip(values, types, strict=True):
            got = parts(value)[0]
            fits = sizes.same_shape(got.shape, shape) or got.shape == shape
            if not fits or got.dtype != dtype.to_real():
                raise error_here(f"the lowering of {op} gave {got.type}, not {dtype} {shape}")
        return values

    def _decompose(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Traces the decomposition of `op`. Returns NotImplemented if that needs a fallback."""
        define = op.decompose if op in registry.WHOLE else decompositions.table().get(op)
        if define is None:
            return NotImplemented

        def run() -> Any:
            with self, contextlib.suppress(NotCompilable), own_refusals(self._context):
                return define(*args, **kwargs)
            return NotImplemented

        outer, self._decomposing = self._decomposing, True
        try:
            return self._attempt(run)
        finally:
            self._decomposing = outer

    def _fall_back(
        self,
        op: OpOverload,
        call: fallbacks.OperatorCall,
        operands: list[Lowered],
        types: list[TensorType],
        for_effect: bool = False,
    ) -> list[Lowered]:
        if self._decomposing:
            raise Unsupported
        b = self._builder(types)
        operands = [*operands, *(b.full((), n, _TYPES[type(n)]) for n in call.numbers)]
        run = fallbacks.for_effect(call.run) if for_effect else call.run
        if torch.Tag.nondeterministic_seeded in op.tags:
            seed, number = self._seed(None)
            run, operands = fallbacks.seeded(run, number), [seed, *operands]
        elif op.namespace != "aten" and self.graph.local_map is None:
            run = fallbacks.unseeded(run, self._context.device)
        return self.emit_fallback(str(op), run, operands, types)

    def _run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Traces an op that writes to none of its arguments."""
        if op is aten.as_strided.default:
            args, kwargs = self._within_input(*args, **kwargs), {}
        tensors = trees.tensors((args, kwargs))
        constants = [tensor.cell.constant for tensor in tensors]
        is_known = all(constant is not None for constant in constants)
        if tensors and is_known and schemas.folds(op) and not any(map(sizes.is_symbolic, args)):
            device = self._infer.device_of(op, tensors, kwargs.get("device"))
            args, kwargs = trees.replace((args, kwargs), iter(constants))
            result = op(*args, **(kwargs | {"device": CPU} if "device" in kwargs else kwargs))
            literals = (self._lifter.literal(each, device) for each in trees.tensors(result))
            return trees.replace(result, literals)
        if op in CONDITIONS and not self._decomposing:
            with self:
                if (passes_if := self.checks.branch(op, args, kwargs)) is not None:
                    return passes_if
        rebuild, geometry, _ = inferred = self._infer(op, args, kwargs)
        types = [each.type for each in geometry]
        call, operands = trees.template((args, kwargs)), [t.cell.read() for t in tensors]
        if not types:
            self._run_for_effect(op, args, kwargs, operands)
            return rebuild(iter(()))
        values = self._lower(op, call, operands, types)
        if values is None:
            result = self._decompose(op, args, kwargs)
            if result is not NotImplemented:
                return result
            if kwargs.get("generator") is not None:
                raise not_compilable(
                    f"{op} runs through PyTorch, and cannot have its own generator"
                )
            values = self._fall_back(op, fallbacks.operator_call(op, args, kwargs), operands, types)
        if schemas.is_view(op) and len(values) == len(tensors) == 1:
            view = self._view(op, args, kwargs, values[0], types[0])
            lies = geometry[0]
            if op is aten.as_strided.default:  # `_within_input` has made its offset relative.
                lies = lies._replace(offset=args[0].storage_offset() + args[3])
            return Traced(self._context, lies, view, args[0].device)
        return self._new_tensors(inferred, values)

    def _new_tensors(self, inferred: Inferred, values: Sequence[Lowered]) -> Any:
        results = zip(inferred.geometry, values, inferred.devices, strict=True)
        return inferred.rebuild(
            Traced(self._context, geometry, Root(self.graph, value), device)
            for geometry, value, device in results
        )

    def _run_for_effect(
        self, op: OpOverload, args: Args, kwargs: Kwargs, operands: list[Lowered]
    ) -> None:
        """Traces an op with no result, such as an assertion, and gives it one to keep it alive."""
        is_repeated = self.graph.recomputation and op.name().startswith("aten::_assert")
        if op is aten._assert_tensor_metadata.default or is_repeated:
            return
        run, outcome = fallbacks.operator_call(op, args, kwargs), Geometry.dense((), torch.bool)
        values = self._lower(op, trees.template((args, kwargs)), operands, [outcome.type])
        if values is None:
            if self.graph.local_map is not None:
                raise needs_values(str(op))
            values = self._fall_back(op, run, operands, [outcome.type], for_effect=True)
        if self.graph.local_map is None and not self._decomposing:
            self.effects.append(
                (str(op), Traced(self._context, outcome, Root(self.graph, values[0])))
            )

    def _within_input(
        self, x: Traced, size: Args, stride: Args, storage_offset: int | None = None
    ) -> Args:
        """Checks and normalizes the arguments of `as_strided`, since the graph has no strides."""
        is_offset = storage_offset is not None and placement_in_memory(x, "storage_offset")
        if not x.is_contiguous() or is_offset:
            raise not_compilable("as_strided needs a contiguous tensor that starts its storage")
        return x, size, stride, storage_offset or 0

    def _view(
        self, op: OpOverload, args: Args, kwargs: Kwargs, value: Lowered, result: TensorType
    ) -> View:
        """The cell for the result of a view op, which knows how to write back to its parent."""
        parent, *options = args
        call, run = trees.template((args, kwargs)), fallbacks.operator_call(op, args, kwargs)
        keeps_elements = parent.dtype == result.dtype and op is not aten._conj.default

        def forward(base: Lowered, dtype: torch.dtype = result.dtype) -> Lowered:
            types = [TensorType(result.shape, dtype)]
            return (
                self._lower(op, call, [base], types) or self._fall_back(op, run, [base], types)
            )[0]

        def scatter(b: Context, base: Value, new: Value, *_: Any, **__: Any) -> Value:
            """Inverts any view: applies it to `arange` to find positions, and scatters there."""
            numbers = factories.arange(self._builder([TensorType((base.numel,), torch.int64)]), 0)
            positions = parts(forward(b.reshape(numbers, base.shape), torch.int64))[0]
            flat, index, updates = (b.reshape(v, [v.numel]) for v in (base, positions, new))
            return b.reshape(indexing.scatter(b, flat, 0, index, updates), base.shape)

        def inverse(base: Lowered, new: Any) -> Lowered:
            b = self._builder([result])
            if op is aten.view_as_real.default:
                return complex_numbers.unpack(b, new)
            if op is aten.view_as_complex.default:
                return complex_numbers.pack(b, new)
            if not keeps_elements:
                raise not_compilable(f"cannot write through the view that {op} gives")
            undo, pairs = views.inverse_of(op) or scatter, zip(parts(base), parts(new), strict=True)
            return from_parts([undo(b, old, part, *options, **kwargs) for old, part in pairs])

        return View(parent.cell, value, forward, inverse)

    def _run_writing(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Traces an in-place or `out=` op, by its functional variant if it has one."""
        targets: list[Any] = schemas.written(op, args, kwargs)
        functional = schemas.functional_form(op)
        if torch.Tag.inplace_view in op.tags:
            if functional is None or not schemas.is_view(functional):
                raise not_compilable(
                    f"{op} changes a tensor's storage, which compiled code cannot do"
                )
            self._rebind(targets[0], self._run(functional, args, kwargs))
            return targets[0]

        rebuild, geometry, _ = inferred = self._infer(op, args, kwargs)
        if not _writes_at_indices(op, args):
            for target in targets:
                target.cell.root.is_rewritten |= target.cell.original is target.cell.root
        if functional is not None:
            options = {k: v for k, v in kwargs.items() if k not in schemas.out_names(op)}
            with self:
                results = trees.tensors(functional(*args, **options))
            for target, result in zip(targets, results, strict=True):
                if target.shape != result.shape and schemas.out_names(op):
                    self._rebind(
                        target, self._run(aten._to_copy.default, [result], {"dtype": target.dtype})
                    )
                else:
                    target.cell.write(
                        self._run(aten.copy.default, [target, result], {}).cell.read()
                    )
            return rebuild(iter(targets))

        result = self._decompose(op, args, kwargs)
        if result is not NotImplemented:
            return result
        operands = [tensor.cell.read() for tensor in trees.tensors((args, kwargs))]
        types = [each.type for each in (*geometry, *map(Geometry.of, targets))]
        values = self._fall_back(op, fallbacks.operator_call(op, args, kwargs), operands, types)
        for target, value in zip(targets, values[len(geometry) :], strict=True):
            target.cell.write(value)
        if any(result.alias_info for result in torch_internals.schema(op).returns):
            return rebuild(iter(targets))
        return self._new_tensors(inferred, values[: len(geometry)])

    def _rebind(self, target: Traced, other: Traced) -> None:
        """Gives `target` the geometry and the cell of `other`, as an op like `t_()` needs."""
        if any(target.cell is argument.cell for argument in self._lifter.arguments):
            raise not_compilable("compiled code cannot reshape its caller's tensor in place")
        op_internals.restride(target, other)
        target.cell, target.straight_from, target.known_layout = other.cell, None, None
