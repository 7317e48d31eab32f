//===- NestBuilder.h - The steps of running a loop nest ---------*- C++ -*-===//
//
// The building blocks of the kernels of both targets. The targets differ only
// in how they distribute iterations, over vector lanes or over threads.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_NESTBUILDER_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_NESTBUILDER_H

#include "Codegen/BodyTranslator.h"
#include "Codegen/LoopNest.h"

namespace mlir::dtensor {

/// Consecutive iterations of one loop that run at once; by default, just one.
struct Lanes {
  const Loop *loop = nullptr;
  int64_t count = 1;
  /// The lanes that are within the loop's extent; null if all are.
  Value mask;
};

/// Builds the neutral element of `combiner`, the op of a body that reduces.
Value getIdentity(CodeBuilder &builder, Operation *combiner);

Value applyCombiner(CodeBuilder &builder, KernelContext &context,
                    Operation *combiner, Value a, Value b, int64_t lanes = 1);

/// Emits the code for a LoopNest. A `state` has the current value of each of
/// the nest's accumulators.
class NestBuilder {
public:
  NestBuilder(CodeBuilder &builder, KernelContext &context,
              const LoopNest &nest);

  Position getOrigin();

  /// Runs the carried loops in order at `position`. `lanes` must belong to a
  /// parallel loop.
  void runInOrder(const Position &position, const Lanes &lanes = {});

  /// Runs the body once and returns the next state.
  Values step(const Position &position, const Lanes &lanes, ValueRange state);

  /// These split the reduction of a reassociable nest into parts. Each part
  /// starts from `getIdentities`, `combine` merges two parts, and `finish` adds
  /// the total to the output.
  Values getIdentities(int64_t lanes);
  Values combine(ValueRange a, ValueRange b, int64_t lanes);
  void finish(const Position &position, ValueRange total);
  /// The op that reduces into element `index` of a state.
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
  /// For each element of a state, the index of its access.
  SmallVector<size_t> accumulators;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_NESTBUILDER_H
