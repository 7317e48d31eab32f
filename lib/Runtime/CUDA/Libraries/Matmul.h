//===- Matmul.h - Matmuls through cuBLASLt and CUTLASS ----------*- C++ -*-===//
//
// A matmul that cuBLASLt or CUTLASS refuses goes to the runtime's own, slower
// kernel.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_MATMUL_H
#define DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_MATMUL_H

#include "CUDA/Queue.h"

namespace dtensor::runtime {

/// The command for one call of cuBLASLt.
struct MatmulCall {
  static constexpr auto kind = Command::Kind::Library;

  /// Gives `call` all of the run's workspace for cuBLASLt.
  static MatmulCall forQueue(const Queue &queue, const DTensorMatmul &call);

  void issue(Words, cudaStream_t stream) const;
  /// Returns false, and enqueues nothing, if cuBLASLt has no algorithm.
  bool tryLibrary(cudaStream_t stream) const;

  Libraries *libraries;
  DTensorMatmul call;
  int64_t allowsTf32;
  std::byte *workspace;
  int64_t workspaceBytes;
  /// If not null, the batch has no strides. This array in device memory has the
  /// address of each a, then of each b, and then of each c. The addresses in
  /// `call` only tell how those are aligned.
  const void **addresses = nullptr;

private:
  /// Enqueues the matmul with the algorithm that cuBLASLt chooses for `rows`
  /// rows. Returns false if there is none, or if it does not support this call.
  bool tryAs(int64_t rows, cudaStream_t stream) const;
  std::optional<cublasLtMatmulAlgo_t> choose(const MatmulShape &shape) const;
};

void multiply(Queue &queue, const DTensorMatmul &call);
/// See dtensorMatmulGroup.
void multiplyTogether(Queue &queue, std::span<const DTensorMatmul> calls);
void multiplyGroups(Queue &queue, DTensorGroupedMatmul call);

/// Returns the parameter of the runtime's own matmul kernel, and its number of
/// blocks. The grid is sized for about `typicalRows` rows in each matmul.
std::pair<kernels::Matmul, int64_t>
describeOwnMatmul(const DTensorMatmul &call, const kernels::GroupTable &table,
                  int64_t typicalRows);

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_MATMUL_H
