//===- LaunchLog.cpp - What a run of a program launches -------------------===//

#include "Outline/LaunchLog.h"

#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/Utils/Remarks.h"

using namespace mlir;
using namespace mlir::dtensor;
using remark::metric;

void LaunchLog::add(const Launch &launch, Value condition) {
  if (!isOn)
    return;
  Entry entry{host.getLoc(),  launch.kind, launch.name,
              launch.element, condition,   {}};
  auto count = [&](StringRef key, const SizeSum &terms) {
    Value total = host.i64(0);
    for (const Size &term : terms)
      total = host.add(total, host.i64(term));
    entry.counts.emplace_back(key, total);
  };
  count("Bytes", launch.bytes);
  count("Flops", launch.flops);
  for (const auto &[key, terms] : launch.details)
    count(key, terms);
  entries[host.getInsertionBlock()].push_back(std::move(entry));
}

void LaunchLog::assume(Value value, int64_t typical) {
  values[value] = host.getIntegerAttr(value.getType(), typical);
}

Attribute LaunchLog::lookup(Value value) const {
  if (Attribute known = values.lookup(value))
    return known;
  Type type = value.getType();
  return type.isIntOrIndex() ? IntegerAttr::get(type, 0) : Attribute();
}

int64_t LaunchLog::getInteger(Value value) const {
  return cast<IntegerAttr>(lookup(value)).getValue().getSExtValue();
}

void LaunchLog::evaluate(Operation *op) {
  if (op->getNumResults() != 1 || op->getNumRegions() > 0 ||
      !op->getResultTypes().front().isIntOrIndex() || !isMemoryEffectFree(op))
    return;
  auto operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return lookup(operand); });
  Attribute result;
  SmallVector<OpFoldResult, 1> folded;
  if (auto select = dyn_cast<LLVM::SelectOp>(op)) {
    result = operands[getInteger(select.getCondition()) ? 1 : 2];
  } else if (succeeded(op->fold(operands, folded))) {
    if (folded.empty()) // The op has only been simplified in place.
      return evaluate(op);
    auto other = dyn_cast<Value>(folded.front());
    result = other ? lookup(other) : cast<Attribute>(folded.front());
  }
  values[op->getResult(0)] = dyn_cast_or_null<IntegerAttr>(result);
}

Block *LaunchLog::advance(Block *block) {
  auto branch =
      block->empty() ? nullptr : dyn_cast<BranchOpInterface>(block->back());
  if (!branch)
    return nullptr;
  auto choice = dyn_cast<LLVM::CondBrOp>(*branch);
  unsigned taken = choice && !getInteger(choice.getCondition()) ? 1 : 0;
  Block *next = branch->getSuccessor(taken);
  auto passed = llvm::map_to_vector(
      branch.getSuccessorOperands(taken).getForwardedOperands(),
      [&](Value operand) { return lookup(operand); });
  for (auto [argument, value] : llvm::zip_equal(next->getArguments(), passed))
    values[argument] = value;
  return next;
}

void LaunchLog::emitRemark(const Entry &entry, func::FuncOp function) const {
  if (entry.condition && !getInteger(entry.condition))
    return;
  bool isBackward = function->hasAttr(attr_names::backward);
  auto remark = startRemark("dtensor-launch", entry.loc, function);
  remark << metric("Phase", StringRef(isBackward ? "backward" : "forward"))
         << metric("Kind", entry.kind) << metric("Name", entry.name)
         << metric("Module", getModulePath(entry.loc).value_or(""));
  if (entry.element)
    remark << metric("Element", entry.element);
  for (auto [key, count] : entry.counts)
    remark << metric(key, getInteger(count));
}

void LaunchLog::emitRemarks(func::FuncOp function) {
  if (!isOn)
    return;
  Block *block = &host.getInsertionBlock()->getParent()->front();
  for (; block; block = advance(block)) {
    for (Operation &op : *block)
      evaluate(&op);
    if (auto found = entries.find(block); found != entries.end())
      for (const Entry &entry : found->second)
        emitRemark(entry, function);
  }
}
