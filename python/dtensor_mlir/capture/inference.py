"""Asks PyTorch what an op returns, which also has it check the call."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .. import sizes, trees
from ..errors import Error, error_here, user_source
from ..lowering.registry import aten
from ..torch_internals import OpOverload
from . import schemas
from .fallbacks import own_generator
from .symbols import Symbols
from .tensors import Geometry, needs_values

# A template of what the op returns, and the geometry of each tensor in it.
Inferred = tuple[Callable[..., Any], list[Geometry]]

# On `meta`, these give their auxiliary results the shapes that they have on a GPU.
_CPU_DIFFERS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)


class BadCall(Error):
    """PyTorch refuses an op's arguments, as it would on one device."""


def _run(
    op: OpOverload, args: Any, kwargs: Any, given: Sequence[Geometry], where: torch.device | None
) -> Any:
    """`where` is the device for an op that has to run, or None if the sizes are symbolic."""

    def run_on(device: str | torch.device) -> Any:
        new_args, options = trees.replace((args, kwargs), (each.on(device) for each in given))
        if schemas.takes(op, "device"):
            options = {**options, "device": torch.device(device)}
        return op(*new_args, **options)

    if op is aten.view.default:
        # Our strides are not always those of PyTorch's kernels, which the user went by.
        return given[0].on("meta").reshape(args[1])
    if torch.Tag.data_dependent_output in op.tags:
        raise needs_values(f"the result of {op}")
    try:
        if op not in _CPU_DIFFERS:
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
    # The op cannot tell its results' shapes without running. Each call checks them again.
    if where is None:
        raise sizes.NotSymbolic(f"{user_source()}: {op} cannot tell its shapes without running")
    with own_generator(where):
        return run_on(where)


class Inference:
    """Remembers its answers, since a model's layers ask the same questions."""

    def __init__(self, symbols: Symbols, device: torch.device) -> None:
        self._symbols, self._device = symbols, device
        self._answers: dict[Hashable, Inferred] = {}

    def _require_our_device(self, op: OpOverload, given: Any, wanted: torch.device | None) -> None:
        """A new tensor on the CPU may be made on the GPU instead, as it has to go there."""
        ours = self._device
        if wanted is None or wanted.type == "meta" or wanted in (ours, torch.device(ours.type)):
            return
        if wanted.type != "cpu" or (op is aten._to_copy.default and not given[0].is_cpu):
            raise error_here(f"compiled code runs on {ours}, and cannot make a tensor on {wanted}")

    def __call__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Inferred:
        tensors: list[torch.Tensor] = []
        symbolic: list[Any] = []
        structure = trees.structure((args, kwargs), tensors, symbolic)
        for number in symbolic:
            self._symbols.require_own(number)
        self._require_our_device(op, args, kwargs.get("device"))
        given = list(map(Geometry.of, tensors))
        key = op, structure, *(each.key if self._symbols else each for each in given)
        if key not in self._answers:
            symbolic += [n for each in given for n in each.numbers if sizes.is_symbolic(n)]
            with self._symbols.environment.fake_tensors() if symbolic else contextlib.nullcontext():
                result = _run(op, args, kwargs, given, None if symbolic else self._device)
            self._answers[key] = (
                trees.template(result),
                list(map(Geometry.of, trees.tensors(result))),
            )
        return self._answers[key]
