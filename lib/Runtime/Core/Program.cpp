//===- Program.cpp - A compiled program, loaded ---------------------------===//

#include "Core/Program.h"

#include "Support/CpuFeatures.h"
#include "Support/Error.h"

#include <dlfcn.h>

#include <algorithm>

using namespace dtensor::runtime;

static void checkProcessor(const Manifest &manifest) {
  std::string missing;
  for (const std::string &feature : manifest.features)
    if (!hasCpuFeature(feature))
      missing += (missing.empty() ? "" : ", ") + feature;
  if (!missing.empty())
    fail("it is for the CPU '", manifest.chip, "', and this one lacks ",
         missing, "; compile it again on this host");
}

Program::Program(const std::string &path, ImportResolver resolve) try
    : file(path), manifestText(file.readManifest()),
      manifest(Manifest::parse(manifestText)) {
  checkProcessor(manifest);
  file.checkSeal();
  load();
  resolveImports(resolve, /*isObserved=*/false);
} catch (const std::exception &error) {
  fail("cannot load '", path, "': ", error.what());
}

void Program::Unload::operator()(void *handle) const { dlclose(handle); }

void *Program::getSymbol(const char *name) const {
  void *address = dlsym(library.get(), name);
  if (!address)
    fail("it is not a compiled program: it does not define ", name);
  return address;
}

void Program::load() {
  library.reset(dlopen(file.getPath().c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!library)
    fail(dlerror());
  entry = reinterpret_cast<decltype(entry)>(getSymbol("dtensor_main"));
  if (manifest.constantBytes > 0)
    constants = getSymbol("dtensor_constants");
  if (!manifest.kernels.empty())
    deviceCode = getSymbol("dtensor_device_code");
  if (!manifest.sizes.empty())
    measureEntry =
        reinterpret_cast<decltype(measureEntry)>(getSymbol("dtensor_measure"));
}

size_t Program::measure(std::span<const int64_t> sizes,
                        std::span<int64_t> extents,
                        std::span<int64_t> regionBytes) const {
  if (sizes.size() != manifest.sizes.size())
    fail("the program has ", manifest.sizes.size(), " symbolic sizes, but got ",
         sizes.size());
  if (extents.size() != manifest.numSymbolicExtents)
    fail("the program has ", manifest.numSymbolicExtents,
         " symbolic extents, but got room for ", extents.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto &[name, low, high] = manifest.sizes[i];
    if (sizes[i] < low || sizes[i] >= high)
      fail("the size '", name, "' is ", sizes[i], ", but must be in [", low,
           ", ", high, ")");
  }
  if (!measureEntry)
    return manifest.workspaceBytes;
  // Static, so that new sizes allocate nothing.
  static thread_local std::vector<int64_t> measured;
  measured.resize(extents.size() + manifest.regions.size());
  int64_t bytes = measureEntry(sizes.data(), measured.data());
  if (bytes < -1) {
    Site check = findSite(manifest.sizeChecks, -2 - bytes);
    fail(check.locate("for these sizes, " + check.what));
  }
  if (bytes < 0)
    fail("the workspace for these sizes is too large to address");
  std::copy_n(measured.data(), extents.size(), extents.data());
  std::copy_n(measured.data() + extents.size(), regionBytes.size(),
              regionBytes.data());
  return bytes;
}

void Program::resolveImports(ImportResolver resolve, bool isObserved) {
  hasObserver = isObserved;
  if (manifest.imports.empty())
    return;
  imports = {static_cast<void **>(getSymbol("dtensor_imports")),
             manifest.imports.size()};
  std::string missing;
  for (size_t i = 0; i < imports.size(); ++i) {
    const std::string &name = manifest.imports[i];
    imports[i] = resolve(manifest, name);
    if (!imports[i])
      missing += (missing.empty() ? "" : ", ") + name;
  }
  if (!missing.empty())
    fail("it calls functions that are not in ",
         manifest.isForGpu ? "the CUDA libraries" : "the runtime", ": ",
         missing);
}
