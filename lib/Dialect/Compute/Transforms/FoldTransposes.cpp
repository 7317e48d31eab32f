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

/// If `op` only permutes its first operand, the map from the dimensions of its
/// result to that operand's; or null.
static AffineMap matchTranspose(Operation *op) {
  auto transpose = dyn_cast_or_null<linalg::LinalgOp>(op);
  if (!transpose || !transpose.hasPureTensorSemantics() ||
      !transpose.isSingleInputOutput() ||
      !llvm::hasSingleElement(*transpose.getBlock()) ||
      transpose.getBlock()->getTerminator()->getOperand(0) !=
          transpose.getBlock()->getArgument(0) ||
      !isa<TensorType>(op->getOperand(0).getType()))
    return {};
  SmallVector<AffineMap> maps = transpose.getIndexingMapsArray();
  if (maps[0].isEmpty() || !maps[0].isPermutation() || !maps[1].isPermutation())
    return {};
  return maps[0].compose(inversePermutation(maps[1]));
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
    SmallVector<DestinationStyleOpInterface> ops;
    for (auto op : function.getOps<DestinationStyleOpInterface>())
      if (compute::isLibraryOp(op) && op.hasPureTensorSemantics())
        ops.push_back(op);
    // Inputs go first, since that takes users away from the ops' transposes.
    for (DestinationStyleOpInterface op : ops)
      for (OpOperand *input : op.getDpsInputOperands())
        while (foldIntoInput(*input))
          ;
    eraseDeadOps(function);
    for (auto op : function.getOps<DestinationStyleOpInterface>())
      if (compute::isLibraryOp(op) && op.hasPureTensorSemantics())
        for (OpOperand &init : op.getDpsInitsMutable())
          while (foldIntoOutput(init, op.getTiedOpResult(&init)))
            ;
  }
};
} // namespace
