"""Infers an op's results by running it on meta tensors, which also checks its arguments."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..._compat.pytorch import WRONG_ON_META, refuse_crashing_call
from ..._core import floats, sizes, trees
from ..._core.torch_internals import OpOverload
from ..._lowering.registry import aten
from ...errors import Error, user_source
from ..refusals import not_compilable
from ..symbols import Symbols
from ..tensors import CPU, Geometry, needs_values
from . import schemas
from .fallbacks import own_generator, with_numbers


class Inferred(NamedTuple):
    """A template of what an op returns, and the geometry and the device of each tensor in it."""

    rebuild: Callable[..., Any]
    geometry: list[Geometry]
    devices: list[torch.device]


# The meta kernels of these ops give a GPU's shapes for the auxiliary results, and the CPU's differ.
_CPU_DIFFERS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
# These ops accept a source on any device. The result is on the device of their first operand.
_COPIES = (aten.copy.default, aten.fill.Tensor)

# The answers for fixed sizes outlive a trace, since every call is traced twice and most meta
# kernels are slow Python.
_lasting_answers: dict[Hashable, Inferred] = {}
_MAX_LASTING_ANSWERS = 4096


class BadCall(Error):
    """PyTorch refuses an op's arguments, as it would on one device."""


def _run(
    op: OpOverload, args: Any, kwargs: Any, given: Sequence[Geometry], where: torch.device | None
) -> Any:
    """Runs `op` on tensors with no data, or on zeros if it has no meta kernel.

    `where` is the device for those zeros. It is None if the sizes are symbolic.
    """

    def run_on(device: str | torch.device) -> Any:
        new_args, options = trees.replace((args, kwargs), (each.on(device) for each in given))
        if schemas.takes(op, "device"):
            options = {**options, "device": torch.device(device)}
        return op(*new_args, **options)

    refuse_crashing_call(op, args, kwargs)
    if op is aten.view.default:
        # The user's `view` is valid for the strides that PyTorch's kernels give, which may not be
        # ours.
        return given[0].on("meta").reshape(args[1])
    if torch.Tag.data_dependent_output in op.tags:
        raise needs_values(f"the result of {op}")
    try:
        if op not in _CPU_DIFFERS and op not in WRONG_ON_META:
            return run_on("meta")
    except RuntimeError as error:
        masks = op is not aten.index.Tensor or any(g.dtype.itemsize == 1 for g in given[1:])
        if (torch.Tag.dynamic_output_shape in op.tags and masks) or "item()" in str(error):
            raise needs_values(f"the shape of what {op} returns") from None
        if not isinstance(error, NotImplementedError) and "fake impl" not in str(error):
            raise BadCall(
                f"{user_source()}: {op}: {error}\nnote: shapes here are global, and a plain "
                "argument is whole unless it goes straight into a boundary that declares it sharded"
            ) from error
    # The op has no meta kernel, so it runs on zeros. Each real call checks the shapes again.
    if where is None:
        raise sizes.NotSymbolic(f"{user_source()}: {op} cannot tell its shapes without running")
    with own_generator(where):
        return run_on(where)


def _with_plain_floats(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Replaces varying floats by their values, and fixes them if the shapes may depend on them."""
    is_free = op.namespace in ("aten", "prims") and op.overloadpacket not in (
        aten.arange,
        aten.range,
    )

    def plain(number: Any) -> Any:
        if type(number) is not floats.VaryingFloat:
            return number
        return float(number.example if is_free else number)

    return with_numbers((args, kwargs), plain)


class Inference:
    """Infers results, and caches them, since a model's layers repeat the same calls."""

    def __init__(self, symbols: Symbols, device: torch.device) -> None:
        self._symbols, self._device = symbols, device
        self._answers: dict[Hashable, Inferred] = {}

    def device_of(
        self, op: OpOverload, operands: Sequence[torch.Tensor], wanted: torch.device | None
    ) -> torch.device:
        """Where PyTorch would put the result: on the CPU, or on the program's device.

        The program computes everything on its own device. A result that is said to be on the CPU
        is copied there when it leaves the program.
        """
        ours = self._device
        if wanted is None:
            deciding = operands[:1] if op in _COPIES else operands
            return CPU if all(each.is_cpu for each in deciding) else ours
        if wanted.type == "cpu":
            return CPU
        if wanted.type == "meta" or wanted in (ours, torch.device(ours.type)):
            return ours
        raise not_compilable(f"compiled code runs on {ours}, and cannot make a tensor on {wanted}")

    def __call__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Inferred:
        if self._symbols.floats:
            args, kwargs = _with_plain_floats(op, args, kwargs)
        tensors: list[torch.Tensor] = []
        symbolic: list[Any] = []
        structure = trees.structure((args, kwargs), tensors, symbolic)
        for number in symbolic:
            self._symbols.require_own(number)
        device = self.device_of(op, tensors, kwargs.get("device"))
        given = list(map(Geometry.of, tensors))
        key = op, structure, device, *(each.key if self._symbols else each for each in given)
        if key not in self._answers:
            symbolic += [n for each in given for n in each.numbers if sizes.is_symbolic(n)]
            # A custom op's fake kernel is the user's code, which may read anything.
            is_lasting = not symbolic and op.namespace in ("aten", "prims")
            lasting_key = key, torch.get_default_dtype()
            if is_lasting and (known := _lasting_answers.get(lasting_key)):
                return self._answers.setdefault(key, known)
            with self._symbols.environment.fake_tensors() if symbolic else contextlib.nullcontext():
                result = _run(op, args, kwargs, given, None if symbolic else device)
            results = trees.tensors(result)
            if any(each.layout != torch.strided or each.is_nested for each in results):
                raise not_compilable(f"{op} gives a sparse or nested tensor, not a dense one")
            # An op may say by itself that a result is on the CPU, as a custom op's fake kernel can.
            devices = [CPU if each.is_cpu else device for each in results]
            geometry = list(map(Geometry.of, results))
            self._answers[key] = Inferred(trees.template(result), geometry, devices)
            if is_lasting:
                if len(_lasting_answers) >= _MAX_LASTING_ANSWERS:
                    _lasting_answers.clear()
                _lasting_answers[lasting_key] = self._answers[key]
        return self._answers[key]
