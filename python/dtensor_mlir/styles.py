"""Styles as data: each becomes a `Boundary`, the one record that the compiler knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)

from .errors import Error
from .layouts import Placements


@dataclass(frozen=True)
class Leaf:
    """What a boundary does with a tensor that crosses it.

    Attributes:
        declared: the layout that a plain tensor has. It is checked.
        wanted: the layout to move it to.
        local: whether it goes on as a plain tensor, not as a DTensor.
        gradient: the layout of a local tensor's gradient.
    """

    declared: Placements | None = None
    wanted: Placements | None = None
    local: bool = False
    gradient: Placements | None = None


Leaves = Leaf | Sequence[Leaf | None] | Mapping[str | int, Leaf | None] | None


@dataclass(frozen=True)
class Boundary:
    """The general style, for meshes of any rank.

    Attributes:
        parameters: placements by path below the module; "*" stands for all others.
        inputs: one `Leaf` for every tensor, a sequence by position, or a dict by position or
            name. A name is that of a parameter of `forward`, and may go on, as in "rope.0".
        outputs: likewise, by index, key or field of what the module returns.
    """

    parameters: Mapping[str, Placements] = field(default_factory=dict)
    inputs: Leaves = None
    outputs: Leaves = None


@dataclass(frozen=True, kw_only=True)
class NoParallel:
    """Runs a module replicated, whatever the layouts around it, as torchtitan's style does.

    Giving `local_output_grad_placements` makes the outputs local.
    """

    input_layout: Placements | None = None
    output_layout: Placements | None = None
    use_local_output: bool = False
    local_output_grad_placements: Placements | None = None


Style = ParallelStyle | Boundary | NoParallel


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def _weights(style: ParallelStyle, module: nn.Module) -> dict[str, Placements]:
    """Splits each weight matrix at or below `module` by its outputs, or by its inputs."""
    columns = isinstance(style, ColwiseParallel)
    result: dict[str, Placements] = {}
    for path, child in module.named_modules():
        own, prefix = dict(child.named_parameters(recurse=False)), path and f"{path}."
        if "weight" not in own or own["weight"].ndim != 2:
            continue
        # These two keep their weight as [inputs, outputs].
        transposed = _is_embedding(child) or type(child).__name__ == "Conv1D"
        result[f"{prefix}weight"] = Shard(int(columns == transposed))
        if "bias" in own:
            result[f"{prefix}bias"] = Shard(0) if columns else Replicate()
    if not result and next(module.parameters(), None) is not None:
        raise Error(
            f"{type(style).__name__} finds no weight matrix in a {type(module).__name__}; "
            "place its parameters with dtm.Boundary(parameters={name: placements})"
        )
    return result


def _prepared(declared: Placement | None, wanted: Placement | None, local: bool) -> Leaf | None:
    return None if declared is None else Leaf(declared, wanted, local)


def _prepared_inputs(style: PrepareModuleInput) -> Leaves:
    by_position = zip(style.input_layouts or (), style.desired_input_layouts or (), strict=False)
    pairs: dict[str | int, tuple[Placement | None, Placement | None]] = {
        **dict(enumerate(by_position))
    }
    for name, declared in style.input_kwarg_layouts.items():
        pairs[name] = declared, style.desired_input_kwarg_layouts.get(name)
    return {key: _prepared(*pair, style.use_local_output) for key, pair in pairs.items()}


def _prepared_outputs(style: PrepareModuleOutput) -> Leaves:
    pairs = zip(style.output_layouts, style.desired_output_layouts, strict=True)
    leaves = [_prepared(*pair, style.use_local_output) for pair in pairs]
    return leaves[0] if len(leaves) == 1 else leaves


def _known_kind(style: object) -> type | None:
    """The class of torch's whose hooks `style` would install, if it has none of its own."""
    for kind in type(style).__mro__:
        if kind.__module__ == ParallelStyle.__module__:
            return kind
        if any(name == "_apply" or name.endswith("_fn") for name in vars(kind)):
            break
    return None


def to_boundary(style: Style, module: nn.Module) -> Boundary:
    match style:
        case Boundary():
            return style
        case NoParallel(local_output_grad_placements=gradient):
            local = style.use_local_output or gradient is not None
            return Boundary(
                {"*": Replicate()},
                Leaf(style.input_layout or Replicate(), Replicate()),
                Leaf(None, style.output_layout or Replicate(), local, gradient),
            )
        case _ if _known_kind(style) is None:
            pass
        case ColwiseParallel() | RowwiseParallel():
            splits = isinstance(style, RowwiseParallel) and not _is_embedding(module)
            return Boundary(
                _weights(style, module),
                Leaf(style.input_layouts, Shard(-1) if splits else Replicate()),
                Leaf(wanted=style.output_layouts, local=style.use_local_output),
            )
        case SequenceParallel(sequence_sharding=layout):
            outputs = Leaf(wanted=layout, local=True) if style.use_local_output else None
            return Boundary({"*": Replicate()}, Leaf(layout, layout), outputs)
        case PrepareModuleInput():
            return Boundary(inputs=_prepared_inputs(style))
        case PrepareModuleOutput():
            return Boundary(outputs=_prepared_outputs(style))
        case PrepareModuleInputOutput():
            return Boundary(
                inputs=_prepared_inputs(style.prepare_module_input),
                outputs=_prepared_outputs(style.prepare_module_output),
            )
    raise Error(
        f"{style!r} is not a style that can be compiled; say what it does with dtm.Boundary("
        "parameters={'weight': Shard(0)}, inputs=dtm.Leaf(...), outputs=dtm.Leaf(...))"
    )
