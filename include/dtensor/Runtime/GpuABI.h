//===- GpuABI.h - What a GPU program asks of the runtime ----------*- C -*-===//
//
// The imports that only GPU programs have. A GPU program may also import
// dtensorAttention, NCCL's collectives, cudaEventRecord and
// cudaStreamWaitEvent.
//
// Each function here enqueues its work on the compute stream, and returns 0 on
// success. The runtime may defer all of a program's calls until the program has
// returned, and may then replay a CUDA graph in place of making them.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_GPUABI_H
#define DTENSOR_RUNTIME_GPUABI_H

#include "dtensor/Runtime/ProgramABI.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Launches entry `kernel` of the manifest's "kernels" on `blocks` blocks of
/// `threads` threads. Does nothing if `blocks` is 0. Each of the `count`
/// arguments is in the low bytes of its word. The other bytes must be 0,
/// because the runtime compares the words to find the launches that repeat.
///
/// A kernel whose PTX is for sm_90 or later may start while earlier kernels of
/// the same run are still running, so it must execute `griddepcontrol.wait`.
/// Until then, it may only read memory that the program never writes. The same
/// holds for any `ld.global.nc`, which ptxas may move ahead of the wait.
int32_t dtensorLaunchKernel(void *runtime, int64_t kernel, int64_t blocks,
                            int64_t threads, const uint64_t *arguments,
                            int64_t count);

enum { DTENSOR_ARRIVALS = 8192 };

/// Gives the device address of DTENSOR_ARRIVALS counters, with which a kernel's
/// blocks can find out which of them finishes last. They are 0 once a kernel
/// has waited for its inputs, and it must leave them at 0. The first call in a
/// run launches a kernel that clears them.
int32_t dtensorGetArrivals(void *runtime, uint32_t **arrivals);

/// The function that a matmul applies to its result.
typedef enum DTensorActivation {
  DTENSOR_NO_ACTIVATION,
  /// Unlike PyTorch's, it gives 0 for NaN.
  DTENSOR_RELU,
  /// The tanh approximation.
  DTENSOR_GELU,
} DTensorActivation;

/// c = activation(gemm + bias). If `gemm.k` is 0, the matmul's sums are 0. With
/// `gemm.accumulate`, c is added before the result is rounded to its type.
typedef struct DTensorMatmul {
  DTensorGemm gemm;
  /// The DTensorElementType of c and of the bias: either the one that
  /// DTensorGemm gives c, or that of a and b.
  int64_t resultType;
  /// An element for each column of c, or null if there is no bias.
  const void *bias;
  /// A DTensorActivation.
  int64_t activation;
  /// Whether `gemm.m` depends on the program's symbolic sizes.
  int64_t hasSymbolicRows;
} DTensorMatmul;

/// Enqueues a matmul: through cuBLASLt, or through a slower kernel of the
/// runtime's if cuBLASLt has no algorithm for it.
int32_t dtensorMatmul(void *runtime, const DTensorMatmul *matmul);

/// The most matmuls that run together, and the most multiplications that they
/// may have in all. An H100 does that many in about 12 us.
enum { DTENSOR_MAX_TOGETHER = 8 };
#define DTENSOR_MAX_WORK_TOGETHER 0x1p32

/// Like dtensorMatmul, for `count` matmuls, none of which may write memory that
/// another reads or writes. Within the limits above, they run as one batch if
/// they are single matmuls with no epilogue that differ only in their
/// addresses, and otherwise side by side.
int32_t dtensorMatmulGroup(void *runtime, const DTensorMatmul *matmuls,
                           int64_t count);

/// A `compute.grouped_matmul`: one matmul for each group, such as each expert.
/// Only the device knows the sizes of the groups.
typedef struct DTensorGroupedMatmul {
  /// `gemm.batch` is the number of groups. If `groupsRows` is nonzero, each
  /// group takes a range of the rows (`m`) of a and c. Otherwise it takes a
  /// range of the contracted dimension (`k`) of a and b. Any of the matrices
  /// may be column-major, and `accumulate` is 0.
  DTensorGemm gemm;
  int64_t resultType, groupsRows;
  /// In device memory. Group g takes the range from `bounds[g * boundsStride]`
  /// up to, but not including, `bounds[g * boundsStride + 1]`.
  const int64_t *bounds;
  int64_t boundsStride;
  /// The site that is stored in DTensorFrame::failedCheck if the bounds are out
  /// of order or out of range.
  int64_t checkSite;
} DTensorGroupedMatmul;

/// Enqueues a grouped matmul: through CUTLASS, or through a slower kernel of
/// the runtime's for types and layouts that CUTLASS does not take. Elements of
/// c that no group computes become 0. Fails if a size is 2^31 or more.
int32_t dtensorGroupedMatmul(void *runtime, const DTensorGroupedMatmul *matmul);

/// Which of its three tensors a convolution computes from the other two.
typedef enum DTensorConvolutionResult {
  DTENSOR_FOR_IMAGE,
  DTENSOR_FOR_WEIGHT,
  DTENSOR_FOR_OUTPUT,
} DTensorConvolutionResult;

/// A `compute.convolution` on dense tensors with their channels last. One with
/// fewer spatial dimensions has sizes of 1 in the first ones.
typedef struct DTensorConvolution {
  /// A DTensorConvolutionResult, and the DTensorElementType of all three
  /// tensors, which is f16, bf16 or f32.
  int64_t computes, elementType;
  /// The channels are those of one group.
  int64_t batch, groups, inputChannels, outputChannels;
  int64_t sizes[3], window[3], stops[3];
  int64_t strides[3], padding[3], dilations[3];
  /// batch x sizes x groups x inputChannels
  void *image;
  /// groups x outputChannels x window x inputChannels
  void *weight;
  /// batch x stops x groups x outputChannels
  void *output;
} DTensorConvolution;

/// Enqueues a convolution through cuDNN. Fails if cuDNN has no deterministic
/// kernel for it.
int32_t dtensorConvolution(void *runtime, const DTensorConvolution *call);

/// Enqueues a stable sort, through CUB, of the `count` unsigned integers at the
/// start of the frame's `blasWorkspace`. Each has `wordBytes` bytes, 8 or 16,
/// and only its bits from `firstBit` up to `endBit` are compared. The result
/// directly follows the input. The runtime makes the workspace large enough.
/// Fails if `count` is 2^32 or more.
int32_t dtensorRadixSort(void *runtime, int64_t count, int64_t wordBytes,
                         int64_t firstBit, int64_t endBit);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_GPUABI_H
