//===- LowerToLLVM.cpp - The last step to the LLVM dialect ----------------===//

#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_LOWERTOLLVMPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;

/// Lowers `math.isinf` and `math.isnormal`, for which upstream has no pattern
/// on the host.
template <typename OpT, int32_t Classes>
static LogicalResult lowerClassTest(OpT op, PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<LLVM::IsFPClass>(op, op.getType(),
                                               op.getOperand(), Classes);
  return success();
}

/// libdevice's square root is approximate, unlike PyTorch's and the CPU's.
static LogicalResult lowerExactSqrt(math::SqrtOp op,
                                    PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<LLVM::SqrtOp>(op, op.getType(), op.getOperand());
  return success();
}

/// Lowers `root`, a `builtin.module` or a `gpu.module`. In the latter, math ops
/// become calls to libdevice.
static LogicalResult lower(Operation *root) {
  MLIRContext *context = root->getContext();
  LLVMTypeConverter converter(context);
  RewritePatternSet patterns(context);
  populateSCFToControlFlowConversionPatterns(patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  arith::populateCeilFloorDivExpandOpsPatterns(patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  math::populateExpansionPatterns(patterns, {"clampf"});
  populateMathToLLVMConversionPatterns(converter, patterns);
  patterns.add(lowerClassTest<math::IsInfOp, llvm::fcInf>);
  patterns.add(lowerClassTest<math::IsNormalOp, llvm::fcNormal>);
  populateVectorToLLVMConversionPatterns(converter, patterns);
  if (isa<gpu::GPUModuleOp>(root)) {
    populateGpuToNVVMConversionPatterns(converter, patterns, /*benefit=*/10);
    patterns.add(lowerExactSqrt, /*benefit=*/20);
  }

  LLVMConversionTarget target(*context);
  target.addLegalDialect<NVVM::NVVMDialect>();
  target.addLegalOp<ModuleOp, gpu::GPUModuleOp>();
  ConversionConfig config;
  config.allowPatternRollback = false;
  return applyFullConversion(root, target, std::move(patterns), config);
}

namespace {
struct LowerToLLVM : dtensor::impl::LowerToLLVMPassBase<LowerToLLVM> {
  void runOnOperation() override {
    if (auto functions = getOperation().getOps<func::FuncOp>();
        !functions.empty()) {
      (*functions.begin())
          .emitError("this is not a converted program; outline it and run "
                     "--dtensor-convert-program first");
      return signalPassFailure();
    }
    if (failed(dtensor::verifyLimits(getOperation())))
      return signalPassFailure();
    for (auto device : getOperation().getOps<gpu::GPUModuleOp>())
      if (failed(lower(device)))
        return signalPassFailure();
    if (failed(lower(getOperation())))
      signalPassFailure();
  }
};
} // namespace
