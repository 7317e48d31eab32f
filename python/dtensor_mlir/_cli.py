"""The `plan`, `export`, `explain` and `measure` commands of `python -m dtensor_mlir`.

The first three take a model: a torch.export program, a Hugging Face config or a graph.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import _measuring
from ._plans.files import load_cost_model, load_plan, save_plan
from ._plans.spelling import spell_plan
from ._searching.graphs import Entries, Goal, find_entries
from .errors import Error, Source, run_at
from .exporting import Exported, run_opt
from .functions import explain
from .integrations.torch_export.programs import export_program
from .integrations.transformers.configs import export_config

_PROGRAM, _CONFIG, _GRAPH = "a saved program", "a Hugging Face model", "a graph"
# The flags that only some kinds of model take.
_FLAGS = {
    _PROGRAM: ("backward", "static"),
    _CONFIG: ("backward", "batch", "length", "dtype", "symbolic"),
    _GRAPH: (),
}
_DTYPES = ("float32", "bfloat16", "float16", "float64")


def _positive(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(i?))?B?", text.strip())
    base = 1024 if found and found[3] else 1000
    size = found and int(float(found[1]) * base ** " KMGT".index(found[2] or " "))
    if not size or size >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 70GiB")
    return int(size)


def _mesh(text: str) -> dict[str, int]:
    mesh = {}
    for axis in text.split(","):
        name, _, size = map(str.strip, axis.partition("="))
        if not (name and size) or name in mesh:
            raise argparse.ArgumentTypeError(f"{text!r} is not a mesh such as tp=2 or dp=2,tp=4")
        mesh[name] = _positive(size)
    return mesh


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    add = shared.add_argument
    add("model", help="a .pt2 file, a Hugging Face name or config folder, or an MLIR graph")
    add("--mesh", type=_mesh, default=None, help="such as tp=2, or dp=2,tp=4; styles split over tp")
    add("--plan", default=None, help="a JSON file (default: the model's own plan)")
    add("--strict", action="store_true", default=False, help="a wrong declared layout is an error")
    add("--cost-model", default=None, metavar="FILE", help="a JSON file, as measure writes it")
    add("--links", default=None, help="of each axis, as in network,pcie (default: hosts of 8 GPUs)")
    add("--backward", action="store_true", help="with the backward pass")
    add = shared.add_argument_group(f"for {_PROGRAM}").add_argument
    add("--static", action="store_true", help="fix dynamic sizes at those of the example")
    add = shared.add_argument_group(f"for {_CONFIG}").add_argument
    add("--batch", type=_positive, help="rows of tokens (default: 1)")
    add("--length", type=_positive, help="tokens in a row (default: 128)")
    add("--dtype", choices=_DTYPES, help="of the weights (default: the config's)")
    add(
        "--symbolic",
        choices=("batch", "length"),
        action="append",
        help="a size that each run chooses",
    )

    parser = argparse.ArgumentParser(prog="python -m dtensor_mlir")
    parser.set_defaults(is_searching=False)
    commands = parser.add_subparsers(required=True)
    plan = commands.add_parser("plan", parents=[shared], help="find a plan, beside that of --plan")
    plan.add_argument("-o", "--output", default="-", help="default: the standard output")
    plan.add_argument("--memory-limit", type=_bytes, help="for each rank, such as 70GiB")
    plan.add_argument("--target", choices=("cpu", "gpu"), default="gpu", help="default: gpu")
    plan.set_defaults(run=_plan, is_searching=True)
    export = commands.add_parser("export", parents=[shared], help="write the model as MLIR")
    export.add_argument("-o", "--output", default="-", help="default: the standard output")
    export.add_argument(
        "--bytecode", action="store_true", help="write MLIR bytecode (default for a .mlirbc output)"
    )
    export.set_defaults(run=_export)
    report = commands.add_parser("explain", parents=[shared], help="say what the plan would do")
    report.add_argument("--html", metavar="PAGE", help="also write the report as a page")
    report.add_argument("--target", choices=("cpu", "gpu"), help="default: cpu")
    report.set_defaults(run=_explain)
    measure = commands.add_parser("measure", help="under torchrun, write the machine's cost model")
    add = measure.add_argument
    add("--mesh", type=_mesh, help="such as dp=2,tp=4 (default: all ranks on tp)")
    add("--device", choices=("cpu", "cuda"), help="default: cuda, if there is a GPU")
    add("--bytes", type=_positive, help="of the large tensors (default: 256 MiB, or 32 on a CPU)")
    add("-o", "--output", default="-", help="written by rank 0 (default: the standard output)")
    measure.set_defaults(run=_measure)
    return parser


def _kind_of_file(path: Path) -> str:
    """Tells a file's kind by its first bytes, since its name may be anything."""
    if not path.is_file():
        return _GRAPH  # A pipe can be read only once, and only a graph's reader takes one.
    with path.open("rb") as file:
        start = file.read(4096)
    # A zip archive, or the pickle of an old `torch.save`, which the reader of programs refuses.
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return _PROGRAM
    return _CONFIG if re.match(rb'\s*{\s*["}]', start) else _GRAPH


def _kind_of(model: str) -> str:
    path = Path(model)
    if path.exists():
        return _CONFIG if path.is_dir() else _kind_of_file(path)
    # A mistyped path must not be looked up on the Hugging Face Hub as a model's name.
    is_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model)
    if not is_name or path.suffix.lower() in (".pt2", ".pt", ".json", ".mlir", ".mlirbc"):
        raise Error(f"there is no file or folder {model!r}")
    return _CONFIG


