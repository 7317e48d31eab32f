//===- LaunchWork.cpp - The name and the work of a launch -----------------===//

#include "Outline/LaunchWork.h"

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

/// A longer name would be cut off in a profile's table.
static constexpr size_t maxWords = 6;

static Size getBytes(const View &view) {
  return view.getNumElements() * getElementBytes(view.element);
}

static Size countPoints(const LoopNest &nest) {
  return countIterations(nest.parallel) * countIterations(nest.carried);
}

/// The bytes that access `index` of `nest` touches.
static Size countBytes(const LoopNest &nest, size_t index) {
  const Access &access = nest.accesses[index];
  if (!access.pointer)
    return 0;
  Size bytes = getElementBytes(access.value.getType());
  for (const Loop &loop : llvm::concat<const Loop>(nest.parallel, nest.carried))
    if (loop.strides[index] != 0)
      bytes = bytes * loop.extent;
  return bytes;
}

StringRef dtensor::getWordForName(Operation *op) {
  StringRef word = op->getName().stripDialect();
  if (isa<memref::LoadOp, tensor::ExtractOp>(op))
    return "gather";
  if (isa<math::MathDialect>(op->getDialect()))
    return word;
  if (!isa<arith::ArithDialect>(op->getDialect()) ||
      isa<arith::ConstantOp, CastOpInterface>(op) ||
      op->getResultTypes().front().isIndex())
    return "";
  for (StringRef stem : {"max", "min", "shl", "shr"})
    if (word.starts_with(stem))
      return stem;
  for (StringRef suffix : {"si", "ui", "f", "i"})
    if (word.consume_back(suffix))
      break;
  return word;
}

namespace {

/// Collects the name, FLOPs and gathered bytes of the bodies of one kernel.
class BodySummary {
public:
  explicit BodySummary(const HostValues &values) : values(values) {}

  /// `body` runs `points` times. `combiners` are its ops that reduce.
  void add(Block &body, const Size &points, ArrayRef<Operation *> combiners) {
    if (Operation *yield = body.getTerminator(); yield->getNumOperands() > 0)
      element = yield->getOperand(0).getType();
    body.walk([&](Operation *op) {
      if (op->hasTrait<OpTrait::IsTerminator>() || isa<arith::ConstantOp>(op))
        return;
      ops.push_back(points);
      StringRef word = getWordForName(op);
      if (word.empty())
        return;
      if (word == "add" && llvm::is_contained(combiners, op))
        word = "sum";
      if (isa<memref::LoadOp, tensor::ExtractOp>(op)) {
        // A gather reads at most the whole table from memory.
        Size table = getBytes(values.getView(op->getOperand(0)));
        Size loaded = points * getElementBytes(op->getResult(0).getType());
        gathered.push_back(table.estimate() < loaded.estimate() ? table
                                                                : loaded);
        mainWords.insert(word);
      } else if (isa<FloatType>(op->getOperands().back().getType())) {
        flops.push_back(points);
        mainWords.insert(word);
      } else {
        integerWords.insert(word);
      }
    });
  }

  bool hasWords() const { return !mainWords.empty() || !integerWords.empty(); }

  /// Describes the kernel. Its name starts with `prefix`, unless that is empty.
  Launch describe(StringRef prefix) const {
    // If there are float ops, leave the integer ops out of the name: they are
    // mostly indexing and bounds checks.
    SmallVector<StringRef> words(
        (mainWords.empty() ? integerWords : mainWords).getArrayRef());
    words.truncate(std::min(words.size(), maxWords));
    if (!prefix.empty())
      words.insert(words.begin(), prefix);
    std::string name = llvm::join(words, "_");
    if (element)
      llvm::raw_string_ostream(name) << '_' << element;
    return {"kernel", name, element, gathered, flops, {{"Ops", ops}}};
  }

  /// The bytes that the bodies load at indices which they compute.
  SizeSum gathered;

private:
  const HostValues &values;
  SetVector<StringRef> mainWords, integerWords;
  SizeSum flops, ops;
  /// The type of the last body's first result. Null if the kernel only asserts.
  Type element;
};

} // namespace

/// The name of a nest that does no arithmetic.
static StringRef nameDataMovement(const LoopNest &nest) {
  ArrayRef<Access> inputs = ArrayRef(nest.accesses).drop_front(nest.numOutputs);
  if (inputs.empty())
    return "fill";
  if (!inputs.front().pointer)
    return "iota";
  if (inputs.front().value.getType() != nest.accesses.front().value.getType())
    return "convert";
  if (nest.parallel.empty())
    return "copy";
  const Size &stride = nest.parallel.back().strides[nest.numOutputs];
  return stride == 0 || stride == 1 ? "copy" : "transpose";
}

