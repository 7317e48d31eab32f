//===- NestBuilder.h - The steps of running a loop nest ---------*- C++ -*-===//
//
// What both targets build their kernels from. They differ only in how they deal
// iterations out, to vector lanes or to threads.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_NESTBUILDER_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_NESTBUILDER_H

#include "Program/BodyTranslator.h"
#include "Program/LoopNest.h"

namespace mlir::dtensor {

/// Consecutive iterations of one loop that run at once; by default, just one.
struct Lanes {
  const Loop *loop = nullptr;
  int64_t count = 1;
  /// The lanes that are within the loop's extent; null if all are.
  Value mask;
};

/// What a reduction by `combiner`, an op of a body, starts from.
Value getIdentity(CodeBuilder &builder, Operation *combiner);

Value applyCombiner(CodeBuilder &builder, KernelContext &context,
                    Operation *combiner, Value a, Value b, int64_t lanes = 1);

/// A state is the value of each accumulator of the nest.
class NestBuilder {
public:
  NestBuilder(CodeBuilder &builder, KernelContext &context,
              const LoopNest &nest);

  Position getOrigin();

  /// Runs the carried loops in order. `lanes` are of a parallel loop.
  void runInOrder(const Position &position, const Lanes &lanes = {});

  /// Runs the body once and returns the next state.
  Values step(const Position &position, const Lanes &lanes, ValueRange state);

  /// For a reassociable nest, whose carried loops may be split into parts. Each
  /// part starts from the identities, and `finish` takes their combination.
  Values getIdentities(int64_t lanes);
  Values combine(ValueRange a, ValueRange b, int64_t lanes);
  void finish(const Position &position, ValueRange total);
  /// The combiner of one value of a state.
  Operation *getCombiner(size_t index) const {
    return nest.accesses[accumulators[index]].combiner;
  }

  Value load(size_t access, const Position &position, const Lanes &lanes);
  void store(size_t access, const Position &position, const Lanes &lanes,
             Value value);

private:
  Value getAddress(size_t access, const Position &position, const Lanes &lanes);
  Values loadState(const Position &position, const Lanes &lanes);
  void storeState(const Position &position, const Lanes &lanes,
                  ValueRange state);

  CodeBuilder &builder;
  KernelContext &context;
  const LoopNest &nest;
  /// The accesses that make up a state.
  SmallVector<size_t> accumulators;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_NESTBUILDER_H
