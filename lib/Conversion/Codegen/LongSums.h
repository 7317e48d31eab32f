//===- LongSums.h - Accurate sums of many f32 terms -------------*- C++ -*-===//
//
// An f32 accumulator loses more of each term as it grows: adding ones, it stops
// at 2^24. So a long sum is taken in blocks. The terms of a block are added in
// f32, and the blocks are added in f64. The error is then that of one block,
// however long the sum is, and the order of the terms depends only on the
// sizes.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_LONGSUMS_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_LONGSUMS_H

#include "Codegen/LoopNest.h"

namespace mlir::dtensor {

/// The type in which a scan along `length` elements keeps its running total:
/// f64 for a long row of floats, as in PyTorch, and otherwise `type` itself.
Type getScanType(Type type, const Size &length);

/// Converts a float, or a vector of floats, to `element`, which is f32 or f64.
/// A value that has that type already, even an integer, is returned as it is.
Value convertFloat(CodeBuilder &builder, Value value, Type element);

/// The combiner of each accumulator of `nest`, or null where it has none.
SmallVector<Operation *> getCombiners(const LoopNest &nest);

/// Wraps the loops of a reduction and their body, and adds its own values to
/// the state that they carry:
///
///   sums.run(initial, [&](ValueRange state) {
///     return emitLoops(..., state, [&](..., ValueRange current) {
///       return sums.step(current, [&](ValueRange accumulators) { ... });
///     });
///   });
///
/// It adds no code if the reduction has no f32 sum or is known to be short.
class LongSums {
public:
  using Update = function_ref<Values(ValueRange)>;

  /// `combiners` has the op that updates each accumulator, or null. The
  /// reduction has `terms` terms, which `sharers` lanes or threads share. A
  /// block ends only after a whole number of chunks, each of `chunk` terms,
  /// which is a power of two.
  LongSums(CodeBuilder &builder, ArrayRef<Operation *> combiners,
           const Size &terms, int64_t sharers = 1, int64_t chunk = 1);

  /// Returns the accumulators after `loops`, given their `initial` values.
  Values run(ValueRange initial, Update loops);
  /// Returns the state after `body`, which adds `terms` terms to each
  /// accumulator.
  Values step(ValueRange state, Update body, int64_t terms = 1);

private:
  /// The f64 total of sum number `index`, including its current block.
  Value getTotal(ValueRange state, size_t index);

  CodeBuilder &builder;
  /// A state has the accumulators, then an f64 total for each of `sums`, then
  /// the number of terms so far.
  size_t numAccumulators;
  /// The indices of the accumulators that are summed in blocks.
  SmallVector<size_t> sums;
  int64_t blockTerms;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_LONGSUMS_H
