//===- CudnnConvolution.cpp - Evaluating cuDNN's convolutions -------------===//
//
// The three kinds visit the same products, and differ in which tensor they add
// them to. Sums are taken in f64.
//
//===----------------------------------------------------------------------===//

#include "Cudnn.h"
#include "Elements.h"

#include <algorithm>
#include <array>

using namespace cuda_double;

static constexpr int bad = CUDNN_STATUS_BAD_PARAM;

namespace {
/// A value for each of three spatial dimensions, or with batch and channels.
using Spatial = std::array<int64_t, 3>;
using Shape = std::array<int64_t, 5>;

/// The attributes of one kind of convolution.
struct Kind {
  cudnnBackendDescriptorType_t type;
  /// The image, the weight and the output, and which of them is the result.
  std::array<Descriptor::Name, 3> tensors;
  size_t result;
  Descriptor::Name convolution, alpha, beta;
};

struct Tensor {
  int64_t locate(int64_t outer, int64_t channel, const Spatial &at) const {
    return outer * strides[0] + channel * strides[1] + at[0] * strides[2] +
           at[1] * strides[3] + at[2] * strides[4];
  }
  int64_t getCount() const { return sizes[0] * strides[0]; }

  Shape sizes, strides;
  cudaDataType type;
  void *data;
};

struct Convolution {
  void operator()(Footprint &footprint) const;
  void verify() const;

  std::array<Tensor, 3> tensors;
  size_t result;
  Spatial strides, padding, dilations;
};
} // namespace

#define KIND(kind, image, weight, output, result)                              \
  Kind {                                                                       \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##kind##_DESCRIPTOR,                   \
        {ATTRIBUTE(image), ATTRIBUTE(weight), ATTRIBUTE(output)}, result,      \
        ATTRIBUTE(CONV_DESC), ATTRIBUTE(ALPHA), ATTRIBUTE(BETA)                \
  }
static constexpr Kind kinds[] = {
#define ATTRIBUTE(name) CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_##name
    KIND(BACKWARD_DATA, DX, W, DY, 0),
#undef ATTRIBUTE
#define ATTRIBUTE(name) CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_##name
    KIND(BACKWARD_FILTER, X, DW, DY, 1),
#undef ATTRIBUTE
#define ATTRIBUTE(name) CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_##name
    KIND(FORWARD, X, W, Y, 2)};

/// Reads an attribute that ends in two or three spatial dimensions. A missing
/// one gets `filler`.
template <size_t count>
static std::array<int64_t, count> read(const Descriptor &descriptor,
                                       Descriptor::Name name, int64_t filler) {
  std::vector<int64_t> given = descriptor.getAll<int64_t>(name);
  if (given.size() + 1 == count)
    given.insert(given.end() - 2, filler);
  require(given.size() == count, bad,
          "cuDNN convolves in two or three dimensions");
  std::array<int64_t, count> values;
  std::ranges::copy(given, values.begin());
  return values;
}

void Convolution::verify() const {
  for (const Tensor &tensor : tensors) {
    int64_t dense = 1;
    for (size_t dim : {1, 4, 3, 2, 0}) {
      require(tensor.sizes[dim] > 0 &&
                  (tensor.sizes[dim] == 1 || tensor.strides[dim] == dense),
              CUDNN_STATUS_NOT_SUPPORTED,
              "the double takes only dense tensors with their channels last");
      dense *= tensor.sizes[dim];
    }
    require(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
                tensor.type == tensors[0].type,
            bad, "cuDNN needs aligned tensors of one type");
  }
  const Shape &x = tensors[0].sizes, &w = tensors[1].sizes,
              &y = tensors[2].sizes;
  require(x[0] == y[0] && y[1] == w[0] && x[1] % w[1] == 0 &&
              w[0] % (x[1] / w[1]) == 0,
          bad, "a convolution's batches or channels do not agree");
  for (size_t dim = 0; dim < 3; ++dim) {
    int64_t room =
        x[dim + 2] + 2 * padding[dim] - (w[dim + 2] - 1) * dilations[dim] - 1;
    require(room >= 0 && room / strides[dim] + 1 == y[dim + 2], bad,
            "a convolution's output has the wrong size");
  }
}

