"""Module calls as `dtensor.call` regions, and the plan entries that apply to them."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._core import layouts, trees
from .._core.layouts import Layout, Mesh, Placements
from .._ir.graph import Value
from .._ir.types import commas, quote
from .._plans import matching
from .._plans.matching import Rule, Setting, Settings
from .._plans.paths import PathIndex
from ..errors import error_here, user_source
from .cells import from_parts, parts
from .inputs import Inputs
from .lifting import Lifter
from .locality import Locality
from .ops.dispatch import Dispatcher
from .restarts import FoundShard
from .tensors import Traced

_Kind = inspect.Parameter


class Parameters:
    """The names of a function's arguments, whether they are passed by position or by keyword."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            declared = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            declared = [_Kind("args", _Kind.VAR_POSITIONAL), _Kind("kwargs", _Kind.VAR_KEYWORD)]
        self.names = [p.name for p in declared]
        self.positional = [p.name for p in declared if p.kind <= _Kind.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in declared if p.kind is _Kind.VAR_POSITIONAL), "args")
        self.takes_any_position = any(p.kind is _Kind.VAR_POSITIONAL for p in declared)
        self.takes_any_name = any(p.kind is _Kind.VAR_KEYWORD for p in declared)

    def at(self, position: int) -> str:
        """The name of the positional argument at `position`, such as "x" or "args.1"."""
        extra = position - len(self.positional)
        return self.positional[position] if extra < 0 else f"{self._rest}.{extra}"

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        """Each tensor in the arguments, with a name such as "x" or "rope.0"."""
        named = [*((self.at(i), value) for i, value in enumerate(args)), *kwargs.items()]
        return [leaf for name, value in named for leaf in trees.named_tensors(value, name)]


def named_outputs(result: Any) -> list[tuple[str, Any]]:
    """Each tensor in a module's result, with its name. A lone tensor is named "0"."""
    return [(name or "0", tensor) for name, tensor in trees.named_tensors(result)]


def too_late_for_a_shard(layout: Layout) -> str:
    return (
        f"the plan declares an argument of the model to be {layouts.spell(layout)} here, but an "
        "eager module has already taken it for the whole tensor; pass a DTensor, or declare the "
        "layout on the inputs of the outermost module"
    )


def locality_after(setting: Setting, mesh: Mesh, ndim: int, path: str) -> Locality | None:
    """The locality of a tensor that has crossed a boundary of the module at `path`."""
    layout = setting.wanted or setting.declared
    return Locality.of_shard(layout, mesh, ndim, path) if setting.local and layout else None


def _covers(name: str, leaf: str) -> bool:
    """Whether `name` is the name of the tensor `leaf`, or of a container around it."""
    return leaf == name or leaf.startswith(f"{name}.")


@dataclass
class Side:
    """A rule's settings for a module's inputs, or for its outputs.

    `every` is the default. `named` has those named settings that applied to a leaf in some call. A
    leaf is one tensor in the nested arguments or results, with a name such as "rope.0".
    `has_wholes` says whether a leaf came straight from eager code, which knew no sharding for it.
    """

    every: Setting | None
    named: dict[str, Setting] = field(default_factory=dict)
    has_wholes: bool = False

    def learn(self, named: dict[str, Setting], leaves: Iterable[str]) -> None:
        """Keeps those of the settings `named` that apply to one of `leaves`."""
        for leaf in leaves:
            self.named.update({name: s for name, s in named.items() if _covers(name, leaf)})

    def of(self, leaf: str) -> Setting | None:
        """The setting for `leaf`. The longest matching name wins."""
        covering = [name for name in self.named if _covers(name, leaf)]
        return self.named[max(covering, key=len)] if covering else self.every

    def below_eager_code(self) -> "Side":
        """Drops what the plan declares of gradients and of tensors that eager code has whole."""

        def checkable(setting: Setting) -> Setting:
            if self.has_wholes:
                return Setting(None, setting.wanted or setting.declared, setting.local)
            return Setting(setting.declared, setting.wanted, setting.local)

        named = {name: checkable(setting) for name, setting in self.named.items()}
        return Side(self.every and checkable(self.every), named)

    def text(self, keyword: str) -> str:
        """These settings in the syntax of `dtensor.boundary`."""
        if self.named:
            entries = commas(f"{quote(name)} = {s}" for name, s in sorted(self.named.items()))
            return f" {keyword} {{{entries}}}"
        return "" if self.every is None else f" {keyword} {self.every}"


