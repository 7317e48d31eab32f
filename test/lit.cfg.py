# ruff: noqa: F821
# lit provides `config`.
import os
import sys
from pathlib import Path

import lit.formats

build = Path(config.dtensor_build_dir)

config.name = "dtensor-mlir"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["CudaDouble", "Inputs", "gpu-bundle", "install", "python", "unit"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(build / "test")
config.substitutions.append(("%plugin", str(build / "lib" / "libDTensorPlugin.so")))
config.substitutions += [
    ("%cuda_root", config.cuda_root),
    ("%python", sys.executable),
    ("%runtime", str(build / "lib" / "libDTensorRuntime.so")),
    ("%run-on-double", "%with-double dtensor-run --target=gpu --device-code=llvm"),
    ("%with-double", f"env DTENSOR_CUDA_LIBRARY_PATH={build / 'lib' / 'cuda-double'}"),
]
# A round over peer memory is slow on the double.
config.environment["DTENSOR_CUDA_PEER_ROUNDS"] = "8"
config.environment["PATH"] = os.pathsep.join(
    [str(build / "bin"), config.llvm_tools_dir, os.environ["PATH"]]
)
config.environment["OMP_NUM_THREADS"] = "1"
config.environment["DTENSOR_MLIR_REPRODUCERS"] = "none"
