//===- KernelCaller.h - Calling kernels, on a rank's threads ----*- C++ -*-===//
//
// A kernel with enough work takes a range of one of its parallel loops as
// arguments, and the runtime gives each thread a range. No reduction is split,
// so results do not depend on the number of threads.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_KERNELCALLER_H
#define DTENSOR_LIB_CONVERSION_CPU_KERNELCALLER_H

#include "Codegen/NestBuilder.h"
#include "Outline/HostBuilder.h"
#include "Outline/KernelTable.h"

namespace mlir::dtensor {

class KernelCaller {
public:
  /// Emits the code for `loops`, starting at `origin`.
  using Body = function_ref<void(CodeBuilder &, MutableArrayRef<Loop> loops,
                                 const Position &origin)>;

  KernelCaller(ModuleOp module, HostBuilder &host)
      : module(module), host(host) {}

  /// Emits `body` as a kernel, and a call that runs it over the parallel
  /// `loops`, split among threads. `work` is the estimate that
  /// `program.parallel_call` takes. If `lanes` vectorize one of the loops, it
  /// is split only between vectors.
  void call(ArrayRef<Loop> loops, size_t numAccesses, const Size &work,
            const Lanes &lanes, Body body);

private:
  ModuleOp module;
  HostBuilder &host;
  KernelTable kernels;
};

/// Estimates the cost of running `body` once, in units of reading one element.
int64_t estimateWork(Block &body);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_KERNELCALLER_H
