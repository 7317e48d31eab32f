//===- BufferBounds.cpp - How large a buffer may be -----------------------===//

#include "dtensor/Analysis/BufferBounds.h"

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Analysis/DataFlow/IntegerRangeAnalysis.h"
#include "mlir/Analysis/DataFlow/Utils.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

#include <limits>

using namespace mlir;
using namespace mlir::dtensor;

/// Larger than any address space, and small enough that sums cannot overflow.
static constexpr int64_t maxBufferBytes = int64_t{1} << 47;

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

/// Bounds the result of `op` by interval arithmetic in which the ends of the
/// intervals are expressions of the sizes.
std::optional<BufferBounds::Bounds>
BufferBounds::boundArithmetic(Operation *op) {
  using namespace arith;
  // The solver would find this too, but only after visiting the whole function.
  if (auto coordinate = dyn_cast_if_present<collective::CoordinateOp>(op)) {
    Bounds bounds;
    coordinate.inferResultRanges(
        {}, [&](Value, const ConstantIntRanges &range) {
          bounds = {shapes.constant(range.smin().getSExtValue()),
                    shapes.constant(range.smax().getSExtValue())};
        });
    return bounds;
  }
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
  if (AffineExpr size = shapes.lift(index); Shapes::dependsOnlyOnSizes(size))
    return {size, size};
  if (auto found = known.find(index); found != known.end())
    return found->second;
  std::optional<Bounds> bounds = boundArithmetic(index.getDefiningOp());
  return known[index] = bounds ? *bounds : boundByConstants(index);
}

/// If `shard` is an argument of `function`, returns the size along `dim` of the
/// largest shard of its tensor. Otherwise returns null.
static AffineExpr getLargestShard(func::FuncOp function, Value shard,
                                  int64_t dim) {
  auto argument = dyn_cast<BlockArgument>(shard);
  if (!argument || argument.getOwner() != &function.front())
    return nullptr;
  unsigned index = argument.getArgNumber();
  auto global = function.getArgAttrOfType<TypeAttr>(index, attr_names::global);
  if (!global)
    return nullptr;
  auto type = cast<ShapedType>(global.getValue());
  auto shape =
      function.getArgAttrOfType<AffineMapAttr>(index, attr_names::shape);
  if (!shape && type.isDynamicDim(dim))
    return nullptr;
  AffineExpr size = shape ? shape.getValue().getResult(dim)
                          : getAffineConstantExpr(type.getDimSize(dim),
                                                  function.getContext());
  // This is `maxExtent`, for an expression.
  DimSplit split = getLayout(type).dims[dim];
  int64_t block = split.outer * split.unit;
  int64_t shards =
      groupSize(getLayoutAttr(type).getMesh().getShape(), split.axes);
  return size.floorDiv(block).ceilDiv(shards) * block;
}

AffineExpr BufferBounds::getMaxSize(Value shaped, int64_t dim) {
  // A size is a sum or a product of its unknowns, so it grows with each.
  AffineExpr size = shapes.getSize(shaped, dim);
  DenseMap<AffineExpr, AffineExpr> highs;
  WalkResult walked = size.walk([&](AffineExpr part) {
    auto identifier = dyn_cast<AffineDimExpr>(part);
    if (!identifier)
      return WalkResult::advance();
    Shapes::Unknown unknown = shapes.getUnknown(identifier);
    AffineExpr high =
        unknown.dim ? getLargestShard(function, unknown.value, *unknown.dim)
                    : bound(unknown.value).high;
    highs[part] = high;
    return high ? WalkResult::advance() : WalkResult::interrupt();
  });
  return walked.wasInterrupted() ? nullptr : size.replace(highs);
}

std::optional<int64_t> BufferBounds::getTypicalMaxSize(Value shaped,
                                                       int64_t dim) {
  AffineExpr size = getMaxSize(shaped, dim);
  int64_t typical =
      size ? shapes.evaluate(size, Sizes::Sample::Typical) : maxBufferBytes;
  // A bound that is made from the stand-in for "no bound" is still huge.
  if (typical >= std::numeric_limits<int32_t>::max() &&
      !Shapes::dependsOnlyOnSizes(shapes.getSize(shaped, dim)))
    return std::nullopt;
  return std::max<int64_t>(typical, 0);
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
  else if (auto reshaped = buffer.getDefiningOp<memref::ReinterpretCastOp>())
    dynamicSizes = reshaped.getSizes();

  // The constant `scale` is multiplied in last, because affine expressions keep
  // their constant on the right.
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

FailureOr<int64_t>
BufferBounds::getTypicalBytes(collective::StartOpInterface start) {
  FailureOr<AffineExpr> received = getMaxBytes(start.getOutput());
  if (failed(received))
    return failure();
  int64_t blocks =
      isa<collective::ReduceScatterOp>(*start) ? getGroupSize(start) : 1;
  return shapes.evaluate(*received * blocks, Sizes::Sample::Typical);
}
