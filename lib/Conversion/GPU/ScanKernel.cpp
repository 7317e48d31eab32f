//===- ScanKernel.cpp - A block for each row of a scan --------------------===//
//
// A block goes along its row in tiles. Each thread scans a few elements of the
// tile, the block scans the threads' totals, and the tile's total is carried
// on. If there are many tiles, a total of floats is carried in f64.
//
//===----------------------------------------------------------------------===//

#include "Codegen/LongSums.h"
#include "Codegen/RowKernels.h"
#include "GPU/Kernels.h"

using namespace mlir;
using namespace mlir::dtensor;

static constexpr int64_t elementsPerThread = 4;
/// Short rows get one thread each instead of a block, and so do strided rows if
/// there are many, since adjacent threads then read adjacent elements.
static constexpr int64_t shortRow = 32, manyRows = 4096;

static void scanRow(DeviceBuilder &builder, Value thread, const Row &input,
                    const Row &output, Reduction reduction) {
  Type type = CodeBuilder::getRegisterType(input.element);
  arith::AtomicRMWKind kind = getArithKind(reduction, type);
  Value identity =
      arith::getIdentityValue(kind, type, builder, builder.getLoc());
  auto combine = [&](Value a, Value b) {
    return arith::getReductionOp(kind, builder, builder.getLoc(), a, b);
  };
  Value tile = builder.i64(builder.getThreads() * elementsPerThread);
  Type wide = getScanType(type, Size(builder.ceilDiv(input.length, tile)));
  auto scanTile = [&](Value base, ValueRange carried) {
    Value first =
        builder.add(base, builder.mul(thread, builder.i64(elementsPerThread)));
    Values indices, running;
    for (int64_t offset : llvm::seq(elementsPerThread)) {
      Value index =
          indices.emplace_back(builder.add(first, builder.i64(offset)));
      Value element =
          builder.when(builder.less(index, input.length), identity,
                       [&] { return Values{input.load(index)}; })[0];
      running.push_back(offset == 0 ? element
                                    : combine(running.back(), element));
    }
    auto [inTile, total] =
        builder.scanThreadGroup(running.back(), identity, combine);
    Value before = combine(convertFloat(builder, carried[0], type), inTile);
    for (auto [index, value] : llvm::zip_equal(indices, running))
      builder.when(builder.less(index, input.length), [&] {
        output.store(index,
                     builder.roundTo(combine(before, value), output.element));
      });
    return Values{combine(carried[0], convertFloat(builder, total, wide))};
  };
  builder.loop(builder.i64(0), input.length, tile,
               arith::getIdentityValue(kind, wide, builder, builder.getLoc()),
               scanTile);
}

bool dtensor::launchScan(Launcher &launcher, compute::ScanOp op) {
  const HostValues &values = launcher.context.getHostValues();
  const View &input = values.getView(op.getInputs().front());
  SmallVector<Loop> loops = getRowLoops(op, values);
  Size count = countIterations(loops);
  int64_t length = guess(input.sizes[op.getDim()]);
  if (count == 0 || length <= shortRow ||
      (input.strides[op.getDim()] != 1 && guess(count) >= manyRows))
    return false;

  ThreadGroups groups{
      fitPowerOfTwo(length / elementsPerThread, warpSize, usualThreads)};
  launcher.launch(
      KernelVariants::withoutVectors(count), [&](DeviceBuilder &builder) {
        builder.forEachThreadGroup(
            groups, count, 1, [&](const GroupLane &groupLane) {
              Position position = builder.locate(
                  loops, Position(2, builder.i64(0)), groupLane.item);
              auto rows = getRows(builder, launcher.context, op, position);
              scanRow(builder, groupLane.index, rows[0], rows[1],
                      op.getReduction());
            });
      });
  return true;
}
