//===- Matmul.cuh - Matmuls, and the table of groups ------------*- C++ -*-===//
//
// The matmul kernel for what cuBLASLt and CUTLASS refuse, and the kernel that
// turns the bounds of a grouped matmul into a GroupTable.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_MATMUL_CUH
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_MATMUL_CUH

#include "Tiles.cuh"

#include <math.h>

namespace dtensor::runtime::kernels {

template <typename Real>
DTENSOR_DEVICE Real activate(Real x, int64_t activation) {
  if (activation == DTENSOR_RELU)
    return x > 0 ? x : 0;
  if (activation != DTENSOR_GELU)
    return x;
  Real inner = Real(0.7978845608028654) * (x + Real(0.044715) * x * x * x);
  return x / 2 * (1 + tanh(inner));
}

template <typename T>
DTENSOR_DEVICE void multiply(const Matmul &p) {
  using Real = decltype(widen(T()));
  __shared__ SharedTiles<Real> shared;
  const DTensorGemm &gemm = p.call.gemm;
  int64_t type = p.call.resultType, columnTiles = ceilDiv(gemm.n, tileSize);
  for (int64_t block = blockIdx.x;
       block < gemm.batch * p.rowSlices * columnTiles; block += gridDim.x) {
    int64_t batch = block, firstColumn = peel(batch, columnTiles) * tileSize;
    int64_t slice = peel(batch, p.rowSlices), m = gemm.m, k = gemm.k;
    const void *a = static_cast<T *>(gemm.a.data) + batch * gemm.a.batchStride;
    const void *b = static_cast<T *>(gemm.b.data) + batch * gemm.b.batchStride;
    void *c = static_cast<char *>(gemm.c.data) +
              batch * gemm.c.batchStride * getBytes(type);
    if (p.table.sizes) {
      m = p.table.sizes[batch].m;
      k = p.table.sizes[batch].k;
      a = p.table.a[batch];
      b = p.table.b[batch];
      c = p.table.c[batch];
    }
    for (int64_t firstRow = slice * tileSize; firstRow < m;
         firstRow += p.rowSlices * tileSize) {
      Fragment<Real, 4> sums;
      addMatmul(sums, shared, k,
                makeOperand(m - firstRow, gemm.a.columnStride == 1,
                            [&](int row, int64_t term) {
                              return load<T>(a, (firstRow + row) *
                                                        gemm.a.rowStride +
                                                    term * gemm.a.columnStride);
                            }),
                makeOperand(gemm.n - firstColumn, gemm.b.columnStride != 1,
                            [&](int column, int64_t term) {
                              return load<T>(b, term * gemm.b.rowStride +
                                                    (firstColumn + column) *
                                                        gemm.b.columnStride);
                            }));
      sums.forEach([&](int tileRow, int tileColumn, int i, int j) {
        int64_t row = firstRow + tileRow, column = firstColumn + tileColumn;
        if (row >= m || column >= gemm.n)
          return;
        int64_t at = row * gemm.c.rowStride + column * gemm.c.columnStride;
        Real value = sums.values[i][j];
        if (gemm.accumulate)
          value += load<Real>(c, at, type);
        if (p.call.bias)
          value += load<Real>(p.call.bias, column, type);
        store(activate(value, p.call.activation), c, at, type);
      });
    }
  }
}

DTENSOR_DEVICE void writeAddresses(const AddressList &p) {
  p.target[threadIdx.x] = p.addresses[threadIdx.x];
}

struct Span {
  int64_t begin, end;
};

DTENSOR_DEVICE Span getBounds(const DTensorGroupedMatmul &call, int64_t group) {
  const int64_t *bounds = call.bounds + group * call.boundsStride;
  return {bounds[0], bounds[1]};
}

/// Returns the group's bounds, clamped to the grouped dimension, so that wrong
/// bounds cause no access out of range.
DTENSOR_DEVICE Span getSpan(const DTensorGroupedMatmul &call, int64_t group) {
  int64_t size = call.groupsRows ? call.gemm.m : call.gemm.k;
  Span given = getBounds(call, group);
  int64_t begin = clamp(given.begin, 0, size);
  return {begin, clamp(given.end, begin, size)};
}

DTENSOR_DEVICE void describeGroup(const PrepareGroups &p, int64_t group) {
  const DTensorGroupedMatmul &call = p.call;
  const DTensorGemm &gemm = call.gemm;
  Span given = getBounds(call, group), span = getSpan(call, group);
  if (given.begin != span.begin || given.end != span.end ||
      (group > 0 && given.begin < getBounds(call, group - 1).end)) {
    volatile int64_t *failedCheck = p.failedCheck;
    if (*failedCheck < 0)
      *failedCheck = call.checkSite;
  }

  // CUTLASS cannot take a matmul with k = 0, so such a group gets m = 0 too.
  int64_t count = span.end - span.begin;
  int64_t m = call.groupsRows ? count : gemm.m;
  int64_t k = call.groupsRows ? gemm.k : count;
  p.table.sizes[group] = {static_cast<int32_t>(k > 0 ? m : 0),
                          static_cast<int32_t>(gemm.n),
                          static_cast<int32_t>(k)};
  int64_t row = call.groupsRows ? span.begin : 0;
  int64_t term = call.groupsRows ? 0 : span.begin;
  auto locate = [&](const DTensorMatrices &x, int64_t i, int64_t j,
                    int64_t type) {
    return static_cast<char *>(x.data) +
           (group * x.batchStride + i * x.rowStride + j * x.columnStride) *
               getBytes(type);
  };
  p.table.a[group] = locate(gemm.a, row, term, gemm.elementType);
  p.table.b[group] = locate(gemm.b, term, 0, gemm.elementType);
  p.table.c[group] = locate(gemm.c, row, 0, call.resultType);
  p.table.leadingA[group] = most(gemm.a.rowStride, gemm.a.columnStride);
  p.table.leadingB[group] = most(gemm.b.rowStride, gemm.b.columnStride);
  p.table.leadingC[group] = most(gemm.c.rowStride, gemm.c.columnStride);
}

/// Whether some group's matmul writes row `row` of the result's `matrix`.
DTENSOR_DEVICE bool isComputed(const DTensorGroupedMatmul &call, int64_t matrix,
                               int64_t row) {
  if (!call.groupsRows) {
    Span span = getSpan(call, matrix);
    return span.begin < span.end;
  }
  // The first group that ends after the row.
  int64_t low = 0, high = call.gemm.batch;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (getSpan(call, middle).end > row)
      high = middle;
    else
      low = middle + 1;
  }
  return call.gemm.k > 0 && low < call.gemm.batch &&
         getSpan(call, low).begin <= row;
}

