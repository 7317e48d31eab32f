//===- KernelCaller.cpp - Calling kernels, on a rank's threads ------------===//

#include "CPU/KernelCaller.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::dtensor;

/// The runtime runs a kernel with less work than this on one thread.
static constexpr int64_t minSharedWork = 64 << 10;
/// A loop with this many parts balances well over threads, so more parts make
/// it no better a choice.
static constexpr double manyParts = 32;

int64_t dtensor::estimateWork(Block &body) {
  int64_t ops = 0;
  body.walk([&](Operation *op) {
    ops += isa<math::MathDialect>(op->getDialect()) ? 16 : 1;
  });
  return body.getNumArguments() + ops / 4;
}

void KernelCaller::call(ArrayRef<Loop> loops, size_t numAccesses,
                        const Size &work, const Lanes &lanes, Body body) {
  auto getUnit = [&](const Loop &loop) {
    return &loop == lanes.loop ? lanes.count : 1;
  };
  auto countParts = [&](const Loop &loop) {
    return std::min(manyParts, loop.extent.estimate() /
                                   static_cast<double>(getUnit(loop)));
  };
  // Among equally good loops, this takes the outermost, which keeps each
  // thread's memory contiguous.
  const Loop *split =
      llvm::max_element(loops, [&](const Loop &a, const Loop &b) {
        return countParts(a) < countParts(b);
      });
  SmallVector<Loop> own(loops);
  if (loops.empty() || countParts(*split) <= 1 ||
      work.getConstant().value_or(minSharedWork) < minSharedWork) {
    KernelCall kernel = kernels.getOrCreate(
        module.getBody(), host.getLoc(), [&](CodeBuilder &builder) {
          body(builder, own, Position(numAccesses, builder.i64(0)));
        });
    LLVM::CallOp::create(host, cast<LLVM::LLVMFuncOp>(*kernel.function),
                         kernel.arguments);
    return;
  }

  int64_t unit = getUnit(*split);
  KernelCall kernel = kernels.getOrCreate(
      module.getBody(), host.getLoc(), [&](CodeBuilder &builder) {
        Block *entry = builder.getInsertionBlock();
        Value range[] = {
            entry->addArgument(builder.getI64Type(), builder.getLoc()),
            entry->addArgument(builder.getI64Type(), builder.getLoc())};
        Value first = builder.mul(range[0], builder.i64(unit));
        Value end = builder.mul(range[1], builder.i64(unit));
        if (split->extent.getConstant().value_or(1) % unit != 0)
          end = builder.min(end, builder.i64(split->extent));
        own[split - loops.begin()].extent = Size(builder.sub(end, first));
        body(builder, own,
             advance(builder, Position(numAccesses, builder.i64(0)), *split,
                     first));
      });

  Value iterations = host.ceilDiv(host.i64(split->extent), host.i64(unit));
  program::ParallelCallOp::create(host, kernel.function.getName(),
                                  kernel.arguments, iterations, host.i64(work));
}