Launch dtensor::describeNest(const LoopNest &nest, const HostValues &values) {
  BodySummary summary(values);
  summary.add(*nest.body, countPoints(nest),
              llvm::map_to_vector(nest.getOutputs(), [](const Access &output) {
                return output.combiner;
              }));
  StringRef prefix = !summary.hasWords()    ? nameDataMovement(nest)
                     : nest.carried.empty() ? ""
                                            : "reduce";
  Launch launch = summary.describe(prefix);
  if (prefix == "copy" || prefix == "transpose")
    launch.kind = "copy";
  for (auto [index, access] : llvm::enumerate(nest.accesses)) {
    bool isUpdated =
        index < nest.numOutputs && !access.value.use_empty() && !access.initial;
    launch.bytes.push_back(countBytes(nest, index) * (isUpdated ? 2 : 1));
  }
  return launch;
}

static BodySummary summarize(const RowNest &rows, const HostValues &values) {
  BodySummary summary(values);
  for (const RowNest::Sweep &sweep : rows.sweeps)
    summary.add(*sweep.body,
                sweep.nest ? countPoints(rows.nests[*sweep.nest])
                           : countIterations(rows.getRows().parallel),
                llvm::map_to_vector(sweep.outputs, [](const RowNest::Use &use) {
                  return use.combiner;
                }));
  return summary;
}

Launch dtensor::describeRows(const RowNest &rows, const HostValues &values) {
  Launch launch = summarize(rows, values).describe("rows");
  for (size_t access : llvm::seq(rows.roles.size()))
    launch.bytes.push_back(countBytes(rows.getNestOf(access), access));
  return launch;
}

/// Adds the accesses that a streamed `sweep` reads, itself or by computing
/// private values again, to `read`.
static void findStreamed(const RowNest &rows, const RowNest::Sweep &sweep,
                         SetVector<size_t> &read) {
  for (const RowNest::Use &input : sweep.inputs) {
    const RowNest::Role &role = rows.roles[input.access];
    if (read.insert(input.access) && role.nest && role.writer &&
        !rows.getRows().accesses[input.access].pointer)
      findStreamed(rows, rows.sweeps[*role.writer], read);
  }
}

SizeSum dtensor::countStreamedBytes(const RowNest &rows,
                                    const HostValues &values,
                                    ArrayRef<const RowNest::Sweep *> joined) {
  SizeSum bytes = summarize(rows, values).gathered;
  SetVector<size_t> accesses;
  for (const RowNest::Sweep &sweep : rows.sweeps) {
    if (sweep.nest && !llvm::is_contained(joined, &sweep))
      accesses.clear();
    size_t counted = accesses.size();
    findStreamed(rows, sweep, accesses);
    for (const RowNest::Use &output : sweep.outputs)
      accesses.insert(output.access);
    for (size_t access : llvm::drop_begin(accesses, counted))
      bytes.push_back(countBytes(rows.getNestOf(access), access));
  }
  return bytes;
}

Launch dtensor::describeGemm(const Gemm &gemm) {
  auto count = [&](const Matrices &matrices, const Size &elements, Type type) {
    Size batch = matrices.batchStride == 0 ? 1 : gemm.batch;
    return batch * elements * getElementBytes(type);
  };
  Size result = count(gemm.c, gemm.m * gemm.n, gemm.resultType);
  return {"matmul",
          "matmul",
          gemm.inputType,
          {count(gemm.a, gemm.m * gemm.k, gemm.inputType),
           count(gemm.b, gemm.k * gemm.n, gemm.inputType),
           result * (gemm.accumulate ? 2 : 1)},
          {gemm.batch * gemm.m * gemm.n * gemm.k * 2},
          {{"Batch", {gemm.batch}},
           {"M", {gemm.m}},
           {"N", {gemm.n}},
           {"K", {gemm.k}}}};
}

Launch dtensor::describeByOperands(Operation *op, const HostValues &values) {
  Launch launch{"kernel", op->getName().stripDialect().str(), {}, {}, {}};
  for (Value operand : op->getOperands()) {
    if (!isa<MemRefType>(operand.getType()))
      continue;
    const View &view = values.getView(operand);
    launch.bytes.push_back(getBytes(view));
    if (!launch.element)
      launch.element = view.element;
  }
  return launch;
}

Launch dtensor::describeRowOp(Operation *op, const HostValues &values) {
  Launch launch = describeByOperands(op, values);
  if (isa<compute::ScatterOp, kernel::SortedScatterOp>(op)) {
    // Of its output, a scatter reads and writes only what it updates.
    const View &updates =
        values.getView(op->getOperand(isa<compute::ScatterOp>(op) ? 1 : 0));
    launch.element = updates.element;
    launch.bytes.back() = getBytes(updates) * 2;
  }
  llvm::raw_string_ostream(launch.name) << '_' << launch.element;
  return launch;
}

