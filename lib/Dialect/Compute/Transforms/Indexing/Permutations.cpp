//===- Permutations.cpp - Matching and building permutations --------------===//

#include "Indexing/Permutations.h"

#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::dtensor;

bool dtensor::isSort(compute::TopKOp op, Shapes &shapes) {
  return shapes.areEqual(shapes.getSize(op.getInputs().front(), op.getDim()),
                         shapes.getSize(op.getResult(0), op.getDim()));
}

bool dtensor::isInversion(compute::ScatterOp op, Shapes &shapes,
                          IndexAnalysis &analysis) {
  Value updates = op.getInputs()[1];
  if (!op.getUnique() || op.getAccumulate() ||
      op.getInputs()[0].getType() != updates.getType() ||
      !shapes.areEqual(shapes.getSize(updates, op.getDim()),
                       shapes.getSize(op.getResult(0), op.getDim())))
    return false;
  Indices positions = analysis.addPositions(updates);
  ScalarFacts update = analysis.analyzeElement(updates, positions);
  return update.number &&
         analysis.areEqual(*update.number, positions[op.getDim()]);
}

bool dtensor::hasSimpleMaps(linalg::GenericOp op) {
  return op.hasPureTensorSemantics() && op.getNumResults() == 1 &&
         llvm::all_of(op.getIndexingMapsArray(), [](AffineMap map) {
           return map.dropZeroResults().isProjectedPermutation();
         });
}

bool dtensor::isFloatZeros(Value tensor) {
  Value scalar;
  if (auto fill = tensor.getDefiningOp<linalg::FillOp>())
    scalar = fill.value();
  else if (auto generic = tensor.getDefiningOp<linalg::GenericOp>())
    scalar = getFillValue(generic);
  return scalar && matchPattern(scalar, m_PosZeroFloat());
}

bool dtensor::readsIndex(linalg::GenericOp op, unsigned loop) {
  WalkResult walked = op.walk([&](linalg::IndexOp index) {
    return WalkResult(failure(index.getDim() == loop));
  });
  return walked.wasInterrupted();
}

Value dtensor::buildInverse(ImplicitLocOpBuilder &b, Value permutation,
                            unsigned dim, Shapes &shapes) {
  SmallVector<OpFoldResult> shape =
      shapes.buildShape(b, b.getLoc(), permutation);
  Type i64 = b.getI64Type();
  Value positions = buildFromIndices(b, shape, i64, [&](ValueRange indices) {
    return arith::IndexCastOp::create(b, i64, indices[dim]);
  });
  Value empty = tensor::EmptyOp::create(b, shape, i64);
  return compute::ScatterOp::create(b, empty.getType(),
                                    {permutation, positions}, empty, dim,
                                    /*accumulate=*/false, /*unique=*/true)
      .getResult(0);
}

Value dtensor::buildGeneric(ImplicitLocOpBuilder &b, ValueRange inputs,
                            Value init, ArrayRef<SmallVector<unsigned>> dims,
                            function_ref<Value(ValueRange)> body) {
  unsigned numLoops = 0;
  for (ArrayRef<unsigned> loops : dims)
    for (unsigned loop : loops)
      numLoops = std::max(numLoops, loop + 1);
  auto maps = llvm::map_to_vector(dims, [&](ArrayRef<unsigned> loops) {
    return AffineMap::getMultiDimMapWithTargets(numLoops, loops,
                                                b.getContext());
  });
  SmallVector<utils::IteratorType> iterators(numLoops,
                                             utils::IteratorType::reduction);
  for (unsigned loop : dims.back())
    iterators[loop] = utils::IteratorType::parallel;
  return linalg::GenericOp::create(
             b, init.getType(), inputs, init, maps, iterators,
             [&](OpBuilder &, Location, ValueRange elements) {
               linalg::YieldOp::create(b, body(elements));
             })
      .getResult(0);
}

Value dtensor::buildZeros(ImplicitLocOpBuilder &b, ArrayRef<OpFoldResult> shape,
                          Type element) {
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(element));
  Value empty = tensor::EmptyOp::create(b, shape, element);
  return linalg::FillOp::create(b, zero, empty).getResult(0);
}

void dtensor::eraseIfUnused(ArrayRef<Operation *> ops) {
  SetVector<Operation *> pending(llvm::from_range, ops);
  while (!pending.empty()) {
    Operation *op = pending.pop_back_val();
    // An op that states a layout matters even if nothing uses it.
    if (isa<DTensorDialect>(op->getDialect()) || !isOpTriviallyDead(op))
      continue;
    for (Value operand : op->getOperands())
      if (Operation *producer = operand.getDefiningOp())
        pending.insert(producer);
    op->erase();
  }
}
