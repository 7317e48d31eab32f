//===- SkinnyMatmul.cpp - The loops of a matmul that decodes --------------===//

#include "dtensor/Dialect/Kernel/Transforms/SkinnyMatmul.h"

#include "ViewIndices.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;
using compute::GroupedMatmulOp;
using linalg::GenericOp;

SmallVector<AffineMap> dtensor::getLoopMaps(Operation *op) {
  if (auto generic = dyn_cast<GenericOp>(op))
    return generic.getIndexingMapsArray();
  MLIRContext *context = op->getContext();
  AffineExpr row, column, term, group;
  bindDims(context, row, column, term, group);
  Indices described[] = {
      {row, term}, {group, term, column}, {group, group * 0}, {row, column}};
  return llvm::map_to_vector(op->getOpOperands(), [&](OpOperand &operand) {
    return compute::getStorageMap(operand).compose(
        AffineMap::get(SkinnyMatmul::groupLoop + 1, 0,
                       described[operand.getOperandNumber()], context));
  });
}

bool dtensor::hasPlainMaps(GenericOp op) {
  return op.hasPureTensorSemantics() &&
         llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
           return map.dropZeroResults().isProjectedPermutation();
         });
}

Value dtensor::getInitial(OpResult result) {
  auto fill = kernel::getDestination(result)->get().getDefiningOp<GenericOp>();
  return fill ? getFillValue(fill) : nullptr;
}

/// Completes `matmul`, whose op and extents are set, with input number `side`
/// as its activations.
static std::optional<SkinnyMatmul> sortLoops(SkinnyMatmul matmul,
                                             unsigned side) {
  Operation *op = matmul.op;
  if (getElementTypeOrSelf(op->getOperand(0)).getIntOrFloatBitWidth() != 16)
    return std::nullopt;
  SmallVector<AffineMap> maps = getLoopMaps(op);
  matmul.activations = &op->getOpOperand(side);
  matmul.weights = &op->getOpOperand(1 - side);
  matmul.result =
      op->getNumResults() ? op->getResult(0) : op->getOperands().back();
  matmul.weightsMap = maps[1 - side];
  matmul.resultMap = maps.back();
  ArrayRef<int64_t> extents = matmul.extents;
  for (unsigned input : {side, 1 - side}) {
    for (auto [dim, index] : llvm::enumerate(maps[input].getResults())) {
      auto indexed = dyn_cast<AffineDimExpr>(index);
      if (!indexed || extents[indexed.getPosition()] == 1)
        continue;
      unsigned loop = indexed.getPosition();
      bool isKept = matmul.resultMap.isFunctionOfDim(loop);
      if (isKept == maps[1 - input].isFunctionOfDim(loop) || extents[loop] == 0)
        return std::nullopt;
      if (input == side) {
        (isKept ? matmul.tokenLoops : matmul.depthLoops).push_back(loop);
        (isKept ? matmul.tokenDims : matmul.depthDims).push_back(dim);
      } else if (isKept) {
        matmul.columnLoops.push_back(loop);
      }
    }
  }
  size_t numLoops = matmul.tokenLoops.size() + matmul.depthLoops.size() +
                    matmul.columnLoops.size();
  if (matmul.depthLoops.empty() ||
      numLoops + llvm::count(extents, 1) != extents.size())
    return std::nullopt;
  return matmul;
}

std::optional<SkinnyMatmul> SkinnyMatmul::match(GenericOp op, unsigned side) {
  if (!isMatmul(op) || !hasPlainMaps(op))
    return std::nullopt;
  SkinnyMatmul matmul;
  matmul.op = op;
  matmul.extents = op.getStaticLoopRanges();
  return sortLoops(matmul, side);
}

std::optional<SkinnyMatmul> SkinnyMatmul::match(GroupedMatmulOp op) {
  OpOperand &bounds = op->getOpOperand(2);
  if (!compute::groupsRows(op) || !compute::getStorageMap(bounds).isIdentity())
    return std::nullopt;
  auto getSizes = [&](unsigned number) {
    OpOperand &operand = op->getOpOperand(number);
    return compute::toDescribedOrder(operand, getShape(operand.get()));
  };
  SkinnyMatmul matmul;
  matmul.op = op;
  matmul.bounds = &bounds;
  // Each sum takes the weights of only one group.
  matmul.extents = {getSizes(3)[0], getSizes(3)[1], getSizes(0)[1], 1};
  return sortLoops(matmul, 0);
}

static constexpr StringLiteral weightsFirstAttrName = "weights_first";
static constexpr StringLiteral constantWeightsAttrName = "constant_weights";

void SkinnyMatmul::mark(bool areWeightsConstant) const {
  auto unit = UnitAttr::get(op->getContext());
  if (weights->getOperandNumber() == 0)
    op->setAttr(weightsFirstAttrName, unit);
  if (areWeightsConstant)
    op->setAttr(constantWeightsAttrName, unit);
}

std::optional<SkinnyMatmul> SkinnyMatmul::matchMarked(Operation *op) {
  if (auto grouped = dyn_cast<GroupedMatmulOp>(op))
    return match(grouped);
  return match(cast<GenericOp>(op), op->hasAttr(weightsFirstAttrName) ? 1 : 0);
}

bool SkinnyMatmul::hasConstantWeights() const {
  return op->hasAttr(constantWeightsAttrName);
}

bool SkinnyMatmul::startsFromZero() const {
  if (bounds)
    return true;
  Value initial = getInitial(op->getResult(0));
  return initial && matchPattern(initial, m_AnyZeroFloat());
}

bool SkinnyMatmul::sharesActivationsWith(const SkinnyMatmul &other) const {
  auto getBounds = [](const SkinnyMatmul &matmul) {
    return matmul.bounds ? matmul.bounds->get() : Value();
  };
  return activations->get() == other.activations->get() &&
         tokenDims == other.tokenDims && depthDims == other.depthDims &&
         getBounds(*this) == getBounds(other);
}