def _pass_flag(name: str, settings: Mapping[str, str]) -> str:
    quoted = (f"{k}='{v}'" if '"' in v else f'{k}="{v}"' for k, v in settings.items())
    return f"--{name}={' '.join(quoted)}"


def _replanned(options: argparse.Namespace) -> Exported:
    """Reads an MLIR graph, and gives it the plan and the mesh that the flags name, if any."""
    settings = {"strict": "true"} if options.strict else {}
    if options.plan:
        settings["plan"] = options.plan
    elif options.is_searching:
        settings["plan"] = "-"  # The plan on the standard input is empty.
    if options.mesh:
        settings["mesh"] = ",".join(f"{name}={size}" for name, size in options.mesh.items())
    replanning = ["--dtensor-import-calls", _pass_flag("dtensor-apply-plan", settings)]
    passes = replanning if settings else []
    text = run_opt([*passes, "--mlir-print-debuginfo", "--", options.model], "{}").decode()
    if not re.search(r"^\s*func\.func (?!private )", text, re.MULTILINE):
        raise Error(f"{options.model!r} holds no graph: it has no public func.func")
    return Exported(text)


def _planned(options: argparse.Namespace, found: Entries | None = None) -> Exported:
    """`found` are entries to add to the plan."""
    kind = _kind_of(options.model)
    given = {f: getattr(options, f) for fs in _FLAGS.values() for f in fs if hasattr(options, f)}
    for flag in given:
        if flag not in _FLAGS[kind]:
            raise Error(f"--{flag} does not apply to {options.model!r}, which is {kind}")
    if kind == _GRAPH:
        return _replanned(options)
    if options.mesh is None:
        raise Error("give a mesh, as in --mesh tp=2")
    if kind == _PROGRAM and options.plan is None and not options.is_searching:
        raise Error("a saved program has no plan of its own; give one with --plan")
    if "dtype" in given:
        given["dtype"] = getattr(torch, given["dtype"])
    plan = None if options.plan is None else load_plan(options.plan)
    if options.is_searching:
        plan = (plan or {}) | (found or {})
    read: Any = export_program if kind == _PROGRAM else export_config
    given |= {"mesh": options.mesh, "plan": plan, "strict": options.strict}
    exported: Exported = run_at(Source(options.model, 1, 1), read, options.model, **given)
    return exported


def _graph(options: argparse.Namespace) -> Exported:
    if options.cost_model is not None:
        load_cost_model(options.cost_model)  # An export takes long, so find a mistake first.
    graph, flags = _planned(options), []
    if options.cost_model is not None:
        flags.append(_pass_flag("dtensor-set-costs", {"file": options.cost_model}))
    if options.links is not None:
        if not re.fullmatch(r"\w+(,\w+)*", links := options.links.replace(" ", "")):
            raise Error(f"{options.links!r} is not a list of links, such as network,nvlink")
        flags.append(f"--dtensor-set-costs=links={links}")
    if not flags:
        return graph
    return Exported(run_opt([*flags, "--mlir-print-debuginfo"], graph.text).decode())


def _refuse_replacing(output: str | None, *inputs: str | None) -> None:
    if output and os.path.realpath(output) in map(os.path.realpath, filter(None, inputs)):
        raise Error(f"the output {output!r} would replace an input")


def _plan(options: argparse.Namespace) -> None:
    _refuse_replacing(options.output, options.plan, options.cost_model, options.model)
    given = load_plan(options.plan) if options.plan else {}
    goal = Goal(options.target, options.memory_limit or 0)

    def retrace(found: Entries) -> object:
        return _kind_of(options.model) == _CONFIG and _planned(options, found)

    plan = given | find_entries(_graph(options), goal, retrace)
    if options.output == "-":
        print(spell_plan(plan), end="")
    else:
        save_plan(plan, options.output)


def _export(options: argparse.Namespace) -> None:
    is_graph = _kind_of(options.model) == _GRAPH
    _refuse_replacing(
        options.output, options.plan, options.cost_model, None if is_graph else options.model
    )
    graph = _graph(options)
    # The plan's settings for inputs and results are only checked when this pass applies them.
    run_opt(["--dtensor-insert-boundaries", "-o", os.devnull], graph.text)
    if ops := sorted(set(re.findall(r'compute\.fallback "(.*?)"', graph.text))):
        print(f"warning: only PyTorch can run these ops: {', '.join(ops)}", file=sys.stderr)
    is_bytecode = options.bytecode or options.output.endswith(".mlirbc")
    data = graph.bytecode() if is_bytecode else graph.text.encode()
    if options.output == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        Path(options.output).write_bytes(data)


def _explain(options: argparse.Namespace) -> None:
    _refuse_replacing(options.html, options.plan, options.cost_model, options.model)
    report = explain(_graph(options), target=options.target)
    print(report)
    if options.html:
        report.html(options.html)


def _measure(options: argparse.Namespace) -> None:
    if options.bytes and options.bytes < _measuring.MIN_BYTES:
        raise Error(f"--bytes must be at least {_measuring.MIN_BYTES}, not {options.bytes}")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    output = Path(options.output)
    with _measuring.joined(device, options.mesh) as world:
        with world.together("checks the output"):
            if world.rank == 0 and (output.is_dir() or not output.parent.is_dir()):
                raise Error(
                    f"cannot write {options.output!r}: it is no file in a folder that exists"
                )
        text = json.dumps(_measuring.measure(world, options.bytes), indent=2)
    if world.rank == 0 and options.output == "-":
        print(text)
    elif world.rank == 0:
        output.write_text(text + "\n")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (Error, OSError) as error:
        print(error if "error: " in str(error) else f"error: {error}", file=sys.stderr)
        return 1
    return 0
