//===- ScatterKernel.cpp - A thread for each update of a scatter ----------===//
//
// After sorting, the updates of one element are a consecutive run. The thread
// of the first applies them all in their original order, which gives the same
// bits as the CPU. A `unique` scatter needs no sorting.
//
//===----------------------------------------------------------------------===//

#include "Codegen/RowKernels.h"
#include "GPU/Kernels.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Finds, by bisection, the last index of the run of `target` that starts at
/// `first`. With a known trip count, the loads of a long run can overlap.
static Value findLast(CodeBuilder &builder, const Row &targets, Value target,
                      Value first) {
  Value one = builder.i64(1), bits = builder.log2Ceil(targets.length);
  Value final = builder.sub(targets.length, one);
  auto reach = [&](Value from, Value distance) {
    Value probe = builder.min(builder.add(from, distance), final);
    return builder.select(builder.equal(targets.load(probe), target), probe,
                          from);
  };
  return builder.when(builder.less(first, reach(first, one)), first, [&] {
    return builder.loop(
        builder.i64(0), bits, one, first, [&](Value done, ValueRange last) {
          Value bit = builder.sub(builder.sub(bits, one), done);
          return Values{reach(last[0], builder.shiftLeft(one, bit))};
        });
  })[0];
}

static void scatterRun(CodeBuilder &builder, KernelContext &context,
                       kernel::SortedScatterOp op, ArrayRef<Row> rows,
                       Value slot) {
  const Row &updates = rows[0], &targets = rows[1], &order = rows[2],
            &output = rows[3];
  Value zero = builder.i64(0), one = builder.i64(1);
  Value target = targets.load(slot);
  Value previous = targets.load(builder.max(builder.sub(slot, one), zero));
  Value isFirst =
      builder.either(builder.equal(slot, zero), builder.less(previous, target));
  Value isValid = checkTarget(builder, context, op, target, output.length);
  builder.when(builder.both(isFirst, isValid), [&] {
    Value last = findLast(builder, targets, target, slot);
    if (!op.getAccumulate())
      return output.store(target, updates.load(order.load(last)));
    Values sum = builder.loop(
        slot, builder.add(last, one), one, output.load(target),
        [&](Value next, ValueRange state) {
          return Values{addElements(builder, updates.element, state[0],
                                    updates.load(order.load(next)))};
        });
    output.store(target, builder.roundTo(sum[0], output.element));
  });
}

/// Launches a thread for each element of `updates`. `body` gets the row of each
/// operand of `op`, and the element's index in its row.
static void launchUpdates(
    Launcher &launcher, Operation *op, Value updates, size_t dim,
    function_ref<void(CodeBuilder &, ArrayRef<Row>, Value slot)> body) {
  const HostValues &values = launcher.context.getHostValues();
  // Add one more access, an index that counts along the row.
  SmallVector<Loop> loops = getRowLoops(op, values);
  for (Loop &loop : loops)
    loop.strides.emplace_back(0);
  Loop along{values.getView(updates).sizes[dim], {}};
  along.strides.resize(op->getNumOperands());
  along.strides.emplace_back(1);
  loops.insert(loops.begin() + dim, along);
  launchPoints(launcher, loops, op->getNumOperands() + 1,
               [&](CodeBuilder &builder, const Position &position) {
                 body(builder,
                      getRows(builder, launcher.context, op,
                              ArrayRef(position).drop_back()),
                      position.back());
               });
}

void dtensor::launchSortedScatter(Launcher &launcher,
                                  kernel::SortedScatterOp op) {
  launchUpdates(launcher, op, op.getUpdates(), op.getDim(),
                [&](CodeBuilder &builder, ArrayRef<Row> rows, Value slot) {
                  scatterRun(builder, launcher.context, op, rows, slot);
                });
}

void dtensor::launchUniqueScatter(Launcher &launcher, compute::ScatterOp op) {
  launchUpdates(launcher, op, op.getInputs()[1], op.getDim(),
                [&](CodeBuilder &builder, ArrayRef<Row> rows, Value slot) {
                  emitUpdate(builder, launcher.context, op, rows, slot);
                });
}
