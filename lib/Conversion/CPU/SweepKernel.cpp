//===- SweepKernel.cpp - The CPU kernel for a dispatch of rows ------------===//

#include "CPU/SweepKernel.h"

#include "CPU/Vectors.h"
#include "Codegen/SweepBuilder.h"

using namespace mlir;
using namespace mlir::dtensor;
using Sweep = RowNest::Sweep;

static void runOnColumns(CodeBuilder &builder, KernelContext &context,
                         SweepBuilder &steps, const Sweep &sweep,
                         const LoopNest &nest, const Position &row,
                         int64_t nativeLanes) {
  auto combiners =
      llvm::map_to_vector(sweep.getReduced(), [](const RowNest::Use &output) {
        return output.combiner;
      });
  const Loop &columns = nest.carried.back();
  int64_t count =
      countLanes(columns, *sweep.body, !combiners.empty(), nativeLanes);
  auto step = [&](const Position &position, const Lanes &lanes,
                  ValueRange state) {
    SweepBuilder::Registers registers(nest.accesses.size());
    Values next = steps.evaluate(sweep, position, lanes, state, registers);
    steps.store(sweep, position, lanes, registers);
    return next;
  };
  Values partial =
      emitVectorReduction(builder, ArrayRef(nest.carried).drop_back(),
                          {&columns, count, nullptr}, row, combiners, step);

  auto combine = [&](ValueRange a, ValueRange b, int64_t lanes) {
    Values combined;
    for (auto [combiner, lhs, rhs] : llvm::zip_equal(combiners, a, b))
      combined.push_back(
          applyCombiner(builder, context, combiner, lhs, rhs, lanes));
    return combined;
  };
  steps.finish(sweep, combineLanes(builder, partial, count, combine));
}

void dtensor::callSweepKernel(KernelCaller &caller, KernelContext &context,
                              const RowNest &rows, int64_t vectorBits) {
  auto emit = [&](CodeBuilder &builder, MutableArrayRef<Loop> loops,
                  const Position &origin) {
    for (auto [index, role] : llvm::enumerate(rows.roles))
      if (role.isScratch)
        for (Loop &loop : loops)
          loop.strides[index] = 0;
    SweepBuilder steps(builder, context, rows);
    emitLoops(builder, loops, origin, {}, [&](const Position &row, ValueRange) {
      steps.beginRow(row);
      for (const Sweep &sweep : rows.sweeps)
        if (sweep.nest)
          runOnColumns(builder, context, steps, sweep, rows.nests[*sweep.nest],
                       row, vectorBits / 32);
        else
          steps.runOnRow(sweep);
      steps.endRow(row);
      return Values();
    });
  };
  // The work is counted for the longest columns.
  int64_t work = 0;
  for (const Sweep &sweep : rows.sweeps)
    work += sweep.nest ? estimateWork(*sweep.body) : 0;
  const LoopNest &nest =
      *llvm::max_element(rows.nests, [](const LoopNest &a, const LoopNest &b) {
        return countIterations(a.carried).estimate() <
               countIterations(b.carried).estimate();
      });
  caller.call(nest.parallel, nest.accesses.size(),
              countIterations(nest.parallel) * countIterations(nest.carried) *
                  work,
              {}, emit);
}
