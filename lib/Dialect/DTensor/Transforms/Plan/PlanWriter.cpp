//===- PlanWriter.cpp - Writing plan files --------------------------------===//

#include "dtensor/Dialect/DTensor/Transforms/Plan/PlanFile.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace mlir;
using namespace mlir::dtensor;
namespace json = llvm::json;

static json::Value encode(const PlacementsRecord &record) {
  auto spell = [](Placement placement) { return llvm::to_string(placement); };
  if (const auto *alone = std::get_if<Placement>(&record))
    return spell(*alone);
  if (const auto *list = std::get_if<PlacementList>(&record))
    return json::Array(llvm::map_range(*list, spell));
  json::Object byAxis;
  for (const auto &[axis, placement] : std::get<PlacementsByAxis>(record))
    byAxis[axis] = spell(placement);
  return byAxis;
}

static json::Value encode(const LeafRecord &leaf) {
  json::Object fields;
  for (auto [name, given] : {std::pair("declared", &leaf.declared),
                             std::pair("wanted", &leaf.wanted),
                             std::pair("gradient", &leaf.gradient)})
    if (*given)
      fields[name] = encode(**given);
  if (leaf.local)
    fields["local"] = true;
  return fields;
}

static json::Value encode(const SideRecord &side) {
  if (side.every)
    return encode(*side.every);
  json::Object leaves;
  for (const auto &[name, leaf] : side.byName)
    leaves[name] = encode(leaf);
  for (const auto &[position, leaf] : side.byPosition)
    leaves[std::to_string(position)] = encode(leaf);
  return leaves;
}

static json::Value encode(const BoundaryRecord &record) {
  json::Object fields, parameters;
  for (const auto &[name, placements] : record.parameters)
    parameters[name] = encode(placements);
  if (!parameters.empty())
    fields["parameters"] = std::move(parameters);
  if (!record.inputs.isEmpty())
    fields["inputs"] = encode(record.inputs);
  if (!record.outputs.isEmpty())
    fields["outputs"] = encode(record.outputs);
  return fields;
}

void dtensor::writePlanFile(ArrayRef<PlanFileEntry> entries, raw_ostream &os) {
  os << "{";
  llvm::ListSeparator comma(",");
  for (const PlanFileEntry &entry : entries) {
    const auto *name = std::get_if<std::string>(&entry.style);
    os << comma << "\n  " << json::Value(entry.key) << ": "
       << (name ? json::Value(*name)
                : encode(std::get<BoundaryRecord>(entry.style)));
  }
  os << "\n}\n";
}
