//===- Memory.h - What the device may touch ---------------------*- C++ -*-===//
//
// Device memory is host memory that was allocated or registered through CUDA.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_MEMORY_H
#define DTENSOR_TEST_CUDADOUBLE_MEMORY_H

#include "Api.h"

#include <map>
#include <memory>
#include <vector>

namespace cuda_double {

struct Range {
  Range() = default;
  Range(const void *data, size_t bytes)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + bytes) {}

  template <typename T>
  T *as() const {
    return reinterpret_cast<T *>(begin); // NOLINT(performance-no-int-to-ptr)
  }
  bool contains(Range other) const {
    return begin <= other.begin && other.end <= end && other.begin <= other.end;
  }
  bool overlaps(Range other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  uintptr_t begin = 0, end = 0;
};

std::ostream &operator<<(std::ostream &os, Range range);

class Memory {
public:
  enum class Kind { Device, Pinned, Registered };

  /// New memory has every bit set, which is NaN to floats and -1 to integers.
  void *allocate(size_t bytes, Kind kind);
  void add(Range range, Kind kind);
  void remove(void *data, Kind kind);

  /// The allocation that holds all of `range`. Refuses if there is none.
  Range find(Range range, std::string_view user) const;

private:
  std::map<uintptr_t, std::pair<Range, Kind>> allocations;
};

/// The memory that one kernel, copy or library call has read and written.
class Footprint {
public:
  /// Refuses a range that is not device memory.
  void add(Range range, bool isWrite, std::string_view user);
  void add(const Footprint &other) {
    accesses.insert(accesses.end(), other.accesses.begin(),
                    other.accesses.end());
  }
  /// A range that both touch and one writes, or an empty one.
  Range findConflict(const Footprint &other) const;

  /// For a kernel that starts early, what its threads have touched before they
  /// waited for earlier kernels. The whole footprint has those accesses too.
  std::unique_ptr<Footprint> beforeWait;

private:
  std::vector<std::pair<Range, bool>> accesses;
};

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_MEMORY_H
