//===- CpuReplicas.cpp - Comparing replicas on the CPU --------------------===//

#include "CPU/CpuReplicas.h"

#include "CPU/Threads.h"
#include "Support/Numbers.h"

#include <atomic>

using namespace dtensor::runtime;

uint64_t dtensor::runtime::hashBytes(std::string_view bytes) {
  constexpr int64_t chunk = 256 << 10;
  int64_t size = std::ssize(bytes);
  std::atomic<uint64_t> hash = 0;
  forEachTask((size + chunk - 1) / chunk, countThreadsFor(size / 4),
              [&](int64_t i) {
                std::string_view part = bytes.substr(i * chunk, chunk);
                hash += scramble(std::hash<std::string_view>()(part) + i);
              });
  return hash | 1;
}

Fingerprint dtensor::runtime::takeFingerprint(const Elements &tensor) {
  constexpr int numSums = Fingerprint::numSums;
  Bucket buckets[numSums] = {};
  withAdder<Float16, BFloat16>(
      tensor, [](auto x) { return static_cast<Wide<decltype(x)>>(x); },
      [&](auto add) {
        int64_t end = Fingerprint::countSlots(tensor.count);
        for (int64_t slot = 0; slot < end; ++slot)
          add(buckets[slot % numSums], slot);
      });
  Fingerprint result = {};
  result.count = tensor.count;
  for (int i = 0; i < numSums; ++i)
    result.add(i, buckets[i]);
  return result;
}
