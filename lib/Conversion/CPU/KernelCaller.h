//===- KernelCaller.h - Calling kernels, on a rank's threads ----*- C++ -*-===//
//
// A kernel with enough work takes a range of one of its parallel loops, and the
// runtime gives each thread a range. No sum is split, so results do not depend
// on the number of threads.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_KERNELCALLER_H
#define DTENSOR_LIB_CONVERSION_CPU_KERNELCALLER_H

#include "Program/HostBuilder.h"
#include "Program/KernelTable.h"
#include "Program/NestBuilder.h"

#include <map>

namespace mlir::dtensor {

class KernelCaller {
public:
  /// Emits the code for `loops`, starting at `origin`.
  using Body = function_ref<void(CodeBuilder &, MutableArrayRef<Loop> loops,
                                 const Position &origin)>;

  KernelCaller(ModuleOp module, HostBuilder &host, KernelTable &kernels)
      : module(module), host(host), kernels(kernels) {}

  /// Runs `body` on parts of the parallel `loops` that together cover them.
  /// `work` is as for dtensorParallelFor. If `lanes` are of one of the loops,
  /// no vector of them is split.
  void call(ArrayRef<Loop> loops, size_t numAccesses, const Size &work,
            const Lanes &lanes, Body body);

private:
  KernelCall getKernel(function_ref<void(CodeBuilder &)> build);
  /// A DTensorKernel that calls `kernel`, whose arguments include `range`.
  LLVM::LLVMFuncOp getEntry(KernelCall kernel, ArrayRef<Value> range);

  ModuleOp module;
  HostBuilder &host;
  KernelTable &kernels;
  /// By the kernel's number, and the positions of the range's two ends.
  std::map<std::array<int64_t, 3>, LLVM::LLVMFuncOp> entries;
  /// Stack memory for arguments, by their number.
  DenseMap<size_t, Value> slots;
};

/// About how many elements a core reads in the time that it runs `body` once.
int64_t estimateWork(Block &body);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_KERNELCALLER_H
