//===- Cudnn.h - The interface of libDTensorCudnn.so ------------*- C++ -*-===//
//
// cuDNN's frontend is large, so it is a library of its own, which the runtime
// loads only for attention and convolutions. Nothing here throws.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUDNN_H
#define DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUDNN_H

#include "dtensor/Runtime/GpuABI.h"

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

namespace dtensor::runtime::cudnn {

/// The tensors of a plan, each batch x heads x length x width.
enum Slot : size_t {
  Query,
  Key,
  Value,
  Output,
  LogSumExp,
  OutputGradient,
  QueryGradient,
  KeyGradient,
  ValueGradient,
  /// Added to the scores.
  Bias,
  /// An i32 for each sequence.
  QueryLengths,
  KeyLengths,
  /// One i64 each, for dropout.
  Seed,
  SeedOffset,
  NumSlots
};

/// How a causal mask is aligned. With TopLeft, the first query is at the
/// position of the first key. With BottomRight, the last query is at that of
/// the last key.
enum class Diagonal : int64_t { None, TopLeft, BottomRight };

/// Everything that a plan depends on. It has no padding, so its bytes can be
/// the key of a cache.
struct Problem {
  /// The sizes of a slot that is not used are 0.
  struct Tensor {
    std::array<int64_t, 4> sizes, strides;
  };

  int64_t isBFloat16, isBackward;
  Diagonal diagonal;
  int64_t window;
  double scale, dropout;
  std::array<Tensor, NumSlots> tensors;
};

/// Everything that the plan of a convolution depends on. Its Addresses begin
/// with the image, the weight and the output, each aligned to 16 bytes.
struct Convolution {
  /// The call, with null addresses and no size of 0.
  DTensorConvolution call;
  int64_t allowsTf32;
};

using Addresses = std::array<void *, NumSlots>;

/// A cuDNN handle, and an execution plan. Neither is ever freed.
struct Context;
struct Plan;

/// The plugin's functions. One that fails returns null or false, and `getError`
/// then says why.
struct Api {
  const char *(*getError)();
  /// Creates a context on the current device. `capability` is 90 for sm_90, and
  /// so on. `cudnn` and `cudart` are dlopen's handles for libcudnn.so.9 and
  /// libcudart.so.13.
  Context *(*createContext)(int capability, void *cudnn, void *cudart);
  /// Makes a plan, which takes up to a second. Fails if cuDNN has no kernel for
  /// the problem.
  Plan *(*plan)(Context *context, const Problem &problem);
  Plan *(*planConvolution)(Context *context, const Convolution &problem);
  int64_t (*getWorkspaceBytes)(const Plan *plan);
  bool (*execute)(Plan *plan, const Addresses &addresses, void *workspace,
                  cudaStream_t stream);
};

} // namespace dtensor::runtime::cudnn

extern "C" const dtensor::runtime::cudnn::Api *dtensorGetCudnn();

#endif // DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUDNN_H
