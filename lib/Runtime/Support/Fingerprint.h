//===- Fingerprint.h - A tensor in a few numbers ----------------*- C++ -*-===//
//
// A fingerprint tells how far apart two tensors are. A hash could tell only
// whether they are identical, and replicas may differ harmlessly by rounding.
//
// Each float is multiplied by a pseudo-random weight that depends on its index,
// and is added to one of eight sums, as in a count sketch. The distance between
// two tensors' sums then estimates the Euclidean distance between the tensors,
// whatever their size. Integers go into a hash instead, with their indices.
//
// The host and the runtime's GPU kernel share this code.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_SUPPORT_FINGERPRINT_H
#define DTENSOR_LIB_RUNTIME_SUPPORT_FINGERPRINT_H

#include "dtensor/Runtime/ProgramABI.h"

#include <float.h> // NOLINT(modernize-deprecated-headers): also for the device.

#if defined(__NVCC__) || defined(__CUDA__)
#define DTENSOR_ANYWHERE inline __attribute__((host, device))
#else
#define DTENSOR_ANYWHERE inline
#endif

namespace dtensor::runtime {

/// An odd number whose multiples are spread evenly: 2^64 over the golden ratio.
constexpr uint64_t goldenStep = 0x9e3779b97f4a7c15;

/// SplitMix64's bijection. Each bit of the result depends on all bits of `x`.
DTENSOR_ANYWHERE uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

/// What the elements that go to one of a fingerprint's sums add up to.
struct Bucket {
  DTENSOR_ANYWHERE void addInteger(int64_t index, uint64_t value) {
    hash += scramble((index + 1) * goldenStep + scramble(value));
  }

  /// `type` is the DTensorElementType that `value` came from.
  DTENSOR_ANYWHERE void addFloat(int64_t index, double value, int64_t type) {
    // Masks are filled with -inf or the lowest finite value. Like NaN and inf,
    // those would drown all other elements, so they count as integers.
    double lowest = type == DTENSOR_F64   ? -DBL_MAX
                    : type == DTENSOR_F16 ? -65504.0
                                          : -0x1p127;
    if (!(value > lowest && value <= DBL_MAX))
      return addInteger(index, value > 0 ? 1 : value < 0 ? 2 : 3);
    // A magnitude from 1 to 2, so that no element counts for little.
    uint64_t bits = scramble((index + 1) * goldenStep);
    float weight = 1 + static_cast<uint32_t>(bits >> 41) * 0x1p-23F;
    sum += value * (bits & 1 ? weight : -weight);
    squares += value * value;
  }

  double sum, squares;
  uint64_t hash;
};

/// The fingerprints of a tensor's parts add up to that of the whole.
struct Fingerprint {
  static constexpr int numSums = 8;
  /// The mean of a weight's square.
  static constexpr double weightSquare = 7.0 / 3;

  /// Returns the index of the element that goes to sum `slot % numSums`, among
  /// the `numSums` elements around `slot`. Each such group is shuffled in its
  /// own way, so that a column of a matrix is spread over all sums.
  static DTENSOR_ANYWHERE int64_t getElement(int64_t slot) {
    return slot ^ static_cast<int64_t>(slot / numSums * goldenStep >> 61);
  }
  /// Slots come in whole groups, so a few of the last have no element.
  static DTENSOR_ANYWHERE int64_t countSlots(int64_t elements) {
    return (elements + numSums - 1) / numSums * numSums;
  }

  DTENSOR_ANYWHERE void add(int which, const Bucket &bucket) {
    sums[which] += bucket.sum;
    squares += bucket.squares;
    hash += bucket.hash;
  }
  DTENSOR_ANYWHERE void add(const Fingerprint &part) {
    for (int i = 0; i < numSums; ++i)
      sums[i] += part.sums[i];
    squares += part.squares;
    hash += part.hash;
  }

  double sums[numSums], squares;
  uint64_t hash;
  /// The size of the whole tensor, which parts leave 0.
  int64_t count;
};

/// A dense tensor to take the fingerprint of. `type` is a DTensorElementType.
struct Elements {
  const void *data;
  int64_t count, type;
};

/// Calls `body` with a function `add(bucket, slot)`, which adds the element for
/// `slot` to `bucket`. `Half` and `BFloat` are the target's types for f16 and
/// bf16, and `widen` converts any float to float or double.
template <typename Half, typename BFloat, typename Widen, typename Body>
DTENSOR_ANYWHERE void withAdder(const Elements &tensor, Widen widen,
                                Body body) {
  auto run = [&](auto zero, auto addElement) {
    const auto *data = static_cast<const decltype(zero) *>(tensor.data);
    body([&](Bucket &bucket, int64_t slot) {
      if (int64_t index = Fingerprint::getElement(slot); index < tensor.count)
        addElement(bucket, index, data[index]);
    });
  };
  auto addInteger = [](Bucket &bucket, int64_t index, uint64_t value) {
    bucket.addInteger(index, value);
  };
  auto addFloat = [&](Bucket &bucket, int64_t index, auto value) {
    bucket.addFloat(index, widen(value), tensor.type);
  };
  switch (tensor.type) {
  case DTENSOR_I16:
    return run(uint16_t{0}, addInteger);
  case DTENSOR_I32:
    return run(uint32_t{0}, addInteger);
  case DTENSOR_I64:
    return run(uint64_t{0}, addInteger);
  case DTENSOR_F16:
    return run(Half(), addFloat);
  case DTENSOR_BF16:
    return run(BFloat(), addFloat);
  case DTENSOR_F32:
    return run(0.0F, addFloat);
  case DTENSOR_F64:
    return run(0.0, addFloat);
  default:
    return run(uint8_t{0}, addInteger);
  }
}

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_SUPPORT_FINGERPRINT_H
