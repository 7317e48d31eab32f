"""The manual's examples run and print what it shows, and every link to or from it resolves."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dtensor_mlir as dtm
from dtensor_mlir._runtime.native import find
from hugging_face import small
from pages import (
    ROOT,
    blocks_of,
    is_abridged_from,
    is_excerpt,
    is_run_on_installs,
    links_of,
    resolves,
)

pytestmark = pytest.mark.cpu_only

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The blocks of the generated pages are fragments, or lit tests that run by themselves.
WITH_EXAMPLES = [
    page
    for page in PAGES
    if not page.read_text().startswith("<!-- Written by `make docs`") and any(blocks_of(page))
]

# An example cannot run `make` from inside `make test`, so it must be a line of CI's own script.
SHELL = """
make() { grep -qx "make $*" "$CI_SCRIPT" || { echo "CI does not run 'make $*'"; return 1; }; }
"""

_namespace = {}


def execute(block, folder, is_first):
    """A page's blocks share their variables."""
    if is_first:
        _namespace.clear()
    _namespace.setdefault("__name__", "__main__")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", [str(folder), *sys.path])
        exec(compile("\n" * block.line + block.code, block.page, "exec"), _namespace)


def run(block, command, folder, text=None):
    path = [find("bin/dtensor-opt").parent, Path(sys.executable).parent, os.environ["PATH"]]
    settings = {
        "PATH": os.pathsep.join(map(str, path)),
        "PYTHONPATH": str(ROOT / "python"),
        "OMP_NUM_THREADS": "1",
        "CI_SCRIPT": str(ROOT / ".ci/run"),
    }
    result = subprocess.run(
        command, input=text or "", cwd=folder, env=os.environ | settings, timeout=600,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", check=False,
    )  # fmt: skip
    assert result.returncode == 0, f"{block}:\n{block.code}\n{result.stdout[-4000:]}"
    return result.stdout


def python_for(blocks, pool_of):
    """Runs a function on as many ranks as the page's largest mesh has, or else in this process."""
    code = "".join(block.code for block in blocks if block.language == "python")
    shapes = re.findall(r'init_device_mesh\("cpu", \((.*?)\)', code)
    sizes = [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
    return pool_of(max(sizes), False).run if sizes else lambda function, *args: function(*args)


def check_page(page, folder, pool_of):
    blocks = [block for block in blocks_of(page) if not is_run_on_installs(block)]
    call, is_first, output = python_for(blocks, pool_of), True, ""
    for position, block in enumerate(blocks):
        if name := block.after("saved as "):
            (folder / name).write_text(block.code)
            is_used = any(name in later.code for later in blocks[position + 1 :])
            assert is_used, f"{block}: no later block uses {name}"
        elif name := block.after("from "):
            assert is_excerpt(block, ROOT / name), f"{block}: this is not in {name}"
        elif block.comment == "output":
            assert is_abridged_from(block.code, output), f"{block}: the real output is\n{output}"
        elif block.language == "python":
            call(execute, block, folder, is_first)
            is_first = False
        elif block.language == "sh":
            output = run(block, ["bash", "-euo", "pipefail", "-c", SHELL + block.code], folder)
        elif block.language == "mlir":
            run(block, ["dtensor-opt"], folder, block.code)
        else:
            assert block.language == "text", f"{block}: nothing runs this block"


@pytest.fixture(scope="module")
def starting_files(tmp_path_factory):
    """What the pages take as given. A small Llama stands in for the pretrained one."""
    folder = tmp_path_factory.mktemp("docs")
    for name in ("build", "examples"):
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    small("llama", num_hidden_layers=1).save_pretrained(
        folder / "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    model, x = nn.Sequential(nn.Linear(8, 5), nn.GELU(), nn.Linear(5, 8)), torch.randn(3, 8)
    plan = {"0": "colwise", "2": "rowwise"}
    dtm.export(model, (x,), mesh={"tp": 2}, plan=plan).save(folder / "graph.mlir")
    return folder


@pytest.mark.example
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_examples_run(page, starting_files, tmp_path, pool_of):
    check_page(page, shutil.copytree(starting_files, tmp_path / "work", symlinks=True), pool_of)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```python\nassert 1 == 2, 'ran'\n```", "ran"),
        ("- item\n\n  ```sh\n  false | cat\n  true\n  ```", "page.md:3"),
        ("```sh\nmake everything\n```", "CI does not run 'make everything'"),
        ("```mlir\ndtensor.plan\n```", "error"),
        ("```c++\nint x;\n```", "nothing runs this block"),
        ("<!-- from examples/demo.py -->\n```python\nimport nothing\n```", "is not in"),
        ("<!-- saved as x.py -->\n```python\nimport nothing\n```", "no later block uses x.py"),
        ("```sh\necho a\n```\n<!-- output -->\n```text\nb\n```", "the real output is"),
    ],
)
def test_a_block_that_is_wrong_or_not_run_fails(text, message, tmp_path, pool_of):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=message):
        check_page(tmp_path / "page.md", tmp_path, pool_of)


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("b = g(a)", True),
        ("a = f(...)\nb = ...", True),
        ("a = f(1)\n...\nreturn b", True),
        ("a = f(1)\nreturn b", False),
        ("return b\n...\na = f(1)", False),
        ("a = ... g(a)", False),
        ("= g(a)", False),
        ("b = g", False),
    ],
)
def test_output_may_be_abridged_only_where_it_has_dots(shown, matches):
    assert is_abridged_from(shown, "a = f(1)\n  b = g(a)\n  return b\n") == matches


def broken_links(page):
    return [link for link in links_of(page) if not resolves(link, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n```sh\n# comment\n```\n"
        "[a](#a-title) [b](https://example.com) [c](page.md#comment) ![d](gone.png)"
    )
    assert broken_links(page) == ["page.md#comment", "gone.png"]


def test_the_pages_that_source_files_name_exist():
    command = "git", "grep", "-IPo", r"(?<![\w/])docs/[\w/-]+\.md(#[\w-]+)?"
    mentions = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [each for each in mentions if not resolves(each.partition(":")[2], README)] == []


def test_the_readme_lists_every_page():
    _, _, contents = README.read_text().partition("\n## Docs\n")
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in contents] == []
