//===- Draft.cpp - A plan while it is being chosen ------------------------===//

#include "AutoPlan/Draft.h"

#include "Graph.h"
#include "Plan/PlanEntries.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::dtensor;

PlanSpace::PlanSpace(const Excerpt &excerpt, bool mayGiveShards)
    : excerpt(excerpt), mayGiveShards(mayGiveShards) {
  ModuleOp module = excerpt.module.get();
  PlanOp given = *module.getOps<PlanOp>().begin();
  mesh = given.getMesh();
  PlanIndex plan(given);
  func::FuncOp function = getGraph(module);

  auto isPlanned = [&](StringRef path) {
    auto [owner, name] = splitPath(path);
    if (!plan.lookup(owner).empty())
      return true;
    while (!owner.empty()) {
      owner = splitPath(owner).first;
      name = owner.empty() ? path : path.drop_front(owner.size() + 1);
      for (BoundaryOp entry : plan.lookup(owner))
        if (DictionaryAttr placed = entry.getParametersAttr();
            placed && (placed.contains(name) || placed.contains("*")))
          return true;
    }
    return false;
  };
  returnsWholeTensors = plan.lookup("").empty();
  for (BlockArgument argument : function.getArguments()) {
    SmallVector<StringRef> paths = getParameterPaths(argument);
    bool hasLayout =
        isPlaced(argument.getType()) ||
        function.getArgAttr(argument.getArgNumber(), attr_names::layout);
    if (paths.empty())
      returnsWholeTensors &= !function.getArgAttr(argument.getArgNumber(),
                                                  attr_names::distributed);
    else if (!hasLayout && llvm::none_of(paths, isPlanned))
      addSite(Site::Kind::Parameter, argument.getType(),
              llvm::map_to_vector(paths, splitPath));
  }

  function.walk<WalkOrder::PreOrder>([&](CallOp call) {
    StringRef path = call.getPath();
    if (path.empty() || isUnwrapping(path) || !plan.lookup(path).empty() ||
        excerpt.modules.find(path)->second.isOpaque)
      return;
    for (auto [name, input] :
         llvm::zip_equal(getLeafNames(call, Side::Inputs), call.getInputs()))
      addSite(Site::Kind::Input, input.getType(), {{path, name}});
    for (auto [name, output] :
         llvm::zip_equal(getLeafNames(call, Side::Outputs), call.getOutputs()))
      addSite(Site::Kind::Output, output.getType(), {{path, name}});
  });
}

void PlanSpace::addSite(Site::Kind kind, Type type,
                        ArrayRef<std::pair<StringRef, StringRef>> names) {
  if (!isUnplaced(type))
    return;
  Site site = {kind, cast<RankedTensorType>(type), {}};
  for (auto [module, name] : names) {
    std::string first = excerpt.getFirstPath(module);
    // Layers that are alike may differ in a parameter that they do not use.
    auto owner = excerpt.modules.find(first);
    if (name.empty() || owner == excerpt.modules.end() ||
        (site.isParameter() && !owner->second.parameters.contains(name)))
      continue;
    if (numbers.try_emplace({kind, first, name.str()}, sites.size()).second)
      site.names.emplace_back(first, name);
  }
  if (!site.names.empty())
    sites.push_back(std::move(site));
}

std::optional<unsigned> PlanSpace::findSite(Site::Kind kind, StringRef module,
                                            StringRef name) const {
  auto found = numbers.find({kind, excerpt.getFirstPath(module), name.str()});
  return found == numbers.end() ? std::nullopt : std::optional(found->second);
}

std::optional<unsigned> PlanSpace::findSite(BlockArgument parameter) const {
  SmallVector<StringRef> paths = getParameterPaths(parameter);
  if (paths.empty())
    return std::nullopt;
  auto [module, name] = splitPath(paths.front());
  return findSite(Site::Kind::Parameter, module, name);
}

RankedTensorType PlanSpace::approximate(unsigned site,
                                        RankedTensorType placed) const {
  // A module that is called twice may get tensors of different ranks.
  if (placed.getRank() != sites[site].type.getRank())
    return {};
  Layout layout = getLayout(placed);
  for (DimSplit &split : layout.dims) {
    // The compiler restores a `unit` by itself. An activation's `outer` may
    // not divide its size in another call.
    split.unit = 1;
    if (split.outer != 1 && !sites[site].isParameter())
      return {};
    // PyTorch's strided shards are reliable on one axis only.
    if (split.axes.size() > 1)
      split.outer = 1;
  }
  if (layout.isPartial() || (sites[site].isParameter() && !layout.isSharded()))
    return {};
  return getPlacedType(sites[site].type, mesh, layout);
}

PlacementsRecord PlanSpace::spell(RankedTensorType placed) const {
  SmallVector<Placement> placements = getLayout(placed).toPlacements();
  if (placements.size() == 1 || getLayout(placed).isReplicated())
    return placements.front();
  PlacementsByAxis byAxis;
  for (auto [name, placement] : llvm::zip_equal(mesh.getNames(), placements))
    if (!placement.isReplicate())
      byAxis[name.str()] = placement;
  return byAxis;
}

