//===- RadixSort.h - Large sorts through CUB --------------------*- C++ -*-===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_RADIXSORT_H
#define DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_RADIXSORT_H

#include "CUDA/Queue.h"

namespace dtensor::runtime {

/// Implements `dtensorRadixSort`.
void sortScratch(Queue &queue, int64_t count, int64_t wordBytes,
                 int64_t firstBit, int64_t endBit);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_RADIXSORT_H
