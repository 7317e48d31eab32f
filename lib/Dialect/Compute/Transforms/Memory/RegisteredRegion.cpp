//===- RegisteredRegion.cpp - Buffers for symmetric kernels ---------------===//

#include "Memory/RegisteredRegion.h"

#include "dtensor/Runtime/ProgramABI.h"

using namespace mlir;
using namespace mlir::collective;
using namespace mlir::dtensor;

/// A world keeps its registered memory until it ends, so a larger buffer, such
/// as that of gathered logits, stays in the workspace.
static constexpr int64_t maxBufferBytes = 256 << 20;

/// Follows `ncclSymkImplemented` in NCCL 2.28.
static bool hasSymmetricKernel(StartOpInterface start) {
  bool isFloat = isa<Float16Type, BFloat16Type, Float32Type>(
      start.getInput().getType().getElementType());
  if (auto op = dyn_cast<AllReduceOp>(*start))
    return isFloat && op.getReduction() == Reduction::Sum;
  if (auto op = dyn_cast<ReduceScatterOp>(*start))
    return isFloat && op.getReduction() == Reduction::Sum;
  return isa<AllGatherOp>(*start);
}

/// The allocation that `buffer` is a view of. Null if there is none, or if the
/// view's offset may differ between ranks.
static Value findSymmetricSource(Value buffer, Shapes &shapes) {
  auto isSameOnAllRanks = [&](Value operand) {
    return !operand.getType().isIndex() ||
           Shapes::dependsOnlyOnSizes(shapes.lift(operand));
  };
  while (Operation *op = buffer.getDefiningOp()) {
    if (!llvm::all_of(op->getOperands(), isSameOnAllRanks))
      break;
    auto view = dyn_cast<ViewLikeOpInterface>(op);
    if (!view)
      return buffer;
    buffer = view.getViewSource();
  }
  return nullptr;
}

/// Whether nothing but `start` and `wait` uses `buffer` from `start` on.
static bool diesIn(Value buffer, Operation *start, Operation *wait) {
  return llvm::all_of(buffer.getUsers(), [&](Operation *user) {
    if (auto view = dyn_cast<ViewLikeOpInterface>(user))
      return diesIn(view.getViewDest(), start, wait);
    user = start->getBlock()->findAncestorOpInBlock(*user);
    return user == start || user == wait || user->isBeforeInBlock(start);
  });
}

namespace {
struct Transfer {
  StartOpInterface start;
  Temporary *input, *output;
};
} // namespace

/// Whether the input is whole and dies in the collective, and the output is
/// whole and new.
static bool mayShareMemory(Transfer transfer) {
  auto [start, input, output] = transfer;
  auto isAlone = [](const Temporary *each, Value buffer) {
    return each->alloc && each->alloc == getWholeAllocation(buffer) &&
           each->aliases.empty() && !each->ownBlock;
  };
  return input != output && isAlone(input, start.getInput()) &&
         isAlone(output, start.getOutput()) && start->hasOneUse() &&
         output->lifetime.first == start &&
         diesIn(input->alloc, start, *start->user_begin());
}

/// Merges the buffers of `transfer`, if that cannot enlarge the region.
static void workInPlace(Transfer transfer, ArrayRef<Temporary *> registered,
                        BufferBounds &bounds) {
  if (!mayShareMemory(transfer))
    return;
  auto [start, input, output] = transfer;
  Lifetime merged{input->lifetime.first, output->lifetime.last};
  if (isa<AllReduceOp>(*start)) {
    input->aliases.push_back(std::exchange(output->alloc, nullptr));
    input->lifetime = merged;
    return;
  }

  // The stacked buffer will live for as long as the block does. It must not
  // meet another buffer in that added time.
  bool gathers = isa<AllGatherOp>(*start);
  Temporary *stack = gathers ? output : input;
  Temporary *block = gathers ? input : output;
  auto isMet = [&](const Temporary *other) {
    return other->alloc && other != stack && other != block &&
           overlap(other->lifetime, merged) &&
           !overlap(other->lifetime, stack->lifetime);
  };
  // Kernels are fastest on aligned buffers, and ranks then choose them alike.
  AffineExpr bytes = bounds.getMaxBytes(block->alloc).value_or(nullptr);
  if (!bytes || !bytes.isMultipleOf(DTENSOR_WORKSPACE_ALIGNMENT) ||
      llvm::any_of(registered, isMet))
    return;
  stack->ownBlock = {std::exchange(block->alloc, nullptr), bytes,
                     getGroupAxes(start)};
  stack->lifetime = merged;
}

SmallVector<Temporary> dtensor::takeRegisteredBuffers(
    func::FuncOp function, SmallVector<Temporary> &temporaries, Shapes &shapes,
    BufferBounds &bounds, int64_t minBytes) {
  DenseMap<Value, Temporary *> owners;
  for (Temporary &each : temporaries)
    owners[each.alloc] = &each;
  auto findOwner = [&](Value buffer) {
    return buffer ? owners.lookup(findSymmetricSource(buffer, shapes))
                  : nullptr;
  };

  SmallVector<Transfer> transfers;
  SetVector<Temporary *> registered;
  for (auto start : function.getOps<StartOpInterface>()) {
    Temporary *input = findOwner(start.getInput());
    Temporary *output = findOwner(start.getOutput());
    if (!input || !output || !hasSymmetricKernel(start) ||
        getGroupSize(start) < 2)
      continue;
    // A collective in an exchange goes through NCCL only once it outgrows that.
    int64_t least = minBytes;
    if (auto exchange = ExchangeOp::find(start))
      least = std::max(
          least, std::min(exchange.getLimitAttr().getInt(), maxBufferBytes) *
                         getGroupSize(start) +
                     1);
    auto getBytes = [&](Sizes::Sample sample) {
      return std::max(shapes.evaluate(input->bytes, sample),
                      shapes.evaluate(output->bytes, sample));
    };
    if (getBytes(Sizes::Sample::Large) < least ||
        getBytes(Sizes::Sample::Typical) > maxBufferBytes)
      continue;
    transfers.push_back({start, input, output});
    registered.insert(input);
    registered.insert(output);
  }
  for (Transfer transfer : transfers)
    workInPlace(transfer, registered.getArrayRef(), bounds);

  SmallVector<Temporary> taken;
  for (Temporary *each : registered) {
    if (each->alloc)
      taken.push_back(*each);
    each->alloc = nullptr;
  }
  llvm::erase_if(temporaries, [](Temporary &each) { return !each.alloc; });
  return taken;
}