std::map<std::string, BoundaryRecord>
PlanSpace::getRecords(const Draft &draft) const {
  std::map<std::string, BoundaryRecord> records;
  for (auto [site, type] : llvm::zip_equal(sites, draft.types)) {
    if (!type)
      continue;
    for (const auto &[module, name] : site.names) {
      BoundaryRecord &record = records[module];
      if (site.isParameter()) {
        record.parameters[name] = spell(type);
        continue;
      }
      SideRecord &side =
          site.kind == Site::Kind::Input ? record.inputs : record.outputs;
      // In a plan file, these names would be read as the fields of a setting.
      if (!llvm::is_contained({"declared", "wanted", "local", "gradient"},
                              name))
        side.byName[name].wanted = spell(type);
    }
  }
  return records;
}

/// The styles that a search may choose. Where several fit, the first is best.
static constexpr StringRef usualStyles[] = {"colwise", "packed_colwise",
                                            "colwise_gather_output", "rowwise",
                                            "rowwise_split_input"};
static constexpr StringRef embeddingStyles[] = {"embedding_rowwise",
                                                "embedding_colwise"};
static constexpr StringRef parameterStyles[] = {
    "colwise", "rowwise", "packed_colwise", "grouped_gemm"};

SmallVector<StringRef> PlanSpace::findStyles(const Draft &draft,
                                             StringRef module) const {
  const ModelModule &owner = excerpt.modules.find(module)->second;
  // On several axes, `parallelize_module` takes no names.
  if (module.empty() || mesh.getNumAxes() != 1)
    return {};
  auto fits = [&](StringRef style) {
    std::optional<BoundaryRecord> record =
        llvm::expectedToOptional(expandStyle(style, module, excerpt.modules));
    return record && llvm::all_of(owner.parameters, [&](const auto &parameter) {
             std::optional<unsigned> site =
                 findSite(Site::Kind::Parameter, module, parameter.first);
             if (!site)
               return false;
             RankedTensorType type = draft.types[*site];
             Placement placement =
                 type ? std::get<Placement>(spell(type)) : Placement();
             return placement ==
                    std::get<Placement>(record->parameters[parameter.first]);
           });
  };
  return llvm::filter_to_vector(owner.isEmbedding ? ArrayRef(embeddingStyles)
                                                  : ArrayRef(usualStyles),
                                fits);
}

/// If `record` only places parameters, and a style's name places each of them
/// alike, returns an entry for each.
static std::vector<PlanFileEntry> nameParameters(const BoundaryRecord &record,
                                                 StringRef path,
                                                 const ModelModule &module,
                                                 Location loc) {
  if (!record.inputs.isEmpty() || !record.outputs.isEmpty())
    return {};
  std::vector<PlanFileEntry> entries;
  for (const auto &[name, placements] : record.parameters) {
    const StringRef *style =
        llvm::find_if(parameterStyles, [&](StringRef each) {
          const auto &how = getNamedStyles().at(each).parameters;
          const auto *split = std::get_if<WeightSplit>(&how);
          return std::get<Placement>(placements) ==
                 (split ? splitParameter(*split, module, name)
                        : std::get<Placement>(how));
        });
    if (style == std::end(parameterStyles) ||
        module.parameters.find(name)->second.getRank() < 2)
      return {};
    entries.push_back({escapePath(joinPath(path, name)), loc, style->str()});
  }
  return entries;
}

std::vector<PlanFileEntry>
PlanSpace::getEntries(const Draft &draft, const ModuleTree &modules) const {
  std::map<std::string, BoundaryRecord> records = getRecords(draft);
  auto root = modules.find("");
  if (!records.empty() && returnsWholeTensors && root != modules.end() &&
      !root->second.calls.empty() && !root->second.isOpaque)
    records[""].outputs.every =
        LeafRecord{std::nullopt, Placement::replicate(), std::nullopt, true};

  llvm::StringMap<SmallVector<StringRef>> alike;
  for (const std::string &path : llvm::make_first_range(modules))
    alike[excerpt.getFirstPath(path)].push_back(path);
  // Layer 9 comes before layer 10.
  for (auto &group : alike)
    llvm::sort(group.second, [](StringRef a, StringRef b) {
      return std::pair(a.size(), a) < std::pair(b.size(), b);
    });
  std::vector<PlanFileEntry> entries;
  Location loc = UnknownLoc::get(mesh.getContext());
  auto addEntries = [&](const std::string &first) {
    auto record = records.extract(first);
    for (StringRef path : record ? alike[first] : SmallVector<StringRef>()) {
      std::vector<PlanFileEntry> named;
      if (auto style = draft.styles.find(first); style != draft.styles.end())
        named = {{escapePath(path), loc, style->second.str()}};
      else if (mesh.getNumAxes() == 1)
        named = nameParameters(record.mapped(), path,
                               modules.find(path)->second, loc);
      if (named.empty())
        named = {{escapePath(path), loc, record.mapped()}};
      llvm::append_range(entries, named);
    }
  };
  // Modules come in the order of their calls, and the model itself is last.
  for (bool takesParameters : {false, true})
    for (const Site &site : sites)
      for (const std::string &module : llvm::make_first_range(site.names))
        if (site.isParameter() == takesParameters && !module.empty())
          addEntries(module);
  addEntries("");
  return entries;
}
