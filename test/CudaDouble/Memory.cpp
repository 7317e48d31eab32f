//===- Memory.cpp - What the device may touch -----------------------------===//

#include "Memory.h"

#include <cstring>

using namespace cuda_double;
using dtensor::runtime::Descriptor, dtensor::runtime::Mapping;

/// The alignment of cudaMalloc, which is also the least gap after an
/// allocation.
static constexpr size_t alignment = 256;

std::ostream &cuda_double::operator<<(std::ostream &os, Range range) {
  return os << range.end - range.begin << " bytes at 0x" << std::hex
            << range.begin << std::dec;
}

/// Maps room for `bytes` and a gap on each side: of `file`, or private if that
/// is negative. Returns null if it cannot.
static Mapping mapPages(size_t bytes, int file) {
  size_t padded = bytes + 2 * alignment;
  void *pages =
      mmap(nullptr, padded, PROT_READ | PROT_WRITE,
           file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
  return {pages == MAP_FAILED ? nullptr : static_cast<std::byte *>(pages),
          {padded}};
}

void *Memory::allocate(size_t bytes, Kind kind) {
  if (bytes == 0)
    return nullptr;
  Mapping pages = bytes < SIZE_MAX / 2 ? mapPages(bytes, -1) : Mapping();
  require(!!pages, cudaErrorMemoryAllocation, "cannot allocate ", bytes,
          " bytes");
  Range range(pages.get() + alignment, bytes);
  allocations[range.begin] = {range, kind, currentDevice, std::move(pages)};
  return std::memset(range.as<void>(), 0xff, bytes);
}

std::vector<void *> Memory::list(size_t bytes) const {
  std::vector<void *> found;
  for (const auto &[begin, allocation] : allocations)
    if (allocation.kind == Kind::Device &&
        allocation.range.end - begin == bytes)
      found.push_back(allocation.range.as<void>());
  return found;
}

void *cudaDoubleFindAllocation(size_t bytes, size_t index) {
  std::lock_guard lock(getGlobal<std::mutex>());
  std::vector<void *> found = getGlobal<Memory>().list(bytes);
  return index < found.size() ? found[index] : nullptr;
}

Memory::Export Memory::share(void *data) {
  auto found = allocations.find(reinterpret_cast<uintptr_t>(data));
  require(found != allocations.end() && found->second.kind == Kind::Device,
          cudaErrorInvalidValue, data, " is not from cudaMalloc");
  auto &[range, kind, device, pages, file] = found->second;
  if (file.get() < 0) {
    // A file with the same contents takes the place of the private pages.
    Descriptor copy(memfd_create("cuda-double", MFD_CLOEXEC));
    size_t bytes = pages.get_deleter().bytes;
    require(write(copy.get(), pages.get(), bytes) ==
                    static_cast<ssize_t>(bytes) &&
                mmap(pages.get(), bytes, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED, copy.get(), 0) != MAP_FAILED,
            cudaErrorMapBufferObjectFailed, "cannot share ", range);
    file = std::move(copy);
  }
  return {getpid(), file.get(), device, range.end - range.begin};
}

void *Memory::open(const Export &exported) {
  require(exported.process != getpid(), cudaErrorDeviceUninitialized,
          "a process cannot open its own IPC handle");
  std::string path = concat("/proc/", exported.process, "/fd/", exported.file);
  Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  Mapping pages =
      file.get() < 0 ? Mapping() : mapPages(exported.bytes, file.get());
  require(!!pages, cudaErrorInvalidResourceHandle,
          "the IPC handle's memory is gone");
  Range range(pages.get() + alignment, exported.bytes);
  allocations[range.begin] = {range, Kind::Opened, exported.device,
                              std::move(pages)};
  return range.as<void>();
}

void Memory::add(Range range, Kind kind) {
  require(range.begin && range.end > range.begin, cudaErrorInvalidValue,
          "cannot register ", range);
  auto next = allocations.lower_bound(range.end);
  require(next == allocations.begin() ||
              !std::prev(next)->second.range.overlaps(range),
          cudaErrorHostMemoryAlreadyRegistered, "some of the ", range,
          " are device memory already");
  allocations[range.begin] = {range, kind};
}

void Memory::remove(void *data, Kind kind) {
  if (!data)
    return;
  auto found = allocations.find(reinterpret_cast<uintptr_t>(data));
  require(found != allocations.end() && found->second.kind == kind,
          cudaErrorInvalidValue, data, " is no allocation of this kind");
  allocations.erase(found);
}

const Memory::Allocation &Memory::getAllocation(Range range,
                                                std::string_view user) const {
  auto next = allocations.upper_bound(range.begin);
  Range before =
      next == allocations.begin() ? Range() : std::prev(next)->second.range;
  require(before.begin && before.contains(range), cudaErrorIllegalAddress, user,
          " goes out of bounds: it touches ", range,
          ", and the allocation before is ", before);
  return std::prev(next)->second;
}

const Memory::Allocation &Memory::findFrom(int device, Range range,
                                           std::string_view user) const {
  const Allocation &found = getAllocation(range, user);
  require(!found.isOnDevice() || found.device == device ||
              peers.contains({device, found.device}),
          cudaErrorIllegalAddress, user, " touches memory of device ",
          found.device, " from device ", device, ", without peer access");
  return found;
}

void Footprint::add(Range range, bool isWrite, std::string_view user,
                    bool isSystemAtomic) {
  if (range.begin == range.end)
    return;
  getGlobal<Memory>().find(range, user);
  accesses.push_back({range, isWrite, isSystemAtomic});
}

Range Footprint::findConflict(const Footprint &other) const {
  for (const Access &ours : accesses)
    for (const Access &theirs : other.accesses)
      if ((ours.isWrite || theirs.isWrite) &&
          !(ours.isSystemAtomic && theirs.isSystemAtomic) &&
          ours.range.overlaps(theirs.range))
        return ours.range;
  return {};
}
