//===- Symbols.cpp - The symbols of a program's module --------------------===//

#include "Program/Symbols.h"

#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/IR/Iterators.h"

using namespace mlir;
using namespace mlir::dtensor;

FailureOr<OutlinedProgram> OutlinedProgram::find(ModuleOp module) {
  auto manifests = module.getOps<program::ManifestOp>();
  auto function = module.lookupSymbol<func::FuncOp>(entryPointName);
  if (!llvm::hasSingleElement(manifests) || !function ||
      !function.getBody().hasOneBlock() || function.getNumArguments() != 0 ||
      function.getNumResults() != 0)
    return emitError(module.getLoc(),
                     "this is not an outlined program; run "
                     "--dtensor-outline-cpu or --dtensor-outline-gpu first");
  if (failed(verifyLimits(function)))
    return failure();
  return OutlinedProgram{function, *manifests.begin()};
}

void dtensor::eraseTriviallyDeadOps(Region &body) {
  body.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (isOpTriviallyDead(op))
      op->erase();
  });
}

void dtensor::exportBytes(Operation *position, StringRef name,
                          StringRef bytes) {
  OpBuilder builder(position);
  LLVM::GlobalOp::create(
      builder, position->getLoc(),
      LLVM::LLVMArrayType::get(builder.getI8Type(), bytes.size()),
      /*isConstant=*/true, LLVM::Linkage::External, name,
      builder.getStringAttr(bytes), DTENSOR_WORKSPACE_ALIGNMENT);
}
