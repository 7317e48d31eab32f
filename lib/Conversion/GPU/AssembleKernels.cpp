//===- AssembleKernels.cpp - Device code as a fat binary ------------------===//

#include "dtensor/Conversion/Passes.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/GPU/Transforms/Passes.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Process.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_ASSEMBLEKERNELSPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;

static LogicalResult verifyToolkit(Location loc, StringRef toolkit) {
  for (StringRef file :
       {"bin/ptxas", "bin/fatbinary", "nvvm/libdevice/libdevice.10.bc"})
    if (!llvm::sys::fs::exists(toolkit + "/" + file))
      return emitError(loc, "cannot assemble GPU kernels: ")
             << toolkit << "/" << file
             << " is missing; set CUDA_ROOT to a CUDA 13 toolkit";
  return success();
}

namespace {
struct AssembleKernels
    : dtensor::impl::AssembleKernelsPassBase<AssembleKernels> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (module.getOps<gpu::GPUModuleOp>().empty())
      return;
    std::string toolkit =
        llvm::sys::Process::GetEnv("CUDA_ROOT").value_or(DTENSOR_CUDA_ROOT);
    gpu::TargetOptions options(toolkit, {}, {}, {},
                               gpu::CompilationTarget::Fatbin);
    if (failed(verifyToolkit(module.getLoc(), toolkit)) ||
        failed(gpu::transformGpuModulesToBinaries(module, nullptr, options)))
      return signalPassFailure();

    for (auto binary :
         llvm::make_early_inc_range(module.getOps<gpu::BinaryOp>())) {
      StringAttr bytes =
          cast<gpu::ObjectAttr>(binary.getObjects()[0]).getObject();
      OpBuilder builder(binary);
      LLVM::GlobalOp::create(
          builder, binary.getLoc(),
          LLVM::LLVMArrayType::get(builder.getI8Type(), bytes.size()),
          /*isConstant=*/true, LLVM::Linkage::External, binary.getName(), bytes,
          DTENSOR_WORKSPACE_ALIGNMENT);
      binary.erase();
    }
  }
};
} // namespace