def input_names(settings: Settings, parameters: Parameters, what: str) -> dict[str, Setting]:
    """The settings by input name, with positions resolved. Raises for an unknown input."""
    named = {}
    for key, setting in settings.each.items():
        if isinstance(key, int):
            known = 0 <= key < len(parameters.positional) or parameters.takes_any_position
        else:
            known = key.partition(".")[0] in parameters.names or parameters.takes_any_name
        if not known:
            raise error_here(f"{what} has no input {key!r}; it takes ({commas(parameters.names)})")
        named[parameters.at(key) if isinstance(key, int) else key] = setting
    return named


def _output_order(result: Any) -> list[str]:
    node = trees.split(result)
    return ["0"] if node is None else [str(key) for key in node.keys]


def output_names(settings: Settings, result: Any, what: str) -> dict[str, Setting]:
    """The settings by output name, with positions resolved. Raises for an unknown output."""
    top = _output_order(result)
    if settings.length not in (None, len(top)):
        raise error_here(
            f"{what} returns {len(top)} values, but has settings for {settings.length}"
        )
    leaves = [name or "0" for name, _ in trees.named_leaves(result)]
    named = {}
    for key, setting in settings.each.items():
        name = top[key] if isinstance(key, int) and 0 <= key < len(top) else str(key)
        if not any(_covers(name, leaf) for leaf in leaves):
            raise error_here(f"{what} has no output {key!r}; it returns ({commas(leaves)})")
        named[name] = setting
    return named


def _with_settings(
    side: Side, leaves: Iterable[tuple[str, torch.Tensor]]
) -> list[tuple[torch.Tensor, Setting | None]]:
    return [(t, setting if (setting := side.of(n)) and any(setting) else None) for n, t in leaves]


