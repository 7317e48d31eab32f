//===- Regions.h - Scratch memory apart from the workspace ------*- C++ -*-===//
//
// A program may keep some temporaries in regions, which the caller can free
// early or the runtime can register with NCCL. A region that nobody provides
// lies after the workspace, so a caller need not know about regions.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CORE_REGIONS_H
#define DTENSOR_LIB_RUNTIME_CORE_REGIONS_H

#include "Core/Manifest.h"

#include <span>

namespace dtensor::runtime {

class Regions {
public:
  /// An address for each region. A null one needs room in the workspace.
  using Addresses = std::vector<void *>;

  explicit Regions(const Manifest &manifest);

  /// Forgets what was provided, and returns the array of the regions' bytes for
  /// Program::measure to fill.
  std::span<int64_t> resize();
  /// Fails if there is no such region.
  int64_t getBytes(int64_t index) const;

  /// See dtensorInstanceProvideRegion.
  void provide(int64_t index, void *memory, int64_t capacity);
  const Addresses &getProvided() const { return provided; }
  /// Returns what was provided, which serves one run only.
  Addresses takeProvided();

  /// The bytes of a workspace of `ownBytes` and of the regions after it.
  size_t getRoom(size_t ownBytes, const Addresses &addresses) const;
  /// Gives those regions their addresses.
  void place(void *workspace, size_t ownBytes, Addresses &addresses) const;

private:
  const Manifest &manifest;
  std::vector<int64_t> bytes;
  Addresses provided;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CORE_REGIONS_H