template <typename Body>
static void forEachPlace(const Shape &sizes, Body body) {
  for (Spatial at = {}; at[0] < sizes[2]; ++at[0])
    for (at[1] = 0; at[1] < sizes[3]; ++at[1])
      for (at[2] = 0; at[2] < sizes[4]; ++at[2])
        body(at);
}

void Convolution::operator()(Footprint &footprint) const {
  for (const Tensor &tensor : tensors)
    footprint.add({tensor.data, tensor.getCount() * sizeOf(tensor.type)},
                  &tensor == &tensors[result], "cudnnBackendExecute");
  const Tensor &x = tensors[0], &w = tensors[1], &y = tensors[2];
  std::vector<double> sums(tensors[result].getCount());
  auto addProduct = [&](const std::array<int64_t, 3> &at) {
    double product = 1;
    for (size_t other : {(result + 1) % 3, (result + 2) % 3})
      product *= loadElement(tensors[other].data, at[other], x.type);
    sums[at[result]] += product;
  };
  int64_t inputs = w.sizes[1], outputs = w.sizes[0] / (x.sizes[1] / inputs);
  forEachPlace(y.sizes, [&](const Spatial &stop) {
    forEachPlace(w.sizes, [&](const Spatial &tap) {
      Spatial at;
      for (size_t dim = 0; dim < 3; ++dim) {
        at[dim] =
            stop[dim] * strides[dim] + tap[dim] * dilations[dim] - padding[dim];
        if (at[dim] < 0 || at[dim] >= x.sizes[dim + 2])
          return;
      }
      for (int64_t n = 0; n < x.sizes[0]; ++n)
        for (int64_t o = 0; o < w.sizes[0]; ++o)
          for (int64_t i = 0; i < inputs; ++i)
            addProduct({x.locate(n, o / outputs * inputs + i, at),
                        w.locate(o, i, tap), y.locate(n, o, stop)});
    });
  });
  for (int64_t index = 0; index < std::ssize(sums); ++index)
    storeElement(sums[index], tensors[result].data, index, x.type);
  count("cudnnConvolutions", 1);
}

std::function<void(Footprint &)>
cuda_double::bindConvolution(const Descriptor &graph,
                             const TensorAddresses &addresses) {
  const Descriptor &op = graph[CUDNN_ATTR_OPERATIONGRAPH_OPS];
  const Kind *kind = std::ranges::find(kinds, op.type, &Kind::type);
  if (kind == std::end(kinds))
    return nullptr;
  const Descriptor &steps = op[kind->convolution];
  Convolution bound{{},
                    kind->result,
                    read<3>(steps, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 1),
                    read<3>(steps, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 0),
                    read<3>(steps, CUDNN_ATTR_CONVOLUTION_DILATIONS, 1)};
  require(op.get<float>(kind->alpha) == 1 && op.get<float>(kind->beta) == 0 &&
              steps.get<int>(CUDNN_ATTR_CONVOLUTION_CONV_MODE) ==
                  CUDNN_CROSS_CORRELATION &&
              bound.padding ==
                  read<3>(steps, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 0),
          CUDNN_STATUS_NOT_SUPPORTED, "the double has no such convolution");
  for (size_t index = 0; index < 3; ++index) {
    const Descriptor &tensor = op[kind->tensors[index]];
    bound.tensors[index] = {
        read<5>(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, 1),
        read<5>(tensor, CUDNN_ATTR_TENSOR_STRIDES, 0),
        toFloatType(tensor.get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)),
        addresses.at(tensor.get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID))};
  }
  bound.verify();
  return bound;
}
