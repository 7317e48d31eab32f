//===- NestBuilder.cpp - The steps of running a loop nest -----------------===//

#include "Codegen/NestBuilder.h"

#include "Codegen/LongSums.h"

using namespace mlir;
using namespace mlir::dtensor;

static Size getLaneStride(size_t access, const Lanes &lanes) {
  return lanes.count == 1 ? 0 : lanes.loop->strides[access];
}

Value dtensor::getIdentity(CodeBuilder &builder, Operation *combiner) {
  return builder.constant(arith::getNeutralElement(combiner).value_or(nullptr));
}

Value dtensor::applyCombiner(CodeBuilder &builder, KernelContext &context,
                             Operation *combiner, Value a, Value b,
                             int64_t lanes) {
  BodyTranslator translator(builder, context, lanes);
  translator.bind(combiner->getOperand(0), a);
  translator.bind(combiner->getOperand(1), b);
  translator.translate(combiner);
  return translator.lookup(combiner->getResult(0));
}

NestBuilder::NestBuilder(CodeBuilder &builder, KernelContext &context,
                         const LoopNest &nest)
    : builder(builder), context(context), nest(nest) {
  for (auto [index, output] : llvm::enumerate(nest.getOutputs()))
    if (output.isAccumulator)
      accumulators.push_back(index);
}

Position NestBuilder::getOrigin() {
  return Position(nest.accesses.size(), builder.i64(0));
}

Value NestBuilder::getAddress(size_t access, const Position &position,
                              const Lanes &lanes) {
  Type element = nest.accesses[access].value.getType();
  Value first =
      builder.address(nest.accesses[access].pointer, element, position[access]);
  Size stride = getLaneStride(access, lanes);
  if (stride == 0 || stride == 1)
    return first;
  return builder.address(
      first, element,
      builder.mul(builder.iota(builder.getI64Type(), lanes.count),
                  builder.broadcast(builder.i64(stride), lanes.count)));
}

Value NestBuilder::load(size_t access, const Position &position,
                        const Lanes &lanes) {
  Value address = getAddress(access, position, lanes);
  Type element = nest.accesses[access].value.getType();
  if (getLaneStride(access, lanes) == 0)
    return builder.load(address, element);
  return builder.load(address, element, lanes.count, lanes.mask);
}

void NestBuilder::store(size_t access, const Position &position,
                        const Lanes &lanes, Value value) {
  builder.store(builder.broadcast(value, lanes.count),
                getAddress(access, position, lanes),
                nest.accesses[access].value.getType(), lanes.mask);
}

Values NestBuilder::loadState(const Position &position, const Lanes &lanes) {
  Values state;
  for (size_t index : accumulators) {
    const Access &output = nest.accesses[index];
    Value start = output.initial;
    if (!start && nest.carried.empty() && output.value.use_empty())
      start =
          builder.zero(CodeBuilder::getRegisterType(output.value.getType()));
    state.push_back(builder.broadcast(
        start ? start : load(index, position, lanes), lanes.count));
  }
  return state;
}

void NestBuilder::storeState(const Position &position, const Lanes &lanes,
                             ValueRange state) {
  for (auto [index, value] : llvm::zip_equal(accumulators, state))
    store(index, position, lanes, value);
}

Values NestBuilder::step(const Position &position, const Lanes &lanes,
                         ValueRange state) {
  BodyTranslator body(builder, context, lanes.count, lanes.mask);
  auto current = state.begin();
  for (auto [index, access] : llvm::enumerate(nest.accesses)) {
    if (!access.pointer)
      body.bindIndex(access.value, position[index],
                     getLaneStride(index, lanes));
    else if (access.isAccumulator)
      body.bind(access.value, *current++);
    else if (access.initial)
      body.bind(access.value, access.initial);
    else if (!access.value.use_empty())
      body.bind(access.value, load(index, position, lanes));
  }

  Values next, yielded = body.translate(*nest.body);
  for (auto [index, value] : llvm::enumerate(yielded)) {
    if (nest.accesses[index].isAccumulator)
      next.push_back(builder.broadcast(value, lanes.count));
    else
      store(index, position, lanes, value);
  }
  return next;
}

void NestBuilder::runInOrder(const Position &position, const Lanes &lanes) {
  LongSums sums(builder, getCombiners(nest), countIterations(nest.carried));
  auto addTerm = [&](const Position &inner, ValueRange state) {
    return sums.step(
        state, [&](ValueRange current) { return step(inner, lanes, current); });
  };
  Values state = sums.run(loadState(position, lanes), [&](ValueRange initial) {
    return emitLoops(builder, nest.carried, position, initial, addTerm);
  });
  storeState(position, lanes, state);
}

Values NestBuilder::getIdentities(int64_t lanes) {
  Values identities;
  for (size_t index : llvm::seq(accumulators.size()))
    identities.push_back(
        builder.broadcast(getIdentity(builder, getCombiner(index)), lanes));
  return identities;
}

Values NestBuilder::combine(ValueRange a, ValueRange b, int64_t lanes) {
  Values combined;
  for (auto [index, lhs, rhs] : llvm::enumerate(a, b))
    combined.push_back(
        applyCombiner(builder, context, getCombiner(index), lhs, rhs, lanes));
  return combined;
}

void NestBuilder::finish(const Position &position, ValueRange total) {
  storeState(position, {}, combine(loadState(position, {}), total, 1));
}
