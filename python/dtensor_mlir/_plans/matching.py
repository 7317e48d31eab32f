"""Matches a plan's keys to modules, and checks each style against its module and the mesh."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from .._core import layouts
from .._core.layouts import Layout, Mesh, Placements
from ..errors import Error
from ..styles import Boundary, Leaf, Leaves, Style, placing, to_boundary
from . import style_names
from .paths import PathIndex

Plan = Style | Mapping[str, Style] | None
ToLayout = Callable[[Placements, Mesh], Layout]

_RULES = "_dtensor_mlir_rules"
# A library may replace a layer by a wrapper. Each of these gives the layers inside such a wrapper,
# for which a plan's entry was written, and nothing for any other module.
unwrappers: list[Callable[[nn.Module], Sequence[nn.Module]]] = []


class Setting(NamedTuple):
    """A `Leaf` whose placements are resolved on a mesh. It prints as a `#dtensor.leaf`."""

    declared: Layout | None = None
    wanted: Layout | None = None
    local: bool = False
    gradient: Layout | None = None

    def __str__(self) -> str:
        words = (
            name if value is True else f"{name} {layouts.spell(value)}"
            for name, value in self._asdict().items()
            if value
        )
        return f"<{' '.join(words)}>"


class Settings(NamedTuple):
    """The settings for a module's inputs, or for its outputs.

    Attributes:
        every: one setting for all tensors.
        each: otherwise, the settings by name or position.
        length: the length of the sequence, if the plan gave the settings as one.
    """

    every: Setting | None = None
    each: Mapping[str | int, Setting] = {}
    length: int | None = None


@dataclass(frozen=True, eq=False)
class Rule:
    """One entry of a plan, for one of the modules that its key matched."""

    key: str
    parameters: Mapping[str, Layout]
    inputs: Settings
    outputs: Settings


Rules = Sequence[tuple[nn.Module, Rule]]
# A library may also add modules that no plan names. Each of these is given a root, the rules of
# its plan and the mesh, and gives the rules for such modules.
completers: list[Callable[[nn.Module, Rules, Mesh], Iterable[tuple[nn.Module, Rule]]]] = []


def rules_of(module: nn.Module) -> tuple[Rule, ...]:
    rules: tuple[Rule, ...] = vars(module).get(_RULES, ())
    return rules


def attach(module: nn.Module, rule: Rule) -> None:
    vars(module)[_RULES] = (*rules_of(module), rule)


def wanted_layouts(rules: Rules) -> dict[int, Layout]:
    """Returns the layout that the plan gives each parameter, by the parameter's id.

    An entry that names a parameter wins over "*", and otherwise the first entry wins. Any choice
    gives the same results, since the compiler reshards a parameter wherever a use needs that.
    """
    named: dict[int, Layout] = {}
    others: dict[int, Layout] = {}
    for module, rule in rules:
        # A replicated "*" is ignored. That is the default anyway, and a later plan can then still
        # shard the parameter.
        rest = rule.parameters.get("*")
        rest = None if rest is None or layouts.is_replicated(rest) else rest
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if name in rule.parameters:
                named.setdefault(id(parameter), rule.parameters[name])
            elif rest and not layouts.misfit(rest, parameter.shape, parameter.dtype):
                others.setdefault(id(parameter), rest)
    return others | named


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def escape(path: str) -> str:
    """Returns the pattern that matches `path` and nothing else."""
    return re.sub(r"[*?[{\\]", lambda special: f"[{special[0]}]", path)


def nearest(name: str, candidates: Sequence[str]) -> str:
    """Returns the end of an error message, which suggests `candidates` that resemble `name`."""
    close = difflib.get_close_matches(name, list(dict.fromkeys(candidates)), n=4, cutoff=0)
    return f"; the nearest names are {', '.join(map(repr, close))}" if close else ""


def _unmatched(key: str, paths: Sequence[str]) -> Error:
    """The error for a key that matches nothing.

    Its suggestions keep the longest prefix of the key that does match. For "layers.*.upp" it
    suggests "layers.*.up", and not "layers.0.up".
    """
    tokens, index = key.split("."), PathIndex(paths)
    for kept in reversed(range(len(tokens))):
        prefix = ".".join(tokens[:kept])
        starts = set(index.matching(prefix))
        splits = (path.split(".") for path in paths if path)
        candidates = [
            join(prefix, ".".join(names[kept:]))
            for names in splits
            if len(names) > kept and ".".join(names[:kept]) in starts
        ]
        if candidates:
            break
    return Error(f"the plan key {key!r} matches no module{nearest(key, candidates)}")


def _settings(leaves: Leaves, mesh: Mesh, to_layout: ToLayout) -> Settings:
    def layout(placements: Placements | None) -> Layout | None:
        return None if placements is None else to_layout(placements, mesh)

    def setting(leaf: object) -> Setting:
        if not isinstance(leaf, Leaf):
            raise Error(f"the inputs and outputs of a Boundary take dtm.Leaf, not {leaf!r}")
        local = bool(leaf.local)
        if local and leaf.declared is None and leaf.wanted is None:
            raise Error("a local Leaf needs a declared or a wanted layout to leave in")
        if leaf.gradient is not None and not local:
            raise Error("only a local Leaf takes a gradient layout")
        return Setting(layout(leaf.declared), layout(leaf.wanted), local, layout(leaf.gradient))

    if isinstance(leaves, Mapping):
        return Settings(each={k: setting(leaf) for k, leaf in leaves.items() if leaf is not None})
    if isinstance(leaves, list | tuple):
        return _settings({**dict(enumerate(leaves))}, mesh, to_layout)._replace(length=len(leaves))
    return Settings() if leaves is None else Settings(every=setting(leaves))


def _parameters(
    given: Mapping[str, Placements], module: nn.Module, mesh: Mesh, to_layout: ToLayout
) -> dict[str, Layout]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    result = {}
    for name, placements in given.items():
        result[name] = layout = to_layout(placements, mesh)
        if name == "*":
            continue
        if name not in parameters:
            raise Error(f"it has no parameter {name!r}{nearest(name, list(parameters))}")
        if why := layouts.misfit(layout, parameters[name].shape, parameters[name].dtype):
            raise Error(f"its parameter {name!r} cannot be {layouts.spell(layout)}: {why}")
    return result


class Target(NamedTuple):
    """What a key matched: a module, or one of its own parameters."""

    path: str
    module: nn.Module
    parameter: str | None = None


class Targets:
    """The modules below a root by their paths, and what a key matches among them."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = dict(root.named_modules(remove_duplicate=False))
        self._index = PathIndex(self.modules)

    def _matching(self, key: str) -> Iterator[tuple[str, nn.Module]]:
        for path in self._index.matching(key):
            module = self.modules[path]
            if inside := [layer for unwrap in unwrappers for layer in unwrap(module)]:
                yield from (each for each in module.named_modules(prefix=path) if each[1] in inside)
            else:
                yield path, module

    def of(self, key: str) -> list[Target]:
        """Returns the modules that `key` matches, or failing that, the parameters.

        A module that has several paths is returned once.
        """
        found: dict[tuple[int, str | None], Target] = {}
        for path, module in self._matching(key):
            found.setdefault((id(module), None), Target(path, module))
        owner, _, last = key.rpartition(".")
        for path, module in () if found else self._matching(owner):
            for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
                if fnmatchcase(name, last):
                    found.setdefault((id(module), name), Target(path, module, name))
        return list(found.values())


