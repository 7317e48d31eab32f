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

#include <map>

namespace mlir::dtensor {

class KernelCaller {
public:
  /// Emits the code for `loops`, starting at `origin`.
  using Body = function_ref<void(CodeBuilder &, MutableArrayRef<Loop> loops,
                                 const Position &origin)>;

  KernelCaller(ModuleOp module, HostBuilder &host, KernelTable &kernels)
      : module(module), host(host), kernels(kernels) {}

  /// Emits `body` as a kernel, and a call that runs it over the parallel
  /// `loops`, split among threads. `work` is the estimate that
  /// dtensorParallelFor takes. If `lanes` vectorize one of the loops, it is
  /// split only between vectors.
  void call(ArrayRef<Loop> loops, size_t numAccesses, const Size &work,
            const Lanes &lanes, Body body);

private:
  KernelCall getKernel(function_ref<void(CodeBuilder &)> build);
  /// Returns a wrapper with the signature DTensorKernel that unpacks the
  /// arguments of `kernel` and calls it. `range` has the two that are its begin
  /// and end.
  LLVM::LLVMFuncOp getEntry(KernelCall kernel, ArrayRef<Value> range);

  ModuleOp module;
  HostBuilder &host;
  KernelTable &kernels;
  /// The wrappers, by the kernel's number and the positions of the range's
  /// begin and end among its arguments.
  std::map<std::array<int64_t, 3>, LLVM::LLVMFuncOp> entries;
  /// Stack memory for a kernel's arguments, by the number of arguments.
  DenseMap<size_t, Value> slots;
};

/// Estimates the cost of running `body` once, in units of reading one element.
int64_t estimateWork(Block &body);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_KERNELCALLER_H
