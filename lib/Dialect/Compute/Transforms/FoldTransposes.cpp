//===- FoldTransposes.cpp - Strides in place of copies --------------------===//

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FOLDTRANSPOSESPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// If `op` only copies elements of its first operand, the map from the
/// dimensions of its result to that operand's; or null.
static AffineMap matchCopy(Operation *op) {
  auto copy = dyn_cast_or_null<linalg::LinalgOp>(op);
  if (!copy || !copy.hasPureTensorSemantics() || !copy.isSingleInputOutput() ||
      !llvm::hasSingleElement(*copy.getBlock()) ||
      copy.getBlock()->getTerminator()->getOperand(0) !=
          copy.getBlock()->getArgument(0) ||
      !isa<TensorType>(op->getOperand(0).getType()))
    return {};
  SmallVector<AffineMap> maps = copy.getIndexingMapsArray();
  if (maps[1].isEmpty() || !maps[1].isPermutation())
    return {};
  return maps[0].compose(inversePermutation(maps[1]));
}

static AffineMap matchTranspose(Operation *op) {
  AffineMap map = matchCopy(op);
  return map && map.isPermutation() ? map : AffineMap();
}

static const ReassociationIndices mergedHeads[] = {{0}, {1, 2}, {3}, {4}};

/// If `heads` has each head of another tensor several times in a row, the copy
/// that repeats them along a dimension of their own; or null.
static Operation *matchRepeatedHeads(Value heads) {
  auto merge = heads.getDefiningOp<tensor::CollapseShapeOp>();
  if (!merge || !llvm::equal(merge.getReassociationIndices(), mergedHeads))
    return nullptr;
  Operation *copy = merge.getSrc().getDefiningOp();
  MLIRContext *context = heads.getContext();
  AffineMap repeats = AffineMap::getMultiDimIdentityMap(5, context)
                          .replace(getAffineDimExpr(2, context),
                                   getAffineConstantExpr(0, context), 5, 0);
  return matchCopy(copy) == repeats &&
                 cast<ShapedType>(copy->getOperandTypes()[0]).getDimSize(2) == 1
             ? copy
             : nullptr;
}

/// Models repeat shared key heads for kernels that cannot group them.
static void shareRepeatedHeads(compute::AttentionOp op) {
  Operation *keys = matchRepeatedHeads(op->getOperand(1));
  Operation *values = matchRepeatedHeads(op->getOperand(2));
  auto agreeIn = [&](unsigned dim) {
    auto size = [&](Operation *copy) {
      return cast<ShapedType>(copy->getResultTypes()[0]).getDimSize(dim);
    };
    return size(keys) > 0 && size(keys) == size(values);
  };
  if (op.getStorageMaps() || !keys || !values || !(agreeIn(1) || agreeIn(2)))
    return;
  OpBuilder builder(op);
  for (auto [index, copy] : {std::pair(1, keys), std::pair(2, values)})
    op->setOperand(
        index, builder.createOrFold<tensor::CollapseShapeOp>(
                   op.getLoc(), copy->getOperand(0), ArrayRef(mergedHeads)));
}

/// Makes `input` the source of the transpose that defines it, if one does.
static bool foldIntoInput(OpOperand &input) {
  Operation *transpose = input.get().getDefiningOp();
  AffineMap toSource = matchTranspose(transpose);
  if (!toSource)
    return false;
  AffineMap storage = toSource.compose(compute::getStorageMap(input));
  if (!compute::canBeStoredAs(input, storage))
    return false;
  input.set(transpose->getOperand(0));
  compute::setStorageMap(input, storage);
  return true;
}

/// Has the op write `init` in the order of its result's only user.
static bool foldIntoOutput(OpOperand &init, OpResult result) {
  if (!result.hasOneUse() || result.use_begin()->getOperandNumber() != 0)
    return false;
  Operation *transpose = *result.user_begin();
  AffineMap toSource = matchTranspose(transpose);
  if (!toSource)
    return false;
  AffineMap toResult = inversePermutation(toSource);
  AffineMap storage = toResult.compose(compute::getStorageMap(init));
  auto type = cast<RankedTensorType>(result.getType());
  Type transposed = type.clone(applyPermutationMap(toResult, type.getShape()));
  if (!compute::canBeStoredAs(init, storage) ||
      transposed != transpose->getResult(0).getType())
    return false;

  OpBuilder builder(init.getOwner());
  SmallVector<OpFoldResult> sizes = applyPermutationMap<OpFoldResult>(
      toResult, tensor::getMixedSizes(builder, result.getLoc(), init.get()));
  init.set(tensor::EmptyOp::create(builder, result.getLoc(), sizes,
                                   type.getElementType()));
  compute::setStorageMap(init, storage);
  result.setType(transposed);
  transpose->getResult(0).replaceAllUsesWith(result);
  transpose->erase();
  return true;
}

namespace {
struct FoldTransposes : dtensor::impl::FoldTransposesPassBase<FoldTransposes> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    llvm::for_each(function.getOps<compute::AttentionOp>(), shareRepeatedHeads);
    auto findOps = [&] {
      return llvm::filter_to_vector(
          function.getOps<DestinationStyleOpInterface>(), [](auto op) {
            return compute::isLibraryOp(op) && op.hasPureTensorSemantics();
          });
    };
    // Inputs go first, since that takes users away from the ops' transposes.
    for (DestinationStyleOpInterface op : findOps())
      for (OpOperand *input : op.getDpsInputOperands())
        while (foldIntoInput(*input))
          ;
    eraseDeadOps(function);
    for (DestinationStyleOpInterface op : findOps())
      for (OpOperand &init : op.getDpsInitsMutable())
        while (foldIntoOutput(init, op.getTiedOpResult(&init)))
          ;
  }
};
} // namespace
