//===- Memory.h - What the device may touch ---------------------*- C++ -*-===//
//
// Device memory is host memory that was allocated or registered through CUDA.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_MEMORY_H
#define DTENSOR_TEST_CUDADOUBLE_MEMORY_H

#include "Api.h"
#include "Support/Handles.h"

#include <map>
#include <memory>
#include <set>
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
  /// `Opened` is device memory of another process.
  enum class Kind { Device, Pinned, Registered, Opened };
  struct Allocation {
    bool isOnDevice() const {
      return kind == Kind::Device || kind == Kind::Opened;
    }

    Range range;
    Kind kind;
    int device = currentDevice;
    /// The pages that hold it, unless the caller owns them.
    dtensor::runtime::Mapping pages = {};
    /// The file behind those pages, once it has been shared.
    dtensor::runtime::Descriptor file{-1};
  };
  /// What an IPC handle holds.
  struct Export {
    int process, file, device;
    size_t bytes;
  };

  /// New memory has every bit set, which is NaN to floats and -1 to integers.
  void *allocate(size_t bytes, Kind kind);
  void add(Range range, Kind kind);
  void remove(void *data, Kind kind);

  /// Returns the device allocations of exactly `bytes` bytes.
  std::vector<void *> list(size_t bytes) const;

  Export share(void *data);
  void *open(const Export &exported);
  /// Returns false if it was enabled already.
  bool enablePeerAccess(int device, int peer) {
    return peers.emplace(device, peer).second;
  }

  /// The allocation that holds all of `range`. Refuses if there is none.
  Range find(Range range, std::string_view user) const {
    return getAllocation(range, user).range;
  }
  /// Like `find`, but also refuses memory that `device` has no access to.
  const Allocation &findFrom(int device, Range range,
                             std::string_view user) const;

private:
  const Allocation &getAllocation(Range range, std::string_view user) const;

  std::map<uintptr_t, Allocation> allocations;
  std::set<std::pair<int, int>> peers;
};

/// The memory that one kernel, copy or library call has read and written.
class Footprint {
public:
  /// Refuses a range that is not device memory.
  /// Two accesses that are both atomic across devices do not conflict.
  void add(Range range, bool isWrite, std::string_view user,
           bool isSystemAtomic = false);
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
  struct Access {
    Range range;
    bool isWrite, isSystemAtomic;
  };
  std::vector<Access> accesses;
};

} // namespace cuda_double

/// Returns one of the device allocations of exactly `bytes` bytes, or null. It
/// lets a test reach state that the runtime keeps on the device.
extern "C" void *cudaDoubleFindAllocation(size_t bytes, size_t index);

#endif // DTENSOR_TEST_CUDADOUBLE_MEMORY_H
