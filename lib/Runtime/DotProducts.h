//===- DotProducts.h - Products that stream one operand ---------*- C++ -*-===//
//
// With few rows, a product takes as long as reading its weights from memory.
// BLAS libraries read them as one stream, often into a packed copy. This kernel
// reads them in place, as several distant streams that it prefetches, which
// keeps more requests to memory in flight.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_DOTPRODUCTS_H
#define DTENSOR_LIB_RUNTIME_DOTPRODUCTS_H

#include "Numbers.h"
#include "Simd.h"

#include <cstring>

namespace dtensor::runtime {

/// A matrix whose rows are contiguous and `stride` elements apart.
template <typename T>
struct Rows {
  T *operator[](int64_t row) const { return data + row * stride; }

  T *data;
  int64_t stride;
};

/// Loads `count` elements and widens them; the other lanes are 0.
template <typename Result, typename From>
DTENSOR_INLINE inline void loadWide(Result &result, const From *from,
                                    int64_t count) {
  constexpr int lanes = sizeof(Result) / sizeof(Wide<From>);
  constexpr bool isBFloat = std::is_same_v<From, BFloat16>;
  Vector<std::conditional_t<isBFloat, uint16_t, From>, lanes> stored = 0;
  std::memcpy(&stored, from, count * sizeof(From));
  if constexpr (isBFloat)
    result = __builtin_bit_cast(
        Result, __builtin_convertvector(stored, Vector<uint32_t, lanes>) << 16);
  else
    result = __builtin_convertvector(stored, Result);
}

/// c[i][j] = a[i] . b[j], or += if `accumulate`, for m rows of a and n rows of
/// b, each of length k. T is Float16, BFloat16, float or double.
template <typename T>
void dotProducts(int64_t m, int64_t n, int64_t k, Rows<const Wide<T>> a,
                 Rows<const T> b, Rows<Wide<T>> c, bool accumulate);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_DOTPRODUCTS_H
