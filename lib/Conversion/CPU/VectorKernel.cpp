//===- VectorKernel.cpp - A loop nest as vector code ----------------------===//

#include "CPU/VectorKernel.h"

#include "CPU/Vectors.h"
#include "Codegen/LongSums.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {
struct Choice {
  /// The loop to vectorize, which is null for scalar code.
  Lanes lanes;
  bool isReduction = false;
  /// An estimate of the instructions for each iteration of the nest.
  double cost = 0;
};
} // namespace

static Choice evaluate(const LoopNest &nest, const Loop &loop, bool isReduction,
                       int64_t nativeLanes) {
  double extent = loop.extent.estimate();
  auto lanes = static_cast<double>(nativeLanes);
  auto cost = static_cast<double>(nest.body->getOperations().size());
  double reduced = countIterations(nest.carried).estimate();
  for (auto [index, access] : llvm::enumerate(nest.accesses)) {
    const Size &stride = loop.strides[index];
    double accessCost = 1;
    // A gather takes about one instruction for each lane, and a scatter two.
    if (access.pointer && stride != 0 && stride != 1)
      accessCost = std::min(lanes, extent) * (index < nest.numOutputs ? 2 : 1);
    cost += access.isAccumulator ? accessCost / reduced : accessCost;
  }
  cost *= std::ceil(extent / lanes) / extent;
  if (isReduction)
    cost += 2 * std::log2(std::min(lanes, extent)) / reduced;

  int64_t count =
      countLanes(loop, *nest.body, !nest.carried.empty(), nativeLanes);
  return {{&loop, count, nullptr}, isReduction, cost};
}

static Choice chooseLoop(const LoopNest &nest, int64_t nativeLanes) {
  Choice best;
  best.cost = static_cast<double>(nest.body->getOperations().size() +
                                  nest.accesses.size());
  auto consider = [&](ArrayRef<Loop> loops, bool isReduction) {
    for (const Loop &loop : loops)
      if (Choice choice = evaluate(nest, loop, isReduction, nativeLanes);
          choice.cost <= best.cost)
        best = choice;
  };
  consider(nest.parallel, /*isReduction=*/false);
  if (nest.isReassociable)
    consider(nest.carried, /*isReduction=*/true);
  return best;
}

static SmallVector<Loop> without(ArrayRef<Loop> loops, const Loop *left) {
  SmallVector<Loop> others;
  for (const Loop &loop : loops)
    if (&loop != left)
      others.push_back(loop);
  return others;
}

static void reduceAcrossLanes(CodeBuilder &builder, NestBuilder &steps,
                              const LoopNest &nest, const Lanes &lanes,
                              const Position &position) {
  auto step = [&](const Position &inner, const Lanes &active,
                  ValueRange state) {
    return steps.step(inner, active, state);
  };
  Values partial =
      emitVectorReduction(builder, without(nest.carried, lanes.loop), lanes,
                          position, getCombiners(nest), step);
  auto combine = [&](ValueRange a, ValueRange b, int64_t count) {
    return steps.combine(a, b, count);
  };
  steps.finish(position, combineLanes(builder, partial, lanes.count, combine));
}

void dtensor::callVectorKernel(KernelCaller &caller, KernelContext &context,
                               const LoopNest &nest, int64_t vectorBits) {
  Choice choice = chooseLoop(nest, vectorBits / 32);
  auto emit = [&](CodeBuilder &builder, ArrayRef<Loop> loops,
                  const Position &origin) {
    Lanes lanes = choice.lanes;
    if (lanes.loop && !choice.isReduction)
      lanes.loop = &loops[lanes.loop - nest.parallel.data()];
    NestBuilder steps(builder, context, nest);
    auto runInOrder = [&](const Position &position, const Lanes &active,
                          ValueRange) {
      steps.runInOrder(position, active);
      return Values();
    };
    emitLoops(builder, without(loops, lanes.loop), origin, {},
              [&](const Position &position, ValueRange) {
                if (!lanes.loop)
                  steps.runInOrder(position);
                else if (choice.isReduction)
                  reduceAcrossLanes(builder, steps, nest, lanes, position);
                else
                  emitVectorLoop(builder, lanes, position, {}, runInOrder);
                return Values();
              });
  };
  caller.call(nest.parallel, nest.accesses.size(),
              countIterations(nest.parallel) * countIterations(nest.carried) *
                  estimateWork(*nest.body),
              choice.lanes, emit);
}
