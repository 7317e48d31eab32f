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

namespace dtensor::runtime {

/// A matrix whose rows are contiguous and `stride` elements apart.
template <typename T>
struct Rows {
  T *operator[](int64_t row) const { return data + row * stride; }

  T *data;
  int64_t stride;
};

/// c[i][j] = a[i] . b[j], or += if `accumulate`, for m rows of a and n rows of
/// b, each of length k. T is Float16, BFloat16, float or double.
template <typename T>
void dotProducts(int64_t m, int64_t n, int64_t k, Rows<const Wide<T>> a,
                 Rows<const T> b, Rows<Wide<T>> c, bool accumulate);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_DOTPRODUCTS_H
