//===- PlanEntries.cpp - From a plan file to boundaries -------------------===//

#include "Plan/PlanEntries.h"

#include "dtensor/Dialect/DTensor/IR/ModuleAttrs.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::dtensor;
using llvm::createStringError;
using llvm::Error;
using llvm::Expected;

namespace {
/// What a key matched: a module, or one of its own parameters.
struct Target {
  StringRef path;
  StringRef parameter;
};

/// The parameters, inputs and outputs of a `dtensor.boundary`.
using BoundaryAttrs = std::tuple<DictionaryAttr, Attribute, Attribute>;
} // namespace

/// Whether each dot-separated name of `path` matches the glob at the same
/// position in `pattern`. The globs must be valid.
static bool matches(StringRef pattern, StringRef path) {
  auto match = [](StringRef glob, StringRef name) {
    return cantFail(llvm::GlobPattern::create(glob)).match(name);
  };
  return pattern.empty() == path.empty() &&
         llvm::equal(llvm::split(pattern, '.'), llvm::split(path, '.'), match);
}

std::string dtensor::escapePath(StringRef path) {
  std::string pattern;
  for (char c : path)
    pattern += c == '\\'                       ? std::string("\\\\")
               : StringRef("*?[{").contains(c) ? std::string{'[', c, ']'}
                                               : std::string{c};
  return pattern;
}

static bool isLiteral(StringRef pattern) {
  return escapePath(pattern) == pattern;
}

/// Returns the modules that `key` matches, or failing that, the parameters.
static Expected<SmallVector<Target>> findTargets(StringRef key,
                                                 const ModuleTree &modules) {
  for (StringRef name : llvm::split(key, '.'))
    if (Error error = llvm::GlobPattern::create(name).takeError())
      return createStringError("is not a pattern: " +
                               toString(std::move(error)));
  SmallVector<Target> targets;
  SmallVector<StringRef> paths;
  if (auto named = modules.find(key); named != modules.end() && isLiteral(key))
    return SmallVector<Target>{{named->first, ""}};
  for (const std::string &path : llvm::make_first_range(modules)) {
    paths.push_back(path);
    if (matches(key, path))
      targets.push_back({path, ""});
  }
  if (!targets.empty())
    return targets;
  for (const auto &[path, module] : modules)
    for (StringRef name : llvm::make_first_range(module.parameters))
      if (!name.contains('.') && matches(key, joinPath(path, name)))
        targets.push_back({path, name});
  if (!targets.empty())
    return targets;
  return createStringError("matches no module that the graph calls or has "
                           "parameters of; the nearest: " +
                           listNearest(key, paths));
}

SmallVector<std::string> dtensor::getLeafNames(CallOp call, Side side) {
  bool isInputs = side == Side::Inputs;
  if (ArrayAttr names =
          isInputs ? call.getInputNamesAttr() : call.getOutputNamesAttr())
    return llvm::to_vector_of<std::string>(names.getAsValueRange<StringAttr>());
  size_t count = isInputs ? call.getInputs().size() : call.getOutputs().size();
  return llvm::map_to_vector(llvm::seq(count),
                             [](size_t i) { return std::to_string(i); });
}

/// Returns the name of each Python argument or result of `call`, in order. One
/// of them may hold several tensors or none: for `forward(x, rope, mask=None)`
/// this is (x, rope, mask), while the leaves are (x, rope.0, rope.1).
static SmallVector<std::string> getOrder(CallOp call, Side side) {
  if (auto order = call->getAttrOfType<ArrayAttr>(
          side == Side::Inputs ? attr_names::inputOrder
                               : attr_names::outputOrder))
    return llvm::to_vector_of<std::string>(order.getAsValueRange<StringAttr>());
  SmallVector<std::string> order;
  for (StringRef leaf : getLeafNames(call, side))
    if (StringRef head = leaf.split('.').first;
        !llvm::is_contained(order, head))
      order.push_back(head.str());
  return order;
}