def _boundary(style: Style, target: Target) -> Boundary:
    _, module, parameter = target
    if parameter is None:
        if isinstance(style, str):
            return style_names.for_module(style, module)
        return to_boundary(style, module)
    if not isinstance(style, str):
        raise Error(
            f"{parameter!r} is a parameter, which takes a name such as 'colwise'; or give its "
            f"module {placing(parameter, style)}"
        )
    return style_names.for_parameter(style, module, parameter)


def _matched(
    root: nn.Module, plan: Plan, mesh: Mesh, to_layout: ToLayout
) -> Iterator[tuple[nn.Module, Rule]]:
    if not isinstance(root, nn.Module):
        raise Error(f"a plan applies to a torch.nn.Module, not to {type(root).__name__}")
    targets = Targets(root)
    entries = plan if isinstance(plan, Mapping) else {} if plan is None else {"": plan}
    for key, style in entries.items():
        if not isinstance(key, str):
            raise Error(f"a plan's keys are paths of modules, not {key!r}")
        if not (found := targets.of(key)):
            raise _unmatched(key, list(targets.modules))
        convert = to_layout if isinstance(style, str | Boundary) else layouts.from_placements
        for target in found:
            path, module, parameter = target
            try:
                boundary = _boundary(style, target)
                parameters = _parameters(boundary.parameters, module, mesh, convert)
                inputs = _settings(boundary.inputs, mesh, convert)
                outputs = _settings(boundary.outputs, mesh, convert)
            except Error as error:
                raise Error(f"the plan entry {key!r} for the module {path!r}: {error}") from None
            module_key = key if parameter is None else key.rpartition(".")[0]
            yield module, Rule(module_key, parameters, inputs, outputs)


def resolve(
    root: nn.Module, plan: Plan, mesh: Mesh, to_layout: ToLayout = layouts.from_placements
) -> Iterator[tuple[nn.Module, Rule]]:
    """Yields each module that an entry of `plan` matches, with its rule, in the plan's order.

    The rules of the `completers` follow.

    `to_layout` reads the placements of the styles that a plan file can hold: names and `Boundary`.
    PyTorch's styles always need one placement for each axis, as they do in PyTorch.
    """
    yield from (rules := list(_matched(root, plan, mesh, to_layout)))
    for complete in completers:
        yield from complete(root, rules, mesh)
