"""Fallbacks: ops with no lowering, for which the compiled program calls back into PyTorch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._core import sizes, trees
from ..._core.torch_internals import OpOverload
from ..._ir.graph import TensorType
from ...errors import Error, Source
from . import schemas


class Fallback(NamedTuple):
    """One such call. `run` takes the operands, which it must not change, and gives results."""

    name: str
    source: Source
    run: Callable[..., Sequence[torch.Tensor]]
    operands: Sequence[TensorType]
    results: Sequence[TensorType]


class OperatorCall(NamedTuple):
    """`run` takes the op's tensors, and then a scalar tensor for each of its symbolic `numbers`."""

    run: Callable[..., list[torch.Tensor]]
    numbers: list[Any]


def with_numbers(value: Any, convert: Callable[[Any], Any]) -> Any:
    """An op's arguments with `convert` applied to each symbolic number."""
    if isinstance(value, tuple | list):
        return [with_numbers(child, convert) for child in value]
    if isinstance(value, dict):
        return {key: with_numbers(child, convert) for key, child in value.items()}
    return convert(value) if sizes.is_symbolic(value) else value


def operator_call(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> OperatorCall:
    """Makes a function that repeats this call on real tensors.

    It returns the op's results, followed by a new value for each tensor that the op writes to.
    """
    rebuild = trees.template((args, kwargs))
    changed = {id(tensor) for tensor in schemas.written(op, args, kwargs)}
    copied = [id(tensor) in changed for tensor in trees.tensors((args, kwargs))]
    # The program has all its tensors on one device, but the op may have been called on the CPU.
    devices = [tensor.device for tensor in trees.tensors((args, kwargs))]
    numbers: list[Any] = []
    with_numbers((args, kwargs), numbers.append)

    def run(*operands: torch.Tensor) -> list[torch.Tensor]:
        tensors, values = (
            zip(operands, devices, copied, strict=False),
            iter(operands[len(copied) :]),
        )
        call = rebuild(tensor.to(device, copy=copy) for tensor, device, copy in tensors)
        args, kwargs = with_numbers(call, lambda _: next(values).item())
        return trees.tensors(op(*args, **kwargs)) + schemas.written(op, args, kwargs)

    return OperatorCall(run, numbers)


def for_effect(run: Callable[..., Any]) -> Callable[..., list[torch.Tensor]]:
    """Wraps `run` to return a placeholder, since the compiler removes ops with no results."""

    def run_for_effect(*operands: torch.Tensor) -> list[torch.Tensor]:
        run(*operands)
        return [torch.ones((), dtype=torch.bool, device=operands[0].device if operands else None)]

    return run_for_effect


def generator_of(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def generators_for(device: torch.device) -> set[torch.Generator]:
    """The generators that code which is compiled for `device` may draw from."""
    return {torch.default_generator, generator_of(device)}


def own_generator(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """A context whose random draws leave the caller's generators as they were."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def unseeded(
    run: Callable[..., Sequence[torch.Tensor]], device: torch.device
) -> Callable[..., Any]:
    """Wraps `run` to raise if it draws random numbers, which would differ between ranks."""

    def run_unseeded(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        before = {generator: generator.get_state() for generator in generators_for(device)}
        results = run(*operands)
        if not all(torch.equal(state, each.get_state()) for each, state in before.items()):
            raise Error("it draws random numbers; give it torch.Tag.nondeterministic_seeded")
        return results

    return run_unseeded


def seeded(run: Callable[..., Sequence[torch.Tensor]], number: int) -> Callable[..., Any]:
    """Wraps `run` to take the call's seed first, so that all ranks draw the same numbers."""

    def run_seeded(seed: torch.Tensor, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        with own_generator(seed.device):
            for generator in generators_for(seed.device):
                generator.manual_seed(int(seed) + number)
            return run(*operands)

    return run_seeded
