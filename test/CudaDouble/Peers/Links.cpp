//===- Links.cpp - A kernel's stores on their way to peers ----------------===//

#include "Peers/Links.h"

#include "llvm/ADT/StringRef.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <utility>

using namespace cuda_double;

template <typename T>
static void storeAs(const Store &store) {
  std::atomic_ref(*store.range.as<T>())
      .store(static_cast<T>(store.value), std::memory_order_release);
}

void Store::perform() const {
  switch (range.end - range.begin) {
  case 1:
    return storeAs<uint8_t>(*this);
  case 2:
    return storeAs<uint16_t>(*this);
  case 4:
    return storeAs<uint32_t>(*this);
  default:
    return storeAs<uint64_t>(*this);
  }
}

Links::Links(bool delays) : delays(delays) {
  const char *setting = std::getenv("CUDA_DOUBLE_LINK");
  if (!setting || !*setting)
    return;
  auto [name, every] = llvm::StringRef(setting).split(':');
  require(
      (name == "drop" || name == "corrupt") &&
          (every.empty() || (!every.getAsInteger(10, period) && period > 0)),
      cudaErrorInvalidValue, "CUDA_DOUBLE_LINK cannot be ", setting);
  fault = name == "drop" ? Fault::Drop : Fault::Corrupt;
}

void Links::send(Store store) {
  ++numSent;
  static int64_t numAtRisk = 0;
  if (fault != Fault::None && ++numAtRisk % period == 0) {
    if (fault == Fault::Drop)
      return;
    store.value ^= 1;
  }
  if (!delays)
    return store.perform();
  auto [position, isNew] = positions.emplace(store.range.begin, pending.size());
  if (isNew)
    return pending.push_back(store);
  std::exchange(pending[position->second], store).perform();
}

void Links::deliverSome() {
  if (pending.empty())
    return;
  std::ranges::shuffle(pending, getRandom());
  for (size_t kept = getRandom()() % pending.size(); pending.size() > kept;
       pending.pop_back())
    pending.back().perform();
  positions.clear();
  for (size_t index = 0; index < pending.size(); ++index)
    positions[pending[index].range.begin] = index;
}

void Links::deliverAll() {
  for (const Store &store : pending)
    store.perform();
  pending.clear();
  positions.clear();
}
