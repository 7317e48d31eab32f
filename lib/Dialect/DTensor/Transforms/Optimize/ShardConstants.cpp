//===- ShardConstants.cpp - Keeping only the shard that is used -----------===//

#include "Graph.h"
#include "Rules/Resharding.h"
#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SHARDCONSTANTSPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {
/// A constant, as it passes into loops and branches.
class Uses {
public:
  explicit Uses(SymbolTableCollection &symbols) : symbols(symbols) {}

  /// Adds the uses of `argument`. Returns false unless each is a redistribute,
  /// or passes it to a region.
  bool add(BlockArgument argument);
  /// Gives the constant the layout that all the redistributes slice it to, if
  /// there is one.
  void shard();

private:
  bool addRegions(ToLocalOp shard);

  SymbolTableCollection &symbols;
  SmallVector<RedistributeOp> moves;
  /// The arguments, their local shards, and those in a `local_map`.
  SmallVector<Value> placed, local, plain;
};
} // namespace

bool Uses::addRegions(ToLocalOp shard) {
  local.push_back(shard);
  for (OpOperand &use : shard->getUses()) {
    auto map = dyn_cast<LocalMapOp>(use.getOwner());
    if (!map)
      return false;
    Value inside =
        plain.emplace_back(map.getBody()->getArgument(use.getOperandNumber()));
    for (Operation *user : inside.getUsers()) {
      auto run = dyn_cast<flow::RunOp>(user);
      if (!run || llvm::is_contained(run.getOutputs(), inside))
        return false;
      for (auto [index, argument] : llvm::enumerate(run.getArguments()))
        for (StringAttr name : run.getCallees())
          if (argument == inside &&
              !add(symbols.lookupNearestSymbolFrom<func::FuncOp>(run, name)
                       .getArgument(index)))
            return false;
    }
  }
  return true;
}

bool Uses::add(BlockArgument argument) {
  placed.push_back(argument);
  return isPlaced(argument.getType()) &&
         llvm::all_of(argument.getUsers(), [&](Operation *user) {
           if (auto move = dyn_cast<RedistributeOp>(user)) {
             // A region may get one constant through several operands.
             if (!llvm::is_contained(moves, move))
               moves.push_back(move);
             return true;
           }
           auto shard = dyn_cast<ToLocalOp>(user);
           return shard && addRegions(shard);
         });
}

void Uses::shard() {
  if (moves.empty())
    return;
  RankedTensorType type = moves.front().getType();
  if (getLayout(type).isPartial() ||
      !isLocalReshard(placed.front().getType(), type) ||
      llvm::any_of(moves,
                   [&](RedistributeOp move) { return move.getType() != type; }))
    return;
  for (Value value : local)
    value.setType(getShardType(type));
  for (Value value : plain)
    value.setType(getPlainType(getShardType(type)));
  for (RedistributeOp move : moves) {
    move.replaceAllUsesWith(move.getInput());
    move.erase();
  }
  for (Value value : placed) {
    value.setType(type);
    updateSignature(value.getParentRegion()->getParentOfType<func::FuncOp>());
  }
}

/// A program holds a constant's values, and not terms of them.
static void reduceConstant(BlockArgument argument) {
  Type partial = argument.getType();
  argument.setType(getReducedType(partial));
  auto builder = OpBuilder::atBlockBegin(argument.getOwner());
  auto terms = RedistributeOp::create(builder, argument.getLoc(), partial,
                                      argument, StringAttr());
  argument.replaceAllUsesExcept(terms, terms);
  updateSignature(cast<func::FuncOp>(argument.getOwner()->getParentOp()));
}

namespace {
struct ShardConstantsPass
    : dtensor::impl::ShardConstantsPassBase<ShardConstantsPass> {
  void runOnOperation() override {
    SymbolTableCollection symbols;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (!isGlobalGraph(function) || getNumConstants(function) == 0)
        continue;
      Shapes shapes(function);
      if (failed(verifyPlaced(function, shapes)) ||
          failed(flow::verifyNesting(getOperation())))
        return signalPassFailure();
      for (BlockArgument argument : function.getArguments()
                                        .drop_back(getNumSizes(function))
                                        .take_back(getNumConstants(function))) {
        if (getLayout(argument.getType()).isPartial())
          reduceConstant(argument);
        else if (Uses uses(symbols); uses.add(argument))
          uses.shard();
      }
    }
  }
};
} // namespace
