//===- Buffers.cpp - The sizes and origins of buffers ---------------------===//

#include "dtensor/Dialect/Compute/Transforms/Buffers.h"

#include "mlir/Analysis/DataFlow/IntegerRangeAnalysis.h"
#include "mlir/Analysis/DataFlow/Utils.h"
#include "mlir/Dialect/MemRef/Utils/MemRefUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

/// More than any address space holds, and small enough that sums cannot wrap.
static constexpr uint64_t maxBufferBytes = uint64_t{1} << 47;

LogicalResult dtensor::verifyStraightLine(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitError("cannot compile '")
           << function.getName() << "': its body must be one block";
  WalkResult result = function.walk([&](Operation *op) -> WalkResult {
    if (op == function || op->getParentOp() == function ||
        llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>))
      return WalkResult::advance();
    return op->emitError("cannot compile '")
           << op->getName() << "' inside '" << op->getParentOp()->getName()
           << "': only scalars may be computed in a nested region";
  });
  return failure(result.wasInterrupted());
}

void dtensor::eraseDeadOps(func::FuncOp function) {
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (isOpTriviallyDead(&op))
      op.erase();
}

int64_t dtensor::getElementBytes(Type elementType) {
  if (elementType.isIndex())
    return sizeof(int64_t);
  return llvm::divideCeilSigned(elementType.getIntOrFloatBitWidth(), 8);
}

bool dtensor::isDense(MemRefType type) {
  return type.getLayout().isIdentity() ||
         memref::isStaticShapeAndContiguousRowMajor(type);
}

Value dtensor::allocateLike(OpBuilder &builder, Location loc, Value buffer) {
  return memref::AllocOp::create(
      builder, loc, memref::getMixedSizes(builder, loc, buffer),
      cast<MemRefType>(buffer.getType()).getElementType());
}

Value dtensor::copyToDense(OpBuilder &builder, Location loc, Value buffer) {
  Value copy = allocateLike(builder, loc, buffer);
  memref::CopyOp::create(builder, loc, buffer, copy);
  MemRefType type =
      MemRefType::Builder(cast<MemRefType>(buffer.getType())).setLayout({});
  return builder.createOrFold<memref::CastOp>(loc, type, copy);
}

memref::AllocOp dtensor::getWholeAllocation(Value buffer) {
  Operation *op = buffer.getDefiningOp();
  while (isa_and_nonnull<memref::CastOp, memref::CollapseShapeOp,
                         memref::ExpandShapeOp>(op))
    op = op->getOperand(0).getDefiningOp();
  return dyn_cast_or_null<memref::AllocOp>(op);
}

std::optional<int64_t> BufferBounds::getUpperBound(Value size) {
  if (!solver) {
    solver = std::make_unique<DataFlowSolver>(
        DataFlowConfig().setInterprocedural(false));
    dataflow::loadBaselineAnalyses(*solver);
    solver->load<dataflow::IntegerRangeAnalysis>();
    if (failed(solver->initializeAndRun(function)))
      return std::nullopt;
  }
  const auto *range =
      solver->lookupState<dataflow::IntegerValueRangeLattice>(size);
  if (!range || range->getValue().isUninitialized())
    return std::nullopt;
  return std::max<int64_t>(0,
                           range->getValue().getValue().smax().getSExtValue());
}

FailureOr<int64_t> BufferBounds::getMaxBytes(Value buffer) {
  auto type = cast<MemRefType>(buffer.getType());
  if (!type.getElementType().isIntOrIndexOrFloat())
    return emitError(buffer.getLoc(), "cannot compile elements of type ")
           << type.getElementType();
  ValueRange dynamicSizes;
  if (auto alloc = buffer.getDefiningOp<memref::AllocOp>())
    dynamicSizes = alloc.getDynamicSizes();
  else if (auto view = buffer.getDefiningOp<memref::ViewOp>())
    dynamicSizes = view.getSizes();

  uint64_t bytes = getElementBytes(type.getElementType());
  for (int64_t size : type.getShape()) {
    if (ShapedType::isDynamic(size)) {
      size = maxBufferBytes;
      if (!dynamicSizes.empty()) {
        size = getUpperBound(dynamicSizes.front()).value_or(size);
        dynamicSizes = dynamicSizes.drop_front();
      }
    }
    bytes = llvm::SaturatingMultiply<uint64_t>(bytes, size);
  }
  if (bytes < maxBufferBytes)
    return static_cast<int64_t>(bytes);
  return emitError(buffer.getLoc(), "cannot plan memory for ")
         << type << ": "
         << (type.hasStaticShape()
                 ? "it is larger than an address space"
                 : "its size has no bound that follows from the mesh");
}
