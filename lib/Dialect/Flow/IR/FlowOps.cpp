//===- FlowOps.cpp - Loops and branches as calls --------------------------===//

#include "dtensor/Dialect/Flow/IR/Flow.h"

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace mlir::flow;

#include "dtensor/Dialect/Flow/IR/FlowDialect.cpp.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Flow/IR/FlowOps.cpp.inc"

void FlowDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dtensor/Dialect/Flow/IR/FlowOps.cpp.inc"
      >();
}

bool flow::isRegion(Operation *op) {
  return isa<func::FuncOp, scf::WhileOp, scf::IfOp>(op) &&
         op->hasAttr(regionAttrName);
}

bool flow::containsRun(Operation *op) {
  return op->walk([](RunOp) { return WalkResult::interrupt(); })
      .wasInterrupted();
}

SmallVector<Block *> flow::getHostBlocks(Operation *function) {
  SmallVector<Block *> blocks;
  for (Region &region : function->getRegions()) {
    for (Block &block : region) {
      for (Operation &op : block)
        if (isRegion(&op))
          llvm::append_range(blocks, getHostBlocks(&op));
      blocks.push_back(&block);
    }
  }
  return blocks;
}

LogicalResult flow::verifyNesting(ModuleOp module) {
  DenseMap<StringAttr, RunOp> callers;
  SmallVector<RunOp> runs;
  module.walk([&](RunOp run) { runs.push_back(run); });
  for (RunOp run : runs)
    for (StringAttr callee : run.getCallees())
      if (!callers.try_emplace(callee, run).second)
        return run.emitOpError("calls ")
               << callee << " again; a region function has one caller";
  for (RunOp run : runs) {
    unsigned depth = 0;
    for (RunOp outer = run; outer;) {
      if (++depth > maxDepth)
        return emitError(run.getLoc())
               << "loops and branches nest more than " << maxDepth << " deep";
      outer =
          callers.lookup(outer->getParentOfType<func::FuncOp>().getNameAttr());
    }
  }
  return success();
}

SmallVector<StringAttr, 2> RunOp::getCallees() {
  SmallVector<StringAttr, 2> names = {getCalleeAttr().getAttr()};
  if (!isLoop())
    names.push_back(getOtherwiseAttr().getAttr());
  return names;
}

SmallVector<Value> RunOp::getArguments() {
  SmallVector<Value> arguments;
  if (isLoop())
    llvm::append_range(arguments, getOutputs());
  llvm::append_range(arguments, getInputs());
  return arguments;
}

ResultRange RunOp::getScalarResults() {
  return getResults().drop_front(
      llvm::count_if(getResultTypes(), llvm::IsaPred<TensorType>));
}

/// Whether a value of one type may stand for one of the other. Until it is
/// partitioned, a region function has global shapes where its caller has local
/// ones, so only the ranks are compared.
static bool correspond(Type a, Type b) {
  auto first = dyn_cast<ShapedType>(a), second = dyn_cast<ShapedType>(b);
  if (!first || !second)
    return a == b;
  return first.hasRank() && second.hasRank() &&
         first.getRank() == second.getRank() &&
         first.getElementType() == second.getElementType();
}

LogicalResult RunOp::verify() {
  if (!(*this)->getParentOfType<func::FuncOp>())
    return emitOpError("must be in a function");
  ResultRange scalars = getScalarResults();
  ResultRange tensors = getResults().drop_back(scalars.size());
  bool isOnBuffers = tensors.empty() && llvm::all_of(getOutputs().getTypes(),
                                                     llvm::IsaPred<MemRefType>);
  if (!isOnBuffers &&
      (!llvm::all_of(tensors.getTypes(), llvm::IsaPred<TensorType>) ||
       !llvm::all_of(getOutputs().getTypes(), llvm::IsaPred<TensorType>) ||
       !llvm::equal(tensors.getTypes(), getOutputs().getTypes(), correspond)))
    return emitOpError("must give a tensor like each out, and then scalars");
  if (isLoop() &&
      !llvm::equal(getInputs().take_front(scalars.size()).getTypes(),
                   scalars.getTypes()))
    return emitOpError(
        "must take the scalars that it carries as its first ins");
  return success();
}

LogicalResult RunOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto caller = (*this)->getParentOfType<func::FuncOp>();
  unsigned numSizes = dtensor::getNumSizes(caller);
  SmallVector<Value> arguments = getArguments();
  llvm::append_range(arguments, caller.getArguments().take_back(numSizes));
  SmallVector<Type> results(getOutputs().getTypes());
  llvm::append_range(results, getScalarResults().getTypes());
  if (isLoop())
    results.push_back(getCondition().getType());

  for (StringAttr name : getCallees()) {
    auto callee = symbols.lookupNearestSymbolFrom<func::FuncOp>(*this, name);
    if (!callee || !isRegion(callee) || !callee.isPrivate() ||
        !callee.getBody().hasOneBlock())
      return emitOpError("needs ")
             << name << " to be a private function of one block, with '"
             << regionAttrName << "'";
    if (dtensor::getNumSizes(callee) != numSizes ||
        !llvm::equal(callee.getArgumentTypes(),
                     ValueRange(arguments).getTypes(), correspond) ||
        !llvm::equal(callee.getResultTypes(), results, correspond))
      return emitOpError("does not fit the signature of ") << name;
  }
  return success();
}
