//===- Stages.cpp - When a program needs its caller's buffers -------------===//

#include "Program/Stages.h"

#include "dtensor/Analysis/Buffers.h"

using namespace mlir;
using namespace mlir::dtensor;

Stages::Stages(func::FuncOp function) : body(function.front()) {
  int64_t stage = 0;
  for (Operation &op : body) {
    if (isa<memref::DeallocOp>(op) &&
        !isa_and_present<memref::DeallocOp>(op.getPrevNode()))
      ++stage;
    stages[&op] = stage;
  }
}

int64_t Stages::getRelease(Value buffer) const {
  for (Operation *user : buffer.getUsers())
    if (isa<memref::DeallocOp>(user))
      return stages.lookup(user);
  return 0;
}

int64_t Stages::getAllocation(Value result) const {
  return stages.lookup(getWholeAllocation(result));
}

int64_t Stages::getLastUse(Value buffer) const {
  int64_t last = 0;
  for (Operation *user : buffer.getUsers()) {
    if (auto view = dyn_cast<ViewLikeOpInterface>(user))
      last = std::max(last, getLastUse(view.getViewDest()));
    else if (user != body.getTerminator())
      last = std::max(last, stages.lookup(body.findAncestorOpInBlock(*user)));
  }
  return last;
}

int64_t Stages::getCompletion(Value result) const {
  memref::AllocOp alloc = getWholeAllocation(result);
  if (!alloc)
    return 0;
  int64_t next = std::max(stages.lookup(alloc), getLastUse(alloc)) + 1;
  return next <= stages.lookup(body.getTerminator()) ? next : 0;
}
