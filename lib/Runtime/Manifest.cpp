//===- Manifest.cpp - What a program says about itself --------------------===//

#include "Manifest.h"

#include "Error.h"
#include "dtensor/Runtime/ProgramABI.h"

#include <nlohmann/json.hpp>

#include <algorithm>

using namespace dtensor::runtime;
using nlohmann::json;

std::string Site::locate(const std::string &problem) const {
  return concat(source, source.empty() ? "" : ": ", problem,
                module.empty() ? "" : concat(" (in '", module, "')"));
}

Site dtensor::runtime::findSite(const std::vector<Site> &sites, int64_t index) {
  return index >= 0 && index < std::ssize(sites) ? sites[index]
                                                 : Site{"the program", {}, {}};
}

bool Manifest::hasChecks() const {
  return std::ranges::any_of(sites, [&](const Site &site) {
    return std::ranges::count(imports, site.what) == 0;
  });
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

static void readGpuKeys(const json &root, Manifest &manifest) {
  root.at("chip").get_to(manifest.chip);
  std::istringstream chips(manifest.chip);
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
  if (root.at("format") != static_cast<int>(DTENSOR_PROGRAM_FORMAT))
    fail("it has format ", root.at("format"), " and this runtime reads format ",
         DTENSOR_PROGRAM_FORMAT, "; compile it again");
  const json &target = root.at("target");
  if (target != "cpu" && target != "gpu")
    fail("it is for the unknown target ", target);

  Manifest manifest;
  manifest.isForGpu = target == "gpu";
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
        {size.at("name"), size.at("range").at(0), size.at("range").at(1)});
  for (const char *side : {"arguments", "results"})
    for (const json &tensor : root.at(side))
      if (tensor.contains("shape"))
        for (const json &extent : tensor.at("shape"))
          manifest.numSymbolicExtents += extent.is_null();
  manifest.workspaceBytes = toSize(root.at("workspace_bytes"), "the workspace");
  manifest.constantBytes = toSize(root.at("constant_bytes"), "the constants");
  root.at("imports").get_to(manifest.imports);
  root.at("groups").get_to(manifest.groups);
  for (const std::vector<size_t> &group : manifest.groups)
    for (size_t axis : group)
      if (axis >= manifest.mesh.size())
        fail("it communicates along axis ", axis, " of a mesh that has ",
             manifest.mesh.size());
  manifest.sites = readSites(root.at("sites"));
  manifest.sizeChecks = readSites(root.value("size_checks", json::array()));
  return manifest;
}

Manifest Manifest::parse(const char *text) {
  try {
    return read(json::parse(text));
  } catch (const json::exception &error) {
    fail("its manifest is malformed: ", error.what());
  }
}
