//===- Passes.td - From planned buffers to code ------------*- tablegen -*-===//

#ifndef DTENSOR_CONVERSION_PASSES_TD
#define DTENSOR_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"

defvar emittedDialects = ["::mlir::arith::ArithDialect",
                          "::mlir::collective::CollectiveDialect",
                          "::mlir::LLVM::LLVMDialect",
                          "::mlir::math::MathDialect",
                          "::mlir::scf::SCFDialect"];

def EmitCpuPass : Pass<"dtensor-emit-cpu", "::mlir::ModuleOp"> {
  let summary = "Turns the planned function into a program for this CPU";
  let description = [{
    The result has the entry point and the manifest of `ProgramABI.h`. Generics
    become vector kernels, one for each distinct one; matrix products become
    `dtensorGemm` calls, and collectives NCCL calls.

    ```mlir
    linalg.generic ins(%x : memref<4x8xf32>) outs(%y : memref<4x8xf32>) { arith.negf }
    ```
    becomes
    ```mlir
    llvm.func internal @kernel_0(%x: !llvm.ptr, %y: !llvm.ptr) {
      scf.for %i = %c0 to %c32 step %c8 : i64 {
        %v = llvm.load ... -> vector<8xf32>
        %n = arith.negf %v : vector<8xf32>
        llvm.store %n, ...
    ```
  }];
  let options = [
    Option<"vectorBits", "vector-bits", "int64_t", "0",
           "The width of a vector register; by default, this CPU's">
  ];
  let dependentDialects = emittedDialects # ["::mlir::vector::VectorDialect"];
}

def CpuMathPass : Pass<"dtensor-cpu-math", "::mlir::ModuleOp"> {
  let summary = "Lowers transcendental functions for this CPU";
  let description = [{
    `exp` of f32 is expanded in place. The others call glibc: libmvec where it has
    a vector form, and libm on each lane where it has not.

    ```mlir
    %y = math.erf %x : vector<8xf32>
    ```
    becomes
    ```mlir
    %y = llvm.call @_ZGVdN8v_erff(%x) : (vector<8xf32>) -> vector<8xf32>
    ```
  }];
  let options = [
    Option<"vectorBits", "vector-bits", "int64_t", "0",
           "The widest vector that a call may take; by default, this CPU's">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::LLVM::LLVMDialect",
                           "::mlir::vector::VectorDialect"];
}

def EmitGpuPass : Pass<"dtensor-emit-gpu", "::mlir::ModuleOp"> {
  let summary = "Turns the planned function into a program for an NVIDIA GPU";
  let description = [{
    As `--dtensor-emit-cpu`, but the kernels go into a `gpu.module` and are
    launched on the compute stream, matrix products call cuBLASLt, and
    collectives run on a stream of their own.

    ```mlir
    %f = collective.all_reduce <sum> %x into %y over ["tp"] : ...
    collective.wait %f : ...
    ```
    becomes, with every status checked,
    ```mlir
    llvm.call @cudaEventRecord(%event, %compute)
    llvm.call @cudaStreamWaitEvent(%collective, %event, %c0)
    llvm.call @ncclAllReduce(%x, %y, %count, %type, %sum, %communicator, %collective)
    llvm.call @cudaEventRecord(%event, %collective)
    llvm.call @cudaStreamWaitEvent(%compute, %event, %c0)
    ```
  }];
  let options = [
    Option<"chip", "chip", "std::string", [{"sm_80,sm_90,sm_100"}],
           "The GPU's architecture, or several with commas between them">
  ];
  let dependentDialects = emittedDialects # ["::mlir::gpu::GPUDialect",
                                             "::mlir::NVVM::NVVMDialect",
                                             "::mlir::vector::VectorDialect"];
}

def ListLaunchesPass : Pass<"dtensor-list-launches", "::mlir::ModuleOp"> {
  let summary = "Says in remarks what a GPU program launches";
  let description = [{
    Runs `--dtensor-emit-gpu` on a copy of each planned function, and follows its
    host code for the typical sizes and aligned buffers. Each kernel, library call
    and collective on the way becomes a remark of the category `dtensor-launch`.
    The IR does not change.
  }];
  let dependentDialects = EmitGpuPass.dependentDialects;
}

def LowerToLLVMPass : Pass<"dtensor-lower-to-llvm", "::mlir::ModuleOp"> {
  let summary = "Lowers an emitted program to the LLVM and NVVM dialects";
  let description = [{
    These are upstream's patterns, in one conversion that must leave nothing
    behind. In a `gpu.module`, math calls libdevice.

    ```mlir
    %y = math.exp %x : f32
    ```
    becomes
    ```mlir
    %y = llvm.call @__nv_expf(%x) : (f32) -> f32
    ```
  }];
  let dependentDialects = ["::mlir::cf::ControlFlowDialect",
                           "::mlir::LLVM::LLVMDialect"];
}

def AssembleKernelsPass : Pass<"dtensor-assemble-kernels", "::mlir::ModuleOp"> {
  let summary = "Assembles the kernels to a fat binary with cubins and PTX";
  let description = [{
    It runs the tools of the CUDA toolkit in `$CUDA_ROOT`, or else of the one that
    the project was built with. There is a cubin for each of the module's targets.
    Instead of the fat binary, `device-code=ptx` gives its PTX, and `llvm` the
    LLVM IR before libdevice is linked in, both as text that ends in a NUL.

    ```mlir
    gpu.module @dtensor_device_code [#nvvm.target<chip = "sm_90">] { ... }
    ```
    becomes
    ```mlir
    llvm.mlir.global external constant @dtensor_device_code("P\EDU\BA...")
    ```
  }];
  let options = [
    Option<"deviceCode", "device-code", "std::string", [{"fatbin"}],
           "The form of the kernels: fatbin, ptx or llvm">
  ];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
}

#endif // DTENSOR_CONVERSION_PASSES_TD
