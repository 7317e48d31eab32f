//===- PlanQuery.cpp - What Python asks the compiler about plans ----------===//

#include "PlanQuery.h"

#include "dtensor/Dialect/DTensor/Transforms/Plan/CostFile.h"
#include "dtensor/Dialect/DTensor/Transforms/Plan/PlanFile.h"
#include "dtensor/Dialect/DTensor/Transforms/Plan/StyleNames.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace mlir;
using namespace mlir::dtensor;
namespace json = llvm::json;

static json::Value encodePlacement(Placement placement) {
  if (placement.isShard())
    return json::Array{"shard", placement.dim, placement.outer};
  if (placement.isPartial())
    return json::Array{"partial", stringifyReduction(placement.reduction)};
  return json::Array{"replicate"};
}

static json::Value
encodePlacements(const std::optional<PlacementsRecord> &placements) {
  if (!placements)
    return nullptr;
  if (const auto *alone = std::get_if<Placement>(&*placements))
    return json::Object{{"alone", encodePlacement(*alone)}};
  if (const auto *list = std::get_if<PlacementList>(&*placements))
    return json::Object{
        {"list", json::Array(llvm::map_range(*list, encodePlacement))}};
  json::Object byAxis;
  for (const auto &[axis, placement] : std::get<PlacementsByAxis>(*placements))
    byAxis[axis] = encodePlacement(placement);
  return json::Object{{"by_axis", std::move(byAxis)}};
}

static json::Value encodeLeaf(const LeafRecord &leaf) {
  return json::Object{{"declared", encodePlacements(leaf.declared)},
                      {"wanted", encodePlacements(leaf.wanted)},
                      {"gradient", encodePlacements(leaf.gradient)},
                      {"local", leaf.local}};
}

static json::Value encodeSide(const SideRecord &side) {
  if (side.every)
    return json::Object{{"every", encodeLeaf(*side.every)}};
  json::Array items;
  if (side.length) {
    for (size_t position : llvm::seq(*side.length)) {
      auto found = side.byPosition.find(position);
      items.push_back(found == side.byPosition.end()
                          ? json::Value(nullptr)
                          : encodeLeaf(found->second));
    }
    return json::Object{{"list", std::move(items)}};
  }
  if (side.isEmpty())
    return nullptr;
  for (const auto &[name, leaf] : side.byName)
    items.push_back(json::Array{name, encodeLeaf(leaf)});
  for (const auto &[position, leaf] : side.byPosition)
    items.push_back(json::Array{position, encodeLeaf(leaf)});
  return json::Object{{"each", std::move(items)}};
}

static json::Value encodeEntry(const PlanFileEntry &entry) {
  if (const auto *name = std::get_if<std::string>(&entry.style))
    return json::Array{entry.key, *name};
  const auto &record = std::get<BoundaryRecord>(entry.style);
  json::Object parameters;
  for (const auto &[name, placements] : record.parameters)
    parameters[name] = encodePlacements(placements);
  return json::Array{entry.key,
                     json::Object{{"parameters", std::move(parameters)},
                                  {"inputs", encodeSide(record.inputs)},
                                  {"outputs", encodeSide(record.outputs)}}};
}

static json::Value encodeSetting(const std::optional<StyleSetting> &setting) {
  if (!setting)
    return nullptr;
  return encodeLeaf(
      {setting->declared, setting->wanted, std::nullopt, setting->local});
}

static json::Value encodeStyles() {
  json::Object styles;
  for (const auto &[name, style] : getNamedStyles()) {
    json::Object record{{"inputs", encodeSetting(style.inputs)},
                        {"outputs", encodeSetting(style.outputs)}};
    if (const auto *split = std::get_if<WeightSplit>(&style.parameters))
      record["split"] = json::Object{{"by_outputs", split->byOutputs},
                                     {"parts", split->parts}};
    else
      record["placement"] =
          encodePlacement(std::get<Placement>(style.parameters));
    styles[name] = std::move(record);
  }
  return styles;
}

static llvm::Expected<std::string> readStyleAxis(StringRef input) {
  auto file = llvm::MemoryBuffer::getFileOrSTDIN(input);
  if (!file)
    return llvm::createFileError(input, file.getError());
  auto names = json::parse<std::vector<std::string>>((*file)->getBuffer());
  if (!names)
    return names.takeError();
  llvm::Expected<unsigned> axis =
      findStyleAxis(llvm::to_vector_of<StringRef>(*names));
  if (!axis)
    return axis.takeError();
  return (*names)[*axis];
}

static FailureOr<json::Value> readCosts(StringRef input, MLIRContext *context) {
  FailureOr<std::vector<CostField>> fields = readCostFile(input, context);
  if (failed(fields))
    return failure();
  json::Object costs;
  for (const CostField &field : *fields)
    costs[field.name] = field.value;
  return json::Value(std::move(costs));
}

FailureOr<json::Value> dtensor::answerPlanQuery(PlanQuery query,
                                                StringRef input,
                                                MLIRContext *context) {
  if (query == PlanQuery::Styles)
    return encodeStyles();
  if (query == PlanQuery::Costs)
    return readCosts(input, context);
  if (query == PlanQuery::Axis) {
    llvm::Expected<std::string> axis = readStyleAxis(input);
    if (!axis)
      return emitError(UnknownLoc::get(context), toString(axis.takeError()));
    return json::Value(*axis);
  }
  FailureOr<std::vector<PlanFileEntry>> entries = readPlanFile(input, context);
  if (failed(entries))
    return failure();
  return json::Value(json::Array(llvm::map_range(*entries, encodeEntry)));
}
