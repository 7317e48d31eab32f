//===- Cudnn.h - The interface of libDTensorCudnn.so ------------*- C++ -*-===//
//
// cuDNN's frontend is large, so it is a library of its own, which the runtime
// loads at a program's first attention. Nothing here throws.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUDNN_H
#define DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUDNN_H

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

/// Which query sees the keys up to which, in causal attention: the first sees
/// the first, or the last sees the last.
enum class Diagonal : int64_t { None, TopLeft, BottomRight };

/// All that a plan depends on. It has no padding, so its bytes can be a key.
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

using Addresses = std::array<void *, NumSlots>;

/// Both live as long as the process.
struct Context;
struct Plan;

/// A function that fails gives null or false, and `getError` then says why.
struct Api {
  const char *(*getError)();
  /// For the current device, whose capability is as in 90 for sm_90.
  /// The others are the handles of libcudnn.so.9 and libcudart.so.13.
  Context *(*createContext)(int capability, void *cudnn, void *cudart);
  /// Takes up to a second. It fails for a problem that cuDNN has no kernel for.
  Plan *(*plan)(Context *context, const Problem &problem);
  int64_t (*getWorkspaceBytes)(const Plan *plan);
  bool (*execute)(Plan *plan, const Addresses &addresses, void *workspace,
                  cudaStream_t stream);
};

} // namespace dtensor::runtime::cudnn

extern "C" const dtensor::runtime::cudnn::Api *dtensorGetCudnn();

#endif // DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUDNN_H
