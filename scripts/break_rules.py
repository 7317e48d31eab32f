"""Shows that the property test can fail: breaks sharding rules in turn, in a copy of the tree."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TRANSFORMS = Path("lib/Dialect/DTensor/Transforms")

# What goes wrong, the file, the right code and the wrong code.
FAULTS = [
    (
        "a max is combined by sum",
        "LinalgRule.cpp",
        "arith::MaxSIOp>(op))\n    return Reduction::Max;",
        "arith::MaxSIOp>(op))\n    return Reduction::Sum;",
    ),
    (
        "every rank adds a constant to a pending sum",
        "LinalgRule.cpp",
        "terms.contains(value) || isIdentity(value)",
        "terms.contains(value) || !terms.contains(value)",
    ),
    (
        "an index along a sharded dimension stays local",
        "Partition.cpp",
        "self().toGlobal(split, size, local)",
        "local",
    ),
]


def is_caught(tree: Path) -> bool:
    """Builds `tree` and runs the property test on it, until a result is wrong."""
    subprocess.run(["cmake", "--build", tree / "build"], check=True, stdout=subprocess.DEVNULL)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "test/python/test_property.py"],
        cwd=tree,
        env={**os.environ, "DTENSOR_MLIR_BUILD": str(tree / "build")},
        capture_output=True,
        text=True,
        check=False,
    )
    wrong = "are not close" in run.stdout or "differs from" in run.stdout
    if run.returncode and not wrong:
        sys.exit(f"the test failed, but not for a wrong result:\n{run.stdout}")
    return wrong


def main() -> int:
    cuda = subprocess.check_output([ROOT / "scripts/install-cuda.sh"], text=True).strip()
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build"))
        configure = ["cmake", "--preset", "default", f"-DDTENSOR_CUDA_ROOT={cuda}"]
        subprocess.run(configure, cwd=tree, check=True, stdout=subprocess.DEVNULL)
        for what, name, right, wrong in FAULTS:
            path = tree / TRANSFORMS / name
            source = path.read_text()
            if source.count(right) != 1:
                sys.exit(f"{name} no longer has {right!r} exactly once; update {__file__}")
            path.write_text(source.replace(right, wrong))
            caught = is_caught(tree)
            path.write_text(source)
            print(f"{'caught' if caught else 'MISSED'}: {what}", flush=True)
            missed += not caught
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
