//===- Program.h - A compiled program, loaded -------------------*- C++ -*-===//
//
// Loads a program's shared object, and finds its entry points. The format, the
// CPU features and the checksum are checked first, so that the dynamic loader
// never runs the code of a program that is refused.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CORE_PROGRAM_H
#define DTENSOR_LIB_RUNTIME_CORE_PROGRAM_H

#include "Core/Manifest.h"
#include "Core/ProgramFile.h"
#include "dtensor/Runtime/ProgramABI.h"

#include <span>

namespace dtensor::runtime {

/// Returns the function that a program with this manifest gets for the import
/// `name`, or null if there is none.
using ImportResolver = void *(*)(const Manifest &manifest,
                                 const std::string &name);

class Program {
public:
  /// Loads the program and fills its table of imports through `resolve`.
  Program(const std::string &path, ImportResolver resolve);

  const Manifest &getManifest() const { return manifest; }
  const char *getManifestText() const { return manifestText.c_str(); }
  const void *getConstants() const { return constants; }
  const void *getDeviceCode() const { return deviceCode; }
  std::span<void *const> getImports() const { return imports; }

  /// Fills `extents` and returns the bytes of workspace that `sizes` need. If
  /// `regionBytes` is not empty, sets the elements that depend on the sizes.
  size_t measure(std::span<const int64_t> sizes, std::span<int64_t> extents,
                 std::span<int64_t> regionBytes = {}) const;
  /// Fills the table of imports again. `isObserved` says that the new functions
  /// report to an observer, which must then see every call: no run is replayed.
  void resolveImports(ImportResolver resolve, bool isObserved);
  bool isObserved() const { return hasObserver; }
  int32_t call(DTensorFrame &frame) const { return entry(&frame); }

private:
  struct Unload {
    void operator()(void *handle) const;
  };

  void load();
  void *getSymbol(const char *name) const;

  /// Stays open while the library is loaded. The loader knows the library by
  /// this file's descriptor number, which must not be reused meanwhile.
  ProgramFile file;
  std::unique_ptr<void, Unload> library;
  std::string manifestText;
  Manifest manifest;
  const void *constants = nullptr, *deviceCode = nullptr;
  std::span<void *> imports;
  bool hasObserver = false;
  int32_t (*entry)(DTensorFrame *) = nullptr;
  int64_t (*measureEntry)(const int64_t *, int64_t *) = nullptr;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CORE_PROGRAM_H
