//===- CudnnAttention.cpp - Attention as a problem for cuDNN --------------===//
//
// A cuDNN plan takes up to a second to make, and has its sizes and strides
// built in. So a symbolic length is rounded up to a bound, the plan is made for
// the bound, and the real lengths are passed in device memory.
//
// An operand is copied through scratch memory if cuDNN cannot take it as it is:
// if it is shorter than the bound, is misaligned, or is a gradient in f32.
//
//===----------------------------------------------------------------------===//

#include "CUDA/Libraries/GpuAttention.h"

using namespace dtensor::runtime;
using namespace dtensor::runtime::cudnn;
using kernels::AttentionLengths;

/// cuDNN loads and stores 16 bytes at a time, which is this many f16 or bf16.
static constexpr int64_t vector = 8;
static constexpr int64_t maxWidth = 256, minBound = 128, keyTile = 128;

namespace {
/// One of the call's tensors, and how cuDNN gets it.
struct Operand {
  Slot slot;
  DTensorHeads given;
  std::array<int64_t, 4> sizes;
  /// `bound` is the length that the plan is made for, and `type` the
  /// DTensorElementType of `given`.
  int64_t bound, type;
  bool isWritten;
  bool isCopied = false;
};

/// How one call is put to cuDNN: the Problem to plan for, the operands that are
/// copied, and the kernels that run before and after.
class Arrangement {
public:
  /// With `isPacked`, the plan always has dense layouts, and an operand with
  /// other strides is copied.
  Arrangement(const DTensorAttention &call, bool isBackward, bool isPacked);

  const Problem &getProblem() const { return problem; }
  CudnnOutcome enqueue(Queue &queue, Plan *plan);

private:
  void chooseMasking();
  void addBias();
  void addOperand(Operand operand);
  void addVector(Slot slot, int64_t size) {
    problem.tensors[slot] = {{size, 1, 1, 1}, {1, 1, 1, 1}};
  }
  bool has(Slot slot) const { return problem.tensors[slot].sizes[0] != 0; }
  int64_t getPlannedType(const Operand &operand) const {
    return operand.slot == LogSumExp ? int64_t{DTENSOR_F32} : call.elementType;
  }
  DTensorHeads getPlanned(const Operand &operand, void *address) const;
  /// Copies an input to `address`. For an operand that cuDNN writes, it fills
  /// that memory with zeros instead.
  void copyIn(Queue &queue, const Operand &operand, void *address) const;
  void copyOut(Queue &queue, const Operand &operand, void *address) const;

  const DTensorAttention &call;
  bool isPacked;
  Problem problem = {};
  int64_t queryBound, keyBound;
  AttentionLengths::Rule rule = AttentionLengths::AsGiven;
  /// Whether the causal mask and the window are written into the bias, because
  /// cuDNN's own options cannot express them for this call.
  bool isStructureInBias = false;
  std::array<Operand, Bias> operands = {};
  size_t numOperands = 0;
};
} // namespace

static int64_t getBound(const DTensorAttention &call, int64_t length) {
  return call.hasSymbolicLengths
             ? roundUpCoarsely(std::max(length, minBound), 2)
             : length;
}

