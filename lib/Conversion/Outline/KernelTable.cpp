//===- KernelTable.cpp - One function for each distinct kernel ------------===//

#include "Outline/KernelTable.h"

#include "Program/Symbols.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Turns the outside values that `function` uses into its arguments, and
/// returns those values. Constants are cloned instead.
static Values closeOver(FunctionOpInterface function) {
  Block &entry = function.getFunctionBody().front();
  OpBuilder builder = OpBuilder::atBlockBegin(&entry);
  Values captured;
  IRMapping inside;
  function.walk([&](Operation *op) {
    for (OpOperand &operand : op->getOpOperands()) {
      Value value = operand.get();
      if (function.getFunctionBody().isAncestor(value.getParentRegion()))
        continue;
      if (!inside.contains(value)) {
        if (auto constant = value.getDefiningOp<arith::ConstantOp>()) {
          builder.clone(*constant, inside);
        } else {
          inside.map(value, entry.addArgument(value.getType(), value.getLoc()));
          captured.push_back(value);
        }
      }
      operand.set(inside.lookup(value));
    }
  });
  return captured;
}

static size_t hashBody(FunctionOpInterface function) {
  llvm::hash_code hash = 0;
  function.getFunctionBody().walk([&](Operation *op) {
    hash =
        llvm::hash_combine(hash, OperationEquivalence::computeHash(
                                     op, OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::IgnoreLocations));
  });
  return hash;
}

/// Makes a function with an empty body, and points `builder` at that.
static FunctionOpInterface startKernel(CodeBuilder &builder, StringRef name,
                                       bool isForGpu) {
  FunctionOpInterface function;
  if (isForGpu) {
    function =
        gpu::GPUFuncOp::create(builder, name, builder.getFunctionType({}, {}));
    function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(),
                      builder.getUnitAttr());
  } else {
    auto internal = LLVM::LLVMFuncOp::create(
        builder, name,
        LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(), {}),
        LLVM::Linkage::Internal);
    internal.setNoInline(true);
    internal.addEntryBlock(builder);
    function = internal;
  }
  builder.setInsertionPointToStart(&function.front());
  return function;
}

KernelCall KernelTable::getOrCreate(Block *parent, Location loc,
                                    function_ref<void(CodeBuilder &)> build,
                                    StringRef name) {
  CodeBuilder builder(loc, parent, parent->end());
  bool isForGpu = isa<gpu::GPUModuleOp>(parent->getParentOp());
  FunctionOpInterface function = startKernel(
      builder, (name + "_" + Twine(kernels.size())).str(), isForGpu);
  build(builder);
  eraseTriviallyDeadOps(function.getFunctionBody());
  Values arguments = closeOver(function);
  auto types = llvm::to_vector(function.front().getArgumentTypes());
  if (isForGpu) {
    gpu::ReturnOp::create(builder);
    function.setFunctionTypeAttr(
        TypeAttr::get(builder.getFunctionType(types, {})));
  } else {
    LLVM::ReturnOp::create(builder, ValueRange());
    function.setFunctionTypeAttr(TypeAttr::get(LLVM::LLVMFunctionType::get(
        builder.getType<LLVM::LLVMVoidType>(), types)));
  }

  size_t hash = hashBody(function);
  for (auto &entry : llvm::make_range(kernels.equal_range(hash))) {
    if (OperationEquivalence::isRegionEquivalentTo(
            &entry.second.getFunctionBody(), &function.getFunctionBody(),
            OperationEquivalence::IgnoreLocations)) {
      function.erase();
      return {entry.second, arguments};
    }
  }
  kernels.emplace(hash, function);
  return {function, arguments};
}