def input_settings(
    module: nn.Module,
    rule: Rule,
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> list[tuple[torch.Tensor, Setting | None]]:
    """Each tensor in the arguments of an eager call, with the setting that `rule` gives it."""
    parameters = Parameters(forward)
    named = input_names(rule.inputs, parameters, f"a {type(module).__name__}")
    return _with_settings(Side(rule.inputs.every, named), parameters.tensors(args, kwargs))


def output_settings(
    module: nn.Module, rule: Rule, result: Any
) -> list[tuple[torch.Tensor, Setting | None]]:
    """As `input_settings`, for the call's result."""
    named = output_names(rule.outputs, result, f"a {type(module).__name__}")
    return _with_settings(Side(rule.outputs.every, named), named_outputs(result))


class Calls:
    """Traces module calls as regions, and collects the plan's entries for those that ran."""

    def __init__(
        self,
        lifter: Lifter,
        dispatcher: Dispatcher,
        inputs: Inputs,
        rules: Mapping[nn.Module, list[Rule]],
    ) -> None:
        self._rules = rules
        self._lifter, self._dispatcher, self._inputs = lifter, dispatcher, inputs
        self._context, self._graph = lifter.context, lifter.context.graph
        self._paths: set[str] = set()
        self._sides: dict[tuple[str, Rule], tuple[Side, Side]] = {}

    def rules_of(self, module: nn.Module) -> list[Rule]:
        """The rules that `parallelize_module` left on `module`, then those given for this trace."""
        return [*matching.rules_of(module), *self._rules.get(module, ())]

    def _sides_of(self, path: str, rule: Rule) -> tuple[Side, Side]:
        fresh = Side(rule.inputs.every), Side(rule.outputs.every)
        return self._sides.setdefault((path, rule), fresh)

    def _values(self, leaves: list[tuple[str, Traced]]) -> list[tuple[str, Value]]:
        """The named SSA values of `leaves`. A complex tensor has two, ".real" and ".imag"."""
        return [
            (name + suffix, part)
            for name, tensor in leaves
            for suffix, part in zip(
                (".real", ".imag") if tensor.is_complex() else ("",),
                parts(tensor.cell.read()),
                strict=True,
            )
        ]

    def _declare(self, tensor: Traced, layout: Layout, what: str) -> None:
        try:
            self._inputs.declare_layout(tensor, layout, what)
        except FoundShard:
            if not self._context.is_below_eager_code:
                raise
            raise error_here(too_late_for_a_shard(layout)) from None

    def _cross(
        self, path: str, leaves: list[tuple[str, Traced]], values: list[Value], sides: list[Side]
    ) -> list[Traced]:
        """Makes the tensors that the code sees on the other side of a boundary.

        They hold `values`, and are views of `leaves`, so that in-place writes reach the originals.
        """
        remaining = iter(values)
        crossed: dict[Any, Traced] = {}
        result = []
        for name, tensor in leaves:
            value = from_parts([next(remaining) for _ in range(2 if tensor.is_complex() else 1)])
            if any(tensor.cell.root is each for each in self._context.whole_arguments):
                for side in sides:
                    side.has_wholes = True
            settings = tuple(s for side in sides if (s := side.of(name)) and any(s))
            if (id(tensor), settings) not in crossed:
                crossed[id(tensor), settings] = alias = self._dispatcher.alias(tensor, value)
                if not settings:
                    alias.straight_from = tensor.straight_from
                    alias.known_layout = tensor.known_layout
                    alias.is_requested = tensor.is_requested
                    alias.locality = tensor.locality
                else:
                    if settings[0].declared is not None:
                        self._declare(tensor, settings[0].declared, f"{name!r} of {path!r}")
                    wanted = settings[-1].wanted
                    if wanted and not layouts.misfit(wanted, tensor.shape, tensor.dtype):
                        alias.known_layout = layouts.normalized(wanted, tensor.ndim)
                    mesh = self._context.mesh
                    alias.locality = locality_after(settings[-1], mesh, tensor.ndim, path)
            result.append(crossed[id(tensor), settings])
        return result

    def call(
        self,
        path: str,
        rules: Sequence[Rule],
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Traces `forward` inside a `dtensor.call` region for the module at `path`."""
        self._paths.add(path)
        source = user_source()
        self._graph.source, self._graph.module = source, None
        whats = [f"the module {path!r}, planned by the entry {rule.key!r}," for rule in rules]
        sides = [self._sides_of(path, rule) for rule in rules]

        parameters = Parameters(forward)
        leaves = [(name, self._lifter.traced(t)) for name, t in parameters.tensors(args, kwargs)]
        for rule, what, (side, _) in zip(rules, whats, sides, strict=True):
            side.learn(input_names(rule.inputs, parameters, what), (name for name, _ in leaves))
        call = self._graph.open_call(path, self._values(leaves))
        inside = self._cross(path, leaves, [v for _, _, v in call.inputs], [s for s, _ in sides])
        copies: trees.Copies = []
        args, kwargs = trees.replace((args, kwargs), iter(inside), copies)
        before = [trees.contents(copy) for _, copy in copies]

        try:
            result = forward(*args, **kwargs)
        except Exception:
            # The user's code may catch the exception and go on, so the region must be closed.
            self._graph.close_call(call, [])
            raise

        for (original, copy), contents in zip(copies, before, strict=True):
            if trees.contents(copy) != contents:
                trees.assign(original, copy)
        self._graph.source, self._graph.module = source, None
        leaves = [(name, self._lifter.traced(tensor)) for name, tensor in named_outputs(result)]
        for rule, what, (_, side) in zip(rules, whats, sides, strict=True):
            side.learn(output_names(rule.outputs, result, what), (name for name, _ in leaves))
        self._graph.close_call(call, self._values(leaves))
        if self._context.exported:
            positions = range(max(len(args), len(parameters.positional)))
            call.orders = {
                "input": [*map(parameters.at, positions)],
                "output": _output_order(result),
            }
        outside = self._cross(path, leaves, [v for _, v, _ in call.outputs], [s for _, s in sides])
        return trees.replace(result, iter(outside))

    def unwrap(
        self, tensor: torch.Tensor, method: str, wanted: Layout, gradient: Placements | None
    ) -> torch.Tensor:
        """Traces `to_local()` or `full_tensor()` as an identity module with a local output.

        For the method "redistribute", the output is a view that counts as a DTensor.
        """
        if self._graph.local_map is not None:
            raise error_here(f"inside a local_map tensors are plain, and have no {method}()")
        declared = self._context.layout_for(tensor, gradient, "the gradient") if gradient else None
        path = f"{method}({commas(map(layouts.spell, filter(None, (wanted, declared))))})"
        setting = Setting(wanted=wanted, local=method != "redistribute", gradient=declared)
        rule = Rule(path, {}, Settings(), Settings(setting))
        rule = next((known for at, known in self._sides if at == path), rule)
        result: torch.Tensor = self.call(path, [rule], lambda x: x, [tensor], {})
        return result

    def plan(self, modules: Mapping[nn.Module, str], parameters: Sequence[str]) -> list[str]:
        """The `dtensor.boundary` ops for the rules of `modules`, which come with their paths.

        `parameters` are the paths of the parameters that have no layout yet, for the plan to place.
        """
        planned = [(path, rule) for each, path in modules.items() for rule in self.rules_of(each)]
        owners = {path.rsplit(".", n)[0] for path in parameters for n in range(path.count(".") + 1)}
        known = self._paths | (owners - set(parameters)) | ({""} if parameters else set())
        # Modules whose entries have the same text share one op. A module may have several entries,
        # whose order matters, so every module's first entry is emitted before any second one.
        groups: dict[tuple[int, str, str], list[str]] = {}
        counts: dict[str, int] = {}
        for path, rule in dict.fromkeys([*planned, *self._sides]):
            placed = commas(
                f"{quote(name)} = {layouts.spell(layout)}"
                for name, layout in rule.parameters.items()
            )
            inputs, outputs = self._sides.get((path, rule), (Side(None), Side(None)))
            text = f" parameters {{{placed}}}" if placed and parameters else ""
            if self._context.is_below_eager_code:
                inputs, outputs = inputs.below_eager_code(), outputs.below_eager_code()
            text += inputs.text("inputs") + outputs.text("outputs")
            if text and path in known:
                counts[path] = counts.get(path, 0) + 1
                groups.setdefault((counts[path], _pattern(rule.key, path), text), []).append(path)
        entries, index = [], PathIndex(known)
        for (_, pattern, text), paths in sorted(groups.items(), key=lambda group: group[0][0]):
            shared = set(index.matching(pattern)) == set(paths)
            for each in [pattern] if shared else map(matching.escape, paths):
                entries.append(f"dtensor.boundary {quote(each)}{text}")
        return entries


def _pattern(key: str, path: str) -> str:
    """The plan's `key`, which matched `path`, as a pattern relative to the traced module."""
    names = matching.escape(path).split(".") if path else []
    # A `?` matches one byte in the compiler but one character in Python, so it needs an ASCII path.
    is_portable = re.fullmatch(r"[\w.*?-]+", key) and ("?" not in key or path.isascii())
    tokens = key.split(".")[-len(names) :] if names and is_portable else []
    return ".".join(names[: len(names) - len(tokens)] + tokens)
