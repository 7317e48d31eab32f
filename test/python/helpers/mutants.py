"""Breaks compiled GPU programs on purpose, to show that the test double notices."""

import os
import re
import subprocess

import torch

import cuda_double
import dtensor_mlir as dtm
from dtensor_mlir._runtime import native
from seals import resealed


class Mutants:
    """A program for the double, and runs of it with one thing taken out."""

    def __init__(self, folder, model, x, plan):
        self.graph, self.path = folder / "graph.mlir", folder / "program.so"
        self.reference = folder / "reference.so"
        with torch.no_grad():
            dtm.export(model, (x,), mesh={"tp": 2}, plan=plan).save(self.graph)
        command = [native.find("bin/dtensor-compile"), self.graph, "-o"]
        flags = "--target=gpu", "--device-code=llvm"
        subprocess.run([*command, self.path, *flags], check=True)
        subprocess.run([*command, self.reference, "--unsharded"], check=True)
        self.binary = self.path.read_bytes()
        assert self.run() == ""

    def run(self, **settings):
        """What went wrong, if anything."""
        command = [native.find("bin/dtensor-run"), self.path, "--reference", self.reference]
        settings = os.environ | cuda_double.environment() | settings
        settings["DTENSOR_CUDA_PEER_ROUNDS"] = "2"
        run = subprocess.run(command, env=settings, capture_output=True, text=True)
        assert bool(run.returncode) == bool(run.stderr)
        return run.stderr

    def replace(self, pattern, replacement):
        """The kernels are text, so an edit of the same length leaves a valid program."""
        mutant, count = re.subn(pattern, lambda m: replacement(m).ljust(len(m[0])), self.binary)
        assert count > 0 and len(mutant) == len(self.binary)
        self.path.write_bytes(resealed(mutant))

    def replacing(self, pattern, replacement):
        self.replace(pattern, replacement)
        return self.run()
