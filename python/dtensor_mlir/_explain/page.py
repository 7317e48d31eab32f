"""Renders a report as one HTML page that needs no script and no other file."""

import dataclasses
import functools
from pathlib import Path

import jinja2
import markupsafe

from .._core import layouts
from . import folding, wording
from .facts import Facts
from .picture import Picture
from .records import PlacedTensor


def _shown(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, markupsafe.Markup)
    return wording.printable(str(value)) if is_text else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")


def _picture(tensor: PlacedTensor) -> Picture:
    return Picture(dataclasses.replace(tensor, role="", name="", dtype=""))


def _owners(node: folding.Node) -> dict[Picture, list[str]]:
    """The names of the tensors that each picture stands for."""
    found: dict[Picture, list[str]] = {}
    for _, module in node.walk():
        for tensor in module.tensors:
            if not layouts.is_replicated(tensor.layout):
                role = "" if tensor.role in ("parameter", tensor.name) else f"{tensor.role} "
                name = f"{module.name} {role}{tensor.name}".lstrip()
                found.setdefault(_picture(tensor), []).append(name)
    return found


def render(facts: Facts) -> str:
    tree = folding.tree(facts)
    owners = _owners(tree)
    numbers = {picture: number for number, picture in enumerate(owners)}
    return _template().render(
        facts=facts,
        say=wording,
        tree=tree,
        rows=folding.collectives(facts),
        launches=folding.launches(facts),
        memory=folding.memory(facts),
        messages={
            "eager": folding.eager_modules(facts),
            "warning": folding.messages(facts.warnings),
            "fallback": folding.fallbacks(facts),
            "note": folding.messages(facts.notes),
        },
        pictures=owners,
        number_of=lambda tensor: numbers.get(_picture(tensor)),
    )
