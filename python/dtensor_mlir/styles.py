"""The styles of a plan. Each is converted to a `Boundary`, the only kind the compiler knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from torch.nn.utils import parametrize

from ._core.layouts import Placements
from ._core.torch_internals import StridedShard
from ._ir.types import commas, quote
from .errors import Error


@dataclass(frozen=True)
class Leaf:
    """What a `Boundary` does with one input or output tensor of a module.

    A leaf is a tensor in the module's arguments or results once their tuples, lists and dicts are
    flattened, as in PyTorch's pytrees. A layout is one placement, a sequence with one for each mesh
    axis, or a dict by axis name in which the other axes replicate.

    Attributes:
        declared: the layout that the tensor has if it arrives as a plain tensor, as for
            `DTensor.from_local`. The compiler checks it against the layout that it infers.
        wanted: the layout to redistribute the tensor to.
        local: whether to pass the tensor on as a plain local tensor, and not as a DTensor. This
            needs `declared` or `wanted`.
        gradient: the layout of the local tensor's gradient, as for `DTensor.to_local`. The compiler
            infers that layout, and warns if this one differs. This needs `local`.

    Example::

        >>> # Gathers a module's result, and returns it as a plain tensor.
        >>> dtm.Boundary(outputs=dtm.Leaf(wanted=Replicate(), local=True))
    """

    declared: Placements | None = None
    wanted: Placements | None = None
    local: bool = False
    gradient: Placements | None = None


Leaves = Leaf | Sequence[Leaf | None] | Mapping[str | int, Leaf | None] | None


@dataclass(frozen=True)
class Boundary:
    """The most general style: it places a module's parameters, inputs and outputs.

    It works on meshes with any number of axes, and on modules with any number of results.

    Attributes:
        parameters: placements by the parameter's path below the module. The key "*" stands for all
            other parameters.
        inputs: one `Leaf` for every tensor, a sequence of them by position, or a dict by position
            or name. A name is that of a parameter of `forward`, and can reach into a container:
            "rope.0" is the first item of `rope`. `None` leaves a tensor as it is.
        outputs: the same for what the module returns, by index, key or field name.

    Example::

        >>> # A gate that returns (scores, indices), with its weight sharded by expert.
        >>> whole = dtm.Leaf(wanted=Replicate(), local=True)
        >>> gate = dtm.Boundary(parameters={"weight": Shard(0)}, outputs=[whole, whole])
        >>> model = dtm.parallelize_module(model, mesh, {"layers.*.gate": gate})
    """

    parameters: Mapping[str, Placements] = field(default_factory=dict)
    inputs: Leaves = None
    outputs: Leaves = None


@dataclass(frozen=True, kw_only=True)
class NoParallel:
    """A style that replicates a module's parameters and computation, like torchtitan's own.

    Attributes:
        input_layout: the layout of the inputs that arrive as plain tensors. Default: replicated.
        desired_input_layout: the layout to redistribute the inputs to. With `None`, only the
            parameters are replicated and tensors keep their layouts, which suits a norm that
            sharded heads share.
        output_layout: the layout to redistribute the outputs to. Default: replicated.
        use_local_output: whether to return plain local tensors, and not DTensors.
        local_output_grad_placements: the layout of the local outputs' gradients. Giving it implies
            `use_local_output`.

    Example::

        >>> plan = {"moe.gate": dtm.NoParallel(local_output_grad_placements=(Partial(),))}
        >>> model = dtm.parallelize_module(model, mesh, plan)
    """

    input_layout: Placements | None = None
    desired_input_layout: Placements | None = field(default_factory=Replicate)
    output_layout: Placements | None = None
    use_local_output: bool = False
    local_output_grad_placements: Placements | None = None


# A string is the name of one of Hugging Face's styles, such as "colwise".
Style = ParallelStyle | Boundary | NoParallel | str

HOW_TO_SAY_IT = (
    "say what it does with dtm.Boundary("
    "parameters={'weight': Shard(0)}, inputs=dtm.Leaf(...), outputs=dtm.Leaf(...))"
)


def placing(parameter: str, style: object) -> str:
    """Advice for an error message, on how to place `parameter` when `style` cannot.

    If the style may have come from a plan file, the advice is in that file's syntax.
    """
    if isinstance(style, str | Boundary):
        return f'a boundary with "parameters": {{"{parameter}": placements}}'
    return f"a dtm.Boundary(parameters={{{parameter!r}: placements}})"


# The name of a flag on each stand-in for a torch.export module. The flag is true if the export did
# not preserve the module's call signature, so that its inputs and results cannot be identified.
OPAQUE = "_dtensor_mlir_opaque"


def is_transposed(module: nn.Module) -> bool:
    """Whether the weight of `module` is [inputs, outputs], the transpose of `nn.Linear`'s."""
    return isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D"


