//===- Launcher.h - Kernels, and the calls that launch them -----*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H
#define DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H

#include "GPU/Variants.h"
#include "Outline/HostBuilder.h"
#include "Outline/KernelTable.h"
#include "Outline/LaunchLog.h"

namespace mlir::dtensor {

class Launcher {
public:
  using Body = function_ref<void(DeviceBuilder &)>;

  /// Kernels go into a `gpu.module` for `targets`, which is added to `module`.
  Launcher(ModuleOp module, ArrayRef<Attribute> targets, HostBuilder &host,
           Manifest &manifest, KernelContext &context, KernelTable &kernels,
           LaunchLog &log)
      : host(host), context(context), module(module), targets(targets),
        manifest(manifest), kernels(kernels), log(log) {}

  /// Builds a kernel for each of `variants`, and emits host code that launches
  /// the applicable one on the compute stream, unless it has no work.
  void launch(const KernelVariants &variants, Body body);

  HostBuilder &host;
  KernelContext &context;
  /// Describes the op that is being emitted, and gives its kernels their name.
  Launch work;

private:
  /// The arguments of dtensorLaunchKernel that differ between kernels.
  struct Call {
    Value kernel, blocks, threads, arguments, count;
  };
  /// Stack memory that launches share, by their number of arguments.
  using ArgumentArea = DenseMap<size_t, Value>;

  /// Builds one variant and stores its arguments. `isChosen` is the host's
  /// condition for launching it, or null if it is the only one.
  Call prepare(KernelVariant variant, Value isChosen, Body body,
               ArgumentArea &area);
  /// Notes a launch of `work` in the log.
  void record(StringRef name, KernelVariant variant, Value isChosen,
              Value blocks, int64_t threads);
  Block *getDeviceCode();
  LLVM::GlobalOp getSharedMemory(int64_t bytes);

  ModuleOp module;
  ArrayRef<Attribute> targets;
  Manifest &manifest;
  KernelTable &kernels;
  LaunchLog &log;
  Block *deviceCode = nullptr;
  /// The globals for shared memory, by their size in bytes.
  DenseMap<int64_t, LLVM::GlobalOp> sharedMemories;
  ArgumentArea generalArea, fastArea;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_LAUNCHER_H
