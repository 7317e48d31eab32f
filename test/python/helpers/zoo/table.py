"""Writes the results into the page of the docs."""

import collections
import re
from pathlib import Path

import torch
import transformers

from .architectures import KINDS
from .results import Outcome

PAGE = Path(__file__).parents[4] / "docs/reference/models.md"
MARK = "<!-- `python -m zoo --write-docs` writes the rest of this page. -->\n"

_HEADINGS = {
    Outcome.WHOLE: "Compiled whole",
    Outcome.EAGER: "With eager modules",
    Outcome.ERROR: "Refused",
    Outcome.CRASH: "Crashed",
    Outcome.WRONG: "Wrong",
    Outcome.DOES_NOT_RUN: "Fails on one device",
    Outcome.RUNS: "Not tried",
}


def _table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _label(result):
    marks = "†" * (result.plan == "generic") + "‡" * bool(result.no_generation)
    return f"`{result.model_type}`{marks}{'§' * bool(result.fallbacks)}"


def _eager_modules(result):
    paths = dict.fromkeys(re.sub(r"\b\d+\b", "*", each) for each in result.eager_modules)
    return ", ".join(f"`{each}`" if each else "the model" for each in paths) or "on the prompt only"


def _section(kind, results):
    yield f"## {kind.capitalize()} models"
    for outcome, heading in _HEADINGS.items():
        if not (chosen := [each for each in results if each.outcome is outcome]):
            continue
        if outcome is Outcome.EAGER:
            rows = [(_label(each), _eager_modules(each)) for each in chosen]
            yield _table((heading, "The modules whose own code is not compiled"), rows)
        else:
            yield f"**{heading}:** {', '.join(map(_label, chosen))}."


def render(results):
    by_kind = {kind: [each for each in results if each.kind == kind] for kind in KINDS}
    counts = {k: collections.Counter(each.outcome for each in v) for k, v in by_kind.items()}
    shown = [k for k in _HEADINGS if k is not Outcome.RUNS or any(n[k] for n in counts.values())]
    rows = [(kind.capitalize(), *(n[each] for each in shown)) for kind, n in counts.items()]
    version = re.sub(r"\+.*", "", torch.__version__)
    parts = [
        f"## Results\n\nWith transformers {transformers.__version__} and PyTorch {version}:",
        _table(("Kind", *map(_HEADINGS.get, shown)), rows),
        *(part for kind, some in by_kind.items() for part in _section(kind, some)),
    ]
    return "\n\n".join(parts) + "\n"


def write(results):
    method, _ = PAGE.read_text().split(MARK)
    PAGE.write_text(f"{method}{MARK}\n{render(results)}")
