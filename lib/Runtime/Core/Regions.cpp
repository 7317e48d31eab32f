//===- Regions.cpp - Scratch memory apart from the workspace --------------===//

#include "Core/Regions.h"

#include "Support/Error.h"

#include <algorithm>
#include <utility>

using namespace dtensor::runtime;

static size_t align(size_t offset) {
  constexpr size_t step = DTENSOR_WORKSPACE_ALIGNMENT;
  return (offset + step - 1) / step * step;
}

Regions::Regions(const Manifest &manifest)
    : manifest(manifest), provided(manifest.regions.size()) {
  for (const RegionRecord &region : manifest.regions)
    bytes.push_back(region.bytes);
}

std::span<int64_t> Regions::resize() {
  std::ranges::fill(provided, nullptr);
  return bytes;
}

int64_t Regions::getBytes(int64_t index) const {
  if (index < 0 || index >= std::ssize(bytes))
    fail("the program has no region ", index, "; it has ", bytes.size());
  return bytes[index];
}

void Regions::provide(int64_t index, void *memory, int64_t capacity) {
  int64_t needed = getBytes(index);
  if (!manifest.regions[index].hasStage)
    fail("region ", index, " has no stage, so the caller cannot provide it");
  if (!memory || capacity < needed)
    fail("region ", index, " needs ", needed, " bytes, but gets ",
         memory ? capacity : 0);
  if (reinterpret_cast<uintptr_t>(memory) % DTENSOR_WORKSPACE_ALIGNMENT)
    fail("the region at ", memory, " is not aligned to ",
         DTENSOR_WORKSPACE_ALIGNMENT, " bytes");
  provided[index] = memory;
}

Regions::Addresses Regions::takeProvided() {
  return std::exchange(provided, Addresses(bytes.size()));
}

size_t Regions::getRoom(size_t ownBytes, const Addresses &addresses) const {
  size_t end = ownBytes;
  for (size_t i = 0; i < bytes.size(); ++i)
    if (!addresses[i] &&
        (__builtin_add_overflow(align(end), bytes[i], &end) || end > INT64_MAX))
      fail("the workspace for these sizes is too large to address");
  return end;
}

void Regions::place(void *workspace, size_t ownBytes,
                    Addresses &addresses) const {
  size_t end = ownBytes;
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (addresses[i])
      continue;
    addresses[i] = static_cast<std::byte *>(workspace) + align(end);
    end = align(end) + bytes[i];
  }
}
