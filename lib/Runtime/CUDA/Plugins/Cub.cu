//===- Cub.cu - CUB's radix sort ------------------------------------------===//

#include "Cub.h"

#include <cub/device/device_radix_sort.cuh>

using dtensor::runtime::cub::Sort;

template <typename Word>
static cudaError_t sortWords(Sort &sort, cudaStream_t stream) {
  return cub::DeviceRadixSort::SortKeys(
      sort.workspace, sort.workspaceBytes,
      static_cast<const Word *>(sort.words), static_cast<Word *>(sort.sorted),
      static_cast<uint32_t>(sort.count), static_cast<int>(sort.firstBit),
      static_cast<int>(sort.endBit), stream);
}

const char *dtensorCubSort(Sort *sort, cudaStream_t stream) {
  cudaError_t status = sort->wordBytes == sizeof(uint64_t)
                           ? sortWords<uint64_t>(*sort, stream)
                           : sortWords<__uint128_t>(*sort, stream);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
