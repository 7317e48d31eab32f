"""Runs the compiler as a child process, which leaves no file and does not outlive this one."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import dtensor_mlir_tools

from ..errors import Error


def _memory_file() -> BinaryIO:
    """Unlike a pipe, it is not kept waiting by a process that another thread forks."""
    return open(os.memfd_create("dtensor-compile"), "w+b")


def run_compiler(tool: Path, text: str, flags: Sequence[str]) -> bytes:
    """The program for the graph `text`."""
    command = [str(tool), "-", "-o", "-", *flags]
    with contextlib.ExitStack() as stack:
        try:
            graph, output, log = (stack.enter_context(_memory_file()) for _ in range(3))
            graph.write(text.encode())
            graph.seek(0)
            child = subprocess.Popen(
                command,
                stdin=graph,
                stdout=output,
                stderr=log,
                env=dtensor_mlir_tools.environment(),
            )
        except OSError as error:
            raise Error(f"cannot run {tool}: {error}") from None
        stack.callback(child.wait)
        stack.callback(child.kill)
        if child.wait():
            log.seek(0)
            ending = f"{tool.name} ended with status {child.returncode}"
            raise Error(log.read().decode(errors="replace").strip() or ending)
        output.seek(0)
        return output.read()
