//===- LongSums.cpp - Accurate sums of many f32 terms ---------------------===//

#include "Codegen/LongSums.h"

using namespace mlir;
using namespace mlir::dtensor;

/// With this many steps to a block, the relative error stays below 1e-6, and
/// the work in f64 is a few percent of the whole.
static constexpr int64_t blockSteps = 64;

static bool mayBeLong(const Size &terms, int64_t sharers) {
  std::optional<int64_t> known = terms.getConstant();
  return !known || *known > blockSteps * sharers;
}

Type dtensor::getScanType(Type type, const Size &length) {
  return type.isF32() && mayBeLong(length, /*sharers=*/1)
             ? Float64Type::get(type.getContext())
             : type;
}

Value dtensor::convertFloat(CodeBuilder &builder, Value value, Type element) {
  Type type = CodeBuilder::withLanesOf(value, element);
  if (type == value.getType())
    return value;
  if (element.isF64())
    return arith::ExtFOp::create(builder, type, value);
  return arith::TruncFOp::create(builder, type, value);
}

SmallVector<Operation *> dtensor::getCombiners(const LoopNest &nest) {
  SmallVector<Operation *> combiners;
  for (const Access &output : nest.getOutputs())
    if (output.isAccumulator)
      combiners.push_back(output.combiner);
  return combiners;
}

LongSums::LongSums(CodeBuilder &builder, ArrayRef<Operation *> combiners,
                   const Size &terms, int64_t sharers, int64_t chunk)
    : builder(builder), numAccumulators(combiners.size()),
      blockTerms(blockSteps * chunk) {
  if (!mayBeLong(terms, sharers * chunk))
    return;
  for (auto [index, combiner] : llvm::enumerate(combiners))
    if (isa_and_present<arith::AddFOp>(combiner) &&
        combiner->getResult(0).getType().isF32())
      sums.push_back(index);
}

Value LongSums::getTotal(ValueRange state, size_t index) {
  return arith::AddFOp::create(
      builder, state[numAccumulators + index],
      convertFloat(builder, state[sums[index]], builder.getF64Type()));
}

Values LongSums::run(ValueRange initial, Update loops) {
  if (sums.empty())
    return loops(initial);
  Values state(initial);
  for (size_t sum : sums)
    state.push_back(builder.zero(
        CodeBuilder::withLanesOf(initial[sum], builder.getF64Type())));
  state.push_back(builder.i64(0));
  state = loops(state);

  Values accumulators(ArrayRef(state).take_front(numAccumulators));
  Value hasTotals = builder.less(builder.i64(blockTerms - 1), state.back());
  return builder.when(hasTotals, accumulators, [&] {
    Values totals = accumulators;
    for (auto [index, sum] : llvm::enumerate(sums))
      totals[sum] =
          convertFloat(builder, getTotal(state, index), builder.getF32Type());
    return totals;
  });
}

Values LongSums::step(ValueRange state, Update body, int64_t terms) {
  if (sums.empty())
    return body(state);
  Values next = body(state.take_front(numAccumulators));
  llvm::append_range(next, state.drop_front(numAccumulators).drop_back());
  Value count = builder.add(state.back(), builder.i64(terms));
  Value endsBlock = builder.equal(
      builder.both(count, builder.i64(blockTerms - 1)), builder.i64(0));
  next = builder.when(endsBlock, next, [&] {
    Values restarted = next;
    for (auto [index, sum] : llvm::enumerate(sums)) {
      restarted[numAccumulators + index] = getTotal(next, index);
      restarted[sum] = builder.zero(next[sum].getType());
    }
    return restarted;
  });
  next.push_back(count);
  return next;
}