Arrangement::Arrangement(const DTensorAttention &call, bool isBackward,
                         bool isPacked)
    : call(call), isPacked(isPacked), queryBound(getBound(call, call.queries)),
      keyBound(getBound(call, call.keys)) {
  problem.isBFloat16 = call.elementType == DTENSOR_BF16;
  problem.isBackward = isBackward;
  problem.scale = call.scale;
  chooseMasking();
  if (call.maskType >= 0 || isStructureInBias)
    addBias();
  if (call.hasSymbolicLengths || call.keyLengths.data ||
      rule != AttentionLengths::AsGiven) {
    addVector(QueryLengths, call.batch);
    addVector(KeyLengths, call.batch);
  }
  if (call.dropout > 0) {
    problem.dropout = call.dropout;
    addVector(Seed, 1);
    addVector(SeedOffset, 1);
  }

  int64_t element = call.elementType;
  auto byQuery = [&](Slot slot, const DTensorHeads &heads, int64_t width,
                     int64_t type, bool isWritten) {
    addOperand({slot,
                heads,
                {call.batch, call.heads, call.queries, width},
                queryBound,
                type,
                isWritten});
  };
  auto byKey = [&](Slot slot, const DTensorHeads &heads, int64_t width,
                   int64_t type, bool isWritten) {
    addOperand({slot,
                heads,
                {call.batch, call.keyHeads, call.keys, width},
                keyBound,
                type,
                isWritten});
  };
  byQuery(Query, call.query, call.width, element, false);
  byKey(Key, call.key, call.width, element, false);
  byKey(Value, call.value, call.valueWidth, element, false);
  byQuery(Output, call.output, call.valueWidth, element, !isBackward);
  byQuery(LogSumExp, call.logSumExp, 1, DTENSOR_F32, !isBackward);
  if (!isBackward)
    return;
  auto gradientType = [&](int bit) {
    return call.narrowGradients >> bit & 1 ? element : int64_t{DTENSOR_F32};
  };
  byQuery(OutputGradient, call.outputGradient, call.valueWidth, element, false);
  byQuery(QueryGradient, call.queryGradient, call.width, gradientType(0), true);
  byKey(KeyGradient, call.keyGradient, call.width, gradientType(1), true);
  byKey(ValueGradient, call.valueGradient, call.valueWidth, gradientType(2),
        true);
}

void Arrangement::chooseMasking() {
  if (!call.isCausal)
    return;
  bool isOnDevice = call.queryOffsets.data, hasMask = call.maskType >= 0;
  int64_t offset = call.queryOffset;
  // A window that reaches past the first key hides nothing.
  int64_t window = !isOnDevice && call.window - call.queries >= offset
                       ? 0
                       : std::min<int64_t>(call.window, INT32_MAX);
  if (call.queries == 1 && window == 0 && (isOnDevice || offset >= 0)) {
    rule = AttentionLengths::UpToQuery;
    return;
  }
  if (!isOnDevice && offset == 0) {
    problem.diagonal = Diagonal::TopLeft;
    // cuDNN's window is not known to be right where a row sees no key.
    isStructureInBias = window > 0 && (hasMask || call.keyLengths.data ||
                                       call.queries > call.keys);
  } else if (!hasMask && call.dropout == 0 &&
             (isOnDevice ||
              (offset > 0 && offset <= call.keys - call.queries))) {
    problem.diagonal = Diagonal::BottomRight;
    rule = AttentionLengths::AtLastQuery;
  } else {
    isStructureInBias = true;
  }
  if (!isStructureInBias)
    problem.window = window;
}

void Arrangement::addBias() {
  auto variesAlong = [&](int dim) {
    return call.maskType >= 0 && call.mask.strides[dim] != 0;
  };
  bool variesBySequence =
      variesAlong(0) || (isStructureInBias && call.queryOffsets.data);
  // With a bias that broadcasts along the queries, cuDNN 9.19 gives wrong
  // gradients and no error.
  bool variesByQuery =
      variesAlong(2) || isStructureInBias || problem.isBackward;
  // cuDNN's backward may also give a score of 0 to the unused keys of the last
  // tile, which can overflow into NaN. So round the keys up to whole tiles, and
  // let the bias hide the extra ones.
  if (problem.isBackward || call.dropout > 0)
    keyBound = ceilDiv(keyBound, keyTile) * keyTile;
  auto &[sizes, strides] = problem.tensors[Bias];
  sizes = {variesBySequence ? call.batch : 1, variesAlong(1) ? call.heads : 1,
           variesByQuery ? queryBound : 1, keyBound};
  int64_t row = ceilDiv(keyBound, vector) * vector;
  strides = {sizes[1] * sizes[2] * row, sizes[2] * row, row, 1};
}

/// Returns the operand's strides as cuDNN should get them. A dimension of size
/// 1 may come with any stride, so it gets the one that it would have in a
/// tensor stored as batch x length x heads x width.
static std::array<int64_t, 4> tidyStrides(const Operand &operand) {
  auto [batch, heads, length, width] = operand.sizes;
  const int64_t *given = operand.given.strides;
  int64_t head = heads > 1 ? given[1] : width;
  int64_t row = length > 1 ? given[2] : heads * head;
  return {batch > 1 ? given[0] : std::max(heads * head, length * row), head,
          row, 1};
}

