"""Runs clang-tidy on the C and C++ sources, or on those given as arguments.

A clean result is remembered under a hash of all that it depends on. The hash leaves out the
checkout's path, so other clones skip the file too.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATABASE = ROOT / "build" / "compile_commands.json"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dtensor-mlir-tidy"
TIDY = ["clang-tidy-22", "--quiet", "-p", str(DATABASE.parent)]


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@functools.cache
def digest_of(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def cache_entries() -> dict[Path, Path]:
    """For each source, the file whose existence says that it is clean as it stands."""
    common = [output_of(TIDY[0], "--version").splitlines()[0], digest_of(str(ROOT / ".clang-tidy"))]
    inputs: dict[str, list[str]] = {}
    for entry in json.loads(DATABASE.read_text()):
        inputs.setdefault(entry["file"], []).append(entry["command"])
    scan = output_of(
        "clang-scan-deps-22", "-format=experimental-full", f"-compilation-database={DATABASE}"
    )
    for unit in json.loads(scan)["translation-units"]:
        for command in unit["commands"]:
            inputs[command["input-file"]] += map(digest_of, command["file-deps"])

    def key(parts: list[str]) -> str:
        text = "\n".join(common + sorted(part.replace(str(ROOT), "") for part in parts))
        return hashlib.sha256(text.encode()).hexdigest()

    return {
        Path(source): CACHE / key(parts)
        for source, parts in inputs.items()
        if not Path(source).is_relative_to(DATABASE.parent)
    }


def check(source: Path, cache_entry: Path) -> bool:
    result = subprocess.run([*TIDY, str(source)], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    cache_entry.touch()
    return True


def main() -> int:
    entries = cache_entries()
    sources = [Path(argument).resolve() for argument in sys.argv[1:]] or list(entries)
    if unknown := [str(source) for source in sources if source not in entries]:
        sys.exit(f"error: the build does not compile {', '.join(unknown)}")
    changed = [source for source in sources if not entries[source].exists()]
    print(f"clang-tidy: {len(changed)} of {len(sources)} files have changed", flush=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda source: check(source, entries[source]), changed))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
