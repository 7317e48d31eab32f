"""Packs dtensor-mlir, its Python tests and its benchmarks for a GPU machine that has no network.

The archive is laid out as a checkout is, so everything in it finds its files as it does here.
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import tarfile
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

import dtensor_mlir_tools

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MAX_BYTES = 50_000_000
SOURCES = (
    "python",
    "test/python",
    "benchmarks",
    "examples",
    "docs/internals/gpu-testing.md",
    "pyproject.toml",
)
# What the tests and the benchmark need beyond PyTorch. These and their own needs are pure Python.
CARRIED_PACKAGES = "pytest", "tabulate"
# With this the benchmark runs one rank of 8 on one GPU.
LONE_NCCL = "lib/lone-nccl/libnccl.so.2"
COMMANDS = {"test-gpu": "test/python/gpu_suite.py", "bench-gpu": "benchmarks/bench_gpu.py"}


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


def add_binaries(folder: Path) -> None:
    compiler = dtensor_mlir_tools.find("bin/dtensor-compile-static")
    for part in ("Runtime", "Python"):
        command = ["cmake", "--install", str(compiler.parents[1]), "--component", part]
        subprocess.run([*command, f"--prefix={folder}"], check=True, stdout=subprocess.DEVNULL)
    copy(compiler, folder / "bin/dtensor-compile")
    copy(dtensor_mlir_tools.find(LONE_NCCL), folder / LONE_NCCL)


def add_package(name: str, folder: Path) -> None:
    """Copies an installed package, with its licence and with what it requires."""
    package = importlib.metadata.distribution(name)
    for file in package.files or ():
        if ".." not in file.parts and file.suffix != ".pyc":
            copy(Path(file.locate()), folder / file)
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            add_package(requirement.name, folder)


def add_metadata(folder: Path) -> None:
    """As pip would write it. By this `torch.compile` finds our backend under its name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    name, version = project["name"].replace("-", "_"), project["version"]
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with open(info / "entry_points.txt", "w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()), sep="\n", file=file)


def build(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as staging:
        folder = Path(staging, "gpu-bundle")
        add_binaries(folder / "build")
        for source in SOURCES:
            copy(ROOT / source, folder / source)
        for name in CARRIED_PACKAGES:
            add_package(name, folder / "packages")
        add_metadata(folder / "packages")
        for command, script in COMMANDS.items():
            (folder / command).write_text((HERE / "run.sh").read_text().replace("@SCRIPT@", script))
            (folder / command).chmod(0o755)
        with tarfile.open(archive, "w:xz", preset=3) as tar:
            tar.add(folder, folder.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz to write")
    archive = parser.parse_args().archive
    try:
        build(archive)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"error: {error}") from None
    if (size := archive.stat().st_size) > MAX_BYTES:
        archive.unlink()
        raise SystemExit(f"error: the bundle has {size:,} bytes, and may have {MAX_BYTES:,}")
    print(f"Wrote {archive}, {size / 1e6:.1f} MB. Unpacked, it has {' and '.join(COMMANDS)}.")


if __name__ == "__main__":
    main()