void Arrangement::addOperand(Operand operand) {
  auto [batch, heads, length, width] = operand.sizes;
  int64_t bound = operand.bound;
  auto &[sizes, strides] = problem.tensors[operand.slot];
  sizes = {batch, heads, bound, width};
  strides = {bound * heads * width, width, heads * width, 1};
  if (operand.slot == LogSumExp)
    strides = {heads * bound, bound, 1, 1};

  bool hasPlannedLayout = true, hasVectorStrides = true;
  for (size_t dim = 0; dim < 3; ++dim) {
    int64_t stride = operand.given.strides[dim];
    if (operand.sizes[dim] == 1)
      continue;
    hasPlannedLayout &= stride == strides[dim];
    hasVectorStrides &= stride > 0 && stride % vector == 0;
  }
  bool mayKeepLayout = hasVectorStrides && !isPacked &&
                       !call.hasSymbolicLengths && operand.slot != LogSumExp;
  operand.isCopied =
      length != bound || operand.type != getPlannedType(operand) ||
      reinterpret_cast<uintptr_t>(operand.given.data) % (2 * vector) != 0 ||
      !(hasPlannedLayout || mayKeepLayout);
  if (!operand.isCopied && !hasPlannedLayout)
    strides = tidyStrides(operand);
  operands[numOperands++] = operand;
}

static void launchCopy(Queue &queue, const kernels::CopyHeads &copy) {
  const int64_t *sizes = copy.sizes;
  queue.launch(
      Kernel::CopyHeads,
      countBlocks(sizes[0] * sizes[1] * sizes[2] * ceilDiv(sizes[3], vector)),
      copy);
}

DTensorHeads Arrangement::getPlanned(const Operand &operand,
                                     void *address) const {
  DTensorHeads planned{address, {}};
  std::ranges::copy(problem.tensors[operand.slot].strides, planned.strides);
  return planned;
}

// The padding is zeroed, since a NaN there would survive a weight of 0.
void Arrangement::copyIn(Queue &queue, const Operand &operand,
                         void *address) const {
  auto [batch, heads, length, width] = operand.sizes;
  launchCopy(queue, {operand.given,
                     getPlanned(operand, address),
                     operand.type,
                     getPlannedType(operand),
                     {batch, heads, operand.bound, width},
                     operand.isWritten ? 0 : length});
}

void Arrangement::copyOut(Queue &queue, const Operand &operand,
                          void *address) const {
  auto [batch, heads, length, width] = operand.sizes;
  launchCopy(queue, {getPlanned(operand, address),
                     operand.given,
                     getPlannedType(operand),
                     operand.type,
                     {batch, heads, length, width},
                     length});
}

