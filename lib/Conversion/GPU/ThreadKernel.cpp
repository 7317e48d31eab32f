//===- ThreadKernel.cpp - A loop nest as a grid of threads ----------------===//

#include "GPU/ThreadKernel.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace mlir::dtensor;

static constexpr int64_t warpSize = 32;
static constexpr int64_t maxThreads = 256;
/// Shared memory has a slot of this size for each thread and accumulator.
static constexpr int64_t slotBytes = 8;
/// With more, those slots would exceed the 48 KiB that a block may declare.
static constexpr size_t maxAccumulators = 16;

template <typename RegisterOp>
static Value readRegister(CodeBuilder &builder) {
  return arith::ExtUIOp::create(
      builder, builder.getI64Type(),
      RegisterOp::create(builder, builder.getI32Type()));
}

/// The position of the `flat`th iteration of `loops`.
static Position locate(CodeBuilder &builder, ArrayRef<Loop> loops,
                       Position position, Value flat) {
  for (const Loop &loop : llvm::reverse(loops)) {
    Value extent = builder.i64(loop.extent);
    bool isOutermost = &loop == loops.begin();
    position = advance(builder, position, loop,
                       isOutermost ? flat : builder.rem(flat, extent));
    flat = builder.div(flat, extent);
  }
  return position;
}

/// Runs `body` at every `step`th position of `loops` from the `first`.
static Values stride(CodeBuilder &builder, ArrayRef<Loop> loops,
                     const Position &origin, Value first, Value step,
                     ValueRange state,
                     function_ref<Values(const Position &, ValueRange)> body) {
  return builder.loop(first, builder.i64(countIterations(loops)), step, state,
                      [&](Value flat, ValueRange current) {
                        return body(locate(builder, loops, origin, flat),
                                    current);
                      });
}

/// A power of two, so that a block can combine results as a tree.
static int64_t chooseThreads(double work) {
  auto needed =
      static_cast<uint64_t>(std::clamp<double>(work, warpSize, maxThreads));
  return static_cast<int64_t>(llvm::PowerOf2Ceil(needed));
}

LaunchShape dtensor::emitThreadLoop(CodeBuilder &builder, ArrayRef<Loop> loops,
                                    size_t numAccesses,
                                    function_ref<void(const Position &)> body) {
  Size positions = countIterations(loops);
  int64_t threads = chooseThreads(positions.estimate());
  Value blockSize = builder.i64(threads);
  Value first = builder.mul(readRegister<NVVM::BlockIdXOp>(builder), blockSize);
  first = builder.add(first, readRegister<NVVM::ThreadIdXOp>(builder));
  Value step = builder.mul(readRegister<NVVM::GridDimXOp>(builder), blockSize);
  stride(builder, loops, Position(numAccesses, builder.i64(0)), first, step, {},
         [&](const Position &position, ValueRange) {
           body(position);
           return Values();
         });
  return {positions, threads, threads};
}

static bool prefersBlockReduction(const LoopNest &nest) {
  double reduced = countIterations(nest.carried).estimate();
  if (!nest.isReassociable || reduced < warpSize ||
      nest.numOutputs > maxAccumulators)
    return false;
  // Too few positions would leave most of the device idle.
  if (countIterations(nest.parallel).estimate() < maxThreads)
    return true;
  return llvm::is_contained(nest.carried.back().strides, 1);
}

/// Leaves the combination of all threads' `partial` in the first thread.
static void combineThreads(CodeBuilder &builder, NestBuilder &steps,
                           Value shared, Value thread, int64_t threads,
                           ValueRange partial,
                           function_ref<void(ValueRange total)> useTotal) {
  auto slot = [&](size_t accumulator, Value owner) {
    Value row = builder.i64(static_cast<int64_t>(accumulator) * threads);
    return builder.address(shared, builder.getI64Type(),
                           builder.add(row, owner));
  };
  auto read = [&](Value owner) {
    Values state;
    for (auto [index, type] : llvm::enumerate(partial.getTypes()))
      state.push_back(builder.load(slot(index, owner), type));
    return state;
  };
  auto write = [&](ValueRange state) {
    for (auto [index, value] : llvm::enumerate(state))
      builder.store(value, slot(index, thread), value.getType());
  };

  write(partial);
  for (int64_t half = threads / 2; half > 0; half /= 2) {
    NVVM::Barrier0Op::create(builder);
    builder.when(builder.less(thread, builder.i64(half)), [&] {
      Values own = read(thread),
             other = read(builder.add(thread, builder.i64(half)));
      Values total = steps.combine(own, other, 1);
      half == 1 ? useTotal(total) : write(total);
    });
  }
  // The slots are written again for the block's next position.
  NVVM::Barrier0Op::create(builder);
}

LaunchShape
dtensor::emitThreadKernel(CodeBuilder &builder, KernelContext &context,
                          const LoopNest &nest,
                          function_ref<Value(int64_t)> getSharedMemory) {
  NestBuilder steps(builder, context, nest);
  if (!prefersBlockReduction(nest))
    return emitThreadLoop(
        builder, nest.parallel, nest.accesses.size(),
        [&](const Position &position) { steps.runInOrder(position); });

  int64_t threads = chooseThreads(countIterations(nest.carried).estimate());
  Values identities = steps.getIdentities(1);
  Value shared = getSharedMemory(std::ssize(identities) * threads * slotBytes);
  Value thread = readRegister<NVVM::ThreadIdXOp>(builder);
  Value block = readRegister<NVVM::BlockIdXOp>(builder);
  Value blocks = readRegister<NVVM::GridDimXOp>(builder);
  stride(builder, nest.parallel, steps.getOrigin(), block, blocks, {},
         [&](const Position &position, ValueRange) {
           Values partial = stride(
               builder, nest.carried, position, thread, builder.i64(threads),
               identities, [&](const Position &inner, ValueRange state) {
                 return steps.step(inner, {}, state);
               });
           combineThreads(
               builder, steps, shared, thread, threads, partial,
               [&](ValueRange total) { steps.finish(position, total); });
           return Values();
         });
  return {countIterations(nest.parallel), 1, threads};
}
