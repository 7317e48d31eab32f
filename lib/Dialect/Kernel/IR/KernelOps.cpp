//===- KernelOps.cpp - Work that one kernel does --------------------------===//

#include "dtensor/Dialect/Kernel/IR/Kernel.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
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

static LogicalResult verifyOutput(linalg::GenericOp sweep, OpOperand &output,
                                  unsigned rank) {
  AffineMap map = sweep.getMatchingIndexingMap(&output);
  llvm::SmallBitVector unused = getUnusedDimsBitVector(map);
  bool isReduced = unused.any();
  if (!map.dropZeroResults().isProjectedPermutation() ||
      (isReduced && (unused.find_first() != static_cast<int>(rank) ||
                     unused.count() != map.getNumDims() - rank)))
    return sweep.emitOpError("must write one element for each row or each "
                             "column, not ")
           << AffineMapAttr::get(map);
  if (isReduced && !findCombiner(sweep.getMatchingBlockArgument(&output),
                                 sweep.getMatchingYieldValue(&output)->get()))
    return sweep.emitOpError("must reduce its columns by an associative op");
  return success();
}

/// A buffer with one element for each row is kept in a register, not loaded, so
/// it must be written before it is read.
static LogicalResult verifyWrittenFirst(RowsOp op) {
  DenseSet<Value> read, written;
  for (auto sweep : op.getBody()->getOps<linalg::GenericOp>()) {
    for (OpOperand &operand : sweep->getOpOperands())
      if (sweep.payloadUsesValueFromOperand(&operand))
        read.insert(operand.get());
    for (OpOperand &output : sweep.getDpsInitsMutable()) {
      AffineMap map = sweep.getMatchingIndexingMap(&output);
      bool hasColumns = llvm::any_of(
          llvm::seq<unsigned>(op.getRank(), map.getNumDims()),
          [&](unsigned column) { return map.isFunctionOfDim(column); });
      if (written.insert(output.get()).second && !hasColumns &&
          read.contains(output.get()))
        return sweep.emitOpError("is the first to write operand ")
               << output.getOperandNumber() << ", which has been read by then";
    }
  }
  return success();
}

LogicalResult RowsOp::verifyRegions() {
  SmallVector<int64_t> shape;
  DenseMap<Value, ArrayRef<AffineExpr>> written;
  for (Operation &op : *getBody()) {
    auto sweep = dyn_cast<linalg::GenericOp>(op);
    if (!sweep || !sweep.hasPureBufferSemantics())
      return op.emitOpError("cannot be a sweep: only generics on buffers can");
    if (sweep.getNumLoops() < getRank())
      return op.emitOpError("has fewer loops than the rows' ") << getRank();
    if (sweep.getNumLoops() > shape.size())
      shape = sweep.getStaticLoopRanges();
    for (OpOperand &output : sweep.getDpsInitsMutable()) {
      if (failed(verifyOutput(sweep, output, getRank())))
        return failure();
      written[output.get()] =
          sweep.getMatchingIndexingMap(&output).getResults();
    }
  }
  if (shape.size() <= getRank())
    return emitOpError("needs a sweep that has columns");

  for (auto sweep : getBody()->getOps<linalg::GenericOp>()) {
    size_t numLoops =
        sweep.getNumLoops() > getRank() ? shape.size() : getRank();
    if (failed(verifyCompatibleShape(sweep.getStaticLoopRanges(),
                                     ArrayRef(shape).take_front(numLoops))))
      return sweep.emitOpError("has other rows or columns than the rest");
    for (OpOperand &operand : sweep->getOpOperands())
      if (auto it = written.find(operand.get());
          it != written.end() &&
          it->second != sweep.getMatchingIndexingMap(&operand).getResults())
        return sweep.emitOpError("indexes operand ")
               << operand.getOperandNumber() << " otherwise than it is written";
  }
  return verifyWrittenFirst(*this);
}

LogicalResult ProductsOp::verifyRegions() {
  DenseSet<Value> read, written;
  for (Operation &op : *getBody()) {
    auto step = dyn_cast<linalg::GenericOp>(op);
    if (!step || !step.hasPureBufferSemantics() || step.getNumDpsInits() != 1)
      return op.emitOpError(
          "cannot be in a group of matmuls: only generics that "
          "write one buffer can");
    Value output = step.getOutputs().front();
    read.insert_range(step.getInputs());
    if (read.contains(output) || written.contains(output) ||
        llvm::any_of(step.getInputs(),
                     [&](Value input) { return written.contains(input); }))
      return op.emitOpError("depends on an earlier matmul of its group");
    if (step.getNumReductionLoops() > 0)
      written.insert(output);
  }
  return success();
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
  if (failed(verifyCompatibleShape(rows, output.getShape())) ||
      updates.getElementType() != output.getElementType())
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
