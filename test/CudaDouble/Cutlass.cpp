//===- Cutlass.cpp - In place of libDTensorCutlass.so ---------------------===//
//
// CUTLASS's kernels cannot run here. This reads the same table, and refuses
// what their alignment, their layouts or their chips would not allow.
//
//===----------------------------------------------------------------------===//

#include "CUDA/Plugins/Cutlass.h"
#include "Elements.h"
#include "Streams.h"

using namespace cuda_double;
using dtensor::runtime::cutlass::GroupedMatmul;

static constexpr const char *name = "dtensorCutlassMultiply";

static cudaDataType getCudaType(int64_t type) {
  require(type >= DTENSOR_F16 && type <= DTENSOR_F32, cudaErrorInvalidValue,
          "CUTLASS has no kernel for type ", type);
  if (type == DTENSOR_F32)
    return CUDA_R_32F;
  return type == DTENSOR_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

namespace {
struct Matrix {
  Matrix(const void *data, int64_t type, int64_t rows, int64_t columns,
         int64_t leading, bool isRowMajor, bool isWrite, Footprint &footprint)
      : data(const_cast<void *>(data)), type(getCudaType(type)),
        rowStride(isRowMajor ? leading : 1),
        columnStride(isRowMajor ? 1 : leading) {
    size_t bytes = sizeOf(this->type);
    int64_t inner = isRowMajor ? columns : rows;
    uintptr_t bits =
        reinterpret_cast<uintptr_t>(data) | (leading | inner) * bytes;
    require(bits % dtensor::runtime::cutlass::alignment == 0 &&
                leading >= inner,
            cudaErrorMisalignedAddress, "CUTLASS cannot take ", rows, " x ",
            columns, " at ", data, " with a leading dimension of ", leading);
    footprint.add({data, (locate(rows - 1, columns - 1) + 1) * bytes}, isWrite,
                  name);
  }
  int64_t locate(int64_t row, int64_t column) const {
    return row * rowStride + column * columnStride;
  }
  double get(int64_t row, int64_t column) const {
    return loadElement(data, locate(row, column), type);
  }

  void *data;
  cudaDataType type;
  int64_t rowStride, columnStride;
};
} // namespace

static void run(const GroupedMatmul &matmul, Footprint &footprint) {
  const auto &table = matmul.table;
  footprint.add({matmul.workspace, dtensor::runtime::cutlass::workspaceBytes},
                true, name);
  footprint.add({table.sizes, matmul.groups * sizeof(*table.sizes)}, false,
                name);
  for (int64_t g = 0; g < matmul.groups; ++g) {
    auto [m, n, k] = table.sizes[g];
    if (m == 0)
      continue;
    require(m > 0 && n > 0 && k > 0, cudaErrorLaunchFailure,
            "CUTLASS cannot multiply ", m, " x ", k, " by ", k, " x ", n);
    Matrix a(table.a[g], matmul.elementType, m, k, table.leadingA[g],
             matmul.isARowMajor, false, footprint);
    Matrix b(table.b[g], matmul.elementType, k, n, table.leadingB[g],
             matmul.isBRowMajor, false, footprint);
    Matrix c(table.c[g], matmul.resultType, m, n, table.leadingC[g], true, true,
             footprint);
    for (int64_t i = 0; i < m; ++i)
      for (int64_t j = 0; j < n; ++j) {
        double sum = 0;
        for (int64_t l = 0; l < k; ++l)
          sum += a.get(i, l) * b.get(l, j);
        storeElement(sum, c.data, c.locate(i, j), c.type);
      }
    count("cutlassMultiplications", int64_t{m} * n * k);
  }
}

const char *dtensorCutlassMultiply(const GroupedMatmul *matmul,
                                   cudaStream_t stream) {
  int status = serve(name, [&] {
    require(getCapability() >= 80 && matmul->elementType != DTENSOR_F32 &&
                (matmul->isARowMajor || matmul->isBRowMajor) &&
                (matmul->resultType == matmul->elementType ||
                 matmul->resultType == DTENSOR_F32),
            cudaErrorNotSupported, "CUTLASS has no such kernel");
    submit(stream, {name, [matmul = *matmul](Footprint &footprint) {
                      run(matmul, footprint);
                      return nullptr;
                    }});
  });
  return status ? lastRefusal.c_str() : nullptr;
}
