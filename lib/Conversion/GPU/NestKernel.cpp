//===- NestKernel.cpp - A thread for each position of a nest --------------===//
//
// Neighbouring threads take neighbouring vectors, so their accesses coalesce.
//
//===----------------------------------------------------------------------===//

#include "GPU/Kernels.h"

using namespace mlir;
using namespace mlir::dtensor;

/// A reduction gets a thread group if it has at least this many terms. The
/// threshold is lower for adjacent terms, whose loads the group coalesces.
static constexpr int64_t minAdjacentTerms = 8, minDistantTerms = 32;
/// With this many results, one thread for each keeps any device busy.
static constexpr int64_t manyPositions = 1 << 19;

void dtensor::launchPoints(
    Launcher &launcher, ArrayRef<Loop> loops, size_t numAccesses,
    function_ref<void(CodeBuilder &, const Position &)> body) {
  Size count = countIterations(loops);
  if (count == 0)
    return;
  launcher.launch(
      KernelVariants::withoutVectors(count), [&](DeviceBuilder &builder) {
        builder.forEachThread(count, [&](Value flat) {
          body(builder,
               builder.locate(loops, Position(numAccesses, builder.i64(0)),
                              flat));
        });
      });
}

/// Estimates how many of the elements that `nest` accesses are contiguous along
/// `loop`.
static double countAdjacent(const LoopNest &nest, const Loop &loop) {
  double total = 0;
  for (auto [index, access] : llvm::enumerate(nest.accesses)) {
    if (!access.pointer || loop.strides[index] != 1)
      continue;
    double elements = 1;
    for (const Loop &other :
         llvm::concat<const Loop>(nest.parallel, nest.carried))
      if (other.strides[index] != 0)
        elements *= static_cast<double>(guess(other.extent));
    total += elements;
  }
  return total;
}

/// Moves the loop with the most contiguous elements innermost, and returns that
/// count.
static double moveAdjacentInward(const LoopNest &nest,
                                 SmallVectorImpl<Loop> &loops) {
  if (loops.empty())
    return 0;
  Loop *best = &loops.back();
  for (Loop &loop : loops)
    if (countAdjacent(nest, loop) > countAdjacent(nest, *best))
      best = &loop;
  std::rotate(best, best + 1, loops.end());
  return countAdjacent(nest, loops.back());
}

/// Emits a nest whose only parallel loop is not a whole number of vectors. The
/// first threads take a vector each, and the rest one element of the tail each.
static void emitWithTail(DeviceBuilder &builder, CodeBuilder &host,
                         NestBuilder &steps, const Lanes &lanes) {
  Value extent = host.i64(lanes.loop->extent), width = host.i64(lanes.count);
  Value vectors = host.div(extent, width), rest = host.rem(extent, width);
  builder.forEachThread(Size(host.add(vectors, rest)), [&](Value flat) {
    auto runAt = [&](Value index, const Lanes &active) {
      steps.runInOrder(advance(builder, steps.getOrigin(), *lanes.loop, index),
                       active);
    };
    Value isVector = builder.less(flat, vectors);
    builder.when(isVector, [&] { runAt(builder.mul(flat, width), lanes); });
    builder.when(builder.negate(isVector), [&] {
      Value tail = builder.mul(vectors, width);
      runAt(builder.add(tail, builder.sub(flat, vectors)), {});
    });
  });
}

static void launchInOrder(Launcher &launcher, const LoopNest &nest) {
  bool allowsTail = nest.parallel.size() == 1;
  KernelVariants variants =
      nest.parallel.empty()
          ? KernelVariants::withoutVectors({})
          : KernelVariants::choose(launcher.host, nest, nest.parallel.back(),
                                   nest.body->getOperations().size(),
                                   allowsTail);
  launcher.launch(variants, [&](DeviceBuilder &builder) {
    NestBuilder steps(builder, launcher.context, nest);
    Lanes lanes{nullptr, builder.getLanes(), nullptr};
    SmallVector<Loop> loops = builder.makeChunks(nest.parallel, lanes.count);
    if (lanes.count > 1) {
      lanes.loop = &nest.parallel.back();
      if (allowsTail &&
          lanes.loop->extent.getConstant().value_or(1) % lanes.count != 0)
        return emitWithTail(builder, launcher.host, steps, lanes);
    }
    builder.forEachThread(countIterations(loops), [&](Value flat) {
      steps.runInOrder(builder.locate(loops, steps.getOrigin(), flat), lanes);
    });
  });
}

void dtensor::launchNest(Launcher &launcher, LoopNest nest) {
  if (launchTranspose(launcher, nest))
    return;
  if (nest.carried.empty())
    return launchInOrder(launcher, nest);
  double adjacentResults = moveAdjacentInward(nest, nest.parallel);
  if (!nest.isReassociable)
    return launchInOrder(launcher, nest);

  bool isAlongRows = moveAdjacentInward(nest, nest.carried) > adjacentResults ||
                     nest.parallel.empty();
  int64_t terms = guess(countIterations(nest.carried));
  if (isAlongRows ? terms >= minAdjacentTerms
                  : terms >= minDistantTerms &&
                        guess(countIterations(nest.parallel)) < manyPositions)
    return launchReduction(launcher, nest, isAlongRows);
  launchInOrder(launcher, nest);
}
