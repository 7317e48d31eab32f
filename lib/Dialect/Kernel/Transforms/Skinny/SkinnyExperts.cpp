//===- SkinnyExperts.cpp - Grouped matmuls that decode --------------------===//

#include "dtensor/Dialect/Kernel/Transforms/SkinnyExperts.h"

#include "dtensor/Analysis/Shapes.h"

using namespace mlir;
using namespace mlir::dtensor;

static constexpr StringLiteral rowsAttrName = "kernel.skinny_rows";

/// The kernel suits groups that take about one pass on average. The rows are
/// also limited in case they all choose one expert.
static constexpr int64_t rowLimit = 256;

int64_t SkinnyExperts::getMaxRows(const SkinnyMatmul &matmul, Shapes &shapes) {
  int64_t groups = shapes.evaluate(shapes.getSize(matmul.bounds->get(), 0),
                                   Sizes::Sample::Typical);
  return std::min(maxSkinnyTokens +
                      rowsPerPass * std::clamp<int64_t>(groups, 0, rowLimit),
                  rowLimit);
}

void SkinnyExperts::mark(const SkinnyMatmul &matmul, Shapes &shapes,
                         bool areWeightsConstant) {
  int64_t rows = matmul.extents.front(), maxRows = getMaxRows(matmul, shapes);
  // A backward's symbolic sizes are those of training, so it would only take
  // longer to compile.
  if (ShapedType::isDynamic(rows)
          ? matmul.op->getParentOp()->hasAttr(attr_names::backward)
          : rows > maxRows)
    return;
  matmul.op->setAttr(rowsAttrName,
                     Builder(matmul.op).getI64IntegerAttr(maxRows));
  matmul.mark(areWeightsConstant);
}

std::optional<int64_t> SkinnyExperts::getMarkedRows(Operation *op) {
  auto rows = op->getAttrOfType<IntegerAttr>(rowsAttrName);
  if (!rows)
    return std::nullopt;
  return static_cast<int64_t>(rows.getValue().getLimitedValue(rowLimit));
}
