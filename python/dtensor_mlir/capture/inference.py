"""Asks PyTorch what an op returns, which also has it check the call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .. import trees
from ..errors import Error, error_here, user_source
from ..lowering.registry import aten
from ..torch_internals import OpOverload
from . import schemas
from .tensors import Geometry, needs_values

# A template of what the op returns, and the geometry of each tensor in it.
Inferred = tuple[Callable[..., Any], list[Geometry]]

# On `meta`, these give their auxiliary results the shapes that they have on a GPU.
_CPU_DIFFERS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)


class BadCall(Error):
    """PyTorch refuses an op's arguments, as it would on one device."""


def _run(op: OpOverload, args: Any, kwargs: Any, given: Sequence[Geometry]) -> Any:
    def run_on(device: str) -> Any:
        new_args, options = trees.replace((args, kwargs), (each.on(device) for each in given))
        if schemas.takes(op, "device"):
            options = {**options, "device": torch.device(device)}
        return op(*new_args, **options)

    if (device := kwargs.get("device")) is not None and device.type not in ("cpu", "meta"):
        raise error_here(f"compiled code runs on the CPU, and cannot make a tensor on {device}")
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
    with torch.random.fork_rng(devices=[]):
        return run_on("cpu")


class Inference:
    """Remembers its answers, since a model's layers ask the same questions."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, Inferred] = {}

    def __call__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Inferred:
        tensors: list[torch.Tensor] = []
        key = op, trees.structure((args, kwargs), tensors), tuple(map(Geometry.of, tensors))
        if key not in self._answers:
            result = _run(op, args, kwargs, key[2])
            self._answers[key] = (
                trees.template(result),
                list(map(Geometry.of, trees.tensors(result))),
            )
        return self._answers[key]
