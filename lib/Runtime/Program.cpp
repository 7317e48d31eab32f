//===- Program.cpp - A compiled program, loaded ---------------------------===//

#include "Program.h"

#include "Error.h"
#include "Imports.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include <cstring>
#include <filesystem>

using namespace dtensor::runtime;

/// Copies the shared object at `path`, if it is whole: the dynamic loader
/// crashes on one that is cut short.
static void copySharedObject(const std::string &path, int to) {
  Descriptor from(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status;
  if (from.get() < 0 || fstat(from.get(), &status) != 0)
    fail(describeErrno());
  Elf64_Ehdr header;
  if (pread(from.get(), &header, sizeof(header), 0) != sizeof(header) ||
      std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
    fail("it is not a compiled program");

  off_t copied = 0;
  while (copied < status.st_size) {
    ssize_t bytes = sendfile(to, from.get(), &copied, status.st_size - copied);
    if (bytes == 0)
      break;
    if (bytes < 0 && errno != EINTR)
      fail(describeErrno());
  }
  // Linkers put the table of sections last.
  size_t end = header.e_shoff + size_t{header.e_shnum} * header.e_shentsize;
  if (static_cast<size_t>(copied) < end)
    fail("it is truncated: it has ", copied, " bytes of ", end);
}

Program::Program(const std::string &path)
    : copy(memfd_create("dtensor-program", MFD_CLOEXEC)) {
  try {
    load(path);
    resolveImports();
  } catch (const std::exception &error) {
    fail("cannot load '", path, "': ", error.what());
  }
}

void Program::Unload::operator()(void *handle) const { dlclose(handle); }

void *Program::getSymbol(const char *name) const {
  void *address = dlsym(library.get(), name);
  if (!address)
    fail("it is not a compiled program: it does not define ", name);
  return address;
}

void Program::load(const std::string &path) {
  if (copy.get() < 0)
    fail(describeErrno());
  copySharedObject(path, copy.get());
  // A debugger opens this name too, and to it "self" is another process.
  std::filesystem::path name =
      std::filesystem::canonical("/proc/self/fd") / std::to_string(copy.get());
  library.reset(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!library)
    fail(dlerror());

  manifestText = static_cast<const char *>(getSymbol("dtensor_manifest"));
  manifest = Manifest::parse(manifestText);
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
                        std::span<int64_t> extents) const {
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
  int64_t bytes = measureEntry(sizes.data(), extents.data());
  if (bytes < -1) {
    Site check = findSite(manifest.sizeChecks, -2 - bytes);
    fail(check.locate("for these sizes, " + check.what));
  }
  if (bytes < 0)
    fail("the workspace for these sizes is too large to address");
  return bytes;
}

void Program::resolveImports() {
  if (manifest.imports.empty())
    return;
  imports = {static_cast<void **>(getSymbol("dtensor_imports")),
             manifest.imports.size()};
  std::string missing;
  for (size_t i = 0; i < imports.size(); ++i) {
    const std::string &name = manifest.imports[i];
    imports[i] = manifest.isForGpu ? findGpuImport(name) : findCpuImport(name);
    if (!imports[i])
      missing += (missing.empty() ? "" : ", ") + name;
  }
  if (!missing.empty())
    fail("it calls functions that are not in ",
         manifest.isForGpu ? "the CUDA libraries" : "the runtime", ": ",
         missing);
}
