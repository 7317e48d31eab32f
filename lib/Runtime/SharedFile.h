//===- SharedFile.h - The memory that ranks share ---------------*- C++ -*-===//
//
// One sparse POSIX shared-memory file holds all that a world shares. It has a
// name only until every rank has opened it, so no crash can leave it behind
// after that. New memory reads as zeros.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_SHAREDFILE_H
#define DTENSOR_LIB_RUNTIME_SHAREDFILE_H

#include "Handles.h"

#include <string>

namespace dtensor::runtime {

class SharedFile {
public:
  /// What offsets of mappings are multiples of: the largest usual page size.
  static constexpr size_t granularity = 64 << 10;
  static constexpr size_t roundUp(size_t bytes) {
    return (bytes + granularity - 1) / granularity * granularity;
  }

  /// Opens or creates the file, and refuses one that other users can open.
  explicit SharedFile(const std::string &id);

  void unlink() const;

  /// A mapped range may be touched once it is committed. Committing turns a
  /// full /dev/shm into an error, where touching would raise SIGBUS.
  Mapping map(size_t offset, size_t bytes) const;
  void commit(size_t offset, size_t bytes) const;

  /// Takes a lock that the kernel drops when this process ends, however it
  /// ends, and that forked children do not inherit.
  bool tryLock(int index) const;
  bool isLockedByAnotherProcess(int index) const;

private:
  std::string name;
  Descriptor file;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_SHAREDFILE_H
