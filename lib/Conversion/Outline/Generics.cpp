//===- Generics.cpp - Outlining generics one by one -----------------------===//

#include "Outline/Generics.h"

#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::dtensor;

GenericOutliner::GenericOutliner(Outliner &outliner)
    : outliner(outliner), host(outliner.host),
      values(outliner.getHostValues()) {
  outliner.flushFills = [this] { return flushFills(); };
  outliner.addPattern<linalg::GenericOp>([this](linalg::GenericOp op) {
    return op->hasAttr(inPlaceAttrName) ? emitCopyIfApart(op) : emitGeneric(op);
  });
}

LogicalResult GenericOutliner::emitCopyIfApart(linalg::GenericOp copy) {
  if (failed(flushFills()))
    return failure();
  Value from = values.getView(copy->getOperands().front()).pointer;
  Value to = values.getView(copy->getOperands().back()).pointer;
  LogicalResult result = success();
  host.onlyIf(LLVM::ICmpOp::create(host, LLVM::ICmpPredicate::ne, from, to),
              [&] { result = emitGeneric(copy); });
  return result;
}

LogicalResult GenericOutliner::flushFills() {
  Location loc = host.getLoc();
  for (linalg::GenericOp fill : std::exchange(pendingFills, {})) {
    host.setLoc(fill.getLoc());
    FailureOr<LoopNest> nest = LoopNest::get(fill, values, host);
    if (failed(nest))
      return failure();
    if (!nest->isEmpty())
      emitNest(*nest);
  }
  host.setLoc(loc);
  return success();
}

Value GenericOutliner::peekFill(linalg::GenericOp op, size_t output) {
  OpOperand *init = op.getDpsInitOperand(static_cast<int64_t>(output));
  if (pendingFills.empty() ||
      pendingFills.back().getOutputs().front() != init->get())
    return nullptr;
  // An elementwise op may also read its output as an input, so its fill must
  // stay.
  if (op.getNumReductionLoops() == 0)
    return nullptr;
  AffineMap map = op.getMatchingIndexingMap(init);
  if (!map.dropZeroResults().isProjectedPermutation())
    return nullptr;
  for (auto [expr, size] : llvm::zip_equal(map.getResults(), op.getShape(init)))
    if (!isa<AffineDimExpr>(expr) && size != 1)
      return nullptr;
  return values.getScalar(getFillValue(pendingFills.back()));
}

LogicalResult GenericOutliner::emitGeneric(linalg::GenericOp op) {
  if (getFillValue(op)) {
    pendingFills.push_back(op);
    return success();
  }
  for (Operation &nested : *op.getBody())
    if (failed(BodyTranslator::verify(&nested)))
      return failure();
  FailureOr<LoopNest> nest = LoopNest::get(op, values, host);
  if (failed(nest))
    return failure();
  if (nest->isEmpty())
    return success();

  std::optional<Matmul> matmul;
  if (isMultiplyAdd(op) &&
      llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
        return map.dropZeroResults().isProjectedPermutation();
      }))
    matmul = Matmul::match(*nest);

  if (matmul) {
    Value fill = peekFill(op, 0);
    if (fill && matchPattern(fill, m_AnyZeroFloat()) && matmul->reducesAtOnce) {
      matmul->gemm.accumulate = false;
      pendingFills.pop_back();
    }
  } else {
    for (size_t index : llvm::reverse(llvm::seq(nest->numOutputs))) {
      Value fill = peekFill(op, index);
      if (fill && nest->accesses[index].isAccumulator) {
        nest->accesses[index].initial = fill;
        pendingFills.pop_back();
      }
    }
  }

  if (failed(flushFills()))
    return failure();
  if (matmul)
    emitMatmul(*matmul);
  else
    emitNest(*nest);
  return success();
}

void GenericOutliner::emitMatmul(const Matmul &matmul) {
  constexpr size_t numMatrices = 3;
  host.forEach(
      matmul.outerLoops, Position(numMatrices, host.i64(0)),
      [&](const Position &position) { emitGemm(matmul.at(host, position)); });
}

LogicalResult
GenericOutliner::emitOneByOne(ArrayRef<linalg::GenericOp> generics) {
  for (linalg::GenericOp generic : generics) {
    host.setLoc(generic.getLoc());
    if (failed(emitGeneric(generic)))
      return failure();
  }
  return flushFills();
}
