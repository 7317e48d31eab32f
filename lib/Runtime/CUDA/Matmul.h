//===- Matmul.h - Matmuls through cuBLASLt and CUTLASS ----------*- C++ -*-===//
//
// What those libraries refuse goes to a slower kernel of the runtime's.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_MATMUL_H
#define DTENSOR_LIB_RUNTIME_CUDA_MATMUL_H

#include "CUDA/Queue.h"

namespace dtensor::runtime {

void multiply(Queue &queue, const DTensorMatmul &call);
void multiplyGroups(Queue &queue, DTensorGroupedMatmul call);

/// The parameter of the runtime's kernel, and its blocks. A batch is expected
/// to have about `typicalRows`.
std::pair<kernels::Matmul, int64_t>
describeOwnMatmul(const DTensorMatmul &call, const kernels::GroupTable &table,
                  int64_t typicalRows);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_MATMUL_H
