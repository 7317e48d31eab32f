//===- SplitReductions.cpp - A reduction for each reader of experts' rows -===//

#include "Optimize/SplitReductions.h"

#include "Graph.h"
#include "Optimize/PostponeReductions.h"
#include "Rules/FiniteFactors.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/DTensor/IR/ReduceType.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {
class Splitter {
public:
  Splitter(func::FuncOp function, JointSignature signature, Shapes &shapes);

  void split(RedistributeOp reduction);

  /// The reductions of grouped matmuls' rows, in order.
  SmallVector<RedistributeOp> reductions;

private:
  Operation *getReader(OpOperand &use) {
    return body.findAncestorOpInBlock(*use.getOwner());
  }
  double countSentBytes(Value tensor);
  bool takesTerms(OpOperand &use, RedistributeOp reduction);
  double countFewestBytes(OpOperand *use, RedistributeOp reduction);

  Block &body;
  Shapes &shapes;
  /// The ops that depend on a tangent.
  DenseSet<Operation *> backward;
};
} // namespace

Splitter::Splitter(func::FuncOp function, JointSignature signature,
                   Shapes &shapes)
    : body(function.front()), shapes(shapes),
      backward(findGradientOps(function, signature)) {
  // The ops whose results are pending sums of such rows.
  DenseSet<Operation *> pending;
  for (Operation &op : body) {
    bool readsRows = false;
    for (Value input : getInputs(&op))
      readsRows |= pending.contains(input.getDefiningOp());
    auto matmul = dyn_cast<compute::GroupedMatmulOp>(op);
    if ((!readsRows && !(matmul && groupsRows(matmul))) ||
        op.getNumResults() != 1 || !isPlaced(op.getResultTypes().front()))
      continue;
    auto redistribute = dyn_cast<RedistributeOp>(op);
    if (hasPendingSum(op.getResultTypes().front()))
      pending.insert(&op);
    else if (redistribute && isReduction(redistribute))
      reductions.push_back(redistribute);
  }
}

/// The bytes of `tensor` if ranks summed it.
double Splitter::countSentBytes(Value tensor) {
  auto bytes = static_cast<double>(getElementBytes(
      getReduceType(body.getParentOp(), getElementTypeOrSelf(tensor))));
  for (int64_t size : shapes.getTypicalShape(tensor))
    bytes *= static_cast<double>(size);
  return bytes;
}

/// Whether the op that reads `use` could take the terms of `reduction` there,
/// perhaps once WidenSums.h has moved its rounding.
bool Splitter::takesTerms(OpOperand &use, RedistributeOp reduction) {
  Operation *op = getReader(use);
  std::optional<ShardingRule> rule = op->getNumResults() == 1 && !isPinned(op)
                                         ? getShardingRule(op, shapes)
                                         : std::nullopt;
  if (!rule || !rule->isLinear)
    return false;
  OpSharding sharding;
  SmallVector<OpOperand *> uses;
  llvm::SmallBitVector terms(rule->operands.size());
  for (auto [index, operand] : llvm::enumerate(rule->operands)) {
    terms[index] =
        operand.use == &use || (operand.isRead && operand.tiedResult);
    if (terms[index])
      uses.push_back(operand.use);
    auto type = cast<RankedTensorType>(operand.use->get().getType());
    sharding.operands.push_back(terms[index] ? reduction.getInput().getType()
                                             : type);
  }
  return (isa<linalg::LinalgOp>(op) ? isLinearBeforeRounding(op, uses)
                                    : rule->isLinear(Reduction::Sum, terms)) &&
         !mayChangeInfinities(op, *rule, sharding, backward.contains(op));
}

/// The bytes of the best place to which `reduction` could be postponed for
/// `use`.
double Splitter::countFewestBytes(OpOperand *use, RedistributeOp reduction) {
  double bytes = countSentBytes(reduction);
  while (use && takesTerms(*use, reduction)) {
    Value result = getReader(*use)->getResult(0);
    bytes = std::min(bytes, countSentBytes(result));
    use = result.hasOneUse() ? &*result.use_begin() : nullptr;
  }
  return bytes;
}

void Splitter::split(RedistributeOp reduction) {
  // The readers may share some ops after the reduction, such as its rounding.
  SmallVector<Operation *> shared = {reduction};
  Value rows = reduction;
  while (rows.hasOneUse() && takesTerms(*rows.use_begin(), reduction)) {
    shared.push_back(getReader(*rows.use_begin()));
    rows = shared.back()->getResult(0);
    if (countSentBytes(rows) >= countSentBytes(reduction))
      continue;
    // Only the gradient reads rows that a checkpoint has recomputed.
    if (backward.contains(shared.back()))
      reduction->setAttr(forGradientAttrName, UnitAttr::get(rows.getContext()));
    return;
  }
  SmallVector<OpOperand *> uses(llvm::make_pointer_range(rows.getUses()));
  double bytes = 0;
  for (OpOperand *use : uses)
    bytes += countFewestBytes(use, reduction);
  if (uses.size() < 2 || bytes >= countSentBytes(reduction))
    return;
  for (OpOperand *use : uses) {
    OpBuilder builder(getReader(*use));
    IRMapping copies;
    for (Operation *op : shared)
      builder.clone(*op, copies);
    use->set(copies.lookup(rows));
    if (backward.contains(getReader(*use)))
      copies.lookup(reduction.getResult())
          .getDefiningOp()
          ->setAttr(forGradientAttrName, builder.getUnitAttr());
  }
  for (Operation *op : llvm::reverse(shared))
    shapes.erase(op);
}

LogicalResult dtensor::splitReductions(func::FuncOp function, Shapes &shapes) {
  FailureOr<JointSignature> signature = getJointSignature(function);
  if (failed(signature))
    return failure();
  Splitter splitter(function, *signature, shapes);
  for (RedistributeOp reduction : splitter.reductions)
    splitter.split(reduction);
  return success();
}
