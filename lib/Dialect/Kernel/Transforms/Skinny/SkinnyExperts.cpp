//===- SkinnyExperts.cpp - Grouped matmuls that decode --------------------===//

#include "dtensor/Dialect/Kernel/Transforms/SkinnyExperts.h"

#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyPlan.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;
using compute::GroupedMatmulOp;

static constexpr StringLiteral rowsAttrName = "kernel.skinny_rows";
static constexpr StringLiteral constantAttrName = "kernel.constant_weights";

/// The kernel suits groups that take about one pass on average. The rows are
/// also limited in case they all choose one expert.
static constexpr int64_t rowLimit = 256;

static bool suitsKernel(GroupedMatmulOp op) {
  Type element = getElementTypeOrSelf(op.getInputs().front());
  return compute::groupsRows(op) && compute::getWideType(element) != element;
}

void SkinnyExperts::mark(GroupedMatmulOp op, Shapes &shapes,
                         bool areWeightsConstant) {
  if (!suitsKernel(op))
    return;
  int64_t groups = shapes.evaluate(shapes.getSize(op.getInputs()[2], 0),
                                   Sizes::Sample::Typical);
  int64_t maxRows = std::min(
      maxSkinnyTokens + rowsPerPass * std::clamp<int64_t>(groups, 0, rowLimit),
      rowLimit);
  OpOperand &left = op->getOpOperand(0);
  int64_t rows = compute::toDescribedOrder(
      left, cast<ShapedType>(left.get().getType()).getShape())[0];
  // A backward's symbolic sizes are those of training, so it would only take
  // longer to compile.
  if (ShapedType::isDynamic(rows)
          ? op->getParentOp()->hasAttr(attr_names::backward)
          : rows > maxRows)
    return;
  Builder b(op);
  op->setAttr(rowsAttrName, b.getI64IntegerAttr(maxRows));
  if (areWeightsConstant)
    op->setAttr(constantAttrName, b.getUnitAttr());
}

std::optional<SkinnyExperts> SkinnyExperts::get(GroupedMatmulOp op) {
  auto rows = op->getAttrOfType<IntegerAttr>(rowsAttrName);
  if (!rows || !suitsKernel(op))
    return std::nullopt;
  return SkinnyExperts{
      static_cast<int64_t>(rows.getValue().getLimitedValue(rowLimit)),
      op->hasAttr(constantAttrName)};
}
