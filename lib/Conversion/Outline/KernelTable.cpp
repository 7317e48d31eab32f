//===- KernelTable.cpp - One function for each distinct kernel ------------===//

#include "Outline/KernelTable.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Iterators.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Turns the outside values that `function` uses into its arguments, and
/// returns those values. Constants are cloned instead.
static Values closeOver(LLVM::LLVMFuncOp function) {
  Block &entry = function.getBody().front();
  OpBuilder builder = OpBuilder::atBlockBegin(&entry);
  Values captured;
  IRMapping inside;
  function.walk([&](Operation *op) {
    for (OpOperand &operand : op->getOpOperands()) {
      Value value = operand.get();
      if (function.getBody().isAncestor(value.getParentRegion()))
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
  function.setFunctionType(LLVM::LLVMFunctionType::get(
      LLVM::LLVMVoidType::get(function.getContext()),
      llvm::to_vector(entry.getArgumentTypes())));
  return captured;
}

static size_t hashBody(LLVM::LLVMFuncOp function) {
  llvm::hash_code hash = 0;
  function.getBody().walk([&](Operation *op) {
    hash =
        llvm::hash_combine(hash, OperationEquivalence::computeHash(
                                     op, OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::ignoreHashValue,
                                     OperationEquivalence::IgnoreLocations));
  });
  return hash;
}

KernelCall KernelTable::getOrCreate(Block *parent, Location loc,
                                    function_ref<void(CodeBuilder &)> build,
                                    StringRef name) {
  CodeBuilder builder(loc, parent, parent->end());
  auto number = static_cast<int64_t>(kernels.size());
  auto function = LLVM::LLVMFuncOp::create(
      builder, (name + "_" + Twine(number)).str(),
      LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(), {}));
  builder.createBlock(&function.getBody());
  build(builder);
  LLVM::ReturnOp::create(builder, ValueRange());
  function.getBody().walk<WalkOrder::PostOrder, ReverseIterator>(
      [](Operation *op) {
        if (isOpTriviallyDead(op))
          op->erase();
      });
  Values arguments = closeOver(function);

  size_t hash = hashBody(function);
  for (auto &entry : llvm::make_range(kernels.equal_range(hash))) {
    auto [known, knownNumber] = entry.second;
    if (OperationEquivalence::isRegionEquivalentTo(
            &known.getBody(), &function.getBody(),
            OperationEquivalence::IgnoreLocations)) {
      function.erase();
      return {known, knownNumber, arguments};
    }
  }
  kernels.emplace(hash, std::pair(function, number));
  return {function, number, arguments};
}
