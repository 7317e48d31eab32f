//===- Manifest.cpp - What a program says about itself --------------------===//

#include "Core/Manifest.h"

#include "Support/Error.h"
#include "dtensor/Runtime/ProgramABI.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <tuple>

using namespace dtensor::runtime;
using nlohmann::json;

/// The oldest format of a stored program that this runtime still runs.
static constexpr size_t oldestFormat = 1;

std::string Site::locate(const std::string &problem) const {
  return concat(source, source.empty() ? "" : ": ", problem,
                module.empty() ? "" : concat(" (in '", module, "')"));
}

Site dtensor::runtime::findSite(const std::vector<Site> &sites, int64_t index) {
  return index >= 0 && index < std::ssize(sites) ? sites[index]
                                                 : Site{"the program", {}, {}};
}

bool Manifest::calls(std::string_view import) const {
  return std::ranges::count(imports, import) > 0;
}

bool Manifest::hasChecks() const {
  return std::ranges::any_of(
      sites, [&](const Site &site) { return !calls(site.what); });
}

static size_t toSize(const json &value, const char *name) {
  if (!value.is_number_unsigned())
    fail("its manifest has ", value, " for ", name);
  return value;
}

static std::vector<Site> readSites(const json &list) {
  std::vector<Site> sites;
  for (const json &site : list)
    sites.push_back({site.at("what"), site.at("module"), site.at("source")});
  return sites;
}

static int64_t toExtent(const json &value, const char *name, size_t least = 0) {
  size_t extent = toSize(value, name);
  if (extent < least || extent > INT64_MAX)
    fail("its manifest has ", value, " for ", name);
  return static_cast<int64_t>(extent);
}

/// Returns the type of this name, and its size in bytes.
static std::pair<DTensorElementType, size_t> readType(const std::string &type) {
  static const std::map<std::string, std::pair<DTensorElementType, size_t>>
      known = {{"bool", {DTENSOR_BOOL, 1}}, {"i8", {DTENSOR_I8, 1}},
               {"i16", {DTENSOR_I16, 2}},   {"i32", {DTENSOR_I32, 4}},
               {"i64", {DTENSOR_I64, 8}},   {"f16", {DTENSOR_F16, 2}},
               {"bf16", {DTENSOR_BF16, 2}}, {"f32", {DTENSOR_F32, 4}},
               {"f64", {DTENSOR_F64, 8}}};
  auto found = known.find(type);
  if (found == known.end())
    fail("its manifest has the unknown type '", type, "'");
  return found->second;
}

static TensorRecord readTensor(const json &record, size_t numAxes) {
  TensorRecord tensor;
  tensor.name = record.value("name", "");
  if (!record.contains("shape"))
    return tensor;
  std::tie(tensor.elementType, tensor.elementBytes) =
      readType(record.at("dtype"));
  for (const json &extent : record.at("shape"))
    tensor.shape.push_back(extent.is_null()
                               ? std::nullopt
                               : std::optional(toExtent(extent, "an extent")));
  json placements = record.value("placements", json::array());
  for (size_t axis = 0; axis < numAxes; ++axis)
    if (axis >= placements.size() ||
        placements.at(axis).at("kind") == "replicate")
      tensor.replicatedAxes.push_back(axis);
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    const json &place = placements.at(axis);
    if (place.at("kind") != "shard")
      continue;
    TensorRecord::Split split{axis, toSize(place.at("dim"), "a dimension"), 0,
                              toExtent(place.at("order"), "an order")};
    if (axis >= numAxes || split.dim >= tensor.shape.size() ||
        __builtin_mul_overflow(toExtent(place.at("outer"), "a factor", 1),
                               toExtent(place.at("unit"), "a unit", 1),
                               &split.blockExtent))
      fail("the placement ", place, " does not fit '", tensor.name, "'");
    tensor.splits.push_back(split);
  }
  std::ranges::sort(tensor.splits, {}, [](const TensorRecord::Split &split) {
    return std::pair(split.order, split.axis);
  });
  bool extends = record.contains("extends") && !record.contains("writes");
  if (record.value("in_place", false))
    tensor.inPlaceOf =
        toSize(record.at(extends ? "extends" : "writes"), "a written argument");
  tensor.hasStage = record.contains("stage");
  return tensor;
}

static std::vector<size_t> readGroup(const json &group, size_t numAxes) {
  std::vector<size_t> axes;
  for (const json &axis : group.get_ref<const json::array_t &>()) {
    axes.push_back(toSize(axis, "an axis of a group"));
    if (axes.back() >= numAxes)
      fail("it communicates along axis ", axis, " of a mesh that has ",
           numAxes);
  }
  return axes;
}

