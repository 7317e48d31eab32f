//===- Invariants.cpp - Communication that a loop need not repeat ---------===//

#include "Propagation/Invariants.h"

#include "Graph.h"
#include "Rules/Resharding.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/Interfaces/ViewLikeInterface.h"

using namespace mlir;
using namespace mlir::dtensor;

static size_t countCarried(flow::RunOp loop) { return loop.getNumResults(); }

/// Whether `op` may rely on a check of sizes, which would stay in the loop.
static bool mayBeChecked(Operation *op) {
  auto isDynamic = [](Type type) {
    auto shaped = dyn_cast<ShapedType>(type);
    return shaped && !shaped.hasStaticShape();
  };
  if (auto slice = dyn_cast<OffsetSizeAndStrideOpInterface>(op))
    if (!slice.getOffsets().empty() || !slice.getStrides().empty())
      return true;
  return !isa<RedistributeOp>(op) &&
         (llvm::any_of(op->getOperandTypes(), isDynamic) ||
          llvm::any_of(op->getResultTypes(), isDynamic));
}

DenseSet<Value> dtensor::findInvariants(flow::RunOp loop, func::FuncOp body) {
  DenseSet<Value> invariants(
      llvm::from_range, body.getArguments().drop_front(countCarried(loop)));
  auto isInvariant = [&](Value value) { return invariants.contains(value); };
  for (Operation &op : body.front().without_terminator())
    if (!isa<ToLocalOp, FromLocalOp, LocalMapOp>(op) && !mayBeChecked(&op) &&
        isMemoryEffectFree(&op) && llvm::all_of(getInputs(&op), isInvariant))
      invariants.insert_range(op.getResults());
  return invariants;
}

void dtensor::hoistInvariantMoves(flow::RunOp loop, func::FuncOp body) {
  DenseSet<Value> invariants = findInvariants(loop, body);
  auto moves = llvm::filter_to_vector(
      body.getOps<RedistributeOp>(), [&](RedistributeOp move) {
        return invariants.contains(move) &&
               !isLocalReshard(move.getInput().getType(), move.getType());
      });
  if (moves.empty())
    return;
  SetVector<Operation *> needed(llvm::from_range, moves);
  for (size_t done = 0; done < needed.size(); ++done)
    for (Value input : getInputs(needed[done]))
      if (Operation *source = input.getDefiningOp())
        needed.insert(source);

  unsigned numSizes = getNumSizes(body);
  IRMapping outside;
  outside.map(body.getArguments().drop_back(numSizes), loop.getArguments());
  outside.map(
      body.getArguments().take_back(numSizes),
      loop->getParentOfType<func::FuncOp>().getArguments().take_back(numSizes));
  OpBuilder builder(loop);
  for (Operation &op : body.front())
    if (needed.contains(&op))
      builder.clone(op, outside);

  Shapes shapes(body);
  for (RedistributeOp move : moves) {
    NamedAttrList attrs;
    if (!move.getType().hasStaticShape())
      attrs.set(attr_names::shape, shapes.getShapeAttr(shapes.getShape(move)));
    unsigned index = body.getNumArguments() - numSizes;
    std::ignore = body.insertArgument(index, move.getType(),
                                      attrs.getDictionary(body.getContext()),
                                      move.getLoc());
    move.replaceAllUsesWith(body.getArgument(index));
    loop.getInputsMutable().append(outside.lookup(move.getResult()));
  }
}
