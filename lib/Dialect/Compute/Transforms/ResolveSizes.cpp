//===- ResolveSizes.cpp - Sizes as arithmetic on coordinates --------------===//

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/Transforms/PieceBuilder.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_RESOLVESIZESPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {

/// Follows sizes forward through a function, in one sweep.
class SizeResolver {
public:
  explicit SizeResolver(func::FuncOp function)
      : function(function), builder(function.getLoc(), function.getBody()) {}

  LogicalResult run();

private:
  /// `size(value, dim)` is null where the size is unknown.
  Value size(Value shaped, int64_t dim);
  Value derive(OpResult result, int64_t dim);
  Value materialize(OpFoldResult size) {
    return getValueOrCreateConstantIndexOp(builder, builder.getLoc(), size);
  }
  template <typename OpT>
  Value combine(Value lhs, Value rhs) {
    return lhs && rhs ? builder.createOrFold<OpT>(lhs, rhs) : nullptr;
  }
  LogicalResult resolve(ShapedDimOpInterface query);

  func::FuncOp function;
  ImplicitLocOpBuilder builder;
  DenseMap<std::pair<Value, int64_t>, Value> dynamicSizes;
};

struct ResolveSizes : dtensor::impl::ResolveSizesPassBase<ResolveSizes> {
  void runOnOperation() override {
    if (failed(resolveSizes(getOperation())))
      signalPassFailure();
  }
};

} // namespace

Value SizeResolver::size(Value shaped, int64_t dim) {
  auto type = cast<ShapedType>(shaped.getType());
  if (!type.hasRank() || dim < 0 || dim >= type.getRank())
    return nullptr;
  if (type.isDynamicDim(dim))
    return dynamicSizes.lookup({shaped, dim});
  return materialize(builder.getIndexAttr(type.getDimSize(dim)));
}

/// The size of the dynamic dimension `dim` of `result`.
Value SizeResolver::derive(OpResult result, int64_t dim) {
  auto type = cast<ShapedType>(result.getType());
  unsigned position = type.getDynamicDimIndex(dim);
  return TypeSwitch<Operation *, Value>(result.getOwner())
      .Case<tensor::EmptyOp, tensor::SplatOp, memref::AllocOp>(
          [&](auto op) { return op.getDynamicSizes()[position]; })
      .Case([&](tensor::GenerateOp op) {
        return op.getDynamicExtents()[position];
      })
      .Case<tensor::ExtractSliceOp, memref::SubViewOp, memref::ViewOp>(
          [&](auto op) { return op.getSizes()[position]; })
      .Case<tensor::CastOp, memref::CastOp>(
          [&](auto op) { return size(op.getSource(), dim); })
      .Case<tensor::ExpandShapeOp, memref::ExpandShapeOp>([&](auto op) {
        return materialize(getMixedValues(op.getStaticOutputShape(),
                                          op.getOutputShape(), builder)[dim]);
      })
      .Case<tensor::CollapseShapeOp, memref::CollapseShapeOp>([&](auto op) {
        Value product = materialize(builder.getIndexAttr(1));
        ReassociationIndices group = op.getReassociationIndices()[dim];
        for (int64_t factor : group)
          product = combine<arith::MulIOp>(product, size(op.getSrc(), factor));
        return product;
      })
      .Case([&](tensor::ConcatOp op) {
        Value sum = size(op.getInputs().front(), dim);
        if (op.getDim() == static_cast<uint64_t>(dim))
          for (Value input : op.getInputs().drop_front())
            sum = combine<arith::AddIOp>(sum, size(input, dim));
        return sum;
      })
      .Case([&](tensor::PadOp op) {
        Value low = materialize(op.getMixedLowPad()[dim]);
        Value high = materialize(op.getMixedHighPad()[dim]);
        return combine<arith::AddIOp>(size(op.getSource(), dim),
                                      combine<arith::AddIOp>(low, high));
      })
      .Case([&](collective::WaitOp op) {
        // A collective only adds or removes a leading dimension.
        TypedValue<ShapedType> input = op.getStart().getInput();
        return size(input, dim + input.getType().getRank() - type.getRank());
      })
      .Case([&](DestinationStyleOpInterface op) {
        return size(op.getTiedOpOperand(result)->get(), dim);
      })
      .Default([&](Operation *op) -> Value {
        if (!op->hasTrait<OpTrait::Elementwise>())
          return nullptr;
        return size(op->getOperands().back(), dim);
      });
}

LogicalResult SizeResolver::resolve(ShapedDimOpInterface query) {
  std::optional<int64_t> dim = getConstantIntValue(query.getDimension());
  Value resolved = dim ? size(query.getShapedValue(), *dim) : nullptr;
  if (!resolved)
    return query.emitError("cannot compute this size of ")
           << query.getShapedValue().getType()
           << " from the mesh and the arguments' 'dtensor.global'";
  query->getResult(0).replaceAllUsesWith(resolved);
  query.erase();
  return success();
}

LogicalResult SizeResolver::run() {
  for (BlockArgument argument : function.getArguments()) {
    auto global = function.getArgAttrOfType<TypeAttr>(argument.getArgNumber(),
                                                      attr_names::global);
    if (!global)
      continue;
    auto placed = cast<RankedTensorType>(global.getValue());
    PieceBuilder pieces(builder, argument.getLoc(),
                        getLayoutAttr(placed).getMesh());
    for (auto [dim, extent] : llvm::enumerate(pieces.shape(placed)))
      dynamicSizes[{argument, dim}] = materialize(extent);
  }

  WalkResult walked = function.walk([&](Operation *op) {
    builder.setInsertionPoint(op);
    builder.setLoc(op->getLoc());
    if (auto query = dyn_cast<ShapedDimOpInterface>(op))
      return WalkResult(resolve(query));
    for (OpResult result : op->getResults()) {
      auto type = dyn_cast<ShapedType>(result.getType());
      if (!type || !type.hasRank())
        continue;
      for (int64_t dim : llvm::seq(type.getRank()))
        if (type.isDynamicDim(dim))
          dynamicSizes.try_emplace({result, dim}, derive(result, dim));
    }
    return WalkResult::advance();
  });
  eraseDeadOps(function);
  return failure(walked.wasInterrupted());
}

LogicalResult dtensor::resolveSizes(func::FuncOp function) {
  if (failed(verifyStraightLine(function)))
    return failure();
  return SizeResolver(function).run();
}
