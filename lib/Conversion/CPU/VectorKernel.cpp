//===- VectorKernel.cpp - A loop nest as vector code ----------------------===//

#include "CPU/VectorKernel.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::dtensor;

/// A short reduction waits on its own last step, so it gets this many registers
/// for each accumulator.
static constexpr int64_t independentChains = 4;
static constexpr size_t shortBodyOps = 8;

namespace {
struct Choice {
  /// No loop if the code is scalar.
  Lanes lanes;
  bool isReduction = false;
  /// Roughly, instructions for each iteration of the nest.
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
    // A gather takes about one instruction a lane, and a scatter two.
    if (access.pointer && stride != 0 && stride != 1)
      accessCost = std::min(lanes, extent) * (index < nest.numOutputs ? 2 : 1);
    cost += access.isAccumulator ? accessCost / reduced : accessCost;
  }
  cost *= std::ceil(extent / lanes) / extent;
  if (isReduction)
    cost += 2 * std::log2(std::min(lanes, extent)) / reduced;

  int64_t count = nativeLanes;
  if (!nest.carried.empty() &&
      nest.body->getOperations().size() <= shortBodyOps &&
      extent >= lanes * independentChains)
    count *= independentChains;
  if (std::optional<int64_t> known = loop.extent.getConstant())
    count = std::min(count, static_cast<int64_t>(llvm::PowerOf2Ceil(*known)));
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

/// Runs `body` on each whole vector of the loop of `lanes`, then on the rest.
static Values sweepVectors(
    CodeBuilder &builder, Lanes lanes, const Position &start, ValueRange state,
    function_ref<Values(const Position &, const Lanes &, ValueRange)> body) {
  Value extent = builder.i64(lanes.loop->extent),
        step = builder.i64(lanes.count);
  Value rest = builder.rem(extent, step), tail = builder.sub(extent, rest);
  auto run = [&](Value index, ValueRange current) {
    return body(advance(builder, start, *lanes.loop, index), lanes, current);
  };
  Values afterWhole = builder.loop(builder.i64(0), tail, step, state, run);
  Type i32 = builder.getI32Type();
  lanes.mask = builder.less(
      builder.iota(i32, lanes.count),
      builder.broadcast(builder.createOrFold<arith::TruncIOp>(i32, rest),
                        lanes.count));
  return builder.loop(tail, extent, step, afterWhole, run);
}

/// Combines the lanes of each vector in `state`, as a tree.
static Values combineLanes(CodeBuilder &builder, NestBuilder &steps,
                           Values state, int64_t lanes) {
  auto slice = [&](int64_t first) {
    return llvm::map_to_vector<4>(state, [&](Value vector) -> Value {
      if (lanes == 1)
        return vector::ExtractOp::create(builder, vector, first);
      return vector::ShuffleOp::create(
          builder, vector, vector,
          llvm::to_vector(llvm::seq(first, first + lanes)));
    });
  };
  while ((lanes /= 2) > 0) {
    Values low = slice(0), high = slice(lanes);
    state = steps.combine(low, high, lanes);
  }
  return state;
}

static void reduceAcrossLanes(CodeBuilder &builder, NestBuilder &steps,
                              const LoopNest &nest, const Lanes &lanes,
                              const Position &position) {
  auto step = [&](const Position &inner, const Lanes &active,
                  ValueRange state) {
    Values next = steps.step(inner, active, state);
    if (active.mask)
      for (auto [value, before] : llvm::zip_equal(next, state))
        value = builder.select(active.mask, value, before);
    return next;
  };
  Values partial =
      sweep(builder, without(nest.carried, lanes.loop), position,
            steps.getIdentities(lanes.count),
            [&](const Position &row, ValueRange state) {
              return sweepVectors(builder, lanes, row, state, step);
            });
  steps.finish(position, combineLanes(builder, steps, partial, lanes.count));
}

void dtensor::emitVectorKernel(CodeBuilder &builder, KernelContext &context,
                               const LoopNest &nest, int64_t vectorBits) {
  Choice choice = chooseLoop(nest, vectorBits / 32);
  NestBuilder steps(builder, context, nest);
  auto runInOrder = [&](const Position &position, const Lanes &lanes,
                        ValueRange) {
    steps.runInOrder(position, lanes);
    return Values();
  };
  sweep(builder, without(nest.parallel, choice.lanes.loop), steps.getOrigin(),
        {}, [&](const Position &position, ValueRange) {
          if (!choice.lanes.loop)
            steps.runInOrder(position);
          else if (choice.isReduction)
            reduceAcrossLanes(builder, steps, nest, choice.lanes, position);
          else
            sweepVectors(builder, choice.lanes, position, {}, runInOrder);
          return Values();
        });
}
