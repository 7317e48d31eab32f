//===- BufferChecker.h - Refusing buffers before a run ----------*- C++ -*-===//
//
// Compiled code assumes that its buffers are not null, are aligned and do not
// overlap. This checks that before each run. It cannot check that a buffer is
// as long as its shard, so the caller is trusted on that.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CORE_BUFFERCHECKER_H
#define DTENSOR_LIB_RUNTIME_CORE_BUFFERCHECKER_H

#include "Core/Manifest.h"

#include <span>

namespace dtensor::runtime {

class BufferChecker {
public:
  explicit BufferChecker(const Manifest &manifest) : manifest(manifest) {}

  /// Works out the size in bytes of each shard of the rank at `coordinates`.
  /// `extents` is what `dtensor_measure` wrote for the current symbolic sizes.
  void resize(std::span<const int64_t> coordinates,
              std::span<const int64_t> extents);

  /// Fails unless the program can run on `buffers`. With `inStages`, the
  /// results that have a stage are skipped, since they get their memory during
  /// the run.
  void check(std::span<void *const> buffers, bool inStages);

  size_t getBytes(size_t buffer) const { return bytes[buffer]; }

private:
  struct Extent {
    uintptr_t begin, end;
    size_t buffer;
  };

  std::string describe(size_t buffer) const;
  [[noreturn]] void refuseOverlap(size_t result, size_t other) const;

  const Manifest &manifest;
  std::vector<size_t> bytes;
  /// The results' ranges, sorted by address. It is a field so that a check
  /// allocates nothing.
  std::vector<Extent> written;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CORE_BUFFERCHECKER_H
