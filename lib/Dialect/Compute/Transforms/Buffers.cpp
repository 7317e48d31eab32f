//===- Buffers.cpp - The sizes and origins of buffers ---------------------===//

#include "dtensor/Dialect/Compute/Transforms/Buffers.h"

#include "dtensor/Dialect/DTensor/Transforms/Shapes.h"
#include "mlir/Analysis/DataFlow/IntegerRangeAnalysis.h"
#include "mlir/Analysis/DataFlow/Utils.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/Utils/MemRefUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

/// More than any address space holds, and small enough that sums cannot wrap.
static constexpr int64_t maxBufferBytes = int64_t{1} << 47;

LogicalResult dtensor::verifyStraightLine(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitError("cannot compile '")
           << function.getName() << "': its body must be one block";
  auto isGlobalOp = [](Operation &op) {
    return isa_and_present<DTensorDialect>(op.getDialect()) ||
           llvm::any_of(op.getOperandTypes(), getLayoutAttr) ||
           llvm::any_of(op.getResultTypes(), getLayoutAttr);
  };
  auto asksForLayouts = [](ArrayAttr side) {
    return side && llvm::any_of(side.getAsRange<DictionaryAttr>(),
                                [](DictionaryAttr attrs) {
                                  return attrs.contains(attr_names::layout);
                                });
  };
  if (llvm::any_of(function.front(), isGlobalOp) ||
      llvm::any_of(function.getArgumentTypes(), getLayoutAttr) ||
      asksForLayouts(function.getArgAttrsAttr()) ||
      asksForLayouts(function.getResAttrsAttr()))
    return function.emitError("'")
           << function.getName()
           << "' is not partitioned; run --dtensor-spmd first";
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

Value dtensor::getWholeSource(Value buffer) {
  while (isa_and_nonnull<memref::CastOp, memref::CollapseShapeOp,
                         memref::ExpandShapeOp>(buffer.getDefiningOp()))
    buffer = buffer.getDefiningOp()->getOperand(0);
  return buffer;
}

memref::AllocOp dtensor::getWholeAllocation(Value buffer) {
  return getWholeSource(buffer).getDefiningOp<memref::AllocOp>();
}

DenseMap<Value, Lifetime> dtensor::findLifetimes(func::FuncOp function) {
  DenseMap<Value, Lifetime> lifetimes;
  DenseMap<Value, Value> owners;
  auto addOwner = [&](Value buffer) {
    owners[buffer] = buffer;
    lifetimes.try_emplace(buffer);
  };
  for (Value argument : function.getArguments())
    if (isa<MemRefType>(argument.getType()))
      addOwner(argument);
  for (Operation &op : function.front()) {
    if (auto alloc = dyn_cast<memref::AllocOp>(op)) {
      addOwner(alloc);
    } else if (auto view = dyn_cast<ViewLikeOpInterface>(op)) {
      if (Value owner = owners.lookup(view.getViewSource()))
        owners[view.getViewDest()] = owner;
    } else {
      op.walk([&](Operation *nested) {
        for (Value operand : nested->getOperands()) {
          if (Value owner = owners.lookup(operand)) {
            Lifetime &lifetime = lifetimes[owner];
            lifetime = {lifetime.first ? lifetime.first : &op, &op};
          }
        }
      });
    }
  }
  return lifetimes;
}

BufferBounds::Bounds BufferBounds::boundByConstants(Value index) {
  if (!solver) {
    solver = std::make_unique<DataFlowSolver>(
        DataFlowConfig().setInterprocedural(false));
    dataflow::loadBaselineAnalyses(*solver);
    solver->load<dataflow::IntegerRangeAnalysis>();
    if (failed(solver->initializeAndRun(function)))
      solver->eraseAllStates();
  }
  int64_t low = -maxBufferBytes, high = maxBufferBytes;
  const auto *state =
      solver->lookupState<dataflow::IntegerValueRangeLattice>(index);
  if (state && !state->getValue().isUninitialized()) {
    const ConstantIntRanges &range = state->getValue().getValue();
    low = std::max(low, range.smin().getSExtValue());
    high = std::min(high, range.smax().getSExtValue());
  }
  return {shapes.constant(low), shapes.constant(high)};
}

/// Interval arithmetic, with expressions for the ends.
std::optional<BufferBounds::Bounds>
BufferBounds::boundArithmetic(Operation *op) {
  using namespace arith;
  if (!isa_and_present<AddIOp, SubIOp, MulIOp, MinSIOp, MaxSIOp, DivUIOp,
                       DivSIOp>(op))
    return std::nullopt;
  Bounds a = bound(op->getOperand(0)), b = bound(op->getOperand(1));
  if (isa<AddIOp>(op))
    return Bounds{a.low + b.low, a.high + b.high};
  if (isa<SubIOp>(op))
    return Bounds{a.low - b.high, a.high - b.low};
  if (isa<MinSIOp>(op))
    return Bounds{shapes.min(a.low, b.low), shapes.min(a.high, b.high)};
  if (isa<MaxSIOp>(op))
    return Bounds{shapes.max(a.low, b.low), shapes.max(a.high, b.high)};
  if (!isa<MulIOp>(op)) {
    if (!shapes.isNonNegative(b.low - 1) ||
        (isa<DivSIOp>(op) && !shapes.isNonNegative(a.low)))
      return std::nullopt;
    return Bounds{a.low.floorDiv(b.high), a.high.floorDiv(b.low)};
  }
  if (shapes.isNonNegative(a.low) && shapes.isNonNegative(b.low))
    return Bounds{a.low * b.low, a.high * b.high};
  Bounds product = {a.low * b.low, a.low * b.low};
  for (AffineExpr corner : {a.low * b.high, a.high * b.low, a.high * b.high})
    product = {shapes.min(product.low, corner),
               shapes.max(product.high, corner)};
  return product;
}

BufferBounds::Bounds BufferBounds::bound(Value index) {
  if (AffineExpr size = shapes.lift(index); Shapes::isExplained(size))
    return {size, size};
  if (auto found = known.find(index); found != known.end())
    return found->second;
  std::optional<Bounds> bounds = boundArithmetic(index.getDefiningOp());
  return known[index] = bounds ? *bounds : boundByConstants(index);
}

FailureOr<AffineExpr> BufferBounds::getMaxBytes(Value buffer) {
  auto type = cast<MemRefType>(buffer.getType());
  if (!type.getElementType().isIntOrIndexOrFloat())
    return emitError(buffer.getLoc(), "cannot compile elements of type ")
           << type.getElementType();
  ValueRange dynamicSizes;
  if (auto alloc = buffer.getDefiningOp<memref::AllocOp>())
    dynamicSizes = alloc.getDynamicSizes();
  else if (auto view = buffer.getDefiningOp<memref::ViewOp>())
    dynamicSizes = view.getSizes();

  // The constant comes last, where affine expressions keep theirs.
  AffineExpr bytes = shapes.constant(1);
  uint64_t scale = getElementBytes(type.getElementType());
  for (int64_t size : type.getShape())
    if (ShapedType::isStatic(size))
      scale = llvm::SaturatingMultiply<uint64_t>(scale, size);
  if (std::ssize(dynamicSizes) !=
      static_cast<int64_t>(type.getNumDynamicDims()))
    bytes = shapes.constant(maxBufferBytes);
  for (Value size : dynamicSizes)
    bytes = bytes * shapes.max(bound(size).high, shapes.constant(0));
  bytes =
      bytes * static_cast<int64_t>(std::min<uint64_t>(scale, maxBufferBytes));
  if (shapes.evaluate(bytes, Sizes::Sample::Lowest) < maxBufferBytes)
    return bytes;
  return emitError(buffer.getLoc(), "cannot plan memory for ")
         << type << ": "
         << (type.hasStaticShape()
                 ? "it is larger than an address space"
                 : "its size has no bound that follows from the mesh");
}
