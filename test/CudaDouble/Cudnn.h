//===- Cudnn.h - cuDNN's backend descriptors --------------------*- C++ -*-===//
//
// The runtime's plans go through NVIDIA's real frontend, which checks them and
// spells attention as a graph of matmuls, reductions and pointwise ops. The
// double stands in for the backend below it, and evaluates that graph.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_CUDNN_H
#define DTENSOR_TEST_CUDADOUBLE_CUDNN_H

#include "Memory.h"

#include <cudnn_graph.h>

#include <cstring>
#include <memory>

namespace cuda_double {

struct Descriptor;
using SharedDescriptor = std::shared_ptr<Descriptor>;

struct Descriptor {
  /// The value of one attribute of a descriptor: either raw `bytes`, or other
  /// `descriptors`.
  struct Attribute {
    std::vector<std::byte> bytes;
    std::vector<SharedDescriptor> descriptors;
  };
  using Name = cudnnBackendAttributeName_t;

  bool has(Name name) const { return attributes.contains(name); }
  const Attribute &at(Name name) const {
    require(has(name), CUDNN_STATUS_BAD_PARAM, "a descriptor of type ", type,
            " lacks attribute ", name);
    return attributes.at(name);
  }
  template <typename T>
  std::vector<T> getAll(Name name) const {
    const std::vector<std::byte> &bytes = at(name).bytes;
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(static_cast<void *>(values.data()), bytes.data(),
                values.size() * sizeof(T));
    return values;
  }
  template <typename T>
  T get(Name name) const {
    return getAll<T>(name).at(0);
  }
  const Descriptor &operator[](Name name) const {
    return *at(name).descriptors.at(0);
  }

  cudnnBackendDescriptorType_t type;
  std::map<Name, Attribute> attributes = {};
};

/// Any type but f16 and bf16 gives f32.
inline cudaDataType toFloatType(cudnnDataType_t type) {
  if (type == CUDNN_DATA_HALF)
    return CUDA_R_16F;
  return type == CUDNN_DATA_BFLOAT16 ? CUDA_R_16BF : CUDA_R_32F;
}

/// The address of each tensor, by its id.
using TensorAddresses = std::map<int64_t, void *>;

/// Returns a function that evaluates the graph. Scalars that are passed by
/// value are read now, since the caller may change them before it runs.
std::function<void(Footprint &)> bindGraph(const SharedDescriptor &graph,
                                           const TensorAddresses &addresses);

/// The same for a graph that is one convolution, and null for any other.
std::function<void(Footprint &)>
bindConvolution(const Descriptor &graph, const TensorAddresses &addresses);

} // namespace cuda_double

#endif // DTENSOR_TEST_CUDADOUBLE_CUDNN_H
