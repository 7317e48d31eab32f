//===- Vectors.cpp - Loops that are spread over lanes ---------------------===//

#include "CPU/Vectors.h"

#include "Codegen/LongSums.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::dtensor;

/// A reduction with a short body is limited by the latency of its accumulator,
/// so each accumulator gets this many independent registers.
static constexpr int64_t independentChains = 4;
static constexpr size_t shortBodyOps = 8;

int64_t dtensor::countLanes(const Loop &loop, Block &body, bool reduces,
                            int64_t nativeLanes) {
  int64_t count = nativeLanes;
  if (reduces && body.getOperations().size() <= shortBodyOps &&
      loop.extent.estimate() >= static_cast<double>(count * independentChains))
    count *= independentChains;
  if (std::optional<int64_t> known = loop.extent.getConstant())
    count = std::min(count, static_cast<int64_t>(llvm::PowerOf2Ceil(*known)));
  return count;
}

Values dtensor::emitVectorLoop(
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

Values dtensor::emitVectorReduction(
    CodeBuilder &builder, ArrayRef<Loop> outer, const Lanes &lanes,
    const Position &start, ArrayRef<Operation *> combiners,
    function_ref<Values(const Position &, const Lanes &, ValueRange)> body) {
  LongSums sums(builder, combiners, countIterations(outer) * lanes.loop->extent,
                lanes.count);
  auto step = [&](const Position &position, const Lanes &active,
                  ValueRange state) {
    return sums.step(state, [&](ValueRange current) {
      Values next = body(position, active, current);
      // The lanes beyond the loop's end keep their values.
      if (active.mask)
        for (auto [value, before] : llvm::zip_equal(next, current))
          value = builder.select(active.mask, value, before);
      return next;
    });
  };
  Values identities =
      llvm::map_to_vector<4>(combiners, [&](Operation *combiner) {
        return builder.broadcast(getIdentity(builder, combiner), lanes.count);
      });
  return sums.run(identities, [&](ValueRange initial) {
    return emitLoops(builder, outer, start, initial,
                     [&](const Position &row, ValueRange state) {
                       return emitVectorLoop(builder, lanes, row, state, step);
                     });
  });
}

Values dtensor::combineLanes(
    CodeBuilder &builder, Values state, int64_t lanes,
    function_ref<Values(ValueRange, ValueRange, int64_t)> combine) {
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
    state = combine(low, high, lanes);
  }
  return state;
}