def module_attributes(paths: Mapping[nn.Module, str]) -> list[str]:
    """The function attributes from which `--dtensor-apply-plan` learns each module's kind."""
    found = {
        "embeddings": [p for module, p in paths.items() if isinstance(module, nn.Embedding)],
        "transposed": [p for module, p in paths.items() if is_transposed(module)],
        "opaque": [p for module, p in paths.items() if getattr(type(module), OPAQUE, False)],
    }
    return [f"dtensor.{name} = [{commas(map(quote, ps))}]" for name, ps in found.items() if ps]


# A weight, and what pruning, `spectral_norm` and `weight_norm` compute one from.
_WEIGHT_NAMES = "weight", "weight_orig", "weight_v", "weight_g"


class Split(NamedTuple):
    """Shards a layer's weights by their output features or by their input features.

    `parts` matrices are packed side by side, such as 3 in a fused QKV. Each is sharded on its own.
    """

    by_outputs: bool
    parts: int = 1

    def shard(self, dim: int) -> Placement:
        return Shard(dim) if self.parts == 1 else StridedShard(dim, split_factor=self.parts)

    def of(self, module: nn.Module, name: str) -> Placement:
        """Returns the placement of `module`'s own parameter `name`.

        Dimensions before the last two are batch dimensions, such as stacked experts.
        """
        rank = getattr(module, name).ndim
        if rank == 0 or (name == "bias" and not self.by_outputs):
            return Replicate()
        from_end = 1 if self.by_outputs == is_transposed(module) else 2
        return self.shard(max(rank - from_end, 0))

    def _weight(self, module: nn.Module) -> dict[str, Placement]:
        """The placements of `module`'s weight matrix, or of the matrices that it is computed from.

        Of those, one that is broadcast along the sharded dimension, such as a norm, is replicated.
        """
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        if parametrize.is_parametrized(module, "weight"):
            steps = module.get_submodule(prefix := "parametrizations.weight")
            own = dict(steps.named_parameters(prefix, recurse=False))
        else:
            own = {name: own[name] for name in _WEIGHT_NAMES if name in own}
        dim = int(self.by_outputs == is_transposed(module))
        sizes = {name: each.shape[dim] for name, each in own.items() if each.ndim == 2}
        return {name: self.shard(dim) for name, n in sizes.items() if n == max(sizes.values())}

    def weights(self, module: nn.Module, style: object) -> dict[str, Placements]:
        """Returns the placements of each weight matrix at or below `module`, and of its bias."""
        result: dict[str, Placements] = {}
        for path, child in module.named_modules():
            own, prefix = dict(child.named_parameters(recurse=False)), path and f"{path}."
            if placed := self._weight(child):
                placed |= {"bias": self.of(child, "bias")} if "bias" in own else {}
                result |= {prefix + name: placement for name, placement in placed.items()}
        if not result and (others := [name for name, _ in module.named_parameters()]):
            title = repr(style) if isinstance(style, str) else type(style).__name__
            raise Error(
                f"{title} finds no weight matrix in a {type(module).__name__}; "
                f"give it {placing(others[0], style)}"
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
    """Returns the PyTorch or torchtitan style class that `style` is an instance of.

    It returns None for a subclass that overrides the hooks, since what those do is unknown.
    """
    for kind in type(style).__mro__:
        if kind.__module__ == ParallelStyle.__module__ or _is_titans_no_parallel(kind):
            return kind
        if any(name == "_apply" or name.endswith("_fn") for name in vars(kind)):
            break
    return None


def _is_titans_no_parallel(kind: type | None) -> bool:
    return bool(
        kind and kind.__name__ == "NoParallel" and kind.__module__.startswith("torchtitan.")
    )


def _from_no_parallel(style: Any) -> Boundary:
    """Converts our `NoParallel` or torchtitan's, whose attributes vary between its versions."""
    gradient = getattr(style, "local_output_grad_placements", None)
    local = getattr(style, "use_local_output", False) or gradient is not None
    wanted = style.desired_input_layout
    default = None if wanted is None else Replicate()
    return Boundary(
        {"*": Replicate()},
        Leaf(style.input_layout or default, wanted),
        Leaf(None, style.output_layout or (Replicate() if local else default), local, gradient),
    )


def to_boundary(style: object, module: nn.Module) -> Boundary:
    """Returns the `Boundary` that does to `module` what the hooks of `style` would do."""
    match style:
        case Boundary():
            return style
        case _ if isinstance(style, NoParallel) or _is_titans_no_parallel(_known_kind(style)):
            return _from_no_parallel(style)
        case _ if _known_kind(style) is None:
            pass
        case ColwiseParallel() | RowwiseParallel():
            columns = isinstance(style, ColwiseParallel)
            splits = not columns and not isinstance(module, nn.Embedding)
            return Boundary(
                Split(by_outputs=columns).weights(module, style),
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
    raise Error(f"{style!r} is not a style that can be compiled; {HOW_TO_SAY_IT}")
