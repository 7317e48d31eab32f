//===- ModuleTree.cpp - The modules that a graph shows --------------------===//

#include "Plan/ModuleTree.h"

#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"
#include "dtensor/Dialect/DTensor/IR/ModuleAttrs.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

bool isUnwrapping(StringRef path) {
  return path.starts_with("to_local(") || path.starts_with("full_tensor(");
}

std::string joinPath(StringRef path, StringRef name) {
  return (path + (path.empty() || name.empty() ? "" : ".") + name).str();
}

std::pair<StringRef, StringRef> splitPath(StringRef path) {
  return path.contains('.') ? path.rsplit('.') : std::pair(StringRef(), path);
}

static SmallVector<StringRef> getPaths(Attribute list) {
  auto paths = dyn_cast_if_present<ArrayAttr>(list);
  return paths ? llvm::to_vector(paths.getAsValueRange<StringAttr>())
               : SmallVector<StringRef>();
}

static void addParameter(Attribute paths, Type type, ModuleTree &modules) {
  if (!isGlobal(type))
    return;
  for (StringRef path : getPaths(paths)) {
    for (StringRef owner = path; !owner.empty();) {
      owner = splitPath(owner).first;
      StringRef name = owner.empty() ? path : path.substr(owner.size() + 1);
      if (!name.empty())
        modules[owner.str()].parameters[name.str()] =
            cast<RankedTensorType>(type);
    }
  }
}

ModuleTree findModules(ModuleOp graph) {
  ModuleTree modules;
  graph.walk([&](CallOp call) {
    if (!isUnwrapping(call.getPath()))
      modules[call.getPath().str()].calls.push_back(call);
  });
  graph.walk([&](Operation *op) {
    if (ArrayAttr paths = getConstantPaths(op))
      addParameter(paths, getConstantElements(op).getType(), modules);
  });
  for (func::FuncOp function : graph.getOps<func::FuncOp>()) {
    for (auto [index, type] : llvm::enumerate(function.getArgumentTypes()))
      addParameter(function.getArgAttr(index, attr_names::parameter), type,
                   modules);
    for (auto [name, flag] :
         {std::pair(attr_names::embeddings, &ModelModule::isEmbedding),
          std::pair(attr_names::transposed, &ModelModule::isTransposed),
          std::pair(attr_names::opaque, &ModelModule::isOpaque)})
      for (StringRef path : getPaths(function->getAttr(name)))
        if (auto found = modules.find(path); found != modules.end())
          found->second.*flag = true;
  }
  return modules;
}

Placement splitParameter(WeightSplit split, const ModelModule &owner,
                         StringRef name) {
  int64_t rank = owner.parameters.find(name)->second.getRank();
  if (rank == 0 || (name == "bias" && !split.byOutputs))
    return Placement::replicate();
  int64_t dim = rank - (split.byOutputs == owner.isTransposed ? 1 : 2);
  Placement placement = Placement::shard(std::max<int64_t>(dim, 0));
  placement.outer = split.parts;
  return placement;
}

std::map<std::string, Placement>
splitWeights(WeightSplit split, const ModuleTree &modules, StringRef path) {
  std::map<std::string, Placement> placements;
  const auto &parameters = modules.find(path)->second.parameters;
  for (const std::string &parameter : llvm::make_first_range(parameters)) {
    auto [child, name] = splitPath(parameter);
    auto owner = modules.find(joinPath(path, child));
    auto weight = parameters.find(joinPath(child, "weight"));
    if ((name == "weight" || name == "bias") && weight != parameters.end() &&
        weight->second.getRank() == 2 && owner != modules.end() &&
        owner->second.parameters.contains(name))
      placements[parameter] = splitParameter(split, owner->second, name);
  }
  return placements;
}

} // namespace mlir::dtensor