static void readConstantShards(const json &list, Manifest &manifest) {
  size_t end = 0;
  for (const json &each : list) {
    const ConstantShards &shards = manifest.constantShards.emplace_back(
        toSize(each.at("offset"), "the offset of a constant"),
        toSize(each.at("bytes"), "the size of a constant"),
        readGroup(each.at("axes"), manifest.mesh.size()));
    size_t bytes = shards.bytes;
    bool overflows = false;
    for (size_t axis : shards.axes)
      overflows |= __builtin_mul_overflow(bytes, manifest.mesh[axis], &bytes);
    if (overflows || shards.offset < end ||
        __builtin_add_overflow(shards.offset, bytes, &end) ||
        end > manifest.constantBytes)
      fail("its sharded constants overlap, or do not fit in its constants");
  }
}

static void checkFormat(size_t format) {
  if (format > DTENSOR_PROGRAM_FORMAT)
    fail("it has format ", format, " and this runtime reads up to format ",
         DTENSOR_PROGRAM_FORMAT, "; upgrade the runtime, or compile it again");
  if (format < oldestFormat)
    fail("it has format ", format, " and this runtime reads from format ",
         oldestFormat, " on; compile it again");
}

static void readGpuKeys(const json &root, Manifest &manifest) {
  std::istringstream chips(root.at("chip").get<std::string>());
  for (std::string chip; std::getline(chips, chip, ',');) {
    int &capability = manifest.capabilities.emplace_back();
    if (!chip.starts_with("sm_") ||
        !(std::istringstream(chip.substr(3)) >> capability))
      fail("it is for the unknown chip '", chip, "'");
  }
  root.at("kernels").get_to(manifest.kernels);
  manifest.numEvents = toSize(root.at("events"), "the number of events");
}

static Manifest read(const json &root) {
  checkFormat(toSize(root.at("format"), "the format"));
  const json &target = root.at("target");
  if (target != "cpu" && target != "gpu")
    fail("it is for the unknown target ", target);

  Manifest manifest;
  manifest.format = root.at("format");
  manifest.isForGpu = target == "gpu";
  manifest.chip = root.value("chip", "");
  root.value("features", json::array()).get_to(manifest.features);
  if (manifest.isForGpu)
    readGpuKeys(root, manifest);
  for (const json &axis : root.at("mesh")) {
    size_t size = toSize(axis.at("size"), "the size of a mesh axis");
    if (size == 0 ||
        __builtin_mul_overflow(manifest.numRanks, size, &manifest.numRanks))
      fail("its mesh has an axis of size ", size);
    manifest.mesh.push_back(static_cast<int64_t>(size));
  }
  manifest.numArguments = root.at("arguments").size();
  manifest.numResults = root.at("results").size();
  for (const json &size : root.value("sizes", json::array()))
    manifest.sizes.push_back(
        {size.at("name"), toExtent(size.at("range").at(0), "a size's start"),
         toExtent(size.at("range").at(1), "a size's end")});
  for (const char *side : {"arguments", "results"})
    for (const json &record : root.at(side))
      manifest.tensors.push_back(readTensor(record, manifest.mesh.size()));
  for (const TensorRecord &tensor : manifest.tensors)
    for (const std::optional<int64_t> &extent : tensor.shape)
      manifest.numSymbolicExtents += !extent;
  manifest.workspaceBytes = toSize(root.at("workspace_bytes"), "the workspace");
  for (const json &region : root.value("regions", json::array()))
    manifest.regions.push_back({toExtent(region.at("bytes"), "a region's size"),
                                region.contains("stage"),
                                region.value("registered", "")});
  manifest.constantBytes = toSize(root.at("constant_bytes"), "the constants");
  readConstantShards(root.value("constant_shards", json::array()), manifest);
  root.at("imports").get_to(manifest.imports);
  for (const json &group : root.at("groups").get_ref<const json::array_t &>())
    manifest.groups.push_back(readGroup(group, manifest.mesh.size()));
  for (const json &index : root.value("peer_groups", json::array()))
    if (manifest.peerGroups.emplace_back(toSize(index, "a peer group")) >=
        manifest.groups.size())
      fail("its peer group ", index, " is not one of its ",
           manifest.groups.size(), " groups");
  for (const json &each : root.value("collectives", json::array())) {
    manifest.collectives.push_back(
        {{each.at("kind"), each.at("module"), each.at("source")},
         each.at("axes").dump(),
         toSize(each.at("bytes"), "the size of a collective")});
    if (each.contains("peer_limit"))
      manifest.collectives.back().peerLimit =
          toSize(each.at("peer_limit"), "the limit of an exchange");
    manifest.collectives.back().peerStep =
        toSize(each.value("peer_step", json(0U)), "the step of an exchange");
  }
  manifest.sites = readSites(root.at("sites"));
  manifest.sizeChecks = readSites(root.value("size_checks", json::array()));
  return manifest;
}

Manifest Manifest::parse(const std::string &text) {
  try {
    return read(json::parse(text));
  } catch (const json::exception &error) {
    fail("its manifest is malformed: ", error.what());
  }
}
