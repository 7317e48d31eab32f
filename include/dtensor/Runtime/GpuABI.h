//===- GpuABI.h - What a GPU program asks of the runtime ----------*- C -*-===//
//
// Besides these, a GPU program imports dtensorAttention, NCCL's collectives,
// cudaEventRecord and cudaStreamWaitEvent. The runtime may note all such calls
// and make them after the program has returned, or replay an earlier run's.
// Each returns 0 on success, and puts its work on the compute stream.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_GPUABI_H
#define DTENSOR_RUNTIME_GPUABI_H

#include "dtensor/Runtime/ProgramABI.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Launches the `kernel`th of the manifest's "kernels", unless `blocks` is 0.
/// Each of the `count` arguments is in the low bytes of its word, and the other
/// bytes are 0.
int32_t dtensorLaunchKernel(void *runtime, int64_t kernel, int64_t blocks,
                            int64_t threads, const uint64_t *arguments,
                            int64_t count);

typedef enum DTensorActivation {
  DTENSOR_NO_ACTIVATION,
  /// Gives 0 for NaN.
  DTENSOR_RELU,
  /// The form with tanh.
  DTENSOR_GELU,
} DTensorActivation;

/// c = activation(gemm + bias). Nothing is written if any size is 0.
typedef struct DTensorMatmul {
  DTensorGemm gemm;
  /// The type of c and of the bias: as `gemm` says, or that of a and b.
  int64_t resultType;
  /// Null, or an element for each column.
  const void *bias;
  int64_t activation;
  /// Whether `gemm.m` depends on the program's symbolic sizes.
  int64_t hasSymbolicRows;
} DTensorMatmul;

int32_t dtensorMatmul(void *runtime, const DTensorMatmul *matmul);

/// `compute.grouped_matmul`, whose groups' sizes only the device knows.
typedef struct DTensorGroupedMatmul {
  /// Its batch is the groups. They share the rows (`m`) of a and c if
  /// `groupsRows`, and otherwise the terms (`k`) of a and b. Any matrices may
  /// be column-major, and it never accumulates.
  DTensorGemm gemm;
  int64_t resultType, groupsRows;
  /// Group g is [bounds[g * boundsStride], bounds[g * boundsStride + 1]).
  const int64_t *bounds;
  int64_t boundsStride;
  /// What goes to DTensorFrame::failedCheck if the bounds are not in order.
  int64_t checkSite;
} DTensorGroupedMatmul;

int32_t dtensorGroupedMatmul(void *runtime, const DTensorGroupedMatmul *matmul);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_GPUABI_H