DTENSOR_DEVICE void prepareGroups(const PrepareGroups &p) {
  const DTensorGemm &gemm = p.call.gemm;
  forEachInGrid(gemm.batch, [&](int64_t group) { describeGroup(p, group); });

  // Zero the rows that no group writes, with a warp for each row.
  constexpr int lanes = 32, vectorBytes = sizeof(uint4);
  int64_t rows = (p.call.groupsRows ? 1 : gemm.batch) * gemm.m;
  int64_t bytes = getBytes(p.call.resultType);
  forEachInGrid(rows * lanes, [&](int64_t matrix) {
    int64_t lane = peel(matrix, lanes), row = peel(matrix, gemm.m);
    if (isComputed(p.call, matrix, row))
      return;
    char *start =
        static_cast<char *>(gemm.c.data) +
        (matrix * gemm.c.batchStride + row * gemm.c.rowStride) * bytes;
    if (gemm.c.columnStride == 1 && gemm.n * bytes % vectorBytes == 0 &&
        reinterpret_cast<uintptr_t>(start) % vectorBytes == 0)
      for (int64_t i = lane; i < gemm.n * bytes / vectorBytes; i += lanes)
        reinterpret_cast<uint4 *>(start)[i] = {};
    else
      for (int64_t i = lane; i < gemm.n; i += lanes)
        store(0.0F, start, i * gemm.c.columnStride, p.call.resultType);
  });
}

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_MATMUL_CUH
