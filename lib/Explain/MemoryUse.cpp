//===- MemoryUse.cpp - The peak memory of a per-rank function -------------===//

#include "MemoryUse.h"

#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Utils/Remarks.h"

using namespace mlir;
using namespace mlir::dtensor;

unsigned dtensor::getNumOutputs(func::FuncOp function) {
  unsigned all = function.getNumResults();
  return std::min(all,
                  getIndex(function->getAttr(explainedAttrName)).value_or(all));
}

FailureOr<MemoryUse> dtensor::findPeak(func::FuncOp function, Shapes &shapes,
                                       std::optional<MemoryUse> forward) {
  MemoryUse now;
  if (forward)
    now = {.parameters = forward->parameters,
           .inputs = forward->inputs,
           .results = forward->results,
           .registered = forward->registered};
  DenseMap<Value, double> saved;
  for (BlockArgument argument : function.getArguments()) {
    DictionaryAttr attrs = function.getArgAttrDict(argument.getArgNumber());
    double bytes = getShardBytes(attrs, shapes);
    if (bytes == 0)
      continue;
    if (Attribute own = attrs.get(attr_names::kept)) {
      now.kept += bytes;
      bytes = getShardBytes(
          getTypicalGlobalType(attrs, shapes).cloneWithEncoding(own));
    }
    if (attrs.contains(attr_names::saved))
      now.saved += saved[argument] = bytes;
    else if (attrs.contains(attr_names::tangentOf))
      now.gradients += bytes;
    else if (!forward)
      (attrs.contains(attr_names::parameter) ? now.parameters : now.inputs) +=
          bytes;
  }

  DenseMap<Operation *, unsigned> results;
  for (OpOperand &result : function.front().getTerminator()->getOpOperands())
    results[getWholeAllocation(result.get())] = result.getOperandNumber();
  BufferBounds bounds(function, shapes);
  DenseMap<Value, double> regions;
  MemoryUse peak = now;
  for (Operation &op : function.front()) {
    if (auto release = dyn_cast<memref::DeallocOp>(op)) {
      now.saved -= saved.lookup(release.getMemref());
      if (now.workspace > maxKeptWorkspaceBytes)
        now.workspace -= regions.lookup(release.getMemref());
    } else if (auto result = results.find(&op); result != results.end()) {
      DictionaryAttr attrs = function.getResultAttrDict(result->second);
      if (!attrs || attrs.contains(inPlaceAttrName))
        continue;
      (attrs.contains(attr_names::gradientOf)     ? now.gradients
       : result->second < getNumOutputs(function) ? now.results
                                                  : now.saved) +=
          getShardBytes(attrs, shapes);
    } else if (auto workspace = dyn_cast<memref::AllocOp>(op)) {
      FailureOr<AffineExpr> bytes = bounds.getMaxBytes(workspace);
      if (failed(bytes))
        return failure();
      auto typical =
          static_cast<double>(shapes.evaluate(*bytes, Sizes::Sample::Typical));
      if (workspace->hasAttr(registeredAttrName))
        now.registered = std::max(now.registered, typical);
      else
        now.workspace += regions[workspace] = typical;
    }
    if (now.total() > peak.total())
      peak = now;
  }
  return peak;
}
