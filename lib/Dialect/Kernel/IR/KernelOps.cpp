//===- KernelOps.cpp - Work that one kernel does --------------------------===//

#include "dtensor/Dialect/Kernel/IR/Kernel.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::kernel;

#include "dtensor/Dialect/Kernel/IR/KernelDialect.cpp.inc"
#include "dtensor/Dialect/Kernel/IR/KernelEnums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "dtensor/Dialect/Kernel/IR/KernelAttrs.cpp.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Kernel/IR/KernelOps.cpp.inc"

void KernelDialect::initialize() {
  addAttributes<StrategyAttr>();
  addOperations<
#define GET_OP_LIST
#include "dtensor/Dialect/Kernel/IR/KernelOps.cpp.inc"
      >();
}

LogicalResult StrategyAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   StrategyKind, int64_t threads,
                                   int64_t lanes) {
  auto isUnsetOrFits = [](int64_t count, int64_t low, int64_t high) {
    return count == 0 ||
           (count >= low && count <= high && llvm::isPowerOf2_64(count));
  };
  if (!isUnsetOrFits(threads, 32, 1024))
    return emitError() << "threads must be a power of two from 32 to 1024";
  if (!isUnsetOrFits(lanes, 1, 8))
    return emitError() << "lanes must be 1, 2, 4 or 8";
  return success();
}

Operation *kernel::findCombiner(BlockArgument accumulator, Value yielded) {
  Operation *op = yielded.getDefiningOp();
  bool isCombiner = op && op->getBlock() == accumulator.getOwner() &&
                    op->hasOneUse() && accumulator.hasOneUse() &&
                    llvm::is_contained(op->getOperands(), accumulator) &&
                    !yielded.getType().isIndex() &&
                    arith::getNeutralElement(op);
  return isCombiner ? op : nullptr;
}

LogicalResult SortedScatterOp::verify() {
  MemRefType updates = getUpdates().getType(), output = getOutput().getType();
  MemRefType targets = getTargets().getType();
  if (getDim() >= updates.getShape().size())
    return emitOpError("works along dimension ")
           << getDimAttr().getInt() << ", which " << updates
           << " does not have";
  SmallVector<int64_t> rows(updates.getShape()), sorted(updates.getShape());
  rows[getDim()] = ShapedType::kDynamic;
  bool rounds = getAccumulate() && updates.getElementType().isF32() &&
                isa<Float16Type, BFloat16Type>(output.getElementType());
  if (failed(verifyCompatibleShape(rows, output.getShape())) ||
      (updates.getElementType() != output.getElementType() && !rounds))
    return emitOpError("cannot scatter ") << updates << " into " << output;
  for (auto [dim, size] : llvm::enumerate(targets.getShape()))
    if (size == 1 && dim != getDim() && dim < sorted.size())
      sorted[dim] = 1;
  if (failed(verifyCompatibleShape(sorted, targets.getShape())) ||
      targets.getShape() != getOrder().getType().getShape())
    return emitOpError("needs targets and an order that broadcast to ")
           << updates;
  return success();
}