CudnnOutcome Arrangement::enqueue(Queue &queue, Plan *plan) {
  DeviceScratch scratch(queue);
  CudnnCall cudnn{plan, {}, nullptr};
  Addresses &addresses = cudnn.addresses;
  auto used = std::span(operands).first(numOperands);
  for (const Operand &operand : used) {
    // A call with dropout cannot fall back to our kernels if scratch memory
    // runs short. So reserve room even for an operand that is not copied: the
    // real run may have less aligned addresses than the measuring run.
    void *room = nullptr;
    if (const auto &[sizes, strides] = problem.tensors[operand.slot];
        operand.isCopied || call.dropout > 0)
      room = scratch.take(sizes[0] * sizes[1] * sizes[2] * sizes[3] *
                          getFloatBytes(getPlannedType(operand)));
    addresses[operand.slot] = operand.isCopied ? room : operand.given.data;
  }
  const auto &[biasSizes, biasStrides] = problem.tensors[Bias];
  addresses[Bias] = scratch.take<uint16_t>(biasSizes[0] * biasStrides[0]);
  AttentionLengths lengths{call, rule, scratch.take<int32_t>(call.batch),
                           scratch.take<int32_t>(call.batch),
                           scratch.take<int32_t>(call.batch)};
  addresses[QueryLengths] = lengths.queryLengths;
  addresses[KeyLengths] = lengths.keyLengths;
  addresses[Seed] = const_cast<int64_t *>(call.seed);
  addresses[SeedOffset] = scratch.take<int64_t>(1);
  cudnn.workspace = scratch.take(Libraries::getCudnn().getWorkspaceBytes(plan));
  if (!scratch.fits())
    return {};

  if (has(Bias)) {
    kernels::AttentionBias bias{
        call,
        addresses[Bias],
        {biasSizes[0], biasSizes[1], biasSizes[2], biasStrides[2]}};
    bias.call.keyLengths = {};
    if (!isStructureInBias)
      bias.call.isCausal = bias.call.window = 0;
    queue.launch(Kernel::WriteBias,
                 countBlocks(biasSizes[0] * biasStrides[0] / vector), bias);
  }
  if (has(KeyLengths))
    queue.launch(Kernel::WriteLengths, countBlocks(call.batch), lengths);
  if (has(Seed))
    launchCopy(queue, {{},
                       {addresses[SeedOffset], {}},
                       DTENSOR_F32,
                       DTENSOR_F32,
                       {1, 1, 1, 2},
                       0});
  bool mayEndEarly = call.keyLengths.data || rule != AttentionLengths::AsGiven;
  for (const Operand &operand : used) {
    // cuDNN may leave the gradients of keys past a sequence's length unwritten,
    // so zero them first.
    bool isZeroed = mayEndEarly && operand.slot >= KeyGradient;
    if (isZeroed || (operand.isCopied && !operand.isWritten))
      copyIn(queue, operand, addresses[operand.slot]);
  }
  queue.push(cudnn);
  for (const Operand &operand : used)
    if (operand.isCopied && operand.isWritten)
      copyOut(queue, operand, addresses[operand.slot]);

  bool mayLeaveSome =
      call.keyLengths.data ||
      (rule != AttentionLengths::AsGiven && call.queryOffsets.data);
  return {true, mayLeaveSome ? lengths.isDone : nullptr};
}

/// Whether cuDNN is worth asking. The answer does not depend on addresses, so
/// measuring and running agree. With dropout, it is also the same for a forward
/// and its backward.
static bool suitsCudnn(const DTensorAttention &call, int capability) {
  auto suits = [](int64_t width) {
    return width > 0 && width % vector == 0 && width <= maxWidth;
  };
  // Our kernel decodes in one launch that overlaps with its neighbours. cuDNN
  // needs two more for the lengths, and a growing cache would be copied up to
  // its bound for each token. But once many heads share their keys, the time
  // goes into arithmetic, and only cuDNN uses tensor cores.
  constexpr int64_t maxDecodedGroup = 8;
  bool isDecoding =
      call.hasSymbolicLengths
          ? call.queries <= maxDecodedQueries
          : call.queries == 1 && call.heads <= maxDecodedGroup * call.keyHeads;
  bool hasBackward = call.isBackward || call.dropout > 0;
  return capability >= 80 && getFloatBytes(call.elementType) == 2 &&
         suits(call.width) && suits(call.valueWidth) && !isDecoding &&
         call.maskType != DTENSOR_F32 && call.heads > 0 && call.keys > 1 &&
         call.queries > (hasBackward ? 1 : 0);
}

CudnnOutcome dtensor::runtime::attendWithCudnn(Queue &queue,
                                               const DTensorAttention &call) {
  Libraries &libraries = queue.getLibraries();
  if (!suitsCudnn(call, libraries.getCapability()))
    return {};
  // Our kernels and cuDNN's drop different weights for the same seed. So cuDNN
  // gets a forward only if it can also take the backward, and vice versa.
  bool hasDropout = call.dropout > 0, isBackward = call.isBackward;
  if (hasDropout &&
      !libraries.getPlan(Arrangement(call, !isBackward, true).getProblem()))
    return {};
  Arrangement arrangement(call, isBackward, /*isPacked=*/hasDropout);
  Plan *plan = libraries.getPlan(arrangement.getProblem());
  return plan ? arrangement.enqueue(queue, plan) : CudnnOutcome();
}
