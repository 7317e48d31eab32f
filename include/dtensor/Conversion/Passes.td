//===- Passes.td - From planned buffers to code ------------*- tablegen -*-===//

#ifndef DTENSOR_CONVERSION_PASSES_TD
#define DTENSOR_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"

defvar emittedDialects = ["::mlir::arith::ArithDialect",
                          "::mlir::collective::CollectiveDialect",
                          "::mlir::LLVM::LLVMDialect",
                          "::mlir::math::MathDialect",
                          "::mlir::program::ProgramDialect",
                          "::mlir::scf::SCFDialect"];

def OutlineCpuPass : Pass<"dtensor-outline-cpu", "::mlir::ModuleOp"> {
  let summary = "Splits the planned function into CPU kernels and host code";
  let description = [{
    The input is a per-rank function after memory planning. Generics become
    vectorized functions, and equal ones are shared. `@dtensor_main` calls them,
    through `program.parallel_call` if they have enough work for several threads.
    Matmuls become `program.matmul`. Collectives, attention and fallbacks stay
    as they are.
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
    `exp` of f32 is expanded inline. The other functions call glibc: libmvec
    where it has a vector version, and otherwise libm on each lane.
  }];
  let options = [
    Option<"vectorBits", "vector-bits", "int64_t", "0",
           "The widest vector that a call may take; by default, this CPU's">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::LLVM::LLVMDialect",
                           "::mlir::vector::VectorDialect"];
}

def OutlineGpuPass : Pass<"dtensor-outline-gpu", "::mlir::ModuleOp"> {
  let summary = "Splits the planned function into GPU kernels and host code";
  let description = [{
    This is the counterpart of `--dtensor-outline-cpu`. Each kernel is a
    `gpu.func`, which a `gpu.launch_func` launches. If a kernel has a fast variant
    for aligned buffers, an `scf.if` chooses between that and the general one. A
    launch with no blocks does nothing.
  }];
  let options = [
    Option<"chip", "chip", "std::string", [{"sm_80,sm_90,sm_100"}],
           "The GPU's architecture, or a comma-separated list of them">,
    Option<"launchInfo", "launch-info", "bool", "false",
           "Describe each launch with a `program.launch_info`">
  ];
  let dependentDialects = emittedDialects # ["::mlir::gpu::GPUDialect",
                                             "::mlir::NVVM::NVVMDialect",
                                             "::mlir::vector::VectorDialect"];
}

def ListLaunchesPass : Pass<"dtensor-list-launches", "::mlir::ModuleOp"> {
  let summary = "Reports in remarks what a GPU program launches";
  let description = [{
    Runs `--dtensor-outline-gpu` on a copy of each planned function, and interprets
    its host code for the typical sizes and aligned buffers. Each kernel,
    library call and collective that it reaches becomes a remark of the category
    `dtensor-launch`. The IR does not change.
  }];
  let dependentDialects = OutlineGpuPass.dependentDialects;
}

def AssignStreamsPass : Pass<"dtensor-assign-streams", "::mlir::ModuleOp"> {
  let summary = "Moves the collectives of a GPU program to their own stream";
  let description = [{
    Follows `--dtensor-outline-gpu`. An event makes each collective wait for the
    kernels before it, and each `collective.wait` becomes a wait for an event.
    So the kernels in between overlap the collective. Events are used again once
    their waits are past. Adjacent collectives form one NCCL group, unless the
    compiler has scheduled them. A `collective.skip` becomes a branch around its
    collective, and another around the wait.
  }];
  let dependentDialects = ["::mlir::program::ProgramDialect",
                           "::mlir::scf::SCFDialect"];
}

def ConvertProgramPass : Pass<"dtensor-convert-program", "::mlir::ModuleOp"> {
  let summary = "Turns an outlined program into calls to the runtime";
  let description = [{
    The result has the entry point and the manifest that `ProgramABI.h`
    describes. Each op has one pattern: launches, matmuls and attention call the
    runtime, collectives call NCCL, and events call CUDA. The program checks the
    status of every call. Kernels do not change.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::cf::ControlFlowDialect",
                           "::mlir::LLVM::LLVMDialect"];
}

def LowerToLLVMPass : Pass<"dtensor-lower-to-llvm", "::mlir::ModuleOp"> {
  let summary = "Lowers a converted program to the LLVM and NVVM dialects";
  let description = [{
    Applies upstream's patterns in one full conversion. In a `gpu.module`, math
    ops become calls to libdevice.
  }];
  let dependentDialects = ["::mlir::cf::ControlFlowDialect",
                           "::mlir::LLVM::LLVMDialect"];
}

def AssembleKernelsPass : Pass<"dtensor-assemble-kernels", "::mlir::ModuleOp"> {
  let summary = "Assembles the kernels into a fat binary with cubins and PTX";
  let description = [{
    The `gpu.module` becomes a global with its bytes, which has a cubin for each
    of the module's targets. The pass runs the tools of the CUDA toolkit in
    `$CUDA_ROOT`, or else of the toolkit that the project was built with.

    `device-code=ptx` gives the PTX instead, and `device-code=llvm` the LLVM IR
    before libdevice is linked in. Both are text that ends in a NUL.
  }];
  let options = [
    Option<"deviceCode", "device-code", "std::string", [{"fatbin"}],
           "The format of the kernels: fatbin, ptx or llvm">
  ];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
}

#endif // DTENSOR_CONVERSION_PASSES_TD
