//===- SweepBuilder.h - The steps of taking a row through sweeps -*- C++ -*-==//
//
// What the row kernels of both targets share. They differ in how they spread a
// row's columns, over vector lanes or over threads.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_SWEEPBUILDER_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_SWEEPBUILDER_H

#include "Codegen/NestBuilder.h"
#include "Codegen/RowNest.h"

namespace mlir::dtensor {

class SweepBuilder {
public:
  /// For each access, its value at the current columns, or null.
  using Registers = SmallVector<Value>;

  SweepBuilder(CodeBuilder &builder, KernelContext &context,
               const RowNest &rows)
      : accesses(builder, context, rows.getRows()), builder(builder),
        context(context), rows(rows) {}

  /// Loads the scalars of `row` that the sweeps read.
  void beginRow(const Position &row);
  /// Stores the scalars that the sweeps have computed.
  void endRow(const Position &row);

  /// Runs a sweep that has no columns. If `isActive` is given and false, the
  /// sweep has no side effects.
  void runOnRow(const RowNest::Sweep &sweep, Value isActive = {});
  /// Runs the body of `sweep` at `position`, and returns the new values of its
  /// reductions' `accumulators`. The other results go to `registers`. A private
  /// input that is not there is computed again.
  Values evaluate(const RowNest::Sweep &sweep, const Position &position,
                  const Lanes &lanes, ValueRange accumulators,
                  Registers &registers);
  /// Stores those results in `registers` that have memory.
  void store(const RowNest::Sweep &sweep, const Position &position,
             const Lanes &lanes, const Registers &registers);

  /// The neutral element of each reduction of `sweep`.
  Values getIdentities(const RowNest::Sweep &sweep);
  /// Completes the reductions of `sweep`, given their `totals` over the row.
  void finish(const RowNest::Sweep &sweep, ValueRange totals);
  /// The value in this row of an access with no columns, once it is known.
  Value &getScalar(size_t access) { return scalars[access]; }

  NestBuilder accesses;

private:
  CodeBuilder &builder;
  KernelContext &context;
  const RowNest &rows;
  /// For each access with no columns, its value in this row.
  Values scalars;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_SWEEPBUILDER_H