static Expected<PlacementsAttr> placeOn(MeshAttr mesh,
                                        const PlacementsRecord &record) {
  SmallVector<Placement> placements(mesh.getNumAxes());
  if (const auto *list = std::get_if<PlacementList>(&record)) {
    if (list->size() != mesh.getNumAxes())
      return createStringError(
          llvm::formatv("{0} is not one placement for each axis of {1}",
                        toString(*list), Attribute(mesh)));
    placements.assign(list->begin(), list->end());
  } else if (const auto *byAxis = std::get_if<PlacementsByAxis>(&record)) {
    for (const auto &[name, placement] : *byAxis) {
      std::optional<unsigned> axis = mesh.findAxis(name);
      if (!axis)
        return createStringError(
            llvm::formatv("{0} has no axis '{1}'", Attribute(mesh), name));
      placements[*axis] = placement;
    }
  } else if (auto alone = std::get<Placement>(record); !alone.isReplicate()) {
    Expected<unsigned> axis =
        findStyleAxis(llvm::to_vector_of<StringRef>(mesh.getNames()));
    if (!axis)
      return axis.takeError();
    placements[*axis] = alone;
  }
  return PlacementsAttr::get(mesh.getContext(), placements);
}

static Expected<LeafAttr> placeLeaf(MeshAttr mesh, const LeafRecord &leaf) {
  PlacementsAttr declared, wanted, gradient;
  for (auto [given, placed] :
       {std::pair(&leaf.declared, &declared), std::pair(&leaf.wanted, &wanted),
        std::pair(&leaf.gradient, &gradient)})
    if (*given)
      if (Error error = placeOn(mesh, **given).moveInto(*placed))
        return error;
  return LeafAttr::get(mesh.getContext(), declared, wanted, leaf.local,
                       gradient);
}

/// Returns the `inputs` or `outputs` attribute of a boundary: one leaf for all
/// tensors, or a dictionary by the names that they have in `calls`. It is null
/// if `record` applies to no tensor.
static Expected<Attribute> resolveSide(const SideRecord &record, MeshAttr mesh,
                                       ArrayRef<CallOp> calls, Side side) {
  // Placements must fit the mesh even if the graph never calls the module.
  LeafAttr every;
  std::map<std::string, LeafAttr> byName;
  std::map<size_t, LeafAttr> byPosition;
  if (record.every)
    if (Error error = placeLeaf(mesh, *record.every).moveInto(every))
      return error;
  for (const auto &[name, leaf] : record.byName)
    if (Error error = placeLeaf(mesh, leaf).moveInto(byName[name]))
      return error;
  for (const auto &[position, leaf] : record.byPosition)
    if (Error error = placeLeaf(mesh, leaf).moveInto(byPosition[position]))
      return error;

  StringRef noun = side == Side::Inputs ? "input" : "result";
  NamedAttrList found;
  for (CallOp call : calls) {
    SmallVector<std::string> order = getOrder(call, side),
                             leaves = getLeafNames(call, side);
    auto lacks = [&](const Twine &key) {
      return createStringError("it has no " + noun + " " + key + "; it has (" +
                               llvm::join(order, ", ") + ")");
    };
    if (side == Side::Outputs && record.length && record.length != order.size())
      return createStringError(
          llvm::formatv("it returns {0} values, but has settings for {1}",
                        order.size(), *record.length));
    std::map<std::string, LeafAttr> named = byName;
    for (auto [position, leaf] : byPosition) {
      if (position >= order.size())
        return lacks(Twine(position));
      named[order[position]] = leaf;
    }
    for (const auto &[name, leaf] : named) {
      auto isCovered = [&](StringRef each) { return covers(name, each); };
      if (!name.empty() && llvm::any_of(leaves, isCovered))
        found.set(name, leaf);
      else if (!llvm::is_contained(order, name))
        return lacks("'" + name + "'");
    }
  }
  if (found.empty())
    return calls.empty() ? Attribute() : Attribute(every);
  return Attribute(found.getDictionary(mesh.getContext()));
}

/// Returns the record that the style `name` stands for on `target`. If `target`
/// is a parameter, the record only places that parameter, and leaves the
/// module's calls alone.
static Expected<BoundaryRecord> expandFor(StringRef name, Target target,
                                          const ModuleTree &modules) {
  const NamedStyle &style = getNamedStyles().at(name);
  const ModelModule &module = modules.find(target.path)->second;
  const auto *split = std::get_if<WeightSplit>(&style.parameters);
  BoundaryRecord record;
  if (!target.parameter.empty()) {
    record.parameters[target.parameter.str()] =
        split ? splitParameter(*split, module, target.parameter)
              : std::get<Placement>(style.parameters);
    return record;
  }

  std::optional<StyleSetting> inputs = style.inputs;
  if (split) {
    for (const auto &[path, placement] :
         splitWeights(*split, modules, target.path))
      record.parameters[path] = placement;
    if (record.parameters.empty() && !module.parameters.empty())
      return createStringError(
          "'" + name +
          "' finds no weight matrix in it; place its parameters with a record");
    // An embedding's inputs are indices, which every rank needs in full.
    if (module.isEmbedding && inputs)
      inputs = {Placement::replicate(), Placement::replicate()};
  } else {
    record.parameters["*"] = std::get<Placement>(style.parameters);
  }
  for (auto [setting, side] : {std::pair(inputs, &record.inputs),
                               std::pair(style.outputs, &record.outputs)})
    if (setting)
      side->every = LeafRecord{setting->declared, setting->wanted, std::nullopt,
                               setting->local};
  return record;
}

