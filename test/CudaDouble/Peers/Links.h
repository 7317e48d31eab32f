//===- Links.h - A kernel's stores on their way to peers --------*- C++ -*-===//
//
// PTX orders two relaxed stores only if they have the same address, or a fence
// comes between them. So while ranks take turns, the stores to other devices
// arrive late and in a seeded order. All have arrived when their kernel ends.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_PEERS_LINKS_H
#define DTENSOR_TEST_CUDADOUBLE_PEERS_LINKS_H

#include "Api.h"
#include "Memory.h"

#include <cstdint>
#include <map>
#include <vector>

namespace cuda_double {

/// One atomic store of at most 8 bytes.
struct Store {
  void perform() const;

  Range range;
  uint64_t value;
};

class Links {
public:
  explicit Links(bool delays);

  void send(Store store);
  int64_t getNumSent() const { return numSent; }
  bool isEmpty() const { return pending.empty(); }
  /// Delivers a seeded share of the stores, and at least one.
  void deliverSome();
  void deliverAll();

private:
  bool delays;
  int64_t numSent = 0;
  /// Every `period` stores, one is dropped or has its lowest bit flipped.
  enum class Fault { None, Drop, Corrupt } fault = Fault::None;
  int64_t period = 1;
  /// The latest store to each address.
  std::vector<Store> pending;
  std::map<uintptr_t, size_t> positions;
};

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_PEERS_LINKS_H
