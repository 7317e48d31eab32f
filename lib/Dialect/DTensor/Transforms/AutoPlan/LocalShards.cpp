//===- LocalShards.cpp - Where a style's local output goes ----------------===//

#include "AutoPlan/LocalShards.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::dtensor;

/// `sharded` are the modules whose outputs do not take after their inputs.
static bool leaks(CallOp source, const PlanSpace &space,
                  const llvm::StringSet<> &sharded) {
  SetVector<Value> reached(llvm::from_range, source.getOutputs());
  for (size_t i = 0; i < reached.size(); ++i) {
    Value value = reached[i];
    for (OpOperand &use : value.getUses()) {
      Operation *user = use.getOwner();
      unsigned index = use.getOperandNumber();
      if (auto call = dyn_cast<CallOp>(user)) {
        if (!sharded.contains(space.excerpt.getFirstPath(call.getPath())))
          reached.insert(call.getBody()->getArgument(index));
        continue;
      }
      auto parent = dyn_cast<CallOp>(user->getParentOp());
      if (!parent || !isa<YieldOp>(user)) {
        if (Operation *op =
                value.getParentBlock()->findAncestorOpInBlock(*user))
          reached.insert_range(op->getResults());
        continue;
      }
      StringRef path = parent.getPath();
      bool isSafe = path.empty()
                        ? space.returnsWholeTensors
                        : llvm::any_of(llvm::split(path, '.'), isNumber);
      if (!isSafe && index < parent.getOutputs().size() &&
          parent->isAncestor(source))
        return true;
      reached.insert(parent.getResult(index));
    }
  }
  return false;
}

bool dtensor::leaksLocalShard(const PlanSpace &space, const Draft &draft,
                              StringRef module, StringRef style) {
  const std::optional<StyleSetting> &outputs =
      getNamedStyles().at(style).outputs;
  if (!outputs || outputs->wanted == Placement::replicate())
    return false;
  if (!space.mayGiveShards)
    return true;
  llvm::StringSet<> sharded;
  for (auto [site, type] : llvm::zip_equal(space.sites, draft.types))
    if (site.isParameter() && type)
      sharded.insert_range(llvm::make_first_range(site.names));
  for (const auto &[path, each] : space.excerpt.modules)
    if (space.excerpt.getFirstPath(path) == module)
      for (CallOp call : each.calls)
        if (leaks(call, space, sharded))
          return true;
  return false;
}
