"""Work that the compiled program hands back to PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import trees
from ..errors import Error, Source
from ..ir.graph import TensorType
from ..torch_internals import OpOverload
from . import schemas


class Fallback(NamedTuple):
    """`run` takes the operands, which it must not change, and gives the results."""

    name: str
    source: Source
    run: Callable[..., Sequence[torch.Tensor]]
    operands: Sequence[TensorType]
    results: Sequence[TensorType]


def operator_call(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[..., list[torch.Tensor]]:
    """Calls `op` on other tensors. Gives what it returns, then what it wrote."""
    rebuild = trees.template((args, kwargs))
    changed = {id(tensor) for tensor in schemas.written(op, args, kwargs)}
    copied = [id(tensor) in changed for _, tensor in trees.named_tensors((args, kwargs))]

    def run(*operands: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(operands, copied, strict=True)
        args, kwargs = rebuild(tensor.clone() if copy else tensor for tensor, copy in pairs)
        returned = [tensor for _, tensor in trees.named_tensors(op(*args, **kwargs))]
        return returned + schemas.written(op, args, kwargs)

    return run


def for_effect(run: Callable[..., Any]) -> Callable[..., list[torch.Tensor]]:
    def run_for_effect(*operands: torch.Tensor) -> list[torch.Tensor]:
        run(*operands)
        return [torch.tensor(True)]

    return run_for_effect


def unseeded(run: Callable[..., Sequence[torch.Tensor]]) -> Callable[..., Any]:
    """`run`, which must draw no random numbers, since each rank would draw others."""

    def run_unseeded(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        before, results = torch.get_rng_state(), run(*operands)
        if not torch.equal(before, torch.get_rng_state()):
            raise Error("it draws random numbers; give it torch.Tag.nondeterministic_seeded")
        return results

    return run_unseeded


def seeded(run: Callable[..., Sequence[torch.Tensor]], number: int) -> Callable[..., Any]:
    """`run` with the call's seed as a first operand, so that all ranks draw the same numbers."""

    def run_seeded(seed: torch.Tensor, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed) + number)
            return run(*operands)

    return run_seeded
