//===- CudnnGraph.cpp - Evaluating a graph of cuDNN's ops -----------------===//
//
// Each op is evaluated whole, in f64. It follows cuDNN 9.19's fused kernels
// where a plain evaluation would differ: a row that sees no key gives zeros,
// and a bias spoils the gradients if it broadcasts along the queries or ends
// halfway through a tile of 128 keys. What lies past a sequence's length is not
// written.
//
//===----------------------------------------------------------------------===//

#include "Cudnn.h"
#include "Elements.h"

#include <array>
#include <set>

using namespace cuda_double;

static constexpr const char *user = "cudnnBackendExecute";
static constexpr int failure = cudaErrorLaunchFailure;
/// The frontend hides a score with the lowest f32, or with minus infinity.
static constexpr double hidden = -1e38;

namespace {
using Index = std::array<int64_t, 4>;

template <typename Body>
void forEachIndex(const Index &sizes, Body body) {
  for (Index i = {}; i[0] < sizes[0]; ++i[0])
    for (i[1] = 0; i[1] < sizes[1]; ++i[1])
      for (i[2] = 0; i[2] < sizes[2]; ++i[2])
        for (i[3] = 0; i[3] < sizes[3]; ++i[3])
          body(i);
}

struct Array {
  Array() = default;
  Array(const Index &sizes, double value)
      : sizes(sizes), values(sizes[0] * sizes[1] * sizes[2] * sizes[3], value),
        isWritten(values.size(), true) {}

  /// Returns the element for `index`, which is a position in `domain`. Each
  /// size of `domain` is a multiple of this tensor's, which covers both
  /// broadcasts and heads that share a key head.
  size_t locate(const Index &index, const Index &domain) const {
    size_t at = 0;
    for (size_t dim = 0; dim < 4; ++dim)
      at = at * sizes[dim] + (sizes[dim] == domain[dim]
                                  ? index[dim]
                                  : index[dim] * sizes[dim] / domain[dim]);
    return at;
  }
  double get(const Index &index, const Index &domain) const {
    return values[locate(index, domain)];
  }
  double &operator[](const Index &index) {
    return values[locate(index, sizes)];
  }

