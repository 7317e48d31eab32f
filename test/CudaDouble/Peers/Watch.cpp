//===- Watch.cpp - Telling that a thread polls ----------------------------===//

#include "Peers/Watch.h"

#include <algorithm>
#include <bit>
#include <cstring>

using namespace cuda_double;

/// Returns the value at `range`, or a hash of it if it is longer than a word. A
/// torn value does no harm, since it differs from the next one.
static uint64_t peek(Range range) {
  uint64_t hash = 0;
  for (uintptr_t at = 0; at < range.end - range.begin; at += sizeof(hash)) {
    uint64_t word = 0;
    std::memcpy(&word, range.as<char>() + at,
                std::min(sizeof(word), range.end - range.begin - at));
    hash = std::rotl(hash * 0x9e3779b97f4a7c15, 29) + word;
  }
  return hash;
}

bool Watch::isRepeated(Range range) {
  uint64_t value = peek(range);
  auto [found, isNew] = seen.try_emplace(range.begin, Seen{value});
  Seen &last = found->second;
  if (isNew || last.value != value) {
    last.value = value;
    noteChange();
    return false;
  }
  if (last.polledAt == numChanges)
    return true;
  last.polledAt = numChanges;
  polled.push_back({range, value});
  return false;
}

bool Watch::hasChanged() const {
  return std::ranges::any_of(
      polled, [](const Load &load) { return peek(load.range) != load.value; });
}

bool Watch::includes(Range range) const {
  return std::ranges::any_of(
      polled, [&](const Load &load) { return load.range.overlaps(range); });
}
