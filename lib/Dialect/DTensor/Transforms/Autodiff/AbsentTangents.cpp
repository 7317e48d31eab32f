//===- AbsentTangents.cpp - Gradients that did not arrive -----------------===//

#include "Autodiff/AbsentTangents.h"

#include "Graph.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Whether the results of `op` are absent (zero) too, given that it depends on
/// no tangent that is present. A backward is linear in its tangents, so this
/// assumes that an op maps zero to zero even where its rule does not say so.
static bool givesAbsent(Operation *op, const DenseSet<Value> &absent,
                        Shapes &shapes) {
  // A local shard cannot be replaced by a fill of zeros, so it is never marked
  // absent itself. `isAbsent` looks through it to the global tensor.
  if (isa<ToLocalOp>(op))
    return false;
  auto isAbsent = [&](Value value) {
    auto shard = value.getDefiningOp<ToLocalOp>();
    return absent.contains(shard ? shard->getOperand(0) : value);
  };
  if (llvm::none_of(getInputs(op), isAbsent))
    return false;
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (!rule || !rule->isLinear)
    return true;

  // A custom derivative may add a value that does not depend on any tangent,
  // and that sum is not zero.
  llvm::SmallBitVector read(rule->operands.size()), zeros = read;
  for (auto [index, operand] : llvm::enumerate(rule->operands)) {
    Value value = operand.use->get();
    read[index] = operand.isRead;
    zeros[index] = operand.isRead && (isAbsent(value) || isZeroFill(value));
  }
  return zeros == read || !rule->isLinear(Reduction::Sum, read);
}

/// If `op` adds an absent gradient to another value, returns that other value.
static Value getOnlyTerm(Operation *op, const DenseSet<Value> &absent) {
  auto sum = dyn_cast<linalg::GenericOp>(op);
  if (!sum || !isPlainSum(sum))
    return nullptr;
  for (auto [term, other] : {std::pair(0, 1), std::pair(1, 0)})
    if (Value kept = sum.getInputs()[term];
        absent.contains(sum.getInputs()[other]) &&
        kept.getType() == sum.getResult(0).getType())
      return kept;
  return nullptr;
}

LogicalResult dtensor::dropAbsentTangents(func::FuncOp backward) {
  Block &body = backward.front();
  Shapes shapes(backward);
  DenseSet<Value> absent, arrived;
  for (BlockArgument argument : body.getArguments()) {
    unsigned index = argument.getArgNumber();
    if (backward.getArgAttr(index, attr_names::absent))
      absent.insert(argument);
    else if (backward.getArgAttr(index, attr_names::tangentOf))
      arrived.insert(argument);
  }
  for (Operation &op : body.without_terminator()) {
    if (Value term = getOnlyTerm(&op, absent))
      op.getResult(0).replaceAllUsesWith(term);
    else if (llvm::any_of(getInputs(&op),
                          [&](Value input) { return arrived.contains(input); }))
      arrived.insert_range(op.getResults());
    else if (givesAbsent(&op, absent, shapes))
      absent.insert_range(op.getResults());
  }

  Operation *terminator = body.getTerminator();
  BitVector zeroResults;
  for (Value gradient : terminator->getOperands())
    zeroResults.push_back(absent.contains(gradient));
  terminator->eraseOperands(zeroResults);
  if (failed(backward.eraseResults(zeroResults)))
    return failure();

  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body))) {
    if (!isa<func::ReturnOp, cf::AssertOp>(op) && op.use_empty()) {
      shapes.erase(&op);
      continue;
    }
    OpBuilder builder(&op);
    for (Value input : getInputs(&op)) {
      if (!absent.contains(input))
        continue;
      auto type = cast<RankedTensorType>(input.getType());
      Location loc = op.getLoc();
      Value zero = arith::ConstantOp::create(
          builder, loc, builder.getZeroAttr(type.getElementType()));
      Value empty = shapes.buildEmpty(builder, loc, input, type);
      input.replaceUsesWithIf(
          linalg::FillOp::create(builder, loc, zero, empty).result(),
          [&](OpOperand &use) { return op.isAncestor(use.getOwner()); });
    }
  }
  BitVector unused;
  for (BlockArgument argument : body.getArguments())
    unused.push_back(argument.use_empty() &&
                     !llvm::is_contained(shapes.getArguments(), argument));
  return backward.eraseArguments(unused);
}