  Index sizes = {};
  std::vector<double> values;
  std::vector<bool> isWritten;
};

/// What the double needs of a tensor's descriptor.
struct Tensor {
  explicit Tensor(const Descriptor &descriptor)
      : id(descriptor.get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        type(descriptor.get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)),
        sizes(toIndex(descriptor, CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(toIndex(descriptor, CUDNN_ATTR_TENSOR_STRIDES)),
        isVirtual(isSet(descriptor, CUDNN_ATTR_TENSOR_IS_VIRTUAL)),
        isByValue(isSet(descriptor, CUDNN_ATTR_TENSOR_IS_BY_VALUE)) {}

  static bool isSet(const Descriptor &descriptor, Descriptor::Name name) {
    return descriptor.has(name) && descriptor.get<char>(name);
  }
  static Index toIndex(const Descriptor &descriptor, Descriptor::Name name) {
    Index index = {1, 1, 1, 1};
    std::vector<int64_t> given = descriptor.getAll<int64_t>(name);
    std::copy_backward(given.begin(), given.end(), index.end());
    return index;
  }

  cudaDataType getFloatType() const { return toFloatType(type); }
  int64_t locate(const Index &i) const {
    return i[0] * strides[0] + i[1] * strides[1] + i[2] * strides[2] +
           i[3] * strides[3];
  }
  double load(const void *data, int64_t at) const {
    if (type == CUDNN_DATA_INT32)
      return static_cast<const int32_t *>(data)[at];
    // All values are held as f64, so a seed keeps only the bits that one can
    // represent.
    if (type == CUDNN_DATA_INT64)
      return static_cast<double>(static_cast<const uint64_t *>(data)[at] %
                                 (uint64_t{1} << 53));
    return loadElement(data, at, getFloatType());
  }
  void use(void *data, bool isWrite, Footprint &footprint) const {
    size_t bytes = type == CUDNN_DATA_INT64 ? 8 : sizeOf(getFloatType());
    require(reinterpret_cast<uintptr_t>(data) % (bytes == 2 ? 16 : bytes) == 0,
            cudaErrorMisalignedAddress, "cuDNN's tensor ", id, " at ", data,
            " is not aligned");
    Index last = {sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1};
    footprint.add({data, (locate(last) + 1) * bytes}, isWrite, user);
  }

  int64_t id;
  cudnnDataType_t type;
  Index sizes, strides;
  bool isVirtual, isByValue;
};

/// An op's result is computed when it is first read.
class Evaluation {
public:
  Evaluation(const Descriptor &graph, const TensorAddresses &addresses);
  void run(Footprint &footprint);

private:
  const Array &read(const Descriptor &tensor);
  void write(const Descriptor &tensor, Array array);
  /// For each sequence, the limit that `name` gives, or else `size`.
  std::vector<int64_t> readLimits(const Descriptor &owner,
                                  Descriptor::Name name, int64_t batch,
                                  int64_t size);
  void evaluate(const Descriptor &op);
  void pointwise(const Descriptor &op);
  void matmul(const Descriptor &op);
  void reduce(const Descriptor &op);
  void transpose(const Descriptor &op);
  void random(const Descriptor &op);
  void attention(const Descriptor &op);

  const std::vector<SharedDescriptor> &ops;
  TensorAddresses addresses;
  std::map<int64_t, const Descriptor *> producers;
  std::map<int64_t, Array> arrays;
  std::set<const Descriptor *> evaluated;
  bool isBackward = false;
  Footprint *footprint = nullptr;
};
} // namespace

static constexpr Descriptor::Name resultNames[] = {
    CUDNN_ATTR_OPERATION_POINTWISE_YDESC, CUDNN_ATTR_OPERATION_MATMUL_CDESC,
    CUDNN_ATTR_OPERATION_REDUCTION_YDESC, CUDNN_ATTR_OPERATION_RESHAPE_YDESC,
    CUDNN_ATTR_OPERATION_RNG_YDESC};

/// Whether `op` adds a term for each query and key that comes from memory.
static bool isDenseBias(const Descriptor &op) {
  if (!op.has(CUDNN_ATTR_OPERATION_POINTWISE_BDESC) ||
      op[CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR].get<int>(
          CUDNN_ATTR_POINTWISE_MODE) != CUDNN_POINTWISE_ADD)
    return false;
  Tensor bias(op[CUDNN_ATTR_OPERATION_POINTWISE_BDESC]);
  return !bias.isVirtual && bias.sizes[2] > 1 && bias.sizes[3] > 1;
}

Evaluation::Evaluation(const Descriptor &graph,
                       const TensorAddresses &addresses)
    : ops(graph.at(CUDNN_ATTR_OPERATIONGRAPH_OPS).descriptors),
      addresses(addresses) {
  for (const SharedDescriptor &op : ops) {
    isBackward |= op->type == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR;
    count("cudnnDenseBiases", isDenseBias(*op));
    for (Descriptor::Name name : resultNames)
      if (op->has(name))
        producers[Tensor((*op)[name]).id] = op.get();
    for (const auto &[name, attribute] : op->attributes)
      for (const SharedDescriptor &each : attribute.descriptors)
        if (each->type == CUDNN_BACKEND_TENSOR_DESCRIPTOR)
          if (Tensor tensor(*each); tensor.isByValue)
            arrays[tensor.id] = {tensor.sizes,
                                 tensor.load(addresses.at(tensor.id), 0)};
  }
}

const Array &Evaluation::read(const Descriptor &descriptor) {
  Tensor tensor(descriptor);
  if (producers.contains(tensor.id))
    evaluate(*producers[tensor.id]);
  if (arrays.contains(tensor.id))
    return arrays[tensor.id];
  void *data = addresses.at(tensor.id);
  tensor.use(data, /*isWrite=*/false, *footprint);
  Array &array = arrays[tensor.id] = {tensor.sizes, 0};
  forEachIndex(tensor.sizes, [&](const Index &i) {
    array[i] = tensor.load(data, tensor.locate(i));
  });
  return array;
}

void Evaluation::write(const Descriptor &descriptor, Array array) {
  Tensor tensor(descriptor);
  if (!tensor.isVirtual) {
    void *data = addresses.at(tensor.id);
    tensor.use(data, /*isWrite=*/true, *footprint);
    forEachIndex(tensor.sizes, [&](const Index &i) {
      if (array.isWritten[array.locate(i, array.sizes)])
        storeElement(array[i], data, tensor.locate(i), tensor.getFloatType());
    });
  }
  arrays[tensor.id] = std::move(array);
}

std::vector<int64_t> Evaluation::readLimits(const Descriptor &owner,
                                            Descriptor::Name name,
                                            int64_t batch, int64_t size) {
  std::vector<int64_t> limits(batch, size);
  for (int64_t b = 0; b < batch && owner.has(name); ++b) {
    limits[b] = static_cast<int64_t>(read(owner[name]).values.at(b));
    require(limits[b] > 0 && limits[b] <= size, failure,
            "cuDNN cannot take a length of ", limits[b], " out of ", size);
  }
  return limits;
}

static double apply(cudnnPointwiseMode_t mode, double x, double b, double t) {
  switch (mode) {
  case CUDNN_POINTWISE_IDENTITY:
    return x;
  case CUDNN_POINTWISE_ADD:
    return x + b;
  case CUDNN_POINTWISE_SUB:
    return x <= hidden ? -INFINITY : x - b;
  case CUDNN_POINTWISE_MUL:
    return x * b;
  case CUDNN_POINTWISE_DIV:
    return b == 0 ? 0 : x / b;
  case CUDNN_POINTWISE_EXP:
    return std::exp(x);
  case CUDNN_POINTWISE_LOG:
    return std::log(x);
  case CUDNN_POINTWISE_CMP_GE:
    return x >= b;
  case CUDNN_POINTWISE_CMP_GT:
    return x > b;
  case CUDNN_POINTWISE_CMP_LT:
    return x < b;
  case CUDNN_POINTWISE_LOGICAL_AND:
    return x != 0 && b != 0;
  case CUDNN_POINTWISE_BINARY_SELECT:
    return t != 0 ? x : b;
  default:
    refuse(failure, "the double has no pointwise mode ", mode);
  }
}

void Evaluation::pointwise(const Descriptor &op) {
  const Descriptor &what = op[CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR];
  auto mode = what.get<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
  const Array &x = read(op[CUDNN_ATTR_OPERATION_POINTWISE_XDESC]);
  auto readOptional = [&](Descriptor::Name name) -> const Array & {
    return op.has(name) ? read(op[name]) : x;
  };
  const Array &b = readOptional(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
  const Array &t = readOptional(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
  const Descriptor &result = op[CUDNN_ATTR_OPERATION_POINTWISE_YDESC];
  Array y(Tensor(result).sizes, 0);
  bool isSpoiled = isBackward && mode == CUDNN_POINTWISE_ADD &&
                   b.sizes[3] > 1 &&
                   (b.sizes[2] < y.sizes[2] || b.sizes[3] % 128 == 64);
  int64_t axis = mode == CUDNN_POINTWISE_GEN_INDEX
                     ? what.get<int64_t>(CUDNN_ATTR_POINTWISE_AXIS)
                     : -1;
  forEachIndex(y.sizes, [&](const Index &i) {
    y[i] = axis >= 0
               ? static_cast<double>(i.at(axis))
               : apply(mode, x.get(i, y.sizes),
                       isSpoiled ? 0 : b.get(i, y.sizes), t.get(i, y.sizes));
  });
  if (mode == CUDNN_POINTWISE_IDENTITY)
    y.isWritten = x.isWritten;
  write(result, std::move(y));
}

void Evaluation::matmul(const Descriptor &op) {
  const Array &a = read(op[CUDNN_ATTR_OPERATION_MATMUL_ADESC]);
  const Array &b = read(op[CUDNN_ATTR_OPERATION_MATMUL_BDESC]);
  const Descriptor &result = op[CUDNN_ATTR_OPERATION_MATMUL_CDESC];
  Array c(Tensor(result).sizes, 0);
  auto [batch, heads, m, n] = c.sizes;
  int64_t k = a.sizes[3];
  auto rows = readLimits(op, CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
                         batch, m);
  forEachIndex(c.sizes, [&](const Index &i) {
    // The kernels work on whole tiles, so the terms past a length count too.
    const double *left =
        &a.values[a.locate({i[0], i[1], i[2], 0}, {batch, heads, m, k})];
    const double *right =
        &b.values[b.locate({i[0], i[1], 0, i[3]}, {batch, heads, k, n})];
    double sum = 0;
    for (int64_t l = 0; l < k; ++l)
      sum += left[l] * right[l * n];
    c[i] = sum;
    c.isWritten[c.locate(i, c.sizes)] = i[2] < rows[i[0]];
  });
  write(result, std::move(c));
}

void Evaluation::reduce(const Descriptor &op) {
  bool isSum = op[CUDNN_ATTR_OPERATION_REDUCTION_DESC].get<int>(
                   CUDNN_ATTR_REDUCTION_OPERATOR) == CUDNN_REDUCE_TENSOR_ADD;
  const Array &x = read(op[CUDNN_ATTR_OPERATION_REDUCTION_XDESC]);
  const Descriptor &result = op[CUDNN_ATTR_OPERATION_REDUCTION_YDESC];
  Array y(Tensor(result).sizes, isSum ? 0 : -INFINITY);
  forEachIndex(x.sizes, [&](const Index &i) {
    size_t from = x.locate(i, x.sizes), to = y.locate(i, x.sizes);
    double term = x.values[from];
    y.values[to] = isSum ? y.values[to] + term : std::max(y.values[to], term);
    y.isWritten[to] = x.isWritten[from];
  });
  write(result, std::move(y));
}

/// Attention reshapes only to swap the last two dimensions.
void Evaluation::transpose(const Descriptor &op) {
  const Array &x = read(op[CUDNN_ATTR_OPERATION_RESHAPE_XDESC]);
  Array y({x.sizes[0], x.sizes[1], x.sizes[3], x.sizes[2]}, 0);
  const Descriptor &result = op[CUDNN_ATTR_OPERATION_RESHAPE_YDESC];
  require(y.sizes == Tensor(result).sizes, failure,
          "the double has no such reshape");
  forEachIndex(y.sizes, [&](const Index &i) {
    y[i] = x.get({i[0], i[1], i[3], i[2]}, x.sizes);
  });
  write(result, std::move(y));
}

/// Draws different bits from the runtime's own kernels, as cuDNN does, so that
/// a forward and a backward that take different paths fail the tests.
void Evaluation::random(const Descriptor &op) {
  auto readInteger = [&](Descriptor::Name name) {
    return static_cast<uint64_t>(read(op[name]).values.at(0));
  };
  std::mt19937_64 bits(readInteger(CUDNN_ATTR_OPERATION_RNG_SEED) +
                       readInteger(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC));
  std::bernoulli_distribution isKept(
      op[CUDNN_ATTR_OPERATION_RNG_DESC].get<double>(
          CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY));
  const Descriptor &result = op[CUDNN_ATTR_OPERATION_RNG_YDESC];
  Array y(Tensor(result).sizes, 0);
  for (double &value : y.values)
    value = isKept(bits);
  write(result, std::move(y));
}

/// Evaluates the single fused op that the frontend emits for a forward with no
/// bias and no causal mask.
void Evaluation::attention(const Descriptor &op) {
  const Array &q = read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC]);
  const Array &k = read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC]);
  const Array &v = read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC]);
  double scale = read(op[CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC]).values.at(0);
  auto [batch, heads, queries, width] = q.sizes;
  int64_t keys = v.sizes[2], valueWidth = v.sizes[3];
  std::vector<int64_t> lengths =
      readLimits(op, CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC, batch, keys);
  Array output({batch, heads, queries, valueWidth}, 0);
  Array stats({batch, heads, queries, 1}, 0);
  forEachIndex(stats.sizes, [&](const Index &i) {
    std::vector<double> scores(keys, -INFINITY);
    for (int64_t key = 0; key < lengths[i[0]]; ++key) {
      scores[key] = 0;
      for (int64_t w = 0; w < width; ++w)
        scores[key] += scale * q.get({i[0], i[1], i[2], w}, q.sizes) *
                       k.get({i[0], i[1], key, w}, {batch, heads, keys, width});
    }
    double top = std::ranges::max(scores), total = 0;
    for (double score : scores)
      total += std::exp(score - top);
    stats[i] = top + std::log(total);
    for (int64_t key = 0; key < keys; ++key)
      for (int64_t w = 0; w < valueWidth; ++w)
        output[{i[0], i[1], i[2], w}] +=
            std::exp(scores[key] - stats[i]) *
            v.get({i[0], i[1], key, w}, {batch, heads, keys, valueWidth});
  });
  write(op[CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC], std::move(output));
  write(op[CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC], std::move(stats));
}

void Evaluation::evaluate(const Descriptor &op) {
  if (!evaluated.insert(&op).second)
    return;
  switch (op.type) {
  case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
    return pointwise(op);
  case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
    return matmul(op);
  case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
    return reduce(op);
  case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
    return transpose(op);
  case CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR:
    return random(op);
  case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR:
    return attention(op);
  default:
    refuse(failure, "the double has no cuDNN op ", op.type);
  }
}

void Evaluation::run(Footprint &used) {
  footprint = &used;
  for (const SharedDescriptor &op : ops)
    evaluate(*op);
}

std::function<void(Footprint &)>
cuda_double::bindGraph(const SharedDescriptor &graph,
                       const TensorAddresses &addresses) {
  if (auto convolution = bindConvolution(*graph, addresses))
    return convolution;
  Evaluation bound(*graph, addresses);
  return [graph, bound](Footprint &footprint) {
    Evaluation(bound).run(footprint);
  };
}