/// The sizes of an operand, in the order that the op's documentation describes.
static SmallVector<Size> getSizes(Operation *op, unsigned index,
                                  const HostValues &values) {
  OpOperand &operand = op->getOpOperand(index);
  return compute::toDescribedOrder<Size>(operand,
                                         values.getView(operand.get()).sizes);
}

/// The groups' bounds are not known until the program runs, so this assumes
/// that every row is in a group.
static Launch describeGrouped(compute::GroupedMatmulOp op,
                              const HostValues &values, CodeBuilder &host) {
  SmallVector<Size> left = getSizes(op, 0, values);
  const Size &m = left[0], &k = left[1];
  Size n = getSizes(op, 1, values).back();
  Size groups = getSizes(op, 2, values).front();
  const View &right = values.getView(op.getInputs()[1]);
  Size rightBytes = getBytes(right);
  // The matrix of an empty group is not read, and at most m groups have rows.
  if (compute::groupsRows(op))
    rightBytes = Size(host.min(host.i64(groups), host.i64(m))) * k * n *
                 getElementBytes(right.element);
  Size result = getBytes(values.getView(op.getOutputs().front()));
  return {"matmul",
          "grouped_matmul",
          right.element,
          {getBytes(values.getView(op.getInputs()[0])), rightBytes, result},
          {m * n * k * 2},
          {{"Groups", {groups}},
           {"GroupsRows", {compute::groupsRows(op) ? 1 : 0}}}};
}

static Launch describeConvolution(compute::ConvolutionOp op,
                                  const HostValues &values) {
  Launch launch = describeByOperands(op, values);
  launch.kind = "matmul";
  // Each element of the output meets all the weights of its channel.
  compute::ConvolutionOperands operands(op);
  SmallVector<Size> weight =
      getSizes(op, operands.weight.getOperandNumber(), values);
  Size flops = values.getView(operands.output.get()).getNumElements() * 2;
  for (const Size &size : llvm::drop_begin(weight, 2))
    flops = flops * size;
  launch.flops = {flops};
  return launch;
}

template <typename OpT>
static Launch describeAttention(OpT op, const HostValues &values,
                                CodeBuilder &host) {
  SmallVector<Size> query = getSizes(op, 0, values),
                    value = getSizes(op, 2, values);
  Value queries = host.i64(query[2]), keys = host.i64(value[2]);
  Value pairs = host.mul(queries, keys);
  compute::AttentionOptions options = compute::getAttentionOptions(op);
  if (options.isCausal) {
    // Count the visible pairs: the query at position p sees min(p + 1, keys)
    // keys.
    auto countBefore = [&](Value position) {
      Value end = host.max(position, host.i64(0)), side = host.min(end, keys);
      Value triangle =
          host.div(host.mul(side, host.add(side, host.i64(1))), host.i64(2));
      return host.add(triangle, host.mul(host.sub(end, side), keys));
    };
    auto countFrom = [&](Value first) {
      return host.sub(countBefore(host.add(first, queries)),
                      countBefore(first));
    };
    // If the offsets are in a tensor, assume that the queries are the last
    // positions, as in decoding.
    Value first = options.offsets  ? host.sub(keys, queries)
                  : options.offset ? values.getScalar(options.offset)
                                   : host.i64(0);
    pairs = countFrom(first);
    if (options.window != 0)
      pairs =
          host.sub(pairs, countFrom(host.sub(first, host.i64(options.window))));
  }
  Launch launch = describeByOperands(op, values);
  launch.kind = "attention";
  // The forward has two matmuls. The backward has five: it recomputes the
  // scores, and then four gradients.
  constexpr bool isForward = std::is_same_v<OpT, compute::AttentionOp>;
  Size perWidth = query[0] * query[1] * Size(pairs) * 2;
  launch.flops = {perWidth * query[3] * (isForward ? 1 : 3),
                  perWidth * value[3] * (isForward ? 1 : 2)};
  launch.details = {{"Causal", {op.getCausal() ? 1 : 0}},
                    {"Masked", {options.mask ? 1 : 0}},
                    {"Queries", {query[2]}}};
  return launch;
}

Launch dtensor::describeLibraryOp(Operation *op, const HostValues &values,
                                  CodeBuilder &host) {
  if (auto grouped = dyn_cast<compute::GroupedMatmulOp>(op))
    return describeGrouped(grouped, values, host);
  if (auto convolution = dyn_cast<compute::ConvolutionOp>(op))
    return describeConvolution(convolution, values);
  if (auto backward = dyn_cast<compute::AttentionBackwardOp>(op))
    return describeAttention(backward, values, host);
  return describeAttention(cast<compute::AttentionOp>(op), values, host);
}
