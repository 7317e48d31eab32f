//===- Libraries.h - One device's kernels, handles and plans ----*- C++ -*-===//
//
// The runtime's own kernels, cuBLASLt's handle and algorithms, and cuDNN's
// plans. Each is made when a program first needs it, and then serves all
// programs of the world.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_LIBRARIES_H
#define DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_LIBRARIES_H

#include "CUDA/Commands.h"
#include "CUDA/Cuda.h"
#include "CUDA/Kernels/Parameters.h"
#include "CUDA/Plugins/Cudnn.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

namespace dtensor::runtime {

enum class Kernel : uint8_t {
#define KERNEL(enumerator, ...) enumerator,
#include "CUDA/Kernels/Kernels.def"
  Count
};

/// Returns the kernel variant for a floating-point DTensorElementType, given
/// the variant for f16, which comes first in Kernels.def.
inline Kernel forType(Kernel first, int64_t elementType) {
  return static_cast<Kernel>(static_cast<int64_t>(first) + elementType -
                             DTENSOR_F16);
}

/// The largest grid for the runtime's kernels. If there is more work, each
/// block loops.
constexpr int64_t maxBlocks = 1 << 16;

/// The first compute capability that has programmatic dependent launch.
constexpr int overlapCapability = 90;

inline int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// Returns how many blocks give a thread to each of `count` items.
inline int64_t countBlocks(int64_t count) {
  return ceilDiv(count, kernels::blockThreads);
}

/// Returns the size of a floating-point DTensorElementType.
inline int64_t getFloatBytes(int64_t type) {
  return type == DTENSOR_F64 ? 8 : type == DTENSOR_F32 ? 4 : 2;
}

/// Rounds `size` up so that only `steps` values remain between two powers of
/// two. With 4 steps, 65 to 80 all become 80, and 81 to 96 become 96.
int64_t roundUpCoarsely(int64_t size, int64_t steps);

/// Remembers a value for each `Key`, which is compared by its bytes.
template <typename Key, typename Value>
class PlanCache {
public:
  template <typename Make>
  Value &getOrMake(const Key &key, Make make) {
    auto found = values.find(key);
    return (found != values.end() ? found : values.emplace(key, make()).first)
        ->second;
  }
  size_t size() const { return values.size(); }
  void clear() { values.clear(); }

private:
  struct ByBytes {
    static std::string_view view(const Key &key) {
      return {reinterpret_cast<const char *>(&key), sizeof(key)};
    }
    size_t operator()(const Key &key) const {
      return std::hash<std::string_view>()(view(key));
    }
    bool operator()(const Key &a, const Key &b) const {
      return view(a) == view(b);
    }
  };
  std::unordered_map<Key, Value, ByBytes, ByBytes> values;
};

/// All that cuBLASLt's choice of an algorithm depends on.
struct MatmulShape {
  /// The call, with each address replaced by its alignment.
  DTensorMatmul call;
  int64_t allowsTf32, workspaceBytes, hasAddresses;
};

class Libraries {
public:
  explicit Libraries(int ordinal);

  int getOrdinal() const { return ordinal; }
  /// Returns the compute capability, such as 90 for sm_90.
  int getCapability() const { return capability; }
  int getMultiprocessors() const { return multiprocessors; }
  /// Whether the chip can overlap launches, and the user has not forbidden it.
  bool canOverlap() const { return overlaps; }

  void *getKernel(Kernel kernel);
  cublasLtHandle_t getBlas();

  static const cudnn::Api &getCudnn();
  /// Null if cuDNN has no kernel for the problem.
  cudnn::Plan *getPlan(const cudnn::Problem &problem);
  /// Fails if cuDNN has no kernel for the problem.
  cudnn::Plan *getPlan(const cudnn::Convolution &problem);

  /// The algorithm for each shape, or nullopt if cuBLASLt has none.
  PlanCache<MatmulShape, std::optional<cublasLtMatmulAlgo_t>> algorithms;

private:
  cudnn::Context *getCudnnContext();

  int ordinal, capability, multiprocessors;
  bool overlaps;
  cuda::Library library;
  std::array<cudaKernel_t, static_cast<size_t>(Kernel::Count)> ownKernels = {};
  cuda::Blas blas;
  cudnn::Context *cudnnContext = nullptr;
  PlanCache<cudnn::Problem, cudnn::Plan *> plans;
  PlanCache<cudnn::Convolution, cudnn::Plan *> convolutions;
  std::string lastRefusal;
};

/// The command that runs a plan of cuDNN's.
struct CudnnCall {
  static constexpr auto kind = Command::Kind::Library;

  void issue(Words, cudaStream_t stream) const {
    const cudnn::Api &api = Libraries::getCudnn();
    if (!api.execute(plan, addresses, workspace, stream))
      fail("cuDNN failed: ", api.getError());
  }

  cudnn::Plan *plan;
  cudnn::Addresses addresses;
  void *workspace;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_LIBRARIES_LIBRARIES_H
