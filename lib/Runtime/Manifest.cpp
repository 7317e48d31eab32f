//===- Manifest.cpp - What a program says about itself --------------------===//

#include "Manifest.h"

#include "Error.h"
#include "dtensor/Runtime/ProgramABI.h"

#include <nlohmann/json.hpp>

using namespace dtensor::runtime;
using nlohmann::json;

std::string Site::locate(const std::string &problem) const {
  return concat(source, source.empty() ? "" : ": ", problem,
                module.empty() ? "" : concat(" (in '", module, "')"));
}

static size_t toSize(const json &value, const char *name) {
  if (!value.is_number_unsigned())
    fail("its manifest has ", value, " for ", name);
  return value;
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
  for (const json &site : root.at("sites"))
    manifest.sites.push_back(
        {site.at("what"), site.at("module"), site.at("source")});
  return manifest;
}

Manifest Manifest::parse(const char *text) {
  try {
    return read(json::parse(text));
  } catch (const json::exception &error) {
    fail("its manifest is malformed: ", error.what());
  }
}