/// Returns the attributes of the boundary that `entry` puts on `target`.
static Expected<BoundaryAttrs> resolve(const PlanFileEntry &entry,
                                       Target target, const ModuleTree &modules,
                                       MeshAttr mesh) {
  BoundaryRecord record;
  if (const auto *name = std::get_if<std::string>(&entry.style)) {
    if (Error error = expandFor(*name, target, modules).moveInto(record))
      return error;
  } else if (target.parameter.empty()) {
    record = std::get<BoundaryRecord>(entry.style);
  } else {
    return createStringError("'" + target.parameter +
                             "' is a parameter, which takes a name such as "
                             "\"colwise\"; a record goes on its module");
  }

  const ModelModule &module = modules.find(target.path)->second;
  NamedAttrList parameters;
  for (const auto &[name, placements] : record.parameters) {
    if (name != "*" && !module.parameters.contains(name))
      return createStringError("it has no parameter '" + name + "'");
    Expected<PlacementsAttr> placed = placeOn(mesh, placements);
    if (!placed)
      return placed.takeError();
    parameters.set(name, *placed);
  }
  if (module.isOpaque && !(record.inputs.isEmpty() && record.outputs.isEmpty()))
    return createStringError(
        "its inputs and results could not be recovered from the saved program; "
        "export that again with preserve_module_call_signature=('" +
        target.path + "',)");
  Attribute inputs, outputs;
  if (Error error = resolveSide(record.inputs, mesh, module.calls, Side::Inputs)
                        .moveInto(inputs))
    return error;
  if (Error error =
          resolveSide(record.outputs, mesh, module.calls, Side::Outputs)
              .moveInto(outputs))
    return error;
  return BoundaryAttrs{parameters.empty()
                           ? DictionaryAttr()
                           : parameters.getDictionary(mesh.getContext()),
                       inputs, outputs};
}

LogicalResult dtensor::addEntry(PlanOp plan, const PlanFileEntry &entry,
                                const ModuleTree &modules) {
  auto report = [&] {
    return emitError(entry.loc) << "the plan entry '" << entry.key << "' ";
  };
  Expected<SmallVector<Target>> targets = findTargets(entry.key, modules);
  if (!targets)
    return report() << toString(targets.takeError());
  llvm::MapVector<BoundaryAttrs, SmallVector<StringRef>> groups;
  for (Target target : *targets) {
    Expected<BoundaryAttrs> attrs =
        resolve(entry, target, modules, plan.getMesh());
    if (!attrs)
      return report() << "for the module '" << target.path
                      << "': " << toString(attrs.takeError());
    groups[*attrs].push_back(target.path);
  }

  StringRef pattern = entry.key;
  if (!targets->front().parameter.empty())
    pattern = splitPath(pattern).first;
  auto isMatch = [&](StringRef path) { return matches(pattern, path); };
  size_t matched =
      isLiteral(pattern)
          ? 1
          : llvm::count_if(llvm::make_first_range(modules), isMatch);
  for (BoundaryOp other : plan.getOps<BoundaryOp>())
    matched += isUnwrapping(other.getPattern()) && isMatch(other.getPattern());

  auto builder = OpBuilder::atBlockEnd(plan.getBody());
  for (const auto &[attrs, paths] : groups) {
    auto [parameters, inputs, outputs] = attrs;
    SmallVector<std::string> patterns{pattern.str()};
    if (paths.size() != matched)
      patterns = llvm::map_to_vector(paths, escapePath);
    for (StringRef each : patterns)
      BoundaryOp::create(builder, entry.loc, each, parameters, inputs, outputs);
  }
  return success();
}

Expected<BoundaryRecord> dtensor::expandStyle(StringRef name, StringRef path,
                                              const ModuleTree &modules) {
  return expandFor(name, {path, ""}, modules);
}
